"""An application with the real openai and ollama packages, real servers and real systemd."""

import time

import ollama
import openai
import pytest

from probed.client import Probed
from tests.support import rig
from tests.support.box import QUICK
from tests.support.ports import free_port
from tests.support.waiting import wait_for

QUESTION = {
    "model": "smol",
    "messages": [{"role": "user", "content": "Name the capital of France."}],
}


def openai_chat(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=direct)
    return client.chat.completions.create


def test_a_report_heals_a_server_long_before_its_next_probe(box):
    llama = box.llama()
    daemon = box.probed({"targets": {"chat": llama.target(interval="10m")}})
    daemon.wait_state("chat", "healthy", verdict="ok")
    chat, probed = openai_chat(llama), Probed("chat", url=daemon.url, timeout=10)

    def ask():
        with probed.turn():
            return probed.call(chat, **QUESTION, temperature=0, max_tokens=32)

    assert "Paris" in ask().text
    llama.corrupt("nan")
    asked = time.monotonic()
    result = ask()
    answered = time.monotonic()
    assert (result.outcome, result.text) == ("unavailable", "")
    assert result.cause.verdict == "degenerate"

    wait_for(lambda: llama.starts == 2, what="the restart", timeout=120)
    restarted = time.monotonic()
    status = daemon.wait_state("chat", "healthy", restarts=1)
    print(
        f"\nunavailable ({result.cause}, {result.attempts} attempts) in {answered - asked:.1f}s;"
        f" from the call, restarted in {restarted - asked:.1f}s"
        f" and healthy in {time.monotonic() - asked:.1f}s"
    )
    assert (status["traffic"]["ok"], status["traffic"]["unavailable"]) == (1, result.attempts)
    assert "Paris" in ask().text
    assert "Paris" not in box.log(1000) and "France" not in box.log(1000)


def test_an_open_turn_holds_a_restart_until_it_ends(box):
    llama = box.llama()
    daemon = box.probed({"defaults": QUICK, "targets": {"chat": llama.target()}})
    daemon.wait_state("chat", "healthy", verdict="ok")
    probed = Probed("chat", url=daemon.url, timeout=10)

    with probed.turn(ttl=3) as turn:
        assert turn.held
        llama.corrupt("nan")
        daemon.wait_state("chat", "unhealthy", hold="turn")
        # A lease that nobody renews, to show that ours outlasts its own ttl.
        assert daemon.post("/targets/chat/turns", {"ttl": 4})[0] == 200
        daemon.wait_state("chat", "unhealthy", hold="turn", turns=1)
        assert llama.starts == 1
        refused = probed.call(openai_chat(llama), **QUESTION)
        assert (refused.outcome, refused.attempts) == ("unavailable", 0)
    ended = time.monotonic()
    wait_for(lambda: llama.starts == 2, what="the restart")
    print(f"\nrestarted {time.monotonic() - ended:.1f}s after the turn ended")
    daemon.wait_state("chat", "healthy", restarts=1)


@pytest.fixture
def alone():
    """A client whose probed is down."""
    return Probed("chat", url=f"http://127.0.0.1:{free_port()}")


def test_cutting_a_looping_stream_frees_llama_servers_slot(llama_server, alone):
    llama_server.corrupt("loop")
    endless = {"temperature": 0, "max_tokens": 1900, "extra_body": {"ignore_eos": True}}
    with alone.stream(openai_chat(llama_server), **QUESTION, **endless, stream=True) as stream:
        chunks = sum(1 for _ in stream)
    assert stream.result.cause.verdict == "degenerate"

    def idle_slot():
        [slot] = rig.http(f"{llama_server.url}/slots")[1]
        return not slot["is_processing"] and slot

    decoded = wait_for(idle_slot)["next_token"][0]["n_decoded"]
    print(f"\ncut after {chunks} chunks; the server decoded {decoded} of 1900 tokens")
    assert decoded < 1000


def test_the_ollama_package_gets_answers_and_then_unavailable(ollama_server, alone):
    chat = ollama.Client(ollama_server.url, trust_env=False).chat
    question = QUESTION | {"model": rig.MODEL, "options": {"temperature": 0, "num_predict": 24}}
    assert "Paris" in alone.call(chat, **question).text
    with alone.stream(chat, **question, stream=True) as stream:
        shown = "".join(chunk.message.content for chunk in stream)
    assert "Paris" in shown and stream.result.text == shown
    assert alone.call(chat, **question | {"model": "missing"}).cause == "not_found"

    ollama_server.corrupt("nan")
    assert alone.call(chat, **question).outcome == "unavailable"
