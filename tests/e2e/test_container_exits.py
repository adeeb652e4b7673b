"""How a container ends, and its wait for a CPU, on real Podman."""

import json
import os
import signal
from contextlib import closing

import pytest

from probed.config import Target
from probed.control.kinds import ContainerControl, SystemdControl
from probed.control.system import LocalSystem
from probed.control.systemd.manager import Manager
from probed.model.units import Phase
from tests.support.podman import Podman
from tests.support.process import eventually

EXITS_ON_TERM = ("sh", "-c", "trap 'exit 0' TERM; sleep 1000 & wait")


@pytest.fixture
async def system():
    yield (system := LocalSystem())
    await system.close()


@pytest.mark.parametrize("options", [(), ("--rm",)], ids=["kept", "removed"])
@pytest.mark.parametrize("asked", [True, False], ids=["stop", "plain kill"])
async def test_a_unit_that_ends_with_its_container(box, system, asked, options):
    with Podman(box.share / "api.sock") as podman, closing(Manager("system", box.bus_address)) as m:
        podman.run("llm", *EXITS_ON_TERM, options=options)
        # `podman wait` ends with 125 if the container is removed before it has begun to wait.
        wait = "podman --url unix:///share/api.sock wait llm"
        box.add_unit("llm.service", f"[Service]\nExecStart={wait}\nSuccessExitStatus=125")
        targets = [Target(name="a", url="", container="llm", container_socket=podman.socket)]
        control = SystemdControl(system, m, "llm.service")
        await eventually(lambda: m.command_lines("llm.service"), bool)
        assert (await control.status(targets, fresh=True)).phase is Phase.RUNNING
        if asked:
            podman("stop", "llm")
        else:
            os.kill(int(podman.inspect("llm", "State.Pid")), signal.SIGTERM)
        await eventually(lambda: m.status("llm.service"), lambda s: s.exited)
        status = await eventually(
            lambda: control.status(targets, fresh=True), lambda s: s.phase is Phase.STOPPED
        )
    if options:  # Podman may log such a stop as it logs an exit, so neither is taken for a crash
        assert not status.exited and (asked or status.unasked)
    else:
        assert (status.unasked, status.exited) == (not asked, not asked)


async def test_its_wait_for_a_cpu_rises_only_while_it_competes(system):
    with Podman() as podman:
        pinned = [f"--cpuset-cpus={min(os.sched_getaffinity(0))}"]
        podman.run("busy", "sh", "-c", "yes >/dev/null & yes >/dev/null", options=pinned)
        podman.run("idle", "sleep", "1000")
        engine = system.engine(podman.socket)
        busy, idle, gone = (ContainerControl(system, engine, n) for n in ("busy", "idle", "gone"))
        busy_s, idle_s = await busy.cpu_wait_s(), await idle.cpu_wait_s()
        await eventually(busy.cpu_wait_s, lambda wait_s: wait_s > busy_s + 0.5)
        assert await idle.cpu_wait_s() == pytest.approx(idle_s, abs=0.1)
        assert await gone.cpu_wait_s() is None


def test_the_sandbox_shows_that_wait_although_it_hides_the_pid(box):
    container_id = "c0ffee" * 10
    scope = f"systemd-run --scope --unit=docker-{container_id} sleep 1000"
    box.run("sh", "-c", f"{scope} >/dev/null 2>&1 & sleep 0.5")
    pid = box.run("pgrep", "-x", "sleep").stdout.split()[0]
    code = (
        "import os; from probed.control.container_wait import ContainerCpuWait as Wait; "
        f"print([int(os.path.exists('/proc/{pid}')), Wait('{container_id}', {pid}).read_s()])"
    )
    sandbox = ("User=nobody", "ProtectProc=invisible", "ProtectControlGroups=yes")
    run = ("systemd-run", "--pipe", "--quiet", *(f"--property={each}" for each in sandbox))
    seen, wait_s = json.loads(box.run(*run, box.python, "-c", code).stdout)
    assert not seen and wait_s >= 0
