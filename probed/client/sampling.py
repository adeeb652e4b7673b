"""A request's generation parameters: read for a report, and changed to break a loop. No I/O."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from probed.model import Json

DEFAULT_TEMPERATURE = 0.7  # assumed where the request leaves it to the server
# For each parameter, what a retry adds and where it stops.
STEPS = {"temperature": (0.3, 1.2), "frequency_penalty": (0.4, 1.2), "presence_penalty": (0.3, 0.9)}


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
    current = {"temperature": DEFAULT_TEMPERATURE, **numbers(kwargs)}
    raised = {}
    for name, (step, limit) in STEPS.items():
        value = current.get(name, 0.0)
        raised[name] = max(value, min(round(value + step, 2), limit))
    named, takes_any = _parameters(chat)
    if "temperature" not in named and ("options" in named or "options" in kwargs):  # as Ollama
        return {**kwargs, "options": {**_mapping(kwargs.get("options")), **raised}}
    return {**kwargs, **{name: raised[name] for name in raised if takes_any or name in named}}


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
