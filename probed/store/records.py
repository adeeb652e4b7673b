"""Converts values to and from the JSON text in the store. A record's keys are its field names.

The text goes through the standard `json`, not `msgspec.json`, which refuses the NaN, infinities
and lone surrogates that stores hold.
"""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from types import NoneType
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

import msgspec

from probed.model import Json
from probed.model.units import Incident
from probed.text import clip

INCIDENT_MAX_BYTES = 128 * 1024
FIELD_MAX_CHARS = 1000  # of a record's text fields, other than an incident's evidence

# What damaged text can raise when it is read, or an odd value when it is written.
JSON_ERRORS = (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError)
# Tried in turn until the evidence fits: characters per text, and items per list or object.
_TRIMS = ((8000, 200), (2000, 100), (500, 50), (100, 20))
_TRIM_DEPTH_MAX = 16

T = TypeVar("T")


class IncidentRow(NamedTuple):
    id: str
    target: str
    at: float
    text: str


def to_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=_to_builtins)


def _to_builtins(value: Any) -> Any:
    return msgspec.to_builtins(
        value, enc_hook=lambda odd: dict(odd) if isinstance(odd, Mapping) else str(odd)
    )


def from_text(text: str, cls: type[T]) -> T:
    """Read a stored record. Raises one of JSON_ERRORS if it is damaged."""
    record: T = _convert(json.loads(text), cls)
    return record


def _convert(value: Any, hint: Any) -> Any:
    """`msgspec.convert`, except that a field which can be empty is emptied if its type is wrong.

    An unreadable record gets the whole file set aside, which is too much for one such field.
    """
    try:
        return msgspec.convert(value, hint, strict=False)
    except msgspec.ValidationError:
        if isinstance(hint, type) and is_dataclass(hint) and isinstance(value, dict):
            hints = get_type_hints(hint)
            return hint(**{key: _convert(item, hints[key]) for key, item in value.items()})
        if hint in (str, bool, Json):
            return hint()
        if NoneType in get_args(hint):
            return None
        raise


def to_blob(name: str) -> bytes:
    """Names are blobs, because SQLite's text cannot hold a lone surrogate."""
    return name.encode("utf-8", "surrogatepass")


def from_blob(blob: bytes) -> str:
    return str(blob, "utf-8", "surrogatepass")


def incident_row(incident: Incident) -> IncidentRow:
    """The incident as stored, cut down to INCIDENT_MAX_BYTES."""
    record = {
        key: clip(value, FIELD_MAX_CHARS) if isinstance(value, str) else value
        for key, value in _to_builtins(replace(incident, evidence={})).items()
    }
    return IncidentRow(incident.id, incident.target, incident.at, _fit(record, incident.evidence))


def _fit(record: Json, evidence: Json) -> str:
    """The record's text, with as much of the evidence as fits."""
    for limits in (None, *_TRIMS):
        try:
            text = to_text(record | {"evidence": _trim(evidence, *limits) if limits else evidence})
        except JSON_ERRORS:
            continue
        if len(text) <= INCIDENT_MAX_BYTES:
            return text
    return to_text(record)


def _trim(value: Any, chars: int, items: int, depth: int = 0) -> Any:
    """A shortened copy. Lists keep their end, where the latest probes and journal lines are."""
    if isinstance(value, str):
        return clip(value, chars)
    if depth > _TRIM_DEPTH_MAX:
        return None
    if isinstance(value, Mapping):
        kept = list(value.items())[:items]
        return {clip(str(key), chars): _trim(item, chars, items, depth + 1) for key, item in kept}
    if isinstance(value, list | tuple):
        return [_trim(item, chars, items, depth + 1) for item in value[-items:]]
    return value


def to_incident(text: str, *, evidence: bool = True) -> Incident:
    incident = from_text(text, Incident)
    return incident if evidence else replace(incident, evidence={})
