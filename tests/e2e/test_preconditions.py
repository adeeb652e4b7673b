"""The whole daemon on real systemd: no restart without proof, and a restart where there is."""

import os
import threading
from contextlib import contextmanager

import pytest

from tests.support import small_units
from tests.support.box import QUICK
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.small_units import PROGRAM, serve, url, wait_answering
from tests.support.waiting import wait_for

ROUNDS = 6  # twice as many as a restart takes


def watch(box, port, unit, **settings):
    target = {"url": url(port), "grace": 0, **({"unit": unit} if unit else {}), **settings}
    return box.probed({"defaults": QUICK, "targets": {"chat": target}})


def run_of(box, unit):
    return box.show(unit, "InvocationID")


def left_alone(box, probed, unit, state):
    before = run_of(box, unit), box.show(unit, "ActiveState")
    probed.wait_state("chat", state, timeout=30)
    probed.wait_probes("chat", ROUNDS)
    assert (run_of(box, unit), box.show(unit, "ActiveState")) == before
    return probed.wait_state("chat", state, restarts=0, timeout=30)


def crash(box, unit):
    box.systemctl("kill", "--signal=KILL", unit)
    wait_for(lambda: box.show(unit, "ActiveState") == "failed")


def test_a_wrong_port_is_misconfigured_and_the_right_one_is_named(box):
    port = serve(box, "model")
    probed = watch(box, free_port(), "model.service")
    assert str(port) in str(left_alone(box, probed, "model.service", "misconfigured"))


def test_a_wrong_unit_is_misconfigured(box):
    port = serve(box, "model")
    serve(box, "other")
    probed = watch(box, port, "other.service", timeout="1s")
    probed.wait_probes("chat", 1)
    box.systemctl("kill", "--signal=STOP", "model.service")
    assert "model.service" in str(left_alone(box, probed, "other.service", "misconfigured"))


def test_the_right_unit_behind_haproxy_is_cured(box):
    port = small_units.haproxy(box, "balancer", box.llama(name="model").port)
    probed = watch(box, port, "model.service", timeout="3s", grace="1m")
    probed.wait_state("chat", "healthy", verdict="ok")
    proxy, server = run_of(box, "balancer.service"), run_of(box, "model.service")
    box.systemctl("kill", "--signal=STOP", "model.service")
    probed.wait_state("chat", "healthy", restarts=1)
    assert run_of(box, "balancer.service") == proxy
    assert run_of(box, "model.service") != server


def test_a_server_that_is_starved_of_cpu_is_busy(box):
    pinned = f"CPUAffinity={min(os.sched_getaffinity(0))}"
    llama = box.llama(service=pinned)
    probed = watch(box, llama.port, llama.unit, timeout="2s")
    probed.wait_state("chat", "healthy", verdict="ok")
    # Only now, or the model would load slowly on a busy machine.
    process = box.path(f"/proc/{llama.show('MainPID')}")
    if (process / "autogroup").exists():  # where nice counts only within a session
        (process / "autogroup").write_text("19")
    threads = (process / "task").iterdir()
    box.run("renice", "19", *(thread.name for thread in threads))
    box.add_unit("spin.service", f"[Service]\n{pinned}\nExecStart=sh -c 'while :; do :; done'")
    probed.wait_state("chat", "busy")
    probed.wait_probes("chat", ROUNDS)
    box.systemctl("stop", "spin.service")
    assert (llama.starts, probed.status("chat")["restarts"]) == (1, 0)


def test_a_frozen_unit_is_left_alone(box):
    probed = watch(box, serve(box, "model"), "model.service", timeout="1s")
    probed.wait_state("chat", "healthy", verdict="ok")
    box.systemctl("freeze", "model.service")
    left_alone(box, probed, "model.service", "stopped")
    box.systemctl("thaw", "model.service")
    probed.wait_state("chat", "healthy", restarts=0)


def test_a_crashed_unit_whose_parent_is_stopped_stays_down(box):
    box.add_unit("stack.target", "[Unit]")
    probed = watch(box, serve(box, "model", "PartOf=stack.target"), "model.service")
    probed.wait_state("chat", "healthy", verdict="ok")
    probed.cli("pause", "chat")
    crash(box, "model.service")
    box.systemctl("stop", "stack.target")
    probed.cli("resume", "chat")
    left_alone(box, probed, "model.service", "stopped")


def test_a_failed_stop_command_outlasts_a_restart_of_probed(box):
    port = free_port()
    compose = f"""
        [Service]
        Type=oneshot
        RemainAfterExit=yes
        ExecStart=sh -c '{PROGRAM} {port} &'
        ExecStop=false
    """
    box.add_unit("compose.service", compose)
    wait_answering(port)
    probed = watch(box, port, "compose.service")
    probed.wait_state("chat", "healthy", verdict="ok")
    box.systemctl("stop", "compose.service", check=False)
    probed.wait_state("chat", "stopped")
    probed.systemctl("restart")
    left_alone(box, probed, "compose.service", "stopped")
    assert box.show("compose.service", "ActiveState") == "failed"


def watch_beside_a_clock(box, port, unit):
    """A target that is asleep has no verdicts to count, so another's tell that rounds pass."""
    chat = {"url": url(port), **({"unit": unit} if unit else {})}
    targets = {"chat": chat, "clock": {"url": url(serve(box, "clock"))}}
    return box.probed({"defaults": QUICK, "targets": targets})


def stays_asleep(box, probed):
    probed.wait_state("chat", "asleep", timeout=30)
    last_start = box.show("model.service", "InactiveExitTimestampMonotonic")
    probed.wait_probes("clock", 3)
    assert box.show("model.service", "InactiveExitTimestampMonotonic") == last_start
    assert box.show("model.service", "ActiveState") == "inactive"
    assert (probed.status("chat")["state"], probed.get("/health/chat")[0]) == ("asleep", 200)


@pytest.mark.parametrize("unit", ["model.service", None])
def test_a_socket_unit_is_not_woken(box, unit):
    port = small_units.on_demand(box, "model")
    probed = watch_beside_a_clock(box, port, unit)
    stays_asleep(box, probed)
    assert not run_of(box, "model.service")
    wait_answering(port)
    probed.wait_state("chat", "healthy", verdict="ok", restarts=0)


@pytest.mark.parametrize("unit", ["model.service", None])
def test_a_server_behind_systemds_proxy_is_not_woken_and_idles_out(box, unit):
    port = small_units.behind_proxyd(box, "model")
    probed = watch_beside_a_clock(box, port, unit)
    stays_asleep(box, probed)
    assert not run_of(box, "model.service")
    wait_answering(port)
    wait_for(lambda: box.show("model.service", "ActiveState") == "inactive", timeout=30)
    stays_asleep(box, probed)


@contextmanager
def hammering(server, users=3):
    """Each user gives up after a second, and asks again."""
    done = threading.Event()
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}

    def ask():
        while not done.wait(0.1):
            http(f"{server.url}/v1/chat/completions", body, timeout=1)

    threads = [threading.Thread(target=ask) for _ in range(users)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_a_frozen_server_that_users_keep_hammering_is_cured(box):
    llama = box.llama()
    probed = box.probed({"defaults": QUICK, "targets": {"chat": llama.target(timeout="3s")}})
    probed.wait_state("chat", "healthy", verdict="ok")
    llama.systemctl("kill", "--signal=STOP")
    with hammering(llama):
        wait_for(lambda: llama.starts == 2, what="a restart", timeout=90)
    probed.wait_state("chat", "healthy", restarts=1)
