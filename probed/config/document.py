"""The config file as YAML: reads it into a tree with line numbers, and inserts new targets.

Both work on the safe parser's events, not on `yaml.load`. So no tag constructs an object, size and
depth are limited before they cost anything, and every scalar stays text: only its key tells whether
`3.10` is a number or a model's name.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from probed.config.errors import Mistake, named
from probed.config.values import Unquoted
from probed.model import Json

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
_LINE = re.compile(r"[^\r\n\u2028\u2029]*+(?:\r\n|[\r\n\u2028\u2029]|\Z)")

# A new target, twice: as block-style lines indented by two spaces, and as values for flow style.
NewTarget = tuple[Sequence[str], Json]


class Position(NamedTuple):
    line: int = 0
    column: int = 0


class Section(dict[str, Any]):
    """A YAML mapping that knows where each key was written, also one merged in with `<<`."""

    __slots__ = ("aliased", "place", "places")

    def __init__(self, place: Position) -> None:
        self.place = place
        self.places: dict[str, Position] = {}
        self.aliased = False


class Unreadable(Exception):
    """A mistake that stops the reading of the whole file."""

    def __init__(self, line: int, message: str) -> None:
        self.mistake = Mistake(line, "", message)


def read_document(path: Path, data: bytes | None = None) -> tuple[Any, list[Mistake]]:
    """The file's tree, and the mistakes that did not stop the reading. Raises Unreadable."""
    text = _as_text(read_bytes(path) if data is None else data)
    builder = _Builder(yaml.parse(text, Loader=_LOADER))
    try:
        return builder.document(), builder.mistakes
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None  # PyYAML's message could quote a secret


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
    # Undecodable bytes are harmless in a comment, so they are refused only in a value.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    text = text.lstrip("\ufeff").rstrip("\x1a")  # a second byte order mark; DOS's end of file
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Unreadable(line, f"control character U+{ord(found[0]):04X}; remove it")
    if found := re.search(r"(?m)^ *\xa0|^[ \w-]+:\xa0", text):
        line = text.count("\n", 0, found.start()) + 1
        raise Unreadable(line, "a no-break space, as pasted from a web page; use plain spaces")
    # Empty two kinds of line that YAML refuses: a blank one with a tab, and a Markdown fence.
    text = re.sub(r"(?m)^(?:[ \t]+|```\w* *)$", "", text)
    return _BARE_IPV6.sub(r'\1"\2"', text)


def _explain(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    context = error.context or ""
    # The parser notices an unclosed bracket or quote only later, so point at where it opened.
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
    """A value with an &anchor, and what each alias of it adds to the size and the depth."""

    value: Any
    size: int
    height: int


class _Builder:
    """Builds the tree from the parser's events, within VALUES_MAX and DEPTH_MAX."""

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
    return None if text in _NULLS else Unquoted(text)


def _place(event: Any) -> Position:
    return Position(event.start_mark.line + 1, event.start_mark.column)


class CannotExtend(ValueError):
    """Targets cannot be inserted into this file. The message says why."""


@dataclass(slots=True)
class _Node:
    """A YAML value and the span of text that it covers."""

    start: Any  # its first event
    last: Any  # its last event that stands for some text
    children: list["_Node"] = field(default_factory=list)  # of a mapping: key, value, key, value

    @property
    def column(self) -> int:
        """The column of this mapping's keys."""
        return int(self.children[0].start.start_mark.column)

    @property
    def is_block(self) -> bool:
        return isinstance(self.start, yaml.MappingStartEvent) and not self.start.flow_style


def with_targets(data: bytes, entries: Mapping[str, NewTarget]) -> bytes:
    """A valid config with targets inserted, and the operator's own text left as it was.

    The caller must load the result, to check that it means what it should.
    """
    root, targets = _find_targets(data)
    codec = json.detect_encoding(data).removesuffix("-sig")
    if codec in {"utf-16", "utf-32"}:  # name the byte order, to keep the byte order mark
        codec += "-le" if data.startswith(codecs.BOM_LE) else "-be"
    try:
        text = data.decode(codec, "surrogateescape")
    except UnicodeError:
        raise CannotExtend(f"it is not valid {codec}; save it as UTF-8") from None
    body = text.lstrip("\ufeff").rstrip("\x1a")
    head, _, tail = text.partition(body)
    lines = _LINE.findall(body)[:-1]
    if targets.is_block:
        _add_lines(lines, root, targets, entries)
    else:
        _add_items(lines, targets, entries)
    return "".join([head, *lines, tail]).encode(codec, "surrogateescape")


def _find_targets(data: bytes) -> tuple[_Node, _Node]:
    events: Iterator[Any] = yaml.parse(_as_text(data), Loader=_LOADER)
    for event in events:
        if isinstance(event, yaml.MappingStartEvent):
            root = _node(event, events)
            for key, value in zip(root.children[::2], root.children[1::2], strict=True):
                if getattr(key.start, "value", None) == "targets" and value.children:
                    return root, value
    raise CannotExtend("its `targets` come from an alias")


def _node(start: Any, events: Iterator[Any]) -> _Node:
    node = _Node(start, start)
    if isinstance(start, yaml.CollectionStartEvent):
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            node.children.append(_node(event, events))
        # A block's end event lies past the next value's comments, so use its last child.
        node.last = event if start.flow_style else node.children[-1].last
    return node


def _add_lines(
    lines: list[str], root: _Node, targets: _Node, entries: Mapping[str, NewTarget]
) -> None:
    """Append to a block-style `targets`, with the file's own indentation and line ending."""
    indent, end = targets.column, targets.last.end_mark
    inner = next((each.column for each in targets.children[1::2] if each.is_block), None)
    step = inner - indent if inner else indent - root.column
    at = end.line + bool(end.column)
    # Comments that are indented as the last target's keys belong to it.
    for number, line in enumerate(lines[at:], at + 1):
        if re.match(rf" {{{indent + 1},}}#", line):
            at = number
        elif line.strip():
            break

    new = [] if getattr(targets.last, "style", None) in {"|", ">"} else [""]
    for block, _ in entries.values():
        for line in block:
            new.append(" " * (indent + step * line.startswith(" ")) + line.lstrip())
        new.append("")
    new.pop()
    ending = next((found[0] for line in lines if (found := re.search(r"\r\n|\r|\n", line))), "\n")
    if lines[at - 1].endswith(("\r", "\n")):
        lines[at:at] = [line + ending for line in new]
    else:
        lines[at:at] = [ending + line for line in new]


def _add_items(lines: list[str], targets: _Node, entries: Mapping[str, NewTarget]) -> None:
    """Append to a flow-style `targets`. Written as JSON, since the whole file may be JSON."""
    end = targets.children[-1].last.end_mark
    before, after = lines[end.line][: end.column], lines[end.line][end.column :]
    items = (f", {json.dumps(name)}: {json.dumps(own)}" for name, (_, own) in entries.items())
    lines[end.line] = before + " " * before.endswith(":") + "".join(items) + after
