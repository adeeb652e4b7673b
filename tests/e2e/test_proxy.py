"""`probed proxy` in front of real llama-server and real Ollama, as unchanged applications meet it.

The settings are the defaults, but for `OFTEN`: each server is broken several times in a row.
"""

import os
import re
import time
from contextlib import ExitStack
from itertools import count, cycle
from typing import NamedTuple

import ollama
import pytest

from probed.config import Target
from tests.support.applications import ANSWER, QUESTION, healthy_replies, package_chat, user
from tests.support.behind_proxy import behind_proxy
from tests.support.box import LlamaUnit, OllamaUnit, Probed
from tests.support.cut_streams import OLLAMA_APIS, OPENAI_APIS, TEXT, killer, read_stream
from tests.support.rig import MODEL, http, ollama_blob
from tests.support.waiting import wait_for

DEFAULTS = Target(name="chat", url="http://llm.invalid")
SERVERS = ("llama", "ollama")
OFTEN = {"cooldown": 0, "max_restarts": 10}
MAX_TOKENS = 16
COUNTRIES = ("France", "Italy", "Japan", "Spain", "Egypt", "Canada", "Kenya", "Peru")


class Proxied(NamedTuple):
    server: LlamaUnit | OllamaUnit
    daemon: Probed
    url: str
    healthy: set[str]

    def status(self):
        return self.daemon.status(self.server.name)

    def wait_healthy(self):
        return self.daemon.wait_state(self.server.name, "healthy", verdict="ok")

    def probe_time(self):
        return self.status()["last_probe"]["time"]

    def logged(self, pattern):
        """In how many lines of the server's own log."""
        lines = (str(entry["MESSAGE"]) for entry in self.server.journal())
        return sum(bool(re.search(pattern, line)) for line in lines)


@pytest.fixture(scope="module")
def servers(shared_box):
    servers = shared_box.llama(), shared_box.ollama(load=False)
    healthy = {
        each.name: healthy_replies(package_chat(each, each.url, MAX_TOKENS, stream=False))
        for each in servers
    }
    targets = {each.name: each.target(**OFTEN) for each in servers}
    spared = shared_box.llama(name="spared")
    targets["spared"] = spared.target(**OFTEN, fallback=servers[0].url)
    servers, healthy["spared"] = (*servers, spared), healthy["llama"]
    daemon, urls = behind_proxy(shared_box, **targets)
    return {s.name: Proxied(s, daemon, urls[s.name], healthy[s.name]) for s in servers}


@pytest.fixture
def proxied(request, servers, shared_box):
    """Ollama, unless the test names another. With `shared_box`, a failure shows the journal."""
    proxied = servers[getattr(request, "param", "ollama")]
    proxied.wait_healthy()
    return proxied


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ({"Host": "foreign.example"}, 403),
        ({"Origin": "http://foreign.example"}, 403),
        ({"Host": "localhost", "Origin": "http://localhost"}, 200),
    ],
)
def test_ollama_refuses_whom_it_refused(proxied, header, status):
    direct = http(f"{proxied.server.url}/api/tags", headers=header)
    assert direct[0] == status
    assert http(f"{proxied.url}/api/tags", headers=header) == direct


def test_a_conversation_with_its_own_load_options_is_left_alone(proxied):
    client, messages = ollama.Client(proxied.url, trust_env=False), []
    options = {"num_thread": 2, "temperature": 0, "num_predict": 8}  # the model's own setting is 1
    countries = cycle(COUNTRIES)

    def turn():
        messages.append({"role": "user", "content": f"What is the capital of {next(countries)}?"})
        messages.append(client.chat(MODEL, messages, options=options).message)

    turn()  # which loads the model its own way
    loads, probed = proxied.logged("runner --model"), proxied.probe_time()
    assert proxied.daemon.post("/targets/ollama/probe")[0] < 300
    wait_for(lambda: proxied.probe_time() != probed, what="a probe")
    chats, probed, began = proxied.logged('POST +"/api/chat"'), proxied.probe_time(), time.time()
    # Without the proxy, a probe comes after `interval` and ten uses, seen at most 12 times in it.
    for turns in count(1):
        turn()
        if turns > 10 and time.time() > began + 1.2 * DEFAULTS.interval:
            break
        time.sleep(1)
    status = proxied.wait_healthy()
    assert (status["warnings"], status["last_probe"]["time"]) == ([], probed)
    wait_for(lambda: proxied.logged('POST +"/api/chat"') >= chats + turns, what="Ollama's log")
    assert proxied.logged('POST +"/api/chat"') == chats + turns
    assert proxied.logged("runner --model") == loads


@pytest.mark.parametrize("proxied", SERVERS, indirect=True)
def test_a_prompted_loop_is_delivered_and_restarts_nothing(proxied):
    server, probed = proxied.server, proxied.probe_time()
    starts, restarts = server.starts, proxied.status()["restarts"]
    for stream in (False, True):
        through, direct = (
            "".join(package_chat(server, url, 48, stream=stream)("Repeat this: " + "ha " * 40))
            for url in (proxied.url, server.url)
        )
        assert through == direct
        assert through.startswith("Ha" + " ha" * 25)
    wait_for(lambda: proxied.probe_time() != probed, what="the probe that the recheck brings")
    assert (proxied.wait_healthy()["restarts"], server.starts) == (restarts, starts)


@pytest.mark.parametrize("fault", ["nan", "zero", "loop"])
@pytest.mark.parametrize("proxied", SERVERS, indirect=True)
def test_users_are_shielded_from_a_fault(proxied, fault):
    server, starts = proxied.server, proxied.server.starts

    def served(replies):
        return any(reply.kind == "good" for reply in replies())

    # Between two replies: one that the damage meets at its last token has nothing to show it.
    server.corrupt(fault)
    with ExitStack() as stack:
        chats = (package_chat(server, proxied.url, MAX_TOKENS, stream=s) for s in (False, True))
        users = [stack.enter_context(user(server, chat, proxied.healthy)) for chat in chats]
        wait_for(lambda: all(map(served, users)), what="the cure", timeout=150)
    unstreamed, streamed = ([reply for reply in each() if reply.kind != "good"] for each in users)
    assert unstreamed == []
    # A loop begins with words, which a stream's user has had by the time that it shows.
    assert len(streamed) <= (fault == "loop"), streamed
    proxied.wait_healthy()
    assert server.starts == starts + 1


@pytest.mark.filterwarnings("ignore:deprecated")  # openai says so of completions
@pytest.mark.parametrize(
    ("proxied", "victim", "api"),
    [
        *(("llama", "server", api) for api in OPENAI_APIS),
        *(("ollama", "runner", api) for api in OPENAI_APIS + OLLAMA_APIS),
        ("ollama", "server", "ollama-chat"),
    ],
    indirect=["proxied"],
)
def test_a_stream_that_a_crash_cuts_is_finished(proxied, victim, api):
    server, seed = proxied.server, int(victim == "server")
    uncut = read_stream(server, server.url, api)
    assert (uncut.error, uncut.finishes, uncut.ids) == ("", ["length"], api in OPENAI_APIS)
    assert TEXT.startswith(uncut.text)
    continued = proxied.status()["proxy"]["continued"]
    kill = killer(server, runner=victim == "runner")
    assert read_stream(server, proxied.url, api, seed=seed, cut=kill) == uncut
    wait_for(lambda: proxied.status()["proxy"]["continued"] == continued + 1, what="its count")


@pytest.mark.parametrize("fault", ["kill", "nan"])
@pytest.mark.parametrize("proxied", ["spared"], indirect=True)
def test_a_spare_stands_in_until_the_server_is_back(proxied, servers, fault):
    server, spare, starts = proxied.server, servers["llama"], proxied.server.starts
    spare.wait_healthy()
    uncut = read_stream(server, server.url, "openai-chat")
    spared = proxied.status()["proxy"]["spared"]
    if fault == "nan":
        server.corrupt(fault)
    cut = killer(server) if fault == "kill" else None
    assert read_stream(server, proxied.url, "openai-chat", cut=cut) == uncut
    wait_for(lambda: proxied.status()["proxy"]["spared"] == spared + 1, what="the spare's count")

    wait_for(lambda: server.starts == starts + 1, what="the restart")
    proxied.wait_healthy()
    wait_for(lambda: proxied.status()["proxy"]["spare"] == "idle", what="the way back")
    spare.server.systemctl("kill", "--signal=STOP")  # only the server can answer now
    try:
        assert read_stream(server, proxied.url, "openai-chat") == uncut
    finally:
        spare.server.systemctl("kill", "--signal=CONT")
    assert proxied.status()["proxy"]["spared"] == spared + 1


def test_a_failed_load_is_told(proxied):
    server, starts = proxied.server, proxied.server.starts
    server.load(keep_alive=0)
    wait_for(lambda: not server.loaded(), what="the unload")
    blob = ollama_blob(server.box.share / server.name / "models")
    weights = blob.read_bytes()
    os.truncate(blob, len(weights) // 2)
    try:
        request = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
        refusal = http(f"{proxied.url}/api/chat", request)
        assert refusal[0] == 500
        assert refusal == http(f"{server.url}/api/chat", request)
        wait_for(lambda: "load_failed" in proxied.status()["warnings"], what="the warning")
    finally:
        blob.write_bytes(weights)
    assert ANSWER in "".join(package_chat(server, proxied.url, MAX_TOKENS, stream=False)(QUESTION))
    assert server.starts == starts
