"""Read units from systemd, and cache each reading until a D-Bus signal says that it has changed."""

import asyncio
import shlex
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from probed.control import errors
from probed.control.errors import BusRefused
from probed.control.systemd import phase as rules
from probed.control.systemd.bus import JOB, MANAGER, PROPERTIES, ROOT, SERVICE, UNIT, Bus, plain
from probed.control.systemd.phase import (
    DOWN_STATES,
    LINKED_UNITS_MAX,
    Ending,
    LastRun,
    frozen,
    phase_of,
)
from probed.host import cgroups, journal
from probed.model import Json
from probed.model.units import Phase, Scope, UnitStatus
from probed.text import quote

# Signals and answers arrive in order, so any recent answer shows that no signal is outstanding.
SILENCE_MAX_S = 10.0
RUNNING_MAX_AGE_S = 600.0
DOWN_MAX_AGE_S = 10.0  # a unit file can appear or go without any signal
UNITS_MAX = 4096  # a server can make up model names, and so unit names, without end
UNIT_MATCHES_MAX = 256  # the system bus allows a connection 512 match rules
JOURNAL_READS_MAX = 4  # at once
JOURNAL_RETRY_S = 60.0
BOUND_DEPTH_MAX = 4  # of a chain of `BindsTo=`
JOBS_KEPT = 16

_CHANGES = f"interface='{PROPERTIES}',member='PropertiesChanged'"
_JOB_ENDS = f"interface='{MANAGER}',member='JobRemoved'"
_RELOADS = f"interface='{MANAGER}',member='Reloading'"

_TRACKED = (
    *("ActiveState", "InvocationID", "Job", "ExecMainCode", "ConditionTimestampMonotonic"),
    *("InactiveExitTimestampMonotonic", "InactiveEnterTimestampMonotonic"),
    "ActiveExitTimestampMonotonic",
)


@dataclass(slots=True)
class UnitSignals:
    """Follows one unit's signals, to learn how its runs and jobs end. No I/O."""

    rule: str  # the D-Bus match rule that delivers them
    changes: int = 0
    connection: int = 0
    run: LastRun | None = None  # if its end was seen, and no signal has been lost since
    stopped: str = ""  # the last invocation that was seen to be stopped
    jobs: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=JOBS_KEPT))
    _unit: Json = field(default_factory=dict)
    _start_job: str = ""  # the last job that tried to start it
    _idle_job: str = ""  # the last job that was queued while it was down
    _stop_cancelled: bool = False
    _stays_loaded: bool = False  # it is inactive, and systemd has not unloaded it

    def follow(self, connection: int) -> None:
        """Forget the unit's state after a reconnect, since signals may have been lost."""
        if connection != self.connection:
            self.connection, self.run, self._unit = connection, None, {}

    def read(self, properties: Json) -> None:
        """Take in a full reading, as the base for the signals that follow."""
        self._stays_loaded = properties["ActiveState"] == "inactive" and any(
            properties["InvocationID"]
        )
        if "ActiveState" not in self._unit:
            self._keep(properties)

    def changed(self, properties: Json) -> None:
        before = dict(self._unit)
        self._keep(properties)
        if "ActiveState" not in properties or "ActiveState" not in before:
            return
        was, state, job = before["ActiveState"], properties["ActiveState"], self._job
        if job and was in DOWN_STATES and self._unit["Job"] != before.get("Job"):
            self._idle_job = job
        checked = properties.get("ConditionTimestampMonotonic")
        if checked and checked != before.get("ConditionTimestampMonotonic"):
            self._start_job, self._stop_cancelled = job, False
        if state not in DOWN_STATES:
            self.run, self._stays_loaded = None, False
        elif job or self._stop_cancelled:
            return  # `job_ended` will decide
        elif was not in DOWN_STATES:
            self._end(Ending.FAILED if state == "failed" else Ending.EXITED)
        elif (was, state) == ("failed", "inactive"):
            self._end(Ending.STOP, found_down=True)

    def job_ended(self, job: str, result: str) -> None:
        # systemd announces the unit's new state first, so it is known as the job left it.
        self.jobs.append((job, result))
        state = self._unit.get("ActiveState")
        self._stop_cancelled |= result == "canceled" and state == "deactivating"
        # A job with no effect, such as `try-restart` of a unit that is down, never shows in `Job`.
        # Nor does the stop of an unloaded unit, so for such a unit both count as a stop.
        shown = "Job" not in self._unit or job == self._job
        if state not in DOWN_STATES or (not shown and (state == "failed" or self._stays_loaded)):
            return
        if result == "done" and job != self._start_job:
            self._end(Ending.STOP, found_down=job == self._idle_job or not shown)
        elif result == "failed":
            self._end(Ending.FAILED)
        elif result in {"done", "dependency", "assert", "timeout"}:
            self._end(Ending.NOT_STARTED)

    def result_of(self, job: str) -> str | None:
        return dict(self.jobs).get(job)

    @property
    def _job(self) -> str:
        number, path = self._unit.get("Job", (0, ""))
        return str(path) if number else ""

    def _keep(self, properties: Json) -> None:
        # An unloaded unit has forgotten its last run, so empty values replace nothing.
        self._unit |= {name: properties[name] for name in _TRACKED if properties.get(name)}

    def _end(self, ending: Ending, *, found_down: bool = False) -> None:
        run = rules.run_from_properties(ending, self._unit)
        self.run = replace(run, left=0) if found_down else run
        self.stopped = run.invocation if ending is Ending.STOP else ""


# The units that a reading depends on, each with its count of changes from before it was read.
_Changes = list[tuple[UnitSignals, int]]


@dataclass(frozen=True, slots=True, kw_only=True)
class UnitReading:
    """A unit's status, and what a restart needs to know besides."""

    status: UnitStatus
    path: str = ""
    down: bool = False
    left: int = 0  # when it last began to go down, in monotonic microseconds
    transient: bool = False
    job: str = ""  # the queued job's path
    job_type: str = ""
    watch: UnitSignals = field(default_factory=lambda: UnitSignals(""))


@dataclass(frozen=True, slots=True)
class _CachedStatus:
    status: UnitStatus
    until: float
    epoch: tuple[int, int]  # counts of connections and of systemd's reloads
    changes: _Changes
    cgroup: str
    frozen: bool


class _JournalRun(NamedTuple):
    version: tuple[int, int]  # the connection, and the unit's count of changes
    until: float
    run: LastRun | None


class UnitReader:
    """Reads the units of one manager. Its methods raise BusError."""

    def __init__(self, scope: Scope, address: str) -> None:
        self.scope = scope
        self.bus = Bus(scope, address, self._on_signal)
        self._watches: dict[str, UnitSignals] = {}  # by object path
        self._cache: dict[str, _CachedStatus] = {}  # by name, which may be an alias
        self._reloads = 0
        self._logged: dict[str, _JournalRun] = {}  # by name
        self._journal_reads = asyncio.Semaphore(JOURNAL_READS_MAX)

    def cached(self, unit: str) -> UnitStatus | None:
        """The cached status, if it is known to be still true without asking systemd."""
        recent = time.monotonic() - self.bus.answered_at < SILENCE_MAX_S
        return self._unchanged(unit) if recent else None

    async def current(self, unit: str) -> UnitStatus:
        """The unit's status. If the cached one still holds, that costs only a ping."""
        if self._unchanged(unit):
            await self.bus.call(ROOT, "org.freedesktop.DBus.Peer", "Ping")
        return self._unchanged(unit) or (await self.read(unit)).status

    async def path(self, unit: str) -> str:
        """The object path. For an alias it is the real unit's, which is what signals carry."""
        return str((await self.bus.call(ROOT, MANAGER, "LoadUnit", unit))[0])

    async def read(self, unit: str) -> UnitReading:
        try:
            path = await self.path(unit)
        except BusRefused as error:
            if error.name != errors.INVALID_NAME:
                raise
            detail, fix = f"{quote(unit)} is not a unit's name", "write one such as llama.service"
            return UnitReading(status=UnitStatus(phase=Phase.MISSING, detail=detail, fix=fix))

        epoch = self._epoch
        changes: _Changes = []
        reading, properties = await self._read(path, changes, ())
        max_age_s = RUNNING_MAX_AGE_S if reading.status.phase is Phase.RUNNING else DOWN_MAX_AGE_S
        self._cache[unit] = _CachedStatus(
            reading.status,
            time.monotonic() + max_age_s,
            epoch,
            changes,
            properties.get("ControlGroup", ""),
            frozen(properties),
        )
        return reading

    async def _read(
        self, path: str, changes: _Changes, bound: tuple[str, ...]
    ) -> tuple[UnitReading, Json]:
        """Read a unit, and those that explain its state. `bound` led here by `BindsTo=`."""
        watch, properties = await self._watched(path, changes)
        job = properties["Job"][1] if properties["Job"][0] else ""
        job_type = await self._job_type(job) if job else ""
        status, run = await self._status(properties, job_type, watch)
        if run.ending is Ending.STOP and (
            name := await self._fallen_dependency(properties, run, changes, bound)
        ):
            seen = f"went down with {name}, which it is bound to and which nobody stopped"
            status = rules.unasked_status(properties, self.scope, seen)
        on_demand = await self._has_active_socket(properties, changes)
        if status.unasked and on_demand:
            status = UnitStatus(phase=Phase.STOPPED)
        if (status.phase is Phase.CRASHED or status.unasked) and (
            why := await self._stopped_since(properties, run, changes)
        ):
            how = "went down" if status.unasked else "crashed"
            detail = f"{properties['Id']} {how}, and then {why}"
            status = UnitStatus(phase=Phase.STOPPED, detail=detail)
        status = replace(
            status,
            name=properties["Id"],
            invocation=properties["InvocationID"].hex()
            or (run.invocation if status.unasked else ""),
            started=rules.started_at(properties, status.phase),
            auto_restarts=properties.get("NRestarts", 0),
            on_demand=on_demand,
        )
        reading = UnitReading(
            status=status,
            path=path,
            down=properties["ActiveState"] in DOWN_STATES,
            left=properties["ActiveExitTimestampMonotonic"] or run.left,
            transient=properties["Transient"],
            job=job,
            job_type=job_type,
            watch=watch,
        )
        return reading, properties

    async def _watched(self, path: str, changes: _Changes) -> tuple[UnitSignals, Json]:
        watch = await self._watch(path)
        changes.append((watch, before := watch.changes))
        properties = await self._properties(path)
        watch.follow(self.bus.connections)
        if watch.changes == before:
            watch.read(properties)
        return watch, properties

    @property
    def _epoch(self) -> tuple[int, int]:
        return self.bus.connections, self._reloads

    def _unchanged(self, unit: str) -> UnitStatus | None:
        cached = self._cache.get(unit)
        if not cached or not self.bus.connected or cached.epoch != self._epoch:
            return None
        changed = any(watch.changes != changes for watch, changes in cached.changes)
        # systemd 252 sends no signal on a freeze or a thaw.
        if cached.cgroup and cgroups.frozen(cached.cgroup) not in {None, cached.frozen}:
            return None
        return None if changed or time.monotonic() > cached.until else cached.status

    async def _properties(self, path: str) -> Json:
        # A service's own properties take three times as long to parse, so skip them while it runs.
        properties = await self.bus.get_all(path, UNIT)
        state = properties["ActiveState"]
        if state == "failed" or (state == "inactive" and properties["InvocationID"]):
            return await self.bus.get_all(path)
        if properties["Id"].endswith(".service"):
            properties["NRestarts"] = await self.bus.get(path, SERVICE, "NRestarts")
            if properties["ActiveState"] != "inactive":
                properties["ControlGroup"] = await self.bus.get(path, SERVICE, "ControlGroup")
            else:
                properties["Type"] = await self.bus.get(path, SERVICE, "Type")
        # With RestartMode=direct, only the service's own show when an automatic restart began.
        if properties.get("NRestarts"):
            return await self.bus.get_all(path)
        return properties

    async def _job_type(self, job: str) -> str:
        try:
            return str(await self.bus.get(job, JOB, "JobType"))
        except BusRefused:
            return "finished"  # it ended just now, and its signal will expire this reading

    async def _status(
        self, unit: Json, job_type: str, watch: UnitSignals
    ) -> tuple[UnitStatus, LastRun]:
        name, state, phase = unit["Id"], unit["ActiveState"], phase_of(unit, job_type)
        if state in DOWN_STATES and phase not in {Phase.MISSING, Phase.STOPPING}:
            run = await self._last_run(unit, watch)
            judge = rules.failed_status if state == "failed" else rules.inactive_status
            if not unit["SubState"].endswith("auto-restart"):
                return judge(unit, self.scope, run), run
        status = UnitStatus(phase=phase or Phase.STOPPED)
        if phase is Phase.MISSING:
            status = rules.missing_status(unit, self.scope)
        elif phase is Phase.STOPPED:
            fix = f"`{errors.systemctl(self.scope)} thaw {shlex.quote(name)}` ends that"
            status = replace(status, detail=f"{name} is frozen", fix=fix)
        return status, LastRun(Ending.UNKNOWN)

    async def _last_run(self, unit: Json, watch: UnitSignals) -> LastRun:
        """How a unit went down: by its signals, else the journal, else the order of events."""
        invocation, failed = unit["InvocationID"].hex(), unit["ActiveState"] == "failed"
        seen = watch.run
        if (
            seen
            and (seen.invocation or seen.ending is Ending.STOP)
            and invocation in {"", seen.invocation}
        ):
            if seen.ending not in rules.WITHOUT_JOB:
                return seen
            return rules.with_journal(seen, await self._logged_run(unit["Id"], watch))
        logged = await self._logged_run(unit["Id"], watch)
        if watch.stopped and watch.stopped == (invocation or (logged and logged.invocation)):
            return LastRun(Ending.STOP, watch.stopped)
        if phase_of(unit) is Phase.CRASHED:
            run = rules.run_from_properties(Ending.UNKNOWN, unit)
        elif logged and not invocation:
            # A user's manager logs every stop and failure, but no clean exit.
            silent = self.scope == "user" and logged.invocation and logged.ending is Ending.UNKNOWN
            run = replace(logged, ending=Ending.EXITED) if silent else logged
        elif logged and logged.invocation == invocation and logged.ending is not Ending.UNKNOWN:
            run = rules.run_from_properties(logged.ending, unit)
        elif failed:
            run = rules.run_from_properties(Ending.UNKNOWN, unit)
        else:
            run = rules.run_from_order(unit)
        return rules.with_journal(run, logged)

    async def _logged_run(self, unit: str, watch: UnitSignals) -> LastRun | None:
        version, logged = (self.bus.connections, watch.changes), self._logged.get(unit)
        if logged and logged.version == version and time.monotonic() < logged.until:
            return logged.run
        async with self._journal_reads:
            entries = await journal.history(unit, self.scope)
        run = None if entries is None else rules.run_from_journal(entries)
        # Do not cache a run without an ending, which journald may not have written yet.
        if not (run and run.invocation and run.ending is Ending.UNKNOWN):
            self._logged[unit] = _JournalRun(version, time.monotonic() + JOURNAL_RETRY_S, run)
        return run

    async def _fallen_dependency(
        self, unit: Json, run: LastRun, changes: _Changes, bound: tuple[str, ...]
    ) -> str:
        """The `BindsTo=` dependency that went down by itself and took this unit along, or ""."""
        if not run.left or len(bound) >= BOUND_DEPTH_MAX:
            return ""
        for name in unit["BindsTo"][:LINKED_UNITS_MAX]:
            if name in bound:
                continue
            other, _ = await self._read(_path_of(name), changes, (*bound, unit["Id"]))
            status = other.status
            came_back = status.phase is Phase.RUNNING and status.auto_restarts
            by_itself = status.phase is Phase.CRASHED or status.unasked or came_back
            if by_itself and run.began <= other.left <= run.left:
                return str(name)
        return ""

    async def _stopped_since(self, unit: Json, run: LastRun, changes: _Changes) -> str:
        """What has happened since the unit went down that would have stopped it anyway, or ""."""
        if await self.bus.get(ROOT, MANAGER, "SystemState") == "stopping":
            return "the system began to shut down"
        if unit["ActiveState"] not in DOWN_STATES:
            return ""  # while it waits for `Restart=`, a stop does reach it
        crashed_at = unit["InactiveEnterTimestampMonotonic"] or run.left
        # A stop does not propagate past a failed unit, so follow the links of those too.
        failed, seen = [unit], {unit["Id"]}
        while failed and len(seen) < LINKED_UNITS_MAX:
            dependent = failed.pop()
            for name in rules.linked_units(dependent):
                if name in seen:
                    continue
                seen.add(name)
                watch, other = await self._watched(_path_of(name), changes)
                unloaded = other["ActiveState"] == "inactive" and not other["InvocationID"]
                if unloaded and not rules.conflicts(dependent, name):
                    last = await self._last_run(other, watch)
                    if last.ending is Ending.STOP:
                        other["ActiveExitTimestampMonotonic"] = last.left
                job_type = await self._job_type(other["Job"][1]) if other["Job"][0] else ""
                if why := rules.why_stopped(dependent, other, job_type, crashed_at):
                    return why
                if other["ActiveState"] == "failed" and not rules.conflicts(dependent, name):
                    failed.append(other)
        return ""

    async def _has_active_socket(self, properties: Json, changes: _Changes) -> bool:
        for trigger in properties["TriggeredBy"]:
            if trigger.endswith(".socket"):
                watch = await self._watch(path := _path_of(trigger))
                changes.append((watch, watch.changes))
                if await self.bus.get(path, UNIT, "ActiveState") == "active":
                    return True
        return False

    async def _watch(self, path: str) -> UnitSignals:
        if path not in self._watches:
            if len(self._watches) >= UNITS_MAX:
                self._watches.clear()
                self._cache.clear()
                self._logged.clear()
                self.bus.close()  # which drops its match rules
            # Parsing is slow, so subscribe to single units for as long as the bus allows that.
            few = len(self._watches) < UNIT_MATCHES_MAX
            self._watches[path] = UnitSignals(
                f"{_CHANGES},path='{path}'" if few else f"{_CHANGES},arg0='{UNIT}'"
            )
        watch = self._watches[path]
        for rule in (watch.rule, _JOB_ENDS, _RELOADS):
            await self.bus.listen(rule)
        return watch

    def _on_signal(self, path: str, member: str, body: list[Any]) -> None:
        if member == "Reloading":
            self._reloads += 1
        elif member == "PropertiesChanged" and (watch := self._watches.get(path)):
            watch.changes += 1
            watch.follow(self.bus.connections)
            watch.changed(plain(body[1]))
        elif member == "JobRemoved" and (watch := self._watches.get(_path_of(body[2]))):
            watch.changes += 1
            watch.follow(self.bus.connections)
            watch.job_ended(job=body[1], result=body[3])


def _path_of(unit: str) -> str:
    """The object path for a unit's real name, encoded as systemd does."""
    label = "".join(
        char if char.isalpha() or (char.isdigit() and index) else f"_{ord(char):02x}"
        for index, char in enumerate(unit)
    )
    return f"{ROOT}/unit/{label}"
