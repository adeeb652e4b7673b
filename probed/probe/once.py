"""A single round outside the daemon: no baseline, no unit, and nothing remembered."""

from collections.abc import Mapping

from probed.config import Target
from probed.model import Json
from probed.probe.learned import stored_asking
from probed.probe.progress import HostSignals
from probed.probe.round import Prober
from probed.probe.verdict import judge
from probed.recovery.planning import RoundPlan
from probed.recovery.state import Reading, Signs
from probed.transport import Transport


async def check_once(
    target: Target,
    transport: Transport,
    status: Json | None = None,
    stored: Mapping[str, Json] | None = None,
) -> tuple[str | None, dict[str, Reading]]:
    """The kind of server, and a reading for each model that it holds, or else one for "".

    The daemon may know that a request does harm. `status` is the target's while it runs, and
    `stored` what it learned before it stopped.
    """
    prober = Prober(target, transport, HostSignals())
    plan = RoundPlan(urgent=True, keep_place=False)
    shown = {name: model.get("asking") for name, model in (status or {}).get("models", {}).items()}
    for model, asking in (stored_asking(target, stored or {}) | shown).items():
        prober.models.limit_asking(model, asking)
    observed = await prober.round(lambda _: plan)
    readings = {model: judge(model, seen, plan.run, target) for model, seen in observed.items()}
    return prober.server.kind if prober.server else None, readings


def was_busy(reading: Reading) -> bool:
    """Whether no answer came while the engine worked for somebody else."""
    return reading.signs is Signs.COUNTERS and not (reading.result and reading.result.first_token_s)
