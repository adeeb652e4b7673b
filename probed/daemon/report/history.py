"""Keeps each target's outages and daily figures in the store.

Time counts from one update to the next, and only while probed watches. After a start of probed, a
freeze or a suspend, watching begins with the first fresh verdict.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import asdict, astuple, dataclass, field, replace

from probed.activity.proxied import STALE_S
from probed.daemon.supervisor import Transition
from probed.daemon.target import TargetLoop
from probed.history import outages
from probed.history.outages import BREAK_S, Downtime, Healer, Outage
from probed.history.stretches import Stretch
from probed.history.summary import Day, Mean, days_watched, known_sum
from probed.model.probes import ProbeResult, Warn
from probed.model.status import State, TargetStatus
from probed.model.traffic import Cost
from probed.model.units import Outcome
from probed.recovery.downtime import downtime, is_up, of_restart, restarter
from probed.recovery.events import Acted, Record, Recover, RoundEnded, RoundFailed
from probed.store import Store

BATCH = 100  # targets handled between two turns of the event loop


@dataclass(slots=True)
class _Watch:
    """Times are on the monotonic clock, but for `wall`."""

    outage: Outage | None = None
    watching: bool = False  # the time since the last update counts
    watching_since: float = 0.0
    absences: int = -1  # of probed, as of the last update
    at: float = 0.0  # of the last update
    wall: float = 0.0  # the same moment
    up_at: float = 0.0  # no outage began before this
    good_at: dict[str, float] = field(default_factory=dict)  # each model's last good probe
    # What users met since the last good probe, and is in no outage yet. None: nothing reports it.
    bad_replies: int | None = None
    cost: Cost | None = None
    cost_partial: bool = False
    proxy_heard: bool = False
    just_ended: Outage | None = None  # until its late cost is in
    left_open: int = 0  # requests, when it ended
    ended_at: float = 0.0  # on the monotonic clock


class History:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._watches: dict[str, _Watch] = {}
        self._loaded = False

    async def configure(self, names: Collection[str]) -> None:
        """An outage that an earlier probed left open may go on, unless that was long ago."""
        if not self._loaded:
            self._loaded = True
            for outage in sorted(await self._store.open_outages(), key=lambda each: each.began):
                self._drop(outage.target)
                self._watches[outage.target] = _Watch(outage, cost_partial=outage.cost is None)
                if not outages.goes_on(outage, time.time()):
                    self._drop(outage.target)
        for name in self._watches.keys() - set(names):
            self._drop(name)

    async def catch_up(self, loops: Iterable[TargetLoop]) -> None:
        """Count the time since each target's last update, so that a report reaches the present."""
        for index, loop in enumerate(list(loops), 1):
            if watch := self._watches.get(loop.name):
                self._advance(watch, loop)
                if watch.outage and watch.watching:
                    self._keep(watch, _charged(watch, watch.outage), urgent=False)
            if index % BATCH == 0:
                await asyncio.sleep(0)

    def follow(self, loop: TargetLoop, status: TargetStatus, step: Transition) -> None:
        watch = self._watches.get(loop.name) or self._watches.setdefault(loop.name, _Watch())
        self._advance(watch, loop)
        event, by = step.event, restarter(step.before, step.after)
        probed = isinstance(event, RoundEnded | RoundFailed) and event.target == loop.name
        seen = of_restart(step.after, status, by, watch.at) if by else _downtime(loop, status)
        seen = seen and _dated(seen, watch)
        if not watch.watching and (by or probed) and (seen or is_up(status)):
            self._resume(watch, loop.name, seen)
        if watch.watching:
            self._update_outage(watch, loop, status, step, seen, by)
        elif watch.outage:
            outage = _with_attempts(watch.outage, status, step)
            self._keep(watch, outage, urgent=outage != watch.outage)
        if probed and isinstance(event, RoundEnded):
            self._note_round(watch, loop, status, event)

    def follow_proxy(self, loop: TargetLoop, status: TargetStatus, silent_s: float) -> None:
        """A proxy can fail and come back between two rounds."""
        if (watch := self._watches.get(loop.name)) is None:
            return
        was_cut_off = watch.outage and Warn.PROXY_UNRESPONSIVE in watch.outage.causes
        if not (status.proxy_unresponsive or was_cut_off):
            return
        self._advance(watch, loop)
        seen = _downtime(loop, status)
        if seen and seen.cause == Warn.PROXY_UNRESPONSIVE:  # good probes say nothing of the proxy
            for_s = min(silent_s, watch.at - max(watch.watching_since, watch.ended_at))
            seen = replace(seen, for_s=for_s, good_s=for_s)
        elif seen:
            return  # the server's own failure, which its rounds record
        if watch.watching:
            self._update_outage(watch, loop, status, None, seen, None)

    def _advance(self, watch: _Watch, loop: TargetLoop) -> None:
        """Take in the time, and what users met, since the last update."""
        now, wall, absences = time.monotonic(), time.time(), loop.rounds.absences()
        passed_s = now - watch.at
        if absences != watch.absences or abs(wall - watch.wall - passed_s) > BREAK_S:
            watch.watching, watch.up_at = False, now
        watch.at, watch.wall, watch.absences = now, wall, absences
        if watch.watching:
            self._count(watch, loop.name, passed_s)

        if (bad := loop.take_bad_replies()) is not None:
            dated = (Stretch(wall - (now - loop.bad_since), wall, bad),) if bad else ()
            part = Day(first=wall, last=wall, watched=(), bad_replies=bad, bad=dated)
            self._store.add_day(loop.name, part)
            watch.bad_replies = known_sum(watch.bad_replies, bad)

        cost, unharmed = loop.take_cost(), loop.costs.take_unharmed()
        if cost and not watch.proxy_heard:
            # Its first count covers probed's whole absence, so only an older outage can own it.
            watch.proxy_heard = True
            if watch.watching or not watch.outage:
                cost, watch.cost_partial = Cost(requests=loop.open_requests()), True
                unharmed = 0
        watch.cost = watch.cost + cost if watch.cost and cost else watch.cost or cost
        if watch.cost and not watch.outage:  # the next one owns only the open and the harmed
            watch.cost = replace(watch.cost, requests=max(watch.cost.requests - unharmed, 0))

    def _count(self, watch: _Watch, name: str, seconds: float) -> None:
        """The last `seconds` were watched."""
        part = Stretch.of_time(seconds, watch.wall)
        for day in days_watched(part):
            self._store.add_day(name, day)
        if watch.outage:
            watch.outage = outages.lasted(watch.outage, part)

    def _resume(self, watch: _Watch, name: str, seen: Downtime | None) -> None:
        """Begin to watch. An outage goes on if the target is still down, or else ended unseen."""
        if watch.outage and not (seen and outages.goes_on(watch.outage, watch.wall - seen.for_s)):
            self._store.save_outage(outages.end_unwatched(watch.outage))
            watch.outage = watch.bad_replies = watch.cost = None
        started_unseen = seen and seen.cause == outages.STOPPED and not seen.stopped
        if watch.outage and watch.outage.healer is Healer.ITSELF and started_unseen:
            watch.outage = replace(watch.outage, healer=Healer.UNKNOWN)
        for_s = seen.for_s if seen else 0
        watch.watching = True
        watch.watching_since = watch.up_at = watch.at - for_s
        self._count(watch, name, for_s)

    def _update_outage(
        self,
        watch: _Watch,
        loop: TargetLoop,
        status: TargetStatus,
        step: Transition | None,
        seen: Downtime | None,
        by: Healer | None,
    ) -> None:
        before = outage = watch.outage
        if seen:
            ended, outage = outages.begin_or_extend(outage, seen, watch.wall)
            if ended:
                self._store.save_outage(ended)
                watch.up_at = watch.at
        if outage is None:
            return
        if step:
            outage = _with_attempts(replace(outage, healer=by or outage.healer), status, step)
        urgent, outage = outage != before, _charged(watch, outage)
        if not seen and is_up(status):
            watch.outage, watch.up_at, watch.good_at = None, watch.at, {}
            watch.just_ended, watch.left_open = outages.end(outage), loop.open_requests()
            watch.ended_at = watch.at
            watch.cost = outage.cost and Cost(requests=watch.left_open)
            self._store.save_outage(watch.just_ended)
        else:
            watch.just_ended = None
            self._keep(watch, outage, urgent=urgent)

    def _note_round(
        self, watch: _Watch, loop: TargetLoop, status: TargetStatus, round: RoundEnded
    ) -> None:
        good = {name: each for name, each in round.results.items() if _passed(each)}
        models = loop.prober.models.judged
        watch.good_at = {name: at for name, at in watch.good_at.items() if name in models}
        watch.good_at |= {name: watch.at for name, each in good.items() if not each.fatal_warning}
        figures = Day(
            first=watch.wall,
            last=watch.wall,
            watched=(),
            first_token_s=sum((Mean.of(each.first_token_s) for each in good.values()), Mean()),
            tokens_per_s=sum((Mean.of(each.tokens_per_s) for each in good.values()), Mean()),
            memory_bytes=sum(series.size for series in loop.memory.values()),
        )
        self._store.add_day(loop.name, figures)
        if watch.outage is None and good:
            watch.up_at = watch.at
        if watch.outage is None and (good or status.state is State.HEALTHY):
            if watch.cost:
                self._charge_late(watch, watch.cost)
                watch.cost = Cost(requests=loop.open_requests())
            watch.bad_replies, watch.cost_partial = None, False

    def _charge_late(self, watch: _Watch, since: Cost) -> None:
        """A request that outlasts an outage can be harmed after it, as when it cannot go on."""
        ended = watch.just_ended
        late = {name: min(count, watch.left_open) for name, count in asdict(since).items()}
        if ended and ended.cost and (harm := Cost(**late | {"requests": 0})) != Cost():
            total = asdict(ended.cost + harm)
            cost = Cost(**{name: min(n, ended.cost.requests) for name, n in total.items()})
            watch.just_ended = replace(ended, cost=cost)
            self._store.save_outage(watch.just_ended)
        if watch.at > watch.ended_at + STALE_S:  # by then the proxy has told of it
            watch.just_ended = None

    def _keep(self, watch: _Watch, outage: Outage, *, urgent: bool) -> None:
        watch.outage = outage
        self._store.save_outage(outage, urgent=urgent)

    def _drop(self, name: str) -> None:
        if (watch := self._watches.pop(name, None)) and watch.outage:
            self._store.save_outage(outages.end_unwatched(watch.outage))


def _downtime(loop: TargetLoop, status: TargetStatus) -> Downtime | None:
    if is_up(status):
        return None
    now = time.monotonic()
    return next(filter(None, (downtime(each.unit, status, now) for each in loop.units)), None)


def _dated(seen: Downtime, watch: _Watch) -> Downtime:
    """The observation, with what earlier probes show of when the fault began."""
    latest = max(watch.good_at.values(), default=None)
    good_at = watch.good_at.get(seen.model) if seen.model else latest
    return replace(
        seen,
        for_s=max(min(seen.for_s, watch.at - watch.up_at), 0),
        good_s=None if good_at is None else watch.at - good_at,
    )


def _charged(watch: _Watch, outage: Outage) -> Outage:
    """Move what users have met from the watch to the outage."""
    cost, new = outage.cost, watch.cost
    partial = outage.cost_partial or watch.cost_partial or new is None
    if new:
        cost = cost + new if cost else new
        cost = replace(cost, requests=max(astuple(cost)))
    bad_replies = known_sum(outage.bad_replies, watch.bad_replies)
    watch.bad_replies = watch.cost = None
    return replace(outage, bad_replies=bad_replies, cost=cost, cost_partial=partial)


def _with_attempts(outage: Outage, status: TargetStatus, step: Transition) -> Outage:
    """The outage, with what probed's own attempts have just done."""
    event, restarting = step.event, status.state is State.RESTARTING
    if restarting and isinstance(event, Acted) and event.outcome is Outcome.PENDING:
        outage = replace(outage, healer=Healer.PROBED)
    for action in step.actions:
        if isinstance(action, Recover) and restarting:
            outage = outages.with_incident(outage, action.attempt.id)
        elif isinstance(action, Record) and action.detail:
            if action.attempt.outcome not in {Outcome.NOT_CURED, Outcome.FAILED}:
                continue
            if action.attempt.id in outage.incidents:
                outage = outages.with_failed_restart(outage)
            if outage.healer is Healer.PROBED:
                outage = replace(outage, healer=Healer.ITSELF)
    return outage


def _passed(result: ProbeResult) -> bool:
    return not (result.skip or result.cause)
