"""Real servers that are stopped, busy, asleep or misconfigured are left alone."""

import pytest

from tests.support.box import QUICK
from tests.support.rig import MODEL, http
from tests.support.users import Turn
from tests.support.waiting import wait_for


def watch(box, server, env=None, **settings):
    config = {"defaults": QUICK, "targets": {"chat": server.target(**settings)}}
    probed = box.probed(config, env=env)
    probed.wait_state("chat", "healthy", verdict="ok")
    return probed


def states_during(turn, probed):
    states = set()
    wait_for(lambda: states.add(probed.status("chat")["state"]) or not turn.running, timeout=280)
    return states


def test_a_stopped_unit_stays_stopped(box):
    llama = box.llama()
    probed = watch(box, llama)
    llama.systemctl("stop")
    probed.wait_state("chat", "stopped")
    probed.wait_probes("chat", 6)
    assert (llama.starts, probed.get("/health/chat")[0]) == (1, 503)
    llama.systemctl("start")
    probed.wait_state("chat", "healthy", restarts=0)


def test_a_wrong_key_restarts_nothing(box):
    llama = box.llama("--api-key", "the-new-key")
    target = llama.target(api_key_env="KEY", grace=0)
    probed = box.probed(
        {"defaults": QUICK, "targets": {"chat": target}}, env={"KEY": "the-old-key"}
    )
    probed.wait_state("chat", "misconfigured", cause="auth")
    probed.wait_probes("chat", 6)
    assert (llama.starts, probed.get("/health/chat")[0]) == (1, 200)
    assert "the-old-key" not in str(probed.journal()) + str(probed.status())


@pytest.mark.parametrize(
    "flags", [[], ["--metrics"], ["--no-slots"]], ids=["slots", "metrics", "none"]
)
def test_a_long_turn_on_the_only_slot_is_busy(box, flags):
    llama = box.llama(*flags)
    probed = watch(box, llama, timeout="3s", turn_wait=0)
    turn = Turn(llama.url, tokens=500)
    assert "busy" in states_during(turn, probed)
    assert (turn.result(), llama.starts) == (True, 1)


def test_a_long_prefill_is_left_alone(box):
    llama = box.llama("-c", "8192")
    probed = watch(box, llama, timeout="3s", turn_wait=0)
    turn = Turn(llama.url, prompt="one two three four five " * 800, tokens=1)
    assert "busy" in states_during(turn, probed)
    assert (turn.result(), llama.starts) == (True, 1)


def test_a_restart_waits_for_a_turn_that_nobody_declared(box):
    llama = box.llama("-np", "2", "-c", "4096")
    probed = watch(box, llama)
    probed.cli("pause", "chat")
    llama.corrupt("loop")
    turn = Turn(llama.url, tokens=500)
    probed.wait_state("chat", "unhealthy", hold="paused")
    probed.cli("resume", "chat")
    probed.wait_state("chat", "unhealthy", hold="turn")
    assert turn.result()
    probed.wait_state("chat", "healthy", restarts=1)


def test_an_idle_ollama_model_still_unloads(box):
    ollama = box.ollama(load=False)
    probed = box.probed({"defaults": QUICK, "targets": {"chat": ollama.target()}})
    probed.wait_state("chat", "asleep", verdict=None)
    assert ollama.loaded() == []
    body = {"model": MODEL, "prompt": "Hi", "stream": False, "keep_alive": "8s"}
    http(f"{ollama.url}/api/generate", body | {"options": {"num_predict": 2, "num_ctx": 1024}})
    probed.wait_state("chat", "healthy", verdict="ok")
    assert [model["context_length"] for model in ollama.loaded()] == [1024]
    probed.wait_state("chat", "asleep")
    assert (ollama.loaded(), ollama.starts) == ([], 1)


def test_llama_server_still_goes_to_sleep_and_is_probed_after_use(box):
    llama = box.llama("--sleep-idle-seconds", "8")
    probed = box.probed({"defaults": QUICK, "targets": {"chat": llama.target()}})
    for _ in range(2):
        assert Turn(llama.url, tokens=2).result()
        probed.wait_state("chat", "healthy", verdict="ok")
        probed.wait_state("chat", "asleep")
        assert http(f"{llama.url}/props")[1]["is_sleeping"]
    assert llama.starts == 1
