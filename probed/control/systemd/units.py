"""Read units from systemd, and keep each reading until a signal says that it is out of date."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import Any

from probed.control.systemd import ending, errors, relatives, unasked
from probed.control.systemd.bus import JOB, MANAGER, PROPERTIES, ROOT, SERVICE, UNIT, Bus, plain
from probed.control.systemd.ending import Ending, LastRun
from probed.control.systemd.errors import BusRefused
from probed.control.systemd.phase import frozen, phase_of, started_at
from probed.control.systemd.rights import Rights
from probed.control.systemd.signals import UnitSignals
from probed.host import cgroups, journal
from probed.model import Json
from probed.model.units import Phase, Scope, UnitStatus
from probed.text import quote

# Signals come in order, so one answer from systemd vouches for every reading that is kept.
SILENCE_MAX_S = 10.0
RUNNING_MAX_AGE_S = 600.0
DOWN_MAX_AGE_S = 10.0  # a unit file can appear or go without any signal
UNITS_MAX = 4096  # a server can make up model names, and so unit names, without end
UNIT_MATCHES_MAX = 256  # the system bus allows a connection 512 match rules
JOURNAL_READS_MAX = 4  # at once
JOURNAL_RETRY_S = 60.0
BOUND_DEPTH_MAX = 4

_CHANGES = f"interface='{PROPERTIES}',member='PropertiesChanged'"
_JOB_ENDS = f"interface='{MANAGER}',member='JobRemoved'"
_RELOADS = f"interface='{MANAGER}',member='Reloading'"

_Changes = list[tuple[UnitSignals, int]]


@dataclass(frozen=True, slots=True, kw_only=True)
class UnitReading:
    status: UnitStatus
    path: str = ""
    down: bool = False
    left: int = 0  # when it last began to go down, in monotonic microseconds
    transient: bool = False
    job: str = ""  # the queued job's path
    job_type: str = ""
    watch: UnitSignals = field(default_factory=lambda: UnitSignals(""))


@dataclass(frozen=True, slots=True)
class _Kept:
    status: UnitStatus
    until: float
    epoch: tuple[int, int]
    changes: _Changes  # of the unit and those around it, from before they were read
    cgroup: str
    frozen: bool


class UnitReader:
    def __init__(self, scope: Scope, address: str) -> None:
        self.scope = scope
        self.bus = Bus(scope, address, self._on_signal)
        self.rights = Rights(self.bus, system=scope == "system")
        self._watches: dict[str, UnitSignals] = {}  # by object path
        self._kept: dict[str, _Kept] = {}  # by name, which may be an alias
        self._reloads = 0
        # What the journal said, by name: for which connection and change, and until when.
        self._logged: dict[str, tuple[tuple[int, int], float, LastRun | None]] = {}
        self._journal_reads = asyncio.Semaphore(JOURNAL_READS_MAX)

    def kept(self, unit: str) -> UnitStatus | None:
        """The last reading, if it is known to be still true."""
        heard = time.monotonic() - self.bus.answered_at < SILENCE_MAX_S
        return self._unchanged(unit) if heard else None

    async def current(self, unit: str) -> UnitStatus:
        """`kept`, at the least cost in bus traffic."""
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
            detail = f"{quote(unit)} is not a unit's name; write one such as llama.service"
            return UnitReading(status=UnitStatus(phase=Phase.MISSING, detail=detail))

        epoch = self._epoch
        changes: _Changes = []
        reading, properties = await self._read(path, changes, ())
        max_age_s = RUNNING_MAX_AGE_S if reading.status.phase is Phase.RUNNING else DOWN_MAX_AGE_S
        self._kept[unit] = _Kept(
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
        """`bound` are the units that led here by `BindsTo=`."""
        watch, properties = await self._watched(path, changes)
        job = properties["Job"][1] if properties["Job"][0] else ""
        job_type = await self._job_type(job) if job else ""
        status, run = await self._status(properties, job_type, watch)
        if run.ending is Ending.STOP and (
            name := await self._lost(properties, run, changes, bound)
        ):
            seen = f"went down with {name}, which it is bound to and which nobody stopped"
            status = unasked.unasked(properties, self.scope, seen)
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
            started=started_at(properties, status.phase),
            auto_restarts=properties.get("NRestarts", 0),
            on_demand=on_demand,
        )
        reading = UnitReading(
            status=status,
            path=path,
            down=properties["ActiveState"] in {"inactive", "failed"},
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
        kept = self._kept.get(unit)
        if not kept or not self.bus.connected or kept.epoch != self._epoch:
            return None
        changed = any(watch.changes != changes for watch, changes in kept.changes)
        # systemd 252 sends no signal on a freeze or a thaw.
        if kept.cgroup and cgroups.frozen(kept.cgroup) not in {None, kept.frozen}:
            return None
        return None if changed or time.monotonic() > kept.until else kept.status

    async def _properties(self, path: str) -> Json:
        # A service's own properties take three times as long to parse, so only trouble gets them.
        properties = await self.bus.get_all(path, UNIT)
        state = properties["ActiveState"]
        if state == "failed" or (state == "inactive" and properties["InvocationID"]):
            return await self.bus.get_all(path)
        if properties["Id"].endswith(".service"):
            properties["NRestarts"] = await self.bus.get(path, SERVICE, "NRestarts")
            if properties["ActiveState"] != "inactive":
                properties["ControlGroup"] = await self.bus.get(path, SERVICE, "ControlGroup")
        # With RestartMode=direct, only they show when an automatic restart began.
        if properties.get("NRestarts"):
            return await self.bus.get_all(path)
        return properties

    async def _job_type(self, job: str) -> str:
        try:
            return str(await self.bus.get(job, JOB, "JobType"))
        except BusRefused:
            return "finished"  # just now, and the signal of that will expire this reading

    async def _status(
        self, unit: Json, job_type: str, watch: UnitSignals
    ) -> tuple[UnitStatus, LastRun]:
        name, state, phase = unit["Id"], unit["ActiveState"], phase_of(unit, job_type)
        if state in {"inactive", "failed"} and phase not in {Phase.MISSING, Phase.STOPPING}:
            run = await self._last_run(unit, watch)
            judge = unasked.while_failed if state == "failed" else unasked.while_inactive
            if not unit["SubState"].endswith("auto-restart"):
                return judge(unit, self.scope, run), run
        detail = ""
        if phase is Phase.MISSING:
            detail = errors.not_loaded(name, unit["LoadState"], self.scope)
        elif phase is Phase.STOPPED:
            detail = f"{name} is frozen; `{errors.systemctl(self.scope)} thaw {name}` ends that"
        return UnitStatus(phase=phase or Phase.STOPPED, detail=detail), LastRun(Ending.UNKNOWN)

    async def _last_run(self, unit: Json, watch: UnitSignals) -> LastRun:
        """Of a unit that is down: by its signals, else the journal, else the order of events."""
        invocation, failed = unit["InvocationID"].hex(), unit["ActiveState"] == "failed"
        seen = watch.run
        if (
            seen
            and (seen.invocation or seen.ending is Ending.STOP)
            and invocation in {"", seen.invocation}
        ):
            return seen
        logged = None
        if phase_of(unit) is not Phase.CRASHED:
            logged = await self._logged_run(unit["Id"], watch)
        if watch.stopped and watch.stopped == (invocation or (logged and logged.invocation)):
            return LastRun(Ending.STOP, watch.stopped)
        if logged and not invocation:
            return logged
        if logged and logged.invocation == invocation and logged.ending is not Ending.UNKNOWN:
            return ending.of_properties(logged.ending, unit)
        return ending.of_properties(Ending.UNKNOWN, unit) if failed else ending.by_order(unit)

    async def _logged_run(self, unit: str, watch: UnitSignals) -> LastRun | None:
        key = self.bus.connections, watch.changes
        kept_for, until, run = self._logged.get(unit, (None, 0.0, None))
        if kept_for == key and time.monotonic() < until:
            return run
        async with self._journal_reads:
            entries = await journal.history(unit, self.scope)
        run = None if entries is None else ending.by_journal(entries)
        # journald may have yet to write the end of a run.
        if not (run and run.invocation and run.ending is Ending.UNKNOWN):
            self._logged[unit] = key, time.monotonic() + JOURNAL_RETRY_S, run
        return run

    async def _lost(
        self, unit: Json, run: LastRun, changes: _Changes, bound: tuple[str, ...]
    ) -> str:
        """The `BindsTo=` dependency whose own end made systemd stop this unit; "" if none."""
        if not run.left or len(bound) >= BOUND_DEPTH_MAX:
            return ""
        for name in unit["BindsTo"][: relatives.RELATIVES_MAX]:
            if name in bound:
                continue
            other, _ = await self._read(_path_of(name), changes, (*bound, unit["Id"]))
            status = other.status
            healed = status.phase is Phase.RUNNING and status.auto_restarts
            by_itself = status.phase is Phase.CRASHED or status.unasked or healed
            if by_itself and run.began <= other.left <= run.left:
                return str(name)
        return ""

    async def _stopped_since(self, unit: Json, run: LastRun, changes: _Changes) -> str:
        """What would have stopped a unit that is down, had it been running; "" if nothing."""
        if await self.bus.get(ROOT, MANAGER, "SystemState") == "stopping":
            return "the system began to shut down"
        if unit["ActiveState"] not in {"inactive", "failed"}:
            return ""  # while it waits for `Restart=`, a stop does reach it
        crashed_at = unit["InactiveEnterTimestampMonotonic"] or run.left
        # A stop is dropped at every failed unit on its way, so look beyond those too.
        failed, seen = [unit], {unit["Id"]}
        while failed and len(seen) < relatives.RELATIVES_MAX:
            dependent = failed.pop()
            for name in relatives.relatives(dependent):
                if name in seen:
                    continue
                seen.add(name)
                watch, other = await self._watched(_path_of(name), changes)
                unloaded = other["ActiveState"] == "inactive" and not other["InvocationID"]
                if unloaded and not relatives.is_rival(dependent, name):
                    last = await self._last_run(other, watch)
                    if last.ending is Ending.STOP:
                        other["ActiveExitTimestampMonotonic"] = last.left
                job_type = await self._job_type(other["Job"][1]) if other["Job"][0] else ""
                if why := relatives.why_stopped(dependent, other, job_type, crashed_at):
                    return why
                if other["ActiveState"] == "failed" and not relatives.is_rival(dependent, name):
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
                self._kept.clear()
                self._logged.clear()
                self.bus.close()  # and its match rules with it
            # Parsing is slow, so hear only of our own units, while they are few enough to list.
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
    """systemd's own encoding of a unit's real name."""
    label = "".join(
        char if char.isalpha() or (char.isdigit() and index) else f"_{ord(char):02x}"
        for index, char in enumerate(unit)
    )
    return f"{ROOT}/unit/{label}"
