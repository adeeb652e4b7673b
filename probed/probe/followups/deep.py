"""Deep probes: a long prompt, a long reply, or several requests at once.

`DeepProbes` decides when each is sent, and whether a miss is a failure, a warning or only advice.
A miss is a failure only if the model has passed that size before.

They give way to users. The exception is a failure that has yet to be confirmed or cleared, or a
busy server would never be cured.
"""

import asyncio
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from random import Random

from probed.config.settings import Target
from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.traffic import RequestShape
from probed.probe.assess import ProbeAssessment
from probed.probe.followups.options import STILL_THINKING, TEMPERATURES, Asker, GaveWay, NoEvidence
from probed.probe.followups.questions import COLORS, KINDS, THINGS, Answer, Question
from probed.probe.followups.speed import Idle
from probed.probe.verdict import Observation
from probed.text import quote

Passes = Mapping[str, int]  # for each trial's key, its passes in a row

PASSES = 3  # needed before a wrong answer or a loop counts; other garbage needs one
PASSES_MAX = 64  # trials whose passes are remembered
MARGIN_TOKENS = 512  # of context, left for the template and the rest of the exchange
GAVE_WAY_S = 60.0  # the wait after giving way, which doubles up to `deep_interval`

FILLER_TOKENS = 8  # in one sentence of filler
SHOWN_CHARS = 80  # of the end of a long reply
ESSAY = "Write a long, detailed essay of at least {} words on the history of {}."
TOPICS = ("bridges", "printing", "farming", "railways", "astronomy", "medicine", "music", "maps")


class Depth(StrEnum):
    """The kinds of deep probe. Each value is its config key."""

    RECALL = "recall_tokens"
    LONG_REPLY = "long_reply_tokens"
    PARALLEL = "parallel_probes"


@dataclass(frozen=True, slots=True)
class Trial:
    """One kind of deep probe at one size."""

    depth: Depth
    size: int

    @property
    def key(self) -> str:
        return f"{self.depth}:{self.size}"

    def __str__(self) -> str:
        return {
            Depth.RECALL: "a prompt of {:,} tokens",
            Depth.LONG_REPLY: "a reply of {:,} tokens",
            Depth.PARALLEL: "{} requests at once",
        }[self.depth].format(self.size)


class Flaw(Enum):
    WRONG = auto()  # a healthy but weak model can do this
    LOOP = auto()  # and this
    GARBAGE = auto()
    ERROR = auto()
    CRASH = auto()  # or a hang


@dataclass(frozen=True, slots=True)
class Miss:
    flaw: Flaw
    detail: str

    def then(self, unanswered: NoEvidence) -> "Miss":
        """This miss, given that the next request got no answer.

        After an error, that means a crash. After any other flaw, `unanswered` is raised.
        """
        if self.flaw is not Flaw.ERROR:
            raise unanswered
        return Miss(Flaw.CRASH, self.detail)


# A "shaped" trial copies the size of a user's request that got a bad reply. Any user can cause
# one, so their sizes and their rate are bounded.
SHAPED_SIZES = {Depth.RECALL: (256, 32_768), Depth.LONG_REPLY: (64, 2048), Depth.PARALLEL: (2, 16)}
SHAPED_GAP_S = 300.0  # it doubles while they pass, up to `deep_interval`
SHAPED_PROMPT_SHARE = 0.8  # leaves room for the question, and for a tokenizer that splits words
SHAPED_BITS = 3  # sizes keep this many binary digits, so that passes are reused
SHAPED_WAIT_S = 600.0  # how long one waits for an idle moment
SHAPED_URGENT_S = 60.0  # for this much of that wait, probes come sooner


@dataclass(slots=True)
class _TrialState:
    shaped_at: float | None = None  # None for a trial that the config asks for
    due: float = -math.inf
    miss: Miss | None = None  # from its latest run
    harmful: bool = False  # the server failed, crashed or hung on it
    tries: int = 0  # to confirm its failure, since the model was loaded


class DeepProbes:
    """One model's deep probes."""

    def __init__(self, target: Target, rng: Random) -> None:
        self._every_s, self._rng = target.deep_interval, rng
        sizes = {depth: getattr(target, depth) for depth in Depth if self._every_s}
        self._trials = {Trial(depth, size): _TrialState() for depth, size in sizes.items() if size}
        self._shaped_at, self._shaped_gap_s = -math.inf, SHAPED_GAP_S
        self._tries_max = target.failure_threshold
        self._resume_at, self._pause_s = -math.inf, GAVE_WAY_S  # after giving way
        # The smallest size that harmed the server. Shaped trials stay below it.
        self._harmful_sizes: dict[Depth, int] = {}

    def new_run(self, *, ours: bool) -> None:
        """The server has restarted, by probed if `ours`.

        Trials that missed are due at once, and after anyone else's restart all are. One that may
        have crashed the server keeps its wait.
        """
        self.confirm_anew()
        for state in self._trials.values():
            if not state.harmful and (state.miss or not ours):
                state.due = -math.inf

    def confirm_anew(self) -> None:
        """The model is loaded afresh, so its failures must be confirmed or cleared again."""
        for state in self._trials.values():
            state.tries = 0

    def schedule_shaped(self, shape: RequestShape, context: int | None, now: float) -> bool:
        """Schedule trials shaped like a request that got a bad reply. Returns whether any was."""
        quiet_s = now - self._shaped_at - self._shaped_gap_s
        if not self._every_s or quiet_s < 0:
            return False
        for trial in shaped_trials(shape, context):
            known = [t.size for t, s in self._trials.items() if t.depth is trial.depth and s.miss]
            if trial.size < min([*known, self._harmful_sizes.get(trial.depth, math.inf)]):
                self._trials.setdefault(trial, _TrialState(now)).due = -math.inf
                self._shaped_at = now
        if self._shaped_at == now:
            doubled_s = max(min(2 * self._shaped_gap_s, self._every_s), SHAPED_GAP_S)
            self._shaped_gap_s = doubled_s if quiet_s < self._every_s else SHAPED_GAP_S
        return self._shaped_at == now

    def urgent(self, now: float) -> bool:
        """Whether a trial that was just scheduled after a bad reply has yet to be sent."""
        waits = any(state.due == -math.inf for state in self._trials.values())
        return waits and self._resume_at <= now < self._shaped_at + SHAPED_URGENT_S

    async def run(
        self,
        found: Observation,
        asker: Asker,
        context: int | None,
        passes: Passes,
        idle: Idle,
        now: float,
    ) -> Passes:
        """Send the trials that are due, add all open misses to `found`, and return new `passes`."""
        passes = dict(passes)
        self._trials = {t: s for t, s in self._trials.items() if not _can_forget(s, now)}
        for trial, state in list(self._trials.items()):
            if context and not _fits(trial, context):
                # Ollama would silently truncate the prompt, and the model would seem to forget.
                found.advice.append(f"lower {trial.depth}: the context holds {context} tokens")
                continue
            prior = _prior_passes(passes, trial)
            confirming = _is_failure(state.miss, prior)
            # A drifting model must not set the standard for a size that it has never passed.
            may_send = prior > 0 or Warn.DRIFT not in found.warnings
            # Once the failure is sustained, probed has restarted the server or told somebody.
            insists = confirming and (state.tries < self._tries_max or now >= state.due)
            due = (confirming or (now >= state.due and may_send)) and now >= self._resume_at
            try:
                if insists or (due and await idle()):
                    await self._ask(trial, state, replace(asker, optional=not insists), passes, now)
            except NoEvidence as reason:
                self._unanswered(found, trial, state, reason, confirming, now)
            except GaveWay:
                self._resume_at = now + self._pause_s
                self._pause_s = min(2 * self._pause_s, self._every_s)
            if not found.unsettled:  # a miss stands while its next try waits for a gap
                _report(found, trial, state.miss, _prior_passes(passes, trial))
            if not found.passed:
                break
        return dict(list(passes.items())[-PASSES_MAX:])

    async def _ask(
        self, trial: Trial, state: _TrialState, asker: Asker, passes: dict[str, int], now: float
    ) -> None:
        # A sound essay may hold four of one character, which `strict` would not allow.
        asker = replace(asker, deep=True, target=replace(asker.target, strict=False))
        prior = _prior_passes(passes, trial)
        miss = first = await _run_trial(trial, asker, self._rng)
        matters = first and (first.flaw is not Flaw.WRONG or _is_failure(first, prior))
        if first and matters and first.flaw is not Flaw.CRASH:
            try:
                miss = await _run_trial(trial, asker, self._rng)  # one miss may be chance
            except NoEvidence as reason:
                miss = first.then(reason)
            except GaveWay:
                if first.flaw is Flaw.ERROR:  # it may have killed the engine
                    state.due = now + self._every_s
                    self._mark_harmful(trial, state)
                raise
        state.harmful, self._pause_s = False, GAVE_WAY_S
        state.tries = state.tries + 1 if _is_failure(miss, prior) else 0
        if miss and miss.flaw is not Flaw.WRONG:
            self._shaped_gap_s = SHAPED_GAP_S
        state.miss, state.due = miss, now + self._every_s
        if miss is None:
            passes[trial.key] = min(passes.get(trial.key, 0) + 1, PASSES)
            if state.shaped_at is None and passes[trial.key] < PASSES:
                state.due = now
        elif not _is_failure(miss, prior):
            passes.pop(trial.key, None)
            if miss.flaw in {Flaw.ERROR, Flaw.CRASH}:
                self._mark_harmful(trial, state)

    def _unanswered(
        self,
        found: Observation,
        trial: Trial,
        state: _TrialState,
        reason: NoEvidence,
        confirming: bool,
        now: float,
    ) -> None:
        if confirming and reason.silent and state.harmful:
            state.miss, state.due = Miss(Flaw.CRASH, str(reason)), now + self._every_s
        elif confirming:
            found.unsettled = f"it failed on {trial}, and the next try got no answer: {reason}"
        else:
            found.advice.append(f"the deep probe with {trial} got no answer: {reason}")
            state.due = now + self._every_s
        if reason.silent:
            self._mark_harmful(trial, state)

    def _mark_harmful(self, trial: Trial, state: _TrialState) -> None:
        state.harmful = True
        self._harmful_sizes[trial.depth] = min(
            trial.size, self._harmful_sizes.get(trial.depth, trial.size)
        )


def shaped_trials(shape: RequestShape, context: int | None) -> Iterator[Trial]:
    """The trials for a request's shape, each no larger than that request.

    The server has answered it, whereas a larger one might kill it.
    """
    sizes = {
        Depth.RECALL: int(SHAPED_PROMPT_SHARE * shape.prompt_tokens),
        Depth.LONG_REPLY: shape.reply_tokens,
        Depth.PARALLEL: shape.parallel,
    }
    for depth, (least, most) in SHAPED_SIZES.items():
        if context and depth is not Depth.PARALLEL:
            most = min(most, context - MARGIN_TOKENS)
        if (size := min(sizes[depth], most)) >= least:
            dropped = max(size.bit_length() - SHAPED_BITS, 0)
            yield Trial(depth, size >> dropped << dropped)


def _fits(trial: Trial, context: int) -> bool:
    return trial.depth is Depth.PARALLEL or trial.size + MARGIN_TOKENS <= context


def _prior_passes(passes: Passes, trial: Trial) -> int:
    """How often in a row the model has passed this size or a larger one."""
    sizes = {key: int(key.partition(":")[2]) for key in passes if key.startswith(trial.depth)}
    return max((passes[key] for key, size in sizes.items() if size >= trial.size), default=0)


def _is_failure(miss: Miss | None, prior: int) -> bool:
    """Whether a miss counts as a failed probe. A crash never does: a retry would cause another."""
    if miss is None or miss.flaw is Flaw.CRASH:
        return False
    return prior >= (PASSES if miss.flaw in {Flaw.WRONG, Flaw.LOOP} else 1)


def _can_forget(state: _TrialState, now: float) -> bool:
    """Whether a shaped trial is finished with: it passed, expired or has nothing more to show."""
    if state.shaped_at is None:
        return False
    if state.harmful:
        return now >= state.due
    if state.miss:
        return state.miss.flaw is Flaw.WRONG and now >= state.due
    return state.due > -math.inf or now > state.shaped_at + SHAPED_WAIT_S


def _report(found: Observation, trial: Trial, miss: Miss | None, prior: int) -> None:
    if miss is None:
        return
    if _is_failure(miss, prior):
        found.missed = f"it used to pass with {trial}; now: {miss.detail}"
        found.only_deep, found.request_ruled_out = True, "a request of the same shape used to pass"
    elif miss.flaw is Flaw.WRONG:
        found.advice.append(f"it does not pass with {trial}: {miss.detail}")
    else:
        words = "the server broke off or hung" if miss.flaw is Flaw.CRASH else "it fails"
        found.warnings.setdefault(
            Warn.DEEP, f"the greeting is sound, but {words} with {trial}: {miss.detail}"
        )


# The requests


async def _run_trial(trial: Trial, asker: Asker, rng: Random) -> Miss | None:
    """Raises NoEvidence."""
    run = {Depth.RECALL: _recall, Depth.LONG_REPLY: _long_reply, Depth.PARALLEL: _parallel}
    return await run[trial.depth](asker, trial.size, rng)


def _recall_question(tokens: int, rng: Random) -> Question:
    """A fact, `tokens` of filler, then a question. The random note defeats the prompt cache."""
    color = rng.choice(COLORS)
    sentences = [f"The {a} is next to the {b}." for a in THINGS for b in THINGS if a != b]
    filler = " ".join(rng.choices(sentences, k=tokens // FILLER_TOKENS))
    fact = f"Note {rng.randrange(10**6)}. The dragon is {color}."
    return Question(f"{fact}\n\n{filler}\n\nWhat color is the dragon?", color)


async def _recall(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    question = _recall_question(tokens, rng)
    return _miss_in_answer(Answer(question, await asker.request(question.prompt)))


async def _long_reply(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    prompt = ESSAY.format(tokens, rng.choice(TOPICS))
    assessed = await asker.request(prompt, tokens)
    if assessed.loops:  # as a healthy small model's essay often does at temperature 0
        assessed = await asker.request(prompt, tokens, temperature=TEMPERATURES[-1])
    miss = _miss_in_reply(assessed)
    if miss and assessed.degenerate:
        end = quote((assessed.reply.text or assessed.reply.reasoning)[-SHOWN_CHARS:])
        return Miss(miss.flaw, f"{assessed.cause}, ending in {end}")
    return miss


async def _parallel(asker: Asker, count: int, rng: Random) -> Miss | None:
    """Ask different questions at once. A miss counts only if that question does better alone."""
    questions = rng.sample(KINDS["sentence"], count)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(asker.request(question.prompt)) for question in questions]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None  # as a single request would raise it
    unanswered = None
    for question, task in zip(questions, tasks, strict=True):
        try:
            miss = _miss_in_answer(Answer(question, task.result()))
        except NoEvidence as reason:
            unanswered = reason
            continue
        if miss is None:
            continue
        if miss.flaw is Flaw.CRASH:
            return miss
        try:
            alone = _miss_in_answer(Answer(question, await asker.request(question.prompt)))
        except NoEvidence as reason:
            return miss.then(reason)
        if alone is None or (alone.flaw is Flaw.WRONG and miss.flaw is not Flaw.WRONG):
            return Miss(miss.flaw, f"{miss.detail}; the same question did better alone")
        if alone.flaw in {Flaw.ERROR, Flaw.CRASH}:
            return Miss(Flaw.CRASH, miss.detail)
        if alone.flaw is not Flaw.WRONG:
            unanswered = NoEvidence(f"a question gets garbage alone too: {alone.detail}")
    if unanswered:
        raise unanswered
    return None


def _miss_in_answer(answer: Answer) -> Miss | None:
    if miss := _miss_in_reply(answer.assessed):
        return miss
    if answer.right:
        return None
    if answer.unfinished:
        raise NoEvidence(STILL_THINKING)
    return Miss(
        Flaw.WRONG, f"it answered {quote(answer.text)}, not {quote(answer.question.answer)}"
    )


def _miss_in_reply(assessed: ProbeAssessment) -> Miss | None:
    if assessed.cause is None:
        return None
    if assessed.reasoning_hidden or not (assessed.degenerate or assessed.engine_error):
        raise NoEvidence(assessed.detail, silent=assessed.silent)
    if assessed.cause is Cause.RESET or assessed.cut_off:
        return Miss(Flaw.CRASH, assessed.detail)
    if not assessed.degenerate:
        return Miss(Flaw.ERROR, assessed.detail)
    return Miss(Flaw.LOOP if assessed.cause is Cause.LOOP else Flaw.GARBAGE, assessed.detail)
