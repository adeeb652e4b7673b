"""One target's use of the GPUs: which it holds, their faults, and models that have left them.

It reads only the watch's latest reading, so no round waits for a driver. What it has seen is
stored, because a dead server, or one on the CPU, holds no GPU to tell by.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from math import inf

import msgspec

from probed.config import Target
from probed.daemon.gpu_watch import GpuWatch
from probed.daemon.supervisor import Supervisor
from probed.model import Json
from probed.model.gpus import GpuFacts, GpuFault, GpuProcess, GpuUse, holders_in_words
from probed.model.probes import Warn
from probed.model.servers import Model, Residence
from probed.model.units import PortFacts
from probed.notify.gpu_wording import faults_in_words, gpu_advice
from probed.probe import placement
from probed.probe.learned import RECORDS_MAX
from probed.probe.placement import DriverView, Placement
from probed.probe.round import Prober
from probed.probe.verdict import Observation
from probed.store import Store
from probed.text import digest, quote

SIGHTINGS = 3  # readings in a row without the server, since a model that reloads is off it briefly
_KIND = "gpu_use"


@dataclass(frozen=True, slots=True)
class _LastUse:
    run: str
    gpus: tuple[str, ...]


@dataclass(slots=True)
class _Remembered:
    """The field names are its keys in the store."""

    url: str  # a digest
    units: dict[str, _LastUse] = field(default_factory=dict)  # by the unit's key
    models: dict[str, Placement] = field(default_factory=dict)


@dataclass(slots=True)
class _Spell:
    """A time in which one run of a unit has served the same models well."""

    run: str = ""
    models: frozenset[str] = frozenset()
    since: float = inf  # its first good reply; an earlier reading may show a load, or other models
    read_at: float = -inf  # the last reading that was counted
    off_gpu: dict[str, int] = field(default_factory=dict)  # by model: readings in a row
    fallen: dict[str, str] = field(default_factory=dict)  # by model: the warning
    restart_for: str | None = None


@dataclass(frozen=True, slots=True)
class GpuView:
    used: tuple[GpuUse, ...] = ()
    faults: tuple[GpuFault, ...] = ()
    rivals: tuple[GpuProcess, ...] = ()
    fallback: str = ""

    @property
    def warnings(self) -> dict[Warn, str]:
        found = {Warn.GPU: faults_in_words(self.faults), Warn.CPU_FALLBACK: self.fallback}
        return {warning: text for warning, text in found.items() if text}


class ServerGpus:
    def __init__(self, target: Target, store: Store, watch: GpuWatch) -> None:
        self._name, self._store, self._watch = target.name, store, watch
        self._known = _Remembered(digest(target.url))
        with suppress(msgspec.ValidationError):  # there is none
            stored = msgspec.convert(store.get(_KIND, target.name), _Remembered)
            self._known = stored if stored.url == self._known.url else self._known
        self._owners: dict[str, frozenset[str]] = {}  # these three are by the unit's key
        self._spells: dict[str, _Spell] = {}
        self._worked_at: dict[str, float] = {}  # a fault that was logged earlier did it no harm
        self._by_port = False  # its owner is only the port's holder, which may run more than it

    def forget(self) -> None:
        """Take where its models run now as where they should."""
        self._known, self._spells = _Remembered(self._known.url), {}
        self._store.delete(_KIND, self._name)

    def overrule(self) -> None:
        """The kernel logs no reset of a GPU, so an operator must be able to say that it is over."""
        self._worked_at = dict.fromkeys(self._owners, time.monotonic())

    async def find_owners(self, units: Iterable[Supervisor], port: PortFacts, need: bool) -> None:
        """Learn whose processes are the server's. `need`: even if the machine shows no GPU."""
        wanted = need or self._watch.reading.gpus or self._known.models
        found = {
            each.unit.key: await each.control.gpu_owners() if wanted else frozenset()
            for each in list(units)
        }
        self._by_port = bool(port.holder and not port.forwards and not any(found.values()))
        if self._by_port:
            found = dict.fromkeys(found, self._watch.reading.units_named(port.holder))
        self._owners = found

    def follow(
        self,
        target: Target,
        prober: Prober,
        observed: Mapping[str, Observation],
        unit_of: Callable[[str], Supervisor],
    ) -> None:
        """Take in a round, and add to its observations what the GPUs explain."""
        known, awake = self._known, prober.models.awake
        says = any(model.vram_share is not None for model in awake)
        seen_any = self._watch.reading.gpus or known.units or known.models
        if not (seen_any or says or target.require_gpu):
            return
        before = msgspec.to_builtins(known)
        for each in dict.fromkeys(map(unit_of, observed)):
            seen = {name: one for name, one in observed.items() if unit_of(name) is each}
            self._follow_unit(target, prober, each, seen)
        for table in (known.units, known.models):
            for key in list(table)[:-RECORDS_MAX]:
                del table[key]
        if (after := msgspec.to_builtins(known)) != before:
            self._store.put(_KIND, self._name, after)

    def facts(self, key: str) -> GpuFacts:
        """For the unit with this key."""
        watch, spell = self._watch, self._spells.get(key) or _Spell()
        last = self._known.units.get(key)
        current = last and watch.read_at > watch.escalated_at
        since = max(watch.escalated_at, self._worked_at.get(key, -inf))
        incurable = (
            fault
            for fault in (watch.reading.faults_of(last.gpus) if last and current else ())
            if fault.cure and (fault.logged_at is None or fault.logged_at > since)
        )
        return GpuFacts(
            incurable=next(incurable, None),
            on_cpu=frozenset(spell.fallen),
            restart_for=spell.restart_for,
        )

    def view(self) -> GpuView:
        reading = self._watch.reading
        spells = (self._spells[key] for key in self._owners if key in self._spells)
        fallback = "; ".join(text for spell in spells for text in spell.fallen.values())
        if not (reading.gpus or reading.faults):
            return GpuView(fallback=fallback)
        owners = frozenset().union(*self._owners.values())
        used = reading.used_by(owners)
        last = (self._known.units[key] for key in self._owners if key in self._known.units)
        ids = {use.gpu for use in used}.union(*(each.gpus for each in last))
        # Without an owner, its own processes would pass for rivals.
        rivals = reading.rivals(owners, ids) if owners else ()
        return GpuView(used, tuple(reading.faults_of(ids)), rivals, fallback)

    def evidence(self) -> Json:
        """For an incident."""
        reading, view = self._watch.reading, self.view()
        if not (reading.gpus or reading.faults):
            return {}
        gpus = {"reading": asdict(reading), "used": [asdict(use) for use in view.used]}
        return {"gpus": gpus} | ({"advice": gpu_advice(view.faults)} if view.faults else {})

    def _follow_unit(
        self, target: Target, prober: Prober, unit: Supervisor, seen: Mapping[str, Observation]
    ) -> None:
        key, watch = unit.unit.key, self._watch
        run = unit.unit.members[self._name].run.id
        driver = DriverView(watch.reading, self._owners.get(key, ()))
        models = [model for model in prober.models.awake if model.name in seen]
        spell = self._spell(key, run, models, seen)
        steady, new = watch.read_at > spell.since, watch.read_at > spell.read_at
        spell.read_at, spell.fallen, spell.restart_for = watch.read_at, {}, None

        last = self._known.units.get(key)
        if uses := watch.reading.used_by(driver.owners):
            # The reading may be of the run before, which would leave this one on a GPU for ever.
            seen_in = run if steady or last is None else last.run
            self._known.units[key] = _LastUse(seen_in, tuple(use.gpu for use in uses))
        elif steady and last and last.run != run:
            del self._known.units[key]  # this run does without

        alone = not self._by_port and len(unit.unit.members) == 1 and _only(prober, models)
        for model in models if spell.since < inf else ():
            had = self._had(model)
            where = placement.on_gpu(model, had, driver if steady else None)
            if where and (
                now := placement.placed(model, had, driver if steady and alone else None)
            ):
                self._known.models[model.name] = now
            count = spell.off_gpu.get(model.name, 0) + new if where is False else 0
            spell.off_gpu[model.name] = count = SIGHTINGS if model.vram_share == 0 else count
            if count >= SIGHTINGS and had:
                self._fallen(spell, model, had, _obstacle(prober, model, had, driver))
            elif where is False and (had or target.require_gpu):
                watch.read_soon()
            self._explain(seen[model.name], spell, model, driver, prober)
            sure = count >= SIGHTINGS or (steady and where is not False)
            if target.require_gpu and sure:
                timed = bool(target.min_tokens_per_s)
                placement.check_required(seen[model.name], where, timed=timed)
        if not steady and (spell.since < inf or not all(one.passed for one in seen.values())):
            watch.read_soon()

    def _spell(
        self, key: str, run: str, models: list[Model], seen: Mapping[str, Observation]
    ) -> _Spell:
        names, spell = frozenset(model.name for model in models), self._spells.get(key)
        passed = all(one.passed for one in seen.values())
        if spell is None or not passed or (spell.run, spell.models) != (run, names):
            self._spells = {k: each for k, each in self._spells.items() if k in self._owners}
            spell = self._spells[key] = _Spell(run, names)
        if passed and not all(one.skip for one in seen.values()):
            self._worked_at[key] = now = time.monotonic()
            spell.since = min(spell.since, now)
        return spell

    def _had(self, model: Model) -> Placement | None:
        had = self._known.models.get(model.name)
        other_weights = had and had.digest and model.digest and had.digest != model.digest
        return None if other_weights else had

    def _fallen(self, spell: _Spell, model: Model, had: Placement, obstacle: str) -> None:
        had = placement.with_restart(had, spell.run, possible=not obstacle)
        self._known.models[model.name] = had
        if obstacle:
            outlook = f"a restart would not help, since {obstacle}"
        elif had.restarted:
            outlook = "a restart did not help"
        else:
            outlook, spell.restart_for = "a restart between two requests may cure that", model.name
        what = f"{quote(model.name)} had the GPU, and now runs on the CPU"
        spell.fallen[model.name] = f"{what}; {outlook}"

    def _explain(
        self, seen: Observation, spell: _Spell, model: Model, driver: DriverView, prober: Prober
    ) -> None:
        """Add the warning, and keep `restart_on` from a restart that could not help."""
        if model.name in spell.fallen:
            seen.warnings[Warn.CPU_FALLBACK] = spell.fallen[model.name]
        had = self._had(model)
        if Warn.CPU_FALLBACK in seen.warnings and had and _obstacle(prober, model, had, driver):
            seen.incurable |= {Warn.CPU_FALLBACK, Warn.SLOW}
        if Warn.SLOW in seen.warnings and (view := self.view()).used and view.rivals:
            seen.warnings[Warn.SLOW] += f"; it shares its GPU: {holders_in_words(view.rivals)}"
            seen.incurable.add(Warn.SLOW)


def _only(prober: Prober, models: list[Model]) -> bool:
    """Whether the server runs just one model, so that any GPU memory must be that one's."""
    loading = any(each.residence is Residence.LOADING for each in prober.models.listed.values())
    return len(models) == 1 and not (loading or prober.unlisted_models)


def _obstacle(prober: Prober, model: Model, had: Placement, driver: DriverView) -> str:
    displaced = any(each.vram_share for each in prober.models.awake if each.name != model.name)
    options = prober.proxied.load_options(model.name, time.monotonic()) or {}
    asked_for = options.get("num_gpu", -1) != -1
    return placement.obstacle(model, had, driver, displaced=displaced, asked_for=asked_for)
