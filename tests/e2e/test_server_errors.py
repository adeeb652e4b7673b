"""Real servers that will not start, under real systemd and at default settings.

They share one box and one probed, so that their waits overlap.
"""

import json
import re
import socket
import time

import pytest

from probed.activity.log_lines import message_of
from probed.activity.server_log import LogSpan
from probed.control.kinds import ContainerControl
from probed.control.system import LocalSystem
from probed.daemon.report.server_errors import read_error
from tests.support import rig
from tests.support.box import OllamaUnit, _in_box
from tests.support.podman import Podman
from tests.support.ports import free_port
from tests.support.receiver import Listener
from tests.support.waiting import wait_for

# A target's kind of error, its server's line, and the start of the advice.
CASES = {
    "flag": ("bad_flag", "error: invalid argument: --no-such-flag", "Correct the flag"),
    "loop": ("bad_flag", 'error while handling argument "-c"', "Correct the flag"),
    "port": ("port_in_use", "couldn't bind HTTP server socket", "squatter.service holds"),
    "deaf": ("port_in_use", "couldn't bind HTTP server socket", "Stop what holds the port"),
    "file": ("missing_file", "failed to open GGUF file '/gone.gguf'", "Check the path"),
    "ollama": ("port_in_use", "bind: address already in use", "squatter.service holds"),
}
RESTARTED = ["flag", "file", "deaf"]  # probed restarts nothing whose port another unit serves


def cannot_bind(box, name, port):
    """llama-server's log is written by a thread, which so early an exit often overtakes."""
    server = box.llama("--port", port, name=name, wait=False)

    def said_so():
        wait_for(lambda: server.show("ActiveState") == "failed")
        run = box.journal(f"_SYSTEMD_INVOCATION_ID={server.show('InvocationID')}")
        if any("couldn't bind" in entry["MESSAGE"] for entry in run):
            return True
        server.systemctl("reset-failed")
        server.systemctl("start", check=False)
        return False

    wait_for(said_so, what=f"{name} to log its error")
    return server.target(url=f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module")
def watched(shared_box):
    box = shared_box
    sound = box.llama(name="sound")
    taken = box.llama(name="squatter")
    targets = {
        "sound": sound.target(),
        "flag": box.llama("--no-such-flag", name="flag", wait=False).target(),
        "file": box.llama("-m", "/gone.gguf", name="file", wait=False).target(),
        "loop": box.llama(
            "-c", "x", name="loop", service="Restart=always\nRestartSec=3", wait=False
        ).target(),
        "port": cannot_bind(box, "port", taken.port),
    }
    ollama = OllamaUnit(box, "ollama", None, taken.port)
    settings = f"Environment=HOME=/share/ollama OLLAMA_HOST=127.0.0.1:{taken.port}"
    ollama.install("true", [_in_box(rig.rig().ollama), "serve"], settings, wait=False)
    targets["ollama"] = ollama.target()
    with Listener() as receiver, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", port := free_port()))
        targets["deaf"] = cannot_bind(box, "deaf", port)
        daemon = box.probed(
            {"targets": targets, "notify": [{"type": "webhook", "url": receiver.url}]},
            service="SupplementaryGroups=systemd-journal",  # as `probed install` grants it
        )
        wait_for(daemon.status)
        daemon.cli("pause", "loop")  # or the others' restarts would wait for its own
        for name in CASES:
            for key in ("last_probe", "server_error"):
                wait_for(lambda n=name, key=key: daemon.status(n)[key], what=f"{name}'s {key}")
        yield daemon, receiver


@pytest.fixture(scope="module")
def doctor(watched):
    return watched[0].cli("doctor", check=False).stdout


@pytest.mark.parametrize("name", CASES)
def test_the_status_leads_with_the_line(watched, name):
    kind, line, advice = CASES[name]
    assert watched[0].status(name)["server_error"]["kind"] == kind
    _, _, first, *rest = watched[0].cli("status", name).stdout.splitlines()
    assert line in first
    assert any(note.startswith(f"  advice: {advice}") for note in rest), rest


@pytest.mark.parametrize("name", CASES)
def test_so_does_the_doctor(doctor, name):
    _, line, advice = CASES[name]
    first, fix, *_ = doctor.partition(f"\n{name}\n")[2].splitlines()
    assert line in first
    assert f"fix: {advice}" in fix


def test_a_sound_server_has_no_error(watched, doctor):
    assert watched[0].wait_state("sound", "healthy")["server_error"] is None
    assert not re.search(r"\nsound\n +\w+ +error", doctor)


def test_alerts_the_log_and_open_routes_have_only_the_kind(watched):
    daemon, receiver = watched

    def first_alerts():
        found = {body["target"]: body for body in reversed(receiver.bodies) if body}
        return found if found.keys() >= CASES.keys() else None

    alerts = wait_for(first_alerts, what="an alert of each", timeout=90)
    for alert in map(alerts.get, CASES):
        assert alert["details"].get("error"), alert
    paths = ("/status", "/incidents?evidence=1", "/metrics", "/report")
    told = json.dumps([receiver.bodies, daemon.messages(), *map(daemon.get, paths)])
    for _, line, _ in CASES.values():
        assert json.dumps(line)[1:-1] not in told


def test_incidents_lead_with_the_line(watched):
    daemon, _ = watched
    left = set(RESTARTED)

    def explained():
        found = daemon.get("/incidents?evidence=1")[1]["incidents"]
        return next((e for e in found if e["target"] in left and e["server_error"]), None)

    while left:
        incident = wait_for(explained, what=f"an incident of {left}", timeout=90)
        left.remove(name := incident["target"])
        daemon.box.systemctl("stop", name)  # units on one box are restarted one at a time
        daemon.box.systemctl("reset-failed", name, check=False)
        daemon.post(f"/targets/{name}/probe")
        _, line, advice = CASES[name]
        _, first, second, *_ = daemon.cli("incidents", incident["id"]).stdout.splitlines()
        assert line in first
        assert advice in second
        assert line not in json.dumps(incident)
        assert line not in daemon.cli("incidents", incident["id"], "--markdown").stdout


def test_the_doctor_reads_the_log_itself_while_probed_is_down(watched):
    daemon, _ = watched
    daemon.systemctl("stop")
    assert CASES["ollama"][1] in daemon.cli("doctor", check=False).stdout


async def test_a_real_containers_log_is_read_from_the_run_that_died():
    script = "if [ -e /ran ]; then exit 139; fi; touch /ran; echo 'Error: unknown flag' >&2; exit 1"
    system = LocalSystem()
    with Podman() as podman:
        control = ContainerControl(system, system.engine(podman.socket), "llm")
        podman.run("llm", "sh", "-c", script)
        podman("wait", "llm")
        first, again_at = await read_error(control, LogSpan(died=True)), time.time()
        podman("start", "llm")
        podman("wait", "llm")
        second = await read_error(control, LogSpan(died=True, since=again_at))
        await system.close()
    assert (first.kind, message_of(first.logged)) == ("bad_flag", "Error: unknown flag")
    assert second.kind == "signal"
