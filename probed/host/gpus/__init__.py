"""Read this machine's GPUs. A short-lived child asks the drivers, so probed holds no device."""

import asyncio
import logging
import time
from dataclasses import replace

from probed.host.gpus import answers, cards
from probed.host.gpus.answers import NO_ANSWER, NOT_LOADED, DriverFindings
from probed.host.gpus.cards import Cards
from probed.host.gpus.child import QueryProcess
from probed.host.gpus.holders import GpuHolders, UnitProcesses
from probed.host.gpus.kernel import KernelFaults
from probed.model import Json
from probed.model.gpus import Gpu, GpuFault, GpuFaultKind, GpuReading

log = logging.getLogger(__name__)

# Without persistence mode, the driver takes seconds to start each idle GPU, one after another.
DEADLINE_S, DEADLINE_PER_GPU_S = 15.0, 5.0
REAP_S, RELEASE_S = 1.0, 5.0
MISSING_MAX = 64
BOOT_S = 120.0  # until then, the driver may be on its way
# A library with nothing behind it is asked less and less often, until the kernel shows a change.
IDLE_FIRST_S, IDLE_MAX_S = 15.0, 6 * 3600.0

_NO_LIBRARY = f"probed cannot find {cards.LIBRARY}, which comes with NVIDIA's driver"
_NO_DEVICES = "probed cannot open /dev/nvidiactl, though NVIDIA's driver is loaded"


class GpuReader:
    def __init__(self, unit_processes: UnitProcesses | None = None) -> None:
        # The GPUs that are no longer listed, as names by id. Each is a fault while it is here.
        self.missing: dict[str, str] = {}
        self._holders, self._kernel = GpuHolders(unit_processes), KernelFaults()
        self._turn = asyncio.Lock()
        self._child: QueryProcess | None = None
        self._releases = 0
        self._last = GpuReading()
        self._names: dict[str, str] = {}  # of the other GPUs that were listed, by id
        self._amd: set[str] = set()  # which of those are AMD's
        self._cards = Cards()
        self._idle_s = self._idle_until = 0.0

    async def read(self) -> GpuReading:
        """Never raises. If `release` cuts it short, it gives the reading before."""
        releases = self._releases
        async with self._turn:
            try:
                self._last = await self._read(releases)
            except Exception:
                log.exception("cannot read the GPUs")
                self._last = self._unread("probed cannot read the GPUs; its log says why")
            return self._last

    async def release(self) -> None:
        """End the child, so that nothing of probed's keeps a GPU from being reset."""
        self._releases += 1
        if child := self._child:
            child.kill()
            await child.ended(RELEASE_S)

    async def _read(self, releases: int) -> GpuReading:
        stuck = self._child and not await self._child.ended(self._child.left_s())
        if releases != self._releases:
            return self._last
        try:
            reading = self._while_stuck() if stuck else await self._ask(releases)
        except OSError as error:
            reading = self._unread(f"probed cannot start its reader of the GPUs: {error}")
        if releases != self._releases:
            return self._last
        has_gpu = self._cards.nvidia or reading != GpuReading()
        logged = await self._kernel.read() if has_gpu else []
        return replace(reading, faults=tuple(dict.fromkeys([*reading.faults, *logged])))

    async def _ask(self, releases: int) -> GpuReading:
        self._child = None
        if (present := Cards.find()) != self._cards:
            self._cards, self._idle_s, self._idle_until = present, 0.0, 0.0
        # NVML wakes every card, so it is left alone only if all of them sleep.
        dozing = present.nvidia if all(map(cards.is_asleep, present.nvidia)) else ()
        asleep = [*dozing, *filter(cards.is_asleep, present.amd)]
        if any(each.logged_at is None for each in self._last.faults):
            dozing, asleep = (), []  # or the fault would seem to end whenever its card sleeps
        amd = [card for card in present.amd if card not in asleep]
        nvidia = present.library and not dozing and time.monotonic() >= self._idle_until
        said: dict[str, Json] = {}
        timed_out = False
        if nvidia or amd:
            extra = max(len(present.nvidia) - 1, 0)
            self._child = child = QueryProcess(nvidia, amd, DEADLINE_S + DEADLINE_PER_GPU_S * extra)
            said = await child.answers()
            await child.ended(REAP_S)
            timed_out = child.timed_out and "query" in said
        if releases != self._releases:
            return self._last
        self._amd.update(present.amd)
        found = self._of_nvidia(said) if nvidia else DriverFindings()
        if present.nvidia and not present.library:
            found = DriverFindings(problem=_NO_LIBRARY, complete=False)
        of_amd = answers.of_amd(said, amd)
        faults = [*found.faults, *of_amd.faults]
        if not timed_out and _lacks_answer(said, faults):
            return self._unread("probed's reader of the GPUs ended before it had read them")
        gpus = [*found.gpus, *of_amd.gpus, *(Gpu(id=card) for card in asleep)]
        gpus, lost = self._with_missing(gpus, found.complete)
        gpus = await self._holders.identify(gpus) if gpus else []
        return GpuReading(gpus=tuple(gpus), faults=(*faults, *lost), problem=found.problem)

    def _of_nvidia(self, said: dict[str, Json]) -> DriverFindings:
        found = answers.of_nvidia(said, self._names.keys() - self._amd, self._cards.nvidia)
        if said.get("nvidia", {}).get("error") == NOT_LOADED:
            found = self._without_driver()
        no_card = not self._cards.nvidia and {*self._names, *self.missing} <= self._amd
        if found == DriverFindings() and no_card:
            self._idle_s = min(max(self._idle_s * 2, IDLE_FIRST_S), IDLE_MAX_S)
            self._idle_until = time.monotonic() + self._idle_s
        return found

    def _without_driver(self) -> DriverFindings:
        if self._cards.nvidia:  # NVML says the same when it is shut out
            return DriverFindings(problem=_NO_DEVICES, complete=False)
        unbound = [card for card in cards.nvidia_on_bus() if not cards.driver_of(card)]
        if unbound and time.clock_gettime(time.CLOCK_BOOTTIME) < BOOT_S:
            return DriverFindings(complete=False)
        faults = [answers.fault(c, GpuFaultKind.NO_DRIVER, None, "has no driver") for c in unbound]
        return DriverFindings([Gpu(id=card) for card in unbound], faults)

    def _with_missing(self, gpus: list[Gpu], all_nvidia: bool) -> tuple[list[Gpu], list[GpuFault]]:
        """Add the GPUs that were listed earlier, and fill in the names that were."""
        listed, names = {gpu.id: gpu for gpu in gpus}, self.missing | self._names
        names |= {gpu.id: gpu.name or names.get(gpu.id, "") for gpu in gpus if ":" in gpu.id}
        would_be_listed = names.keys() if all_nvidia else {*self._amd, *self.missing}
        gone = [card for card in names if card in would_be_listed and card not in listed]
        self._names = {card: name for card, name in names.items() if card not in gone}
        # One with another driver was given away, as to a virtual machine.
        missed = [card for card in gone if cards.driver_of(card) in {"", "nvidia", "amdgpu"}]
        self.missing = {card: names[card] for card in missed[:MISSING_MAX]}
        for card, name in (self._names | self.missing).items():
            listed[card] = replace(listed.get(card) or Gpu(id=card), name=name)
        lost = [
            answers.fault(card, GpuFaultKind.LOST, None, "is no longer listed by its driver")
            for card in self.missing
        ]
        return [listed[card] for card in sorted(listed)], lost

    def _while_stuck(self) -> GpuReading:
        """A second child would only get stuck beside the first."""
        faults = [each for each in self._last.faults if each.logged_at is None]
        if not any(each.kind is GpuFaultKind.NO_ANSWER for each in faults):
            faults.append(NO_ANSWER)
        return replace(self._unread(""), faults=tuple(faults))

    def _unread(self, problem: str) -> GpuReading:
        """Nothing new is known, so the faults that last still stand."""
        gpus = tuple(Gpu(id=gpu.id, name=gpu.name) for gpu in self._last.gpus)
        faults = tuple(each for each in self._last.faults if each.logged_at is None)
        return GpuReading(gpus=gpus, faults=faults, problem=problem)


def _lacks_answer(said: dict[str, Json], faults: list[GpuFault]) -> bool:
    """Whether a GPU or driver left its answer out, as against answering with a time-out."""
    timeouts = any(facts.get("error") == answers.TIMEOUT for facts in said.values())
    return not timeouts and any(each.kind is GpuFaultKind.NO_ANSWER for each in faults)
