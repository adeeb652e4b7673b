"""Follows one unit's models from round to round, to notice a fall to the CPU. No I/O.

A fall gets one restart. The next comes only after the GPU has been seen in use again.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from probed.model.servers import Model
from probed.probe import placement
from probed.probe.placement import DriverView, Placement
from probed.text import quote

SIGHTINGS = 3  # readings in a row, since a model that reloads is off its GPU for a moment
NEVER_SEEN = "it was never seen on a GPU"


@dataclass(slots=True)
class GpuHistory:
    """What outlasts a unit's runs. The field names are its keys in the store."""

    models: dict[str, Placement] = field(default_factory=dict)  # also for groups of them
    # The run in which a restart fell due, until any model is back on a GPU. Without it, a server
    # that loads models on demand would be restarted once for each.
    restart_due_in: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SoundRound:
    """One round in which all of a unit's models were sound."""

    run: str
    models: Sequence[Model]
    driver: DriverView
    settled: bool  # the reading is later than their first good reply, so it shows no load
    new_reading: bool
    all_its_own: bool  # whatever the unit holds of a GPU is for these models
    placed_by_clients: Collection[str] = ()


@dataclass(frozen=True, slots=True)
class Whereabouts:
    on_gpu: bool | None = None  # None: nothing shows it
    sure: bool = False  # further readings will not change that
    obstacle: str = ""  # why a restart would not put it on a GPU
    warning: str = ""  # if it has fallen to the CPU
    restart: bool = False


class FallbackTracker:
    """For as long as one run serves the same models."""

    def __init__(self) -> None:
        self._off_gpu: dict[str, int] = {}  # readings in a row

    def follow(self, history: GpuHistory, seen: SoundRound) -> Mapping[str, Whereabouts]:
        """Where each model is. It updates `history`."""
        found = {model.name: self._follow(history, seen, model, [model]) for model in seen.models}
        if len(seen.models) > 1 and seen.all_its_own:
            # The driver cannot tell them apart, but it shows if none of them is on a GPU any more.
            group = self._follow(history, seen, _as_one(seen.models), seen.models)
            if group.warning and not any(each.warning for each in found.values()):
                return dict.fromkeys(found, group)
        return found

    def _follow(
        self, history: GpuHistory, seen: SoundRound, model: Model, members: Sequence[Model]
    ) -> Whereabouts:
        had = history.models.get(model.name)
        if had and had.digest and model.digest and had.digest != model.digest:
            had = None
        driver = seen.driver if seen.settled else None
        where = placement.on_gpu(model, had, driver)
        count = 0 if where else self._off_gpu.get(model.name, 0)
        self._off_gpu[model.name] = count = count + (seen.new_reading and where is False)
        # The server's own word needs no second reading. Whether a restart can help needs one.
        said = model.vram_share == 0 and (seen.settled or not seen.driver.reading.gpus)
        fallen = said or count >= SIGHTINGS
        obstacle = _obstacle(seen, model, members, had) if had else NEVER_SEEN

        own = driver if seen.all_its_own and len(members) == len(seen.models) else None
        if where and seen.settled and (now := placement.placed(model, had, own)):
            history.models[model.name] = now
            history.restart_due_in = None
        if not (had and fallen):
            sure = fallen or (seen.settled and where is not False)
            return Whereabouts(False if fallen else where, sure, obstacle)

        if where is None:
            obstacle = obstacle or "its GPU cannot be read"
        # Once a restart was due, a start by anybody uses it up.
        earlier = {had.restart_due_in, history.restart_due_in} - {None, seen.run}
        if earlier:
            history.models[model.name] = replace(had, restart_due_in=min(earlier, key=str))
        else:
            history.restart_due_in = None if obstacle else seen.run
            history.models[model.name] = replace(had, restart_due_in=history.restart_due_in)
        if obstacle:
            outlook = f"probed will not restart it, since {obstacle}"
        elif earlier:
            outlook = "a restart did not help"
        else:
            outlook = "one restart is due, and waits for a gap between requests"
        warning = f"{quote(model.name)} had the GPU, and now runs on the CPU; {outlook}"
        return Whereabouts(False, True, obstacle, warning, not (obstacle or earlier))


def _obstacle(seen: SoundRound, model: Model, members: Sequence[Model], had: Placement) -> str:
    displaced = any(each.vram_share for each in seen.models if each not in members)
    asked_for = any(each.name in seen.placed_by_clients for each in members)
    return placement.obstacle(model, had, seen.driver, displaced=displaced, asked_for=asked_for)


def _as_one(models: Sequence[Model]) -> Model:
    models = sorted(models, key=lambda model: model.name)
    return Model(
        name=" + ".join(model.name for model in models),
        digest="".join(model.digest[-8:] for model in models),
        context_length=sum(model.context_length or 0 for model in models),
    )
