"""A single round outside the daemon: no baseline, no unit, and nothing remembered."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from probed.activity.samples import Flows, HostSignals
from probed.config import Target
from probed.model import Json
from probed.model.probes import ProbeResult, RoundPlan, Signs
from probed.probe.learned import stored_asking
from probed.probe.models import TIMER_PATTERN
from probed.probe.placement import DriverView, check_required, on_gpu
from probed.probe.round import Prober
from probed.probe.verdict import judge
from probed.transport import Transport

ReadLines = Callable[[str, str], list[str]]  # from a URL and a pattern
ReadFlows = Callable[[str], Flows | None]  # from a URL
ReadDriver = Callable[[Target, str], Awaitable[DriverView]]  # for one of its models

TIMEOUTS_MAX = 2  # for which a probe waits while others are served


class _Port(HostSignals):
    """Reads only what shows that a probe would do harm: the server's flags, and its clients."""

    def __init__(self, url: str, read: ReadLines, read_flows: ReadFlows) -> None:
        self._url, self._read, self._read_flows = url, read, read_flows

    async def flows(self) -> Flows | None:
        return await asyncio.to_thread(self._read_flows, self._url)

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
    read_flows: ReadFlows = lambda _: None,
    read_driver: ReadDriver | None = None,
) -> tuple[str | None, dict[str, ProbeResult]]:
    """The kind of server, and a result for each model that it holds, or else one for "".

    The daemon may know that a request does harm. `status` is the target's while it runs, and
    `stored` what it learned before it stopped.
    """
    target = replace(target, turn_wait=min(target.turn_wait, TIMEOUTS_MAX * target.timeout))
    prober = Prober(target, transport, _Port(target.url, read_lines, read_flows))
    plan = RoundPlan(urgent=True, keep_place=False, paused=True)  # it loads nothing
    shown = {name: model.get("asking") for name, model in (status or {}).get("models", {}).items()}
    for model, asking in (stored_asking(target, stored or {}) | shown).items():
        prober.models.limit_asking(model, asking)
    observed = await prober.round(lambda _: plan)
    for each in prober.models.awake if target.require_gpu else ():
        if (seen := observed.get(each.name)) and seen.passed and not seen.skip:
            driver = await read_driver(target, each.name) if read_driver else None
            check_required(seen, on_gpu(each, None, driver), timed=bool(target.min_tokens_per_s))
    results = {model: judge(model, seen, target) for model, seen in observed.items()}
    return prober.server.kind if prober.server else None, results


def was_busy(result: ProbeResult) -> bool:
    """Whether no answer came while the engine worked for somebody else."""
    return result.signs is Signs.COUNTERS and not result.first_token_s
