"""What the gate does when etcd is not there. tests/e2e/test_etcd.py has the real one."""

import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from probed.config import Fleet
from probed.fleet import FleetGate, gate
from tests.support.ports import free_port


async def ask(*endpoints, serves_nobody=False, **settings):
    member = FleetGate(Fleet(endpoints=endpoints, group="chat", **settings), "box")
    refusal = await member.acquire("llama.service", serves_nobody=serves_nobody)
    await member.release("llama.service")
    await member.close()
    return refusal


async def test_a_replica_that_still_serves_is_held_by_default_and_each_endpoint_is_named():
    ports = free_port(), free_port()
    refusal = await ask(*(f"http://127.0.0.1:{port}" for port in ports))
    assert refusal.startswith("etcd cannot be asked for a restart slot")
    assert all(f"{port}: connection refused" in refusal for port in ports)


@pytest.mark.parametrize(
    ("settings", "serves_nobody", "goes_ahead"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"when_unreachable": "hold"}, True, False),
        ({"when_unreachable": "restart"}, False, True),
    ],
)
async def test_who_goes_ahead_with_a_warning(caplog, settings, serves_nobody, goes_ahead):
    refusal = await ask(f"http://127.0.0.1:{free_port()}", serves_nobody=serves_nobody, **settings)
    assert (refusal is None) == goes_ahead
    assert ("going ahead without a restart slot" in caplog.text) == goes_ahead


@pytest.mark.virtual_time
async def test_one_deadline_covers_any_number_of_silent_endpoints(monkeypatch):
    monkeypatch.setattr(gate, "CALL_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert (await ask(*[url] * 50)).endswith("no answer in 100ms")


async def test_an_unreadable_certificate_is_named(tmp_path):
    refusal = await ask(f"https://127.0.0.1:{free_port()}", ca_file=str(tmp_path / "ca.pem"))
    assert "cannot load" in refusal and "ca.pem" in refusal


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (404, "404 page not found", "HTTP 404"),
        (200, "<html>", "HTTP 200"),
        (200, "[]", "HTTP 200"),
        (200, "{}", "not from etcd's v3 gateway"),
        (200, '{"header": {}}', "no lease"),
        (200, '{"header": {}, "kvs": [1]}', "malformed"),
        (200, '{"header": {}, "kvs": [{"key": "a"}]}', "malformed"),
        (200, '{"error": {"message": "no leader"}}', "no leader"),
        (503, '{"error": "a\\u001b[2Jb"}', r"a\x1b[2Jb"),
    ],
)
async def test_only_etcds_own_answer_grants_a_slot(status, body, said):
    async def answer(request):
        return web.Response(status=status, text=body)

    async with RawTestServer(answer) as server:
        assert said in await ask(str(server.make_url("")))
