"""The models that a target's server holds, who has used them, and which ran there last."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from probed.config import Target
from probed.model import Json
from probed.probe import etiquette
from probed.probe.etiquette import Visit
from probed.probe.examiner import Memory
from probed.recovery.state import Reading
from probed.servers.base import Model, Residence

TELLS_OF_TIMER = "llama-server|--sleep-idle-seconds"  # the command lines that `idle_timer` reads
_KIND = "residents"
_SLEEP_FLAG = re.compile(r"--sleep-idle-seconds[=\s]+(-?\d{1,9})\b")


def idle_timer(command_lines: Sequence[str]) -> float | None:
    """llama-server's idle timer, which its API does not show. 0: it has none. None: unknown."""
    for line in command_lines:
        if flag := _SLEEP_FLAG.search(line):
            return max(int(flag[1]), 0)
    return 0 if any("llama-server" in line for line in command_lines) else None


def _kept(model: Model) -> Json:
    """Enough to load it as it was. The mark changes with each use, so only its presence is kept."""
    return {
        "name": model.name,
        "embedding": model.embedding,
        "context_length": model.context_length,
        "expires": model.expires,
        "use_mark": model.use_mark and "unknown",
    }


class Visits(dict[str, Visit]):
    """By model. Targets on one server share them, or each would take the other for a user."""


class Residents:
    def __init__(self, target: Target, memory: Memory | None, visits: Visits) -> None:
        self.target = target
        self.models: dict[str, Model] = {}
        self.timer_s: float | None = None  # from the server's command line
        self._memory = memory
        self._visits = visits
        self._met: set[str] = set()  # the models that this target has asked since they loaded
        self._awake: set[str] | None = None  # None: not seen since the server started
        stored = memory.get(_KIND, target.name) if memory else None
        self._stored = stored if stored and stored["url"] == target.url else {}
        # A dead server cannot say what it ran, and that may decide which unit to restart.
        self.last_running = [Model(**fields) for fields in self._stored.get("models", [])]
        self._sleeps = bool(self._stored.get("sleeps"))

    @property
    def lull_s(self) -> float:
        return min(self.target.interval, etiquette.LULL_MAX_S)

    @property
    def use_is_hidden(self) -> bool:
        """Whether a model has an idle timer, but its server does not show who resets it."""
        return any(model.expires and model.use_mark is None for model in self.models.values())

    def forget(self) -> None:
        """The server has started anew."""
        self._met, self._awake = set(), None

    def update(
        self, models: Sequence[Model], now: float, *, on_demand: bool, worked: bool
    ) -> set[str]:
        """Take in a survey, and return the names of the models that have just loaded."""
        if not on_demand and any(model.residence is Residence.ASLEEP for model in models):
            self._sleeps = True
        self.models = {model.name: self._with_timer(model) for model in models}
        awake = {name for name, m in self.models.items() if m.residence is Residence.READY}
        loaded = set() if self._awake is None else awake - self._awake
        for name in (self._awake or set()) - awake:
            self._visits.pop(name, None)
        self._awake, self._met = awake, self._met & awake
        for name in awake:
            model = self.models[name]
            used = name in loaded or (worked and model.use_mark is None)
            self._visits[name] = etiquette.notice(self._visit(name), model, now, worked=used)
        self._remember()
        return loaded

    def reason_to_wait(self, model: Model, now: float, evicts_cache: bool) -> Reading | None:
        visit = self._visit(model.name)
        return etiquette.reason_to_wait(
            visit if model.name in self._met else replace(visit, probed_at=None),
            model,
            now,
            # A little less than the time between two looks, so that jitter costs no extra one.
            lull_s=0.9 * self.lull_s if evicts_cache else 0,
            patience_s=self.target.turn_wait,
        )

    def adopt(self, model: Model) -> None:
        """probed itself is about to load it, which is no sign of a user."""
        self.models[model.name] = model
        self._awake = {model.name}

    def refresh(self, models: Sequence[Model]) -> None:
        """A second survey within one round. Models that are new wait for the next."""
        found = {model.name: self._with_timer(model) for model in models}
        self.models = {
            name: found.get(name) or replace(model, residence=Residence.ASLEEP)
            for name, model in self.models.items()
        }

    @contextmanager
    def asking(self, name: str) -> Iterator[None]:
        self._visits[name] = replace(self._visit(name), asking=True)
        try:
            yield
        finally:
            self._visits[name] = replace(self._visit(name), asking=False)

    def visited(self, name: str, now: float) -> None:
        mark = self.models[name].use_mark if name in self.models else None
        self._visits[name] = Visit(probed_at=now, mark=mark)
        self._met.add(name)

    def still_owed(self, name: str) -> None:
        """A probe was not served, so the next need not wait for somebody else's use."""
        self._met.discard(name)

    def asked_since(self, moment: float) -> bool:
        return any(v.asking or (v.probed_at or 0) > moment for v in self._visits.values())

    def _visit(self, name: str) -> Visit:
        return self._visits.get(name) or Visit()

    def _with_timer(self, model: Model) -> Model:
        timer_s = self.timer_s if self.target.idle_unload is None else self.target.idle_unload
        if timer_s:
            return replace(model, expires=True, idle_s=timer_s)
        if self.target.idle_unload == 0:
            return replace(model, expires=False)
        return replace(model, expires=True) if timer_s is None and self._sleeps else model

    def _remember(self) -> None:
        if running := [m for m in self.models.values() if m.residence is not Residence.ASLEEP]:
            self.last_running = running
        models = [_kept(model) for model in self.last_running]
        stored = {"url": self.target.url, "models": models, "sleeps": self._sleeps}
        if self._memory and stored != self._stored:
            self._stored = stored
            self._memory.put(_KIND, self.target.name, stored)
