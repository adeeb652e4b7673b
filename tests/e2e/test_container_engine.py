"""The container engine's client, on real Podman."""

import asyncio
import subprocess
import time

import pytest

from probed.control.engine import Engine
from probed.control.errors import RecoveryError
from probed.host.processes import command_line
from probed.model.units import Outcome, Phase
from tests.support.podman import Podman
from tests.support.process import eventually


@pytest.fixture(scope="module")
def podman():
    with Podman() as podman:
        yield podman


@pytest.fixture
async def engine(podman):
    engine = Engine(podman.socket)
    yield engine
    await engine.close()
    podman.clear()


async def down(engine):
    passing = {Phase.RUNNING, Phase.STOPPING}
    return await eventually(lambda: engine.status("llm"), lambda s: s.phase not in passing)


async def refusal(engine, invocation):
    with pytest.raises(RecoveryError) as caught:
        await engine.restart("llm", invocation)
    return caught.value.outcome


async def test_each_start_is_a_new_invocation_and_a_crash_keeps_it(podman, engine):
    before = time.monotonic()
    alias = podman.run("llm")[:12]
    first = await engine.status(alias)
    assert (first.phase, first.name) == (Phase.RUNNING, "llm")
    assert before < first.started < time.monotonic()

    await engine.restart("llm", first.invocation)
    second = await engine.status("llm")
    assert second.invocation != first.invocation
    assert second.started > first.started
    assert await refusal(engine, first.invocation) is Outcome.DENIED

    podman.crash("llm")
    crashed = await down(engine)
    assert (crashed.phase, crashed.invocation) == (Phase.CRASHED, second.invocation)
    await engine.restart("llm", crashed.invocation)
    assert (await engine.status("llm")).phase is Phase.RUNNING


@pytest.mark.parametrize(
    ("verb", "command"), [("stop", ()), ("stop", ("sleep", "1000")), ("kill", ()), ("pause", ())]
)
async def test_what_was_stopped_on_purpose_is_not_started(podman, engine, verb, command):
    podman.run("llm", *command)
    podman(verb, "llm")
    status = await down(engine)
    assert status.phase is Phase.STOPPED
    assert "cannot tell" not in status.detail
    assert not (status.unasked or status.exited)
    assert await refusal(engine, status.invocation) is Outcome.STOPPED
    assert podman.inspect("llm", "State.Status") in {"exited", "paused"}


async def test_a_stop_under_way_is_left_to_finish(podman, engine):
    podman.run("llm", "sleep", "1000")  # as PID 1, it ignores SIGTERM
    with subprocess.Popen(podman.argv("stop", "--time=60", "llm")):
        status = await eventually(lambda: engine.status("llm"), lambda s: s.phase != Phase.RUNNING)
        outcome = await refusal(engine, status.invocation)
        podman.crash("llm")
    assert (status.phase, outcome) == (Phase.STOPPING, Outcome.DENIED)
    assert (await down(engine)).phase is Phase.STOPPED


async def test_a_lack_of_memory_is_a_crash(podman, engine):
    podman.run(
        "llm",
        "sh",
        "-c",
        "a=x; while :; do a=$a$a; done",
        options=["--memory=16m", "--memory-swap=16m"],
    )
    assert (await down(engine)).phase is Phase.CRASHED


async def test_the_restart_policys_restarts_are_counted(podman, engine):
    podman.run("llm", options=["--restart=on-failure"])
    podman.crash("llm")
    await eventually(
        lambda: engine.status("llm"), lambda s: (s.phase, s.auto_restarts) == (Phase.RUNNING, 1)
    )


async def test_a_removed_container_is_missing(engine):
    status = await engine.status("llm")
    assert status.phase is Phase.MISSING
    assert "`run --rm` and `compose down`" in status.fix
    assert await refusal(engine, "") is Outcome.DENIED


async def test_signals_and_evidence(podman, engine):
    script = r"printf 'api_key=hunter2\033[2J\n'; echo oops >&2; while :; do :; done"
    podman.run("llm", "sh", "-c", script, options=["--env=HIDDEN=swordfish"])
    first = await engine.cpu_s("llm")
    await eventually(lambda: engine.cpu_s("llm"), lambda cpu_s: cpu_s > first)
    logs, described, lines, work = await asyncio.gather(
        eventually(lambda: engine.logs("llm", 5), lambda lines: len(lines) == 2),
        engine.describe("llm"),
        engine.command_lines("llm"),
        engine.work_done("llm"),
    )
    assert {line.split()[1] for line in logs} == {"api_key=[redacted]", "oops"}
    assert described["Status"] == "running"
    assert "swordfish" not in str(described)
    assert "hunter2" not in str(described)
    assert lines == [f"sh -c {script}"]
    assert work["memory_bytes"] > 0


async def test_a_unit_is_tied_to_its_container_by_label_or_conmon(podman, engine):
    podman.run("llm")
    podman.run("quad", options=["--label=PODMAN_SYSTEMD_UNIT=quad.service"])
    conmon = command_line(int(podman.inspect("llm", "State.ConmonPid")))
    assert await engine.wrapped_by("other.service", [conmon]) == "llm"
    assert await engine.wrapped_by("quad.service", []) == "quad"
    assert await engine.wrapped_by("other.service", []) is None


@pytest.mark.parametrize("asked", [True, False], ids=["stopped", "by itself"])
async def test_an_exit_with_0_is_told_from_a_stop(podman, engine, asked):
    podman.run("llm", "sh", "-c", f"trap 'exit 0' TERM; sleep {1000 if asked else 1} & wait")
    if asked:
        podman("stop", "llm")
    status = await down(engine)
    assert podman.inspect("llm", "State.ExitCode") == "0"
    assert (status.phase, status.unasked, status.exited) == (Phase.STOPPED, not asked, not asked)
