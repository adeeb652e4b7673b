"""The interface to systemd for the rest of probed.

A read never raises, and gives an empty result if systemd stalls. Restarts and starts wait.
"""

import asyncio
import logging
import shlex
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from probed.control.errors import BusError, BusRefused, no_bus
from probed.control.systemd.bus import MANAGER, ROOT, SERVICE, SOCKET, UNIT, bus_address
from probed.control.systemd.jobs import RESTART_VERBS, Jobs, refusal_text
from probed.control.systemd.names import PLACEHOLDER, SOME_MODEL, are_siblings
from probed.control.systemd.phase import DOWN_STATES, INFINITY
from probed.control.systemd.units import UnitReader
from probed.host import cgroups, journal
from probed.model import Json
from probed.model.units import Scope, UnitStatus
from probed.text import clip, printable, scrub

log = logging.getLogger(__name__)
T = TypeVar("T")

STALL_S = 1.5  # after this long without any answer, reads stop waiting until one comes
STALL_RETRY_S = 0.1  # during a stall, one read at a time waits this long
REFUSAL_WAIT_S = 10.0
LOGS_WAIT_S = 5.0
COMMAND_LINES_MAX = 256
SOCKET_UNITS_MAX = 256
SIBLINGS_MAX = 32
TEXT_MAX_CHARS = 1000

_COUNTERS = {
    "cpu_s": ("CPUUsageNSec", 1e9),
    "memory_bytes": ("MemoryCurrent", 1),
    "read_bytes": ("IOReadBytes", 1),
}
# The properties that an incident records. Environment is left out, as it holds secrets.
_DESCRIBED = (
    *("Id", "Description", "LoadState", "ActiveState", "SubState", "Result", "StatusText"),
    *("Type", "Restart", "NRestarts", "MainPID", "ExecMainCode", "ExecMainStatus"),
    *("CPUUsageNSec", "MemoryCurrent", "MemoryMax", "TasksCurrent", "FragmentPath"),
)


class Manager:
    """The system's service manager, or this user's. It connects when first asked."""

    def __init__(self, scope: Scope, address: str | None = None) -> None:
        self.scope = scope
        self._units = UnitReader(scope, address or bus_address(scope))
        self._bus, self._jobs = self._units.bus, Jobs(self._units)
        self._questions: dict[object, asyncio.Future[Any]] = {}
        self._stalled_after: float | None = None  # the last answer before a stall

    def close(self) -> None:
        for question in self._questions.values():
            question.cancel()
        self._bus.close()

    async def status(self, unit: str, *, fresh: bool = False) -> UnitStatus:
        """The unit's status. Unless `fresh`, it comes from a cache while the unit is unchanged."""
        if not fresh and (cached := self._units.cached(unit)):
            return cached
        try:
            if fresh:
                return (await self._ask(lambda: self._units.read(unit))).status
            return await self._ask(lambda: self._units.current(unit), shared_as=unit)
        except BusError as error:
            return error.status

    async def restart(self, unit: str, invocation: str) -> None:
        """Replace that invocation, and return once the new one has started, ready or not.

        It also starts a unit that is stopped and `unasked`, for which `invocation` may be "".
        Raises RecoveryError: STOPPED if the unit was or is being stopped on purpose, else DENIED
        if nothing was touched, else FAILED.
        """
        await self._jobs.restart(unit, invocation)

    async def start(self, unit: str) -> None:
        """Start a unit, and wait until its job is done. Raises RecoveryError."""
        await self._jobs.start(unit)

    async def refusal(self, unit: str, *, start: bool = False) -> str:
        """Why this process may not restart, or start, a unit or a `{model}` template, with the fix.

        "" if it may, or if that cannot be known within REFUSAL_WAIT_S. Touches nothing.
        """
        verbs = ("start",) if start else RESTART_VERBS
        example = unit.replace(PLACEHOLDER, SOME_MODEL)
        with suppress(BusError, TimeoutError):
            async with asyncio.timeout(REFUSAL_WAIT_S):
                if error := await self._jobs.refusal(example, verbs):
                    return refusal_text(verbs[-1], unit, error)
        return ""

    async def cpu_s(self, unit: str) -> float | None:
        counters: dict[str, float] = await self._ask_or(lambda: self._counters(unit, "cpu_s"), {})
        return counters.get("cpu_s")

    async def cpu_wait_s(self, unit: str) -> float | None:
        """A rising count of the seconds that the unit has waited for a CPU."""
        cgroup = await self.cgroup(unit)
        return cgroups.cpu_wait_s(cgroup) if cgroup else None

    async def cgroup(self, unit: str) -> str:
        async def read() -> str:
            return str(await self._bus.get(await self._units.path(unit), SERVICE, "ControlGroup"))

        return await self._ask_or(read, "")

    async def work_done(self, unit: str) -> Mapping[str, float]:
        """`cpu_s`, `memory_bytes` and `read_bytes`, each only if systemd counts it."""
        return await self._ask_or(lambda: self._counters(unit, *_COUNTERS), {})

    async def describe(self, unit: str) -> Json:
        """The unit's state under systemd's own names, without secrets. {} if unreadable."""
        return await self._ask_or(lambda: self._describe(unit), {})

    async def command_lines(self, unit: str) -> list[str]:
        """The command line of each process in the unit. They may hold secrets."""
        return list((await self.processes(unit)).values())[:COMMAND_LINES_MAX]

    async def processes(self, unit: str) -> dict[int, str]:
        """All of those command lines, by pid."""
        found: list[Any] = await self._ask_or(
            lambda: self._bus.call(ROOT, MANAGER, "GetUnitProcesses", unit), [[]]
        )
        return {pid: line for _cgroup, pid, line in found[0]}

    async def logs(self, unit: str, lines: int) -> list[str]:
        """The unit's last journal lines, without secrets. [] if they cannot be read."""
        return await journal.tail(unit, self.scope, lines, LOGS_WAIT_S)

    async def start_commands(self, unit: str) -> list[str]:
        """The unit's `ExecStart=` lines, whether or not it runs. They may hold secrets."""
        commands = (await self.properties(unit, of_type=True)).get("ExecStart", ())
        return [shlex.join(argv) for _path, argv, *_ in commands]

    async def triggers(self, unit: str) -> list[str]:
        """The units that a socket starts."""

        async def read() -> list[str]:
            return list(await self._bus.get(await self._units.path(unit), UNIT, "Triggers"))

        return await self._ask_or(read, [])

    async def properties(self, unit: str, *, of_type: bool = False) -> Json:
        """A unit's general properties, plus those `of_type`. {} if unreadable. May hold secrets."""

        async def read() -> Json:
            return await self._bus.get_all(await self._units.path(unit), "" if of_type else UNIT)

        return await self._ask_or(read, {})

    async def siblings(self, unit: str) -> list[str]:
        """The other instances of its template that run, or that are about to."""

        async def read() -> list[str]:
            prefix = unit.partition("@")[0].replace("\\", "?")
            [units] = await self._bus.call(
                ROOT, MANAGER, "ListUnitsByPatterns", [], [f"{prefix}@*.service"]
            )
            return [
                name
                for name, _, _, state, *_, job_type, _job_path in units
                if are_siblings(unit, name) and (state not in DOWN_STATES or job_type == "start")
            ][:SIBLINGS_MAX]

        return await self._ask_or(read, [])

    async def socket_units(self, port: int) -> list[str] | None:
        """The active socket units that listen on a TCP port. None if unreadable."""

        async def read() -> list[str] | None:
            [units] = await self._bus.call(
                ROOT, MANAGER, "ListUnitsByPatterns", ["active"], ["*.socket"]
            )
            return [
                name
                for name, *_, path, _job, _job_type, _job_path in units[:SOCKET_UNITS_MAX]
                if any(
                    kind == "Stream" and address.endswith(f":{port}")
                    for kind, address in await self._bus.get(path, SOCKET, "Listen")
                )
            ]

        return await self._ask_or(read, None)

    async def _counters(self, unit: str, *names: str) -> dict[str, float]:
        path = await self._units.path(unit)
        counters = {}
        for name in names:
            source, scale = _COUNTERS[name]
            with suppress(BusRefused):  # an older systemd lacks some, such as IOReadBytes
                if (value := await self._bus.get(path, SERVICE, source)) != INFINITY:
                    counters[name] = value / scale
        return counters

    async def _describe(self, unit: str) -> Json:
        properties = await self._bus.get_all(await self._units.path(unit))
        found = {name: properties.get(name) for name in _DESCRIBED}
        found["InvocationID"] = properties["InvocationID"].hex()
        found["ExecStart"] = "; ".join(
            shlex.join(run[1]) for run in properties.get("ExecStart", ())
        )
        return {
            name: clip(printable(scrub(value)), TEXT_MAX_CHARS) if isinstance(value, str) else value
            for name, value in found.items()
            if value not in {None, "", INFINITY}
        }

    async def _ask_or(self, question: Callable[[], Awaitable[T]], default: T) -> T:
        try:
            return await self._ask(question)
        except BusError as error:
            log.debug("no answer from systemd: %s", error)
            return default

    async def _ask(self, question: Callable[[], Awaitable[T]], shared_as: str | None = None) -> T:
        """Wait for the answer for as long as systemd keeps answering any call.

        A call that is given up on stays open, and its late answer shows that the stall is over.
        Callers with the same `shared_as` share one call.
        """
        if not (self._stalled and self._questions):
            answer = self._open(question, shared_as or object())
            if self._stalled:
                await asyncio.wait([answer], timeout=STALL_RETRY_S)
            while not answer.done() and not self._stalled:
                last = self._bus.answered_at
                await asyncio.wait([answer], timeout=STALL_S)
                if not answer.done() and self._bus.answered_at == last:
                    self._stalled_after = last
            if answer.done() and not answer.cancelled():
                return answer.result()
        raise no_bus(self.scope, "it does not answer")

    @property
    def _stalled(self) -> bool:
        return self._stalled_after == self._bus.answered_at

    def _open(self, question: Callable[[], Awaitable[T]], key: object) -> asyncio.Future[T]:
        def forget(answer: asyncio.Future[T]) -> None:
            del self._questions[key]
            if not answer.cancelled():
                answer.exception()  # or asyncio would log it, if nobody is waiting any more

        if key not in self._questions:
            self._questions[key] = asyncio.ensure_future(question())
            self._questions[key].add_done_callback(forget)
        return self._questions[key]


class Managers(dict[Scope, Manager]):
    """The manager of each scope, created on first use."""

    def __missing__(self, scope: Scope) -> Manager:
        return self.setdefault(scope, Manager(scope))

    def close(self) -> None:
        for manager in self.values():
            manager.close()
