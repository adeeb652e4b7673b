"""Which requests one probe of a model makes, and what is learned from them."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random

from probed.config.settings import Target
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.model.units import Run
from probed.probe.assess import assess_embedding, assess_ranking, fit_for_baseline, surely_garbage
from probed.probe.baseline import SAMPLES, Baseline, Fingerprint, learn
from probed.probe.followups.deep import DeepProbes
from probed.probe.followups.greeting import Greeter
from probed.probe.followups.options import Asker, GaveWay, NoEvidence, Send, ShortFollowUps
from probed.probe.followups.questions import EXAMINE_EVERY_S, JsonCheck, Quiz
from probed.probe.followups.speed import Idle, SpeedCheck, TimedReply, cpu_fallback
from probed.probe.followups.waits import EARLY_SHARE, Harm, has_recurred
from probed.probe.learned import Learned
from probed.probe.verdict import Observation
from probed.servers.base import Ask, ProbeReply

# A stream is cut for garbage only after this much text and time. A quick reply is read whole.
EARLY_CHARS, EARLY_S = 12, 0.1
LEARNING_MIN_S = 1.0

RERANK_QUERY = "What is the capital of France?"
PASSAGES = ("Bananas are yellow and grow in bunches.", "Paris is the capital of France.")

RELOADS_PROBLEM = "a probe makes the server reload this model, so probed seldom asks it"
RELOADS_FIX = (
    "give `extra_body` the load options that its clients send, such as {options: {num_thread: 4}}"
)
RELOADS = f"{RELOADS_PROBLEM}; {RELOADS_FIX}"


class ProbeSequence:
    """Probes one model. `record` is stored; the other fields only pace the follow-up requests."""

    def __init__(self, target: Target, record: Learned, rng: Random) -> None:
        self.record = record
        self._target = target
        self._rng = rng
        self._samples: deque[ProbeReply] = deque(maxlen=SAMPLES)
        self._greeter = Greeter(target)
        self._verify_at = -math.inf
        self._quiz = Quiz(rng)
        self._speed = SpeedCheck()
        self._timed_reply = TimedReply()
        self.deep = DeepProbes(target, rng)
        self._json = JsonCheck()
        self._short_follow_ups = ShortFollowUps()
        self.suspected = False  # a user has got garbage since the last probe

    def set_run(self, run: Run) -> None:
        """If the server has restarted, drop the evidence that belonged to its previous run."""
        if run.id in ("", self.record.start):
            return
        if self.record.start:
            self._timed_reply.new_run()
        self.record = self.record.after(run)
        self.deep.new_run(ours=run.by_probed)
        self._samples.clear()
        self._greeter.new_run()
        self._verify_at = -math.inf
        if run.by_probed:
            # Keep the failures and test them again at once: a pass confirms the cure.
            self._quiz.make_due()
            self._speed.make_due()
        else:
            self._quiz, self._speed = Quiz(self._rng), SpeedCheck()

    def record_hang(self, *, confirmed: bool) -> None:
        """The last probe got no answer. `confirmed`: signals show that it was not just busy."""
        self._greeter.record_hang(self.record, confirmed=confirmed)

    def may_risk_reload(self) -> bool:
        """Whether it is time to ask a model again that a probe has reloaded."""
        self.record = self.record.with_waits(wall := time.time())
        return self.record.may_try(Harm.RELOADS, wall, EARLY_SHARE if self.suspected else 1)

    async def embed(self, send: Send, model: Model) -> Observation:
        ask = Ask(prompt=self._target.prompt, max_tokens=0, extra_body=self._target.extra_body)
        found = Observation(assess_embedding(await send(ask)))
        found.request_ruled_out = "a request for an embedding has no options"
        if not self._reloaded(found) and found.passed:
            self.record = self.record.passed()
            self._compare_with_baseline(found, model)
            learns = not (self.record.current or self._below_requirements(found))
            if learns and (new := self._add_sample(found.greeting.reply, model)):
                self._adopt_baseline(new)
        return found

    async def rerank(self, send: Send, model: Model) -> Observation:
        extra_body = self._target.extra_body
        ask = Ask(prompt=RERANK_QUERY, passages=PASSAGES, max_tokens=0, extra_body=extra_body)
        found = Observation(assess_ranking(await send(ask)))
        found.request_ruled_out = "a request for a ranking has no options"
        if found.passed:
            self.record = self.record.passed()
        elif found.greeting.cause is Cause.WRONG_ANSWER and not self.record.ever_passed:
            found.settings_problem = (
                f"it {found.greeting.detail}, and has never ranked them rightly"
            )
            found.advice.append("check that the model is a reranker, converted with its head")
        return found

    async def chat(
        self,
        send: Send,
        model: Model,
        idle: Idle,
        now: float,
        *,
        undisturbing: bool = False,
        tools: bool = False,
    ) -> Observation:
        """Greet the model, and if that passes, send whichever follow-up requests are due.

        `undisturbing`: a long prompt would evict nothing in use, and keep no model loaded.
        `tools`: its users call tools, and one more short request would cost them nothing.
        """
        send = partial(self._send_stopping_at_garbage, send)
        if plain := await self._greeter.after_hang(send, self.record):
            self._reloaded(found := self._update(*plain))
            return found
        found = await self._greet(send, now)
        if self._reloaded(found) or not found.passed:
            return found
        await self._retry_options(found, send, idle)
        if found.again:
            return found
        target, send = self._target, self._short_follow_ups.sender(send, now)
        asker = Asker(send, target, self.record.style, found.greeting.reply)
        self._compare_with_baseline(found, model)
        baseline = await self._timed_reply.run(asker, self.record.baseline, idle, now)
        self.record = replace(self.record, baseline=baseline)

        if Warn.DRIFT in found.warnings:
            await self._examine(found, asker, now)
        elif fit_for_baseline(asker.hello, target.prompt) and not self._below_requirements(found):
            before, brief = self.record, partial(self._send_with_deadline, send, asker.hello)
            learner = replace(asker, send=brief, replies=[])
            with suppress(GaveWay):
                await self._learn_from(found, learner, model, now)
            if learner.saw_fault and not (again := await self._greet(send, now)).passed:
                # The model broke during this probe, so what it just taught is worthless.
                self.record = replace(
                    self.record, calibration=before.calibration, baseline=before.baseline
                )
                return again
            spent_s = learner.spent_s
            found.again = spent_s > 0 and spent_s + asker.hello.total_s > 0.9 * target.interval

        slow = self._timed_reply.warning
        if found.passed and (baseline := self.record.baseline):
            raised = self._speed.raise_baseline(baseline, asker.hello)
            self.record = replace(self.record, baseline=raised)
            slow = await self._speed.observe(asker, baseline, idle, now) or slow
        if slow:
            found.warnings[Warn.SLOW] = slow
        if found.passed:
            await self._probe_deeply(found, asker, model, idle, now, undisturbing, tools)
        if found.passed and target.json_probe:
            found.schema_problem = await self._json.problem(asker, now)
        return found

    async def _probe_deeply(
        self,
        found: Observation,
        asker: Asker,
        model: Model,
        idle: Idle,
        now: float,
        undisturbing: bool,
        tools: bool,
    ) -> None:
        offers = {Harm.LONG_PROMPT: undisturbing, Harm.TOOL_CALL: tools}
        allowed = {h for h, free in offers.items() if free and self.record.may_try(h, time.time())}
        if self.record.leaks:
            allowed.clear()  # what it adds after its turn would pass for garbage
        deep, passes = self.deep, self.record.deep_passes
        deep.made_tool_call = self.record.made_tool_call
        passes = await deep.run(found, asker, model.context_length, passes, idle, now, allowed)
        self.record = replace(self.record, deep_passes=passes, made_tool_call=deep.made_tool_call)
        for harm in deep.harms:
            self.record = self.record.harmed(harm, time.time())

    async def _retry_options(self, found: Observation, send: Send, idle: Idle) -> None:
        """Try the options that were dropped, if it is time. The next probe then follows at once."""
        record = self.record = self.record.with_waits(wall := time.time())
        if not (record.style.lacks_options and record.may_try(Harm.OPTIONS, wall)):
            return
        # They may crash it, so wait for an idle moment. Only a first mishap may have been chance,
        # so only then is a server that is never idle asked too.
        crashes = record.fragile and has_recurred(Harm.OPTIONS, record.waits[Harm.OPTIONS])
        if (not crashes and record.may_try(Harm.OPTIONS, wall, share=2)) or await idle():
            self.record = record.harmed(Harm.OPTIONS, wall)  # also if this probe is abandoned
            if restored := await self._greeter.retry_options(send, record):
                self._update(found, restored)
            found.again = True

    async def _send_stopping_at_garbage(self, send: Send, ask: Ask) -> ProbeReply:
        """Send, and hang up on certain garbage if these options have passed before."""
        usual = self.record.baseline.fingerprint.text if self.record.baseline else ""
        check_at = EARLY_CHARS

        def enough(so_far: ProbeReply) -> bool:
            nonlocal check_at
            said = so_far.text or so_far.reasoning
            if len(said) < check_at or so_far.total_s - (so_far.first_token_s or 0) < EARLY_S:
                return False
            check_at = len(said) * 5 // 4
            return not usual.startswith(said) and surely_garbage(so_far, ask.prompt, self._target)

        return await send(replace(ask, enough=enough) if self.record.style_passed else ask)

    async def _send_with_deadline(self, send: Send, hello: ProbeReply, ask: Ask) -> ProbeReply:
        """Send a calibration request, and give up on it once it would delay the next probe."""
        usual_s = hello.total_s + ask.max_tokens / (hello.tokens_per_s or math.inf)
        wait_s = max(self._target.interval - hello.total_s, 2 * usual_s, LEARNING_MIN_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                return await send(ask)
        return ProbeReply(
            request={}, total_s=wait_s, fault=Fault(Cause.TIMEOUT, "the next probe is due")
        )

    async def _greet(self, send: Send, now: float) -> Observation:
        return self._update(*await self._greeter.greet(send, self.record, now))

    def _update(self, found: Observation, record: Learned) -> Observation:
        if record.style != self.record.style:
            self._samples.clear()
        if record.style.lacks_options and not self.record.style.lacks_options:
            record = record.harmed(Harm.OPTIONS, time.time())
        self.record = record
        return found

    def _reloaded(self, found: Observation) -> bool:
        """Note whether the probe made the server reload the model. If so, send nothing more."""
        reply, wall, self.suspected = found.greeting.reply, time.time(), False
        if reply.reloaded:
            self.record = replace(self.record, reloads=True).harmed(Harm.RELOADS, wall)
            found.warnings[Warn.PROBE_RELOADS] = RELOADS_PROBLEM
        elif not reply.fault and self.record.may_try(Harm.RELOADS, wall, EARLY_SHARE):
            self.record = replace(self.record, reloads=False)
        return reply.reloaded

    def _compare_with_baseline(self, found: Observation, model: Model) -> None:
        record, target = self.record, self._target
        if warning := cpu_fallback(record.baseline, model.vram_share, required=target.require_gpu):
            found.warnings[Warn.CPU_FALLBACK] = warning
        if baseline := record.current:
            seen = Fingerprint.of(found.greeting.reply)
            found.drift, warning = baseline.drift(seen, self._target.drift_threshold)
            if warning:
                found.warnings[Warn.DRIFT] = warning

    def _below_requirements(self, found: Observation) -> bool:
        """Whether it misses `require_gpu` or `min_tokens_per_s`, and so must set no baseline."""
        on_cpu = self._target.require_gpu and Warn.CPU_FALLBACK in found.warnings
        return on_cpu or self._timed_reply.below_minimum

    async def _examine(self, found: Observation, asker: Asker, now: float) -> None:
        """Question a model that drifts. The answers decide its verdict, so none is optional."""
        try:
            await self._quiz.examine(replace(asker, optional=False), self.record.calibration, now)
        except NoEvidence as reason:
            if self._quiz.failure:
                found.unsettled = f"it still drifts, and a question got no answer: {reason}"
            return
        if self._quiz.failure:
            found.missed = f"{found.warnings[Warn.DRIFT]}; it {self._quiz.failure}"

    async def _learn_from(self, found: Observation, asker: Asker, model: Model, now: float) -> None:
        """Learn from a model that shows no sign of a fault."""
        if baseline := self.record.current:
            baseline = await self._speed.calibrate(asker, baseline, now)
            calibration = await self._quiz.calibrate(asker, self.record.calibration, now)
            self.record = replace(self.record, baseline=baseline, calibration=calibration)
        elif new := self._add_sample(asker.hello, model):
            await self._verify_baseline(found, asker, new, now)
        elif len(self._samples) == SAMPLES:
            found.advice.append("no baseline yet: its replies differ by more than drift_threshold")

    def _add_sample(self, reply: ProbeReply, model: Model) -> Baseline | None:
        self._samples.append(reply)
        return learn(
            self._samples,
            threshold=self._target.drift_threshold,
            sampled=self.record.style.temperature > 0 or _sets_temperature(self._target.extra_body),
            vram_share=model.vram_share,
        )

    async def _verify_baseline(
        self, found: Observation, asker: Asker, new: Baseline, now: float
    ) -> None:
        """Adopt `new`, unless it differs from the old one and the model fails its questions."""
        old, threshold = self.record.baseline, self._target.drift_threshold
        distance, changed = old.drift(new.fingerprint, threshold) if old else (None, "")
        if not changed:
            self._adopt_baseline(new)
            return
        if now >= self._verify_at:
            self._quiz.make_due()
            try:
                await self._quiz.examine(asker, self.record.calibration, now)
            except GaveWay:
                pass
            except NoEvidence:
                self._verify_at = now + EXAMINE_EVERY_S
            else:
                self._verify_at = now + EXAMINE_EVERY_S
                if not self._quiz.failure:
                    # The server's flags may have changed, so calibrate the questions anew.
                    self.record = replace(self.record, calibration={})
                    self._adopt_baseline(new)
                    return
        if self._quiz.failure:
            # Only a warning: the operator may have meant it, and a restart would change nothing.
            found.drift = distance
            found.warnings[Warn.DRIFT] = f"since its start, {changed}; it {self._quiz.failure}"

    def _adopt_baseline(self, new: Baseline) -> None:
        self.record = self.record.learned(new)
        self._samples.clear()
        self._quiz = Quiz(self._rng)


def _sets_temperature(extra_body: Json) -> bool:
    """Whether the operator raised the temperature, in OpenAI's dialect or in Ollama's."""
    options = extra_body.get("options")
    return bool(extra_body.get("temperature")) or (
        isinstance(options, dict) and _sets_temperature(options)
    )
