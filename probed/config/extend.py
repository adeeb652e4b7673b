"""Add targets to a config as its owner wrote it: lines are inserted, and none is rewritten."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from probed.config.document import parse_events
from probed.model import Json

# A new target in block style, indented by two spaces, and its values for flow style.
Entry = tuple[Sequence[str], Json]

_LINE = re.compile(r"[^\r\n\u2028\u2029]*+(?:\r\n|[\r\n\u2028\u2029]|\Z)")


class CannotExtend(ValueError):
    """The message says why."""


@dataclass(slots=True)
class _Node:
    start: Any  # its first event
    last: Any  # its last event that stands for some text
    children: list["_Node"] = field(default_factory=list)  # keys and values by turns

    @property
    def column(self) -> int:
        """Of a mapping's keys."""
        return int(self.children[0].start.start_mark.column)

    @property
    def is_block(self) -> bool:
        return isinstance(self.start, yaml.MappingStartEvent) and not self.start.flow_style


def with_targets(data: bytes, entries: Mapping[str, Entry]) -> bytes:
    """`data` is a valid config. The caller must check that the result means what it should."""
    root, targets = _find_targets(data)
    codec = json.detect_encoding(data).removesuffix("-sig")
    if codec in {"utf-16", "utf-32"}:  # by its byte order, so that the mark stays as it is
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
    events = parse_events(data)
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
        # A block ends only where the next thing begins, past that one's comments.
        node.last = event if start.flow_style else node.children[-1].last
    return node


def _add_lines(lines: list[str], root: _Node, targets: _Node, entries: Mapping[str, Entry]) -> None:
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


def _add_items(lines: list[str], targets: _Node, entries: Mapping[str, Entry]) -> None:
    """As JSON, which the whole file may be."""
    end = targets.children[-1].last.end_mark
    before, after = lines[end.line][: end.column], lines[end.line][end.column :]
    items = (f", {json.dumps(name)}: {json.dumps(own)}" for name, (_, own) in entries.items())
    lines[end.line] = before + " " * before.endswith(":") + "".join(items) + after
