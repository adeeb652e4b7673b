import asyncio
import json
from datetime import UTC, datetime

from tests.support.fake_servers.engine import FakeServer, tool_calls
from tests.support.fake_servers.http import Response, forever

PINNED_S = 292 * 365 * 86400
DEFAULT_CONTEXT = 4096
DEFAULT_IDLE_S = 300
SIZE = 237_397_248
LOAD_OPTIONS = ("num_thread", "num_batch", "num_gpu", "main_gpu", "use_mmap")


class FakeOllama(FakeServer):
    """A model without `idle_s` is pinned. While `loading`, /api/ps does not answer.

    A request whose load options differ from the model's reloads it. `use(num_thread=2)` is a
    user's request with such options.
    """

    default_model = "smol:latest"
    chat_path = "/api/chat"
    overhead_s = 0.043841469  # the `load_duration` of a model that is loaded
    load_s = 1.1  # and of one that is not
    slow_loads = False  # a reload really takes that long, and /api/ps omits the model meanwhile

    def use(self, name=None, **load_options):
        super().use(name)
        (self.models[name] if name else self.model).load_options = load_options

    def failure(self, status, message):
        return Response({"error": message}, status)

    async def route(self, path, request):
        match path:
            case "/":
                return "Ollama is running"
            case "/api/version":
                return {"version": self.version}
            case "/api/ps":
                if self.loading:
                    await forever()
                return {"models": [_running(self.models[name]) for name in self.loaded]}
            case "/api/tags":
                return {"models": [_installed(model) for model in self.models.values()]}
            case "/v1/models":
                return {"data": [{"id": name, "owned_by": "library"} for name in self.models]}
            case "/api/show" | "/api/chat" | "/api/embed":
                return await self._about_model(path, request)
        return Response("404 page not found", 404)

    async def _about_model(self, path, request):
        body = request.json
        model = self.models.get(body["model"]) or self.models.get(f"{body['model']}:latest")
        if model is None:
            return self.failure(404, f"model '{body['model']}' not found")
        if path == "/api/show":
            return {
                "capabilities": [model.kind or ("embedding" if model.embedding else "completion")]
            }
        if path == "/api/chat" and not body.get("messages"):
            unloading = body.get("keep_alive") == 0
            (self.unload if unloading else self.touch)(model)
            return {"done": True, "done_reason": "unload" if unloading else "load"}
        if path == "/api/chat" and model.embedding:
            return self.failure(400, f'"{model.name}" does not support chat')
        held = model.state == "loaded"
        reload = self._apply_options(model, body)
        if reload and self.slow_loads:
            model.state = "loading"
            await asyncio.sleep(self.load_s)
            model.state = "loaded"
        load_ns = round((self.overhead_s if held and not reload else self.load_s) * 1e9)
        if refusal := await self.admit(model, request):
            return refusal
        if path == "/api/embed":
            return {"embeddings": [model.vector], "load_duration": load_ns}
        if body.get("stream") is False:
            message = await self.message(model, request, "thinking")
            done = {"done": True, "done_reason": model.finish_reason, "load_duration": load_ns}
            return {"model": model.name, "message": message, **done}
        lines = self._lines(model, request, load_ns)
        return Response(lines, 200, {"Content-Type": "application/x-ndjson"})

    def _apply_options(self, model, body):
        options = body.get("options", {})
        context = options.get("num_ctx", DEFAULT_CONTEXT)
        load_options = {name: options[name] for name in LOAD_OPTIONS if name in options}
        differs = (context, load_options) != (model.context_length, model.load_options)
        reload = model.state == "loaded" and differs
        model.load_options = load_options
        if reload:
            self.effects.append(("reload", model.name))
        if reload or model.state != "loaded":
            model.context_length, model.idle_s = context, model.idle_s or DEFAULT_IDLE_S
        if "keep_alive" in body:
            self.effects.append(("keep_alive", model.name))
            model.idle_s = None if body["keep_alive"] < 0 else body["keep_alive"]
        return reload

    async def _lines(self, model, request, load_ns):
        count = 0
        async for thinking, token, entry in self.tokens(model, request):
            if entry and entry["logprob"] is None:
                yield _line(error="failed to encode response: json: unsupported value: NaN")
                return
            count += 1
            text = {"content": "", "thinking": token} if thinking else {"content": token}
            message = {"role": "assistant", **text}
            yield _line(message=message, done=False, **({"logprobs": [entry]} if entry else {}))
        if model.stream_error:
            yield _line(error=model.stream_error[1])
        elif model.cut_after is None:
            yield _line(
                message={"role": "assistant", "content": "", **tool_calls(model, request)},
                done=True,
                done_reason=model.finish_reason,
                load_duration=load_ns,
                prompt_eval_count=14,
                eval_count=count,
                eval_duration=round(count / model.tokens_per_s * 1e9),
            )


def _line(**fields):
    return json.dumps(fields) + "\n"


def _installed(model):
    return {"name": model.name, "model": model.name, "size": SIZE, "digest": model.digest}


def _running(model):
    expiry = model.used_at + (PINNED_S if model.idle_s is None else model.idle_s)
    return _installed(model) | {
        "expires_at": datetime.fromtimestamp(expiry, UTC).isoformat(),
        "size_vram": round(SIZE * model.vram_share),
        "context_length": model.context_length,
    }
