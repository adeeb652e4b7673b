"""Values as stored text. It is ASCII, so lone surrogates survive, as do NaN and infinity."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from probed.model.causes import Cause
from probed.model.units import Incident, Method, Outcome
from probed.text import clip

INCIDENT_MAX_BYTES = 128 * 1024
MATCHES_MAX = 100  # incidents looked at for the start of an id
FIELD_MAX_CHARS = 1000  # of an incident's own fields, beside the evidence

# What reading damaged text can raise.
UNDECODABLE = (ValueError, TypeError, KeyError, RecursionError)
# Ever tighter limits on the evidence: characters per text, and items per list or object.
_TRIMS = ((8000, 200), (2000, 100), (500, 50), (100, 20))
_TRIM_DEPTH_MAX = 16


class IncidentRow(NamedTuple):
    id: str
    target: str
    at: float
    text: str


def to_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def to_blob(name: str) -> bytes:
    """Names are blobs, because SQLite's text cannot hold a lone surrogate."""
    return name.encode("utf-8", "surrogatepass")


def from_blob(blob: bytes) -> str:
    return str(blob, "utf-8", "surrogatepass")


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, set | frozenset) else str(value)


def incident_row(incident: Incident) -> IncidentRow:
    record = {
        key: clip(value, FIELD_MAX_CHARS) if isinstance(value, str) else value
        for key, value in _plain(incident).items()
    }
    return IncidentRow(incident.id, incident.target, incident.at, _fit(record))


def _fit(record: dict[str, Any]) -> str:
    evidence = record["evidence"]
    for limits in (None, *_TRIMS):
        try:
            text = to_text(record | {"evidence": _trim(evidence, *limits)} if limits else record)
        except UNDECODABLE:
            continue
        if len(text) <= INCIDENT_MAX_BYTES:
            return text
    return to_text(record | {"evidence": {}})


def _trim(value: Any, chars: int, items: int, depth: int = 0) -> Any:
    """Lists keep their end: the latest probes and journal lines tell the most."""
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
    record = json.loads(text)
    if not evidence:
        record["evidence"] = {}
    record["method"] = Method(record["method"])
    record["outcome"] = Outcome(record["outcome"])
    record["cause"] = record["cause"] and Cause(record["cause"])
    return Incident(**record)


def named_by(prefix: str, matches: list[Incident]) -> Incident | None:
    """The incident with this very id, else the only one whose id begins so."""
    exact = [incident for incident in matches if incident.id == prefix]
    return (exact or matches)[0] if exact or (prefix and len(matches) == 1) else None
