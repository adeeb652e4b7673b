"""Deep probes: a long prompt, a long reply, several requests at once, or a tool call.

`DeepProbes` decides when each is sent, and whether a miss is a failure, a warning or only advice.
A miss is a failure only if the model has passed that size before.

They give way to users. The exception is a failure that has yet to be confirmed or cleared, or a
busy server would never be cured.
"""

import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from probed.config.settings import Target
from probed.model.probes import Warn
from probed.model.traffic import RequestShape
from probed.probe.followups.long_prompt import UNKNOWN_CONTEXT_TOKENS, LongPrompt, send_briefly
from probed.probe.followups.options import Asker, GaveWay, NoEvidence
from probed.probe.followups.passes import (
    PASSES,
    Passes,
    Proof,
    largest_passed_below,
    prior_passes,
    used_to_pass,
    with_pass,
    with_users_pass,
    without,
    without_users_passes,
)
from probed.probe.followups.speed import Idle
from probed.probe.followups.trials import TOOL_CALL, Depth, Flaw, Miss, Trial, run_trial
from probed.probe.followups.waits import Harm
from probed.probe.verdict import Observation

MARGIN_TOKENS = 512  # of context, left for the template and the rest of the exchange
GAVE_WAY_S = 60.0  # the wait after giving way, which doubles up to `deep_interval`
ONCE_AGAIN_S = 300.0  # the wait after garbage that did not repeat, and while it warns `tools`
HARMFUL_S = 24 * 3600.0  # for this long, probed chooses no size that has harmed the server

# A "shaped" trial copies the size of a user's request that got a bad reply. Any user can cause
# one, so their sizes and their rate are bounded.
SHAPED_SIZES = {Depth.RECALL: (256, 32_768), Depth.LONG_REPLY: (64, 2048), Depth.PARALLEL: (2, 16)}
SHAPED_GAP_S = 300.0  # it doubles while they pass, up to `deep_interval`
SHAPED_PROMPT_SHARE = 0.8  # leaves room for the question, and for a tokenizer that splits words
SHAPED_BITS = 3  # sizes keep this many binary digits, so that passes are reused
SHAPED_WAIT_S = 600.0  # how long one waits for an idle moment
SHAPED_URGENT_S = 60.0  # for this much of that wait, probes come sooner

_NO_CALL = {Flaw.WRONG, Flaw.LOOP, Flaw.ERROR}  # as from a weak model, or a server without tools


@dataclass(slots=True)
class _TrialState:
    chosen_at: float | None = None  # when probed chose it; None for one that is sent for good
    proof: Proof = Proof.RIGHT  # what a pass shows; SOUND for the default long prompt
    due: float = -math.inf
    miss: Miss | None = None  # from its latest run
    harmful: bool = False  # the server failed, crashed or hung on it
    tries: int = 0  # to confirm its failure, since the model was loaded
    users_saw_it: bool = False  # a user got garbage at this size or a larger one
    reloaded: bool = False  # the model was loaded afresh since its miss

    @property
    def routine(self) -> bool:
        """Whether it is sent for no reason but the time."""
        return self.proof is Proof.SOUND and not self.users_saw_it


class DeepProbes:
    """One model's deep probes."""

    def __init__(self, target: Target, rng: Random) -> None:
        self._every_s, self._rng = target.deep_interval, rng
        sizes = {depth: getattr(target, depth) for depth in Depth if self._every_s}
        self._trials = {
            Trial(depth, int(size)): _TrialState() for depth, size in sizes.items() if size
        }
        by_default = self._every_s and target.recall_tokens is None
        self._long_prompt = LongPrompt(self._every_s) if by_default else None
        self._tools_by_default = bool(self._every_s) and target.tool_probe is None
        self._tools_restart = Warn.TOOLS in target.restart_on
        self.made_tool_call = False  # the record's, during `run`
        self.harms: set[Harm] = set()  # done in the latest `run`, by what nobody asked for
        self._shaped_at, self._shaped_gap_s = -math.inf, SHAPED_GAP_S
        self._tries_max = target.failure_threshold
        self._resume_at, self._pause_s = -math.inf, GAVE_WAY_S  # after giving way
        self._harmed: dict[Depth, tuple[int, float]] = {}  # the smallest size that did, and when
        self._passes: Passes = {}  # the record's, during `run`
        self._users_passes: Counter[Trial] = Counter()  # since the last `run`

    def new_run(self, *, ours: bool) -> None:
        """The server has restarted, by probed if `ours`.

        Trials that missed are due at once, and after anyone else's restart all are. One that may
        have crashed the server keeps its wait.
        """
        self.confirm_anew()
        self._users_passes.clear()
        if self._long_prompt:
            self._long_prompt.new_run()
        self._trials = {t: s for t, s in self._trials.items() if s.miss or not s.routine}
        for state in self._trials.values():
            if not state.harmful and (state.miss or not ours):
                state.due = -math.inf

    def confirm_anew(self) -> None:
        """The model is loaded afresh, so its failures must be confirmed or cleared again."""
        for state in self._trials.values():
            state.tries, state.reloaded = 0, state.miss is not None

    def note_sound(self, shape: RequestShape) -> None:
        """A user's request of this shape got a sound reply."""
        for trial in _trials_within(shape, None, prompt_share=1):
            if trial.size < self._smallest_missed(trial.depth):  # or it has not always worked
                self._users_passes[trial] += 1

    def schedule_shaped(self, shape: RequestShape, context: int | None, now: float) -> bool:
        """Schedule trials shaped like a request that got a bad reply. Returns whether any was."""
        sizes = {each.depth: each.size for each in _trials_within(shape, None, prompt_share=1)}
        for trial, state in self._trials.items():
            state.users_saw_it |= bool(state.miss) and trial.size <= sizes.get(trial.depth, 0)
        quiet_s = now - self._shaped_at - self._shaped_gap_s
        if not self._every_s or quiet_s < 0:
            return False
        for trial in shaped_trials(shape, context):
            if self._schedule(trial, now):
                self._shaped_at = now
        if self._shaped_at == now:
            doubled_s = max(min(2 * self._shaped_gap_s, self._every_s), SHAPED_GAP_S)
            self._shaped_gap_s = doubled_s if quiet_s < self._every_s else SHAPED_GAP_S
        return self._shaped_at == now

    def urgent(self, now: float) -> bool:
        """Whether a trial that was just scheduled after a bad reply has yet to be sent."""
        sized = (state for trial, state in self._trials.items() if trial != TOOL_CALL)
        waits = any(state.due == -math.inf and not state.routine for state in sized)
        return waits and self._resume_at <= now < self._shaped_at + SHAPED_URGENT_S

    async def run(
        self,
        found: Observation,
        asker: Asker,
        context: int | None,
        passes: Passes,
        idle: Idle,
        now: float,
        allowed: Container[Harm],
    ) -> Passes:
        """Send the trials that are due, add all open misses to `found`, and return new `passes`.

        `allowed`: which of those that nobody asked for may be sent, if the server is idle.
        """
        for trial, count in self._users_passes.items():
            for _ in range(min(count, PASSES)):
                passes = with_users_pass(passes, trial)
        self._users_passes.clear()
        self._passes, self.harms = passes, set()
        self._trials = {t: s for t, s in self._trials.items() if not _can_forget(s, now)}
        self._add_long_prompt(context, now)
        if self._tools_by_default and Harm.TOOL_CALL in allowed:
            self._trials.setdefault(TOOL_CALL, _TrialState())
        for trial, state in list(self._trials.items()):
            if context and not _fits(trial, context):
                # Ollama would silently truncate the prompt, and the model would seem to forget.
                if state.chosen_at is None:
                    found.advice.append(f"lower {trial.depth}: the context holds {context} tokens")
                continue
            confirming = self._counts(trial, state, state.miss)
            may_send = self._may_send(trial, state, allowed, drifts=Warn.DRIFT in found.warnings)
            # Once the failure is sustained, probed has restarted the server or told somebody.
            insists = confirming and (state.tries < self._tries_max or now >= state.due)
            due = (confirming or (now >= state.due and may_send)) and now >= self._resume_at
            try:
                if insists or (due and await idle()):
                    await self._ask(trial, state, replace(asker, optional=not insists), now)
            except NoEvidence as reason:
                self._unanswered(found, trial, state, reason, confirming, now)
            except GaveWay:
                self._resume_at = now + self._pause_s
                self._pause_s = min(2 * self._pause_s, self._every_s)
            if not found.unsettled:  # a miss stands while its next try waits for a gap
                self._report(found, trial, state)
            if not found.passed:
                break
        found.again |= bool(self.harms)  # the whole server may have failed meanwhile
        return self._passes

    def _may_send(
        self, trial: Trial, state: _TrialState, allowed: Container[Harm], *, drifts: bool
    ) -> bool:
        if drifts and not any(prior_passes(self._passes, proof, trial) for proof in Proof):
            return False  # it must not set the standard for a size that it has never passed
        if trial == TOOL_CALL and self._tools_by_default:
            return Harm.TOOL_CALL in allowed
        unconfirmed = state.miss is not None and state.miss.flaw is Flaw.ONCE
        return Harm.LONG_PROMPT in allowed or not state.routine or unconfirmed

    def _schedule(self, trial: Trial, now: float) -> bool:
        """Make a trial due after a user's garbage, unless its outcome is known or harmful."""
        if trial.size >= min(self._smallest_missed(trial.depth), self._harmful(trial.depth, now)):
            return False
        state = self._trials.setdefault(trial, _TrialState(now))
        state.due, state.users_saw_it = -math.inf, True
        return True

    def _add_long_prompt(self, context: int | None, now: float) -> None:
        if self._long_prompt is None:
            return
        room = (context or UNKNOWN_CONTEXT_TOKENS) - MARGIN_TOKENS
        size = self._long_prompt.due_size(min(room, self._harmful(Depth.RECALL, now) - 1), now)
        if size and not any(state.proof is Proof.SOUND for state in self._trials.values()):
            self._trials.setdefault(Trial(Depth.RECALL, size), _TrialState(now, Proof.SOUND))

    async def _ask(self, trial: Trial, state: _TrialState, asker: Asker, now: float) -> None:
        brief = state.routine and not self._is_failure(trial, state, state.miss)
        asker = replace(
            asker,
            send=partial(send_briefly, asker.send) if brief else asker.send,
            deep=True,
            # A sound essay may hold four of one character, which `strict` would not allow.
            target=replace(asker.target, strict=False),
            replies=[],
        )
        miss = await self._miss(trial, state, asker, now)
        if miss and state.reloaded:
            # Loading it afresh did not help, so the users' sound replies may have been luck.
            self._passes = without_users_passes(self._passes, trial)
        failure = self._is_failure(trial, state, miss)
        if state.reloaded and not failure and self._lost_tools(trial, miss):
            self._passes = without(self._passes, state.proof, trial)
        state.harmful, state.reloaded, self._pause_s = False, False, GAVE_WAY_S
        state.tries = state.tries + 1 if self._counts(trial, state, miss) else 0
        state.miss, state.due = miss, now + self._every_s
        if miss and miss.flaw is not Flaw.WRONG:
            self._shaped_gap_s = SHAPED_GAP_S
        if miss is None:
            self._passed(trial, state, asker.spent_s, now)
        elif miss.flaw is Flaw.ONCE or (self._lost_tools(trial, miss) and not failure):
            state.due = min(state.due, now + ONCE_AGAIN_S)
        elif not failure:
            self._passes = without(self._passes, state.proof, trial)
            refused = trial == TOOL_CALL and miss.flaw is Flaw.ERROR
            if miss.flaw in {Flaw.ERROR, Flaw.CRASH} and not refused:
                self._mark_harmful(trial, state, now)
            elif miss.flaw is not Flaw.WRONG and state.users_saw_it:
                # This size may never have worked. One that has will show whether something broke.
                smaller = largest_passed_below(self._passes, trial)
                if smaller and self._schedule(smaller, now):
                    self._shaped_at = now

    async def _miss(
        self, trial: Trial, state: _TrialState, asker: Asker, now: float
    ) -> Miss | None:
        """Run the trial, and once more if it misses, since one miss may be chance."""
        run = partial(run_trial, trial, asker, self._rng, graded=state.proof is Proof.RIGHT)
        first = await run()
        if first is None or first.flaw is Flaw.CRASH:
            return first
        matters = self._is_failure(trial, state, first) or self._lost_tools(trial, first)
        if first.flaw is Flaw.WRONG and not matters:
            return first
        garbage = first.flaw is Flaw.GARBAGE
        if garbage and state.miss and state.miss.flaw in {Flaw.ONCE, Flaw.GARBAGE}:
            return first  # the last run was the other try
        once = Miss(Flaw.ONCE, first.detail)
        try:
            second = await run()
        except NoEvidence as reason:
            return once if garbage and not reason.silent else first.then(reason)
        except GaveWay:
            if garbage:
                return once
            if first.flaw is Flaw.ERROR and trial != TOOL_CALL:  # it may have killed the engine
                state.due = now + self._every_s
                self._mark_harmful(trial, state, now)
            raise
        return once if garbage and (second is None or second.flaw < Flaw.GARBAGE) else second

    def _passed(self, trial: Trial, state: _TrialState, took_s: float, now: float) -> None:
        self._passes = with_pass(self._passes, state.proof, trial)
        self.made_tool_call |= trial == TOOL_CALL
        often_enough = self._passes[state.proof + trial.key] >= PASSES
        if state.proof is Proof.SOUND and self._long_prompt:
            self._long_prompt.passed(took_s, now, often_enough=often_enough)
        elif state.chosen_at is None and not often_enough:
            state.due = now

    def _unanswered(
        self,
        found: Observation,
        trial: Trial,
        state: _TrialState,
        reason: NoEvidence,
        confirming: bool,
        now: float,
    ) -> None:
        hung = reason.silent and (state.harmful or not confirming)
        if hung and trial == TOOL_CALL and self.made_tool_call:
            state.miss, state.due = Miss(Flaw.HANG, str(reason)), now + self._every_s
        elif hung and state.harmful and (confirming or trial == TOOL_CALL):
            state.miss, state.due = Miss(Flaw.CRASH, str(reason)), now + self._every_s
        elif confirming:
            found.unsettled = f"it failed on {trial}, and the next try got no answer: {reason}"
        elif state.routine:  # nobody asked for it, so nobody needs to hear of it
            state.due = now + self._every_s
            self._long_prompt_too_much()
        else:
            found.advice.append(f"the deep probe with {trial} got no answer: {reason}")
            state.due = now + self._every_s
        if reason.silent:
            self._mark_harmful(trial, state, now)

    def _is_failure(self, trial: Trial, state: _TrialState, miss: Miss | None) -> bool:
        return miss is not None and used_to_pass(
            self._passes, trial, miss.flaw, users_saw_it=state.users_saw_it
        )

    def _lost_tools(self, trial: Trial, miss: Miss | None) -> bool:
        """Whether this miss warns `tools`, unless it is a failure."""
        mild = miss is not None and miss.flaw in _NO_CALL
        return trial == TOOL_CALL and self.made_tool_call and mild

    def _counts(self, trial: Trial, state: _TrialState, miss: Miss | None) -> bool:
        """Whether this miss counts towards a restart, so that each probe must test it anew."""
        # If it has not passed since the server started, a flag is missing, and would be again.
        passed = prior_passes(self._passes, Proof.RIGHT, trial) > 0
        fatal = self._tools_restart and passed and self._lost_tools(trial, miss)
        return fatal or self._is_failure(trial, state, miss)

    def _report(self, found: Observation, trial: Trial, state: _TrialState) -> None:
        if (miss := state.miss) is None:
            return
        weak = miss.flaw is Flaw.WRONG or (state.routine and miss.flaw is Flaw.LOOP)
        if self._is_failure(trial, state, miss):
            found.missed = f"it used to pass with {trial}; now: {miss.detail}"
            found.only_deep = True
            found.request_ruled_out = "a request of the same shape used to pass"
        elif self._lost_tools(trial, miss) or miss.flaw is Flaw.HANG:
            if not self._counts(trial, state, miss):
                found.incurable.add(Warn.TOOLS)
            found.warnings[Warn.TOOLS] = f"it used to make a small tool call; now: {miss.detail}"
        elif weak or (trial == TOOL_CALL and miss.flaw in _NO_CALL):
            found.advice.append(f"it does not pass with {trial}: {miss.detail}")
        else:
            words = {Flaw.CRASH: "the server broke off or hung", Flaw.ONCE: "one reply was garbage"}
            what = words.get(miss.flaw, "it fails")
            found.warnings.setdefault(
                Warn.DEEP, f"a short request works, but {what} with {trial}: {miss.detail}"
            )

    def _smallest_missed(self, depth: Depth) -> float:
        """A wrong answer is left out: it says nothing of garbage at its size."""
        missed = (t for t, s in self._trials.items() if s.miss and s.miss.flaw is not Flaw.WRONG)
        return min((trial.size for trial in missed if trial.depth is depth), default=math.inf)

    def _harmful(self, depth: Depth, now: float) -> float:
        """The smallest size that has lately harmed the server."""
        size, at = self._harmed.get(depth, (0, -math.inf))
        return size if now - at < HARMFUL_S else math.inf

    def _mark_harmful(self, trial: Trial, state: _TrialState, now: float) -> None:
        state.harmful = True
        if trial.size <= self._harmful(trial.depth, now):
            self._harmed[trial.depth] = trial.size, now
        if state.proof is Proof.SOUND:
            self._long_prompt_too_much()
        elif trial == TOOL_CALL and self._tools_by_default:
            self.harms.add(Harm.TOOL_CALL)

    def _long_prompt_too_much(self) -> None:
        if self._long_prompt and Harm.LONG_PROMPT not in self.harms:
            self.harms.add(Harm.LONG_PROMPT)
            self._long_prompt.too_much()


def shaped_trials(shape: RequestShape, context: int | None) -> Iterator[Trial]:
    """The trials for a request's shape, each no larger than that request.

    The server has answered it, whereas a larger one might kill it.
    """
    return _trials_within(shape, context, SHAPED_PROMPT_SHARE)


def _trials_within(
    shape: RequestShape, context: int | None, prompt_share: float
) -> Iterator[Trial]:
    sizes = {
        Depth.RECALL: int(prompt_share * shape.prompt_tokens),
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
    return trial.depth in {Depth.PARALLEL, Depth.TOOLS} or trial.size + MARGIN_TOKENS <= context


def _can_forget(state: _TrialState, now: float) -> bool:
    """Whether a trial that probed chose is finished with: it passed, expired or shows no more."""
    if state.chosen_at is None:
        return False
    if state.harmful:
        return now >= state.due
    if state.miss:
        return state.miss.flaw is Flaw.WRONG and now >= state.due
    return state.due > -math.inf or now > state.chosen_at + SHAPED_WAIT_S
