"""One target in the proxy: its open turns, the daemon's advice, and the waits that follow."""

import asyncio
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from probed.activity.proxy_protocol import (
    MODELS_MAX,
    UNNAMED,
    AdmissionUpdate,
    ModelTraffic,
    ProxiedReply,
    TrafficUpdate,
)
from probed.config import Target
from probed.model.traffic import Admission, Admit
from probed.proxy.errors import unavailable
from probed.proxy.openings import Openings
from probed.proxy.upload import RequestFacts
from probed.text import duration

log = logging.getLogger(__name__)

WAITING_MAX = 256  # requests, for each target
REPLIES_MAX = 1000  # not yet told to the daemon; the oldest go first
VERDICT_S = 5.0  # after which, on a server too busy for a probe, a later sound reply will do
SETTLED_S = 0.1  # a request that is refused has ended by then, and shapes no probe

_BROKEN = {Admit.WAIT, Admit.REFUSE}


@dataclass(slots=True, eq=False)
class OpenTurn:
    facts: RequestFacts
    began: float
    outputs: int = 0
    told: int = 0  # of those outputs
    output_at: float = 0.0  # as of the last message
    doubtful: bool = False
    parallel: int = 1  # the most turns that were open at once, while it was


@dataclass(slots=True)
class Patience:
    """How long one request may still be held, and what shows that its client has left."""

    left_s: float
    client_ended: asyncio.Future[None]


class Guard:
    def __init__(self, target: Target, tell: Callable[[bool], None]) -> None:
        """`tell` has the daemon hear the news: at once, or soon."""
        self.target = target
        self.advice = AdmissionUpdate()  # while the daemon is away, everything passes
        self.waiting = 0
        self.bad_replies = self._bad_replies_sent = (
            0  # that clients got, and the daemon has not heard
        )
        self.openings = Openings()
        self._tell = tell
        self._instance = secrets.token_hex(8)
        self._turns: set[OpenTurn] = set()
        self._outputs: Counter[str] = Counter()  # of turns that have ended
        self._replies: deque[ProxiedReply] = deque(maxlen=REPLIES_MAX)
        self._replies_sent = 0  # in the message that is under way
        self._doubts: dict[str, int] = {}  # by model
        self._bad_text: dict[str, int] = {}  # of those, the ones that no sound reply has followed
        self._aliases: set[str] = set()
        self._last_doubt = 0
        self._changed = asyncio.get_running_loop().create_future()

    # For requests.

    @property
    def all_pass(self) -> bool:
        advice = self.advice
        return not (advice.models or self._bad_text) and advice.server.admit is Admit.PASS

    @property
    def run(self) -> int | None:
        return self.advice.run if self.advice.shield else None

    def answers_to(self, model: str) -> None:
        """A name that the server serves and does not list may stand for any of its models."""
        names = self.advice.names
        if names is not None and model not in names and len(self._aliases) < MODELS_MAX:
            self._aliases.add(model)

    def admission(self, model: str) -> Admission:
        advice = self.advice
        found = advice.admission(self._known_as(model))
        # After garbage the next stream would be the same, and could not be taken back.
        checking = self._mistrusted(model) and advice.shield and not advice.deferred
        return Admission(Admit.CHECK) if checking and found.admit is Admit.PASS else found

    def broken(self, model: str) -> Admission | None:
        """Where probes have confirmed a fault."""
        found = self.advice.admission(self._known_as(model))
        return found if found.admit in _BROKEN and found.cause else None

    async def admit(self, model: str, patience: Patience) -> None:
        """Return when a request may go to the server. Raises Refusal or ConnectionError."""
        check_until = time.monotonic() + self.target.timeout
        while (found := self.admission(model)).admit not in {Admit.PASS, Admit.TRY}:
            full = self.waiting >= WAITING_MAX
            if found.admit is Admit.CHECK:
                limit_s = min(patience.left_s, check_until - time.monotonic())
                if full or limit_s <= 0:
                    return
            else:
                limit_s = patience.left_s
                if found.admit is Admit.REFUSE or found.due_s >= limit_s or full:
                    self.doubt(model)  # it may have come right by itself
                    raise unavailable(found, self._why_not_wait(found, full))
            await self._wait(patience, limit_s)

    def doubt(self, model: str, *, bad_text: bool = False) -> int:
        """Ask for a probe. Returns the number to give `found_broken`."""
        self._last_doubt += 1
        key = _key(self._doubts, self._known_as(model))
        self._doubts[key] = self._last_doubt
        if bad_text:
            self._bad_text[key] = self._last_doubt
        self._tell(not self.advice.deferred)
        return self._last_doubt

    async def found_broken(
        self, model: str, doubt: int, run: int | None, patience: Patience
    ) -> bool:
        """Wait for the verdict on a doubt about `run`. Raises ConnectionError."""
        mistrusted, due = self._mistrusted(model), time.monotonic() + VERDICT_S
        while (advice := self.advice).shield:
            admit = advice.admission(self._known_as(model)).admit
            if admit in _BROKEN or run not in (None, advice.run):
                return True
            vouched = mistrusted and not self._mistrusted(model) and time.monotonic() >= due
            cleared = advice.checked >= doubt or vouched
            if patience.left_s <= 0 or (cleared and admit is not Admit.CHECK):
                return admit is Admit.CHECK
            await self._wait(patience, min(patience.left_s, VERDICT_S))
        return False

    def begin(self, facts: RequestFacts) -> OpenTurn:
        self._turns.add(turn := OpenTurn(facts, time.monotonic()))
        for each in self._turns:
            each.parallel = max(each.parallel, len(self._turns))
        self._tell(False)
        return turn

    def end(self, turn: OpenTurn) -> None:
        if turn in self._turns:
            self._turns.remove(turn)
            model = self._known_as(turn.facts.model)
            if turn.outputs > turn.told:
                self._outputs[_key(self._outputs, model)] += turn.outputs - turn.told
            self._tell(False)

    def record(self, reply: ProxiedReply) -> None:
        self._replies_sent -= len(self._replies) == REPLIES_MAX and self._replies_sent > 0
        self._replies.append(reply)
        if reply.sound and self._bad_text.pop(self._known_as(reply.model), 0):
            self._wake()
        self._tell(False)

    # For the link to the daemon.

    @property
    def pressing(self) -> bool:
        """Whether a probe's verdict is about to come."""
        advice = self.advice
        suspect = any(a.admit is Admit.CHECK for a in (advice.server, *advice.models.values()))
        return (suspect and self.active) or bool(self._doubts and not advice.deferred)

    @property
    def active(self) -> bool:
        return bool(self._turns or self.waiting or self._doubts)

    def news(self, now: float, replies_max: int) -> TrafficUpdate:
        models = {model: ModelTraffic(recheck=doubt) for model, doubt in self._doubts.items()}
        for model, outputs in self._outputs.items():
            models.setdefault(_key(models, model), ModelTraffic()).outputs += outputs
        self._outputs.clear()
        for turn in sorted(self._turns, key=lambda turn: turn.began):
            model = self._known_as(turn.facts.model)
            traffic = models.setdefault(_key(models, model), ModelTraffic())
            cleared = model not in self._doubts and not self.advice.admission(model).cause
            _add_turn(
                traffic, turn, now, self.target.timeout if cleared or not turn.doubtful else 0
            )
        replies = tuple(islice(self._replies, replies_max))
        self._replies_sent, self._bad_replies_sent = len(replies), self.bad_replies
        return TrafficUpdate(
            instance=self._instance,
            url=self.target.url,
            models=models,
            replies=replies,
            waiting=self.waiting,
            bad_replies=self.bad_replies,
        )

    def advise(self, advice: AdmissionUpdate | None) -> None:
        """The answer to the last news, or None where there was none."""
        for _ in range(self._replies_sent if advice else 0):
            self._replies.popleft()
        self.bad_replies -= self._bad_replies_sent if advice else 0
        self._replies_sent = self._bad_replies_sent = 0
        checked = advice.checked if advice else self._last_doubt
        self._doubts = {model: n for model, n in self._doubts.items() if n > checked}
        self._bad_text = {model: n for model, n in self._bad_text.items() if n > checked}
        before, self.advice = self.advice, advice or AdmissionUpdate()
        self._aliases.difference_update(self.advice.names or ())
        if self.advice != before:
            self._log_change(before)
            self._wake()

    def _known_as(self, model: str) -> str:
        return model if self.advice.by_model and model not in self._aliases else UNNAMED

    def _mistrusted(self, model: str) -> bool:
        return self._known_as(model) in self._bad_text or UNNAMED in self._bad_text

    def _wake(self) -> None:
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()

    async def _wait(self, patience: Patience, limit_s: float) -> None:
        began = time.monotonic()
        with self._counted():
            ends = [self._changed, patience.client_ended]
            done, _ = await asyncio.wait(ends, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
        patience.left_s -= time.monotonic() - began if done else limit_s
        if patience.client_ended.done():
            raise ConnectionResetError

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self.waiting += 1
        self._tell(False)
        try:
            yield
        finally:
            self.waiting -= 1

    def _why_not_wait(self, found: Admission, full: bool) -> str:
        if found.admit is Admit.REFUSE:
            return "no restart is coming"
        if full:
            return f"{WAITING_MAX} requests are waiting already"
        return f"it will not be back within {duration(self.target.proxy_wait)}"

    def _log_change(self, before: AdmissionUpdate) -> None:
        old, new = _closed(before), _closed(self.advice)
        if new and not old:
            what = "wait" if new.admit is Admit.WAIT else "are refused"
            log.warning("%s: requests %s: %s", self.target.name, what, new.why)
        elif old and not new:
            log.info("%s: requests pass again", self.target.name)


def _closed(advice: AdmissionUpdate) -> Admission | None:
    return next((a for a in (advice.server, *advice.models.values()) if a.admit in _BROKEN), None)


def _key(table: Collection[str], model: str) -> str:
    """Users choose the names, so beyond a bound they count as one."""
    return model if model in table or len(table) < MODELS_MAX else UNNAMED


def _add_turn(traffic: ModelTraffic, turn: OpenTurn, now: float, quiet_max_s: float) -> None:
    """Oldest first. A stream counts as served for `quiet_max_s` after its last output."""
    if turn.outputs > turn.told:
        traffic.outputs += turn.outputs - turn.told
        turn.told, turn.output_at = turn.outputs, now
    traffic.turns += 1
    traffic.streams += turn.facts.streamed or turn.outputs > 0
    traffic.streams_begun += turn.outputs > 0
    age_s = round(now - turn.began, 3)
    if not turn.outputs:
        traffic.unseen_s = traffic.unseen_s or age_s
    elif now - turn.output_at < quiet_max_s:
        traffic.served_s = traffic.served_s or age_s
    if age_s >= SETTLED_S and turn.facts.load_options is not None:
        traffic.load_options = turn.facts.load_options
