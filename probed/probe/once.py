"""A single round outside the daemon: no baseline, no unit, and nothing remembered."""

from probed.config import Target
from probed.model import Json
from probed.probe.progress import HostSignals
from probed.probe.round import Prober
from probed.probe.verdict import judge
from probed.recovery.planning import RoundPlan
from probed.recovery.state import Reading, Signs
from probed.transport import Transport


async def check_once(
    target: Target, transport: Transport, status: Json | None = None
) -> tuple[str | None, dict[str, Reading]]:
    """The kind of server, and a reading for each model that it holds, or else one for "".

    `status` is the target's in a running daemon, which may know that a request does harm.
    """
    prober, plan = (
        Prober(target, transport, HostSignals()),
        RoundPlan(urgent=True, keep_place=False),
    )
    for model, known in (status or {}).get("models", {}).items():
        prober.models.limit_asking(model, known.get("asking", ""))
    observed = await prober.round(lambda _: plan)
    readings = {model: judge(model, seen, plan.run, target) for model, seen in observed.items()}
    return prober.server.kind if prober.server else None, readings


def was_busy(reading: Reading) -> bool:
    """Whether no answer came while the engine worked for somebody else."""
    return reading.signs is Signs.COUNTERS and not (reading.result and reading.result.first_token_s)
