"""The replies in one saved record: an API's response, a conversation or a data set's row. No I/O.

What an API's shapes mean is left to probed.reply.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeGuard

from probed.model import Json
from probed.model.causes import Cause
from probed.reply.reader import Choice, Reader
from probed.reply.shapes import Chunk, read_chunk
from probed.text import quote

REPLY_MAX_CHARS = 4 * 1024 * 1024  # also of a line of JSON Lines, and of a cell
NAMES_SHOWN = 30
DEPTH_MAX = 16
TOO_LONG = f"longer than {REPLY_MAX_CHARS:,} characters"
AS_TEXT = "if the file is itself one reply, use --format text"

REPLY_KEYS = ("text", "output", "response", "choices", "messages", "output_list")
# Under one of those, these hold the reply too. Beside them, they are as often the question's.
_INNER_KEYS = (*REPLY_KEYS, "message", "content", "answer", "turns", "body")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking", "thought")
_CALL_KEYS = ("tool_calls", "function_call")
_ID_KEYS = ("custom_id", "id", "question_id", "uid")
_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")  # in OpenAI's Responses
_NOT_THE_MODEL = ("user", "human", "system", "developer", "tool", "function")
_UNFINISHED = {
    Cause.BAD_BODY: "the stream ends without its last frame",
    Cause.SERVER_ERROR: "the server broke the reply off",
}


@dataclass(frozen=True, slots=True)
class Saved:
    """One reply, or why it could not be read to its end."""

    place: str  # such as `line 3`; empty where the file is the reply
    choice: Choice = dataclasses.field(default_factory=Choice)
    id: str | None = None
    error: str = ""


class SavedResponse(Reader):
    """One response of an API, whole or chunk by chunk, with all its choices and all its text."""

    choices_max = calls_max = sys.maxsize
    kept_chars = REPLY_MAX_CHARS

    def __init__(self, whole: Json | None = None) -> None:
        super().__init__(streamed=False)
        if whole is not None:
            self.add(whole)

    def precedes(self, chunk: Chunk) -> bool:
        """Whether `chunk` has more for a finished choice, and so begins the next response."""
        return not chunk.recap and any(
            (new.text or new.reasoning or new.arguments)
            and (old := self.choices.get(new.index))
            and old.finish
            for new in chunk.choices
        )

    def replies(self, path: str) -> Iterator[Saved]:
        error = f"an error, not a reply: {quote(self.fault.message, 200)}" if self.fault else ""
        if not self.choices:
            yield Saved(path, error=error or "a response with no reply in it")
        for choice in self.reply().choices:
            buffer, fault = self.choices[choice.index], choice.fault
            too_long = (
                max(buffer.text.chars, buffer.reasoning.chars, buffer.calls.chars) > REPLY_MAX_CHARS
            )
            yield Saved(
                _join(path, f"choices.{choice.index}") if len(self.choices) > 1 else path,
                choice,
                error=error
                or (TOO_LONG if too_long else _UNFINISHED[fault.cause] if fault else ""),
            )


def read_all(record: Any) -> Chunk | None:
    """Read a record as an API's reply or chunk, however many choices it has."""
    return read_chunk(record, SavedResponse.choices_max) if isinstance(record, dict) else None


def replies_in(place: str, record: Any, field: str | None) -> list[Saved]:
    """The replies in a record, or an error. Empty only for a message that is not the model's."""
    if field is not None:
        found = list(_at(record, field, "", 0))
    elif isinstance(record, dict):
        if _is_prompt(record):
            return []
        found = list(_in_object(record, "", 0))
    else:
        found = list(_in_value(record, "", 0)) if isinstance(record, str | list) else []
    return placed(place, record, found or [_not_found("", record, field)])


def placed(place: str, record: Any, found: Sequence[Saved]) -> list[Saved]:
    """Give a record's replies its place and id. Several are told apart by their paths."""
    ids = map(record.get, _ID_KEYS) if isinstance(record, dict) else ()
    name = next((str(each) for each in ids if isinstance(each, str | int)), None)
    return [
        replace(each, id=name, place=f"{place}, {each.place}" if len(found) > 1 else place)
        for each in found
    ]


def no_reply(kind: str, names: Iterable[str], field: str | None) -> str:
    shown = [quote(name, 40) for name in islice(names, NAMES_SHOWN + 1)]
    listed = ", ".join([*shown[:NAMES_SHOWN], *["..."] * (len(shown) > NAMES_SHOWN)]) or "none"
    problem = "no reply found" if field is None else f"no reply at {quote(field)}"
    return f"{problem}; {kind}: {listed}. Name one with --field; {AS_TEXT}"


def _not_found(path: str, value: Any, field: str | None = None) -> Saved:
    kind = f"the keys of {quote(path)}" if path else "the keys"
    return Saved(path, error=no_reply(kind, value if isinstance(value, dict) else (), field))


def _at(value: Any, field: str, path: str, depth: int) -> Iterator[Saved]:
    """Follow `--field`. In a list, a number picks an item, and any other step enters each."""
    step, _, rest = field.partition(".")
    if isinstance(value, list) and depth < DEPTH_MAX:
        for index, item in enumerate(value):
            inner = _join(path, index)
            if not step.isdecimal():
                if not (isinstance(item, dict) and _is_prompt(item)):
                    yield from _at(item, field, inner, depth + 1)
            elif step == str(index):
                yield from _at(item, rest, inner, depth + 1) if rest else _in_value(item, inner, 1)
    elif isinstance(value, dict) and field in value:
        yield from _under(value, field, path, 0)
    elif isinstance(value, dict) and rest and step in value:
        yield from _at(value[step], rest, _join(path, step), depth + 1)
    elif path:
        yield _not_found(path, value, field)


def _in_value(value: Any, path: str, depth: int) -> Iterator[Saved]:
    if depth > DEPTH_MAX:
        yield Saved(path, error="the JSON is nested too deeply")
    elif isinstance(value, str | None):
        yield from _message({}, value, path)
    elif isinstance(value, dict):
        if not _is_prompt(value):
            yield from list(_in_object(value, path, depth + 1)) or [_not_found(path, value)]
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _in_value(item, _join(path, index), depth + 1)
    else:
        yield Saved(path, error=f"{quote(path)} must be a string or null")


def _in_object(record: Json, path: str, depth: int) -> Iterator[Saved]:
    """Read every key that may hold the reply, since one of them may hold the question."""
    response = SavedResponse(record)
    if _is_response(record) or response.fault:
        yield from response.replies(path)
        return
    inner = depth or "role" in record
    keys = [key for key in (_INNER_KEYS if inner else REPLY_KEYS) if key in record]
    if not inner and isinstance(message := record.get("message"), dict) and "content" in message:
        keys.append("message")
    if "choices" in keys and not _all_objects(record["choices"]):
        keys.remove("choices")  # the options of a question
    keys = [key for key in keys if isinstance(record[key], str | list | dict)] or keys[:1]
    earlier: set[tuple[str, str, str]] = set()
    for key in keys:
        found = list(_under(record, key, path, depth))
        yield from (each for each in found if _content(each) not in earlier)
        earlier |= set(map(_content, found))
    if not keys and any(map(record.get, _CALL_KEYS + _REASONING_KEYS)):
        # Beside unknown keys with text, the reply may be one of those.
        known = (*_CALL_KEYS, *_REASONING_KEYS, *_ID_KEYS, "finish_reason", "model", "prompt")
        if inner or not any(record[key] for key in record if key not in known):
            yield from _message(record, None, path)


def _content(saved: Saved) -> tuple[str, str, str]:
    return saved.choice.text, saved.choice.arguments, saved.error


def _under(record: Json, key: str, path: str, depth: int) -> Iterator[Saved]:
    value, path = record[key], _join(path, key)
    if isinstance(value, str | None) or (key == "content" and _are_parts(value)):
        return _message(record, value, path)
    if key == "choices" and _is_response({key: value}):
        return SavedResponse(record).replies("")
    if key == "output" and _are_parts(value) and any(item["type"] in _ITEMS for item in value):
        return SavedResponse({"object": "response", key: value}).replies(path)
    return _in_value(value, path, depth + 1)


def _message(record: Json, content: Any, path: str) -> Iterator[Saved]:
    for key in ("reasoning", "finish_reason"):
        if not isinstance(record.get(key), str | None):
            return iter([Saved(path, error=f'"{key}" must be a string or null')])
    # In a data set's row, an image is the question's.
    message = dict(record) if "role" in record else {key: record.get(key) for key in _CALL_KEYS}
    thoughts = (each for each in map(record.get, _REASONING_KEYS) if each)
    message |= {"content": content, "text": None, "response": None}
    message["reasoning"] = next(thoughts, None)
    choice = {"message": message, "finish_reason": record.get("finish_reason")}
    return SavedResponse({"choices": [choice]}).replies(path)


def _is_response(record: Json) -> bool:
    if _all_objects(choices := record.get("choices")):
        return all("message" in each or "text" in each for each in choices) and not any(
            key in record for key in REPLY_KEYS if key != "choices"
        )
    if isinstance(record.get("done"), bool):
        return isinstance(record.get("message"), dict) or isinstance(record.get("response"), str)
    is_message = record.get("type") == "message" and _are_parts(record.get("content"))
    return is_message or record.get("object") == "response"


def _is_prompt(record: Json) -> bool:
    """Whether it is a message to the model. A data set's row may name a role and hold a reply."""
    role = record.get("role") or record.get("from")
    is_row = "output" in record or "response" in record
    return isinstance(role, str) and role.lower() in _NOT_THE_MODEL and not is_row


def _are_parts(value: Any) -> bool:
    return value == [] or (_all_objects(value) and all("type" in part for part in value))


def _all_objects(value: Any) -> TypeGuard[list[Json]]:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _join(path: str, step: str | int) -> str:
    return f"{path}.{step}" if path else str(step)
