"""Reads JSON that a server sent, in which any value may be missing or of the wrong type."""

import json
import math
from typing import Any

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.text import clip

NAME_MAX_CHARS = 512
COUNT_MAX = 2**53
JSON_MAX_VALUES = 200_000  # once parsed, `{},` takes over 20 times its size

_decode = json.JSONDecoder().decode


def parse_json(raw: bytes) -> Any:
    """Parse a body, or raise Fault. Invalid UTF-8 becomes U+FFFD, so it can still be judged."""
    if len(raw) > JSON_MAX_VALUES and sum(map(raw.count, b",[{")) > JSON_MAX_VALUES:
        raise Fault(Cause.BAD_BODY, f"the reply has over {JSON_MAX_VALUES:,} JSON values")
    try:
        return _decode(raw.decode("utf-8", "replace").removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        raise Fault(Cause.BAD_BODY, "the reply is not valid JSON") from None


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def mappings(value: Any) -> list[Json]:
    return [item for item in sequence(value) if isinstance(item, dict)]


def string(value: Any) -> str:
    """Text that can be encoded: a lone surrogate becomes U+FFFD."""
    if not isinstance(value, str):
        return ""
    if value.isascii():
        return value
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def label(value: Any) -> str:
    """A name, a version or the like, cut to a safe length."""
    if type(value) is str and len(value) <= NAME_MAX_CHARS and value.isascii():
        return value
    return clip(string(value), NAME_MAX_CHARS)


def real(value: Any) -> float | None:
    """Any number. Null is NaN, since that is how servers write it."""
    if value is None:
        return math.nan
    if type(value) is float or (type(value) is int and abs(value) <= COUNT_MAX):
        return float(value)
    return None


def amount(value: Any) -> float | None:
    """A finite number that is not negative."""
    return float(value) if type(value) in (int, float) and 0 <= value <= COUNT_MAX else None


def count(value: Any) -> int | None:
    found = amount(value)
    return None if found is None else int(found)


def merged(base: Json, extra: Json) -> Json:
    """`base` with `extra` laid over it, at every depth."""
    result = dict(base)
    for key, value in extra.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result
