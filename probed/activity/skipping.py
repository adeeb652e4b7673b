"""When a probe would leave a trace, and so has to wait. No I/O."""

from dataclasses import dataclass, replace

from probed.config import Target
from probed.model.probes import Skip
from probed.model.servers import Model, Residence
from probed.probe.verdict import Observation
from probed.text import duration

IDLE_UNKNOWN_S = 3600.0  # assumed of an idle timer whose length cannot be seen
IDLE_SLACK_S = 3.0  # servers look at their timers about once a second
USES_PER_PROBE = 10  # where a probe evicts a cached prompt
LOOK_MIN_S = 0.5


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """What is known of a model's use since probed last asked it something."""

    probed_at: float | None = None
    mark: str | None = None  # the model's `use_mark` at the last look
    used: bool = False
    count: int = 0  # of requests, at least
    used_at: float | None = None  # also before that probe
    asking: bool = False  # a probe is in flight, so what moves now is probed's own doing


def notice(use: Use, model: Model, now: float, *, worked: bool, requests: int = 0) -> Use:
    """`worked`: the model has just loaded, or the host saw its server work, on new `requests`."""
    if use.asking:
        return use
    marked = use.mark is not None and model.use_mark != use.mark
    if not (worked or marked or model.in_use or _outlived_timer(use, model, now)):
        return replace(use, mark=model.use_mark)
    count = use.count + max(requests, marked)
    return replace(use, mark=model.use_mark, used=True, count=count, used_at=now)


def reason_to_wait(
    use: Use, model: Model, target: Target, now: float, *, asked_at: float | None, evicts: bool
) -> Observation | None:
    """`asked_at`: when this target's last probe of it began. `evicts`: a probe costs a cache."""
    if model.residence is Residence.ASLEEP:
        return Observation.skipped(Skip.ASLEEP, "the model is not loaded, and a probe loads none")
    if asked_at is None:
        return None
    if model.expires and not use.used:
        why = "unused since the last probe; another would keep it from its idle unload"
        return Observation.skipped(Skip.IDLE, why)
    if not evicts:
        return None
    # An unused model may be looked at only once an interval, where jitter would cost a whole one.
    age_s = now - asked_at + (0 if use.used else look_s(target) / 2)
    if use.used and use.count < USES_PER_PROBE and age_s < target.max_verdict_age:
        why = (
            f"in use; a probe would evict the cached prompt, so it waits for {USES_PER_PROBE} uses "
            f"or {duration(target.max_verdict_age - age_s)}"
        )
        return Observation.skipped(Skip.IN_USE, why)
    if age_s < target.interval:
        return Observation.skipped(Skip.IN_USE, "in use; the next probe is not due yet")
    return None


def look_s(target: Target) -> float:
    """The time between two looks at a model in use, so that one interval can show enough uses."""
    return min(max(target.interval / (USES_PER_PROBE + 2), LOOK_MIN_S), target.interval)


def _outlived_timer(use: Use, model: Model, now: float) -> bool:
    """Still awake after its timer should have run out: somebody else has reset it."""
    if not model.expires or model.use_mark is not None or use.probed_at is None:
        return False
    return now - use.probed_at > (model.idle_s or IDLE_UNKNOWN_S) + IDLE_SLACK_S
