"""What probed has learned about one model on one target, when it expires, and its storage."""

import hashlib
import json
import logging
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self
from urllib.parse import quote

import msgspec

from probed.config.settings import Target
from probed.model import Json
from probed.model.probes import Asking
from probed.model.servers import MODELS_MAX
from probed.model.units import Run
from probed.probe.baseline import Baseline
from probed.probe.followups.options import RequestOptions
from probed.probe.followups.passes import Passes
from probed.probe.followups.questions import Calibration
from probed.probe.followups.trials import Depth, Trial
from probed.probe.followups.waits import Harm, HarmWait, after_harm

log = logging.getLogger(__name__)

KIND = "baseline"
RECORDS_MAX = 2 * MODELS_MAX  # per target


class DocumentStore(Protocol):
    """The part of the store that a prober uses."""

    def get(self, kind: str, key: str) -> Json | None: ...
    def put(self, kind: str, key: str, value: Json) -> None: ...
    def delete(self, kind: str, key: str) -> None: ...
    def keys(self, kind: str, prefix: str = "") -> list[str]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Learned:
    """One model's record. The field names are its keys in the store, so they must not change."""

    # What was probed: the server's kind and version, the model's digest, and the kind of probe.
    subject: Mapping[str, str] = field(default_factory=dict)
    start: str = ""  # the id of the server's run in which it was last probed
    style: RequestOptions = field(default_factory=RequestOptions)  # how to ask it
    style_passed: bool = False  # `style` passed since the last start that probed did not cause
    passed_greedy: bool = False  # it has passed at temperature 0 at some time
    baseline: Baseline | None = None
    renewing: bool = False  # the baseline's reply must be learned again; its speed still holds
    calibration: Calibration = field(default_factory=dict)  # which test questions it can answer
    deep_passes: Passes = field(default_factory=dict)
    made_tool_call: bool = False  # in any run: new flags or a new version are what breaks it
    fragile: bool = False  # probed's request options may crash or hang it, so `style` is kept
    leaks: bool = False  # it has always generated past the end of its turn, so that is no fault
    reloads: bool = False  # a probe makes the server reload it, so it is not probed
    # By `Harm`: when what did it is tried again. A wait outlasts its reason, so that it can grow.
    waits: Mapping[str, HarmWait] = field(default_factory=dict)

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
        """This record, or a blank one if the subject changed. An empty value is not a change."""
        known = {key: value for key, value in subject.items() if value}
        changed = {key for key, value in known.items() if self.subject.get(key, value) != value}
        if changed:
            upgraded = changed == {"version"}
            return type(self)(subject=known, made_tool_call=upgraded and self.made_tool_call)
        if known.keys() <= self.subject.keys():
            return self
        return replace(self, subject={**self.subject, **known})

    def after(self, run: Run) -> Self:
        """The part of this record that still holds after the server has restarted."""
        if run.by_probed:
            return replace(self, start=run.id)  # keep the baseline, to confirm the cure with
        # Someone else restarted it, perhaps with another template, context size or other flags.
        return replace(
            self,
            start=run.id,
            style=self.style
            if self.fragile
            else RequestOptions(min_tokens=self.style.hidden_tokens),
            style_passed=False,
            renewing=self.baseline is not None,
            deep_passes={},
        )

    def harmed(self, harm: Harm, wall: float) -> Self:
        return replace(
            self, waits={**self.waits, harm: after_harm(harm, self.waits.get(harm), wall)}
        )

    def with_waits(self, wall: float) -> Self:
        """With a wait for each reason not to ask. Releases up to 0.2.0 stored none."""
        reasons = {Harm.RELOADS: self.reloads, Harm.OPTIONS: self.style.lacks_options}
        record = self
        for harm in (each for each, holds in reasons.items() if holds and each not in self.waits):
            record = record.harmed(harm, wall)
        return record

    def may_try(self, harm: Harm, wall: float, share: float = 1) -> bool:
        """Whether this share of the wait after `harm` has passed, or there is none."""
        return harm not in self.waits or self.waits[harm].over(wall, share)

    def styled(self, style: RequestOptions) -> Self:
        """With new request options. Any change but more tokens outdates the baseline's reply."""
        same_reply = replace(style, min_tokens=0) == replace(self.style, min_tokens=0)
        renewing = self.renewing or (self.baseline is not None and not same_reply)
        return replace(self, style=style, style_passed=False, renewing=renewing)

    def passed(self) -> Self:
        """After a probe has passed with the current options."""
        greedy = self.passed_greedy or self.style.temperature == 0
        return replace(self, style_passed=True, passed_greedy=greedy)

    def learned(self, new: Baseline) -> Self:
        """With a new baseline. If there was one before, its speed is kept."""
        baseline = self.baseline.renewed(new) if self.baseline else new
        return replace(self, baseline=baseline, renewing=False)


class LearnedStore:
    """One target's records in the store."""

    def __init__(self, target: Target, store: DocumentStore) -> None:
        self._store, self._recall_tokens = store, target.recall_tokens or 0
        self._prefix, self._request = _prefix(target), request_hash(target)

    def load(self, model: str) -> Learned:
        stored = self._store.get(KIND, self._prefix + model)
        return _parsed(stored, self._request, model, self._recall_tokens)

    def save(self, model: str, record: Learned, in_use: Container[str]) -> None:
        """Store a record. Beyond RECORDS_MAX, the oldest go first, and those `in_use` last."""
        stored = {
            "request": self._request,
            "at": time.time(),
            "record": msgspec.to_builtins(record),
        }
        self._store.put(KIND, self._prefix + model, stored)

        def priority(key: str) -> tuple[bool, float]:
            at = (self._store.get(KIND, key) or {}).get("at", 0)
            return key.removeprefix(self._prefix) in in_use, at

        for key in sorted(self._store.keys(KIND, self._prefix), key=priority)[:-RECORDS_MAX]:
            self._store.delete(KIND, key)

    def clear(self) -> None:
        for key in self._store.keys(KIND, self._prefix):
            self._store.delete(KIND, key)


def stored_asking(target: Target, documents: Mapping[str, Json]) -> dict[str, Asking]:
    """How each of a target's models may be probed, from the store's documents of KIND."""
    prefix, request = _prefix(target), request_hash(target)
    ours = {key.removeprefix(prefix): d for key, d in documents.items() if key.startswith(prefix)}
    return {model: _parsed(stored, request, model).asking for model, stored in ours.items()}


def _prefix(target: Target) -> str:
    return quote(target.name, safe="") + "/"


def request_hash(target: Target) -> str:
    """Identifies the probe's request. It is a hash, since extra_body may hold a secret."""
    request = [target.url, target.prompt, target.max_tokens, target.extra_body]
    spelled = json.dumps(request, sort_keys=True, default=str)
    return hashlib.sha256(spelled.encode()).hexdigest()[:16]


def _parsed(stored: Json | None, request: str, model: str, recall_tokens: int = 0) -> Learned:
    """The stored record, or a blank one if it is damaged or was learned with another request."""
    if not stored or stored.get("request") != request:
        return Learned()
    try:
        record = dict(stored["record"])
        if recalls := record.get("recalls"):  # all that 0.1.0 stored about deep probes
            record.setdefault("deep_passes", {Trial(Depth.RECALL, recall_tokens).key: recalls})
        return msgspec.convert(record, Learned, strict=False)
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        log.warning("the baseline of %s is unreadable (%r); learning anew", model, error)
        return Learned()
