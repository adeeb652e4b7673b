import asyncio
import errno
import gc
import gzip
import socket
import ssl
import tracemalloc
import weakref

import pytest
import trustme

from probed.model.causes import Cause, Fault
from probed.reply.fields import parse_json
from probed.text import redact
from probed.transport import LocalError, Transport, tls_context
from tests.support.fake_servers import HANG, HttpServer, Response
from tests.support.ports import free_port
from tests.support.waiting import until

OK = {"*": Response("ok")}


@pytest.fixture
async def transport():
    async with Transport() as transport:
        yield transport


async def failure(transport, url, timeout_s=30, **options):
    with pytest.raises(Fault) as raised:
        await transport.fetch("GET", url, timeout_s=timeout_s, **options)
    return raised.value


def resolve_to(monkeypatch, *hosts):
    async def getaddrinfo(_host, port, **_):
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", (host, port, 0, 0))
            if ":" in host
            else (socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port))
            for host in hosts
        ]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)


def fail_connections(monkeypatch, code, family=None):
    loop = asyncio.get_running_loop()
    connect = loop.sock_connect

    async def sock_connect(sock, address):
        if family in {None, sock.family}:
            raise OSError(code, "injected")
        await connect(sock, address)

    monkeypatch.setattr(loop, "sock_connect", sock_connect)


async def test_sends_json_and_reads_it(transport):
    async with HttpServer({"/echo": lambda r: Response(r.json, 201, {"X-Seen": "1"})}) as server:
        response = await transport.fetch("POST", f"{server.url}/echo", timeout_s=30, json={"a": 1})
    assert (response.status, response.json(), response.headers["x-seen"]) == (201, {"a": 1}, "1")


@pytest.mark.parametrize("malformed", [False, True])
async def test_proxy_variables_are_ignored(transport, monkeypatch, malformed):
    async with HttpServer(OK) as server, HttpServer({"*": Response("", 502)}) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, "http://[" if malformed else proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert (await transport.fetch("GET", server.url, timeout_s=30)).status == 200


async def test_proxy_variables_are_used_on_request(monkeypatch):
    async with HttpServer(OK) as server, HttpServer({"*": Response("proxied")}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        async with Transport(use_proxy=True) as transport:
            assert (await transport.fetch("GET", server.url, timeout_s=30)).text == "proxied"


async def test_follows_no_redirect_and_keeps_no_cookie(transport, monkeypatch):
    resolve_to(monkeypatch, "127.0.0.1")  # a cookie jar would ignore an address anyway
    moved = Response("", 302, {"Location": "/elsewhere", "Set-Cookie": "a=b"})
    async with HttpServer({"*": moved}) as server:
        for _ in range(2):
            url = f"http://llm.test:{server.port}/"
            assert (await transport.fetch("GET", url, timeout_s=30)).status == 302
    assert server.paths == ["/", "/"]
    assert "cookie" not in server.requests[1].headers
    assert server.requests[1].headers["connection"] == "close"


async def test_an_endless_body_is_cut_off(transport):
    async def endless():
        while True:
            yield b"x" * 65536

    async with HttpServer({"*": lambda _: Response(endless())}) as server:
        assert (await failure(transport, server.url)).cause is Cause.BAD_BODY


@pytest.mark.parametrize(
    "raw",
    [b"[" * 50_000, b"[%b{}]" % (b"{}," * 300_000), b"9" * 9000],
    ids=["deep", "wide", "long"],
)
def test_json_that_is_costly_to_parse_is_refused(raw):
    with pytest.raises(Fault) as raised:
        parse_json(raw)
    assert raised.value.cause is Cause.BAD_BODY


async def test_the_cap_is_exact(transport):
    async with HttpServer({"*": Response("12345")}) as server:
        assert (await transport.fetch("GET", server.url, timeout_s=30, max_bytes=5)).text == "12345"
        assert (await failure(transport, server.url, max_bytes=4)).cause is Cause.BAD_BODY


async def test_compression_is_undone_but_a_bomb_is_not(transport):
    bodies = {
        "/small": gzip.compress(b"ok"),
        "/bomb": gzip.compress(bytes(50 << 20)),
        "/bad": b"?!",
    }
    routes = {path: Response(b, 200, {"Content-Encoding": "gzip"}) for path, b in bodies.items()}
    async with HttpServer(routes) as server:
        assert (await transport.fetch("GET", f"{server.url}/small", timeout_s=30)).text == "ok"
        assert (await failure(transport, f"{server.url}/bad")).cause is Cause.BAD_BODY
        tracemalloc.start()
        try:
            assert (await failure(transport, f"{server.url}/bomb")).cause is Cause.BAD_BODY
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


async def test_a_fault_keeps_none_of_the_body_that_caused_it(transport):
    """Recognising a server asks many routes at once, and a fault lives until it is collected."""
    bomb = Response(gzip.compress(bytes(8 << 20)), 200, {"Content-Encoding": "gzip"})
    async with HttpServer({"*": bomb}) as server:
        tracemalloc.start()
        try:
            faults = [await failure(transport, server.url) for _ in range(4)]
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert ({fault.cause for fault in faults}, held < 2 << 20) == ({Cause.BAD_BODY}, True)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", Cause.RESET),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf", Cause.RESET),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 100_000 + b"\r\n\r\n", Cause.BAD_BODY),
        (b"HTTP/1.1 200 OK\r\n" + b"X: x\r\n" * 10_000 + b"\r\n", Cause.BAD_BODY),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", Cause.BAD_BODY),
        (b"SSH-2.0-OpenSSH_9.2\r\n", Cause.NOT_A_MODEL_SERVER),
    ],
    ids=["closed", "cut short", "long header", "many headers", "bad chunk", "not http"],
)
async def test_broken_http_has_a_cause(transport, raw, cause):
    async with HttpServer({"*": raw}) as server:
        assert (await failure(transport, server.url)).cause is cause


@pytest.mark.virtual_time
@pytest.mark.parametrize("fault", ["cut short", "stalled", "too large"])
async def test_a_failed_reply_is_freed_without_a_collection(transport, fault):
    async def stall():
        yield b"half"
        await HANG()

    async def read(url):
        async with transport.stream("GET", url, timeout_s=30, max_bytes=10) as stream:
            streams.add(stream)
            await stream.whole()

    routes = {
        "cut short": b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf",
        "stalled": Response(stall()),
        "too large": Response("x" * 100),
    }
    streams = weakref.WeakSet()
    gc.disable()
    try:
        async with HttpServer({"*": routes[fault]}) as server:
            with pytest.raises(Fault):
                await read(server.url)
        assert len(server.requests) == 1
        assert not streams
    finally:
        gc.enable()


@pytest.mark.virtual_time
async def test_a_dripping_body_meets_the_deadline(transport):
    async def drip():
        while True:
            yield b"."
            await asyncio.sleep(0.01)

    async with HttpServer({"*": lambda _: Response(drip())}) as server:
        assert (await failure(transport, server.url, 0.2)).cause is Cause.TIMEOUT
        await until(lambda: not server.in_flight, what="the hang-up")


async def test_hung_servers_do_not_hold_up_others(transport):
    async with HttpServer({"/hang": HANG, **OK}) as server:
        hang = f"{server.url}/hang"
        hung = [asyncio.create_task(transport.fetch("GET", hang, timeout_s=60)) for _ in range(120)]
        await until(lambda: len(server.requests) == 120)
        assert (await transport.fetch("GET", server.url, timeout_s=30)).text == "ok"
        for task in hung:
            task.cancel()
        await until(lambda: not server.in_flight, what="the hang-ups")


async def test_every_address_of_localhost_is_tried(transport, monkeypatch):
    resolve_to(monkeypatch, "::1", "127.0.0.1")
    async with HttpServer(OK) as server:
        url = f"http://localhost:{server.port}"
        assert (await transport.fetch("GET", url, timeout_s=30)).text == "ok"
    assert (await failure(transport, url)).cause is Cause.REFUSED


@pytest.mark.parametrize("hosts", [["127.0.0.1"], ["::1", "127.0.0.1"]])
@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL, errno.EPERM])
async def test_a_local_failure_is_no_fault(transport, monkeypatch, code, hosts):
    resolve_to(monkeypatch, *hosts)
    fail_connections(monkeypatch, code, socket.AF_INET)
    with pytest.raises(LocalError, match="this machine cannot connect"):
        await transport.fetch("GET", f"http://localhost:{free_port()}", timeout_s=30)


async def test_a_machine_without_ipv6_still_sees_a_refusal(transport, monkeypatch):
    resolve_to(monkeypatch, "::1", "127.0.0.1")
    fail_connections(monkeypatch, errno.EADDRNOTAVAIL, socket.AF_INET6)
    assert (await failure(transport, f"http://localhost:{free_port()}")).cause is Cause.REFUSED


@pytest.mark.parametrize("silent", [False, True])
async def test_a_failing_name_server_is_dns(transport, monkeypatch, silent):
    async def getaddrinfo(*_, **__):
        if silent:
            await HANG()
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    assert (await failure(transport, "http://llm.test", 0.2)).cause is Cause.DNS


async def test_tls_needs_a_trusted_certificate(transport, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    trust = tls_context(str(tmp_path / "ca.pem"))
    async with HttpServer(OK, tls=context) as server:
        assert (await failure(transport, server.url)).cause is Cause.TLS
        assert (await transport.fetch("GET", server.url, timeout_s=30, tls=trust)).text == "ok"


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_https_to_a_plain_port_is_tls(transport, answer):
    async def refuse(reader, writer):
        await reader.read(4096)
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert (await failure(transport, url)).cause is Cause.TLS


def test_an_unusable_ca_file_is_named(tmp_path):
    with pytest.raises(Fault, match=r"missing\.pem: No such file"):
        tls_context(str(tmp_path / "missing.pem"))


async def test_a_login_in_the_url_is_sent_and_kept_secret(transport):
    async with HttpServer(OK) as server:
        url = f"http://me:pass%40phrase@127.0.0.1:{server.port}/hook/abc?token=xyz"
        await transport.fetch("GET", url, timeout_s=30)
        await transport.fetch("GET", url, timeout_s=30, headers={"Authorization": "Bearer k"})
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Basic bWU6cGFzc0BwaHJhc2U=", "Bearer k"]
    assert redact("pass@phrase bWU6cGFzc0BwaHJhc2U=") == "[redacted] [redacted]"
    detail = (await failure(transport, url)).detail
    assert detail == f"cannot connect to 127.0.0.1:{server.port}: connection refused"


@pytest.mark.parametrize("url", ["http://[", "ftp://127.0.0.1/secret", "secret", "http:///secret"])
async def test_a_bad_url_is_a_mistake_and_is_not_repeated(transport, url):
    fault = await failure(transport, url)
    assert fault.cause is Cause.BAD_REQUEST
    assert "secret" not in fault.detail


@pytest.mark.virtual_time
async def test_overtime_is_asked_for_until_it_grants_none(transport):
    grants = [20, 20, 0]
    async with HttpServer({"*": HANG}) as server:
        with pytest.raises(Fault) as raised:
            async with transport.stream(
                "GET", server.url, timeout_s=10, overtime=lambda: grants.pop(0)
            ):
                pass
    assert (raised.value.cause, grants, len(server.requests)) == (Cause.TIMEOUT, [], 1)


@pytest.mark.virtual_time
async def test_a_reply_in_overtime_arrives_and_ends_the_asking(transport):
    async def late(_):
        await asyncio.sleep(15)
        return Response("ok")

    grants = [20, 20]
    async with HttpServer({"*": late}) as server:
        async with transport.stream(
            "GET", server.url, timeout_s=10, overtime=lambda: grants.pop(0)
        ) as stream:
            assert (await stream.whole()).text == "ok"
        await asyncio.sleep(60)
    assert grants == [20]
