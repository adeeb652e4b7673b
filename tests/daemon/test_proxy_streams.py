"""What gateways, SDKs and browsers get while a request waits, is refused or is cut."""

import asyncio
import json
import time
from itertools import pairwise

import aiohttp
import pytest

from probed.model.units import Phase
from tests.support.fake_servers import FakeLlama, FakeOllama
from tests.support.ports import free_port
from tests.support.proxy import PROMPT, by_prompt, proxy_alone

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE = "Hello there!", "G" * 64
PAGE = "https://chat.invalid"
FRAME = b'data: {"choices": [{"delta": {"content": "Hello"}}]}\n\n'


async def raw_stream(user, version="1.1", origin=None):
    """Asks for a stream. Returns when each piece came, and all of them."""
    body = json.dumps({"model": user.model, "messages": [{"content": PROMPT}], "stream": True})
    head = f"POST {user.path} HTTP/{version}\r\nHost: h\r\nContent-Type: application/json\r\n"
    head += f"Origin: {origin}\r\n" if origin else ""
    reader, writer = await asyncio.open_connection("127.0.0.1", user.port)
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    times, received = [time.monotonic()], b""
    try:
        while data := await reader.read(1 << 16):
            times.append(time.monotonic())
            received += data
    finally:
        writer.close()
    return times, received


async def loads(server, unit, daemon):
    server.loading, unit.started = True, time.monotonic()
    daemon.core.probe("chat")
    await daemon.reaches("starting")
    await asyncio.sleep(2)
    asyncio.get_running_loop().call_later(45, setattr, server, "loading", False)


def longest_gap_s(times):
    return max(later - earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_a_held_stream_gets_comments_and_then_its_reply(behind, unit, version):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        await loads(server, unit, daemon)
        parsed = asyncio.create_task(user.ask(stream=True))
        times, received = await raw_stream(user, version)
        assert longest_gap_s(times) <= 10 and received.count(b"HTTP/1.1") == 1
        ending = b"data: [DONE]\n\n" + (b"\r\n0\r\n\r\n" if version == "1.1" else b"")
        assert received.endswith(ending)
        assert (await parsed).text == HELLO


async def test_a_format_without_comments_gets_none(behind, unit):
    async with FakeOllama() as server, behind(server) as (daemon, user):
        server.text, unit.restart_s = GARBAGE, 30
        daemon.core.probe("chat")
        await daemon.reaches("restarting")
        await asyncio.sleep(2)
        times, received = await raw_stream(user)
        assert longest_gap_s(times) > 20 and b"probed" not in received and b"there" in received


async def test_an_error_after_comments_comes_as_a_frame(behind, unit):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        await loads(server, unit, daemon)
        server.error = by_prompt((400, "the prompt is too long"), None)
        answer = await user.ask(stream=True)
        assert "the prompt is too long" in answer.error
        assert answer.frames[-1]["error"]["code"] == 400


@pytest.mark.parametrize("allowed", [True, False])
async def test_comments_show_a_reply_to_no_page_that_the_server_would_not(behind, unit, allowed):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.headers = {"Access-Control-Allow-Origin": PAGE} if allowed else {}
        await raw_stream(user, origin=PAGE)
        await loads(server, unit, daemon)
        _, received = await raw_stream(user, origin=PAGE)
        assert (b": probed is waiting" in received, PAGE.encode() in received) == (allowed, allowed)


@pytest.mark.parametrize(("allowed", "status"), [(True, 204), (False, 503)])
async def test_a_page_that_may_use_the_server_can_read_a_refusal(behind, unit, allowed, status):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.headers = {"Access-Control-Allow-Origin": "*"} if allowed else {}
        await raw_stream(user, origin=PAGE)
        await server.stop()
        unit.phase = Phase.STOPPED
        refusal = await user.ask()
        assert refusal.headers["Access-Control-Allow-Origin"] == "*"
        assert "Retry-After" in refusal.headers["Access-Control-Expose-Headers"]
        asks = {"Origin": PAGE, "Access-Control-Request-Headers": "content-type"}
        async with aiohttp.request("OPTIONS", user.url + user.path, headers=asks) as preflight:
            assert preflight.status == status


@pytest.mark.parametrize(("cooldown", "retries"), [(40, None), (3000, "false")])
async def test_a_refusal_puts_no_sdk_to_sleep_for_long(behind, cooldown, retries):
    async with FakeLlama() as server, behind(server, cooldown=cooldown, proxy_wait=20) as (_, user):
        for _ in range(2):
            server.text = GARBAGE
            answer = await user.ask()
        assert (answer.status, answer.headers.get("X-Should-Retry")) == (503, retries)
        assert 30 < int(answer.headers["Retry-After"]) <= 60


@pytest.mark.parametrize(
    ("body", "ends"),
    [
        (FRAME + b"data: [DONE]\n\n", "whole"),
        (FRAME + b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n', "whole"),
        (b"data: what probed cannot read\n\n", "whole"),
        (FRAME, "with an error"),
        (b"", "with an error"),
    ],
)
async def test_a_cut_stream_that_is_not_chunked_does_not_look_whole(body, ends):
    response = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + body
    async with FakeLlama() as server, proxy_alone(server.url) as user:
        server.routes[user.path] = response
        _, received = await raw_stream(user, "1.0")
        assert received.startswith(response)
        added = received.removeprefix(response)
        assert added == b"" if ends == "whole" else b'\n\ndata: {"error"' in b"\n\n" + added


async def test_nor_does_one_that_is_cut_in_mid_frame():
    response = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + FRAME + b"data: {"
    async with FakeLlama() as server, proxy_alone(server.url) as user:
        server.routes[user.path] = response
        with pytest.raises(ConnectionResetError):
            await raw_stream(user, "1.0")


async def test_nor_does_one_that_follows_comments(behind, unit):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        await loads(server, unit, daemon)
        cut = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + FRAME
        server.routes[user.path] = lambda r: cut if r.prompt == PROMPT else server.handle(r)
        answer = await user.ask(stream=True)
        assert (answer.text, "the server failed" in answer.error) == ("Hello", True)


async def test_nor_does_one_that_the_proxy_s_own_end_cuts():
    async def serve(reader, writer):
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + FRAME)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", port := free_port()):
        async with proxy_alone(f"http://127.0.0.1:{port}") as user:
            asking = asyncio.create_task(raw_stream(user, "1.0"))
            await asyncio.sleep(1)
        with pytest.raises(ConnectionResetError):
            await asking
