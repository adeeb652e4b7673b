"""Servers that are easily taken for another, or for a plain one."""

from dataclasses import replace

from tests.support.fake_servers.http import Response
from tests.support.fake_servers.openai_style import FakeLlama, FakeOpenAI


class _FastApi(FakeOpenAI):
    title = "FastAPI"
    open_paths = ("/health", "/docs", "/running")

    def failure(self, status, message):
        body = f'{{"detail":"{message}"}}'
        return Response(body, status, {"Content-Type": "application/json"})

    async def route(self, path, request):
        if path == "/docs":
            return f"<html><title>{self.title} - Swagger UI</title></html>"
        return await super().route(path, request)


class FakeImitator(FakeOpenAI):
    """Serves Ollama's routes too. Chat through them ends empty, as with a speech model."""

    def own_route(self, path, request):
        if path == "/api/ps":
            expiry = {"expires_at": "2099-01-01T00:00:00Z"}
            return {"models": [{"name": f"{name}:latest", **expiry} for name in self.loaded]}
        if path == "/api/chat":
            return {"message": {"content": ""}, "done": True, "done_reason": "stop"}
        return {"/api/version": {"version": "0.16.1"}, "/api/show": {"capabilities": []}}.get(path)


def _kind(model, chat, embed, rerank):
    return model.kind or (rerank if model.reranks else embed if model.embedding else chat)


class FakeLemonade(FakeImitator):
    """A model without `idle_s` is pinned."""

    owner = "lemonade"
    rerank_path = "/v1/reranking"

    def entry(self, model):
        labels = [_kind(model, "chat", "embeddings", "reranking")]
        recipe = "cloud" if model.cloud else "llamacpp"
        return super().entry(model) | {"labels": labels, "recipe": recipe}

    def own_route(self, path, request):
        if path == "/v1/health":
            loaded = [self._loaded(self.models[name]) for name in self.loaded]
            return {"status": "ok", "version": self.version, "all_models_loaded": loaded}
        if path == "/v1/unload":
            self.unload(self.models[request.json["model_name"]])
            return {"status": "success"}
        if not path.startswith(("/api", "/v1")):
            return "<html>The web app</html>"
        return super().own_route(path, request)

    def _loaded(self, model):
        return {
            "model_name": model.name,
            "type": _kind(model, "llm", "embedding", "reranking"),
            "recipe": self.entry(model)["recipe"],
            "status": "in_use" if model.busy else "ready",
            "pinned": model.idle_s is None,
            "is_busy": bool(model.busy),
            "last_use": round(model.used_at * 1000),
        }


class FakeLocalAi(FakeImitator):
    tells_kinds = True

    def entry(self, model):
        return {"id": model.name, "object": "model"}

    def own_route(self, path, request):
        if path == "/system":
            loaded = [
                {"id": name, "backend": "cloud-proxy" if self.models[name].cloud else "llama-cpp"}
                for name in self.loaded
            ]
            return {"backends": ["llama-cpp"], "loaded_models": loaded}
        if path == "/v1/models/capabilities" and self.tells_kinds:
            data = [
                self.entry(model) | {"capabilities": [_kind(model, "chat", "embeddings", "rerank")]}
                for model in self.models.values()
            ]
            return {"object": "list", "data": data}
        return super().own_route(path, request)


class FakeKoboldCpp(FakeImitator):
    """With more models than one, it is in router mode."""

    owner = "koboldcpp"

    def entry(self, model):
        no_text_model = model is self.model and model.state != "loaded"
        return super().entry(replace(model, name="inactive") if no_text_model else model)

    def pick(self, name, request):
        return self.models.get(name, self.model)

    def own_route(self, path, request):
        if path == "/api/extra/version":
            return {"result": "KoboldCpp", "version": self.version}
        return super().own_route(path, request)


class FakeIkLlama(FakeLlama):
    def own_route(self, path, request):
        if path == "/metrics":
            return f"llamacpp:requests_processing {int(bool(self.model.busy))}\n"
        if path == "/slots":
            token = {"n_decoded": self.read_steps(self.model)}
            return [{"id": 0, "state": int(bool(self.model.busy)), "next_token": token}]
        return super().own_route(path, request)


class FakeLlamaCppPython(_FastApi):
    """`locked` lists the requests that took its lock, each of which would cut a user's stream."""

    owner = "me"
    title = "🦙 llama.cpp Python API"

    @property
    def locked(self):
        return [r.path for r in self.requests if r.method == "POST" or r.path == "/v1/models"]


class FakeLmDeploy(_FastApi):
    owner = "lmdeploy"

    async def admit(self, model, request):
        if model.state == "sleeping":
            return self.failure(503, "Engine is sleeping")
        return await super().admit(model, request)

    def own_route(self, path, request):
        return {"is_sleeping": self.model.state == "sleeping"} if path == "/is_sleeping" else None


class FakeTabbyApi(_FastApi):
    owner = "tabbyAPI"

    async def route(self, path, request):
        loaded = [self.entry(self.models[name]) for name in self.loaded]
        if path == "/v1/models":
            return {"object": "list", "data": loaded}
        if path == "/v1/model":
            held = loaded and not self.model.embedding
            return loaded[0] if held else self.failure(503, "No models are currently loaded.")
        if path == "/v1/model/embedding":
            none = self.failure(503, "No embedding models are currently loaded.")
            return loaded[0] if loaded and self.model.embedding else none
        if path == "/.well-known/serviceinfo":
            return {"version": 0.1, "software": {"name": "TabbyAPI"}}
        if request.method == "POST" and not loaded:
            return Response("Internal Server Error", 500)
        return await super().route(path, request)


class FakeTransformers(_FastApi):
    owner = "HuggingFaceTB"

    def entry(self, model):
        status = {"value": "loaded" if model.state == "loaded" else "unloaded"}
        return super().entry(model) | {"created": 0 if model.kind else 1.7e9, "status": status}

    def own_route(self, path, request):
        return self.failure(405, "Method Not Allowed") if path == "/load_model" else None


class FakeTei(FakeOpenAI):
    rerank_path = "/rerank"
    cannot_chat = (404, "")
    cannot_rerank = (424, "model is not a re-ranker model")

    def pick(self, name, request):
        return self.model

    def ranking(self, scores):
        return [{"index": index, "score": score} for index, score in scores]

    async def route(self, path, request):
        if path == "/info":
            kind = _kind(self.model, "embedding", "embedding", "reranker")
            return {"model_id": self.model.name, "model_type": {kind: {}}, "version": self.version}
        if path == "/rerank" and "texts" not in request.json:
            return self.failure(422, "missing field `texts`")
        if path == "/v1/embeddings" and (self.model.reranks or self.model.kind):
            return self.failure(424, "Model is not an embedding model")
        return await super().route(path, request) if path in {"/rerank", "/v1/embeddings"} else None


class FakeInfinity(_FastApi):
    owner = "infinity"
    title = "♾️ Infinity - Embedding Inference Server"
    url_prefix = ""

    def entry(self, model):
        return super().entry(model) | {"capabilities": [_kind(model, "embed", "embed", "rerank")]}

    async def route(self, path, request):
        for name in ("models", "embeddings", "rerank"):
            if path == f"{self.url_prefix}/{name}":
                return await super().route(f"/v1/{name}", request)
        return await super().route(path, request) if path == "/docs" else None


class FakeLiteLlm(_FastApi):
    owner = "openai"
    open_paths = ("/health/liveliness", "/running", "/docs")

    def own_route(self, path, request):
        return '"I\'m alive!"' if path == "/health/liveliness" else None
