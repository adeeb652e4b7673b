"""The models that a target's server holds, and what probed knows of each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from random import Random

from probed.activity import skipping
from probed.activity.samples import WorkSample
from probed.activity.signs import Activity, WorkDone
from probed.activity.skipping import Use
from probed.config import Target
from probed.model import Json
from probed.model.causes import Verdict
from probed.model.probes import SERVER, Asking, ProbeResult, Skip
from probed.model.servers import Model, Residence
from probed.model.units import Run
from probed.probe.baseline import Baseline
from probed.probe.followups.deep import DeepProbes
from probed.probe.followups.options import RequestOptions
from probed.probe.followups.sequence import ProbeSequence
from probed.probe.learned import RECORDS_MAX, DocumentStore, Learned, LearnedStore
from probed.probe.passes import PassedModels

TIMER_PATTERN = "llama-server|--sleep-idle-seconds"  # the command lines that `idle_timer` reads
CORRUPTION_TOLD_S = 3600.0  # after the last corrupted request
_KIND = "residents"
_SLEEP_FLAG = re.compile(r"--sleep-idle-seconds[=\s]+(-?\d{1,9})\b")
_NO_CACHE_FLAG = re.compile(r"\s(--cache-ram|-cram)[=\s]+0(\s|$)")
_SEVERITY = {verdict: rank for rank, verdict in enumerate(Verdict)}
_RNG = Random()  # shared, since one for each of 1,000 targets would take megabytes


@dataclass(slots=True)
class ModelState:
    """All that one target keeps about one model between rounds."""

    asked_at: float | None = None  # when this target's last served probe began, since it loaded
    sequence: ProbeSequence | None = None  # with what was learned; None until it is first asked
    result: ProbeResult | None = None
    result_at: float = 0.0  # monotonic

    # Signs of work, while it does not answer.
    silence: Activity = field(default_factory=Activity)  # during the latest time-out
    last_silent: WorkSample | None = None
    overloaded_since: WorkSample | None = None
    work_done: WorkDone | None = None

    def answered(self) -> None:
        self.last_silent = self.overloaded_since = self.work_done = None


class Uses(dict[str, Use]):
    """By model. Targets on one server share them, or each would take the other for a user."""


class LoadedModels:
    """A target's models. Without a `store`, nothing that it learns is saved."""

    def __init__(
        self, target: Target, store: DocumentStore | None, uses: Uses, rng: Random = _RNG
    ) -> None:
        self.listed: dict[str, Model] = {}  # by the latest survey
        self.judged: dict[str, ModelState] = {}  # in the latest round
        self.worst: tuple[ProbeResult, float] | None = None  # the worst of those, and when
        self.timer_s: float | None = None  # the server's idle timer; 0: it has none
        self._states: dict[str, ModelState] = {}  # least recently used first
        self._store, self._uses, self._rng = store, uses, rng
        self._awake: set[str] | None = None  # None: not seen in this run of the server
        self._corrupted: int | None = None  # the server's count, when last read
        self._corruption = 0, -inf  # how much of it came in the latest spell, and when it last rose
        self.configure(target)
        stored = store.get(_KIND, target.name) if store else None
        self._stored = stored if stored and stored["url"] == target.url else {}
        # A dead server cannot say what it ran, and that may decide which unit to restart.
        self.last_running = [Model(**fields) for fields in self._stored.get("models", [])]
        self._sleeps = bool(self._stored.get("sleeps"))

    def configure(self, target: Target) -> None:
        self._target = target
        self._learned = LearnedStore(target, self._store) if self._store else None
        self._passed = PassedModels(target, self._store)
        for state in self._states.values():
            state.sequence = None

    def state(self, name: str) -> ModelState:
        known = self._states.pop(name, None)
        state = self._states[name] = known or ModelState()
        if len(self._states) > RECORDS_MAX:
            del self._states[next(iter(self._states))]
        return state

    def keep(self, results: Mapping[str, ProbeResult | None], now: float) -> None:
        """Keep a round's results. A model that was skipped keeps its last, until it is gone."""
        for name in self.judged.keys() - results.keys():
            self.judged[name].result = None
        self.judged = {name: self.state(name) for name in results}
        for name, result in results.items():
            if result:
                self.judged[name].result, self.judged[name].result_at = result, now
        self.worst = max(
            ((state.result, state.result_at) for state in self.judged.values() if state.result),
            key=lambda each: (_severity(each[0]), len(each[0].warnings), each[1]),
            default=self.worst,
        )

    # What the server holds.

    @property
    def awake(self) -> list[Model]:
        return [model for model in self.listed.values() if model.residence is Residence.READY]

    def run_ended(self) -> None:
        self._awake = None
        for state in self._states.values():
            state.asked_at = None

    def update(
        self,
        models: Sequence[Model],
        now: float,
        *,
        on_demand: bool,
        worked: bool,
        requests: int | None,
        proxied: Mapping[str, bool],
    ) -> set[str]:
        """Take in a survey, and return the names of the models that have just loaded.

        `worked`: the server has computed. `requests`: it was seen serving, and got this many new.
        `proxied`: the models that the proxy saw used, and whether the latest reply was sound.
        """
        dozes = any(m.residence is Residence.ASLEEP and not m.cannot_wake for m in models)
        self._sleeps = self.timer_s != 0 and (self._sleeps or (dozes and not on_demand))
        self._note_corrupted(models, now)
        self.listed = {model.name: self._with_timer(model) for model in models}
        awake = {model.name for model in self.awake}
        loaded = set() if self._awake is None else awake - self._awake
        for name in (self._awake or set()) - awake:
            self._uses.pop(name, None)
            self.state(name).asked_at = None
        self._awake = awake
        for name in awake:
            model = self.listed[name]
            used = name in loaded or (worked and model.use_mark is None) or requests is not None
            use = skipping.note_use(
                self._use(name), model, now, worked=used or name in proxied, requests=requests or 0
            )
            # Only uses since the last sound reply bring the next probe nearer.
            self._uses[name] = replace(use, count=0) if proxied.get(name) else use
        self._remember()
        return loaded

    def refresh(self, models: Sequence[Model]) -> None:
        """Take in a second survey within one round. New models wait for the next round."""
        found = {model.name: self._with_timer(model) for model in models}
        self.listed = {
            name: found.get(name) or replace(model, residence=Residence.ASLEEP)
            for name, model in self.listed.items()
        }

    def adopt(self, model: Model) -> None:
        """List a model that probed is about to load, so that the load is not taken for a use."""
        self.listed[model.name] = model
        self._awake = {model.name}

    def corruption(self, now: float) -> str:
        """What the server has lately said of NaN in its replies, or ""."""
        count, rose_at = self._corruption
        if now - rose_at >= CORRUPTION_TOLD_S:
            return ""
        return f"the server has found NaN in the logits of {count} request{'s' * (count > 1)}"

    def _note_corrupted(self, models: Sequence[Model], now: float) -> None:
        """The first count may be of long ago, so only a rise is told of."""
        total = next((model.corrupted for model in models if model.corrupted is not None), None)
        if total is None:
            return
        before, self._corrupted = self._corrupted, total
        if before is not None and total < before:  # it was restarted
            before, self._corruption = 0, (0, -inf)
        if before is not None and total > before:
            earlier = self._corruption[0] if self.corruption(now) else 0
            self._corruption = earlier + total - before, now

    # Whether a probe would disturb a model.

    def lately_used(self, now: float) -> bool:
        used = (self._use(model.name).used_at for model in self.awake)
        return any(at is not None and now - at < self._target.max_verdict_age for at in used)

    @property
    def use_is_hidden(self) -> bool:
        """Whether a model has an idle timer, but its server does not show who resets it."""
        return any(model.expires and model.use_mark is None for model in self.listed.values())

    def skip_reason(self, model: Model, now: float, evicts_cache: bool) -> tuple[Skip, str] | None:
        asked_at = self.state(model.name).asked_at
        return skipping.skip_reason(
            self._use(model.name),
            model,
            None if asked_at is None else now - asked_at,
            evicts_cache=evicts_cache,
            interval_s=self._target.interval,
            max_age_s=self._target.max_verdict_age,
        )

    @contextmanager
    def probing(self, name: str) -> Iterator[None]:
        self._uses[name] = replace(self._use(name), probing=True)
        try:
            yield
        finally:
            self._uses[name] = replace(self._use(name), probing=False)

    def served(self, name: str, began: float, now: float) -> None:
        mark = self.listed[name].use_mark if name in self.listed else None
        self._uses[name] = Use(probed_at=now, mark=mark, used_at=self._use(name).used_at or now)
        self.state(name).asked_at = began

    def asked_since(self, moment: float) -> bool:
        return any(use.probing or (use.probed_at or 0) > moment for use in self._uses.values())

    # What was learned of a model.

    @contextmanager
    def learning(self, name: str, subject: Mapping[str, str], run: Run) -> Iterator[ProbeSequence]:
        """The model's sequence of requests. What it learns within the block is stored."""
        state = self.state(name)
        before, earlier = self._record(name), state.sequence
        self._note_pass(name, before)  # a store of 0.2.0 or older shows it only by this record
        record = before.about(subject)
        if state.sequence is None or not before.subject.items() <= record.subject.items():
            state.sequence = ProbeSequence(self._target, record, self._rng)
        sequence = state.sequence
        sequence.record = record
        sequence.set_run(run)
        try:
            yield sequence
        finally:
            # Some servers show a model's kind only by refusing the wrong kind of probe, in each
            # run. Such a refusal must not replace what was learned with the right kind.
            other_kind = (
                not record.ever_passed and before.about({**subject, "probe": ""}).ever_passed
            )
            # A rebaseline while the request was out has dropped this sequence.
            if state.sequence is sequence and other_kind and not sequence.record.ever_passed:
                state.sequence = earlier
            elif state.sequence is sequence and self._learned and sequence.record != before:
                self._learned.save(name, sequence.record, in_use=self._states)
                self._note_pass(name, sequence.record)

    def never_passed(self, name: str) -> bool:
        """Whether no probe of this model is known to have passed. SERVER stands for all."""
        if name == SERVER:
            running = (model.name for model in self.last_running if model.name != SERVER)
            return not self._passed and all(map(self.never_passed, running))
        digest = self.listed[name].digest if name in self.listed else ""
        record = self._record(name).about({"digest": digest})
        return not (record.ever_passed or self._passed.has(name, digest))

    def baseline(self, name: str) -> Baseline | None:
        return self._record(name).baseline

    def safe_asking(self, name: str) -> Asking:
        return self._record(name).asking

    def limit_asking(self, name: str, asking: str) -> None:
        """Apply what the daemon has learned about harmful requests, for `probed check`."""
        style = RequestOptions().plain() if asking == Asking.PLAIN else RequestOptions()
        record = Learned(style=style, fragile=asking == Asking.PLAIN, reloads=asking == Asking.NONE)
        self.state(name).sequence = ProbeSequence(self._target, record, self._rng)

    def deep(self, name: str) -> DeepProbes | None:
        state = self._states.get(name)
        return state.sequence.deep if state and state.sequence else None

    def ask_again(self, name: str) -> None:
        """Resume probes that used to reload the model: its clients' load options are now known."""
        if self.safe_asking(name) is Asking.NONE:
            record = replace(self._record(name), reloads=False)
            self.state(name).sequence = None
            if self._learned:
                self._learned.save(name, record, in_use=self._states)

    def rebaseline(self) -> None:
        """Forget what was learned of every model, except that it has passed."""
        self.configure(self._target)
        if self._learned:
            self._learned.clear()

    def _note_pass(self, name: str, record: Learned) -> None:
        if record.ever_passed:
            self._passed.add(name, record.subject.get("digest", ""))

    def _record(self, name: str) -> Learned:
        if (state := self._states.get(name)) and state.sequence:
            return state.sequence.record
        return self._learned.load(name) if self._learned else Learned()

    def _use(self, name: str) -> Use:
        return self._uses.get(name) or Use()

    def _with_timer(self, model: Model) -> Model:
        idle_unload = 0 if self._target.keep_loaded else self._target.idle_unload
        timer_s = self.timer_s if idle_unload is None else idle_unload
        if timer_s:
            return replace(model, expires=True, idle_s=timer_s)
        if idle_unload == 0:
            return replace(model, expires=False)
        return replace(model, expires=True) if timer_s is None and self._sleeps else model

    def _remember(self) -> None:
        if running := [m for m in self.listed.values() if m.residence is not Residence.ASLEEP]:
            self.last_running = running
        models = [_kept(model) for model in self.last_running]
        stored = {"url": self._target.url, "models": models, "sleeps": self._sleeps}
        if self._store and stored != self._stored:
            self._stored = stored
            self._store.put(_KIND, self._target.name, stored)


def idle_timer(command_lines: Sequence[str]) -> float | None:
    """llama-server's idle timer, which its API does not show. 0: it has none. None: unknown."""
    for line in command_lines:
        if flag := _SLEEP_FLAG.search(line):
            return max(int(flag[1]), 0)
    return 0 if any("llama-server" in line for line in command_lines) else None


def lacks_ram_cache(command_lines: Sequence[str]) -> bool:
    """Whether llama-server has nowhere to put the cached prompt that a probe displaces."""
    return any(map(_NO_CACHE_FLAG.search, command_lines))


def _severity(result: ProbeResult) -> int:
    """A model that has never passed says less about its server than any other."""
    return -1 if result.unproven else _SEVERITY[result.verdict]


def _kept(model: Model) -> Json:
    """What to store of a model, to load it as it was. `use_mark` changes, so it is blanked."""
    return {
        "name": model.name,
        "embedding": model.embedding,
        **({"reranks": True} if model.reranks else {}),
        "context_length": model.context_length,
        "expires": model.expires,
        "use_mark": model.use_mark and "unknown",
    }
