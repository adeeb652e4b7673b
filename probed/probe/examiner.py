"""Turns the requests of one probe into one result, for each model of a target."""

import time
from random import Random

from probed.config.settings import Target
from probed.model import ProbeResult
from probed.probe.baseline import Baseline
from probed.probe.case import Case
from probed.probe.judge import Send
from probed.probe.records import RECORDS_MAX, Memory, Record, Records, Start
from probed.probe.speed import Idle
from probed.servers.base import Model

__all__ = ["Baseline", "Examiner", "Memory", "Send", "Start"]

_RNG = Random()  # shared, since one for each of 1,000 targets would take megabytes


class Examiner:
    """With no `memory`, what it learns lasts only as long as it does."""

    def __init__(self, target: Target, memory: Memory | None = None, *, rng: Random = _RNG) -> None:
        self._target = target
        self._records = None if memory is None else Records(target, memory)
        self._rng = rng
        self._cases: dict[str, Case] = {}  # the most recently examined last

    async def examine(
        self,
        send: Send,
        *,
        model: Model,
        server: str,
        version: str,
        start: Start,
        embedding: bool,
        idle: Idle,
        now: float,
    ) -> ProbeResult:
        """`idle` says whether nobody else is using the server; `now` is monotonic."""
        at = time.time()
        case = self._cases.pop(model.name, None) or self._open(self._load(model.name))
        before = case.record
        probe = "embeddings" if embedding else "chat"
        record = before.about(
            {"server": server, "version": version, "digest": model.digest, "probe": probe}
        )
        if not before.subject.items() <= record.subject.items():
            case = self._open(record)
        case.record = record
        case.notice(start)
        self._cases[model.name] = case
        if len(self._cases) > RECORDS_MAX:
            del self._cases[next(iter(self._cases))]
        try:
            found = await (
                case.embed(send, model) if embedding else case.chat(send, model, idle, now)
            )
        finally:
            # A rebaseline while the request was out has dropped this case.
            if self._records and case.record != before and self._cases.get(model.name) is case:
                self._records.save(model.name, case.record, in_use=self._cases)
        return found.result(model.name, at)

    def baseline(self, model: str) -> Baseline | None:
        case = self._cases.get(model)
        return (case.record if case else self._load(model)).baseline

    def rebaseline(self) -> None:
        """Forget all about every model of the target."""
        self._cases.clear()
        if self._records:
            self._records.clear()

    def _load(self, model: str) -> Record:
        return self._records.load(model) if self._records else Record()

    def _open(self, record: Record) -> Case:
        return Case(self._target, record, self._rng)
