"""The servers that speak OpenAI-style chat."""

import json

from tests.support.fake_servers.engine import FakeServer, tool_calls
from tests.support.fake_servers.http import Response


class FakeOpenAI(FakeServer):
    owner = "someone"
    cannot_chat = (400, "The model does not support Chat Completions API")
    cannot_rerank = (404, "Not Found")
    rerank_path = "/v1/rerank"

    async def route(self, path, request):
        if self.loading:
            return self.failure(503, "Loading model")
        if request.method == "POST" and path in {
            "/v1/chat/completions",
            "/v1/embeddings",
            self.rerank_path,
        }:
            model = self.pick(request.json.get("model"), request)
            return model if isinstance(model, Response) else await self._ask(model, path, request)
        if path == "/v1/models":
            return {"object": "list", "data": [self.entry(m) for m in self.models.values()]}
        return self.own_route(path, request)

    def own_route(self, path, request):
        return {"status": "ok"} if path == "/health" else None

    def entry(self, model):
        return {"id": model.name, "object": "model", "owned_by": self.owner}

    def pick(self, name, request):
        """The model, or the response that refuses it."""
        return self.models.get(name) or self.failure(404, f"The model `{name}` does not exist.")

    def closing_fields(self, model):
        return {}

    def ranking(self, scores):
        """`scores` are pairs of an index and a score, best first."""
        return {"results": [{"index": index, "relevance_score": score} for index, score in scores]}

    async def _rerank(self, model, request):
        if not model.reranks:
            return self.failure(*self.cannot_rerank)
        if "query" not in request.json:
            return self.failure(400, '"query" must be provided')
        best_first = sorted(enumerate(model.scores), key=lambda pair: -(pair[1] or 0))
        return await self.admit(model, request) or self.ranking(best_first)

    async def _ask(self, model, path, request):
        if path == self.rerank_path:
            return await self._rerank(model, request)
        if (model.embedding or model.reranks) and path != "/v1/embeddings":
            return self.failure(*self.cannot_chat)
        if refusal := await self.admit(model, request):
            return refusal
        if path == "/v1/embeddings":
            return {"data": [{"embedding": (0, 0) if model.reranks else model.vector}]}
        if not request.json.get("stream"):
            message = await self.message(model, request, "reasoning_content")
            return {"choices": [{"message": message, "finish_reason": model.finish_reason}]}
        return Response(self._events(model, request), 200, {"Content-Type": "text/event-stream"})

    async def _events(self, model, request):
        yield _event(choices=[{"delta": {"role": "assistant", "content": None}}])
        count = 0
        async for thinking, token, entry in self.tokens(model, request):
            count += 1
            choice = {"delta": {"reasoning_content" if thinking else "content": token}}
            yield _event(choices=[choice | ({"logprobs": {"content": [entry]}} if entry else {})])
        if model.stream_error:
            yield _event(**self.failure(*model.stream_error).body)
        elif model.cut_after is None:
            yield _event(
                choices=[
                    {"finish_reason": model.finish_reason, "delta": tool_calls(model, request)}
                ]
            )
            usage = {"prompt_tokens": 35, "completion_tokens": count}
            yield _event(choices=[], usage=usage, **self.closing_fields(model))
            yield "data: [DONE]\n\n"


class _AnyName(FakeOpenAI):
    def pick(self, name, request):
        return self.model


class FakeMinimal(_AnyName):
    """Has nothing but POST /v1/chat/completions."""

    get_status = 404

    async def route(self, path, request):
        if request.method == "GET":
            return Response("<html>Nothing here</html>", self.get_status)
        return await super().route(path, request)


class FakeLlama(_AnyName):
    """With `idle_s`, it sleeps; chat, /slots and /metrics wake it.

    `busy = "retries"` moves only the task's id, and `"short tasks"` also the counts within each.
    """

    owner = "llamacpp"
    idle_state = "sleeping"
    open_paths = ("/health", "/v1/models", "/models")
    cannot_chat = (500, "the current context does not support logits computation")
    cannot_rerank = (501, "This server does not support reranking.")
    metrics = True
    slots = True
    task = 1

    async def start(self):
        self.headers["Server"] = "llama.cpp"
        await super().start()

    def closing_fields(self, model):
        return {"timings": {"predicted_per_second": model.tokens_per_s}}

    def own_route(self, path, request):
        if path == "/props":
            return {
                "default_generation_settings": {"n_ctx": self.model.context_length},
                "model_alias": self.model.name,
                "model_path": f"/models/{self.model.digest}.gguf",
                "endpoint_slots": self.slots,
                "endpoint_metrics": self.metrics,
                "build_info": self.version,
                "is_sleeping": self.model.state == "sleeping",
            }
        if path not in {"/slots", "/metrics"}:
            return super().own_route(path, request)
        if not getattr(self, path[1:]):
            return self.failure(501, f"This server does not support {path[1:]} endpoint.")
        model = self.pick(request.query.get("model"), request)
        if isinstance(model, Response):
            return model
        self.touch(model)
        steps, running = self.read_steps(model), bool(model.busy)
        if path == "/slots":
            self.task += model.busy in {"retries", "short tasks"}
            token = [{"n_decoded": 9 - self.task % 9 if model.busy == "short tasks" else steps}]
            return [{"id": 0, "is_processing": running, "id_task": self.task, "next_token": token}]
        return _metrics("llamacpp:", n_decode_total=steps, requests_processing=running)


class FakeLlamaRouter(FakeLlama):
    def entry(self, model):
        args = ["llama-server", "--model", f"/models/{model.digest}.gguf"]
        args += ["--sleep-idle-seconds", f"{model.idle_s:.0f}"] if model.idle_s else []
        args += ["--embeddings", "--pooling", "mean"] if model.embedding else []
        args += ["--reranking"] if model.reranks else []
        status = {"value": model.state, "args": args}
        if model.state == "unloaded" and model.exit_code:
            status |= {"failed": True, "exit_code": model.exit_code}
        return super().entry(model) | {"status": status}

    def pick(self, name, request):
        if name not in self.models:
            return self.failure(400, f"model '{name}' not found")
        absent = self.models[name].state in {"unloaded", "loading"}
        if absent and request.query.get("autoload") == "false":
            return self.failure(400, "model is not loaded")
        return self.models[name]

    def own_route(self, path, request):
        if path == "/props":
            return {"role": "router", "model_alias": "llama-server", "build_info": self.version}
        if path == "/models/unload":
            self.unload(self.models[request.json["model"]])
            return {"success": True}
        return super().own_route(path, request)


class FakeVllm(FakeOpenAI):
    """`busy = "prefill"` moves only the cache gauge, and `"step"` shows no request at all.

    `neighbour` adds an engine that works. `checkpoint` is a state, as with --enable-sleep-mode.
    """

    owner = "vllm"
    open_paths = ("/health", "/version", "/metrics", "/running", "/is_sleeping")
    cannot_chat = (404, "Not Found")
    dev_mode = False
    paused = False
    checkpoint = None
    corrupted = None  # requests; None without VLLM_COMPUTE_NANS_IN_LOGITS
    cache_usage = 0.0
    neighbour = False

    async def admit(self, model, request):
        if self.checkpoint not in {None, "running"}:
            return self.failure(503, "Generation is paused.")
        await self.wait_while(lambda: self.paused)
        return await super().admit(model, request)

    def own_route(self, path, request):
        model = self.model
        if path == "/version":
            return {"version": self.version}
        if path == "/is_sleeping" and self.dev_mode:
            return {"is_sleeping": model.state == "sleeping" or self.paused}
        if path == "/is_paused" and self.dev_mode:
            return {"is_paused": self.paused}
        if path == "/checkpoint/status" and self.checkpoint:
            status = {"prepared": 200, "failed": 500}.get(self.checkpoint, 503)
            return Response({"state": self.checkpoint}, status)
        if path != "/metrics":
            return super().own_route(path, request)
        self.cache_usage += 0.001 * (model.busy == "prefill")
        awake = float(model.state != "sleeping")
        page = f'vllm:engine_sleep_state{{sleep_state="awake"}} {awake}\n'
        if self.corrupted is not None:
            page += _metrics("vllm:", '{engine="0"}', corrupted_requests_total=self.corrupted)
        if self.neighbour:
            steps = len(self.requests)
            page += _metrics(
                "vllm:", '{engine="1"}', generation_tokens_total=steps, num_requests_running=1
            )
        shown = model.busy != "step"
        return page + _metrics(
            "vllm:",
            '{engine="0"}',
            generation_tokens_total=self.read_steps(model),
            kv_cache_usage_perc=self.cache_usage,
            num_requests_running=shown and bool(model.busy),
            num_requests_waiting=shown and _queued(model),
        )


class FakeSglang(_AnyName):
    """With `detokenizer_hung`, the scheduler works on for users and no reply comes out."""

    owner = "sglang"
    metrics = True
    paused = False
    unhealthy = False  # somebody's /health has timed out
    detokenizer_hung = False
    lost_tokens = 0
    backlog = 0  # requests that wait whatever happens

    def heal(self):
        super().heal()
        self.unhealthy = self.detokenizer_hung = False

    def ranking(self, scores):
        return [{"index": index, "score": score} for index, score in scores]

    async def admit(self, model, request):
        await self.wait_while(lambda: self.paused or self.loading or self.detokenizer_hung)
        return await super().admit(model, request)

    async def route(self, path, request):
        if self.paused and path == "/ready":
            return Response("", 503)
        if (self.loading or self.unhealthy) and path in {"/ready", "/health", "/ping"}:
            return Response("", 503)
        if self.loading and path == "/v1/models":
            return {"data": [self.entry(self.model)]}
        if self.loading and path == self.chat_path and request.method == "POST":
            return await self._ask(self.model, path, request)  # it waits behind the warm-up
        return await super().route(path, request)

    def own_route(self, path, request):
        if path == "/model_info":
            return {"is_generation": not self.model.embedding}
        if path == "/v1/loads" or (path == "/metrics" and self.metrics):
            return self._counters(path)
        return "" if path in {"/ready", "/health", "/ping"} else None

    def _counters(self, path):
        self.lost_tokens += 200 * self.detokenizer_hung
        outputs = self.read_steps(self.model)
        decoded = outputs + self.lost_tokens
        running = int(bool(self.model.busy or self.detokenizer_hung))
        waiting = self.backlog + _queued(self.model)
        if path == "/metrics":
            return _metrics("sglang:", '{mode="decode"}', realtime_tokens_total=decoded) + _metrics(
                "sglang:",
                inter_token_latency_seconds_count=outputs,
                num_running_reqs=running,
                num_queue_reqs=waiting,
            )
        load = {
            "dp_rank": 0,
            "num_running_reqs": running,
            "num_waiting_reqs": waiting,
            "total_prefill_steps": 1,
            "total_prefill_uncached_tokens": 35,
            "decode_moments": [float(decoded), 0, 0, 0, 0, 0] if decoded else None,
        }
        return {"loads": [load]}


class FakeTgi(_AnyName):
    def failure(self, status, message):
        kind = {422: "validation", 429: "overloaded"}.get(status, "generation")
        return Response({"error": message, "error_type": kind}, status)

    def own_route(self, path, request):
        model = self.model
        if path == "/info":
            return {
                "model_id": model.name,
                "model_sha": model.digest,
                "max_total_tokens": model.context_length,
                "version": self.version,
            }
        if path == "/metrics":
            steps = self.read_steps(model)
            return _metrics(
                "tgi_", batch_inference_success=steps, batch_current_size=bool(model.busy)
            )
        return super().own_route(path, request)


class FakeLlamaSwap(FakeOpenAI):
    """`upstreams` maps a model to its `proxy` URL, such as a FakeLlama's. By default that is on
    another host. Requests through the proxy are answered by its own models.
    """

    owner = "llama-swap"
    at_limit = False  # of concurrent requests
    lists_aliases = False

    def __init__(self, *names, upstreams=None, **settings):
        super().__init__(*names, **settings)
        self.upstreams, self.aliases = upstreams or {}, {}

    def pick(self, name, request):
        return super().pick(self.aliases.get(name, name), request)

    async def route(self, path, request):
        answer = await super().route(path, request)
        if path == "/v1/models" and self.lists_aliases:
            for alias, name in self.aliases.items():
                meta = {"llamaswap": {"type": "alias", "modelID": name}}
                answer["data"].append({"id": alias, "owned_by": self.owner, "meta": meta})
        return answer

    async def _ask(self, model, path, request):
        if self.at_limit:
            return self.failure(429, "Too many requests")
        if not {"messages", "input", "query"} & request.json.keys():
            self.touch(model)
            return self.failure(400, "'messages' is required")
        return await super()._ask(model, path, request)

    def own_route(self, path, request):
        if path == "/running":
            states = {"loaded": "ready", "loading": "starting"}
            running = [
                {
                    "model": name,
                    "state": states[model.state],
                    "proxy": self.upstreams.get(name, "http://upstream.invalid:5800"),
                    "cmd": "llama-server --reranking" if model.reranks else "llama-server",
                    "ttl": model.idle_s or 0,
                }
                for name, model in self.models.items()
                if model.state in states
            ]
            return {"running": running}
        if path.startswith("/api/models/unload/"):
            self.unload(self.models[path.removeprefix("/api/models/unload/")])
            return "OK"
        return super().own_route(path, request)


class FakeLmStudio(FakeOpenAI):
    owner = "organization_owner"
    has_v1 = True

    def own_route(self, path, request):
        models = self.models.values()
        if path == "/api/v1/models" and self.has_v1:
            return {"models": [_lm_studio_v1(model) for model in models]}
        if path == "/api/v0/models":
            states = {"loaded": "loaded"}
            data = [{"id": m.name, "state": states.get(m.state, "not-loaded")} for m in models]
            return {"data": data}
        if path == "/api/v1/models/unload":
            self.unload(self.models[request.json["instance_id"]])
            return request.json
        return {"error": f"Unexpected endpoint or method. ({request.method} {path})"}


def _lm_studio_v1(model):
    instance = {"id": model.name, "config": {"context_length": model.context_length}}
    return {
        "key": model.name,
        "type": "embedding" if model.embedding else "llm",
        "loaded_instances": [instance] if model.state == "loaded" else [],
    }


def _queued(model):
    """How many requests wait for the slot that a user holds."""
    return len(vars(model).get("_waiting", ())) if model.busy else 0


def _event(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def _metrics(prefix, labels="", **values):
    return "".join(f"{prefix}{name}{labels} {float(value)}\n" for name, value in values.items())
