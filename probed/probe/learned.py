"""All that probed knows about one model on one target, what outdates it, and where it is kept."""

import hashlib
import json
import logging
import time
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Protocol, Self
from urllib.parse import quote

from probed.config.settings import Target
from probed.model import Json
from probed.model.probes import Asking
from probed.model.servers import MODELS_MAX
from probed.model.units import Run
from probed.probe.baseline import Baseline
from probed.probe.followups.deep import Passes
from probed.probe.followups.options import HIDDEN_TOKENS, RequestOptions
from probed.probe.followups.questions import Calibration
from probed.probe.followups.trials import Depth, Trial

log = logging.getLogger(__name__)

KIND = "baseline"
RECORDS_MAX = 2 * MODELS_MAX  # per target


class DocumentStore(Protocol):
    def get(self, kind: str, key: str) -> Json | None: ...
    def put(self, kind: str, key: str, value: Json) -> None: ...
    def delete(self, kind: str, key: str) -> None: ...
    def keys(self, kind: str, prefix: str = "") -> list[str]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Learned:
    # The server's kind and version, the model's digest, and how it is probed.
    subject: Mapping[str, str] = field(default_factory=dict)
    start: str = ""  # the id of the run in which it was last asked
    style: RequestOptions = field(default_factory=RequestOptions)
    style_passed: bool = False  # since the last start that probed did not cause
    passed_greedy: bool = False  # ever, at temperature 0
    baseline: Baseline | None = None
    renewing: bool = False  # the baseline's reply is out of date, though not its speed
    calibration: Calibration = field(default_factory=dict)
    deep_passes: Passes = field(default_factory=dict)
    fragile: bool = False  # probed's options may kill or hang it, so `style` outlives a run
    leaks: bool = False  # from its first probe, it has run on past the end of its turn
    reloads: bool = False  # a probe makes the server load it anew

    @property
    def ever_passed(self) -> bool:
        return self.passed_greedy or self.style_passed or self.baseline is not None

    @property
    def current(self) -> Baseline | None:
        """The baseline, if a reply can be compared with it."""
        return None if self.renewing else self.baseline

    @property
    def asking(self) -> Asking:
        return Asking.NONE if self.reloads else Asking.PLAIN if self.fragile else Asking.FULL

    def about(self, subject: Mapping[str, str]) -> Self:
        """This record, or a blank one for a new subject. What is unknown just now is no change."""
        known = {key: value for key, value in subject.items() if value}
        if any(self.subject.get(key, value) != value for key, value in known.items()):
            return type(self)(subject=known)
        if known.keys() <= self.subject.keys():
            return self
        return replace(self, subject={**self.subject, **known})

    def after(self, run: Run) -> Self:
        """What still holds in a new run."""
        if run.by_probed:
            return replace(self, start=run.id)  # the old baseline confirms the cure
        # Flags may have changed: the template, the context size, what made a retry necessary.
        hidden_tokens = self.style.min_tokens if self.style.min_tokens >= HIDDEN_TOKENS else 0
        return replace(
            self,
            start=run.id,
            style=self.style if self.fragile else RequestOptions(min_tokens=hidden_tokens),
            style_passed=False,
            renewing=self.baseline is not None,
            deep_passes={},
        )

    def styled(self, style: RequestOptions) -> Self:
        """Other options give another reply, though more tokens only give more of it."""
        same_reply = replace(style, min_tokens=0) == replace(self.style, min_tokens=0)
        renewing = self.renewing or (self.baseline is not None and not same_reply)
        return replace(self, style=style, style_passed=False, renewing=renewing)

    def passed(self) -> Self:
        greedy = self.passed_greedy or self.style.temperature == 0
        return replace(self, style_passed=True, passed_greedy=greedy)

    def learned(self, new: Baseline) -> Self:
        baseline = self.baseline.renewed(new) if self.baseline else new
        return replace(self, baseline=baseline, renewing=False)

    def to_json(self) -> Json:
        recalls = [n for key, n in self.deep_passes.items() if key.startswith(Depth.RECALL)]
        return asdict(self) | {
            "baseline": self.baseline and self.baseline.to_json(),
            "recalls": max(recalls, default=0),
        }

    @classmethod
    def from_json(cls, stored: Json, recall_tokens: int = 0) -> Self:
        fields = dict(stored)
        if recalls := fields.pop("recalls", 0):  # all that 0.1.0 kept of deep probes
            fields.setdefault("deep_passes", {Trial(Depth.RECALL, recall_tokens).key: recalls})
        style, baseline = fields.pop("style"), fields.pop("baseline")
        return cls(
            style=RequestOptions(**style),
            baseline=Baseline.from_json(baseline) if baseline else None,
            **fields,
        )


class LearnedStore:
    """One target's records in the store."""

    def __init__(self, target: Target, memory: DocumentStore) -> None:
        self._memory, self._recall_tokens = memory, target.recall_tokens
        self._prefix, self._request = _prefix(target), _request(target)

    def load(self, model: str) -> Learned:
        stored = self._memory.get(KIND, self._prefix + model)
        return _parsed(stored, self._request, model, self._recall_tokens)

    def save(self, model: str, record: Learned, in_use: Container[str]) -> None:
        stored = {"request": self._request, "at": time.time(), "record": record.to_json()}
        self._memory.put(KIND, self._prefix + model, stored)

        def worth(key: str) -> tuple[bool, float]:
            at = (self._memory.get(KIND, key) or {}).get("at", 0)
            return key.removeprefix(self._prefix) in in_use, at

        for key in sorted(self._memory.keys(KIND, self._prefix), key=worth)[:-RECORDS_MAX]:
            self._memory.delete(KIND, key)

    def clear(self) -> None:
        for key in self._memory.keys(KIND, self._prefix):
            self._memory.delete(KIND, key)


def stored_asking(target: Target, documents: Mapping[str, Json]) -> dict[str, Asking]:
    """What each of a target's models can be asked, by the documents of this module's KIND."""
    prefix, request = _prefix(target), _request(target)
    ours = {key.removeprefix(prefix): d for key, d in documents.items() if key.startswith(prefix)}
    return {model: _parsed(stored, request, model).asking for model, stored in ours.items()}


def _prefix(target: Target) -> str:
    return quote(target.name, safe="") + "/"


def _request(target: Target) -> str:
    """A hash, since extra_body may hold a secret."""
    request = [target.url, target.prompt, target.max_tokens, target.extra_body]
    spelled = json.dumps(request, sort_keys=True, default=str)
    return hashlib.sha256(spelled.encode()).hexdigest()[:16]


def _parsed(stored: Json | None, request: str, model: str, recall_tokens: int = 0) -> Learned:
    if not stored or stored.get("request") != request:
        return Learned()
    try:
        return Learned.from_json(stored["record"], recall_tokens)
    except (KeyError, TypeError, ValueError) as error:
        log.warning("the baseline of %s is unreadable (%r); learning anew", model, error)
        return Learned()
