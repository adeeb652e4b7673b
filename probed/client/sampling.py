"""A request's generation parameters: read for a report, and changed to break a loop. No I/O."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from probed.model import Json
from probed.reply.sampling import raised


def numbers(kwargs: Mapping[str, Any]) -> Json:
    """A request's numeric arguments. Nothing else is read, so no message leaves the application."""
    merged = {**kwargs, **_mapping(kwargs.get("extra_body")), **_mapping(kwargs.get("options"))}
    return {
        str(name): value
        for name, value in merged.items()
        if type(value) in (int, float) and abs(value) < 2**63
    }


def loosen(chat: Callable[..., Any], kwargs: Json) -> Json:
    """The arguments for a retry, in the place where `chat` takes them. No value is lowered."""
    values = raised(numbers(kwargs))
    named, takes_any = _parameters(chat)
    if "temperature" not in named and ("options" in named or "options" in kwargs):  # as Ollama
        return {**kwargs, "options": {**_mapping(kwargs.get("options")), **values}}
    return {**kwargs, **{name: values[name] for name in values if takes_any or name in named}}


def _mapping(value: Any) -> Json:
    """The fields that are set, of a dict or of Ollama's Options, which yields them in pairs."""
    try:
        return {name: each for name, each in dict(value).items() if each is not None}
    except (TypeError, ValueError):
        return {}


def _parameters(chat: Callable[..., Any]) -> tuple[set[str], bool]:
    try:
        parameters = inspect.signature(chat).parameters
    except (TypeError, ValueError):
        return set(), False
    return set(parameters), any(p.kind is p.VAR_KEYWORD for p in parameters.values())
