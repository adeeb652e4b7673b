"""What a reply or a stream's chunk holds, in any API's shape, as a dict or a package's object.

It reads OpenAI's chat, completions and Responses, Anthropic's messages, and Ollama's chat and
generate. Any value may be missing or of the wrong type.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from typing import Any

from probed.detect import Token
from probed.reply.fields import amount, count, label, real

CHOICES_MAX = 16  # later choices are not read
TOP_MAX = 20  # of the likeliest candidates for a token
NANOSECONDS = 1e9

_Getter = Callable[[str], Any]

_FINISH_REASONS = {
    "max_tokens": "length",
    "max_output_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "eos_token": "stop",
    "completed": "stop",
    "tool_use": "tool_calls",
    "function_call": "tool_calls",
    "refusal": "content_filter",
    "cancelled": "abort",
    "aborted": "abort",
    "failed": "error",
}
_NOT_GENERATED = ("load", "unload", "queued", "in_progress")
_TEXT_BLOCKS = ("text", "output_text", "refusal", "text_delta")
_REASONING_BLOCKS = ("thinking", "reasoning_text", "summary_text", "thinking_delta")
_CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use")
_CALL_ITEMS = ("function_call", "custom_tool_call", "mcp_call")
_CALL_DELTAS = ("_arguments.delta", "_input.delta")
_NOT_OBJECTS = (str, int, float, list)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# Text cannot look like these, since the quotes in it are escaped.
_TOKEN = re.compile(
    rb'"(?:finish_reason": ?null|done": ?false|type": ?"(?:content_block_|response[\w.]+\.)delta")'
)


class Dialect(StrEnum):
    """An API's way of wording replies and errors."""

    OPENAI = auto()
    OLLAMA = auto()
    ANTHROPIC = auto()
    RESPONSES = auto()


@dataclass(slots=True)
class CallChunk:
    """A tool call, or the piece of it that a chunk carries."""

    arguments: str = ""  # JSON text, or a custom tool's free text
    name: str = ""  # as a rule, only in the first piece
    id: str = ""
    index: int | None = None  # ties a stream's pieces together


@dataclass(slots=True)
class ChoiceChunk:
    """One of a reply's answers, or the piece of it that a chunk carries."""

    index: int = 0
    text: str = ""  # a refusal is text too
    reasoning: str = ""
    calls: Sequence[CallChunk] = ()
    non_text: bool = False  # a tool call, an image or audio
    finish: str | None = None  # the finish reason, in the words of OpenAI's chat
    logprobs: Sequence[Any] = ()  # entries for `read_tokens`
    malformed: str = ""  # what had the wrong type, and was skipped

    @property
    def arguments(self) -> str:
        """Those of its tool calls, with a line break between two calls."""
        return "\n".join([call.arguments for call in self.calls]) if self.calls else ""


@dataclass(slots=True)
class Chunk:
    """A whole reply or one chunk of a stream. It has no choices if it holds only counts."""

    choices: Sequence[ChoiceChunk] = ()
    model: str = ""
    dialect: Dialect | None = None  # None for a bare message, count or error
    partial: bool = False  # it is part of a stream, so a last frame is due
    whole: bool = False  # it is OpenAI's reply to a request that was not streamed
    last: bool = False  # it ends a stream
    continues: bool = False  # it carries on from the prompt, and answers no message
    recap: bool = False  # it repeats what earlier chunks carried
    error: Any = None  # as the server sent it
    order: str = ""  # "load" or "unload", where Ollama did that in place of generating
    completion_tokens: int | None = None  # so far, in all choices
    prompt_tokens: int | None = None
    tokens_per_s: float | None = None
    load_s: float | None = None


def read_chunk(reply: Any, choices_max: int = CHOICES_MAX) -> Chunk | None:
    """Read a whole reply or one chunk. Returns None for an unknown shape."""
    get = _getter(reply)
    kind, name = _string(get("type")), get("object")
    if error := get("error"):
        # Beside the error there may be its status or its type.
        whole = isinstance(error, str) or (type(reply) is dict and name != "response")
        return Chunk(model=_string(get("model")), error=reply if whole else error, last=True)
    if kind in ("error", "response.error") or name == "error":
        return Chunk(error=reply, last=True)
    if name == "response":
        chunk = _response(get)
        chunk.dialect = Dialect.RESPONSES
    elif isinstance(choices := get("choices"), list | tuple):
        chunk = _openai(get, name, choices, choices_max)
    elif kind.startswith("response."):
        chunk = _response_event(get, kind)
        chunk.dialect, chunk.partial = Dialect.RESPONSES, True
    elif kind and (event := _anthropic(get, kind)):
        chunk = event
        chunk.dialect, chunk.partial = Dialect.ANTHROPIC, kind != "message"
    else:
        return _ollama(get)
    return chunk


def token_mark(frame: bytes) -> bytes:
    """The bytes that show an unparsed frame to be from the middle of a stream, if it has any."""
    found = _TOKEN.search(frame)
    return found[0] if found else b""


def read_tokens(entries: Sequence[Any], *, with_text: bool) -> list[Token]:
    """The logprobs of a chunk. `with_text`, for parsed JSON, adds each token's text and rivals."""
    tokens = []
    for entry in entries:
        if (logprob := _logprob(entry)) is None:
            continue
        if not with_text:
            tokens.append(Token("", logprob))
            continue
        top = [
            (label(rival.get("token")), number)
            for rival in _sequence(entry.get("top_logprobs"))[:TOP_MAX]
            if (number := _logprob(rival)) is not None
        ]
        tokens.append(Token(label(entry.get("token")), logprob, tuple(top)))
    return tokens


def finish_reason(value: Any) -> str | None:
    """Any API's finish reason, in the words of OpenAI's chat."""
    reason = label(value)
    return _FINISH_REASONS.get(reason, reason) or None


def load_seconds(load_duration: Any) -> float | None:
    """Ollama's `load_duration`, which is in nanoseconds."""
    load_ns = count(load_duration)
    return None if load_ns is None else load_ns / NANOSECONDS


def _openai(get: _Getter, name: Any, choices: Sequence[Any], choices_max: int) -> Chunk:
    read, streamed, whole = [], name == "chat.completion.chunk", False
    for position, each in enumerate(choices[:choices_max]):
        get_each = _getter(each)
        # Where only one choice is wanted, the first is taken, however it is numbered.
        index = get_each("index")
        index = index if type(index) is int and choices_max > 1 else position
        delta, message = get_each("delta"), get_each("message")
        if delta is None:
            whole = whole or message is not None
        elif streamed or not message:
            streamed, message = True, None  # a message beside a delta repeats the stream so far
        if 0 <= index < choices_max:
            read.append(_choice(get_each, delta or message, index))
    chunk = Chunk(read, _string(get("model")), Dialect.OPENAI, streamed, whole)
    chunk.continues = name == "text_completion"
    return _with_usage(chunk, get)


def _ollama(get: _Getter) -> Chunk | None:
    """Also reads a message or a choice on its own, which a chat function may have unwrapped."""
    model, done, reason = _string(get("model")), get("done"), get("done_reason")
    if reason in _NOT_GENERATED:
        return Chunk((), model, Dialect.OLLAMA, last=True, order=reason)
    message = get("message") or get("delta")
    if not (
        type(done) is bool
        or (message and not isinstance(message, str))
        or any(get(key) is not None for key in ("content", "refusal", "text", "response"))
    ):
        return None if get("usage") is None else _with_usage(Chunk(model=model), get)
    native = done is not None or isinstance(get("message"), dict)
    dialect = Dialect.OLLAMA if native else None
    chunk = Chunk(
        [_choice(get, message, 0)], model, dialect, partial=done is False, last=done is True
    )
    if done is not False:
        chunk.completion_tokens = count(get("eval_count"))
        chunk.prompt_tokens = count(get("prompt_eval_count"))
        chunk.load_s = load_seconds(get("load_duration"))
        if chunk.completion_tokens and (eval_ns := count(get("eval_duration"))):
            chunk.tokens_per_s = chunk.completion_tokens * NANOSECONDS / eval_ns
    return chunk


def _choice(get: _Getter, message: Any, index: int) -> ChoiceChunk:
    """Read a choice, whose output is in `message` or, without one, in the choice itself."""
    choice = ChoiceChunk(index)
    if type(message) is dict and len(message) == 1 and type(text := message.get("content")) is str:
        choice.text = text  # nearly every chunk of a stream is just this
    elif message and isinstance(message, _NOT_OBJECTS):
        choice.malformed = "the reply's message is not an object"
    else:
        _add_message(choice, _getter(message) if message else get)
    if reason := get("finish_reason") or get("done_reason"):
        choice.finish = finish_reason(reason)
    if logprobs := get("logprobs"):
        choice.logprobs = _logprobs(logprobs)
    return choice


def _add_message(choice: ChoiceChunk, get: _Getter) -> None:
    text = get("content") or get("refusal") or get("text") or get("response")
    if isinstance(text, str):
        choice.text = text
    elif text:
        _add_blocks(choice, text)
    if reasoning := get("reasoning_content") or get("reasoning") or get("thinking"):
        choice.reasoning += _reasoning(reasoning)
    if calls := get("tool_calls"):
        choice.calls = [*choice.calls, *map(_tool_call, _sequence(calls) or [calls])]
    elif call := get("function_call"):
        choice.calls = [_call(_getter(call), 0)]
    if choice.calls or get("audio") or get("images") or get("image"):
        choice.non_text = True


def _tool_call(call: Any) -> CallChunk:
    if isinstance(call, str):  # as some data sets store it
        return CallChunk(call)
    get = _getter(call)
    inner = get("function") or get("custom")
    read = _call(_getter(inner) if inner else get, get("index"))
    read.id = _string(get("id"))
    return read


def _call(get: _Getter, index: Any = None) -> CallChunk:
    arguments = get("arguments")
    if arguments is None:
        arguments = get("input")
    if arguments is not None and not isinstance(arguments, str):
        arguments, index = _json_text(arguments), None  # an object never comes in pieces
    return CallChunk(arguments or "", _string(get("name")), "", _index(index))


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return ""


def _anthropic(get: _Getter, kind: str) -> Chunk | None:
    choice = ChoiceChunk()
    match kind:
        case "content_block_delta":
            _add_blocks(choice, [get("delta")])
            for call in choice.calls:
                call.index = _index(get("index"))
        case "content_block_start":
            _add_blocks(choice, [get("content_block")])
            for call in choice.calls:
                call.index = _index(get("index"))
                if call.arguments == "{}":  # it stands in for the pieces to come
                    call.arguments = ""
        case "message":
            _add_blocks(choice, get("content"))
            choice.finish = finish_reason(get("stop_reason"))
        case "message_delta":
            choice.finish = finish_reason(_getter(get("delta"))("stop_reason"))
        case "message_start":
            return Chunk([choice], _string(_getter(get("message"))("model")))
        case "message_stop":
            return Chunk(last=True)
        case "content_block_stop" | "ping":
            return Chunk()
        case _ if get("snapshot") is not None:  # the `anthropic` package repeats each delta
            return Chunk()
        case _:
            return None
    return _with_usage(Chunk([choice], _string(get("model"))), get)


def _response(get: _Getter) -> Chunk:
    model, status = _string(get("model")), get("status")
    if error := get("error"):
        return Chunk(model=model, error=error, last=True)
    if status in _NOT_GENERATED:
        return Chunk(model=model)
    reason = _getter(get("incomplete_details"))("reason") or status
    choice = ChoiceChunk(finish=finish_reason("length" if reason == "incomplete" else reason))
    calls = []
    for item in map(_getter, _sequence(get("output"))):
        if item("type") == "message":
            _add_blocks(choice, item("content"))
        elif item("type") == "reasoning":
            thought = ChoiceChunk()
            _add_blocks(thought, item("content") or item("summary"))
            choice.reasoning += thought.reasoning + thought.text
            choice.non_text |= not choice.reasoning and bool(item("encrypted_content"))
        else:
            choice.non_text = True
            if item("type") in _CALL_ITEMS:
                calls.append(_call(item))
    choice.calls = calls or choice.calls
    return _with_usage(Chunk([choice], model), get)


def _response_event(get: _Getter, kind: str) -> Chunk:
    if kind in _LAST_EVENTS:
        chunk = _response(_getter(get("response")))
        chunk.last = chunk.recap = True
        return chunk
    if kind == "response.created":
        return Chunk([ChoiceChunk()], _string(_getter(get("response"))("model")))
    if (
        kind == "response.output_item.added"
        and (item := _getter(get("item")))("type") in _CALL_ITEMS
    ):
        call = _call(item, get("output_index"))
        call.id = _string(item("call_id") or item("id"))
        return Chunk([ChoiceChunk(calls=[call])])
    if not kind.endswith((".delta", ".partial_image")):
        return Chunk()
    delta = _string(get("delta"))
    if kind in ("response.output_text.delta", "response.refusal.delta"):
        return Chunk([ChoiceChunk(text=delta, logprobs=_logprobs(get("logprobs")))])
    if kind.endswith(_CALL_DELTAS):
        call = CallChunk(delta, index=_index(get("output_index")))
        return Chunk([ChoiceChunk(calls=[call], non_text=True)])
    return Chunk(
        [ChoiceChunk(reasoning=delta) if "reasoning" in kind else ChoiceChunk(non_text=True)]
    )


def _add_blocks(choice: ChoiceChunk, blocks: Any) -> None:
    """Add content that comes in parts. What is neither text nor reasoning is some other output."""
    if isinstance(blocks, str):
        choice.text += blocks
    elif not isinstance(blocks, list | tuple) or any(isinstance(b, _NOT_OBJECTS) for b in blocks):
        choice.malformed = "the reply's content is not text"
    text, reasoning, logprobs = [choice.text], [choice.reasoning], [*choice.logprobs]
    calls = [*choice.calls]
    for get in map(_getter, _sequence(blocks)):
        kind = get("type")
        if kind is None or kind in _TEXT_BLOCKS:
            text.append(_string(get("text") or get("refusal")))
            logprobs += _logprobs(get("logprobs"))
        elif kind in _REASONING_BLOCKS:
            reasoning.append(_reasoning(get("thinking") or get("text")))
        elif words := _string(get("text")):
            text.append(words)
        elif kind not in ("signature_delta", "citations_delta"):
            choice.non_text = True
            if kind == "input_json_delta":
                calls.append(CallChunk(_string(get("partial_json"))))
            elif kind in _CALL_BLOCKS:
                calls.append(_call(get))
                calls[-1].id = _string(get("id"))
    choice.calls = calls or ()
    choice.text, choice.reasoning, choice.logprobs = "".join(text), "".join(reasoning), logprobs


def _reasoning(value: Any) -> str:
    """Reasoning is a string, or in Mistral's API a list of parts."""
    if isinstance(value, str):
        return value
    return "".join(_string(_getter(part)("text")) for part in _sequence(value))


def _logprobs(value: Any) -> Sequence[Any]:
    if not value:
        return ()
    get = _getter(value)
    if numbers := _sequence(get("token_logprobs")):
        # The first token of an echoed prompt has none.
        numbers = numbers[1:] if numbers[0] is None else numbers
        return [{"token": "", "logprob": number} for number in numbers]
    return _sequence(get("content") or value)


def _logprob(entry: Any) -> float | None:
    """A token's null logprob is NaN, but a missing one is not."""
    value = entry.get("logprob", "") if type(entry) is dict else getattr(entry, "logprob", "")
    if type(value) is float:
        return value
    return None if value is None and _getter(entry)("token") is None else real(value)


def _with_usage(chunk: Chunk, get: _Getter) -> Chunk:
    if timings := get("timings"):  # llama.cpp's
        chunk.completion_tokens = count(_getter(timings)("predicted_n"))
        chunk.tokens_per_s = amount(_getter(timings)("predicted_per_second"))
    if usage := get("usage"):
        get_usage = _getter(usage)
        tokens = count(get_usage("completion_tokens"))
        chunk.completion_tokens = count(get_usage("output_tokens")) if tokens is None else tokens
        chunk.prompt_tokens = count(get_usage("prompt_tokens"))
    return chunk


def _getter(value: Any) -> _Getter:
    if type(value) is dict or isinstance(value, Mapping):
        return value.get
    return partial(_attribute, value)


def _attribute(value: Any, key: str) -> Any:
    return getattr(value, key, None)


def _index(value: Any) -> int | None:
    return value if type(value) is int else None


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()
