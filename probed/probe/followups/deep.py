"""Deep probes: when each is sent, and whether a miss is a failure, a warning or only advice."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random

from probed.config.settings import Target
from probed.model.probes import Warn
from probed.model.traffic import RequestShape
from probed.probe.followups.asking import Asker
from probed.probe.followups.options import NoEvidence
from probed.probe.followups.speed import Idle
from probed.probe.followups.trials import Depth, Flaw, Miss, Trial, run_trial
from probed.probe.verdict import Observation

Passes = Mapping[str, int]  # in a row while healthy, by a trial's key

PASSES = 3  # before a wrong answer or a loop counts; other garbage counts after one
MARGIN_TOKENS = 512  # of context, for the template and the rest of the exchange

# For probes shaped after a bad reply, which any user can bring about.
SHAPED_SIZES = {Depth.RECALL: (256, 32_768), Depth.LONG_REPLY: (64, 2048), Depth.PARALLEL: (2, 16)}
SHAPED_GAP_S = 300.0
SHAPED_WAIT_S = 600.0  # for an idle moment
SHAPED_EAGER_S = 60.0  # of that wait, in which rounds come sooner
PASSES_MAX = 64


@dataclass(slots=True)
class _Standing:
    """Of one trial."""

    shaped_at: float | None = None  # None: the config asks for it
    due: float = -math.inf
    miss: Miss | None = None  # the latest finding
    harmful: bool = False  # the server failed, crashed or fell silent on it


class DeepProbes:
    def __init__(self, target: Target, rng: Random) -> None:
        self._every_s, self._rng = target.deep_interval, rng
        sizes = {depth: getattr(target, depth) for depth in Depth if self._every_s}
        self._trials = {Trial(depth, size): _Standing() for depth, size in sizes.items() if size}
        self._shaped_at = -math.inf
        self._harmful: dict[Depth, int] = {}  # the least such size, never again sent unasked

    def new_run(self, *, ours: bool) -> None:
        """A miss stands until it is seen to pass. What may have ended the last run must wait."""
        for standing in self._trials.values():
            if not standing.harmful and (standing.miss or not ours):
                standing.due = -math.inf

    def follow(self, shape: RequestShape, context: int | None, now: float) -> bool:
        """A real request of this shape got a bad reply. Returns whether that made a trial due."""
        if not self._every_s or now < self._shaped_at + SHAPED_GAP_S:
            return False
        for trial in shaped_trials(shape, context):
            known = [t.size for t, s in self._trials.items() if t.depth is trial.depth and s.miss]
            if trial.size < min([*known, self._harmful.get(trial.depth, math.inf)]):
                self._trials.setdefault(trial, _Standing(now)).due = -math.inf
                self._shaped_at = now
        return self._shaped_at == now

    def eager(self, now: float) -> bool:
        """Whether a bad reply has just asked for a trial that is still to be sent."""
        waits = any(standing.due == -math.inf for standing in self._trials.values())
        return waits and now < self._shaped_at + SHAPED_EAGER_S

    async def run(
        self,
        found: Observation,
        asker: Asker,
        context: int | None,
        passes: Passes,
        idle: Idle,
        now: float,
    ) -> Passes:
        """Send those that are due, and add what stands to `found`. Returns the new `passes`."""
        passes = dict(passes)
        self._trials = {t: s for t, s in self._trials.items() if not _is_over(s, now)}
        for trial, standing in list(self._trials.items()):
            if context and not _fits(trial, context):
                # Ollama would cut the prompt without a word, and the model would seem to forget.
                found.advice.append(f"lower {trial.depth}: the context holds {context} tokens")
                continue
            proof = _proof(passes, trial)
            confirming = _counts(standing.miss, proof)
            trusted = proof > 0 or Warn.DRIFT not in found.warnings
            if confirming or (now >= standing.due and trusted and await idle()):
                try:
                    await self._ask(trial, standing, asker, passes, now)
                except NoEvidence as reason:
                    self._unanswered(found, trial, standing, reason, confirming, now)
            if not found.unsettled:
                _tell(found, trial, standing.miss, _proof(passes, trial))
            if not found.passed:
                break
        return dict(list(passes.items())[-PASSES_MAX:])

    async def _ask(
        self, trial: Trial, standing: _Standing, asker: Asker, passes: dict[str, int], now: float
    ) -> None:
        # A sound essay may hold four of one character, which `strict` would not allow.
        asker = replace(asker, deep=True, target=replace(asker.target, strict=False))
        proof = _proof(passes, trial)
        miss = first = await run_trial(trial, asker, self._rng)
        told = first and (first.flaw is not Flaw.WRONG or _counts(first, proof))
        if first and told and first.flaw is not Flaw.CRASH:
            try:
                miss = await run_trial(trial, asker, self._rng)  # one miss may be chance
            except NoEvidence as reason:
                miss = first.then(reason)
        standing.harmful = False
        standing.miss, standing.due = miss, now + self._every_s
        if miss is None:
            passes[trial.key] = min(passes.get(trial.key, 0) + 1, PASSES)
            if standing.shaped_at is None and passes[trial.key] < PASSES:
                standing.due = now
        elif not _counts(miss, proof):
            passes.pop(trial.key, None)
            if miss.flaw in {Flaw.ERROR, Flaw.CRASH}:
                self._did_harm(trial, standing)

    def _unanswered(
        self,
        found: Observation,
        trial: Trial,
        standing: _Standing,
        reason: NoEvidence,
        confirming: bool,
        now: float,
    ) -> None:
        if confirming and reason.silent and standing.harmful:
            standing.miss, standing.due = Miss(Flaw.CRASH, str(reason)), now + self._every_s
        elif confirming:
            found.unsettled = f"it failed on {trial}, and the next try got no answer: {reason}"
        else:
            found.advice.append(f"the deep probe with {trial} got no answer: {reason}")
            standing.due = now + self._every_s
        if reason.silent:
            self._did_harm(trial, standing)

    def _did_harm(self, trial: Trial, standing: _Standing) -> None:
        standing.harmful = True
        self._harmful[trial.depth] = min(trial.size, self._harmful.get(trial.depth, trial.size))


def shaped_trials(shape: RequestShape, context: int | None) -> Iterator[Trial]:
    """Sizes are powers of two, so that one pass speaks for later requests of about that size."""
    sizes = {
        Depth.RECALL: shape.prompt_tokens,
        Depth.LONG_REPLY: shape.reply_tokens,
        Depth.PARALLEL: shape.parallel,
    }
    for depth, (least, most) in SHAPED_SIZES.items():
        if context and depth is not Depth.PARALLEL:
            most = min(most, context - MARGIN_TOKENS)
        if min(sizes[depth], most) >= least:
            yield Trial(depth, min(1 << (sizes[depth] - 1).bit_length(), most))


def _fits(trial: Trial, context: int) -> bool:
    return trial.depth is Depth.PARALLEL or trial.size + MARGIN_TOKENS <= context


def _proof(passes: Passes, trial: Trial) -> int:
    """A pass also speaks for every smaller size."""
    sizes = {key: int(key.partition(":")[2]) for key in passes if key.startswith(trial.depth)}
    return max((passes[key] for key, size in sizes.items() if size >= trial.size), default=0)


def _counts(miss: Miss | None, proof: int) -> bool:
    """A crash shows by itself, and confirming it would cause another."""
    if miss is None or miss.flaw is Flaw.CRASH:
        return False
    return proof >= (PASSES if miss.flaw in {Flaw.WRONG, Flaw.LOOP} else 1)


def _is_over(standing: _Standing, now: float) -> bool:
    """A shaped trial is repeated only while it has something to tell."""
    if standing.shaped_at is None:
        return False
    if standing.harmful:
        return now >= standing.due
    if standing.miss:
        return standing.miss.flaw is Flaw.WRONG and now >= standing.due
    return standing.due > -math.inf or now > standing.shaped_at + SHAPED_WAIT_S


def _tell(found: Observation, trial: Trial, miss: Miss | None, proof: int) -> None:
    if miss is None:
        return
    if _counts(miss, proof):
        found.missed = f"it used to pass with {trial}; now: {miss.detail}"
        found.only_deep, found.request_ruled_out = True, "a request of the same shape used to pass"
    elif miss.flaw is Flaw.WRONG:
        found.advice.append(f"it does not pass with {trial}: {miss.detail}")
    else:
        words = "the server broke off or hung" if miss.flaw is Flaw.CRASH else "it fails"
        found.warnings.setdefault(
            Warn.DEEP, f"the greeting is sound, but {words} with {trial}: {miss.detail}"
        )
