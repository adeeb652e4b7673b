"""The main job: probed, as its unprivileged user under the shipped unit, heals real servers."""

import json

import pytest

from probed.activity.log_lines import READ_LINES
from tests.support.box import QUICK
from tests.support.rig import http
from tests.support.waiting import wait_for


def watch(box, server, allow=None, **settings):
    """Start probed, and wait until it has learned the server's baseline."""
    config = {"defaults": QUICK, "targets": {"chat": server.target(**settings)}}
    probed = box.probed(config, allow=allow)
    probed.wait_probes("chat", 4)
    return probed


def healed_once(probed, server):
    """Wait for the cure, and return its incident."""
    probed.wait_state("chat", "healthy", restarts=1, timeout=150)
    assert server.starts == 2
    [incident] = probed.get("/incidents")[1]["incidents"]
    assert incident["outcome"] == "cured"
    return incident


@pytest.mark.parametrize(
    ("mode", "causes"),
    [
        ("nan", {"nan", "char_run"}),
        ("zero", {"nan", "char_run"}),
        ("loop", {"loop"}),
        ("salad", {"salad", "loop", "wrong_answer"}),
        ("invert", {"salad", "special_tokens"}),
    ],
)
def test_damaged_weights_on_llama_server(box, mode, causes):
    llama = box.llama()
    probed = watch(box, llama)
    llama.corrupt(mode)
    assert http(f"{llama.url}/health")[0] == 200
    assert healed_once(probed, llama)["cause"] in causes

    story = box.journal("PROBED_TARGET=chat", "PROBED_UNIT=llama.service")
    # Mild damage is first caught by its answers, and that comes with the warning `drift`.
    story = [entry for entry in story if "warning drift" not in entry["MESSAGE"]]
    told = [
        (entry["PRIORITY"], entry["MESSAGE"].split()[1], entry["PROBED_VERDICT"]) for entry in story
    ]
    assert told[-5:] == [
        ("4", "suspect:", "degenerate"),
        ("3", "unhealthy:", "degenerate"),
        ("4", "restarting", "degenerate"),
        ("6", "ok", "ok"),
        ("6", "healthy:", "ok"),
    ]
    assert story[-3]["PROBED_CAUSE"] in causes
    assert {entry["_UID"] for entry in story} == {box.run("id", "-u", "probed").stdout.strip()}


def test_a_crash_leaves_no_prompt_behind(box):
    llama = box.llama("--verbose")
    config = {"defaults": QUICK, "targets": {"chat": llama.target(interval="1m")}}
    probed = box.probed(config, service="SupplementaryGroups=systemd-journal")
    probed.wait_state("chat", "healthy")
    pasted = (
        "Quokka error, why?\nTraceback (most recent call last):\n"
        '  File "/home/Quokka.py", line 1, in f\nRuntimeError: CUDA out of memory, Quokka\n'
        "0.00.004.763 E Quokka failed\nerror: invalid argument: --Quokka"
    )
    # The prompt is logged on one line, and a grammar as it came, line by line.
    chat = {"messages": [{"role": "user", "content": pasted}], "grammar": pasted, "max_tokens": 1}
    assert http(f"{llama.url}/v1/chat/completions?q=Quokka", chat)[0] == 200

    def logged():
        return [str(entry["MESSAGE"]) for entry in llama.journal()[-READ_LINES + 50 :]]

    wait_for(lambda: any('"content": "Quokka' in line for line in logged()), timeout=10)
    assert "RuntimeError: CUDA out of memory, Quokka" in logged()
    box.run("kill", "-SEGV", llama.show("MainPID"))
    wait_for(lambda: llama.show("ActiveState") == "failed" or llama.starts > 1)
    probed.post("/targets/chat/probe")
    id = healed_once(probed, llama)["id"]

    whole, shared = (probed.cli("incidents", id, *flag).stdout for flag in ([], ["--markdown"]))
    assert "status=11/SEGV" in whole and "`sudo journalctl -u llama.service`" in whole
    assert "failed to parse grammar" in whole and "Traceback" not in whole
    assert "model-server[" not in shared and "systemd[" not in shared
    state = box.path(probed.state_dir)
    token = {"Authorization": f"Bearer {(state / 'token').read_text().strip()}"}
    routes = ("/status", "/incidents?evidence=1", f"/incidents/{id}", "/report", "/metrics")
    answers = [http(probed.url + route, headers=token) for route in routes]
    assert {code for code, _ in answers} == {200}
    assert "Quokka" not in json.dumps([whole, shared, answers, probed.messages()])
    stored = b"".join(file.read_bytes() for file in state.rglob("*") if file.is_file())
    assert b"status=11/SEGV" in stored and b"Quokka" not in stored


def test_nan_on_ollama(box):
    ollama = box.ollama()
    probed = watch(box, ollama)
    ollama.corrupt("nan")
    assert healed_once(probed, ollama)["cause"] == "nan"


def test_drift_is_noticed_and_restarts_nothing_by_itself(box):
    llama = box.llama()
    probed = watch(box, llama)
    llama.corrupt("drift")
    wait_for(lambda: "drift" in probed.status("chat")["warnings"])
    probed.wait_probes("chat", 4)
    assert llama.starts == 1


def test_a_frozen_llama_server(box):
    llama = box.llama()
    probed = watch(box, llama, timeout="5s")
    llama.systemctl("kill", "--signal=STOP")
    assert "CPU time stood still" in healed_once(probed, llama)["reason"]


def test_a_frozen_ollama_runner(box):
    ollama = box.ollama()
    probed = watch(box, ollama, timeout="4s")
    main = ollama.show("MainPID")
    members = box.run("cat", "/sys/fs/cgroup/system.slice/ollama.service/cgroup.procs").stdout
    [runner] = set(members.split()) - {main}
    box.run("bash", "-c", f"kill -STOP {runner}")
    assert http(f"{ollama.url}/api/ps")[0] == 200
    assert healed_once(probed, ollama)["cause"] == "timeout"


def test_a_crashed_unit_that_systemd_leaves_failed(box):
    llama = box.llama()
    probed = watch(box, llama)
    llama.systemctl("kill", "--signal=KILL")
    assert healed_once(probed, llama)["cause"] == "refused"


def test_a_crash_loop_up_to_the_start_limit(box):
    llama = box.llama(service="Restart=always\nExecStartPre=test ! -e /share/broken")
    probed = watch(box, llama)
    probed.cli("pause", "chat")
    (box.share / "broken").touch()
    llama.systemctl("kill", "--signal=KILL")
    wait_for(lambda: llama.show("ActiveState") == "failed")
    probed.wait_state("chat", "unhealthy", cause="crash_loop", hold="paused")
    (box.share / "broken").unlink()
    probed.cli("resume", "chat")
    probed.wait_state("chat", "healthy", restarts=1)


@pytest.mark.parametrize("unit", ["auto", "llm@{model}", {"sm*": "llm@smol", "*": "other"}])
def test_the_unit_of_a_dead_server_is_remembered_across_restarts_of_probed(box, unit):
    llama = box.llama("--alias", "smol", name="llm@smol")
    probed = watch(box, llama, unit=unit, allow=[llama.unit])
    assert probed.status("chat")["unit"] == llama.unit
    probed.systemctl("stop")
    llama.systemctl("kill", "--signal=KILL")
    probed.systemctl("start")
    healed_once(probed, llama)


def test_a_user_unit(box):
    user = box.add_user()
    llama = box.llama(user=user)
    probed = box.probed({"defaults": QUICK, "targets": {"chat": llama.target()}}, user=user)
    probed.wait_state("chat", "healthy", verdict="ok")
    llama.corrupt("nan")
    healed_once(probed, llama)


def test_polkit_refuses_a_unit_that_is_not_listed(box):
    llama = box.llama()
    probed = watch(box, llama, allow=["other.service"])
    llama.corrupt("nan")
    status = probed.wait_state("chat", "unhealthy", hold="denied")
    assert "polkit does not let probed restart llama.service" in status["reason"]
    assert "cannot_restart" in status["warnings"]
    assert (llama.starts, status["restarts"]) == (1, 0)
    box.allow_restarts(llama.unit)
    healed_once(probed, llama)
