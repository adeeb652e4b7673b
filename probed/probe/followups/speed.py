"""Right answers from the wrong hardware: the warnings `slow` and `cpu_fallback`."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace

from probed.model.probes import Warn
from probed.probe.baseline import SAMPLES, Baseline
from probed.probe.followups.asking import Asker
from probed.servers.base import ProbeReply

Idle = Callable[[], Awaitable[bool]]

TIMED_MIN_TOKENS = 8  # the speed of a shorter reply is mostly noise
TIMED_PROMPT = "Describe the sea in three sentences."
SLOW_SAMPLES = 2  # in a row, each with the server idle
TIME_AGAIN_S = 300  # after a longer reply that failed, or contradicted slow greetings
JITTER_S = 0.05  # a reply this quick shows the scheduler, not the model
VRAM_SHARE_DROP = 0.05
RISE = 1.2  # times the baseline's speed, which must then have been learned under load


def cpu_fallback(baseline: Baseline | None, share: float | None, *, required: bool) -> str:
    normal = 1.0 if required else baseline.vram_share if baseline else None
    if share is None or normal is None or normal - share <= VRAM_SHARE_DROP:
        return ""
    against = "and `require_gpu` is set" if required else f"down from {normal:.0%}"
    return f"{share:.0%} of the model is in VRAM, {against}"


def timed(reply: ProbeReply) -> float | None:
    """The reply's speed, if it is long enough to have one."""
    long_enough = (reply.completion_tokens or len(reply.tokens)) >= TIMED_MIN_TOKENS
    return reply.tokens_per_s if long_enough else None


def looks_slow(baseline: Baseline, reply: ProbeReply, factor: float) -> bool:
    if reply.tokens_per_s and baseline.tokens_per_s:
        return reply.tokens_per_s * factor < baseline.tokens_per_s
    return not reply.vector and reply.total_s > max(baseline.total_s * factor, JITTER_S)


async def time_longer_reply(asker: Asker) -> float | None:
    """Tokens per second; 0 if this reply is too short as well, None if it failed."""
    assessed = await asker.hear(TIMED_PROMPT)
    return None if assessed.reply.fault else timed(assessed.reply) or 0.0


class SpeedCheck:
    """Raises `slow` on several samples from an idle server, and drops it on one at full speed."""

    def __init__(self) -> None:
        self._warning = ""
        self._samples = 0
        self._time_at = -math.inf
        self._latest: deque[float] = deque(maxlen=SAMPLES)

    def hurry(self) -> None:
        self._time_at = -math.inf

    def risen(self, baseline: Baseline, hello: ProbeReply) -> Baseline:
        """Load only ever slows a server, so a speed that it keeps up is the true one."""
        self._latest.append(timed(hello) or 0)
        kept = min(self._latest) if len(self._latest) == SAMPLES else 0
        faster = kept > RISE * (baseline.tokens_per_s or math.inf)
        return replace(baseline, tokens_per_s=kept) if faster else baseline

    async def calibrate(self, asker: Asker, baseline: Baseline, now: float) -> Baseline:
        """Add the speed of a longer reply, once, if the greeting is too short to time."""
        hello = asker.hello
        if baseline.timed_tokens_per_s is not None or timed(hello) or now < self._time_at:
            return baseline
        if looks_slow(baseline, hello, asker.target.slow_factor):
            return baseline
        speed = await time_longer_reply(asker)
        if speed is None:
            self._time_at = now + TIME_AGAIN_S
        return replace(baseline, timed_tokens_per_s=speed)

    async def observe(self, asker: Asker, baseline: Baseline, idle: Idle, now: float) -> str:
        """The warning, or ""."""
        if not looks_slow(baseline, asker.hello, asker.target.slow_factor):
            self._warning, self._samples = "", 0
        elif not self._warning and now >= self._time_at and await idle():
            self._samples += 1
            if self._samples >= SLOW_SAMPLES:
                self._warning = await _confirm(asker, baseline)
                if not self._warning:
                    self._samples, self._time_at = 0, now + TIME_AGAIN_S
        return self._warning


async def _confirm(asker: Asker, baseline: Baseline) -> str:
    speed, normal = timed(asker.hello), baseline.tokens_per_s
    if baseline.timed_tokens_per_s:
        speed, normal = await time_longer_reply(asker), baseline.timed_tokens_per_s
    if not speed or not normal or speed * asker.target.slow_factor >= normal:
        return ""
    return _slow(speed, f"the baseline is {normal:.1f}")


def _slow(speed: float, standard: str) -> str:
    return f"{speed:.1f} tokens/s on an idle server, where {standard}"


class TimedReply:
    """For what a greeting cannot show: `min_tokens_per_s`, and the speed behind a single token."""

    def __init__(self) -> None:
        self.warning = ""
        self.below_minimum = False
        self._timed_at: float | None = None

    def new_run(self) -> None:
        """The warning was another process's, and under `restart_on` it would count against this."""
        self.warning, self._timed_at = "", -math.inf

    async def run(
        self, asker: Asker, baseline: Baseline | None, idle: Idle, now: float
    ) -> Baseline | None:
        """Sets `warning`. Returns the baseline, whose speed may have risen."""
        target, greeted = asker.target, timed(asker.hello)
        least = target.min_tokens_per_s
        normal = 0 if greeted or not baseline else baseline.timed_tokens_per_s or 0
        limit = max(least, normal / target.slow_factor if target.deep_interval else 0)
        if not limit or (greeted or 0) >= limit:
            self.warning, self.below_minimum = "", False
            return baseline
        if self._timed_at is None:
            self._timed_at = -math.inf if least else now
        every_s = target.deep_interval or math.inf
        every_s = min(every_s, TIME_AGAIN_S) if self.warning or greeted else every_s
        if self.warning and Warn.SLOW in target.restart_on:
            self.warning, self._timed_at = "", -math.inf  # each failure needs its own timing
        if now - self._timed_at < every_s or not await idle():
            return baseline
        self._timed_at, asker = now, replace(asker, deep=True)
        speeds = [await time_longer_reply(asker) or 0]
        if 0 < speeds[0] < limit or speeds[0] > RISE * (normal or math.inf):
            speeds.append(await time_longer_reply(asker) or 0)
        if not all(speeds):
            return baseline
        if max(speeds) < limit and not await idle():
            self._timed_at = -math.inf  # a user has come meanwhile
            return baseline
        best, self.below_minimum = max(speeds), max(speeds) < least
        standard = f"the baseline is {normal:.1f}"
        standard = f"`min_tokens_per_s` is {least:g}" if self.below_minimum else standard
        self.warning = _slow(best, standard) if best < limit else ""
        faster = baseline and min(speeds) > RISE * (normal or math.inf)
        return (
            replace(baseline, timed_tokens_per_s=min(speeds)) if baseline and faster else baseline
        )
