"""Work out a unit's name from a target's `unit` setting and a model's name."""

import string
from collections.abc import Mapping
from fnmatch import fnmatchcase

PLACEHOLDER = "{model}"
SOME_MODEL = "probedexample"  # stands in for any instance of a template
NAME_MAX = 255  # systemd's own limit

_PLAIN = frozenset(string.ascii_letters + string.digits + ":_.")


def resolve_unit(unit: str | Mapping[str, str], model: str | None) -> str | None:
    """The unit that serves `model`, or None if the setting names none for it."""
    name = unit if isinstance(unit, str) else _look_up(unit, model)
    if name and PLACEHOLDER in name:
        name = name.replace(PLACEHOLDER, escape(model[:NAME_MAX])) if model else None
    return name if name and len(name) <= NAME_MAX else None


def template_of(unit: str) -> str | None:
    """`llama@{model}.service` for `llama@a.service`. None if the unit is no template's instance."""
    prefix, at, _ = unit.partition("@")
    return f"{prefix}@{PLACEHOLDER}.service" if at and unit.endswith(".service") else None


def are_siblings(unit: str, other: str) -> bool:
    """Whether they are two instances of one template."""
    return unit != other and "@" in unit and template_of(unit) == (template_of(other) or "")


def escape(text: str) -> str:
    """Escape as `systemd-escape` does. The result has no `@`, `/`, space or glob character."""
    escaped = "".join(_escape_byte(byte) for byte in text.encode(errors="surrogatepass"))
    return r"\x2e" + escaped[1:] if escaped.startswith(".") else escaped


def _escape_byte(byte: int) -> str:
    char = chr(byte)
    if char == "/":
        return "-"
    return char if char in _PLAIN else rf"\x{byte:02x}"


def _look_up(units: Mapping[str, str], model: str | None) -> str | None:
    if model:
        return next((name for glob, name in units.items() if fnmatchcase(model, glob)), None)
    # With no model known, even "*" would be a guess, unless all globs name the same unit.
    names = set(units.values())
    return names.pop() if len(names) == 1 else None
