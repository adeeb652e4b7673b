"""A target's latest failed probes, and which of them are the evidence for a restart."""

from collections import deque
from dataclasses import dataclass
from math import inf

from probed.model.probes import SERVER, ProbeResult

FAILURES_KEPT = 8


@dataclass(slots=True)
class _Noted:
    at: float
    model: str
    result: ProbeResult
    over: bool = False  # a good reply has come since


class RecentFailures:
    """It keeps probes that passed with a warning too, since one can lead to a restart."""

    def __init__(self) -> None:
        self._noted: deque[_Noted] = deque(maxlen=FAILURES_KEPT)

    def add(self, model: str, result: ProbeResult, now: float) -> None:
        if not _failed(result):
            for each in self._noted:
                each.over |= each.model in (model, SERVER)
        if _failed(result) or result.warnings:
            self._noted.append(_Noted(now, model, result))

    def behind_restart(
        self, model: str, since: float, *, in_a_row: int, flaky: int
    ) -> list[ProbeResult]:
        """The probes after `since` that belong to this model's trouble, oldest first.

        It began after the last good reply. But if fewer than `in_a_row` have failed since then,
        the restart rests on the last `flaky` failures, with good replies between them.
        """
        noted = [each for each in self._noted if each.at > since]
        own = [each for each in noted if each.model in (model, SERVER)]
        failures = [each for each in own if _failed(each.result)]
        run = [each for each in failures if not each.over]
        if 0 < len(run) < in_a_row and len(failures) >= min(flaky, FAILURES_KEPT):
            run = failures[-flaky:]
        began = next((each.at for each in run or own if run or not each.over), inf)
        return [each.result for each in noted if each.at >= began]


def _failed(result: ProbeResult) -> bool:
    return bool(result.cause or result.fatal_warning)
