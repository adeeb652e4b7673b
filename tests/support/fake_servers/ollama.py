import json
from datetime import UTC, datetime

from tests.support.fake_servers.engine import FakeServer
from tests.support.fake_servers.http import Response, forever

PINNED_S = 292 * 365 * 86400
DEFAULT_CONTEXT = 4096
DEFAULT_IDLE_S = 300
SIZE = 237_397_248


class FakeOllama(FakeServer):
    """A model without `idle_s` is pinned. While `loading`, /api/ps does not answer."""

    default_model = "smol:latest"
    chat_path = "/api/chat"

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
            return {"capabilities": ["embedding" if model.embedding else "completion"]}
        if path == "/api/chat" and not body.get("messages"):
            unloading = body.get("keep_alive") == 0
            (self.unload if unloading else self.touch)(model)
            return {"done": True, "done_reason": "unload" if unloading else "load"}
        if path == "/api/chat" and model.embedding:
            return self.failure(400, f'"{model.name}" does not support chat')
        self._apply_options(model, body)
        if refusal := await self.admit(model, request):
            return refusal
        if path == "/api/embed":
            return {"embeddings": [model.vector]}
        return Response(self._lines(model, request), 200, {"Content-Type": "application/x-ndjson"})

    def _apply_options(self, model, body):
        context = body.get("options", {}).get("num_ctx", DEFAULT_CONTEXT)
        reload = model.state == "loaded" and context != model.context_length
        if reload:
            self.effects.append(("reload", model.name))
        if reload or model.state != "loaded":
            model.context_length, model.idle_s = context, model.idle_s or DEFAULT_IDLE_S
        if "keep_alive" in body:
            self.effects.append(("keep_alive", model.name))
            model.idle_s = None if body["keep_alive"] < 0 else body["keep_alive"]

    async def _lines(self, model, request):
        count = 0
        async for thinking, token, entry in self.tokens(model, request):
            if entry and entry["logprob"] is None:
                yield _line(error="failed to encode response: json: unsupported value: NaN")
                return
            count += 1
            message = {"content": "", "thinking": token} if thinking else {"content": token}
            yield _line(message=message, done=False, **({"logprobs": [entry]} if entry else {}))
        if model.stream_error:
            yield _line(error=model.stream_error[1])
        elif model.cut_after is None:
            yield _line(
                message={"role": "assistant", "content": ""},
                done=True,
                done_reason=model.finish_reason,
                load_duration=43_841_469,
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
