"""Keeps each target's outages and daily figures in the store."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from probed.daemon.supervisor import Transition
from probed.daemon.target import TargetLoop
from probed.history import outages
from probed.history.outages import BREAK_S, Downtime, Healer, Outage
from probed.history.summary import DAY_S, Day, Mean, known_sum
from probed.model.probes import ProbeResult
from probed.model.status import State, TargetStatus
from probed.model.units import Outcome
from probed.recovery.downtime import downtime, is_up, of_restart, restarter
from probed.recovery.events import Acted, Record, Recover, RoundEnded
from probed.store import Store


@dataclass(slots=True)
class _Watch:
    at: float  # of the last update, on the monotonic clock
    up_at: float  # no outage began before this, on the same clock
    outage: Outage | None = None
    rated: bool = False  # the time since the last update counts towards availability
    bad_replies: int = 0  # since the last good probe, and in no outage yet


class History:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._watches: dict[str, _Watch] = {}
        self._loaded = False

    async def configure(self, names: Collection[str]) -> None:
        """An outage that an earlier probed left open goes on, unless that was long ago."""
        if not self._loaded:
            self._loaded = True
            for outage in sorted(await self._store.open_outages(), key=lambda each: each.began):
                self._drop(outage.target)
                gap_s = time.time() - outage.until
                if 0 <= gap_s <= BREAK_S:
                    at = time.monotonic() - gap_s
                    self._watches[outage.target] = _Watch(at, at, outage, rated=True)
                else:
                    self._store.save_outage(outages.end_unwatched(outage))
        for name in self._watches.keys() - set(names):
            self._drop(name)

    def follow(self, loop: TargetLoop, status: TargetStatus, step: Transition) -> None:
        now, wall = time.monotonic(), time.time()
        watch = self._watches.setdefault(loop.name, _Watch(now, now))
        passed_s, watch.at = now - watch.at, now
        bad, good = loop.take_bad_replies(), _good_results(loop.name, step)
        self._store.add_day(loop.name, _part_of_day(loop, good, bad, wall, passed_s, watch.rated))
        watch.bad_replies += bad or 0

        if watch.outage:
            # Its length comes from the monotonic clock, whatever the wall clock does meanwhile.
            moment = watch.outage.until + passed_s
            if abs(moment - wall) > BREAK_S or status.state is State.MISCONFIGURED:
                self._close(watch, outages.end_unwatched(watch.outage))
            else:
                wall = moment
        if status.state is not State.MISCONFIGURED:
            self._update_outage(watch, loop, status, step, wall, counted=bad is not None)
        if watch.outage is None and good:
            watch.up_at, watch.bad_replies = now, 0
        watch.rated = status.state is not State.MISCONFIGURED

    def _update_outage(
        self,
        watch: _Watch,
        loop: TargetLoop,
        status: TargetStatus,
        step: Transition,
        wall: float,
        *,
        counted: bool,
    ) -> None:
        before = outage = watch.outage
        by = restarter(step.before, step.after)
        seen = of_restart(step.after, status, by, watch.at) if by else _downtime(loop, status)
        if seen:
            seen = replace(seen, for_s=min(seen.for_s, watch.at - watch.up_at))
            ended, outage = outages.begin_or_extend(outage, seen, wall)
            if ended:
                self._close(watch, ended)
        if outage is None:
            return
        outage = _with_attempts(replace(outage, healer=by or outage.healer), status, step)
        urgent = before is None or outage != replace(before, until=outage.until)
        bad_replies = known_sum(outage.bad_replies, watch.bad_replies if counted else None)
        outage = replace(outage, until=wall, bad_replies=bad_replies)
        watch.bad_replies = 0
        if not seen and is_up(status):
            self._close(watch, outages.end(outage, wall))
        else:
            watch.outage = outage
            self._store.save_outage(outage, urgent=urgent)

    def _close(self, watch: _Watch, ended: Outage) -> None:
        watch.outage, watch.up_at = None, watch.at
        self._store.save_outage(ended)

    def _drop(self, name: str) -> None:
        if (watch := self._watches.pop(name, None)) and watch.outage:
            self._store.save_outage(outages.end_unwatched(watch.outage))


def _downtime(loop: TargetLoop, status: TargetStatus) -> Downtime | None:
    if is_up(status):
        return None
    now = time.monotonic()
    return next(filter(None, (downtime(each.unit, status, now) for each in loop.units)), None)


def _with_attempts(outage: Outage, status: TargetStatus, step: Transition) -> Outage:
    """The outage, with what probed's own attempts have just done."""
    event, restarting = step.event, status.state is State.RESTARTING
    if restarting and isinstance(event, Acted) and event.outcome is Outcome.PENDING:
        outage = replace(outage, healer=Healer.PROBED)
    for action in step.actions:
        if isinstance(action, Recover) and restarting:
            outage = outages.with_incident(outage, action.attempt.id)
        elif isinstance(action, Record) and action.detail and outage.healer is Healer.PROBED:
            uncured = action.attempt.outcome in {Outcome.NOT_CURED, Outcome.FAILED}
            outage = replace(outage, healer=Healer.ITSELF) if uncured else outage
    return outage


def _good_results(name: str, step: Transition) -> list[ProbeResult]:
    event = step.event
    if not isinstance(event, RoundEnded) or event.target != name:
        return []
    return [result for result in event.results.values() if not (result.skip or result.cause)]


def _part_of_day(
    loop: TargetLoop,
    good: list[ProbeResult],
    bad_replies: int | None,
    wall: float,
    passed_s: float,
    rated: bool,
) -> Day:
    return Day(
        first=max(wall - passed_s, wall - wall % DAY_S),
        last=wall,
        watched_s=passed_s * rated,
        resumed=0 if rated else wall,
        bad_replies=bad_replies,
        first_token_s=sum((Mean.of(result.first_token_s) for result in good), Mean()),
        tokens_per_s=sum((Mean.of(result.tokens_per_s) for result in good), Mean()),
        memory_bytes=sum(series.size for series in loop.memory.values()),
    )
