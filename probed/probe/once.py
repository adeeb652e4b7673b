"""A single round outside the daemon: no baseline, no unit, and nothing remembered."""

import asyncio
from collections.abc import Callable, Mapping

from probed.activity.samples import HostSignals
from probed.config import Target
from probed.model import Json
from probed.model.probes import ProbeResult, RoundPlan, Signs
from probed.probe.learned import stored_asking
from probed.probe.models import TIMER_PATTERN
from probed.probe.round import Prober
from probed.probe.verdict import judge
from probed.transport import Transport

ReadLines = Callable[[str, str], list[str]]  # from a URL and a pattern


class _CommandLines(HostSignals):
    """Reads only command lines, since a server's flags may show that a probe would do harm."""

    def __init__(self, url: str, read: ReadLines) -> None:
        self._url, self._read = url, read

    async def command_lines(self, pattern: str) -> list[str]:
        if pattern == TIMER_PATTERN:
            return []  # one probe keeps no model awake
        return await asyncio.to_thread(self._read, self._url, pattern)


async def check_once(
    target: Target,
    transport: Transport,
    status: Json | None = None,
    stored: Mapping[str, Json] | None = None,
    read_lines: ReadLines = lambda *_: [],
) -> tuple[str | None, dict[str, ProbeResult]]:
    """The kind of server, and a result for each model that it holds, or else one for "".

    The daemon may know that a request does harm. `status` is the target's while it runs, and
    `stored` what it learned before it stopped.
    """
    prober = Prober(target, transport, _CommandLines(target.url, read_lines))
    plan = RoundPlan(urgent=True, keep_place=False, paused=True)  # it loads nothing
    shown = {name: model.get("asking") for name, model in (status or {}).get("models", {}).items()}
    for model, asking in (stored_asking(target, stored or {}) | shown).items():
        prober.models.limit_asking(model, asking)
    observed = await prober.round(lambda _: plan)
    results = {model: judge(model, seen, target) for model, seen in observed.items()}
    return prober.server.kind if prober.server else None, results


def was_busy(result: ProbeResult) -> bool:
    """Whether no answer came while the engine worked for somebody else."""
    return result.signs is Signs.COUNTERS and not result.first_token_s
