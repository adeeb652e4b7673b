"""Which requests one probe of a model makes, and what is learned from them."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random

from probed.config.settings import Target
from probed.model import Cause, Fault, Json, Warn
from probed.probe.baseline import SAMPLES, Baseline, Fingerprint, learn
from probed.probe.followups.asking import Asker
from probed.probe.followups.deep import DeepProbes
from probed.probe.followups.extras import JsonCheck
from probed.probe.followups.options import (
    NoEvidence,
    RequestOptions,
    SecondOpinion,
    Send,
    loop_advice,
)
from probed.probe.followups.questions import EXAMINE_EVERY_S, Quiz
from probed.probe.followups.speed import Idle, SpeedCheck, TimedReply, cpu_fallback
from probed.probe.learned import Learned
from probed.probe.verdict import (
    Assessment,
    Observation,
    assess,
    assess_embedding,
    assess_ranking,
    before_leak,
    exemplary,
    surely_garbage,
)
from probed.recovery.state import Run
from probed.servers.base import Ask, Model, Reply
from probed.text import quote

OPINIONS_AGAIN_S = 3600  # after all second opinions failed, unless the server starts anew first
INCONCLUSIVE_MAX = 2  # empty replies in a row whose retry got no answer
EARLY_CHARS, EARLY_S = 12, 0.1  # less is no sure sign, and a quick reply is worth reading whole
LEARNING_MIN_S = 1.0
HIDDEN_AGAIN_S = 300  # after a model that never passed gave no answer to more tokens

RERANK_QUERY = "What is the capital of France?"
PASSAGES = ("Bananas are yellow and grow in bunches.", "Paris is the capital of France.")

RELOADS = (
    "a probe makes the server reload this model, so probed no longer asks it; give `extra_body` "
    "the load options that its clients send, such as {options: {num_thread: 4}}, or run "
    "`probed rebaseline` if they send none"
)
_LEAKS = "it replies soundly, then leaks turn markers and further turns"
_KEPT_PLAIN = (
    "probed now asks without logprobs or a thinking switch, since the server broke on a request "
    "with them; `probed rebaseline` tries them again"
)
_GPU_UNSEEN = (
    "`require_gpu` cannot be checked, as this server does not say where its model runs; "
    "set `min_tokens_per_s`"
)
_IF_INTENDED = "if the change is intended, run `probed rebaseline`"


class ProbeSequence:
    """`record` is what lasts. The rest paces the follow-up requests."""

    def __init__(self, target: Target, record: Learned, rng: Random) -> None:
        self.record = record
        self._target = target
        self._rng = rng
        self._samples: deque[Reply] = deque(maxlen=SAMPLES)
        self._opinions_at: dict[Cause, float] = {}
        self._verify_at = -math.inf
        self._quiz = Quiz(rng)
        self._speed = SpeedCheck()
        self._timed = TimedReply()
        self.deep = DeepProbes(target, rng)
        self._json = JsonCheck()
        self._hung = False  # at the last probe
        self._hung_in = ""  # the run in which that began, unless it may have been busy
        self._inconclusive = 0  # probes in a row
        self._plain_cures = 0  # hangs in a row that a plain request did not share

    def notice(self, run: Run) -> None:
        """Evidence belongs to one run of the server."""
        if run.id in ("", self.record.start):
            return
        if self.record.start:
            self._timed.new_run()
        self.record = self.record.after(run)
        self.deep.new_run(ours=run.ours)
        self._samples.clear()
        self._opinions_at.clear()
        self._verify_at = -math.inf
        if run.ours:
            # What failed stays failed until it is seen to pass, since that confirms the cure.
            self._quiz.hurry()
            self._speed.hurry()
        else:
            self._quiz, self._speed = Quiz(self._rng), SpeedCheck()

    def hung(self, *, proven: bool) -> None:
        """The latest probe got no answer, and no sign of work explains that."""
        self._hung = True
        self._hung_in = self._hung_in or (self.record.start or "?" if proven else "")

    async def embed(self, send: Send, model: Model) -> Observation:
        ask = Ask(prompt=self._target.prompt, max_tokens=0, extra_body=self._target.extra_body)
        found = Observation(assess_embedding(await send(ask)))
        found.fairness = "a request for an embedding has no options"
        if not self._reloaded(found) and found.passed:
            self.record = self.record.passed()
            self._compare(found, model)
            learns = not (self.record.current or self._falls_short(found))
            if learns and (new := self._learn(found.greeting.reply, model)):
                self._keep(new)
        return found

    async def rerank(self, send: Send, model: Model) -> Observation:
        extra_body = self._target.extra_body
        ask = Ask(prompt=RERANK_QUERY, passages=PASSAGES, max_tokens=0, extra_body=extra_body)
        found = Observation(assess_ranking(await send(ask)))
        found.fairness = "a request for a ranking has no options"
        if found.passed:
            self.record = self.record.passed()
        elif found.greeting.cause is Cause.WRONG_ANSWER and not self.record.ever_passed:
            found.misfit = f"it {found.greeting.detail}, and has never ranked them rightly"
            found.advice.append("check that the model is a reranker, converted with its head")
        return found

    async def chat(self, send: Send, model: Model, idle: Idle, now: float) -> Observation:
        send = partial(self._send_until_sure, send)
        hung, self._hung = self._hung, False
        if hung and not self.record.style.is_plain and (trial := await self._greet_plainly(send)):
            self._reloaded(trial)
            return trial
        found = await self._greet(send, now)
        if self._reloaded(found) or not found.passed:
            return found
        target = self._target
        asker = Asker(send, target, self.record.style, found.greeting.reply)
        self._compare(found, model)
        baseline = await self._timed.run(asker, self.record.baseline, idle, now)
        self.record = replace(self.record, baseline=baseline)
        if Warn.DRIFT in found.warnings:
            await self._question(found, asker, now)
        elif exemplary(asker.hello, target.prompt) and not self._falls_short(found):
            learner, before = (
                replace(asker, send=partial(self._send_briefly, send, asker.hello), heard=[]),
                self.record,
            )
            await self._learn_from(found, learner, model, now)
            if learner.doubtful and not (again := await self._greet(send, now)).passed:
                self.record = replace(
                    self.record, calibration=before.calibration, baseline=before.baseline
                )
                return again
            spent_s = sum(each.reply.total_s for each in learner.heard)
            found.again = spent_s > 0 and spent_s + asker.hello.total_s > 0.9 * target.interval
        slow = self._timed.warning
        if found.passed and (baseline := self.record.baseline):
            self.record = replace(self.record, baseline=self._speed.risen(baseline, asker.hello))
            slow = await self._speed.observe(asker, baseline, idle, now) or slow
        found.warnings |= {Warn.SLOW: slow} if slow else {}
        if found.passed:
            context, passes = model.context_length, self.record.deep_passes
            passes = await self.deep.run(found, asker, context, passes, idle, now)
            self.record = replace(self.record, deep_passes=passes)
        if found.passed and target.json_probe:
            await self._json.run(found, asker, now)
        return found

    async def _send_until_sure(self, send: Send, ask: Ask) -> Reply:
        """Stop reading garbage, from a model that is known to take this request."""
        usual = self.record.baseline.fingerprint.text if self.record.baseline else ""
        look_at = EARLY_CHARS

        def enough(so_far: Reply) -> bool:
            nonlocal look_at
            said = so_far.text or so_far.reasoning
            if len(said) < look_at or so_far.total_s - (so_far.first_token_s or 0) < EARLY_S:
                return False
            look_at = len(said) * 5 // 4
            return not usual.startswith(said) and surely_garbage(so_far, ask.prompt, self._target)

        return await send(replace(ask, enough=enough) if self.record.style_passed else ask)

    async def _send_briefly(self, send: Send, hello: Reply, ask: Ask) -> Reply:
        """Learning must not hold up the next probe for longer than a healthy answer takes."""
        usual_s = hello.total_s + ask.max_tokens / (hello.tokens_per_s or math.inf)
        wait_s = max(self._target.interval - hello.total_s, 2 * usual_s, LEARNING_MIN_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                return await send(ask)
        return Reply(
            request={}, total_s=wait_s, fault=Fault(Cause.TIMEOUT, "the next probe is due")
        )

    async def _greet_plainly(self, send: Send) -> Observation | None:
        """After a hang, which an option may have caused. None: this reply settles nothing."""
        style = self.record.style
        reply = await send(style.plain().ask(self._target, self._target.prompt))
        found = Observation(assess(reply, self._target.prompt, self._target))
        found.fairness = "the plainest request failed too"
        if found.greeting.degenerate:
            return None
        if found.passed:
            # A first request is often slow, but one that took a restart to end is not just that.
            hung_in, self._hung_in = self._hung_in, ""
            wedged = not self.record.ever_passed and hung_in not in {"", self.record.start or "?"}
            self._plain_cures += bool(hung_in)
            if wedged or self._plain_cures > 1:
                self._keep_plain(replace(style.plain(), advice=_KEPT_PLAIN))
        else:
            self._hung = True  # until it has answered, probed keeps to the plain request
        return found

    async def _greet(self, send: Send, now: float) -> Observation:
        """The probe itself, and second opinions where the way of asking may be to blame."""
        target, before = self._target, self.record
        first = assess(await send(before.style.ask(target, target.prompt)), target.prompt, target)
        leak = (
            None
            if before.ever_passed and not before.leaks
            else before_leak(first, target.prompt, target)
        )
        opinion = SecondOpinion(send, target, leak or first, before.style)
        unanswered = await self._seek(opinion, now)
        if first.broke and opinion.style != before.style:
            self._keep_plain(opinion.style)
        elif opinion.style != before.style:
            self._restyle(opinion.style)
        elif first.broke and not (
            before.style_passed or before.style.is_plain or opinion.passed_since
        ):
            self._keep_plain(replace(before.style.plain(), advice=_KEPT_PLAIN))

        found = Observation(opinion.assessed, fairness=_fairness(first, before))
        if leak:
            self.record = replace(self.record, leaks=True)
            found.warnings[Warn.TEMPLATE] = f"{_LEAKS}: {quote(first.reply.text)}"
        if found.passed:
            self._passed(found)
        elif found.greeting.hidden:
            self._explain_hidden(found, unanswered, now)
        else:
            found.advice.append(loop_advice(found.greeting))
        return found

    async def _seek(self, opinion: SecondOpinion, now: float) -> NoEvidence | None:
        record, cause = self.record, opinion.assessed.cause
        if cause is None or now < self._opinions_at.get(cause, -math.inf):
            return None
        try:
            await opinion.seek(
                options=not record.style_passed,
                sampling=not record.passed_greedy,
                never_passed=not record.ever_passed,
            )
        except NoEvidence as reason:
            if opinion.assessed.hidden and not record.ever_passed:
                self._opinions_at[cause] = now + HIDDEN_AGAIN_S
            return reason
        self._opinions_at[cause] = now + OPINIONS_AGAIN_S
        return None

    def _explain_hidden(
        self, found: Observation, unanswered: NoEvidence | None, now: float
    ) -> None:
        empty = "the reply is empty, perhaps through hidden reasoning"
        if not self.record.ever_passed:
            found.misfit = f"{empty}, and this model has never passed"
            found.advice.append(
                "raise max_tokens and timeout, or switch thinking off in extra_body"
            )
        elif unanswered and self._inconclusive < INCONCLUSIVE_MAX:
            self._inconclusive += 1
            found.unsettled = f"{empty}; {unanswered}"
        else:
            if unanswered:
                self._opinions_at[Cause.EMPTY] = now + OPINIONS_AGAIN_S
            found.advice.append("if this model thinks out of sight, raise max_tokens")

    def _restyle(self, style: RequestOptions) -> None:
        self.record = self.record.styled(style)
        self._samples.clear()

    def _keep_plain(self, style: RequestOptions) -> None:
        self._restyle(style)
        self.record = replace(self.record, fragile=True)

    def _reloaded(self, found: Observation) -> bool:
        """Any further request could undo a user's load once more."""
        if found.greeting.reply.reloaded:
            self.record = replace(self.record, reloads=True)
            found.warnings[Warn.PROBE_RELOADS] = RELOADS
        return found.greeting.reply.reloaded

    def _passed(self, found: Observation) -> None:
        self._opinions_at.clear()
        self._plain_cures, self._inconclusive, self._hung_in = 0, 0, ""
        if not self.record.style_passed and exemplary(found.greeting.reply, self._target.prompt):
            self.record = self.record.passed()
        if (style := self.record.style).why:
            found.warnings[Warn.SAMPLING_LOOP] = style.why
        found.advice.append(style.advice)

    def _compare(self, found: Observation, model: Model) -> None:
        record, target = self.record, self._target
        if warning := cpu_fallback(record.baseline, model.vram_share, required=target.require_gpu):
            found.warnings[Warn.CPU_FALLBACK] = warning
        if target.require_gpu and model.vram_share is None and not target.min_tokens_per_s:
            found.advice.append(_GPU_UNSEEN)
        if baseline := record.current:
            seen = Fingerprint.of(found.greeting.reply)
            found.drift, warning = baseline.drift(seen, self._target.drift_threshold)
            if warning:
                found.warnings[Warn.DRIFT] = warning

    def _falls_short(self, found: Observation) -> bool:
        """Of what the operator expects, so that nothing is to be learned from it."""
        on_cpu = self._target.require_gpu and Warn.CPU_FALLBACK in found.warnings
        return on_cpu or self._timed.below_minimum

    async def _question(self, found: Observation, asker: Asker, now: float) -> None:
        try:
            await self._quiz.examine(asker, self.record.calibration, now)
        except NoEvidence as reason:
            if self._quiz.failure:
                found.unsettled = f"it still drifts, and a question got no answer: {reason}"
            return
        if self._quiz.failure:
            found.missed = f"{found.warnings[Warn.DRIFT]}; it {self._quiz.failure}"
        else:
            found.advice.append(_IF_INTENDED)

    async def _learn_from(self, found: Observation, asker: Asker, model: Model, now: float) -> None:
        """Learn from a model that shows no sign of a fault."""
        if baseline := self.record.current:
            baseline = await self._speed.calibrate(asker, baseline, now)
            calibration = await self._quiz.calibrate(asker, self.record.calibration, now)
            self.record = replace(self.record, baseline=baseline, calibration=calibration)
        elif new := self._learn(asker.hello, model):
            await self._verify(found, asker, new, now)
        elif len(self._samples) == SAMPLES:
            found.advice.append("no baseline yet: its replies differ by more than drift_threshold")

    def _learn(self, reply: Reply, model: Model) -> Baseline | None:
        self._samples.append(reply)
        return learn(
            self._samples,
            threshold=self._target.drift_threshold,
            sampled=self.record.style.temperature > 0 or _warm(self._target.extra_body),
            vram_share=model.vram_share,
        )

    async def _verify(self, found: Observation, asker: Asker, new: Baseline, now: float) -> None:
        """Keep `new`, unless the server came back both different and worse."""
        old, threshold = self.record.baseline, self._target.drift_threshold
        distance, changed = old.drift(new.fingerprint, threshold) if old else (None, "")
        if not changed:
            self._keep(new)
            return
        if now >= self._verify_at:
            self._verify_at = now + EXAMINE_EVERY_S
            self._quiz.hurry()
            with suppress(NoEvidence):
                await self._quiz.examine(asker, self.record.calibration, now)
                if not self._quiz.failure:
                    # What it passed under other flags proves little under these.
                    self.record = replace(self.record, calibration={})
                    self._keep(new)
                    return
        if self._quiz.failure:
            # Only a warning: the operator may have meant it, and a restart would change nothing.
            found.drift = distance
            found.warnings[Warn.DRIFT] = f"since its start, {changed}; it {self._quiz.failure}"
            found.advice.append(_IF_INTENDED)

    def _keep(self, new: Baseline) -> None:
        self.record = self.record.learned(new)
        self._samples.clear()
        self._quiz = Quiz(self._rng)


def _fairness(first: Assessment, record: Learned) -> str:
    if first.cause is Cause.REFUSED or first.cut_off:
        return "no request reached the engine"
    if record.style.is_plain:
        return "the request was of the plainest kind"
    if first.broke or (first.degenerate and not record.style_passed):
        return "a plain request did no better"
    passed = record.style_passed
    return "the same request used to pass" if passed else "no reply came that an option could spoil"


def _warm(extra_body: Json) -> bool:
    """Whether the operator raised the temperature, in OpenAI's dialect or in Ollama's."""
    options = extra_body.get("options")
    return bool(extra_body.get("temperature")) or (isinstance(options, dict) and _warm(options))
