"""Change targets' `url` and `proxy` in a config's text, and keep its comments and layout.

YAML has several ways to write a key, so this tries an edit for each. The first that loads to
exactly the wanted settings is the result. The keys that need a proxy leave with it.
"""

import json
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from probed.config import Address, ConfigError, Settings
from probed.config.document import Position, Section, read_document
from probed.config.loader import load
from probed.config.settings import PROXY_KEYS
from probed.setup import SetupError

_BREAK = r"\r\n|[\r\n\u2028\u2029]"
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_VALUE = rf"{_QUOTED}|(?!#)(?:\[[0-9a-fA-F:.]+\]|[^\s,{{}}\[\]])+"
_ENTRY = re.compile(rf"(?P<key>{_QUOTED}|\S+?)[ \t]*:(?:[ \t]*(?P<value>{_VALUE}))?")


class Addresses(NamedTuple):
    """A target's two keys that a move changes."""

    url: str
    proxy: Address | None


def with_addresses(settings: Settings, changes: Mapping[str, Addresses]) -> Settings:
    changed = {
        name: replace(settings.targets[name], url=new.url, proxy=new.proxy)
        for name, new in changes.items()
    }
    return replace(settings, targets={**settings.targets, **changed})


def edited(data: bytes, changes: Mapping[str, Addresses]) -> bytes:
    """A valid config with these changes and no others. Raises SetupError if it cannot be made."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "config.yaml")
        copy.write_bytes(data)
        # In this order, no `url` and `proxy` ever name one address, which would not load.
        for name in (name for name, new in changes.items() if new.proxy is None):
            for key in PROXY_KEYS:
                _remove_proxy_key(copy, name, key)
            _change(copy, name, "proxy", None)
        for name, new in changes.items():
            _change(copy, name, "url", new.url)
        for name, new in changes.items():
            _change(copy, name, "proxy", new.proxy)
        return copy.read_bytes()


def _change(copy: Path, name: str, key: str, value: str | Address | None) -> None:
    before = load(copy)
    old = before.targets[name]
    new = Addresses(old.url, old.proxy)._replace(**{key: value})  # type: ignore[arg-type]
    if (wanted := with_addresses(before, {name: new})) == before:
        return
    text, targets = copy.read_bytes().decode(errors="surrogateescape"), read_document(copy)[0]
    for attempt in _edits(text, targets["targets"], name, key, str(value) if value else None):
        copy.write_bytes(attempt.encode(errors="surrogateescape"))
        with suppress(ConfigError):
            if load(copy) == wanted:
                return
    raise SetupError(_cannot_change(name, key))


def _remove_proxy_key(copy: Path, name: str, key: str) -> None:
    """Remove it from the target, and from `defaults` if no other target has a proxy."""
    before = load(copy)
    last = not any(each.proxy for each in before.targets.values() if each.name != name)
    names = list(before.targets) if last else [name]
    for in_defaults in (True, False) if last else (False,):
        root, data = read_document(copy)[0], copy.read_bytes()
        section = root.get("defaults") if in_defaults else root["targets"][name]
        if not (isinstance(section, Section) and section.get(key)):
            continue
        text = data.decode(errors="surrogateescape")
        entry = _entry_at(text, section.places[key])
        for attempt in _without(text, entry) if entry else ():
            copy.write_bytes(attempt.encode(errors="surrogateescape"))
            with suppress(ConfigError):
                if _ignoring(load(copy), names, key) == _ignoring(before, names, key):
                    break
        else:
            copy.write_bytes(data)
            if getattr(before.targets[name], key):
                raise SetupError(_cannot_change(name, key))


def _ignoring(settings: Settings, names: Collection[str], key: str) -> Settings:
    blank: dict[str, Any] = {key: None}
    targets = {name: replace(settings.targets[name], **blank) for name in names}
    return replace(settings, targets={**settings.targets, **targets})


def _cannot_change(name: str, key: str) -> str:
    return f"the `{key}` of {name} is written in a way that probed cannot change alone"


def _edits(text: str, targets: Section, name: str, key: str, value: str | None) -> Iterator[str]:
    body = targets[name]
    if not isinstance(body, Section):  # the shorthand `chat: URL`
        if (entry := _entry_at(text, targets.places[name])) and entry["value"]:
            both = f"{{url: {json.dumps(body)}, {key}: {json.dumps(value)}}}"
            yield _set(text, entry, _written(value, entry) if key == "url" else both)
    elif key in body:
        if entry := _entry_at(text, body.places[key]):
            yield from _without(text, entry) if value is None else ()
            yield _set(text, entry, _written(value, entry))
    elif "url" in body and (url := _entry_at(text, body.places["url"])):
        yield from _after(text, url, body.places["url"].column, key, value)


def _entry_at(text: str, place: Position) -> re.Match[str] | None:
    starts = [len(text) - len(text.lstrip("\ufeff")), *(m.end() for m in re.finditer(_BREAK, text))]
    return _ENTRY.match(text, starts[place.line - 1] + place.column)


def _written(value: str | None, like: re.Match[str]) -> str:
    """The value, in the quotes of the entry `like`. So a JSON file stays JSON."""
    if value is None:
        return "null"
    mark = next((each[0] for each in like.group("value", "key") if each and each[0] in "\"'"), "")
    mark = mark or '"' * ("[" in value)
    return f"{mark}{value}{mark}"


def _set(text: str, entry: re.Match[str], value: str) -> str:
    if entry["value"] is None:
        return f"{text[: entry.end()]} {value}{text[entry.end() :]}"
    return text[: entry.start("value")] + value + text[entry.end() :]


def _after(text: str, url: re.Match[str], indent: int, key: str, value: str | None) -> list[str]:
    """With a new key after `url`: in braces, and on a line of its own."""
    key = json.dumps(key) if url["key"].startswith('"') else key
    new, end = f"{key}: {_written(value, url)}", url.end()
    line_end = re.compile(rf"{_BREAK}|\Z").search(text, end)
    at = line_end.start() if line_end else len(text)
    ending = "\r\n" if "\r\n" in text else "\n"
    return [
        f"{text[:end]}, {new}{text[end:]}",
        f"{text[:at]}{ending}{' ' * indent}{new}{text[at:]}",
    ]


def _without(text: str, entry: re.Match[str]) -> Iterator[str]:
    """Without the entry: and the comma before it, the comma after it, or its line."""
    before, after = text[: entry.start()], text[entry.end() :]
    if (kept := before.rstrip()).endswith(",") and "#" not in kept.rpartition("\n")[2]:
        yield kept.removesuffix(",") + after
    elif after.lstrip().startswith(","):
        yield before + after.lstrip().removeprefix(",").lstrip()
    elif after.lstrip(" \t").startswith("#"):
        yield before + after.lstrip(" \t")
    else:
        yield before.rstrip(" ").removesuffix("\n").removesuffix("\r") + after.lstrip(" \t")
