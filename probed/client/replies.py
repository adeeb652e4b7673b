"""Whatever a chat function returns or raises, turned into a report and a result. No I/O."""

import socket
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from probed.detect import judge_text
from probed.model import Cause, Json

TEXT_MAX_CHARS = 64_000  # of a longer reply the end is judged, which is where loops are
ERROR_MAX_CHARS = 2000
CHAIN_MAX = 16

# These mean that the call itself is wrong, and say nothing about the server.
CALLERS_BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, ImportError)

_CAUSES = {cause.value: cause for cause in Cause}
_STATUSES = {
    401: Cause.AUTH,
    403: Cause.AUTH,
    404: Cause.NOT_FOUND,
    424: Cause.SERVER_ERROR,
    429: Cause.OVERLOADED,
    503: Cause.OVERLOADED,
}
_NETWORK_ERRORS = {
    socket.gaierror: Cause.DNS,
    ssl.SSLCertVerificationError: Cause.TLS,
    ConnectionRefusedError: Cause.REFUSED,
    TimeoutError: Cause.TIMEOUT,
    ConnectionResetError: Cause.RESET,
    BrokenPipeError: Cause.RESET,
}
# By name, since no HTTP library is imported here.
_NETWORK_NAMES = {
    "Timeout": Cause.TIMEOUT,
    "RemoteProtocol": Cause.RESET,
    "ReadError": Cause.RESET,
    "Disconnected": Cause.RESET,
    "Connect": Cause.REFUSED,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """An answer, or why there is none. An unavailable result never carries the garbage."""

    cause: Cause | None = None
    text: str = ""
    reply: Any = None  # as the chat function returned it
    error: Exception | None = None  # as the chat function raised it
    attempts: int = 1  # 0: the target was known to be unhealthy

    @property
    def ok(self) -> bool:
        return self.cause is None

    @property
    def outcome(self) -> Literal["ok", "unavailable"]:
        return "ok" if self.ok else "unavailable"


@dataclass(frozen=True, slots=True, kw_only=True)
class ParsedReply:
    """One reply or chunk, whichever package it came from."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    called_tool: bool = False
    error: Exception | None = None
    looped: Cause | None = None  # why we cut the stream short
    reply: Any = field(default=None, repr=False)

    def report(self) -> Json:
        """What to tell probed, so that it comes to the verdict that the application should get."""
        return {
            "text": self._words()[-TEXT_MAX_CHARS:],
            "error": self.looped or (self.error and _describe(self.error)),
            # Ollama says "stop" after a tool call.
            "finish_reason": "tool_calls" if self.called_tool else self.finish_reason,
        }

    def result(self, answer: Json | None, profile: str | None) -> Result:
        """probed's verdict stands, since it has the operator's thresholds and keeps the counts."""
        cause = known_cause((answer or {}).get("cause"))
        if cause is None and (self.error or self.looped or (answer or {}).get("outcome") != "ok"):
            cause = self._own_verdict(profile)
        if cause:
            return Result(cause=cause, error=self.error)
        return Result(text=self.text, reply=self.reply)

    def _words(self) -> str:
        """A model may spend all its tokens on sane thinking."""
        return self.text if self.text.strip() else self.reasoning

    def _own_verdict(self, profile: str | None) -> Cause | None:
        words = self._words()[-TEXT_MAX_CHARS:]
        judgement = judge_text(words, finish_reason=self.finish_reason, profile=profile or "prose")
        cause = known_cause(judgement.cause)
        if cause not in {None, Cause.EMPTY}:
            return cause
        if self.error:
            return _status_cause(self.error) or _network_cause(self.error) or Cause.SERVER_ERROR
        return self.looped or (None if self.called_tool else cause)


def known_cause(name: object) -> Cause | None:
    return _CAUSES.get(name) if isinstance(name, str) else None


def read(reply: Any) -> ParsedReply:
    """Understands strings, and OpenAI's and Ollama's replies and chunks as objects or dicts."""
    if reply is None or isinstance(reply, str):
        return ParsedReply(text=reply or "", reply=reply)
    choices = _get(reply, "choices")
    choice = choices[0] if choices else reply
    message = _get(choice, "message") or _get(choice, "delta") or choice
    if failure := _get(reply, "error"):
        return ParsedReply(error=RuntimeError(str(failure)))
    texts = ("content", "refusal", "text", "response")
    if message is reply and all(_get(reply, key) is None for key in (*texts, "choices", "usage")):
        raise TypeError(
            f"cannot find the text in a {type(reply).__name__}: the chat function must give "
            "a string, or a reply shaped like OpenAI's or Ollama's; for a stream, use stream()"
        )
    return ParsedReply(
        text=_first_string(message, *texts),
        reasoning=_first_string(message, "reasoning_content", "reasoning", "thinking"),
        finish_reason=_first_string(choice, "finish_reason", "done_reason") or None,
        called_tool=bool(_get(message, "tool_calls") or _get(message, "function_call")),
        reply=reply,
    )


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else getattr(value, key, None)


def _first_string(value: Any, *keys: str) -> str:
    for key in keys:
        found = _get(value, key)
        if isinstance(found, list):  # content in parts
            found = "".join(_first_string(part, "text") for part in found)
        if found and isinstance(found, str):
            return found
    return ""


def _describe(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}: {error}"[:ERROR_MAX_CHARS]
    return _network_cause(error) or f"{type(error).__name__}: {error}"[:ERROR_MAX_CHARS]


def _status(error: Exception) -> int | None:
    holders = (error, getattr(error, "response", None))
    codes = (getattr(holder, key, None) for holder in holders for key in ("status_code", "status"))
    return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)


def _status_cause(error: Exception) -> Cause | None:
    if (status := _status(error)) is None:
        return None
    return _STATUSES.get(status, Cause.BAD_REQUEST if status < 500 else Cause.SERVER_ERROR)


def _network_cause(error: Exception) -> Cause | None:
    chain = list(_chain(error))
    for kind, cause in _NETWORK_ERRORS.items():
        if any(isinstance(link, kind) for link in chain):
            return cause
    names = " ".join(type(link).__name__ for link in chain)
    return next((cause for word, cause in _NETWORK_NAMES.items() if word in names), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Packages wrap the socket's error, some of them `from None`."""
    for _ in range(CHAIN_MAX):
        if error is None:
            return
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
