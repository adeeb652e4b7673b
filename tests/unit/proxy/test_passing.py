"""The proxy with no daemon, between raw sockets: every byte passes as it came."""

import asyncio
import gzip
import json
import random
import select
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from itertools import pairwise

import pytest
import trustme

from probed.activity.proxy_protocol import AdmissionUpdate, DaemonAnswer
from probed.config import Address, Target
from probed.proxy import messages, run
from probed.proxy.tcp import TcpNetwork
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.proxy import no_daemon, proxy_alone
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

CHAT = b"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chat(body=b"{}"):
    return CHAT + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


@asynccontextmanager
async def between(serve, ask=no_daemon):
    """Yields `connect()`, which gives a client's reader and writer."""
    opened, port = [], free_port()

    async def guarded(reader, writer):
        opened.append(writer)
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await serve(reader, writer)
        writer.close()

    async def connect():
        reader, writer = await asyncio.open_connection("127.0.0.1", user.port)
        opened.append(writer)
        return reader, writer

    server = await asyncio.start_server(guarded, "127.0.0.1", port)
    async with server, proxy_alone(f"http://127.0.0.1:{port}", ask) as user:
        connect.proxy = user.proxy
        yield connect
        for writer in opened:
            writer.transport.abort()


async def answer_ok(reader, writer):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(OK)
    await reader.read()


async def in_pieces(writer, data, rng):
    most = rng.choice([1, 7, 300, 100_000]) if len(data) < 3000 else rng.choice([999, 100_000])
    while data:
        size = rng.randint(1, most)
        writer.write(data[:size])
        data = data[size:]
        await asyncio.sleep(0.001)


def framed(body, rng):
    """Headers, a blank line and the body, framed in one of the ways that HTTP allows."""
    odd = b"x-ODD:  two  spaces \r\nSet-Cookie: a\r\nSet-Cookie: b\xe9\r\n"
    if rng.random() < 0.5:
        return odd + b"content-LENGTH: %d\r\n\r\n%s" % (len(body), body)
    cuts = sorted({0, len(body), *(rng.randint(0, len(body)) for _ in range(5))})
    parts = [body[a:b] for a, b in pairwise(cuts)]
    chunks = b"".join(b"%X%s\r\n%s\r\n" % (len(p), rng.choice([b"", b";x=1"]), p) for p in parts)
    trailer = rng.choice([b"", b"Checksum: 1\r\n"])
    return odd + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n" + trailer + b"\r\n"


def some_exchange(rng):
    path = rng.choice(
        [b"/v1/chat/completions", b"/api/chat", b"/v1/embeddings", b"/a/../%2f?x=%zz"]
    )
    frame = json.dumps({"choices": [{"delta": {"content": "é G" * rng.randint(0, 30)}}]}).encode()
    bodies = [b"", b"data: %s\n\n" % frame * 9, frame, gzip.compress(frame), b'{"model": "a"}']
    bodies.append(rng.randbytes(rng.choice([10, 200_000])))
    request = b"POST %s HTTP/1.1\r\nHost: evil.example\r\n" % path + framed(rng.choice(bodies), rng)
    early = rng.choice([b"", b"", b"HTTP/1.1 103 Early Hints\r\nLink: <a>\r\n\r\n"])
    status = rng.choice([b"200 Fine", b"200 OK", b"404 No", b"500 ", b"503 Later"])
    kind = rng.choice([b"", b"Content-Type: text/event-stream\r\n", b"Content-Encoding: gzip\r\n"])
    return request, early + b"HTTP/1.1 %s\r\n%s" % (status, kind) + framed(rng.choice(bodies), rng)


@pytest.mark.parametrize("seed", range(8))
async def test_content_that_looks_like_a_chunk_is_not_taken_for_one(seed):
    rng = random.Random(seed)
    contents = [b"1", b"8", b"3\r\nabc\r\n", b"0\r\n\r\n", b"1\r\n1\r\n"]
    writes = [STREAM]
    for content in rng.choices(contents, k=40):
        parts = [b"%x\r\n" % len(content), content, b"\r\n"]
        writes += parts if rng.random() < 0.4 else [b"".join(parts)]
    writes.append(b"0\r\n\r\n")

    async def serve(reader, writer):
        await reader.readexactly(len(chat()))
        for data in writes:
            writer.write(data)
            await asyncio.sleep(0.001)
        await reader.read()

    async with between(serve) as connect:
        reader, writer = await connect()
        for _ in range(2):  # the second needs the first's end to have been found
            writer.write(chat())
            assert await reader.readexactly(len(b"".join(writes))) == b"".join(writes)


@pytest.mark.parametrize("seed", range(24))
async def test_any_split_into_chunks_arrives_byte_for_byte(seed, monkeypatch):
    rng = random.Random(seed)
    exchanges = [some_exchange(rng) for _ in range(4)]
    expected, received = iter(exchanges), []
    monkeypatch.setattr(messages, "MESSAGE_MAX_BYTES", rng.choice([150, 100_000, 4 << 20]))

    async def serve(reader, writer):
        request, response = next(expected)
        received.append(await reader.readexactly(len(request)))
        await in_pieces(writer, response, rng)
        received.append(await reader.read())

    async with between(serve, finds_it_sound if seed % 2 else no_daemon) as connect:
        reader, writer = await connect()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(in_pieces(writer, b"".join(r for r, _ in exchanges), rng))
            for _, response in exchanges:
                assert await reader.readexactly(len(response)) == response
        await asyncio.sleep(0.1)
        assert [each for each in received if each] == [request for request, _ in exchanges]
        assert connect.proxy._clients._budget.left == messages.TOTAL_MAX_BYTES


async def finds_it_sound(_message):
    return DaemonAnswer({"chat": AdmissionUpdate(shield=True, checked=1 << 30)})


@pytest.mark.parametrize(
    ("request_bytes", "response"),
    [
        (b"HEAD / HTTP/1.1\r\nHost: h\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 17\r\n\r\n"),
        (b"GET / HTTP/1.0\r\n\r\n", b"HTTP/1.0 200 OK\r\n\r\nuntil the end"),
        (chat(), b"HTTP/1.1 200 OK\r\n\r\nuntil the end"),
        (chat(), b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\ncut short"),
        (chat(), STREAM + b"5\r\ndata:\r\nnot a chunk at all\r\n"),
        (chat(), b"SSH-2.0-OpenSSH\r\n\r\n"),
    ],
)
@pytest.mark.parametrize("shielded", [False, True])
async def test_odd_and_broken_replies_pass_as_they_came(request_bytes, response, shielded):
    async def serve(reader, writer):
        await reader.readexactly(len(request_bytes))
        writer.write(response)

    async with between(serve, finds_it_sound if shielded else no_daemon) as connect:
        reader, writer = await connect()
        writer.write(request_bytes)
        assert await reader.read() == response


async def test_a_websocket_is_tunnelled():
    upgrade = b"Upgrade: websocket\r\nConnection: Upgrade\r\n\r\n"

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 101 Switching\r\n" + upgrade + b"first")
        while data := await reader.read(100):
            writer.write(data.upper())

    async with between(serve) as connect:
        reader, writer = await connect()
        writer.write(b"GET /v1/realtime HTTP/1.1\r\nHost: h\r\n" + upgrade)
        await reader.readuntil(upgrade + b"first")
        writer.write(b"\x81ping")
        writer.write_eof()
        assert await reader.read() == b"\x81PING"


async def test_the_server_decides_on_100_continue_and_may_answer_early():
    async def serve(reader, writer):
        if b"Key" in await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await reader.readexactly(2)
            writer.write(OK)
        else:
            writer.write(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")

    async with between(serve) as connect:
        head = b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        reader, writer = await connect()
        writer.write(CHAT + b"Key: 1\r\n" + head)
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"{}")
        assert await reader.readexactly(len(OK)) == OK
        writer.write(CHAT + head)
        assert (await reader.read()).startswith(b"HTTP/1.1 401 No")


@pytest.mark.parametrize("sent", [b"", STREAM])
@pytest.mark.parametrize("how", ["close", "abort"])
async def test_a_client_that_hangs_up_ends_the_generation(sent, how):
    seen = []

    async def serve(reader, writer):
        seen.append(await reader.readuntil(b"{}"))
        writer.write(sent)
        seen.append(await reader.read())

    async with between(serve) as connect:
        _, writer = await connect()
        writer.write(chat())
        await until(lambda: seen)
        getattr(writer.transport, how)()
        await until(lambda: len(seen) == 2, timeout=0.1)
        assert not connect.proxy.guards["chat"].active


async def test_a_client_that_only_stops_sending_still_gets_its_reply():
    async def serve(reader, writer):
        await reader.read()
        writer.write(OK)

    async with between(serve) as connect:
        reader, writer = await connect()
        writer.write(chat())
        writer.write_eof()
        assert await reader.read() == OK


async def test_a_client_that_reads_nothing_slows_the_server_and_is_then_dropped():
    sent, ended = [0], asyncio.Event()

    async def serve(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(STREAM)
        try:
            while True:
                writer.write(b"10000\r\n" + b":" * 0xFFFF + b"\n\r\n")
                await writer.drain()
                sent[0] += 0x10000
        finally:
            ended.set()

    async with between(serve) as connect:
        _, writer = await connect()
        writer.write(chat())
        await asyncio.sleep(30)
        assert 0 < (before := sent[0]) < 40 << 20  # what the kernel's buffers hold
        await asyncio.sleep(20)
        assert sent[0] == before
        await asyncio.wait_for(ended.wait(), 70)


async def test_a_large_upload_reaches_the_server_before_it_has_ended():
    size, got = 3 * messages.MESSAGE_MAX_BYTES, [0]

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        while got[0] < size + 1:
            got[0] += len(await reader.read(1 << 20))
        writer.write(OK)

    async with between(serve) as connect:
        reader, writer = await connect()
        writer.write(CHAT + b"Content-Length: %d\r\n\r\n" % (size + 1) + b"x" * size)
        await until(lambda: got[0] == size)
        assert connect.proxy._clients._budget.left == messages.TOTAL_MAX_BYTES
        writer.write(b"x")
        assert await reader.readexactly(len(OK)) == OK


@pytest.mark.parametrize(
    ("sent", "status", "says", "within_s"),
    [
        (b"GET / HTTP/1.1\r\nHost: h\r\nX: " + b"x" * 70_000, 431, "over 65,536 bytes", 1),
        (b"GET / HTTP/1.1\r\nHost: h\r\nX: " + b"x" * 70_000 + b"\r\n\r\n", 431, "over 65,536", 1),
        (b"\x16\x03\x01 a TLS handshake", 400, "not valid HTTP/1", 1),
        (b"GET / HTTP/1.1\r\nHost", 408, "head took over 10s", 11),
        (CHAT + b"Content-Length: 9\r\n\r\n{", 408, "stalled for 30s", 31),
        (CHAT + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n", 400, "badly framed", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_or_slow_request_gets_a_clear_refusal(sent, status, says, within_s):
    async with between(lambda reader, _: reader.read()) as connect:
        reader, writer = await connect()
        writer.write(sent)
        head, _, body = (await asyncio.wait_for(reader.read(), within_s)).partition(b"\r\n\r\n")
        assert int(head.split()[1]) == status
        assert says in json.loads(body)["error"]["message"]


async def test_idle_clients_are_closed_and_lock_nobody_out(monkeypatch):
    monkeypatch.setattr(run, "CONNECTIONS_MAX", 5)
    async with between(answer_ok) as connect:
        idle = [await connect() for _ in range(20)]
        reader, writer = await connect()
        writer.write(chat())
        assert await reader.readexactly(len(OK)) == OK
        answers = [await asyncio.wait_for(each.read(), 121) for each, _ in idle]
        assert [int(answer.split()[1]) for answer in answers] == [503] * 16 + [408] * 4
        assert await asyncio.wait_for(reader.read(), 121) == b""


async def test_clients_that_are_served_keep_their_place_at_the_bound(monkeypatch):
    monkeypatch.setattr(run, "CLIENTS_MAX", 2)
    async with between(lambda reader, _: reader.read()) as connect:
        for _ in range(2):
            (await connect())[1].write(chat())
        await asyncio.sleep(1)
        reader, writer = await connect()
        writer.write(chat())
        assert b"503 Service Unavailable" in await reader.read()
        assert len(connect.proxy.guards["chat"]._turns) == 2


@pytest.mark.parametrize(
    ("path", "shape"),
    [("/api/chat", ["error"]), ("/v1/messages", ["type", "error"]), ("/v1/responses", ["error"])],
)
async def test_a_server_that_is_down_is_a_502_in_the_route_s_shape(path, shape):
    async with proxy_alone(f"http://127.0.0.1:{free_port()}") as user:
        user.path = path
        answer = await user.ask()
        assert (answer.status, list(answer.frames[0])) == (502, shape)
        assert answer.error.startswith("probed: the server cannot be reached (no connection). Try")


async def test_it_adds_no_key_and_speaks_tls_to_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame-sesame")
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = FakeLlama()
    server._tls = context
    async with server:
        async with proxy_alone(server.url) as user:
            assert "TLS" in (await user.ask()).error
        settings = {"ca_file": str(tmp_path / "ca.pem"), "api_key_env": "KEY"}
        async with proxy_alone(server.url, **settings) as user:
            assert (await user.ask(stream=True)).text == "Hello there!"
            server.api_key = "sesame-sesame"
            assert (await user.ask()).status == 401


async def test_the_error_that_follows_a_hang_up_asks_for_no_recheck():
    async def serve(reader, writer):
        await reader.read()
        writer.write(b"HTTP/1.1 500 X\r\nContent-Length: 16\r\n\r\ncontext canceled")

    async with between(serve) as connect:
        _, writer = await connect()
        writer.write(chat())
        await asyncio.sleep(1)
        writer.close()
        await asyncio.sleep(1)
        guard = connect.proxy.guards["chat"]
        assert (guard._last_recheck, [reply.cause for reply in guard._replies]) == (0, [None])


@pytest.mark.parametrize("turns", range(6))
async def test_a_connection_that_comes_as_the_proxy_stops_is_served_or_left_waiting(turns):
    with socket.create_server(("127.0.0.1", 0)) as passed, socket.socket() as client:
        async with FakeLlama() as server:
            target = Target(name="chat", url=server.url, proxy=Address(*passed.getsockname()))
            async with run.running([target], TcpNetwork([passed]), no_daemon) as proxy:
                client.settimeout(5)
                client.connect(passed.getsockname())
                client.sendall(b"GET /health HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
                client.shutdown(socket.SHUT_WR)
                for _ in range(turns):  # of the event loop, over which asyncio takes it in
                    await asyncio.sleep(0)
                await proxy.close(5)
        left_waiting = select.select([passed], [], [], 0)[0]
        assert left_waiting or client.recv(12) == b"HTTP/1.1 200"
