"""The warnings `slow` and `cpu_fallback`, for a model that answers correctly but too slowly."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from probed.model.probes import Warn
from probed.probe.baseline import SAMPLES, Baseline
from probed.probe.followups.options import Asker, GaveWay
from probed.servers.base import ProbeReply

Idle = Callable[[], Awaitable[bool]]  # whether nobody is using the server just now

TIMED_MIN_TOKENS = 8  # the speed of a shorter reply is mostly noise
TIMED_PROMPT = "Describe the sea in three sentences."
SLOW_SAMPLES = 2  # in a row, each with the server idle
TIME_AGAIN_S = 300  # after a longer reply that failed, or contradicted slow greetings
JITTER_S = 0.05  # the duration of a reply this quick is mostly scheduling noise
VRAM_SHARE_DROP = 0.05
RISE = 1.2  # a speed this many times the baseline's shows that it was learned under load


def cpu_fallback(baseline: Baseline | None, share: float | None, *, required: bool) -> str:
    """The warning, if less of the model is in VRAM than should be. Otherwise ""."""
    normal = 1.0 if required else baseline.vram_share if baseline else None
    if share is None or normal is None or normal - share <= VRAM_SHARE_DROP:
        return ""
    against = "and `require_gpu` is set" if required else f"down from {normal:.0%}"
    return f"{share:.0%} of the model is in VRAM, {against}"


def _speed_of(reply: ProbeReply) -> float | None:
    """The reply's speed, if it is long enough to have one."""
    long_enough = (reply.completion_tokens or len(reply.tokens)) >= TIMED_MIN_TOKENS
    return reply.tokens_per_s if long_enough else None


def _looks_slow(baseline: Baseline, reply: ProbeReply, factor: float) -> bool:
    if reply.tokens_per_s and baseline.tokens_per_s:
        return reply.tokens_per_s * factor < baseline.tokens_per_s
    return not reply.vector and reply.total_s > max(baseline.total_s * factor, JITTER_S)


async def _time_longer_reply(asker: Asker) -> float | None:
    """Tokens per second; 0 if this reply is too short as well, None if it failed."""
    assessed = await asker.request(TIMED_PROMPT)
    return None if assessed.reply.fault else _speed_of(assessed.reply) or 0.0


class SpeedCheck:
    """Raises `slow` on several samples from an idle server, and drops it on one at full speed."""

    def __init__(self) -> None:
        self._warning = ""
        self._samples = 0
        self._timing_due = -math.inf
        self._latest: deque[float] = deque(maxlen=SAMPLES)

    def make_due(self) -> None:
        self._timing_due = -math.inf

    def raise_baseline(self, baseline: Baseline, hello: ProbeReply) -> Baseline:
        """Adopt a higher speed once the server sustains it, since load can only slow it down."""
        self._latest.append(_speed_of(hello) or 0)
        sustained = min(self._latest) if len(self._latest) == SAMPLES else 0
        faster = sustained > RISE * (baseline.tokens_per_s or math.inf)
        return replace(baseline, tokens_per_s=sustained) if faster else baseline

    async def calibrate(self, asker: Asker, baseline: Baseline, now: float) -> Baseline:
        """Add the speed of a longer reply, once, if the greeting is too short to time."""
        hello = asker.hello
        if baseline.timed_tokens_per_s is not None or _speed_of(hello) or now < self._timing_due:
            return baseline
        if _looks_slow(baseline, hello, asker.target.slow_factor):
            return baseline
        speed = await _time_longer_reply(asker)
        if speed is None:
            self._timing_due = now + TIME_AGAIN_S
        return replace(baseline, timed_tokens_per_s=speed)

    async def observe(self, asker: Asker, baseline: Baseline, idle: Idle, now: float) -> str:
        """Compare the greeting's speed with the baseline. Returns the warning, or ""."""
        if not _looks_slow(baseline, asker.hello, asker.target.slow_factor):
            self._warning, self._samples = "", 0
        elif not self._warning and now >= self._timing_due and await idle():
            self._samples += 1
            if self._samples >= SLOW_SAMPLES:
                with suppress(GaveWay):
                    self._warning = await _confirm(asker, baseline)
                    if not self._warning:
                        self._samples, self._timing_due = 0, now + TIME_AGAIN_S
        return self._warning


async def _confirm(asker: Asker, baseline: Baseline) -> str:
    speed, normal = _speed_of(asker.hello), baseline.tokens_per_s
    if baseline.timed_tokens_per_s:
        speed, normal = await _time_longer_reply(asker), baseline.timed_tokens_per_s
    if not speed or not normal or speed * asker.target.slow_factor >= normal:
        return ""
    return _slow(speed, f"the baseline is {normal:.1f}")


def _slow(speed: float, standard: str) -> str:
    return f"{speed:.1f} tokens/s on an idle server, where {standard}"


class TimedReply:
    """Times a longer reply now and then, for `min_tokens_per_s` or if greetings are too short."""

    def __init__(self) -> None:
        self.warning = ""
        self.below_minimum = False
        self._timed_at: float | None = None

    def new_run(self) -> None:
        """Drop the old process's warning, which under `restart_on` would count against this one."""
        self.warning, self._timed_at = "", -math.inf

    async def run(
        self, asker: Asker, baseline: Baseline | None, idle: Idle, now: float
    ) -> Baseline | None:
        """Sets `warning`. Returns the baseline, whose speed may have risen."""
        target, hello_speed = asker.target, _speed_of(asker.hello)
        minimum = target.min_tokens_per_s
        normal = 0 if hello_speed or not baseline else baseline.timed_tokens_per_s or 0
        limit = max(minimum, normal / target.slow_factor if target.deep_interval else 0)
        if not limit or (hello_speed or 0) >= limit:
            self.warning, self.below_minimum = "", False
            return baseline
        if self._timed_at is None:
            self._timed_at = -math.inf if minimum else now
        every_s = target.deep_interval or math.inf
        every_s = min(every_s, TIME_AGAIN_S) if self.warning or hello_speed else every_s
        if self.warning and Warn.SLOW in target.restart_on:
            self.warning, self._timed_at = "", -math.inf  # each failure needs its own timing
        if now - self._timed_at < every_s or not await idle():
            return baseline
        asker = replace(asker, deep=True)
        try:
            speeds = [await _time_longer_reply(asker) or 0]
            if 0 < speeds[0] < limit or speeds[0] > RISE * (normal or math.inf):
                speeds.append(await _time_longer_reply(asker) or 0)
        except GaveWay:
            return baseline
        self._timed_at = now
        if not all(speeds):
            return baseline
        if max(speeds) < limit and not await idle():
            self._timed_at = -math.inf  # a user has come meanwhile
            return baseline
        best, self.below_minimum = max(speeds), max(speeds) < minimum
        standard = f"the baseline is {normal:.1f}"
        standard = f"`min_tokens_per_s` is {minimum:g}" if self.below_minimum else standard
        self.warning = _slow(best, standard) if best < limit else ""
        if baseline and min(speeds) > RISE * (normal or math.inf):
            return replace(baseline, timed_tokens_per_s=min(speeds))
        return baseline
