"""Where the proxy listens, whom it lets in, and what it does to a request's head."""

import asyncio
import socket
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from probed.config import Address, Target
from probed.proxy import run
from probed.proxy.heads import server_host
from probed.proxy.tcp import BindError, TcpNetwork
from tests.support.ports import free_port
from tests.support.proxy import no_daemon
from tests.unit.proxy.test_passing import CHAT, OK, between, chat

pytestmark = pytest.mark.virtual_time

GET = b"GET /api/tags HTTP/1.1\r\n"
needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")


async def echo_head(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + head)
    writer.close()


@asynccontextmanager
async def before_an_echo(*addresses, passed=(), serve=echo_head):
    """Yields the proxy. Its `move_to(addresses)` reloads it."""
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

        def targets(addresses):
            return [Target(name=str(a), url=f"http://{host}", proxy=a) for a in addresses]

        async def move_to(*addresses):
            try:
                await proxy.configure(targets(addresses))
            finally:
                await proxy.network.start_accepting()

        async with run.running(targets(addresses), TcpNetwork(passed), no_daemon) as proxy:
            proxy.move_to, proxy.server_host = move_to, host.encode()
            yield proxy


async def seen_by_server(port, fields=b"Host: h\r\n", host="127.0.0.1"):
    """The fields of the request as they arrived. None: nothing answers at the port."""
    try:
        reader, writer = await asyncio.open_connection(host, port)
    except ConnectionRefusedError:
        return None
    try:
        writer.write(GET + fields + b"\r\n")
        return (await reader.read()).partition(GET)[2][:-2] or None
    except ConnectionResetError:
        return None
    finally:
        writer.close()


def local():
    return Address("127.0.0.1", free_port())


async def test_a_reload_to_a_taken_port_changes_nothing_and_one_to_a_free_port_moves():
    old, free = local(), local()
    with socket.create_server(("127.0.0.1", 0)) as other:
        async with before_an_echo(old) as proxy:
            with pytest.raises(BindError, match="the port is in use"):
                await proxy.move_to(free, Address(*other.getsockname()))
            assert list(proxy.guards) == [str(old)]
            assert await seen_by_server(old.port) and not await seen_by_server(free.port)

            await proxy.move_to(free)
            assert await seen_by_server(free.port) and not await seen_by_server(old.port)


async def test_a_reload_may_widen_an_address_and_gets_it_back_if_that_fails():
    old = local()
    async with before_an_echo(old) as proxy:
        with socket.create_server(("127.0.0.2", old.port)), pytest.raises(BindError):
            await proxy.move_to(Address("0.0.0.0", old.port))
        assert await seen_by_server(old.port) == b"Host: h\r\n"

        await proxy.move_to(Address("0.0.0.0", old.port))
        assert await seen_by_server(old.port, host="127.0.0.2")


async def test_a_passed_socket_that_a_reload_gives_up_leaves_nobody_waiting():
    with socket.create_server(("127.0.0.1", 0)) as passed:
        old, new = Address(*passed.getsockname()), local()
        async with before_an_echo(old, passed=[passed]) as proxy:
            with pytest.raises(BindError, match=r"systemd holds that port.*probed install"):
                await proxy.move_to(Address("0.0.0.0", old.port))
            assert await seen_by_server(old.port)

            await proxy.move_to(new)
            assert await seen_by_server(new.port)
            assert await asyncio.wait_for(seen_by_server(old.port), 5) is None

            await proxy.move_to(old)
            assert await seen_by_server(old.port)


@needs_ipv6
@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
async def test_a_wildcard_takes_both_ipv4_and_ipv6(wildcard):
    async with before_an_echo(Address(wildcard, port := free_port())):
        assert await seen_by_server(port) and await seen_by_server(port, host="::1")


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        (b"X-Host: a\r\nhOST:  gpubox.lan\r\nB:  c\r\n", b"X-Host: a\r\nhOST: SERVER\r\nB:  c\r\n"),
        (b"Host:\r\n gpubox.lan\r\n", b"Host: SERVER\r\n"),
        (b"Host: a:1\r\nOrigin: http://a:1\r\n", b"Host: SERVER\r\nOrigin: http://SERVER\r\n"),
        (b"Host: a:1\r\nOrigin: http://a:2\r\n", b"Host: SERVER\r\nOrigin: http://a:2\r\n"),
        (b"Host: a\r\nOrigin: app://a\r\n", b"Host: SERVER\r\nOrigin: app://a\r\n"),
    ],
)
async def test_host_is_set_only_beyond_loopback(sent, arrives):
    near, wide = Address("localhost", free_port()), Address("0.0.0.0", free_port())
    async with before_an_echo(near, wide) as proxy:
        assert await seen_by_server(near.port, sent) == sent
        expected = arrives.replace(b"SERVER", proxy.server_host)
        assert await seen_by_server(wide.port, sent) == expected


@pytest.mark.parametrize(
    ("location", "arrives"),
    [
        (b"http://SERVER/docs/?a=SERVER", b"http://gpubox.lan:80/docs/?a=SERVER"),
        (b"http://SERVER", b"http://gpubox.lan:80"),
        (b"http://SERVER0/docs", None),
        (b"http://llm.invalid/?back=http://SERVER/", None),
        (b"/docs", None),
    ],
)
async def test_a_redirect_to_the_server_leads_back_through_the_proxy(location, arrives):
    def redirect(to):
        head = b"HTTP/1.1 307 Moved\r\nLocation: %s\r\nContent-Length: 0\r\n\r\n" % to
        return head.replace(b"SERVER", proxy.server_host)

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(redirect(location))
        writer.close()

    near, wide = local(), Address("0.0.0.0", free_port())
    async with before_an_echo(near, wide, serve=serve) as proxy:
        for address, expected in (near, location), (wide, arrives or location):
            reader, writer = await asyncio.open_connection("127.0.0.1", address.port)
            writer.write(GET + b"Host: gpubox.lan:80\r\n\r\n")
            assert await reader.readuntil(b"\r\n\r\n") == redirect(expected)
            writer.close()


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("http://localhost:1/v2", b"localhost:1"),
        ("http://[::1]:1", b"[::1]:1"),
        ("http://192.0.2.1:1", None),
        ("https://llm.invalid", None),
    ],
)
def test_host_is_set_only_for_a_server_on_loopback(url, host):
    assert server_host(url, beyond_loopback=True) == host


@pytest.mark.parametrize(
    "head",
    [
        CHAT + b"Content-Length: 3\r\nTransfer-Encoding: chunked\r\n",
        CHAT + b"transfer-encoding: chunked\r\ncontent-length: 0\r\n",
        b"POST /api/chat HTTP/1.0\r\nTransfer-Encoding: chunked\r\n",
    ],
)
async def test_a_request_with_two_possible_ends_is_refused_with_all_that_follows_it(head):
    reached = []

    async def serve(reader, _):
        reached.append(await reader.read(100))

    async with between(serve) as connect:
        reader, writer = await connect()
        writer.write(head + b"\r\n0\r\n\r\n" + chat())
        answer = await reader.read()
    assert answer.startswith(b"HTTP/1.1 400") and b"Transfer-Encoding" in answer
    assert (answer.count(b"Content-Length: "), reached) == (1, [])


async def answer_slowly(reader, writer):
    await reader.readuntil(b"{}")
    await asyncio.sleep(5)
    writer.write(OK)


@pytest.mark.parametrize("silent_s", [0, 60])
async def test_each_of_too_many_clients_gets_an_answer(silent_s, monkeypatch):
    monkeypatch.setattr(run, "CLIENTS_MAX", 10)

    async def ask():
        reader, writer = await connect()
        await asyncio.sleep(silent_s)
        writer.write(chat())
        return await reader.readexactly(12)

    async with between(answer_slowly) as connect:
        answers = Counter(await asyncio.gather(*(ask() for _ in range(25))))
        assert answers == {b"HTTP/1.1 200": 10, b"HTTP/1.1 503": 15}
        assert await ask() == b"HTTP/1.1 200"


@pytest.mark.parametrize("begun", [CHAT, chat()[:-1]], ids=["head", "body"])
async def test_a_slow_sender_gives_its_place_to_a_newcomer_and_is_told(begun, monkeypatch):
    monkeypatch.setattr(run, "CLIENTS_MAX", 1)
    async with between(answer_slowly) as connect:
        (slow, slow_writer), (reader, writer) = await connect(), await connect()
        slow_writer.write(begun)
        await asyncio.sleep(1)
        writer.write(chat())
        assert b"has 1 clients already" in await slow.read()
        assert await reader.readexactly(len(OK)) == OK


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        (b"Host: h\r\n", b"Connection: close\r\nHost: h\r\n"),
        (b"Host: h\r\nConnection: keep-alive\r\n", b"Host: h\r\nConnection: close\r\n"),
        (b"Host: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n", None),
    ],
)
async def test_a_leaving_proxy_takes_one_last_request_on_an_idle_connection(sent, arrives):
    async with between(echo_head) as connect:
        reader, writer = await connect()
        await asyncio.sleep(1)
        await connect.proxy.stop_accepting()
        leaving = asyncio.create_task(connect.proxy.see_clients_out(3600))
        await asyncio.sleep(30)
        writer.write(GET + sent + b"\r\n")
        assert (await reader.read()).endswith(GET + (arrives or sent) + b"\r\n")
        await asyncio.wait_for(leaving, 5)
