"""Read units from systemd, and keep each reading until a signal says that it is out of date."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from probed.config.settings import Scope
from probed.model import Json, Phase, UnitStatus
from probed.systemd import cgroups, errors, journal, relatives
from probed.systemd.bus import JOB, MANAGER, PROPERTIES, ROOT, SERVICE, UNIT, Bus, plain
from probed.systemd.errors import BusRefused
from probed.systemd.phase import frozen, phase_of, started_at
from probed.text import quote

# Signals come in order, so one answer from systemd vouches for every reading that is kept.
SILENCE_MAX_S = 10.0
RUNNING_MAX_AGE_S = 600.0
DOWN_MAX_AGE_S = 10.0  # a unit file can appear or go without any signal
UNITS_MAX = 4096  # a server can make up model names, and so unit names, without end
UNIT_MATCHES_MAX = 256  # the system bus allows a connection 512 match rules
JOBS_KEPT = 16

_UNIT_CHANGES = f"interface='{PROPERTIES}',member='PropertiesChanged',arg0='{UNIT}'"
_JOB_ENDS = f"interface='{MANAGER}',member='JobRemoved'"
_RELOADS = f"interface='{MANAGER}',member='Reloading'"


@dataclass(slots=True)
class UnitSignals:
    """What signals have said about one unit."""

    rule: str
    changes: int = 0
    down: bool = False
    invocation: str = ""
    ending: tuple[str, str] = ("", "")  # an invocation, and how the last job left it down
    jobs: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=JOBS_KEPT))

    def see(self, properties: Json) -> None:
        if "ActiveState" in properties and "InvocationID" in properties:
            self.down = properties["ActiveState"] in {"inactive", "failed"}
            self.invocation = properties["InvocationID"].hex()

    def job_ended(self, job: str, result: str) -> None:
        # systemd announces the unit's new state first, so `down` is as the job left it.
        self.jobs.append((job, result))
        if self.down and result in {"done", "failed"}:
            self.ending = (self.invocation, result)

    def result_of(self, job: str) -> str | None:
        return dict(self.jobs).get(job)


@dataclass(frozen=True, slots=True, kw_only=True)
class UnitReading:
    status: UnitStatus
    path: str = ""
    failed: bool = False
    transient: bool = False
    job: str = ""  # the queued job's path
    job_type: str = ""
    watch: UnitSignals = field(default_factory=lambda: UnitSignals(""))


@dataclass(frozen=True, slots=True)
class _Kept:
    status: UnitStatus
    until: float
    epoch: tuple[int, int]
    changes: list[
        tuple[UnitSignals, int]
    ]  # of the unit and those around it, from before they were read
    cgroup: str
    frozen: bool


class UnitReader:
    def __init__(self, scope: Scope, address: str) -> None:
        self.scope = scope
        self.bus = Bus(scope, address, self._on_signal)
        self._watches: dict[str, UnitSignals] = {}  # by object path
        self._kept: dict[str, _Kept] = {}  # by name, which may be an alias
        self._reloads = 0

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
        watch = await self._watch(path)
        changes = [(watch, watch.changes)]
        properties = await self._properties(path)
        if watch.changes == changes[0][1]:
            watch.see(properties)
        job = properties["Job"][1] if properties["Job"][0] else ""
        job_type = await self._job_type(job) if job else ""
        phase, detail = await self._phase(properties, job_type, watch)
        if phase is Phase.CRASHED and (why := await self._stopped_since(properties, changes)):
            phase, detail = Phase.STOPPED, f"{properties['Id']} crashed, and then {why}"
        status = UnitStatus(
            phase=phase,
            name=properties["Id"],
            invocation=properties["InvocationID"].hex(),
            started=started_at(properties, phase),
            auto_restarts=properties.get("NRestarts", 0),
            on_demand=await self._has_active_socket(properties, changes),
            detail=detail,
        )
        max_age_s = RUNNING_MAX_AGE_S if phase is Phase.RUNNING else DOWN_MAX_AGE_S
        self._kept[unit] = _Kept(
            status,
            time.monotonic() + max_age_s,
            epoch,
            changes,
            properties.get("ControlGroup", ""),
            frozen(properties),
        )
        return UnitReading(
            status=status,
            path=path,
            failed=properties["ActiveState"] == "failed",
            transient=properties["Transient"],
            job=job,
            job_type=job_type,
            watch=watch,
        )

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
        if properties["ActiveState"] == "failed":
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

    async def _phase(
        self, properties: Json, job_type: str, watch: UnitSignals
    ) -> tuple[Phase, str]:
        unit, invocation = properties["Id"], properties["InvocationID"].hex()
        seen = watch.ending[1] if watch.ending[0] == invocation else None
        phase = phase_of(properties, job_type, seen)
        if phase is None:
            logged = await journal.last_job_result(unit, self.scope, invocation)
            phase = phase_of(properties, job_type, logged)
        if phase is None:
            return Phase.STOPPED, (
                f"{unit} failed while starting, unseen by probed, and a stop can look the same; "
                f"`{errors.systemctl(self.scope)} start {unit}` if it should run"
            )
        if phase is Phase.MISSING:
            return phase, errors.not_loaded(unit, properties["LoadState"], self.scope)
        if phase is Phase.STOPPED and frozen(properties):
            return (
                phase,
                f"{unit} is frozen; `{errors.systemctl(self.scope)} thaw {unit}` ends that",
            )
        return phase, ""

    async def _stopped_since(self, unit: Json, changes: list[tuple[UnitSignals, int]]) -> str:
        """What would have stopped a crashed unit, had it been running; "" if nothing."""
        if await self.bus.get(ROOT, MANAGER, "SystemState") == "stopping":
            return "the system began to shut down"
        if unit["ActiveState"] != "failed":
            return ""  # while it waits for `Restart=`, a stop does reach it
        crashed_at = unit["InactiveEnterTimestampMonotonic"]
        # A stop is dropped at every failed unit on its way, so look beyond those too.
        failed, seen = [unit], {unit["Id"]}
        while failed and len(seen) < relatives.RELATIVES_MAX:
            dependent = failed.pop()
            for name in relatives.relatives(dependent):
                if name in seen:
                    continue
                seen.add(name)
                watch = await self._watch(path := _path_of(name))
                changes.append((watch, watch.changes))
                other = await self._properties(path)
                job_type = await self._job_type(other["Job"][1]) if other["Job"][0] else ""
                if why := relatives.why_stopped(dependent, other, job_type, crashed_at):
                    return why
                if other["ActiveState"] == "failed" and not relatives.is_rival(dependent, name):
                    failed.append(other)
        return ""

    async def _has_active_socket(
        self, properties: Json, changes: list[tuple[UnitSignals, int]]
    ) -> bool:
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
                self.bus.close()  # and its match rules with it
            # Parsing is slow, so hear only of our own units, while they are few enough to list.
            few = len(self._watches) < UNIT_MATCHES_MAX
            self._watches[path] = UnitSignals(
                f"{_UNIT_CHANGES},path='{path}'" if few else _UNIT_CHANGES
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
            watch.see(plain(body[1]))
        elif member == "JobRemoved" and (watch := self._watches.get(_path_of(body[2]))):
            watch.changes += 1
            watch.job_ended(job=body[1], result=body[3])


def _path_of(unit: str) -> str:
    """systemd's own encoding of a unit's real name."""
    label = "".join(
        char if char.isalpha() or (char.isdigit() and index) else f"_{ord(char):02x}"
        for index, char in enumerate(unit)
    )
    return f"{ROOT}/unit/{label}"
