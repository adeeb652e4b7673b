import asyncio
from contextlib import suppress

import pytest

from probed.web import bodies
from probed.web import server as listener
from tests.support.waiting import until
from tests.unit.web.fake_backend import healthy

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPLOAD = b"POST /targets/chat/replies HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n\r\n"
SLOW_CLIENTS = {"silent": b"", "half a head": HEALTH[:20], "half a body": UPLOAD, "idle": HEALTH}


async def read_to_end(reader):
    with suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 30)


@pytest.mark.parametrize("kind", SLOW_CLIENTS)
@pytest.mark.virtual_time
async def test_a_slow_client_is_dropped(call, monkeypatch, kind):
    monkeypatch.setattr(listener, "STALL_TIMEOUT_S", 0.1)
    monkeypatch.setattr("probed.web.bodies.BODY_TIMEOUT_S", 3600)
    reader, _ = await call.connect(SLOW_CLIENTS[kind])
    await read_to_end(reader)
    assert reader.at_eof()


@pytest.mark.virtual_time
async def test_dripping_earns_no_time(call, monkeypatch):
    monkeypatch.setattr(listener, "STALL_TIMEOUT_S", 0.2)
    reader, writer = await call.connect(b"GET /health HTTP/1.1\r\nX: ")
    await until(lambda: reader.at_eof() or reader.exception() or writer.write(b"a"))


async def test_a_client_that_never_reads_is_dropped(backend, call, monkeypatch):
    monkeypatch.setattr(listener, "STALL_TIMEOUT_S", 0.3)
    backend.targets |= {f"t{n}": healthy(f"t{n}") for n in range(500)}
    _, writer = await call.connect(b"GET /status HTTP/1.1\r\nHost: localhost\r\n\r\n" * 100)
    writer.transport.pause_reading()
    await until(lambda: writer.is_closing() or writer.write(b"\r\n"))


@pytest.mark.parametrize("kind", SLOW_CLIENTS)
async def test_slow_clients_are_bounded_and_lock_nobody_out(call, monkeypatch, kind):
    monkeypatch.setattr(listener, "CONNECTIONS_MAX", 10)
    monkeypatch.setattr(listener, "STALL_TIMEOUT_S", 3600)
    ends = []
    for _ in range(30):
        reader, _ = await call.connect(SLOW_CLIENTS[kind])
        ends.append(asyncio.create_task(read_to_end(reader)))
    assert (await call("POST", "/targets/chat/replies", json={"text": "Paris."}))[0] == 200
    await until(lambda: sum(not end.done() for end in ends) == 9)


async def test_unfinished_uploads_share_one_memory_bound(call, monkeypatch):
    monkeypatch.setattr(listener, "UNANSWERED_MAX_BYTES", 100_000)
    monkeypatch.setattr(listener, "STALL_TIMEOUT_S", 3600)
    monkeypatch.setattr("probed.web.bodies.BODY_TIMEOUT_S", 3600)
    greedy, _ = await call.connect(UPLOAD + b" " * 90_000)
    await call("GET", "/health")
    await call.connect(UPLOAD + b" " * 20_000)
    await read_to_end(greedy)
    for _ in range(10):  # what has been answered no longer counts
        assert (await call("POST", "/targets/chat/replies", json={"error": "e" * 30_000}))[0] == 200


async def test_rendering_lets_other_work_run(monkeypatch):
    monkeypatch.setattr(bodies, "SLICE_S", 0)
    order = []

    def pieces():
        for piece in (b"a", b"b"):
            order.append(piece)
            yield piece

    asyncio.get_running_loop().call_soon(order.append, "a probe")
    assert await bodies.render_in_slices(pieces()) == [b"ab"]
    assert order == [b"a", "a probe", b"b"]
