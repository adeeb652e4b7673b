"""Fake model servers that speak the recorded protocols and fail on request.

    async with FakeLlama() as server:      # server.url
        server.text = "GGGGGGGG"           # any field of Behaviour, for every model
        server.models["smol"].hang = True  # or for one
        server.heal()
        await server.stop()                # connections are refused until server.start()

    async with FakeOllama("a:latest", "b:latest", idle_s=2) as server:  # both loaded
        server.install("c:latest")         # known, but not loaded
        server.use("a:latest")             # a user's request: loads it, or resets its timer
        assert server.effects == []        # what requests over HTTP did to the models

    with in_thread(FakeVllm()) as server:  # for a test that blocks
        ...

`server.requests` logs every request and `server.chats` those that ask for text.
`server.routes[path]` overrides a route with a Response, raw bytes, or a function of the request.
"""

from tests.support.fake_servers.engine import Behaviour, FakeModel, FakeServer
from tests.support.fake_servers.http import HANG, HttpServer, Request, Response, in_thread
from tests.support.fake_servers.ollama import FakeOllama
from tests.support.fake_servers.openai_style import (
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeLmStudio,
    FakeMinimal,
    FakeOpenAI,
    FakeSglang,
    FakeTgi,
    FakeVllm,
)
from tests.support.fake_servers.others import (
    FakeIkLlama,
    FakeImitator,
    FakeInfinity,
    FakeKoboldCpp,
    FakeLemonade,
    FakeLiteLlm,
    FakeLlamaCppPython,
    FakeLmDeploy,
    FakeLocalAi,
    FakeTabbyApi,
    FakeTei,
    FakeTransformers,
)

__all__ = [
    "HANG",
    "Behaviour",
    "FakeIkLlama",
    "FakeImitator",
    "FakeInfinity",
    "FakeKoboldCpp",
    "FakeLemonade",
    "FakeLiteLlm",
    "FakeLlama",
    "FakeLlamaCppPython",
    "FakeLlamaRouter",
    "FakeLlamaSwap",
    "FakeLmDeploy",
    "FakeLmStudio",
    "FakeLocalAi",
    "FakeMinimal",
    "FakeModel",
    "FakeOllama",
    "FakeOpenAI",
    "FakeServer",
    "FakeSglang",
    "FakeTabbyApi",
    "FakeTei",
    "FakeTgi",
    "FakeTransformers",
    "FakeVllm",
    "HttpServer",
    "Request",
    "Response",
    "in_thread",
]
