"""Turns, and what the client does when probed misbehaves."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import pytest

from probed.client import Probed, link
from tests.support.ports import free_port
from tests.support.waiting import until, wait_for


def renewals(daemon):
    return [heard for heard in daemon.heard if heard.method == "PUT"]


def test_a_turn_is_held_renewed_and_ended_even_by_an_exception(daemon):
    with pytest.raises(KeyError), daemon.client().turn(ttl=0.03) as turn:
        assert turn.held and daemon.turns == {"1"}
        wait_for(lambda: len(renewals(daemon)) >= 2)
        raise KeyError
    assert not turn.held and daemon.turns == set()
    assert renewals(daemon)[0].json == {"ttl": 0.03}


async def test_a_turn_that_probed_forgot_is_taken_again(daemon):
    async with daemon.client().turn(ttl=0.03):
        daemon.turns.remove("1")
        await until(lambda: daemon.turns == {"2"})
    assert daemon.turns == set()


def test_a_turn_that_probed_heard_of_too_late_is_still_ended(daemon):
    route, go_on = daemon.answer, threading.Event()
    daemon.answer = lambda heard: go_on.wait(60) and route(heard)
    with daemon.client(timeout=0.01).turn() as turn:
        assert not turn.held
    go_on.set()
    wait_for(lambda: [heard.method for heard in daemon.heard] == ["POST", "DELETE"])


def test_a_turn_is_used_once_and_has_a_sane_ttl(daemon):
    with daemon.client().turn() as turn, pytest.raises(RuntimeError, match="used once"), turn:
        pass
    with pytest.raises(ValueError, match="ttl"):
        daemon.client().turn(ttl=0)


async def carries_on(probed):
    async def chat():
        return "Hello."

    with probed.turn():
        assert probed.call(lambda: "Hello.").ok
        assert probed.call(lambda: "!" * 500).cause == "char_run"
    async with probed.turn():
        assert (await probed.acall(chat)).ok


def drip():
    while True:
        yield b" "
        time.sleep(0.005)


def flood():
    while True:
        yield b" " * 65536


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, drip),
        (200, flood),
        (200, lambda: b"<html>"),
        (200, lambda: b"[]"),
        (200, lambda: b"[" * 100_000),
        (200, lambda: b'{"outcome": [], "cause": {}, "state": [], "id": ["\\ud800"]}'),
        (500, lambda: b"{}"),
    ],
)
async def test_an_application_carries_on_whatever_probed_answers(daemon, status, body):
    daemon.answer = lambda heard: (status, {}, body())
    await carries_on(daemon.client(timeout=0.1))


async def test_a_dead_silent_or_nameless_probed_is_said_once(caplog, monkeypatch):
    await carries_on(Probed("chat", url=f"http://127.0.0.1:{free_port()}"))
    assert caplog.text.count("probed is not answering") == 1
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        await carries_on(Probed("chat", url=url, timeout=0.05))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: threading.Event().wait())
    await carries_on(Probed("chat", url=url, timeout=0.05))


def test_a_slow_probed_is_hung_up_on_and_left_alone_for_a_while(daemon, monkeypatch):
    route, daemon.answer = daemon.answer, lambda heard: (200, {}, drip())
    monkeypatch.setattr(link, "REST_S", 3600)
    probed = daemon.client(timeout=0.2)
    assert all(probed.call(lambda: "Hello.").ok for _ in range(20))
    wait_for(daemon.hung_up.is_set)
    assert len(daemon.heard) == 1

    monkeypatch.setattr(link, "REST_S", 0.01)
    probed = daemon.client(timeout=0.2)
    probed.report("Hello.")
    daemon.answer = route
    wait_for(lambda: probed.report("Hello.") and daemon.causes)


def test_an_answer_after_the_event_loop_has_closed_is_dropped_quietly(caplog):
    late = Future()
    late.set_running_or_notify_cancel()
    assert asyncio.run(link.Link("http://127.0.0.1:1", None, 0.01).wait_async(late)) is None
    late.set_result({})
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_refusal_is_logged_once(daemon, caplog):
    daemon.answer = lambda heard: (401, {}, b'{"error": "this needs the token"}')
    probed = daemon.client()
    assert probed.call(lambda: "Hello.").ok and probed.call(lambda: "Hello.").ok
    assert caplog.text.count("this needs the token") == 1


def test_the_token_and_prefix_are_sent_and_proxy_variables_ignored(daemon, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    Probed("my chat", url=f"{daemon.url}/probed/", token="abcd\n", timeout=30).report("Hello.")
    [heard] = daemon.heard
    assert heard.path == "/probed/targets/my%20chat/replies"
    assert heard.headers["Authorization"] == "Bearer abcd"


def test_importing_the_client_loads_only_the_standard_library():
    script = """
import sys, traceback  # which loads a module that Python 3.15 does not list as its own
before = set(sys.modules)
from probed.client import *
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["probed"]


async def test_after_a_429_it_judges_replies_itself_and_still_takes_turns(daemon, caplog):
    route, refusal = daemon.answer, (429, {"Retry-After": "60"}, b'{"error": "too many reports"}')
    daemon.answer = lambda heard: refusal if heard.path.endswith("/replies") else route(heard)
    probed = daemon.client()
    await carries_on(probed)
    assert len(daemon.reports) == len(caplog.records) == 1
    with probed.turn() as turn:
        assert turn.held
