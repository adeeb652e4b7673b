"""Checks one section against its dataclass, which alone declares the keys, types and bounds.

Each key is checked by itself and where it was written. So one mistake hides no other, and one in
`defaults` or an anchor is reported once, however many targets inherit it.
"""

from dataclasses import MISSING, dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from probed.config import forms
from probed.config.document import Position, Section
from probed.config.errors import Mistake, closest, named, shown
from probed.config.settings import Bounds, Form, Settings, Target
from probed.detect import Thresholds

_SECRETS = ("api_key", "token", "password")
# By the start of pydantic's error type. Its own messages would repeat the value.
_MESSAGES = {
    "greater_than_equal": "{value} is too small; write at least {ge:,.10g}",
    "greater_than": "{value} is too small; write more than {gt:,.10g}",
    "less_than_equal": "{value} is too large; write at most {le:,.10g}",
    "bool": "{value} is neither true nor false; write one of those",
    "int": "{value} is not a whole number; write one such as 3",
    "": "{value} is not a finite number; write one such as 0.5",
}


@dataclass(frozen=True)
class Key:
    type: Any
    form: Form | None
    bounds: Bounds | None
    default: Any

    def read(self, value: Any, folder: Path) -> Any:
        if value is None or value == "":
            if self.default in (None, (), {}, frozenset()):
                return self.default
            raise ValueError("has no value; give one, or remove the key")
        if get_origin(self.type) is Literal:
            return forms.choice(value, get_args(self.type))
        read = forms.read_form(self.form, value, folder) if self.form else forms.line(value)
        try:
            return self._adapter.validate_python(read)
        except ValidationError as failure:
            error = failure.errors()[0]
            message = next(_MESSAGES[kind] for kind in _MESSAGES if error["type"].startswith(kind))
            raise ValueError(message.format(value=shown(value), **error.get("ctx", {}))) from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        if self.bounds is None:
            return TypeAdapter(self.type)
        bounds = Field(
            gt=self.bounds.above,
            ge=self.bounds.least,
            le=self.bounds.most,
            allow_inf_nan=False if self.type is float else None,
        )
        bounded: Any = Annotated[self.type, bounds]
        return TypeAdapter(bounded)


@cache
def keys_of(cls: type) -> dict[str, Key]:
    hints = get_type_hints(cls, include_extras=True)
    # At 0, a detector would call every reply degenerate.
    usual_bounds = Bounds(above=0) if cls is Thresholds else None
    keys = {}
    for field in fields(cls):
        hint = hints[field.name]
        plain, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        keys[field.name] = Key(
            type=plain,
            form=next((note for note in notes if isinstance(note, Form)), None),
            bounds=next((note for note in notes if isinstance(note, Bounds)), usual_bounds),
            default=field.default if field.default_factory is MISSING else field.default_factory(),
        )
    if cls is Target:
        del keys["name"]  # it is the section's own key
    return keys


class Spot(NamedTuple):
    """Where a value stands: its keys from the top, and its place in the file."""

    path: str
    place: Position

    def within(self, section: Section, key: str) -> "Spot":
        return Spot(f"{self.path}.{named(key)}".removeprefix("."), section.places[key])


class Given(NamedTuple):
    """What a section says. A key that is wrong has a spot but no value."""

    values: dict[str, Any]
    spots: dict[str, Spot]

    def has(self, key: str) -> bool:
        """A wrong value counts, so that it is not also reported as missing."""
        return key in self.spots and bool(self.values.get(key, True))


class Checker:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mistakes: dict[tuple[Position, str], Mistake] = {}

    @property
    def mistakes(self) -> list[Mistake]:
        return list(self._mistakes.values())

    def report(self, spot: Spot, message: str) -> None:
        mistake = Mistake(spot.place.line, spot.path, message)
        self._mistakes.setdefault((spot.place, message), mistake)

    def section(self, value: Any, spot: Spot) -> Section | None:
        """None, and a report, for anything but a section or nothing."""
        if value is None or value == []:
            return Section(spot.place)
        if isinstance(value, Section):
            return value
        self.report(spot, "expected a section; write indented `key: value` lines")
        return None

    def read(self, cls: type, section: Section, spot: Spot, nested: tuple[str, ...] = ()) -> Given:
        """The `nested` keys are passed through, for the caller to read."""
        keys = keys_of(cls)
        given = Given({}, {})
        for key, value in section.items():
            here = spot.within(section, key)
            if key not in keys and key not in nested:
                meant, fix = _advise(key, cls, nested)
                self.report(here, fix)
                if meant:
                    given.spots.setdefault(meant, here)
                continue
            given.spots[key] = here
            try:
                given.values[key] = value if key in nested else keys[key].read(value, self._folder)
            except ValueError as error:
                self.report(here, str(error))
        return given


def _advise(key: str, cls: type, nested: tuple[str, ...]) -> tuple[str | None, str]:
    """The key that an unknown one may stand for, and the fix."""
    known = list(dict.fromkeys([*keys_of(cls), *nested]))
    stem = next((stem for stem in _SECRETS if f"{stem}_env" in known), None)
    if stem and key.lower() in {*_SECRETS, "api-key", "apikey", "key", "secret"}:
        return f"{stem}_env", f"secrets stay out of the config; use {stem}_env or {stem}_file"
    if cls is Settings and key in keys_of(Target):
        return None, "belongs to a target; move it under `defaults` or a target's name"
    if cls is Target and key in keys_of(Settings):
        return None, "belongs at the top level; remove its indentation"
    if meant := closest(key, known):
        return meant, f'unknown key; did you mean "{meant}"?'
    return None, "unknown key; remove it, or see docs/configuration.md"
