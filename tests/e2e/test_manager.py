"""Manager against real systemd: what each ending of a unit reads as, and what a restart does."""

import asyncio
import itertools
import json
import os
import signal
import time
from pathlib import Path

import pytest

from probed.control.errors import RecoveryError
from probed.control.systemd import units
from probed.control.systemd.jobs import Jobs
from probed.control.systemd.manager import Manager
from probed.host import cgroups, journal
from probed.model.units import Outcome, Phase
from tests.support.waiting import until

_numbers = itertools.count()


def script(on_term=None, setting="ExecStart"):
    """A process that runs until told otherwise, and shows when its trap is set."""
    trap = "" if on_term is None else f'trap "{on_term}" TERM; '
    return f"{setting}=bash -c '{trap}touch /share/%n.up; while :; do sleep 0.05 & wait; done'\n"


PLAIN = script()
DEAF = script("") + "TimeoutStopSec=300ms\n"
RUDE = script("exit 1")
SLOW_TO_STOP = script("until test -e /share/%n.go; do sleep 0.05; done; exit") + "KillMode=mixed\n"
NEVER_READY = "Type=notify\n"
AFTER_PRE = "ExecStart=sleep infinity\n"
WAITS_TO_RESTART = "Restart=always\nRestartSec=1h\n"
CRASH_LOOP = (
    "Restart=always\nRestartSec=10ms\n[Unit]\nStartLimitBurst=2\nStartLimitIntervalSec=1h\n"
)


class Service:
    def __init__(self, box, text):
        self.box = box
        self.name = f"test-{next(_numbers)}.service"
        box.add_unit(self.name, "[Service]\n" + text, start=False)

    def __call__(self, *args):
        return self.box.systemctl(*args, self.name, check=False)

    def show(self, name):
        return self.box.show(self.name, name)

    def file(self, suffix):
        return self.box.share / f"{self.name}.{suffix}"

    async def start(self):
        self("start", "--no-block")
        await until(self.file("up").exists)
        return self

    async def reaches(self, *substates):
        await until(lambda: self.show("SubState") in substates and not self.show("Job"))


@pytest.fixture
async def connect():
    managers = []

    def connect(box):
        managers.append(Manager("system", box.bus_address))
        return managers[-1]

    yield connect
    for manager in managers:
        manager.close()


@pytest.fixture
def manager(shared_box, connect):
    return connect(shared_box)


@pytest.fixture(autouse=True)
def no_leftovers(shared_box):
    """End each test's units. They poll, and together would starve the tests beside these."""
    yield
    shared_box.systemctl("stop", "--no-block", "test-*", check=False)
    shared_box.systemctl("kill", "--signal=KILL", "test-*.service", check=False)


@pytest.fixture(autouse=True)
def unreadable_journal(monkeypatch):
    """As for the shipped unit. These tests run outside the box, whose journal is not the host's."""

    async def nothing(*_):
        return None

    monkeypatch.setattr(journal, "history", nothing)


def journal_of(box):
    async def history(unit, _scope):
        box.run("journalctl", "--sync")
        return box.journal("_PID=1", f"UNIT={unit}")

    return history


async def phase_becomes(manager, unit, phase):
    """Through the cache, and sooner than it would expire."""
    deadline = time.monotonic() + units.RUNNING_MAX_AGE_S / 20
    while (status := await manager.status(unit)).phase is not phase:
        assert time.monotonic() < deadline, status
        await asyncio.sleep(0.02)
    return status


async def refusal(manager, unit, invocation):
    with pytest.raises(RecoveryError) as raised:
        await manager.restart(unit, invocation)
    return raised.value


def as_user(box, user, code, scope="system"):
    """Run async `code` inside the box with `manager` at hand, and return the JSON it prints."""
    program = (
        "import asyncio, json\nfrom probed.control.systemd.manager import Manager\n"
        "from probed.control.errors import RecoveryError\n"
        f"async def main(manager):\n try:\n  {code}\n"
        " except RecoveryError as error:\n  print(json.dumps([error.outcome, error.detail]))\n"
        f"asyncio.run(main(Manager({scope!r})))"
    )
    return json.loads(box.run(box.python, "-c", program, user=user).stdout or "null")


def restart_as(box, user, unit, scope="system"):
    code = f"await manager.restart({unit!r}, (await manager.status({unit!r})).invocation)"
    return as_user(box, user, code, scope)


def kill(service):
    service("kill", "--kill-whom=main", "--signal=KILL")


def wait(service):
    pass


witness = pytest.mark.parametrize("watched", [True, False], ids=["watched", "unwatched"])

STOPS = {
    "clean": (PLAIN, "dead"),
    "ignores SIGTERM": (DEAF, "failed"),
    "exits 1 on SIGTERM": (RUDE, "failed"),
    "exits 1 on SIGTERM, Restart=always": (RUDE + "Restart=always", "failed"),
    "aborts on SIGTERM": (script("kill -ABRT $$$$") + "LimitCORE=0", "failed"),
    "ExecStop kills it": (PLAIN + "ExecStop=kill -KILL $MAINPID", "failed"),
    "ExecStop fails": (PLAIN + "ExecStop=false", "failed"),
    "starting, clean": (NEVER_READY + PLAIN, "dead"),
    "starting, ignores SIGTERM": (NEVER_READY + DEAF, "failed"),
    "starting, exits 1 on SIGTERM": (NEVER_READY + RUDE, "failed"),
    "starting, aborts on SIGTERM": (
        NEVER_READY + script("kill -ABRT $$$$") + "LimitCORE=0",
        "failed",
    ),
    "in ExecStartPre": (script(None, "ExecStartPre") + AFTER_PRE, "failed"),
    "in ExecStartPre, exits 1": (script("exit 1", "ExecStartPre") + AFTER_PRE, "failed"),
    "in ExecStartPre, ignores SIGTERM": (
        script("", "ExecStartPre") + AFTER_PRE + "TimeoutStopSec=300ms",
        "failed",
    ),
    "in ExecStartPost": (script(None, "ExecStartPost") + AFTER_PRE, "failed"),
}


@witness
@pytest.mark.parametrize(("text", "substate"), STOPS.values(), ids=STOPS)
async def test_a_stopped_unit_stays_stopped(
    shared_box, manager, connect, monkeypatch, text, substate, watched
):
    service = await Service(shared_box, text).start()
    invocation = service.show("InvocationID")
    if watched:
        await phase_becomes(manager, service.name, Phase.RUNNING)
    service("stop")
    assert service.show("SubState") == substate

    status = await manager.status(service.name, fresh=True)
    assert (status.phase, status.exited) == (Phase.STOPPED, False)
    if status.unasked:  # only without any witness, and then the journal is one
        assert not watched
        monkeypatch.setattr(journal, "history", journal_of(shared_box))
        manager = connect(shared_box)
    assert (await refusal(manager, service.name, invocation)).outcome is Outcome.STOPPED
    assert service.show("SubState") == substate


@pytest.mark.parametrize(
    ("text", "end"),
    [
        (PLAIN, lambda service: service("kill", "--kill-whom=main")),
        (PLAIN + "RuntimeMaxSec=1", wait),
    ],
    ids=["plain kill", "RuntimeMaxSec"],
)
async def test_other_deliberate_endings_read_as_stopped(shared_box, manager, text, end):
    service = await Service(shared_box, text).start()
    end(service)
    await service.reaches("dead", "failed")
    assert (await manager.status(service.name)).phase is Phase.STOPPED


UP = "ExecStartPre=touch /share/%n.up\n"
CRASHES = {
    "exits 1": (UP + "ExecStart=sh -c 'sleep 0.1; exit 1'", wait),
    "kill -9": (PLAIN, kill),
    "kill -9, with ExecStop": (PLAIN + "ExecStop=sleep 0.1", kill),
    "kill -9, leaving a child that ignores SIGTERM": (
        "ExecStart=bash -c 'trap \"\" TERM; sleep infinity & touch /share/%n.up; wait'\n"
        "TimeoutStopSec=300ms",
        kill,
    ),
    "watchdog": (PLAIN + "WatchdogSec=500ms\nLimitCORE=0", wait),
    "missing program": (UP + "ExecStart=/missing", wait),
    "missing program, Type=exec": (UP + "Type=exec\nExecStart=/missing", wait),
    "killed while starting": (NEVER_READY + PLAIN, kill),
    "start times out": (NEVER_READY + PLAIN + "TimeoutStartSec=500ms", wait),
    "start times out, ignores SIGTERM": (NEVER_READY + DEAF + "TimeoutStartSec=500ms", wait),
    "start limit": (UP + "ExecStart=false\n" + CRASH_LOOP, wait),
    "start limit, never ready": (UP + NEVER_READY + "ExecStart=false\n" + CRASH_LOOP, wait),
    "start limit, ExecStartPre": (UP + "ExecStartPre=false\n" + AFTER_PRE + CRASH_LOOP, wait),
    "waits to restart": (PLAIN + WAITS_TO_RESTART, kill),
}


@witness
@pytest.mark.parametrize(("text", "end"), CRASHES.values(), ids=CRASHES)
async def test_a_crash_is_a_crash(shared_box, manager, text, end, watched):
    service = Service(shared_box, text)
    if watched:
        assert (await manager.status(service.name)).phase is Phase.STOPPED
    end(await service.start())
    await service.reaches("failed", "auto-restart")
    assert (await manager.status(service.name, fresh=True)).phase is Phase.CRASHED


FAILED_STARTS = {
    "ExecStartPre": "ExecStartPre=false\n" + AFTER_PRE,
    "ExecStartPost": "ExecStartPost=false\n" + AFTER_PRE,
    "never ready": NEVER_READY + "ExecStart=false",
}


@pytest.mark.parametrize("text", FAILED_STARTS.values(), ids=FAILED_STARTS)
async def test_a_start_that_exits_1_is_a_crash_if_seen_or_logged(shared_box, connect, text):
    """Its properties are those of a stop during the start, so only its job can tell."""
    service, watcher = Service(shared_box, text), connect(shared_box)
    await watcher.status(service.name)
    service("start")
    assert (await watcher.status(service.name, fresh=True)).phase is Phase.CRASHED

    blind = await connect(shared_box).status(service.name)
    assert blind.phase is Phase.STOPPED
    assert f"systemctl start {service.name}" in blind.fix

    code = f"print(json.dumps((await manager.status({service.name!r})).phase))"
    await until(lambda: as_user(shared_box, None, code) == "crashed")  # root reads the journal


async def test_the_journal_shows_a_stop_during_the_start(shared_box):
    service = await Service(shared_box, NEVER_READY + RUDE).start()
    service("stop")
    code = (
        f"s = await manager.status({service.name!r}); print(json.dumps([s.phase, s.explanation]))"
    )
    await until(lambda: as_user(shared_box, None, code) == ["stopped", ""])


@witness
async def test_a_stop_while_waiting_to_restart(shared_box, manager, watched):
    service = await Service(shared_box, PLAIN + WAITS_TO_RESTART).start()
    kill(service)
    await service.reaches("auto-restart")
    if watched:
        await phase_becomes(manager, service.name, Phase.CRASHED)
    service("stop")
    assert (await manager.status(service.name, fresh=True)).phase is Phase.STOPPED


async def test_stopping_a_unit_that_has_crashed_keeps_it_down(shared_box, manager):
    service = await Service(shared_box, PLAIN).start()
    kill(service)
    crashed = await phase_becomes(manager, service.name, Phase.CRASHED)
    service("stop")
    assert service.show("ActiveState") == "failed"
    assert (await refusal(manager, service.name, crashed.invocation)).outcome is Outcome.STOPPED

    service("start")
    kill(service)
    await phase_becomes(manager, service.name, Phase.CRASHED)


async def test_a_stop_in_progress_is_left_alone(shared_box, manager):
    service = await Service(shared_box, SLOW_TO_STOP).start()
    running = await manager.status(service.name)
    service("stop", "--no-block")
    await phase_becomes(manager, service.name, Phase.STOPPING)
    assert (await refusal(manager, service.name, running.invocation)).outcome is Outcome.STOPPED
    service.file("go").touch()
    await service.reaches("dead")


@pytest.mark.parametrize("race", ["done", "done, failed", "in progress", "queued"])
async def test_a_stop_between_the_check_and_the_call_wins(shared_box, manager, monkeypatch, race):
    texts = {"done, failed": RUDE, "in progress": SLOW_TO_STOP}
    service = await Service(shared_box, texts.get(race, PLAIN)).start()
    slow = service
    if race == "queued":  # behind the stop of a unit that depends on it
        needs = f"[Unit]\nRequires={service.name}\nAfter={service.name}"
        slow = await Service(shared_box, SLOW_TO_STOP + needs).start()
    queue_job = Jobs._queue_job

    async def stop_first(*args):
        service("stop", *([] if race.startswith("done") else ["--no-block"]))
        try:
            return await queue_job(*args)
        finally:
            slow.file("go").touch()

    monkeypatch.setattr(Jobs, "_queue_job", stop_first)
    error = await refusal(manager, service.name, service.show("InvocationID"))
    assert error.outcome is Outcome.STOPPED
    await service.reaches("dead", "failed")
    assert (await manager.status(service.name, fresh=True)).phase is Phase.STOPPED


async def test_a_stop_during_our_restart_wins(shared_box, manager):
    service = await Service(shared_box, SLOW_TO_STOP).start()
    ours = asyncio.create_task(refusal(manager, service.name, service.show("InvocationID")))
    await phase_becomes(manager, service.name, Phase.STOPPING)
    service("stop", "--no-block")
    service.file("go").touch()
    assert (await ours).outcome is Outcome.STOPPED
    await service.reaches("dead")


async def test_restarts_do_not_stack(shared_box, manager):
    service = await Service(shared_box, SLOW_TO_STOP).start()
    invocation = service.show("InvocationID")
    first = asyncio.create_task(manager.restart(service.name, invocation))
    await phase_becomes(manager, service.name, Phase.STOPPING)
    assert (await refusal(manager, service.name, invocation)).outcome is Outcome.DENIED
    service.file("go").touch()
    await first

    late = await refusal(manager, service.name, invocation)
    assert (late.outcome, "started anew" in late.detail) == (Outcome.DENIED, True)


RESTARTABLE = {
    "running": (PLAIN, wait),
    "ignores SIGTERM": (DEAF, wait),
    "frozen": (PLAIN, lambda service: service("kill", "--signal=STOP")),
    "failed": (PLAIN, kill),
    "waits to restart": (PLAIN + WAITS_TO_RESTART, kill),
}


@pytest.mark.parametrize(("text", "harm"), RESTARTABLE.values(), ids=RESTARTABLE)
@pytest.mark.parametrize("limit", ["", "\n[Unit]\nStartLimitBurst=1\nStartLimitIntervalSec=1h"])
async def test_restart_gives_a_new_invocation(shared_box, manager, text, harm, limit):
    service = await Service(shared_box, text + limit).start()
    harm(service)
    before = await phase_becomes(
        manager, service.name, Phase.CRASHED if harm is kill else Phase.RUNNING
    )
    await manager.restart(service.name, before.invocation)
    after = await manager.status(service.name)
    assert after.phase is Phase.RUNNING
    assert before.invocation != after.invocation == service.show("InvocationID")


async def test_a_restart_that_cannot_start_fails_and_can_be_tried_again(shared_box, manager):
    service = await Service(shared_box, "ExecStartPre=test ! -e /share/%n.bad\n" + PLAIN).start()
    service.file("bad").touch()
    error = await refusal(manager, service.name, service.show("InvocationID"))
    assert error.outcome is Outcome.FAILED
    assert f"systemctl status {service.name}" in error.detail

    service.file("bad").unlink()
    status = await manager.status(service.name)
    assert status.phase is Phase.CRASHED
    await manager.restart(service.name, status.invocation)


async def test_a_failed_transient_unit_is_restarted(shared_box, manager):
    shared_box.run("systemd-run", "--unit=transient", "sleep", "infinity")
    shared_box.systemctl("kill", "--signal=KILL", "transient")
    crashed = await phase_becomes(manager, "transient.service", Phase.CRASHED)
    await manager.restart("transient.service", crashed.invocation)
    assert shared_box.show("transient", "SubState") == "running"


async def test_started_includes_exec_start_pre(shared_box, manager):
    service = Service(shared_box, "ExecStartPre=sleep 0.2\n" + PLAIN + "Restart=always")
    for auto_restarts, begin in enumerate([lambda: service("start"), lambda: kill(service)]):
        asked = time.monotonic()
        begin()
        await until(lambda: service.show("NRestarts") == str(auto_restarts))  # noqa: B023
        await service.reaches("running")
        status = await manager.status(service.name, fresh=True)
        main_started = int(service.show("ExecMainStartTimestampMonotonic")) / 1e6
        assert asked <= status.started <= main_started - 0.2
        assert status.auto_restarts == auto_restarts


async def test_on_demand_follows_the_socket(shared_box, manager):
    service = Service(shared_box, PLAIN)
    socket = service.name.replace(".service", ".socket")
    shared_box.add_unit(socket, "[Socket]\nListenStream=/run/%n")
    status = await manager.status(service.name)
    assert (status.phase, status.on_demand) == (Phase.STOPPED, True)

    await service.start()
    await phase_becomes(manager, service.name, Phase.RUNNING)
    shared_box.systemctl("stop", socket)
    await manager.cpu_s(service.name)  # its answer comes after the socket's signal
    assert not (await manager.status(service.name)).on_demand


async def test_an_alias_follows_its_unit(shared_box, manager):
    service = await Service(shared_box, RUDE + "[Install]\nAlias=other-name.service").start()
    service("enable")
    await manager.restart("other-name.service", service.show("InvocationID"))
    await phase_becomes(manager, "other-name.service", Phase.RUNNING)
    service("stop")
    await phase_becomes(manager, "other-name.service", Phase.STOPPED)


async def test_a_status_has_the_real_name_of_an_alias(shared_box, manager):
    service = await Service(shared_box, PLAIN + "[Install]\nAlias=nickname.service").start()
    service("enable")
    for name in (service.name, "nickname.service"):
        assert (await manager.status(name)).name == service.name
    service("stop")
    assert (await phase_becomes(manager, "nickname.service", Phase.STOPPED)).name == service.name


@pytest.mark.parametrize(
    ("unit", "fix"),
    [
        ("absent.service", "list-unit-files"),
        ("masked.service", "systemctl unmask masked.service"),
        ("invalid.service", "systemctl status invalid.service"),
        ("no suffix", "not a unit's name"),
    ],
)
async def test_a_unit_that_cannot_run_says_what_to_do(shared_box, manager, unit, fix):
    shared_box.systemctl("mask", "masked.service")
    shared_box.add_unit("invalid.service", "[Service]\nType=simple", start=False)
    status = await manager.status(unit)
    assert (status.phase, fix in status.explanation) == (Phase.MISSING, True)
    error = await refusal(manager, unit, "")
    assert (error.outcome, error.detail) == (Outcome.DENIED, status.explanation)


async def test_what_a_unit_is_doing(shared_box, manager):
    service = await Service(
        shared_box,
        UP + "Environment=KEY=hidden\n"
        "ExecStart=sh -c 'while :; do :; done' --api-key hunter2\nNice=19",
    ).start()
    await service.reaches("running")
    first = await manager.cpu_s(service.name)
    while (await manager.work_done(service.name))["cpu_s"] <= first:
        await asyncio.sleep(0.02)
    assert all(value < 2**63 for value in (await manager.work_done(service.name)).values())
    assert any("--api-key hunter2" in line for line in await manager.command_lines(service.name))

    described = await manager.describe(service.name)
    service("stop")
    assert (described["SubState"], "--api-key" in described["ExecStart"]) == ("running", True)
    assert "hunter2" not in json.dumps(described)
    assert "hidden" not in json.dumps(described)
    assert await manager.cpu_s("absent.service") is None


async def test_polkit_allows_only_the_listed_units(box):
    listed, other = [await Service(box, PLAIN + "[Unit]\nStartLimitBurst=1").start() for _ in "ab"]
    box.allow_restarts(listed.name)
    for harm in (wait, kill):
        before = listed.show("InvocationID")
        harm(listed)
        assert restart_as(box, "probed", listed.name) is None
        assert listed.show("InvocationID") != before

    before = other.show("InvocationID")
    outcome, detail = restart_as(box, "probed", other.name)
    assert (outcome, "sudo probed install" in detail) == ("denied", True)
    assert other.show("InvocationID") == before
    for verb in ("stop", "kill", "mask"):
        assert box.run("systemctl", verb, listed.name, user="probed", check=False).returncode

    box.systemctl("mask", "--now", "polkit.service")
    outcome, detail = restart_as(box, "probed", listed.name)
    assert (outcome, "check that polkit is" in detail) == ("denied", True)


async def test_user_scope(box):
    user = box.add_user()
    box.add_unit("mine.service", "[Service]\n" + AFTER_PRE, user=user)
    before = box.show("mine.service", "InvocationID", user)
    assert restart_as(box, user, "mine.service", "user") is None
    assert box.show("mine.service", "InvocationID", user) != before

    outcome, detail = restart_as(box, None, "mine.service", "user")
    assert (outcome, "run probed as that user" in detail) == ("denied", True)


def count_calls(manager, monkeypatch):
    calls, call = [], manager._bus._call

    def counted(message):
        calls.append(message.member)
        return call(message)

    monkeypatch.setattr(manager._bus, "_call", counted)
    return calls


async def test_a_steady_unit_costs_at_most_a_ping(shared_box, manager, monkeypatch):
    service = await Service(shared_box, PLAIN).start()
    first = await manager.status(service.name)
    calls = count_calls(manager, monkeypatch)
    assert {await manager.status(service.name) for _ in range(1000)} == {first}
    assert calls == []

    monkeypatch.setattr(units, "SILENCE_MAX_S", 0)
    assert await manager.status(service.name) == first
    assert calls == ["Ping"]


async def test_a_thousand_units_at_once(box, connect, monkeypatch):
    # This is about the number of calls. On a loaded machine, systemd can pause like a stall.
    monkeypatch.setattr("probed.control.systemd.manager.STALL_S", 60)
    monkeypatch.setattr("probed.control.systemd.bus.CALL_TIMEOUT_S", 240)
    box.add_unit("many@.service", "[Service]\n" + AFTER_PRE, start=False)
    box.systemctl("start", "many@999.service")
    manager, names = connect(box), [f"many@{number}.service" for number in range(1000)]
    statuses = await asyncio.gather(*map(manager.status, names))
    assert {status.phase for status in statuses[:-1]} == {Phase.STOPPED}
    assert statuses[-1].phase is Phase.RUNNING

    box.systemctl("stop", names[-1])  # one that is past the bus's limit on match rules
    await phase_becomes(manager, names[-1], Phase.STOPPED)
    assert manager._bus.connections == 1


def restart_bus(box):
    box.systemctl("reset-failed", "dbus.service", "dbus.socket")
    box.systemctl("restart", "dbus.service")


def sockets_open():
    return sum(fd.is_socket() for fd in Path("/proc/self/fd").iterdir())


async def test_a_bus_restart_loses_no_change_and_no_socket(box, connect):
    service, manager = await Service(box, RUDE).start(), connect(box)
    await phase_becomes(manager, service.name, Phase.RUNNING)
    sockets = sockets_open()
    for verb, phase in [("stop", Phase.STOPPED), ("start", Phase.RUNNING)] * 2:
        restart_bus(box)
        service(verb)
        await phase_becomes(manager, service.name, phase)
    assert sockets_open() == sockets


async def test_a_restart_outlives_a_bus_restart(box, connect):
    service, manager = await Service(box, SLOW_TO_STOP).start(), connect(box)
    ours = asyncio.create_task(manager.restart(service.name, service.show("InvocationID")))
    await until(lambda: service.show("ActiveState") == "deactivating")
    restart_bus(box)
    service.file("go").touch()
    time.sleep(0.3)  # so that the job ends before the manager can reconnect
    await ours
    assert service.show("SubState") == "running"


@pytest.mark.parametrize("verb", ["daemon-reload", "daemon-reexec"])
async def test_signals_go_on_after_systemd_reloads(box, connect, verb):
    service, manager = await Service(box, PLAIN).start(), connect(box)
    await manager.status(service.name)
    box.systemctl(verb)
    await until(lambda: box.run("busctl", "status", "org.freedesktop.systemd1", check=False).stdout)
    await phase_becomes(manager, service.name, Phase.RUNNING)
    kill(service)
    await phase_becomes(manager, service.name, Phase.CRASHED)


@pytest.mark.parametrize("frozen", ["bus", "systemd"])
async def test_a_stall_is_waited_for_once(box, connect, monkeypatch, frozen):
    service, manager = await Service(box, PLAIN).start(), connect(box)
    await manager.status(service.name)
    monkeypatch.setattr(units, "SILENCE_MAX_S", 0)
    bus_pid = box.show("dbus.service", "MainPID")

    def send(number):
        os.kill(box.pid, number) if frozen == "systemd" else box.run("kill", f"-{number}", bus_pid)

    send(signal.SIGSTOP)
    status = await manager.status(service.name)
    assert (status.phase, "does not answer" in status.detail) == (Phase.UNKNOWN, True)
    for question in (manager.status(service.name, fresh=True), manager.cpu_s(service.name)):
        with pytest.raises(StopIteration):
            question.send(None)  # it finishes without waiting even once

    send(signal.SIGCONT)
    await phase_becomes(manager, service.name, Phase.RUNNING)


async def test_a_frozen_unit_is_stopped_until_it_thaws(shared_box, manager, monkeypatch):
    monkeypatch.setattr(cgroups, "_mount", lambda: str(shared_box.path("/sys/fs/cgroup")))
    monkeypatch.setattr(units, "DOWN_MAX_AGE_S", units.RUNNING_MAX_AGE_S)
    service = await Service(shared_box, PLAIN).start()
    running = await phase_becomes(manager, service.name, Phase.RUNNING)
    service("freeze")
    frozen = await phase_becomes(manager, service.name, Phase.STOPPED)
    assert f"thaw {service.name}" in frozen.fix
    refused = await refusal(manager, service.name, running.invocation)
    assert (refused.outcome, refused.detail) == (Outcome.STOPPED, frozen.explanation)
    service("thaw")
    assert await phase_becomes(manager, service.name, Phase.RUNNING) == running


async def crashed_beside(box, manager, other, dependency):
    service = await Service(box, f"{PLAIN}[Unit]\n{dependency}={other.name}\n").start()
    kill(service)
    return service, await phase_becomes(manager, service.name, Phase.CRASHED)


@pytest.mark.parametrize(
    ("dependency", "verb"),
    [
        ("PartOf", "stop"),
        ("Requires", "stop"),
        ("BindsTo", "stop"),
        ("StopPropagatedFrom", "stop"),
        ("Conflicts", "start"),
    ],
)
async def test_a_stop_through_another_unit_after_a_crash(
    shared_box, manager, connect, monkeypatch, dependency, verb
):
    monkeypatch.setattr(units, "DOWN_MAX_AGE_S", units.RUNNING_MAX_AGE_S)  # so a signal must do it
    other = await Service(shared_box, RUDE).start()
    service, crashed = await crashed_beside(shared_box, manager, other, dependency)
    other(verb)
    stopped = await phase_becomes(manager, service.name, Phase.STOPPED)
    assert other.name in stopped.detail
    assert await connect(shared_box).status(service.name) == stopped
    assert (await refusal(manager, service.name, crashed.invocation)).outcome is Outcome.STOPPED
    assert service.show("ActiveState") == "failed"


async def test_a_stop_is_followed_through_a_crashed_parent(shared_box, manager):
    top = await Service(shared_box, PLAIN).start()
    parent, _ = await crashed_beside(shared_box, manager, top, "PartOf")
    service, _ = await crashed_beside(shared_box, manager, parent, "PartOf")
    top("stop")
    assert top.name in (await phase_becomes(manager, service.name, Phase.STOPPED)).detail


@pytest.mark.parametrize("why", ["crashed too", "is not needed", "ran once", "never ran"])
async def test_a_dependency_that_nobody_stopped_leaves_a_crash_a_crash(shared_box, manager, why):
    text = {
        "is not needed": f"{PLAIN}[Unit]\nStopWhenUnneeded=yes\n",
        "ran once": "Type=oneshot\nExecStart=true\n",
    }
    other = Service(shared_box, text.get(why, PLAIN))
    dependency = "PartOf" if why == "never ran" else "Requires"
    service, crashed = await crashed_beside(shared_box, manager, other, dependency)
    if why == "crashed too":
        kill(other)
    await other.reaches("dead", "failed")
    await manager.restart(service.name, crashed.invocation)
    assert service.show("ActiveState") == "active"


async def test_a_crashed_unit_stays_down_during_a_shutdown(box, connect):
    manager = connect(box)
    service = await Service(box, f"{PLAIN}[Unit]\nDefaultDependencies=no\n").start()
    kill(service)
    crashed = await phase_becomes(manager, service.name, Phase.CRASHED)
    # The box's shutdown.target is empty. This holds its job, and spares the bus.
    slow = "[Unit]\nDefaultDependencies=no\nBefore=shutdown.target\n[Service]\nType=oneshot\n"
    box.add_unit("slow.service", slow + AFTER_PRE, start=False)
    box.systemctl("start", "--no-block", "slow.service")
    box.systemctl("start", "--no-block", "--job-mode=ignore-requirements", "shutdown.target")
    refused = await refusal(manager, service.name, crashed.invocation)
    assert refused.outcome is Outcome.STOPPED and "shut down" in refused.detail


@pytest.mark.parametrize("kind", ["oneshot", "simple"])
async def test_a_failed_stop_command_is_a_stop_even_unseen(shared_box, manager, connect, kind):
    text = f"Type={kind}\nRemainAfterExit=yes\nExecStart=true\nExecStop=false\n"
    service = Service(shared_box, text)
    service("start")
    await service.reaches("exited")
    running = await manager.status(service.name)
    service("stop")
    await service.reaches("failed")
    for each in (manager, connect(shared_box)):
        status = await each.status(service.name, fresh=True)
        assert (status.phase, status.invocation) == (Phase.STOPPED, running.invocation)


ON_CUE = "touch /share/%n.up; until rm /share/%n.go 2>/dev/null; do sleep 0.05; done"
EXITS = f"ExecStart=bash -c 'trap \"exit 0\" TERM; {ON_CUE}'\n"
SAYS_STOPPING = (
    "Type=notify\nNotifyAccess=all\nExecStart=bash -c "
    f"'systemd-notify --ready; {ON_CUE}; systemd-notify STOPPING=1; sleep 0.2; exit 1'\n"
)
UNLESS_BAD = "test ! -e /share/%n.bad"


class Witness:
    """A manager that knows of a unit's end by one kind of evidence alone."""

    def __init__(self, kind, box, manager):
        self.kind, self.box, self.manager = kind, box, manager

    async def start(self, text):
        service = await Service(self.box, text).start()
        await service.reaches("running")
        if self.kind == "order":  # a unit that is referred to stays loaded
            await Service(self.box, f"{PLAIN}[Unit]\nAfter={service.name}").start()
        if self.kind == "signals":
            await self.manager.status(service.name)
        return service

    async def sees(self, service):
        await service.reaches("dead", "failed")
        status = await self.manager.status(service.name, fresh=True)
        assert status.phase is Phase.STOPPED
        return "exited" if status.exited else "unasked" if status.unasked else "asked"


@pytest.fixture(params=["signals", "journal", "order"])
def seen_by(request, shared_box, manager, monkeypatch):
    if request.param == "journal":
        monkeypatch.setattr(journal, "history", journal_of(shared_box))
    return Witness(request.param, shared_box, manager)


async def test_an_exit_with_0_is_unasked_and_can_be_restarted(seen_by, manager):
    service = await seen_by.start(EXITS)
    service.file("go").touch()
    assert await seen_by.sees(service) == "exited"
    if seen_by.kind == "order":  # to an unloaded unit it does the same as a stop
        service("try-restart")
        assert await seen_by.sees(service) == "exited"
    await manager.restart(service.name, "")
    assert service.show("SubState") == "running"


async def test_a_stop_that_ends_in_exit_0_is_asked(seen_by):
    service = await seen_by.start(EXITS)
    service("stop")
    assert await seen_by.sees(service) == "asked"


async def test_a_stop_between_an_exit_and_its_automatic_restart_is_asked(seen_by):
    service = await seen_by.start(EXITS + WAITS_TO_RESTART)
    service.file("go").touch()
    await service.reaches("auto-restart")
    service("stop")
    assert await seen_by.sees(service) == "asked"


@pytest.mark.parametrize("by_manager", [False, True])
async def test_only_the_journal_tells_a_plain_kill_from_systemctl_kill(seen_by, by_manager):
    service = await seen_by.start(PLAIN)
    if by_manager:
        service("kill")
    else:
        seen_by.box.run("kill", service.show("MainPID"))
    known = "asked" if by_manager else "exited"
    assert await seen_by.sees(service) == (known if seen_by.kind == "journal" else "unasked")


@pytest.mark.parametrize("text", [EXITS, RUDE], ids=["exits 0", "exits 1"])
@witness
async def test_systemctl_kill_is_a_stop(shared_box, manager, monkeypatch, text, watched):
    monkeypatch.setattr(journal, "history", journal_of(shared_box))
    seen_by = Witness("signals" if watched else "journal", shared_box, manager)
    service = await seen_by.start(text)
    service("kill")
    assert await seen_by.sees(service) == "asked"


async def test_a_finished_oneshot_is_no_crash(seen_by):
    service = await Service(seen_by.box, "Type=oneshot\n" + EXITS).start()
    if seen_by.kind == "signals":
        await seen_by.manager.status(service.name)
    service.file("go").touch()
    assert await seen_by.sees(service) != "exited"


@pytest.mark.parametrize("then", ["sleep infinity", "sleep 0.2"], ids=["hangs", "exits 0"])
async def test_saying_stopping_is_no_stop(seen_by, manager, then):
    text = SAYS_STOPPING.replace("sleep 0.2; exit 1", then) + "TimeoutStopSec=1"
    service = await seen_by.start(text)
    service.file("go").touch()
    await service.reaches("dead", "failed")
    status = await manager.status(service.name, fresh=True)
    crashed = status.phase is Phase.CRASHED or status.exited
    assert (status.unasked and not crashed) if seen_by.kind == "order" else crashed


@pytest.mark.parametrize("readable", [True, False])
async def test_a_unit_without_a_trace(shared_box, manager, monkeypatch, readable):
    if readable:
        monkeypatch.setattr(journal, "history", journal_of(shared_box))
    seen_by, service = Witness("none", shared_box, manager), Service(shared_box, PLAIN)
    assert await seen_by.sees(service) == ("asked" if readable else "unasked")
    service("stop")
    assert await seen_by.sees(service) == "asked"


async def test_a_stop_after_an_exit_is_asked(seen_by, manager):
    service = await seen_by.start(EXITS)
    service.file("go").touch()
    assert await seen_by.sees(service) == "exited"
    service("stop")
    assert await seen_by.sees(service) == "asked"
    assert (await refusal(manager, service.name, "")).outcome is Outcome.STOPPED


async def test_a_parents_stop_after_an_exit_is_asked(seen_by):
    parent = await seen_by.start(PLAIN)
    service = await seen_by.start(f"{EXITS}[Unit]\nPartOf={parent.name}")
    service.file("go").touch()
    await service.reaches("dead")
    parent("stop")
    assert await seen_by.sees(service) == "asked"


async def test_an_idle_exit_behind_a_socket_is_asked(seen_by, shared_box):
    service = await seen_by.start(EXITS)
    service("stop")
    shared_box.add_unit(service.name.replace("service", "socket"), "[Socket]\nListenStream=/run/%n")
    service("start")
    service.file("go").touch()
    assert await seen_by.sees(service) == "asked"


async def test_a_failure_after_saying_stopping(seen_by, manager):
    service = await seen_by.start(SAYS_STOPPING)
    service.file("go").touch()
    await service.reaches("failed")
    status = await manager.status(service.name, fresh=True)
    expected = (Phase.STOPPED, True) if seen_by.kind == "order" else (Phase.CRASHED, False)
    assert (status.phase, status.unasked, status.exited) == (*expected, False)


@pytest.mark.parametrize(("end", "expected"), [(kill, "unasked"), (lambda s: s("stop"), "asked")])
async def test_the_end_of_a_unit_that_it_is_bound_to(seen_by, end, expected):
    other = await seen_by.start(PLAIN)
    service = await seen_by.start(f"{EXITS}[Unit]\nBindsTo={other.name}\nAfter={other.name}")
    end(other)
    assert await seen_by.sees(service) == expected
    service("stop")
    assert await seen_by.sees(service) == "asked"


async def test_a_restart_with_an_unmet_condition_is_unasked(seen_by):
    service = await seen_by.start(f"{EXITS}[Unit]\nConditionPathExists=!/share/%n.bad")
    service.file("bad").touch()
    service("restart")
    assert await seen_by.sees(service) == "unasked"


@pytest.mark.parametrize("text", [PLAIN, RUDE], ids=["clean", "rude"])
@pytest.mark.parametrize("cause", ["Requires", "Condition", "ExecCondition"])
async def test_our_restart_that_leaves_it_down_fails(shared_box, manager, text, cause):
    other = Service(shared_box, f"Type=oneshot\nExecStart={UNLESS_BAD}")
    needs = {
        "Requires": f"[Unit]\nRequires={other.name}\nAfter={other.name}",
        "Condition": f"[Unit]\nConditionPathExists=!{Path('/share', other.file('bad').name)}",
        "ExecCondition": f"ExecCondition={UNLESS_BAD.replace('%n', other.name)}",
    }
    service = await Service(shared_box, text + needs[cause]).start()
    other.file("bad").touch()
    for _ in range(2):
        status = await manager.status(service.name, fresh=True)
        assert (await refusal(manager, service.name, status.invocation)).outcome is Outcome.FAILED
    other.file("bad").unlink()
    await manager.restart(service.name, (await manager.status(service.name)).invocation)
    assert service.show("SubState") == "running"


async def test_try_restart_leaves_a_crash_a_crash(shared_box, manager):
    service = await Service(shared_box, PLAIN).start()
    kill(service)
    crashed = await phase_becomes(manager, service.name, Phase.CRASHED)
    service("try-restart")
    assert await manager.status(service.name, fresh=True) == crashed


async def test_a_start_that_never_finishes_can_be_restarted(shared_box, manager):
    service = await Service(shared_box, NEVER_READY + PLAIN + "TimeoutStartSec=infinity").start()
    before = await manager.status(service.name)
    await manager.restart(service.name, before.invocation)
    after = await manager.status(service.name)
    assert (after.phase, service.show("ActiveState")) == (Phase.RUNNING, "activating")
    assert after.invocation != before.invocation


async def test_the_real_journal_tells_an_exit_from_a_stop_and_from_no_run(shared_box):
    exited, stopped = [await Service(shared_box, EXITS).start() for _ in "ab"]
    exited.file("go").touch()
    stopped("stop")
    await exited.reaches("dead")
    names = [exited.name, stopped.name, Service(shared_box, EXITS).name]
    code = f"print(json.dumps([(await manager.status(name)).unasked for name in {names}]))"
    await until(lambda: as_user(shared_box, None, code) == [True, False, False])


def test_a_users_journal_tells_an_exit_from_a_stop(box):
    user, names = box.add_user(), ["exits.service", "stopped.service"]
    for name in names:
        box.add_unit(name, "[Service]\nExecStart=sleep infinity", user=user)
    box.run("usermod", "-aG", "systemd-journal", user)
    box.run("kill", box.show(names[0], "MainPID", user))
    box.systemctl("stop", names[1], user=user)
    names.append("once.service")
    box.add_unit(names[2], "[Service]\nType=oneshot\nExecStart=true", user=user)
    box.run("journalctl", "--sync")
    code = f"print(json.dumps([(await manager.status(name)).exited for name in {names}]))"
    assert as_user(box, user, code, "user") == [True, False, False]
