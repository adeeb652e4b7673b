"""The proxy's record of one target: its traffic, and what the daemon last said may pass.

Requests record traffic and read admissions. `link.py` exchanges the two with the daemon.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import NamedTuple

from probed.activity.proxy_protocol import (
    MODELS_MAX,
    UNNAMED,
    AdmissionUpdate,
    ModelTraffic,
    ProxiedReply,
    TrafficUpdate,
)
from probed.config import Target
from probed.model.traffic import Admission, Admit, Suspicion
from probed.proxy.capacity import Capacity
from probed.proxy.cost import Costs
from probed.proxy.crashes import Crashes
from probed.proxy.decide import BLOCKING, TargetView
from probed.proxy.inspection import Openings
from probed.proxy.request import RequestFacts

log = logging.getLogger(__name__)

REPLIES_MAX = 1000  # not yet sent to the daemon; the oldest are dropped first
ACCEPTED_AFTER_S = 0.1  # a request that the server refuses has ended by then
LOG_LOCAL_FAILURE_EVERY_S = 60.0
RETRY_ALONE_S = 3.0  # for which a request that met a crash runs before the next such one is sent
ORIGINS_MAX = 64
SPARE_RESTS_S = 10.0  # after garbage or a crash, the spare gets no request for this long
VERDICT_SOON_S = 5.0  # a probe that takes longer waits in a queue, and may do so for minutes


class _OpenRecheck(NamedTuple):
    number: int  # of the latest
    suspicion: Suspicion  # the gravest


@dataclass(slots=True, eq=False)
class ProxiedTurn:
    """A request to a model that the server is working on."""

    facts: RequestFacts
    began: float
    outputs: int = 0
    outputs_sent: int = 0  # to the daemon
    output_at: float = 0.0  # when a message to the daemon last found new output
    suspect: bool = False  # its stream has asked for a recheck
    parallel: int = 1  # the most turns that were open at once during this one


class Guard:
    def __init__(self, target: Target, on_traffic: Callable[[bool], None]) -> None:
        """`on_traffic(urgent)` is called whenever there is something new for the daemon."""
        self.target = target
        self.update = AdmissionUpdate()  # while the daemon is away, everything passes
        self.bad_replies = 0  # that clients got, and the daemon has not acknowledged
        self.continued = 0  # streams that were cut, and then finished
        self.costs = Costs(lambda: on_traffic(False))
        self.openings = Openings()
        self.crashes = Crashes()
        self.capacity = Capacity()
        self.origins: set[bytes] = set()  # of web pages that the server lets read its replies
        self._on_traffic = on_traffic
        self._instance = secrets.token_hex(8)
        self._waiting = 0
        self._turns: set[ProxiedTurn] = set()
        self._outputs: Counter[str] = Counter()  # of turns that have ended, by model
        self._replies: deque[ProxiedReply] = deque(maxlen=REPLIES_MAX)
        self._replies_sent = self._bad_replies_sent = 0  # in the message that is under way
        self._replies_recorded = self._bad_replies_acknowledged = 0  # since this proxy started
        self._rechecks: dict[str, _OpenRecheck] = {}  # by model, until a probe answers them
        self._sound_after: dict[str, int] = {}  # those that a sound and varied reply has followed
        self._next_retry_at = -inf
        self._news_at = -inf  # of the latest recheck, or change in the daemon's update
        self._last_recheck = 0
        self._spared, self._spare_problem = 0, ""
        self._spare_rest: asyncio.TimerHandle | None = None
        self._aliases: set[str] = set()
        self._local_failure_logged_at = -inf
        self._changed = asyncio.get_running_loop().create_future()

    # For requests.

    @property
    def all_pass(self) -> bool:
        """Whether a request would be forwarded whichever model it names."""
        update = self.update
        return not (update.models or self.crashes) and update.server.admit is Admit.PASS

    @property
    def epoch(self) -> int | None:
        """A number that changes when the server is restarted, if the daemon has sent one."""
        return self.update.epoch if self.update.shield else None

    def view(self, model: str) -> TargetView:
        model = self._known_as(model)
        recheck, sound_after = self._rechecks.get(model), self._sound_after.get(model, 0)
        return TargetView(
            update=self.update,
            model=model,
            suspicion=recheck.suspicion if recheck and recheck.number > sound_after else None,
            sound_after=sound_after,
            next_retry_at=self._next_retry_at,
            waiting=self._waiting,
            spare_rests=self._spare_rest is not None,
            proxy_wait_s=self.target.proxy_wait,
            probe_timeout_s=self.target.timeout,
        )

    async def wait_for_change(self, client_ended: asyncio.Future[None], limit_s: float) -> float:
        """Hold a request until `view` may differ or its client leaves. Returns the time taken."""
        began, ends = time.monotonic(), [self._changed, client_ended]
        self._waiting += 1
        self._on_traffic(False)
        try:
            done, _ = await asyncio.wait(ends, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._waiting -= 1
        return time.monotonic() - began if done else limit_s

    def recheck(self, model: str, suspicion: Suspicion = Suspicion.DOWN) -> int:
        """Ask the daemon for a probe. Returns the recheck's number."""
        self._last_recheck += 1
        self._news_at = time.monotonic()
        key = _bounded_key(self._rechecks, self._known_as(model))
        earlier = self._rechecks[key].suspicion if key in self._rechecks else suspicion
        self._rechecks[key] = _OpenRecheck(self._last_recheck, max(earlier, suspicion))
        self._on_traffic(not self.update.deferred)
        return self._last_recheck

    @contextmanager
    def retrying(self) -> Iterator[None]:
        """Run a request that has met a crash. Others like it wait until it ends, or has lasted."""
        until = self._next_retry_at = time.monotonic() + RETRY_ALONE_S
        try:
            yield
        finally:
            # After another crash, the rest wait on until the daemon has seen it.
            if self._next_retry_at == until and not self._rechecks:
                self._next_retry_at = -inf
                self._wake_requests()

    def note_origin(self, origin: bytes, allowed: bytes) -> None:
        """Take in a request's `Origin`, and the `Access-Control-Allow-Origin` of its reply."""
        if allowed not in {origin, b"*"}:
            self.origins.discard(origin)
        elif len(self.origins) < ORIGINS_MAX:
            self.origins.add(origin)

    def note_served(self, model: str) -> None:
        """The server accepted this name. If it is not listed, it may be an alias of any model."""
        names = self.update.names
        if names is not None and model not in names and len(self._aliases) < MODELS_MAX:
            self._aliases.add(model)

    def begin_turn(self, facts: RequestFacts) -> ProxiedTurn:
        self._turns.add(turn := ProxiedTurn(facts, time.monotonic()))
        for each in self._turns:
            each.parallel = max(each.parallel, len(self._turns))
        self._on_traffic(False)
        return turn

    def end_turn(self, turn: ProxiedTurn) -> None:
        if turn in self._turns:
            self._turns.remove(turn)
            if turn.outputs > turn.outputs_sent:
                key = _bounded_key(self._outputs, self._known_as(turn.facts.model))
                self._outputs[key] += turn.outputs - turn.outputs_sent
            self._on_traffic(False)

    def record(self, reply: ProxiedReply) -> None:
        if len(self._replies) == REPLIES_MAX and self._replies_sent:
            self._replies_sent -= 1  # the oldest, which is dropped now, was among them
        self._replies.append(reply)
        self._replies_recorded += 1
        if reply.varied and (model := self._known_as(reply.model)) in self._rechecks:
            self._sound_after[model] = self._last_recheck
            self._wake_requests()
        self._on_traffic(False)

    def spare_answered(self, *, counts: bool) -> None:
        self._spared += counts
        self._spare_problem = ""
        self._on_traffic(False)

    def spare_failed(self, problem: str, *, rest: bool = True) -> None:
        if problem != self._spare_problem:
            log.warning("%s: the spare failed a request: %s", self.target.name, problem)
        self._spare_problem = problem
        if rest and not self._spare_rest:
            self._spare_rest = asyncio.get_running_loop().call_later(SPARE_RESTS_S, self._end_rest)
        self._on_traffic(False)

    def retarget(self, target: Target) -> None:
        """Take the settings of a reload."""
        if target.fallback != self.target.fallback:
            self._spare_problem = ""
        self.target = target

    def log_local_failure(self, reason: str) -> None:
        """The daemon is not told of these, so the log is where an operator finds them."""
        if (now := time.monotonic()) >= self._local_failure_logged_at + LOG_LOCAL_FAILURE_EVERY_S:
            self._local_failure_logged_at = now
            log.error("%s: the proxy cannot open a connection: %s", self.target.name, reason)

    # For the link to the daemon.

    @property
    def awaits_probe(self) -> bool:
        """Whether a probe is about to give a verdict that requests may be waiting for."""
        if time.monotonic() > self._news_at + VERDICT_SOON_S:
            return False
        update = self.update
        suspect = any(a.admit is Admit.CHECK for a in (update.server, *update.models.values()))
        return (suspect and self.active) or bool(self._rechecks and not update.deferred)

    @property
    def active(self) -> bool:
        return bool(self._turns or self._waiting or self._rechecks)

    def take_traffic(self, now: float, replies_max: int) -> TrafficUpdate:
        """The next update for the daemon. Its replies are kept until `receive` confirms them."""
        models = {
            model: ModelTraffic(recheck=number, suspicion=suspicion)
            for model, (number, suspicion) in self._rechecks.items()
        }
        for model, outputs in self._outputs.items():
            models.setdefault(_bounded_key(models, model), ModelTraffic()).outputs += outputs
        self._outputs.clear()
        for turn in sorted(self._turns, key=lambda turn: turn.began):
            model = self._known_as(turn.facts.model)
            traffic = models.setdefault(_bounded_key(models, model), ModelTraffic())
            # A stream that may be garbage does not count as a user being served.
            accused = model in self._rechecks or self.update.admission(model).cause
            _add_turn(traffic, turn, now, 0 if turn.suspect and accused else self.target.timeout)
        replies = tuple(islice(self._replies, replies_max))
        self._replies_sent, self._bad_replies_sent = len(replies), self.bad_replies
        replies_before = self._replies_recorded - len(self._replies)
        return TrafficUpdate(
            instance=self._instance,
            url=self.target.url,
            models=models,
            replies=replies,
            waiting=self._waiting,
            bad_replies=self.bad_replies,
            counted_before=(replies_before, self._bad_replies_acknowledged),
            cost=self.costs.total,
            open_requests=self.costs.open_requests,
            unharmed=self.costs.unharmed,
            spared=self._spared,
            continued=self.continued,
            spare_problem=self._spare_problem,
        )

    def receive(self, update: AdmissionUpdate | None) -> None:
        """Take the daemon's answer to the last traffic update. None: it gave no answer."""
        if update:
            for _ in range(self._replies_sent):
                self._replies.popleft()
            self.bad_replies -= self._bad_replies_sent
            self._bad_replies_acknowledged += self._bad_replies_sent
        self._replies_sent = self._bad_replies_sent = 0
        checked = update.checked if update else self._last_recheck
        self._rechecks = {m: each for m, each in self._rechecks.items() if each.number > checked}
        self._sound_after = {m: n for m, n in self._sound_after.items() if n > checked}
        before, self.update = self.update, update or AdmissionUpdate()
        self._aliases.difference_update(self.update.names or ())
        self.crashes.receive(self.update, time.monotonic(), self.target.restart_window)
        if self.update != before:
            self._news_at = time.monotonic()
            self._log_change(before)
            self._wake_requests()

    def _known_as(self, model: str) -> str:
        """The name under which the daemon speaks of the model that a request names."""
        return model if self.update.by_model and model not in self._aliases else UNNAMED

    def _end_rest(self) -> None:
        self._spare_rest = None
        self._wake_requests()

    def _wake_requests(self) -> None:
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()

    def _log_change(self, before: AdmissionUpdate) -> None:
        old, new = _first_blocking(before), _first_blocking(self.update)
        if new and not old:
            what = "wait" if new.admit is Admit.WAIT else "are refused"
            log.warning("%s: requests %s: %s", self.target.name, what, new.why)
        elif old and not new:
            log.info("%s: requests pass again", self.target.name)


def _first_blocking(update: AdmissionUpdate) -> Admission | None:
    return next((a for a in (update.server, *update.models.values()) if a.admit in BLOCKING), None)


def _bounded_key(table: Collection[str], model: str) -> str:
    """Users choose the names of models, so once a table is full, new ones share UNNAMED."""
    return model if model in table or len(table) < MODELS_MAX else UNNAMED


def _add_turn(traffic: ModelTraffic, turn: ProxiedTurn, now: float, quiet_max_s: float) -> None:
    """Count a turn, oldest first. It is being served for `quiet_max_s` after its last output."""
    if turn.outputs > turn.outputs_sent:
        traffic.outputs += turn.outputs - turn.outputs_sent
        turn.outputs_sent, turn.output_at = turn.outputs, now
    traffic.turns += 1
    age_s = round(now - turn.began, 3)
    if not turn.outputs:
        traffic.unseen_s = traffic.unseen_s or age_s
    elif now - turn.output_at < quiet_max_s:
        traffic.served_s = traffic.served_s or age_s
    # Probes copy these options, so those of a refused request must not count.
    if age_s >= ACCEPTED_AFTER_S and turn.facts.load_options is not None:
        traffic.load_options = turn.facts.load_options
