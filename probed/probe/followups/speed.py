"""Right answers from the wrong hardware: the warnings `slow` and `cpu_fallback`."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from probed.probe.baseline import Baseline
from probed.probe.followups.asking import Asker
from probed.servers.base import Reply

Idle = Callable[[], Awaitable[bool]]

TIMED_MIN_TOKENS = 8  # the speed of a shorter reply is mostly noise
TIMED_PROMPT = "Describe the sea in three sentences."
SLOW_SAMPLES = 2  # in a row, each with the server idle
TIME_AGAIN_S = 300  # after a longer reply that failed, or contradicted slow greetings
VRAM_SHARE_DROP = 0.05


def cpu_fallback(baseline: Baseline, share: float | None) -> str:
    normal = baseline.vram_share
    if share is None or normal is None or normal - share <= VRAM_SHARE_DROP:
        return ""
    return f"{share:.0%} of the model is in VRAM, down from {normal:.0%}"


def timed(reply: Reply) -> float | None:
    """The reply's speed, if it is long enough to have one."""
    long_enough = (reply.completion_tokens or len(reply.tokens)) >= TIMED_MIN_TOKENS
    return reply.tokens_per_s if long_enough else None


def looks_slow(baseline: Baseline, reply: Reply, factor: float) -> bool:
    if reply.tokens_per_s and baseline.tokens_per_s:
        return reply.tokens_per_s * factor < baseline.tokens_per_s
    return not reply.vector and reply.total_s > baseline.total_s * factor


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

    def hurry(self) -> None:
        self._time_at = -math.inf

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
    return f"{speed:.1f} tokens/s on an idle server, where the baseline is {normal:.1f}"
