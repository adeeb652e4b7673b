"""What a reply or a stream's chunk holds, in any API's shape, as a dict or a package's object.

It reads OpenAI's chat, completions and Responses, Anthropic's messages, and Ollama's chat and
generate. Any value may be missing or of the wrong type. No I/O.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

CHOICES_MAX = 16  # later choices are not read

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
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


@dataclass(slots=True)
class ChoiceContent:
    """One of a reply's answers, or the piece of it that a chunk carries."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    non_text: bool = False  # a tool call, an image or audio
    finish_reason: str | None = None  # in the words of OpenAI's chat
    logprobs: Sequence[float] = ()  # null is NaN


@dataclass(slots=True)
class Content:
    """One reply or chunk. It has no choices if it only keeps the books, or loads a model."""

    choices: Sequence[ChoiceContent] = ()
    model: str = ""
    tokens: int | None = None  # generated so far, in all choices
    error: Any = None  # as the server sent it
    last: bool = False  # it ends a stream
    continues: bool = False  # it carries on from the prompt, and answers no message
    partial: bool = False  # it is part of a stream, so a last frame is due
    recap: bool = False  # it repeats what earlier chunks carried


def read_content(reply: Any, choices_max: int = CHOICES_MAX) -> Content | None:
    """None for an unknown shape."""
    get = _getter(reply)
    kind = _string(get("type"))
    if get("object") == "response":
        return _response(get)
    if error := get("error"):
        # Beside a bare message there may be its status or its type.
        return Content(error=reply if isinstance(error, str) else error, last=True)
    if kind in ("error", "response.error") or get("object") == "error":
        return Content(error=reply, last=True)
    if isinstance(choices := get("choices"), list | tuple):
        return _openai(get, choices, choices_max)
    if kind.startswith("response."):
        content = _response_event(get, kind)
    elif kind and (event := _anthropic(get, kind)):
        content = event
    else:
        return _ollama(get)
    content.partial = kind != "message"
    return content


def _openai(get: _Getter, choices: Sequence[Any], choices_max: int) -> Content:
    read, chunk = [], get("object") == "chat.completion.chunk"
    for position, each in enumerate(choices[:choices_max]):
        get_each = _getter(each)
        index = get_each("index")
        index = index if type(index) is int else position
        chunk = chunk or (get_each("delta") is not None and not get_each("message"))
        if 0 <= index < choices_max:
            read.append(_choice(get_each, index))
    continues = get("object") == "text_completion"
    return Content(read, _string(get("model")), _tokens(get), continues=continues, partial=chunk)


def _ollama(get: _Getter) -> Content | None:
    """Also a message or a choice on its own, which a chat function may have unwrapped."""
    model = _string(get("model"))
    if get("done_reason") in _NOT_GENERATED:
        return Content(model=model, last=True)
    message = get("message") or get("delta")
    holds_text = any(get(key) is not None for key in ("content", "refusal", "text", "response"))
    if not (holds_text or type(get("done")) is bool) and (not message or isinstance(message, str)):
        return None if get("usage") is None else Content(model=model, tokens=_tokens(get))
    done, tokens = get("done"), _count(get("eval_count"))
    return Content([_choice(get, 0)], model, tokens, last=done is True, partial=done is False)


def _choice(get: _Getter, index: int) -> ChoiceContent:
    message = get("delta") or get("message")
    inner = _getter(message) if message else get
    choice = ChoiceContent(index)
    text = inner("content") or inner("refusal") or inner("text") or inner("response")
    if isinstance(text, str):
        choice.text = text
    elif text:
        _add_blocks(choice, text)
    if reasoning := inner("reasoning_content") or inner("reasoning") or inner("thinking"):
        choice.reasoning += _string(reasoning)
    if (
        inner("tool_calls")
        or inner("function_call")
        or inner("audio")
        or inner("images")
        or inner("image")
    ):
        choice.non_text = True
    if reason := get("finish_reason") or get("done_reason"):
        choice.finish_reason = _finish_reason(reason)
    if logprobs := get("logprobs"):
        choice.logprobs = _logprobs(logprobs)
    return choice


def _anthropic(get: _Getter, kind: str) -> Content | None:
    choice = ChoiceContent()
    match kind:
        case "content_block_delta":
            _add_blocks(choice, [get("delta")])
        case "content_block_start":
            _add_blocks(choice, [get("content_block")])
        case "message":
            _add_blocks(choice, get("content"))
            choice.finish_reason = _finish_reason(get("stop_reason"))
        case "message_delta":
            choice.finish_reason = _finish_reason(_getter(get("delta"))("stop_reason"))
        case "message_start":
            return Content([choice], _string(_getter(get("message"))("model")))
        case "message_stop":
            return Content(last=True)
        case "content_block_stop" | "ping":
            return Content()
        case _ if get("snapshot") is not None:  # the `anthropic` package repeats each delta
            return Content()
        case _:
            return None
    return Content([choice], _string(get("model")), _tokens(get))


def _response(get: _Getter) -> Content:
    model, status = _string(get("model")), get("status")
    if error := get("error"):
        return Content(model=model, error=error, last=True)
    if status in _NOT_GENERATED:
        return Content(model=model)
    reason = _getter(get("incomplete_details"))("reason") or status
    choice = ChoiceContent(
        finish_reason=_finish_reason("length" if reason == "incomplete" else reason)
    )
    for item in map(_getter, _sequence(get("output"))):
        if item("type") == "message":
            _add_blocks(choice, item("content"))
        elif item("type") == "reasoning":
            thought = ChoiceContent()
            _add_blocks(thought, item("content") or item("summary"))
            choice.reasoning += thought.reasoning + thought.text
            choice.non_text |= not choice.reasoning and bool(item("encrypted_content"))
        else:
            choice.non_text = True
    return Content([choice], model, _tokens(get))


def _response_event(get: _Getter, kind: str) -> Content:
    if kind in _LAST_EVENTS:
        content = _response(_getter(get("response")))
        content.last = content.recap = True
        return content
    if kind == "response.created":
        return Content([ChoiceContent()], _string(_getter(get("response"))("model")))
    if not kind.endswith((".delta", ".partial_image")):
        return Content()
    delta = _string(get("delta"))
    if kind in ("response.output_text.delta", "response.refusal.delta"):
        return Content([ChoiceContent(text=delta, logprobs=_logprobs(get("logprobs")))])
    return Content(
        [ChoiceContent(reasoning=delta) if "reasoning" in kind else ChoiceContent(non_text=True)]
    )


def _add_blocks(choice: ChoiceContent, blocks: Any) -> None:
    """Content in parts. What is neither text nor reasoning is some other output."""
    if isinstance(blocks, str):
        choice.text += blocks
    text, reasoning, logprobs = [choice.text], [choice.reasoning], [*choice.logprobs]
    for get in map(_getter, _sequence(blocks)):
        kind = get("type")
        if kind is None or kind in _TEXT_BLOCKS:
            text.append(_string(get("text") or get("refusal")))
            logprobs += _logprobs(get("logprobs"))
        elif kind in _REASONING_BLOCKS:
            thinking = get("thinking") or get("text")  # Mistral's is in parts again
            reasoning.append(_string(thinking))
            reasoning += (_string(_getter(part)("text")) for part in _sequence(thinking))
        elif words := _string(get("text")):
            text.append(words)
        elif kind not in ("signature_delta", "citations_delta"):
            choice.non_text = True
    choice.text, choice.reasoning, choice.logprobs = "".join(text), "".join(reasoning), logprobs


def _logprobs(value: Any) -> list[float]:
    if not value:
        return []
    get = _getter(value)
    if numbers := _sequence(get("token_logprobs")):
        # The first token of an echoed prompt has none.
        numbers = numbers[1:] if numbers[0] is None else numbers
    else:
        entries = map(_getter, _sequence(get("content") or value))
        numbers = [entry("logprob") for entry in entries if entry("token") is not None]
    return [
        math.nan if number is None else float(number)
        for number in numbers
        if number is None or type(number) is float or (type(number) is int and abs(number) < 2**53)
    ]


def _tokens(get: _Getter) -> int | None:
    if usage := get("usage"):
        get_usage = _getter(usage)
        tokens = _count(get_usage("completion_tokens"))
        return _count(get_usage("output_tokens")) if tokens is None else tokens
    timings = get("timings")  # llama.cpp's
    return _count(_getter(timings)("predicted_n")) if timings else None


def _finish_reason(value: Any) -> str | None:
    reason = _string(value)
    return _FINISH_REASONS.get(reason, reason) or None


def _getter(value: Any) -> _Getter:
    if type(value) is dict or isinstance(value, Mapping):
        return value.get
    return partial(_attribute, value)


def _attribute(value: Any, key: str) -> Any:
    return getattr(value, key, None)


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None
