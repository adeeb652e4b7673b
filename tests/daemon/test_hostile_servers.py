"""Whatever a server sends gets a verdict, costs bounded memory, and holds up no other target."""

import asyncio
import functools
import zlib

import pytest

from probed.model.servers import MODELS_MAX
from tests.support.daemon import Restarter
from tests.support.fake_servers import FakeOllama, FakeVllm, HttpServer, Response
from tests.support.process import Process, probed_again
from tests.support.waiting import until

GROWTH_MAX_MB = 30
STREAM = {"Content-Type": "text/event-stream"}


def endless(piece, first=b"", pause_s=0):
    async def body():
        yield first or piece
        while True:
            await asyncio.sleep(pause_s)
            yield piece

    return lambda _request: Response(body(), 200, STREAM)


def frame(text):
    """One that both protocols read. `text` is bytes, as they stand between the JSON's quotes."""
    return b'data: {"choices":[{"delta":{"content":"%b"}}],"message":{"content":"%b"}}\n\n' % (
        text,
        text,
    )


def whole(text):
    last = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}],"done":true}\n\n'
    return Response(frame(text) + last + b"data: [DONE]\n\n", 200, STREAM)


@functools.cache
def bomb():
    """A gibibyte of zeros in a megabyte."""
    packer = zlib.compressobj(9, wbits=31)
    first, again = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + again * 1023


BAD_BODY, SILENT = {"bad_body"}, {"timeout", "stalled"}
DEGENERATE = {"char_run", "loop", "salad"}
REPLIES = {
    "an endless line": (endless(b"x" * 65536, b"data: "), BAD_BODY),
    "endless blank lines": (endless(b"\n" * 65536), BAD_BODY),
    "endless tokens": (endless(frame(b"and on ") * 500), DEGENERATE),
    "endless empty frames": (endless(b"data: {}\n\n" * 5000), BAD_BODY | SILENT),
    "dripping bytes": (endless(b"x", b"data: ", 0.01), SILENT),
    "dripping comments": (endless(b": keep-alive\n\n", pause_s=0.01), SILENT),
    "a compression bomb": (lambda _: Response(bomb(), 200, {"Content-Encoding": "gzip"}), BAD_BODY),
    "deeply nested JSON": (Response(b'data: {"a":' + b"[" * 150_000 + b"\n\n"), BAD_BODY),
    "a nested error": (
        Response(b'{"error":' * 900 + b'"deep"' + b"}" * 900, 500),
        {"server_error"},
    ),
    "very wide JSON": (Response(b"[" + b"{}," * 300_000 + b"{}]"), BAD_BODY),
    "invalid UTF-8": (whole(b"Hi\xff a\xc3 b\xed\xa0\x80 c\xf8 d"), DEGENERATE),
    "only invalid UTF-8": (whole(b"\xff\xfe\xc3\x28\xed\xa0\x80\xf8"), DEGENERATE),
    "lone surrogates": (whole(rb"Hi\ud83d a\ud83e b\udc00 c\udfff d"), DEGENERATE),
    "only lone surrogates": (whole(rb"\ud83d\ud83e\ud83d \udc00\udfff\ud800"), DEGENERATE),
    "lone surrogates in an error": (
        Response(rb'{"error":{"message":"\ud800 \u0000 \u001b[2J"}}', 500),
        {"server_error"},
    ),
    "endless headers": (b"HTTP/1.1 200 OK\r\n" + b"X-More: yes\r\n" * 100_000, BAD_BODY),
}


async def every_page_is_served(daemon):
    for path in ("/status", "/metrics", "/incidents", "/health"):
        await daemon.get(path)
    assert await daemon.problems() == ""


@pytest.fixture
async def good():
    async with FakeVllm() as server:
        yield server


@pytest.mark.parametrize("kind", REPLIES)
async def test_a_hostile_reply(tmp_path, good, kind):
    """As the reply to a probe in either protocol, and as the answer to every request at all."""
    reply, causes = REPLIES[kind]
    async with (
        FakeVllm() as openai,
        FakeOllama() as ollama,
        FakeVllm() as everywhere,
        Restarter() as never,
        Restarter() as restarter,
    ):
        hostile = {"openai": openai, "ollama": ollama, "everywhere": everywhere}
        quick = {"timeout": 1, "interval": 0.3, "turn_wait": 0, "failure_threshold": 2}
        targets = {name: {"url": server.url, **quick} for name, server in hostile.items()}
        # A flood may leave no time to see that nobody else is connected, which holds the restart.
        targets["openai"] |= {"max_restarts": 1, "busy_limit": 1, **restarter.config}
        targets["good"] = {"url": good.url, **never.config}
        async with Process(tmp_path, **targets) as daemon:
            await daemon.call("POST", "/targets/openai/pause")
            for name in targets:
                await daemon.reaches("healthy", name)
            await every_page_is_served(daemon)
            peak_mb = daemon.peak_mb

            for server in (openai, ollama):
                server.routes[server.chat_path] = reply
            everywhere.routes["*"] = reply
            for name in ("openai", "ollama"):
                await daemon.shows(lambda status: status["cause"] in causes, name)
            await daemon.shows(lambda status: status["verdict"] != "ok", "everywhere")
            await probed_again(good)

            await daemon.call("POST", "/targets/openai/resume")
            await until(lambda: restarter.count)  # so that the reply goes into an incident
            await every_page_is_served(daemon)
            assert daemon.peak_mb - peak_mb < GROWTH_MAX_MB
            assert "\x1b" not in daemon.log

            for name, server in hostile.items():
                server.routes.clear()
                await daemon.reaches("healthy", name)
            assert never.count == 0
            assert "good: suspect" not in daemon.log
            assert await daemon.stop() == 0
            await daemon.start()
            assert len(await daemon.outcomes()) == 1


async def test_a_redirect_is_a_mistake_and_is_not_followed(tmp_path, good):
    async with FakeVllm() as server, HttpServer() as elsewhere, Restarter() as never:
        chat = {"url": server.url, "grace": 0, "api_key_env": "KEY", **never.config}
        env = {"KEY": "not-for-others"}
        async with Process(tmp_path, env=env, chat=chat, good={"url": good.url}) as daemon:
            for path in (server.chat_path, "*"):
                await daemon.reaches("healthy")
                server.routes[path] = Response("", 307, {"Location": elsewhere.url + path})
                await daemon.reaches("misconfigured", verdict="httperror")
                await probed_again(good)
                server.routes.clear()
            assert (elsewhere.requests, never.count) == ([], 0)


@pytest.mark.parametrize(
    "name",
    ['\ud800"} 1\nforged_metric{a="\0\x1b[2J\nchat: forged', "long" * 50_000],
    ids=["forged lines", "very long"],
)
async def test_a_hostile_model_name_stays_text(tmp_path, name):
    async with FakeVllm(name) as server, Restarter(server.heal) as restarter:
        server.pick = lambda *_: server.model
        async with Process(tmp_path, chat={"url": server.url, **restarter.config}) as daemon:
            await daemon.reaches("healthy", verdict="ok")
            server.text = "GGGG"
            await daemon.reaches("healthy", restarts=1)
            await every_page_is_served(daemon)
            assert "\nforged_metric" not in await daemon.get("/metrics")
            assert "\nchat: forged" not in daemon.log and "\x1b" not in daemon.log
            assert await daemon.stop() == 0
            await daemon.start()
            await daemon.reaches("healthy", verdict="ok", restarts=1)
            await every_page_is_served(daemon)


async def test_a_server_that_names_new_models_for_ever(tmp_path, good):
    def listing(request):
        server.models.clear()
        for number in range(100):
            server.install(f"{len(server.requests)}-{number}:latest", state="loaded")
        return server.handle(request)

    async with FakeOllama() as server:
        targets = {"chat": {"url": server.url}, "good": {"url": good.url}}
        async with Process(tmp_path, **targets) as daemon:
            await daemon.reaches("healthy", verdict="ok")
            await every_page_is_served(daemon)
            peak_mb = daemon.peak_mb
            server.routes["/api/ps"] = listing
            await until(lambda: server.paths.count("/api/ps") > 30, timeout=120)
            await probed_again(good)
            assert len((await daemon.status())["models"]) <= MODELS_MAX
            assert len(await daemon.get("/metrics")) < 100_000
            assert daemon.peak_mb - peak_mb < GROWTH_MAX_MB
