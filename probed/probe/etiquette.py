"""When a probe would leave a trace, and so has to wait. No I/O."""

from dataclasses import dataclass, replace

from probed.probe.verdict import Observation
from probed.recovery.state import Skip
from probed.servers.base import Model, Residence
from probed.text import duration

IDLE_UNKNOWN_S = 3600.0  # assumed of an idle timer whose length cannot be seen
IDLE_SLACK_S = 3.0  # servers look at their timers about once a second
LULL_MAX_S = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """What is known of a model's use since probed last asked it something."""

    probed_at: float | None = None
    mark: str | None = None  # the model's `use_mark` at the last look
    used_since: float | None = None
    used_at: float | None = None
    asking: bool = False  # a probe is in flight, so what moves now is probed's own doing


def notice(use: Use, model: Model, now: float, *, worked: bool) -> Use:
    """`worked`: the model has just loaded, or the host saw its server work."""
    if use.asking:
        return use
    marked = use.mark is not None and model.use_mark != use.mark
    if not (worked or marked or model.in_use or _outlived_timer(use, model, now)):
        return replace(use, mark=model.use_mark)
    since = now if use.used_since is None else use.used_since
    return replace(use, mark=model.use_mark, used_since=since, used_at=now)


def reason_to_wait(
    use: Use, model: Model, now: float, *, lull_s: float, patience_s: float
) -> Observation | None:
    """`lull_s` is how long a conversation must have paused, and `patience_s` bounds that wait."""
    if model.residence is Residence.ASLEEP:
        return Observation.skipped(Skip.ASLEEP, "the model is not loaded, and a probe loads none")
    if use.used_since is None or use.used_at is None:
        if model.expires and use.probed_at is not None:
            detail = "unused since the last probe; another would keep it from its idle unload"
            return Observation.skipped(Skip.IDLE, detail)
        return None
    if now - use.used_at < lull_s and now - use.used_since < patience_s:
        left = duration(use.used_since + patience_s - now)
        detail = (
            f"in use; a probe would evict the cached prompt, so it waits up to {left} for a lull"
        )
        return Observation.skipped(Skip.IN_USE, detail)
    return None


def _outlived_timer(use: Use, model: Model, now: float) -> bool:
    """Still awake after its timer should have run out: somebody else has reset it."""
    if not model.expires or model.use_mark is not None or use.probed_at is None:
        return False
    return now - use.probed_at > (model.idle_s or IDLE_UNKNOWN_S) + IDLE_SLACK_S
