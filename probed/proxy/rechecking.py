"""The probe that one reply has asked for, and whether it has cleared the server."""

import time

from probed.model.traffic import Suspicion
from probed.proxy import decide
from probed.proxy.decide import Recheck, TargetView
from probed.proxy.guard import Guard


class Rechecking:
    def __init__(self, guard: Guard, *, cleared: bool) -> None:
        """`cleared`: a probe has already shown that this request's garbage is no fault."""
        self.asked: Recheck | None = None  # for the gravest suspicion, unless that was muted
        self.asked_at: float | None = None
        self._guard = guard
        self._gravest = Suspicion.CERTAIN if cleared else None

    def report(self, model: str, suspicion: Suspicion) -> None:
        """Ask for a probe, unless this reply has been as suspect before, or none is wanted."""
        if self._gravest and suspicion <= self._gravest:
            return
        self._gravest, self.asked = suspicion, None
        if decide.wants_probe(self._guard.view(model), suspicion):
            self.ask(model, suspicion)

    def ask(self, model: str, suspicion: Suspicion) -> Recheck:
        if self.asked is None or self.asked.suspicion < suspicion:
            number = self._guard.recheck(model, suspicion)
            self.asked = Recheck(number, self._guard.epoch, suspicion)
            self.asked_at = time.monotonic()
        return self.asked

    def cleared(self, target: TargetView, suspicion: Suspicion | None = None) -> bool:
        """Whether garbage as grave as this has had its verdict, or is to get none."""
        needed = max(suspicion or Suspicion.FAILED, Suspicion.FAILED)
        if target.probe_failed or self._gravest is None or self._gravest < needed:
            return False
        return self.asked is None or decide.is_answered(target, self.asked)
