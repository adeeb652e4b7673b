"""A single round outside the daemon: no baseline, no unit, and nothing remembered."""

from collections.abc import Mapping
from dataclasses import dataclass

from probed.config import Target
from probed.model import ProbeResult
from probed.probe.prober import Errand, Prober
from probed.recovery.state import Signs
from probed.transport import Transport


@dataclass(frozen=True, slots=True, kw_only=True)
class Checked:
    model: str
    server: str | None
    result: ProbeResult | None  # None: skipped
    detail: str
    busy: bool  # no answer came, but the engine was working for somebody else


class _NoSenses:
    async def cpu_s(self) -> float | None:
        return None

    async def flows(self) -> Mapping[int, tuple[int, int]] | None:
        return None

    async def work_done(self) -> Mapping[str, float]:
        return {}

    async def command_lines(self) -> list[str]:
        return []


async def check_once(target: Target, transport: Transport) -> list[Checked]:
    """One entry for each model that the server holds, and at least one."""
    prober = Prober(target, transport, _NoSenses())
    found = await prober.probe(Errand(urgent=True))
    return [
        Checked(
            model=model,
            server=prober.server.kind if prober.server else None,
            result=(result := found.results.get(model)),
            detail=reading.detail,
            busy=reading.signs is Signs.COUNTERS and not (result and result.first_token_s),
        )
        for model, reading in found.readings.items()
    ]
