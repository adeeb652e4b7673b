"""The size of a real request, which is all that a deep probe copies of it."""

from collections.abc import Mapping
from dataclasses import dataclass

CHARS_PER_TOKEN = 3  # on the low side, so that the probe goes at least as far as the request

_PROMPT_KEYS = ("system", "messages", "prompt", "input", "tools")


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestShape:
    """0 is unknown."""

    prompt_tokens: int = 0
    reply_tokens: int = 0
    parallel: int = 0  # requests in flight, with this one


def prompt_tokens(request: Mapping[str, object]) -> int:
    return sum(len(str(request.get(key, ""))) for key in _PROMPT_KEYS) // CHARS_PER_TOKEN
