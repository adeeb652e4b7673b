"""Whether a restart could be made, asked long before one is needed: of polkit, and of etcd."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from probed.daemon.target import TargetLoop
from probed.fleet import FleetGate
from probed.notify import Notifier
from probed.notify.alert import Kind
from probed.tasks import Tasks

log = logging.getLogger(__name__)

CHECK_EVERY_S = 30.0  # new units, and whatever was refused
ALLOWED_FOR_S = 600.0  # what was allowed is asked again this often


class Readiness:
    def __init__(
        self,
        loops: Mapping[str, TargetLoop],
        fleet: FleetGate | None,
        notifier: Notifier,
        changed: Callable[[TargetLoop], None],
    ) -> None:
        self.fleet_problem = ""
        self._loops, self._fleet, self._notifier, self._changed = loops, fleet, notifier, changed
        self._allowed: set[object] = set()
        self._allowed_since = 0.0
        self._lock = asyncio.Lock()
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.start(self._keep_checking())

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    async def check_again(self, wait_s: float) -> None:
        """Wait at most `wait_s`. A later answer is reported when it comes."""
        await asyncio.wait([self._tasks.start(self._check(again=True))], timeout=wait_s)

    async def _keep_checking(self) -> None:
        while True:
            await self._check(again=time.monotonic() - self._allowed_since > ALLOWED_FOR_S)
            await asyncio.sleep(CHECK_EVERY_S)

    async def _check(self, *, again: bool) -> None:
        async with self._lock:
            if again:
                self._allowed, self._allowed_since = set(), time.monotonic()
            await asyncio.gather(self._ask_polkit(), self._ask_etcd())

    async def _ask_polkit(self) -> None:
        for loop in list(self._loops.values()):
            refusals = []
            escalate_unit = loop.target.escalate_unit
            for control in [] if loop.dry_run else [each.control for each in loop.units]:
                if (key := (control.key, escalate_unit)) in self._allowed:
                    continue
                if refusal := await control.refusal(escalate_unit):
                    refusals.append(refusal)
                else:
                    self._allowed.add(key)
            before, loop.refusal = loop.refusal, "; ".join(refusals)
            if before != loop.refusal and self._loops.get(loop.name) is loop:
                self._changed(loop)

    async def _ask_etcd(self) -> None:
        if self._fleet in self._allowed:
            return
        problem = await self._fleet.problem() if self._fleet else ""
        if not problem:
            self._allowed.add(self._fleet)
        if problem and not self.fleet_problem:
            log.error("%s", problem)
        elif self.fleet_problem and not problem:
            log.info("etcd can be used again")
        self.fleet_problem = problem
        self._notifier.about_itself(Kind.FLEET, problem)
