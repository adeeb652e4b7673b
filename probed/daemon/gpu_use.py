"""One target's use of the GPUs: which it holds, their faults, and models that have left them.

It reads only the watch's latest reading, so no round waits for a driver. What it has seen is
stored, because a dead server, or one on the CPU, holds no GPU to tell by.
"""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from math import inf

import msgspec

from probed.config import Target
from probed.daemon.gpu_watch import GpuWatch
from probed.daemon.supervisor import Supervisor
from probed.model import Json
from probed.model.gpus import GpuFacts, GpuFault, GpuProcess, GpuReading, GpuUse, holders_in_words
from probed.model.probes import Warn
from probed.model.servers import Model, Residence
from probed.model.units import Phase, PortFacts
from probed.notify.gpu_wording import faults_in_words, gpu_advice
from probed.probe.fallback import NEVER_SEEN, FallbackTracker, GpuHistory, SoundRound, Whereabouts
from probed.probe.learned import RECORDS_MAX
from probed.probe.placement import DriverView, check_required
from probed.probe.round import Prober
from probed.probe.verdict import Observation
from probed.store import Store
from probed.text import digest

_KIND = "gpu_use"


@dataclass(slots=True)
class _UnitRecord:
    """The field names are its keys in the store."""

    gpus: tuple[str, ...] = ()  # that the unit last used
    seen_in: str = ""  # the id of that run
    does_without: str | None = None  # a later run, which answers though those GPUs have a fault
    history: GpuHistory = field(default_factory=GpuHistory)


@dataclass(slots=True)
class _Spell:
    """A time in which one run of a unit has served the same models well."""

    run: str = ""
    models: frozenset[str] = frozenset()
    failing: bool = False  # then it lasts for one round
    since: float = inf  # its first good reply
    read_at: float = -inf  # the last reading that was counted
    tracker: FallbackTracker = field(default_factory=FallbackTracker)
    found: Mapping[str, Whereabouts] = field(default_factory=dict)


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
        self._url, self._records = digest(target.url), dict[str, _UnitRecord]()
        stored = store.get(_KIND, target.name) or {}
        if stored.get("url") == self._url:
            with suppress(msgspec.ValidationError):  # it is learned anew
                self._records = msgspec.convert(stored.get("units"), dict[str, _UnitRecord])
        self._owners: dict[str, frozenset[str]] = {}  # like the other tables, by the unit's key
        self._spells: dict[str, _Spell] = {}
        self._worked_at: dict[str, float] = {}  # a fault that was logged earlier did it no harm
        self._dead = False
        self._by_port = False  # its owner is only the port's holder, which may run more than it

    def forget(self) -> None:
        """Take where its models run now as where they should."""
        self._records, self._spells = {}, {}
        self._store.delete(_KIND, self._name)

    def overrule(self) -> None:
        """The kernel logs no reset of a GPU, so an operator must be able to say that it is over."""
        self._worked_at = dict.fromkeys(self._owners, time.monotonic())

    async def find_owners(self, units: Collection[Supervisor], port: PortFacts, need: bool) -> None:
        """Learn whose processes are the server's. `need`: even if the machine shows no GPU."""
        states = [each.unit for each in units]
        self._dead = all(
            each.status.phase is Phase.CRASHED or each.crash_looping for each in states
        )
        wanted = need or self._watch.reading.gpus or self._records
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
        says = any(model.vram_share for model in prober.models.awake)
        if not (self._watch.reading.gpus or self._records or says or target.require_gpu):
            return
        before = msgspec.to_builtins(self._records)
        for each in dict.fromkeys(map(unit_of, observed)):
            seen = {name: one for name, one in observed.items() if unit_of(name) is each}
            for name, where in self._follow_unit(prober, each, seen).items():
                self._explain(seen[name], where, target)
        for record in self._records.values():
            record.history.models = dict(list(record.history.models.items())[-RECORDS_MAX:])
        self._records = dict(list(self._records.items())[-RECORDS_MAX:])
        if (after := msgspec.to_builtins(self._records)) != before:
            self._store.put(_KIND, self._name, {"url": self._url, "units": after})

    def facts(self, key: str) -> GpuFacts:
        """For the unit with this key."""
        if (record := self._records.get(key)) is None:
            return GpuFacts()
        watch, spell = self._watch, self._spells.get(key) or _Spell()
        depends = record.does_without != spell.run and watch.read_at > watch.escalated_at
        worked_at = self._worked_at.get(key, -inf)
        incurable = (
            fault
            for fault in watch.reading.faults_of(record.gpus if depends else ())
            if fault.cure and (fault.logged_at is None or fault.logged_at > worked_at)
        )
        return GpuFacts(
            incurable=next(incurable, None),
            on_cpu=frozenset(name for name, where in spell.found.items() if where.warning),
            restart_for=next((name for name, where in spell.found.items() if where.restart), None),
        )

    def view(self) -> GpuView:
        reading = self._watch.reading
        fallback = "; ".join(filter(None, map(self._fallback, self._owners)))
        if not (reading.gpus or reading.faults):
            return GpuView(fallback=fallback)
        owners = frozenset().union(*self._owners.values())
        used = reading.used_by(owners)
        last = (self._records[key].gpus for key in self._owners if key in self._records)
        ids = {use.gpu for use in used}.union(*last)
        # Without an owner, a running server's own processes would pass for rivals.
        rivals = reading.rivals(owners, ids) if owners or self._dead else ()
        return GpuView(used, tuple(reading.faults_of(ids)), rivals, fallback)

    def evidence(self) -> Json:
        """For an incident."""
        reading, view = self._watch.reading, self.view()
        if not (reading.gpus or reading.faults):
            return {}
        gpus = {"reading": asdict(reading), "used": [asdict(use) for use in view.used]}
        return {"gpus": gpus} | ({"advice": gpu_advice(view.faults)} if view.faults else {})

    def _fallback(self, key: str) -> str:
        spell, record = self._spells.get(key), self._records.get(key)
        if spell is None or record is None:
            return ""
        if warnings := [where.warning for where in spell.found.values() if where.warning]:
            return "; ".join(dict.fromkeys(warnings))
        unsure = spell.failing or not all(where.sure for where in spell.found.values())
        fell = record.history.restart_due_in is not None
        return "it fell back to the CPU, and has not been seen on a GPU since" * (fell and unsure)

    def _follow_unit(
        self, prober: Prober, unit: Supervisor, seen: Mapping[str, Observation]
    ) -> Mapping[str, Whereabouts]:
        key, watch, owners = unit.unit.key, self._watch, self._owners.get(unit.unit.key, ())
        run = unit.unit.members[self._name].run.id
        record = self._records.setdefault(key, _UnitRecord())
        models = [model for model in prober.models.awake if model.name in seen]
        spell = self._spell(key, run, models, seen)
        settled = watch.read_at > spell.since
        _note_gpus(record, watch.reading, owners, run, settled=settled)
        if spell.since == inf:
            if spell.failing:
                watch.read_soon()  # a fault of its GPU may decide the cure
            return {}
        shared = self._by_port or len(unit.unit.members) > 1 or prober.unlisted_models
        loading = any(each.residence is Residence.LOADING for each in prober.models.listed.values())
        sound = SoundRound(
            run=run,
            models=models,
            driver=DriverView(watch.reading, owners, record.does_without == run),
            settled=settled,
            new_reading=watch.read_at > spell.read_at,
            all_its_own=not (shared or loading),
            placed_by_clients=[each.name for each in models if _sets_layers(prober, each.name)],
        )
        spell.read_at, spell.found = watch.read_at, spell.tracker.follow(record.history, sound)
        if not all(where.sure for where in spell.found.values()):
            watch.read_soon()
        return spell.found

    def _spell(
        self, key: str, run: str, models: list[Model], seen: Mapping[str, Observation]
    ) -> _Spell:
        names, spell = frozenset(model.name for model in models), self._spells.get(key)
        passed = all(one.passed for one in seen.values())
        if not spell or spell.failing or not passed or (spell.run, spell.models) != (run, names):
            self._spells = {k: each for k, each in self._spells.items() if k in self._owners}
            self._worked_at = {k: at for k, at in self._worked_at.items() if k in self._owners}
            spell = self._spells[key] = _Spell(run, names, not passed)
        if passed and not all(one.skip for one in seen.values()):
            self._worked_at[key] = now = time.monotonic()
            spell.since = min(spell.since, now)
        return spell

    def _explain(self, seen: Observation, where: Whereabouts, target: Target) -> None:
        """Add the warnings, and keep `restart_on` from a restart that could not help."""
        said = Warn.CPU_FALLBACK in seen.warnings  # by the server itself
        if where.warning:
            seen.warnings[Warn.CPU_FALLBACK] = where.warning
        if target.require_gpu and where.sure:
            check_required(seen, where.on_gpu, timed=bool(target.min_tokens_per_s))
        # One that was never on a GPU may have started too early for the driver.
        hopeless = where.obstacle and not (said and where.obstacle == NEVER_SEEN)
        if Warn.CPU_FALLBACK in seen.warnings and hopeless:
            seen.incurable |= {Warn.CPU_FALLBACK, Warn.SLOW}
        if Warn.SLOW in seen.warnings and (view := self.view()).used and view.rivals:
            seen.warnings[Warn.SLOW] += f"; it shares its GPU: {holders_in_words(view.rivals)}"
            seen.incurable.add(Warn.SLOW)


def _note_gpus(
    record: _UnitRecord, reading: GpuReading, owners: Collection[str], run: str, *, settled: bool
) -> None:
    """Note which GPUs the unit uses. `settled`: it answered well before this reading."""
    ids = {use.gpu for use in reading.used_by(owners)}
    if settled and record.seen_in != run:  # this run may use other GPUs than the last
        if ids or not reading.faults_of(record.gpus):
            record.gpus, record.seen_in, record.does_without = tuple(sorted(ids)), run, None
        else:
            record.does_without = run
    elif ids:  # a GPU that is lost lists nobody, so none is dropped within a run
        record.gpus = tuple(sorted(ids.union(record.gpus)))


def _sets_layers(prober: Prober, model: str) -> bool:
    """Whether a client of Ollama chose how much of the model goes on the GPU."""
    options = prober.proxied.load_options(model, time.monotonic()) or {}
    return bool(options.get("num_gpu", -1) != -1)
