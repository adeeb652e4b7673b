"""When a probe must wait, because it would keep a model loaded or evict a user's cached prompt."""

from dataclasses import dataclass, replace

from probed.model.probes import Skip
from probed.model.servers import Model, Residence
from probed.text import duration

IDLE_UNKNOWN_S = 3600.0  # assumed for an idle timer whose length cannot be read
IDLE_SLACK_S = 3.0  # servers check their timers about once a second
USES_PER_PROBE = 10  # where a probe evicts a cached prompt
SURVEY_MIN_S = 0.5
PROBE_SHARE = 0.02  # of a slow server's time, while its users get sound replies


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """What is known of a model's use by others since its last probe."""

    probed_at: float | None = None
    mark: str | None = None  # the model's `use_mark` in the last survey
    used: bool = False
    count: int = 0  # requests; there may have been more
    used_at: float | None = None  # the latest use, even if it was before that probe
    probing: bool = False  # a probe is in flight, so any work now is probed's own


def note_use(use: Use, model: Model, now: float, *, worked: bool, requests: int = 0) -> Use:
    """Update `use` from a survey.

    `worked`: the model has just loaded, or the host saw its server work, on this many `requests`.
    """
    if use.probing:
        return use
    marked = use.mark is not None and model.use_mark != use.mark
    if not (worked or marked or model.in_use or _outlived_timer(use, model, now)):
        return replace(use, mark=model.use_mark)
    count = use.count + max(requests, marked)
    return replace(use, mark=model.use_mark, used=True, count=count, used_at=now)


def skip_reason(
    use: Use,
    model: Model,
    age_s: float | None,
    *,
    evicts_cache: bool,
    interval_s: float,
    max_age_s: float,
) -> tuple[Skip, str] | None:
    """Why the model is not to be probed now. `age_s` is the time since its last probe began."""
    if model.residence is Residence.ASLEEP:
        return Skip.ASLEEP, "the model is not loaded; probed checks it once a user loads it"
    if age_s is None:
        return None
    if model.expires and not use.used:
        return Skip.IDLE, "idle; not checked until it is used again, so that it can unload"
    if not evicts_cache:
        return None
    if not use.used:
        # It may be surveyed only once an interval, so a little jitter would cost a whole one.
        age_s += survey_interval_s(interval_s) / 2
    if use.used and use.count < USES_PER_PROBE and age_s < max_age_s:
        return Skip.IN_USE, f"in use; next check within {duration(max_age_s - age_s)}"
    if age_s < interval_s:
        return Skip.IN_USE, f"in use; next check within {duration(interval_s)}"
    return None


def put_off_s(
    age_s: float,
    sound_ages_s: tuple[float, float],
    cost_s: float,
    *,
    interval_s: float,
    max_age_s: float,
) -> float:
    """How long users' sound replies put off the probe of a model that passed `age_s` ago.

    A varied reply stands in for one probe. One as short as `4` shows little, so it does only where
    probes take a noticeable share of the server's time. Fluent nonsense passes for sound, so a real
    probe comes within `max_age_s`.
    """
    any_age_s, varied_age_s = sound_ages_s
    wait_s = min(max_age_s - age_s, interval_s - varied_age_s)
    if (gap_s := min(cost_s / PROBE_SHARE, max_age_s)) > interval_s:
        wait_s = max(wait_s, min(gap_s - age_s, interval_s - any_age_s))
    return max(wait_s, 0)


def survey_interval_s(interval_s: float) -> float:
    """How often to survey a model in use, so that one `interval` can show enough uses."""
    return min(max(interval_s / (USES_PER_PROBE + 2), SURVEY_MIN_S), interval_s)


def _outlived_timer(use: Use, model: Model, now: float) -> bool:
    """Whether it is still loaded after its idle timer should have run out, and so was used."""
    if not model.expires or model.use_mark is not None or use.probed_at is None:
        return False
    return now - use.probed_at > (model.idle_s or IDLE_UNKNOWN_S) + IDLE_SLACK_S
