"""The probe that one reply has asked for, and whether it has cleared the server."""

import time

from probed.model.traffic import Suspicion
from probed.proxy import decide
from probed.proxy.decide import Recheck, TargetView
from probed.proxy.guard import Guard


class Rechecking:
    def __init__(self, guard: Guard, *, cleared_before: bool) -> None:
        """`cleared_before`: a probe has already shown that this request's garbage is no fault."""
        self.asked: Recheck | None = None  # None also while such replies bring no probe
        self.asked_at: float | None = None
        self._guard, self._cleared_before = guard, cleared_before
        self._suspicion: Suspicion | None = None

    def follow(self, model: str, suspicion: Suspicion | None) -> None:
        """Ask for a probe each time the reply becomes more suspect, if one is wanted."""
        before, self._suspicion = self._suspicion, suspicion
        if suspicion is None or (before and suspicion <= before):
            return
        self.asked = None  # an earlier verdict was on something else
        if not self._vouched_for and decide.wants_probe(self._guard.view(model), suspicion):
            self.ask(model, suspicion)

    def ask(self, model: str, suspicion: Suspicion) -> Recheck:
        if self.asked is None or self.asked.suspicion < suspicion:
            number = self._guard.recheck(model, suspicion)
            self.asked = Recheck(number, self._guard.epoch, suspicion)
            self.asked_at = time.monotonic()
        return self.asked

    def cleared(self, target: TargetView) -> bool:
        """Whether the reply looks like garbage, and has had its verdict or is to get none."""
        if target.probe_failed:
            return False
        if self._vouched_for:
            return True
        garbage = self._suspicion is not None and self._suspicion >= Suspicion.FAILED
        return garbage and (self.asked is None or decide.is_answered(target, self.asked))

    @property
    def _vouched_for(self) -> bool:
        return self._cleared_before and self._suspicion is not Suspicion.DOWN
