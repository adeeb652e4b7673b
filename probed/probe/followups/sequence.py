"""Which requests one probe of a model makes, and what is learned from them."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import replace
from random import Random

from probed.config.settings import Target
from probed.model import Cause, Json, Warn
from probed.probe.baseline import SAMPLES, Baseline, Fingerprint, learn
from probed.probe.followups.asking import Asker
from probed.probe.followups.extras import JsonCheck, RecallCheck
from probed.probe.followups.options import NoEvidence, SecondOpinion, Send, loop_advice
from probed.probe.followups.questions import EXAMINE_EVERY_S, Quiz
from probed.probe.followups.speed import Idle, SpeedCheck, cpu_fallback
from probed.probe.learned import Learned
from probed.probe.verdict import Observation, assess, assess_embedding, exemplary
from probed.recovery.state import Run
from probed.servers.base import Ask, Model, Reply

OPINIONS_AGAIN_S = 3600  # after all second opinions failed, unless the server starts anew first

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
        self._recall = RecallCheck(rng)
        self._json = JsonCheck()

    def notice(self, run: Run) -> None:
        """Evidence belongs to one run of the server."""
        if run.id in ("", self.record.start):
            return
        self.record = self.record.after(run)
        self._samples.clear()
        self._opinions_at.clear()
        self._verify_at = -math.inf
        if run.ours:
            # What failed stays failed until it is seen to pass, since that confirms the cure.
            self._quiz.hurry()
            self._recall.hurry()
            self._speed.hurry()
        else:
            self._quiz, self._recall = Quiz(self._rng), RecallCheck(self._rng)
            self._speed = SpeedCheck()

    async def embed(self, send: Send, model: Model) -> Observation:
        ask = Ask(prompt=self._target.prompt, max_tokens=0, extra_body=self._target.extra_body)
        found = Observation(assess_embedding(await send(ask)))
        if found.passed:
            self._compare(found, model)
            if not self.record.current and (new := self._learn(found.greeting.reply, model)):
                self._keep(new)
        return found

    async def chat(self, send: Send, model: Model, idle: Idle, now: float) -> Observation:
        found = await self._greet(send, now)
        if not found.passed:
            return found
        target = self._target
        asker = Asker(send, target, self.record.style, found.greeting.reply)
        self._compare(found, model)
        if Warn.DRIFT in found.warnings:
            await self._question(found, asker, now)
        elif exemplary(asker.hello, target.prompt):
            await self._learn_from(found, asker, model, now)
        if found.passed and (baseline := self.record.baseline):
            slow = await self._speed.observe(asker, baseline, idle, now)
            found.warnings |= {Warn.SLOW: slow} if slow else {}
        if found.passed and target.recall_tokens:
            context, passes = model.context_length, self.record.recalls
            passes = await self._recall.run(found, asker, context, passes, now)
            self.record = replace(self.record, recalls=passes)
        if found.passed and target.json_probe:
            await self._json.run(found, asker, now)
        return found

    async def _greet(self, send: Send, now: float) -> Observation:
        """The probe itself, and second opinions where the way of asking may be to blame."""
        target, record = self._target, self.record
        first = assess(await send(record.style.ask(target, target.prompt)), target.prompt, target)
        opinion = SecondOpinion(send, target, first, record.style)
        unanswered = None
        if first.cause and now >= self._opinions_at.get(first.cause, -math.inf):
            try:
                await opinion.seek(
                    options=not record.style_passed, sampling=not record.passed_greedy
                )
                self._opinions_at[first.cause] = now + OPINIONS_AGAIN_S
            except NoEvidence as reason:
                unanswered = reason
        if opinion.style != record.style:
            self.record = record.styled(opinion.style)
            self._samples.clear()

        found = Observation(opinion.assessed)
        if found.passed:
            self._passed(found)
        elif found.greeting.hidden and unanswered:
            found.unsettled = f"the reply is empty, perhaps through hidden reasoning; {unanswered}"
        elif found.greeting.hidden:
            found.advice.append("if this model thinks out of sight, raise max_tokens")
        else:
            found.advice.append(loop_advice(found.greeting))
        return found

    def _passed(self, found: Observation) -> None:
        self._opinions_at.clear()
        if not self.record.style_passed and exemplary(found.greeting.reply, self._target.prompt):
            self.record = self.record.passed()
        if (style := self.record.style).why:
            found.warnings[Warn.SAMPLING_LOOP] = style.why
            found.advice.append(style.advice)

    def _compare(self, found: Observation, model: Model) -> None:
        record = self.record
        if record.baseline and (warning := cpu_fallback(record.baseline, model.vram_share)):
            found.warnings[Warn.CPU_FALLBACK] = warning
        if baseline := record.current:
            seen = Fingerprint.of(found.greeting.reply)
            found.drift, warning = baseline.drift(seen, self._target.drift_threshold)
            if warning:
                found.warnings[Warn.DRIFT] = warning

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


def _warm(extra_body: Json) -> bool:
    """Whether the operator raised the temperature, in OpenAI's dialect or in Ollama's."""
    options = extra_body.get("options")
    return bool(extra_body.get("temperature")) or (isinstance(options, dict) and _warm(options))
