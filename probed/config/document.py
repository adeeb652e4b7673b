"""YAML to sections, lists and strings that remember where they stood.

The tree is built from the safe parser's events. So nothing is constructed from a tag, size and
depth are bounded before they cost anything, and every scalar stays as typed: only the key knows
whether `3.10` is a number or a model.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from probed.config.errors import Mistake, named

FILE_MAX_BYTES = 4 * 1024 * 1024
DEPTH_MAX = 64
VALUES_MAX = 1_000_000  # with aliases expanded
CHARS_PER_VALUE = 32  # a long string counts as several values

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAGS = {_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
# To YAML, `[::1]:9741` is a list with something after it.
_BARE_IPV6 = re.compile(r"(?m)^( *(?:listen|url): +)(\[[0-9a-fA-F]*:[0-9a-fA-F:.]+\]\S*)")


class Position(NamedTuple):
    line: int = 0
    column: int = 0


class Section(dict[str, Any]):
    """A mapping. A key that was merged in keeps the place where it was written."""

    __slots__ = ("aliased", "place", "places")

    def __init__(self, place: Position) -> None:
        self.place = place
        self.places: dict[str, Position] = {}
        self.aliased = False


class Bare(str):
    """A scalar without quotes, which in JSON may be a number or a boolean."""

    __slots__ = ()


class Unreadable(Exception):
    """A mistake after which the rest of the file means nothing."""

    def __init__(self, line: int, message: str) -> None:
        self.mistake = Mistake(line, "", message)


def read_document(path: Path) -> tuple[Any, list[Mistake]]:
    """The tree, and the mistakes that did not stop the reading."""
    text = _as_text(read_bytes(path))
    builder = _Builder(yaml.parse(text, Loader=_LOADER))
    try:
        return builder.document(), builder.mistakes
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None  # PyYAML's own message quotes the line


def parse_events(data: bytes) -> Iterator[Any]:
    """Of a file that `read_document` accepts."""
    yield from yaml.parse(_as_text(data), Loader=_LOADER)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(FILE_MAX_BYTES + 1)
    except FileNotFoundError:
        raise Unreadable(0, "no such file; `probed init` writes one") from None
    except OSError as error:
        raise Unreadable(0, f"cannot read it: {error.strerror}") from None
    if len(data) > FILE_MAX_BYTES:
        raise Unreadable(0, f"larger than {FILE_MAX_BYTES >> 20} MiB; is this the right file?")
    return data


def _as_text(data: bytes) -> str:
    # Undecodable bytes are harmless in a comment, so only a value refuses them.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    text = text.lstrip("\ufeff").rstrip("\x1a")  # a second byte order mark; DOS's end of file
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Unreadable(line, f"control character U+{ord(found[0]):04X}; remove it")
    if found := re.search(r"(?m)^ *\xa0|^[ \w-]+:\xa0", text):
        line = text.count("\n", 0, found.start()) + 1
        raise Unreadable(line, "a no-break space, as pasted from a web page; use plain spaces")
    # YAML refuses a tab even on a blank line, and the fence that comes along from Markdown.
    text = re.sub(r"(?m)^(?:[ \t]+|```\w* *)$", "", text)
    return _BARE_IPV6.sub(r'\1"\2"', text)


def _explain(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    context = error.context or ""
    # What was left open is noticed only further down.
    left_open = any(word in context for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if left_open else error.problem_mark
    lines = text.split("\n")
    index = min(mark.line if mark else 0, len(lines) - 1)
    if re.match(r" *\t", lines[index]):
        return Unreadable(index + 1, "a tab in the indentation; indent with spaces")
    fix = "check the indentation, and quote a value that holds any of : { } [ ] * #"
    return Unreadable(index + 1, f"not valid YAML ({error.problem}); {fix}")


@dataclass(frozen=True, slots=True)
class _Anchored:
    value: Any
    size: int
    height: int


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.mistakes: list[Mistake] = []
        self._events = events
        self._anchors: dict[str, _Anchored] = {}
        self._size = 0
        self._deepest = 0

    def document(self) -> Any:
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if value is not None and root is not None:
                    raise Unreadable(_place(event).line, "a second document; remove the ---")
                root = value if root is None else root
        return root

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None and event.tag not in _TAGS:
            raise Unreadable(_place(event).line, "tags are not read; quote a value that has a !")
        size_before, deepest_before, self._deepest = self._size, self._deepest, 0
        self._grow(event, 1 + len(getattr(event, "value", "")) // CHARS_PER_VALUE, depth)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._section(event, depth + 1)
        else:
            value = [self._value(item, depth + 1) for item in self._children()]
        if event.anchor:  # only now, so that nothing can contain itself
            size, height = self._size - size_before, self._deepest - depth
            self._anchors[event.anchor] = _Anchored(value, size, height)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: Any, depth: int) -> Any:
        anchored = self._anchors.get(event.anchor)
        if anchored is None:
            fix = "define it with & further up, or quote a value that begins with *"
            raise Unreadable(_place(event).line, f"unknown alias; {fix}")
        self._grow(event, anchored.size, depth + anchored.height)
        if isinstance(anchored.value, Section):
            anchored.value.aliased = True
        return anchored.value

    def _grow(self, event: Any, size: int, depth: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if self._size > VALUES_MAX:
            message = f"more than {VALUES_MAX:,} values once aliases are expanded; use `defaults`"
            raise Unreadable(_place(event).line, message)
        if depth > DEPTH_MAX:
            raise Unreadable(_place(event).line, f"nested more than {DEPTH_MAX} deep; flatten it")

    def _section(self, start: Any, depth: int) -> Section:
        section = Section(_place(start))
        merged: list[Section] = []
        for event in self._children():
            place = _place(event)
            key = self._value(event, depth)
            value = self._value(next(self._events), depth)
            if isinstance(key, dict | list):
                raise Unreadable(place.line, "a key must be a word; quote a value that has { or [")
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(key)
            if key == "<<":
                merged += _sections_to_merge(value, place)
            elif key in section:
                message = f"already given on line {section.places[key].line}; keep one"
                self.mistakes.append(Mistake(place.line, named(key), message))
            else:
                section[key], section.places[key] = value, place
        for source in merged:
            for key in source:
                section.setdefault(key, source[key])
                section.places.setdefault(key, source.places[key])
        return section


def _sections_to_merge(value: Any, place: Position) -> list[Section]:
    sources = value if isinstance(value, list) else [value]
    if not all(isinstance(source, Section | None) for source in sources):
        raise Unreadable(place.line, "only sections can be merged; write <<: *name")
    return list(filter(None, sources))


def _scalar(event: Any) -> str | None:
    text: str = event.value
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise Unreadable(_place(event).line, "not UTF-8; save the file as UTF-8")
    if "\0" in text:
        raise Unreadable(_place(event).line, "control character U+0000; remove it")
    if event.tag == _STANDARD_TAG + "str" or (event.style and event.tag is None):
        return text
    return None if text in _NULLS else Bare(text)


def _place(event: Any) -> Position:
    return Position(event.start_mark.line + 1, event.start_mark.column)
