"""What every fake model server has in common: models, their timers, and ways to fail."""

import asyncio
import re
import time
from dataclasses import dataclass, field, fields
from typing import Any

from tests.support.fake_servers.http import HttpServer, Response, forever


@dataclass
class Behaviour:
    """How a model answers. `text`, `reasoning`, `tool_calls`, `logprob` and `error` may be
    functions of the request. Clearing `hang` or `busy` lets waiting requests through.
    """

    text: Any = "Hello there!"  # or a list of tokens
    reasoning: Any = ""
    tool_calls: Any = None  # sent after the text
    logprob: Any = -0.5  # of each token, with four others below it; None is NaN
    finish_reason: str = "stop"
    vector: Any = (0.6, 0.8)
    scores: Any = (-8.1, -0.2)  # of a reranker's passages
    tokens_per_s: float = 50.0  # as reported, where the server reports it
    error: Any = None  # (status, message), in place of a reply
    stream_error: Any = None  # (status, message), after the tokens
    hang: bool = False  # no answer at all, and the counters stand still
    busy: Any = None  # a user holds the only slot, and counters are "moving" or "still"
    stall_after: Any = None  # this many tokens, then silence
    cut_after: Any = None  # this many tokens, then the stream ends without its last frame
    reset_after: Any = None  # this many tokens, then the connection drops
    drip_s: float = 0.0  # before each token


BEHAVIOUR = {each.name for each in fields(Behaviour)}


class Changing:
    """Lets requests wait for a change of attributes, which a test may make from any thread."""

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        for loop, changed in tuple(vars(self).get("_waiting", ())):
            loop.call_soon_threadsafe(changed.set)

    async def wait_while(self, condition):
        changed = asyncio.Event()
        waiter = asyncio.get_running_loop(), changed
        vars(self).setdefault("_waiting", []).append(waiter)
        try:
            while condition():
                await changed.wait()
                changed.clear()
        finally:
            self._waiting.remove(waiter)


@dataclass
class FakeModel(Behaviour, Changing):
    name: str = ""
    state: str = "loaded"  # or loading, sleeping, unloaded
    idle_s: Any = None  # it sleeps or unloads after this long without a request
    embedding: bool = False
    reranks: bool = False
    kind: str = ""  # in the server's own words, if it neither chats, embeds nor reranks
    cloud: bool = False
    digest: str = "665b38b0"
    context_length: int = 4096
    load_options: dict = field(default_factory=dict)  # Ollama's, besides the context size
    vram_share: float = 1.0
    heals_on_unload: bool = False
    used_at: float = 0.0  # on the wall clock
    steps: int = 0
    exit_code: int = 0  # of a router's child that is unloaded

    def heal(self):
        for name, value in vars(Behaviour()).items():
            setattr(self, name, value)


class FakeServer(HttpServer, Changing):
    """Keyword arguments set attributes. Setting a field of Behaviour sets it on every model."""

    default_model = "smol"
    idle_state = "unloaded"
    open_paths = ("/health",)  # need no key
    chat_path = "/v1/chat/completions"

    def __init__(self, *names, idle_s=None, embedding=False, reranks=False, **settings):
        self.models = {}
        super().__init__()
        self.effects = []  # ("load" | "reload" | "wake" | "timer" | "keep_alive" | "unload", model)
        self.api_key = None
        self.version = "1.0.0"
        self.loading = False  # the whole server
        self.frozen = False  # no route answers, as after SIGSTOP
        self.prefix = ""  # of every path
        for name in names or [self.default_model]:
            self.install(name, state="loaded", idle_s=idle_s, embedding=embedding, reranks=reranks)
        for name, value in settings.items():
            assert name in BEHAVIOUR or hasattr(self, name), f"no setting called {name}"
            setattr(self, name, value)

    def __setattr__(self, name, value):
        if name in BEHAVIOUR:
            for model in self.models.values():
                setattr(model, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def model(self):
        """The first one."""
        return next(iter(self.models.values()))

    @property
    def chats(self):
        asked = (r for r in self.requests if r.path.endswith(self.chat_path))
        return [request for request in asked if request.json and request.json.get("messages")]

    @property
    def loaded(self):
        self._expire()
        return [name for name, model in self.models.items() if model.state == "loaded"]

    def install(self, name, state="unloaded", **settings):
        self.models[name] = FakeModel(name=name, state=state, used_at=time.time(), **settings)
        return self.models[name]

    def use(self, name=None):
        """Somebody else's request has just ended."""
        model = self.models[name] if name else self.model
        model.state, model.used_at = "loaded", time.time()
        model.steps += 10

    def heal(self):
        self.frozen = self.loading = False
        for model in self.models.values():
            model.heal()

    async def respond(self, request):
        await self.wait_while(lambda: self.frozen)
        self._expire()
        return await super().respond(request)

    async def handle(self, request):
        path = request.path.removeprefix(self.prefix)
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self.api_key and key != self.api_key and path not in self.open_paths:
            return self.failure(401, f"Invalid API Key {key}".strip())
        response = None
        if request.path.startswith(self.prefix):
            response = await self.route(path, request)
        if response is None:
            return self.failure(404, "Not Found")
        return response if isinstance(response, Response) else Response(response)

    async def route(self, path, request):
        """A Response, its body, or None for an unknown path."""
        raise NotImplementedError

    def failure(self, status, message):
        return Response({"error": {"code": status, "message": message}}, status)

    def touch(self, model):
        """What a request that reaches a model does to it."""
        if model.state != "loaded":
            self.effects.append(("wake" if model.state == "sleeping" else "load", model.name))
        elif model.idle_s is not None:
            self.effects.append(("timer", model.name))
        model.state, model.used_at = "loaded", time.time()

    def unload(self, model):
        self.effects.append(("unload", model.name))
        model.state = "unloaded"
        if model.heals_on_unload:
            model.heal()

    def read_steps(self, model):
        model.steps += model.busy == "moving"
        return model.steps

    async def admit(self, model, request):
        """Wait for the model's slot. Returns the error response, if there is to be one."""
        self.touch(model)
        if error := value_for(model.error, request):
            return self.failure(*error)
        await model.wait_while(lambda: model.hang or model.busy)
        return None

    async def tokens(self, model, request):
        """Yields (is reasoning, text, logprobs entry or None)."""
        pieces = [(True, token) for token in _split(value_for(model.reasoning, request))]
        pieces += [(False, token) for token in _split(value_for(model.text, request))]
        logprob = value_for(model.logprob, request)
        stops = [
            n for n in (model.stall_after, model.cut_after, model.reset_after) if n is not None
        ]
        for thinking, token in pieces[: min(stops, default=None)]:
            await asyncio.sleep(model.drip_s)
            model.steps += 1
            yield thinking, token, _entry(token, logprob) if request.json.get("logprobs") else None
        if model.stall_after is not None:
            await forever()
        if model.reset_after is not None:
            raise ConnectionResetError
        model.used_at = time.time()

    async def message(self, model, request, reasoning_key):
        """The whole reply, for a request that does not stream."""
        message = {"role": "assistant", "content": ""}
        async for thinking, token, _ in self.tokens(model, request):
            key = reasoning_key if thinking else "content"
            message[key] = message.get(key, "") + token
        return message | tool_calls(model, request)

    def _expire(self):
        for model in self.models.values():
            idle = model.state == "loaded" and model.idle_s is not None and not model.busy
            if idle and time.time() > model.used_at + model.idle_s:
                model.state = self.idle_state


def tool_calls(model, request):
    calls = value_for(model.tool_calls, request)
    return {"tool_calls": calls} if calls else {}


def value_for(setting, request):
    return setting(request) if callable(setting) else setting


def _split(text):
    return re.findall(r"\s*\w{1,8}|\s*\S|\s+", text) if isinstance(text, str) else text


def _entry(token, logprob):
    top = [
        {"token": text, "logprob": None if logprob is None else logprob - rank}
        for rank, text in enumerate([token, "Hi", "Hey", "Good", "I"])
    ]
    return {**top[0], "top_logprobs": top}
