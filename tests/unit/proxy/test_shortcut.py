"""Bytes that pass straight from a connection's callback, without waking the task that reads."""

import asyncio
from unittest.mock import Mock

import h11
import pytest

from probed.proxy.messages import MessageReader
from probed.proxy.peer import Peer
from tests.support.proxy import proxy_alone
from tests.support.token_streams import Connection, StandIn, TokenStream
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def connected():
    peer = Peer()
    peer.connection_made(Mock(asyncio.Transport, is_closing=lambda: False))
    return peer


def arrive(peer, data):
    peer.get_buffer(-1)[: len(data)] = data
    peer.buffer_updated(len(data))


async def waiting(read):
    task = asyncio.create_task(read)
    await asyncio.sleep(0)
    return task


async def test_no_bytes_overtake_those_that_the_shortcut_declined():
    peer, offered = connected(), []
    read = await waiting(peer.read(10, lambda data: offered.append(data) or data != b"b"))
    for data in (b"a", b"b", b"c"):
        arrive(peer, data)
    assert (offered, await read) == ([b"a", b"b"], b"bc")


async def test_the_time_limit_counts_from_the_last_bytes():
    peer, now = connected(), asyncio.get_running_loop().time
    read, began = await waiting(peer.read(10, lambda _: True)), now()
    for _ in range(3):
        await asyncio.sleep(8)
        arrive(peer, b"a")
    with pytest.raises(TimeoutError):
        await read
    assert now() - began == pytest.approx(34)


async def test_an_error_in_the_shortcut_reaches_the_reader():
    peer = connected()
    read = await waiting(peer.read(10, Mock(side_effect=KeyError)))
    arrive(peer, b"a")
    with pytest.raises(KeyError):
        await read


async def test_a_cancelled_read_takes_nothing_more():
    peer = connected()
    (await waiting(peer.read(10, lambda _: True))).cancel()
    arrive(peer, b"a")
    await asyncio.sleep(0)
    assert await peer.read(10) == b"a"


@pytest.mark.parametrize(
    ("data", "taken"),
    [
        (b"1\r\na\r\n", [b"a"]),
        (b"1\r\na\r\nA\r\n0123456789\r\n", [b"a0123456789"]),
        (b"1\r\na\r\n0\r\n\r\n", []),
        (b"1\r\na\r\n1\r\n", []),
        (b"1\r\na\r", []),
        (b"1;x=1\r\na\r\n", []),
    ],
)
async def test_only_whole_chunks_before_the_last_are_offered(data, taken):
    peer, bodies = connected(), []
    request = h11.Request(method="POST", target="/", headers=[("Host", "h")])
    reader = MessageReader.of_response(peer, request)
    arrive(peer, HEAD + b"1\r\nx\r\n1\r\ny\r\n")
    await reader.head(10)
    await reader.piece(10)
    piece = await waiting(reader.piece(10, lambda _, body: not bodies.append(body)))
    arrive(peer, data)
    if taken:
        arrive(peer, data := b"0\r\n\r\n")
    assert (bodies, (await piece)[0]) == (taken, data)


async def test_a_client_that_reads_nothing_holds_up_a_stream_of_whole_chunks():
    async with StandIn() as server, proxy_alone(f"http://127.0.0.1:{server.port}") as user:
        stream = TokenStream([b": %b\n\n" % (b"x" * 16_000)] * 4000, [])
        client = await Connection.open(user.port)
        client.transport.pause_reading()
        client.send(server.request_for(stream, "Tell a story."), stream.arrived)
        for _ in range(3000):
            await asyncio.sleep(0.001)
            stream.write()
        assert 1 < stream.written < 2500  # what the kernel's buffers hold
        stream.end_soon()
        client.transport.resume_reading()
        await until(lambda: not stream.server.full, what="the stream to go on")
        stream.write()
        assert (await client.status, stream.intact) == (200, True)
        client.transport.close()
