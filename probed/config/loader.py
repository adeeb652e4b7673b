"""Loads a config file into `Settings`, or reports every mistake in it.

The dataclasses in settings.py alone declare the keys, types and bounds. Each key is checked by
itself, where it was written, so one mistake hides no other and one in `defaults` is reported once.
Then targets inherit from `defaults`, and the rules that span several keys are checked.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import MISSING, dataclass, fields
from functools import cache, lru_cache
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from probed.config.document import Position, Section, Unreadable, read_bytes, read_document
from probed.config.errors import ConfigError, Mistake, closest, named, shown
from probed.config.paths import default_state_dir
from probed.config.settings import (
    PROXY_KEYS,
    Address,
    Bounds,
    Fleet,
    Form,
    Receiver,
    Settings,
    Target,
    matches_any,
)
from probed.config.values import (
    one_line,
    overlap,
    parse_bool,
    parse_choice,
    parse_float,
    parse_int,
    parse_name,
    reaches,
    read_form,
    split_url,
    url_address,
)
from probed.detect import Thresholds
from probed.model import Json

LOAD_MAX_S = 60
FLAKY_MARGIN = 2  # flaky_threshold's default lies this far above failure_threshold

T = TypeVar("T")

_LOCAL = r"localhost|127\.[\d.]+|0\.0\.0\.0|::1?"
_SECTIONS = ("defaults", "targets", "notify", "fleet")
_SECRETS = ("api_key", "token", "password")
_SCALARS = {
    bool: parse_bool,
    bool | None: parse_bool,
    int: parse_int,
    int | None: parse_int,
    float: parse_float,
}
_RESTARTS = ("unit", "container", "restart_command")
# A target that sets one of these keys does not inherit the keys that it excludes.
_EXCLUDES = {
    "unit": ("restart_command", "status_command"),
    "container": ("restart_command", "status_command"),
    "restart_command": ("unit", "container"),
    "api_key_env": ("api_key_file",),
    "api_key_file": ("api_key_env",),
}
_thresholds = lru_cache(maxsize=64)(Thresholds)  # targets with equal thresholds share one object


def load(path: Path, data: bytes | None = None) -> Settings:
    """Check the file, or `data` in its place. Raises ConfigError, with every mistake in it."""
    try:
        root, mistakes = read_document(path, data)
    except Unreadable as error:
        raise ConfigError(path, [error.mistake]) from None
    check = SectionChecker(path.absolute().parent)
    settings = _settings(check, root)
    if settings is None or mistakes:
        raise ConfigError(path, mistakes + check.mistakes)
    return settings


def load_with_timeout(path: Path) -> Settings:
    """`load` for the services, which a pipe or a dead network mount must not hang."""
    return load(path, read_with_timeout(path))


def read_with_timeout(path: Path) -> bytes:
    """Raises ConfigError."""
    try:
        return in_time(lambda: read_bytes(path), LOAD_MAX_S)
    except Unreadable as error:
        raise ConfigError(path, [error.mistake]) from None
    except TimeoutError:
        raise ConfigError(path, [Mistake(0, "", f"not read within {LOAD_MAX_S}s")]) from None


def in_time(work: Callable[[], T], wait_s: float) -> T:
    """Do work on a disk that may hang. Raises TimeoutError, or what `work` raises."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    # A daemon thread, unlike an executor's, cannot keep the process from exiting.
    threading.Thread(target=run, name="config", daemon=True).start()
    return result.result(wait_s)


@dataclass(frozen=True)
class Key:
    """One config key, as its dataclass field declares it."""

    type: Any
    form: Form | None
    bounds: Bounds | None
    default: Any

    def read(self, value: Any, folder: Path) -> Any:
        """Parse and check a value. Raises ValueError with the fix."""
        if value is None or value == "":
            if self.default in (None, (), {}, frozenset()):
                return self.default
            raise ValueError("has no value; give one, or remove the key")
        if get_origin(self.type) is Literal:
            return parse_choice(value, get_args(self.type))
        if self.form:
            parsed = read_form(self.form, value, folder)
        else:
            parsed = _SCALARS.get(self.type, one_line)(value)
        if self.bounds and (problem := _out_of_bounds(parsed, self.bounds)):
            raise ValueError(f"{shown(value)} is {problem}")
        return Path(parsed) if self.type is Path else parsed


def _out_of_bounds(number: float, bounds: Bounds) -> str | None:
    if bounds.above is not None and number <= bounds.above:
        return f"too small; write more than {bounds.above:,.10g}"
    if bounds.least is not None and number < bounds.least:
        return f"too small; write at least {bounds.least:,.10g}"
    if bounds.most is not None and number > bounds.most:
        return f"too large; write at most {bounds.most:,.10g}"
    return None


@cache
def keys_of(cls: type) -> dict[str, Key]:
    """The config keys of a settings dataclass, by name."""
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
        del keys["name"]  # a target's name is the key of its section
    return keys


class Location(NamedTuple):
    """Where a value was written: its dotted path, such as `targets.chat.url`, and its line."""

    path: str
    place: Position

    def within(self, section: Section, key: str) -> "Location":
        return Location(f"{self.path}.{named(key)}".removeprefix("."), section.places[key])


class ParsedSection(NamedTuple):
    """The parsed values of one section. A key with a mistake has a location but no value."""

    values: dict[str, Any]
    locations: dict[str, Location]

    def has(self, key: str) -> bool:
        """Whether the key is set. A wrong value counts, so it is not also reported as missing."""
        return key in self.locations and bool(self.values.get(key, True))


class SectionChecker:
    """Parses sections, and collects their mistakes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mistakes: dict[tuple[Position, str], Mistake] = {}

    @property
    def mistakes(self) -> list[Mistake]:
        return list(self._mistakes.values())

    def report(self, where: Location, message: str) -> None:
        mistake = Mistake(where.place.line, where.path, message)
        self._mistakes.setdefault((where.place, message), mistake)

    def section(self, value: Any, where: Location) -> Section | None:
        """`value` as a section, which may be empty. Anything else is reported, and gives None."""
        if value is None or value == []:
            return Section(where.place)
        if isinstance(value, Section):
            return value
        self.report(where, "expected a section; write indented `key: value` lines")
        return None

    def read(
        self, cls: type, section: Section, where: Location, nested: tuple[str, ...] = ()
    ) -> ParsedSection:
        """Parse a section as `cls`. The `nested` keys are left unparsed, for the caller."""
        keys = keys_of(cls)
        parsed = ParsedSection({}, {})
        for key, value in section.items():
            here = where.within(section, key)
            if key not in keys and key not in nested:
                meant, fix = _explain_unknown_key(key, cls, nested)
                self.report(here, fix)
                if meant:
                    parsed.locations.setdefault(meant, here)
                continue
            parsed.locations[key] = here
            try:
                parsed.values[key] = value if key in nested else keys[key].read(value, self._folder)
            except ValueError as error:
                self.report(here, str(error))
        return parsed


def _explain_unknown_key(key: str, cls: type, nested: tuple[str, ...]) -> tuple[str | None, str]:
    """For an unknown key: the key that was probably meant, if any, and the message."""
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


def _settings(check: SectionChecker, root: Any) -> Settings | None:
    top = Location("", Position())
    section = check.section(root, top)
    if section is None:
        return None
    for key in [key for key in section if _only_holds_anchors(key, section[key])]:
        del section[key]
    parsed = check.read(Settings, section, top, nested=_SECTIONS)
    defaults, targets, notify, fleet = (
        (parsed.values.pop(key, None), parsed.locations.get(key, Location(key, Position())))
        for key in _SECTIONS
    )
    inherited = _target_keys(check, *defaults) or ParsedSection({}, {})
    misspelt = parsed.locations.keys() - section.keys()
    by_name = {} if "targets" in misspelt else _targets(check, *targets, inherited)
    _proxies(check, by_name, parsed.values.get("listen", Address()))
    _proxy_keys(check, by_name, inherited)
    receivers = _receivers(check, *notify)
    etcd = _fleet(check, *fleet)
    if check.mistakes:
        return None
    return Settings(
        **{"state_dir": default_state_dir(), **parsed.values},
        targets={name: Target(name=name, **each.values) for name, each in by_name.items()},
        notify=tuple(Receiver(**values) for values in receivers),
        fleet=Fleet(**etcd) if etcd else None,
    )


def _only_holds_anchors(key: str, value: Any) -> bool:
    if key.startswith(("x-", ".")):
        return True
    aliased = isinstance(value, Section) and value.aliased
    return aliased and closest(key, [*keys_of(Settings), *_SECTIONS]) is None


def _targets(
    check: SectionChecker, value: Any, where: Location, defaults: ParsedSection
) -> dict[str, ParsedSection]:
    example = "write `targets: {chat: {url: http://127.0.0.1:8080}}`"
    if not value or not isinstance(value, Section):
        what = "expected each target under its name" if value else "nothing to watch"
        check.report(where, f"{what}; {example}")
        return {}
    if isinstance(value.get("url"), str):
        check.report(where.within(value, "url"), f"the target has no name; {example}")
        return {}
    targets = {}
    for name, body in value.items():
        here = where.within(value, name)
        try:
            parse_name(name)
        except ValueError as error:
            check.report(here, str(error))
        if isinstance(body, str) and not (body := _url_alone(check, name, body, here)):
            continue
        if own := _target_keys(check, body, here):
            targets[name] = _target(check, _inherit(defaults, own), here)
    return targets


def _url_alone(check: SectionChecker, name: str, url: str, where: Location) -> Section | None:
    """Expand the shorthand `chat: http://…`. `unit: llama` there is only badly indented."""
    if not re.search(r"://|:[0-9]", url) or name in keys_of(Target):
        check.report(where, "expected a target's keys or its URL; check the indentation")
        return None
    section = Section(where.place)
    section["url"], section.places["url"] = url, where.place
    return section


def _target_keys(check: SectionChecker, value: Any, where: Location) -> ParsedSection | None:
    """Parse one target, or `defaults`, before any inheritance."""
    section = check.section(value, where)
    if section is None:
        return None
    parsed = check.read(Target, section, where, nested=("thresholds",))
    if "thresholds" in parsed.values:
        here = parsed.locations["thresholds"]
        inner = check.section(parsed.values["thresholds"], here)
        parsed.values["thresholds"] = check.read(Thresholds, inner, here).values if inner else {}
    _at_most_one(check, parsed, "unit", "restart_command")
    _at_most_one(check, parsed, "container", "restart_command")
    _at_most_one(check, parsed, "api_key_env", "api_key_file")
    return parsed


def _inherit(defaults: ParsedSection, own: ParsedSection) -> ParsedSection:
    displaced = {other for key in _EXCLUDES if own.has(key) for other in _EXCLUDES[key]}
    values = {key: value for key, value in defaults.values.items() if key not in displaced}
    for key in own.locations.keys() - own.values.keys():
        values.pop(key, None)
    for key, value in own.values.items():
        merges = key in {"extra_body", "thresholds"}
        values[key] = _merge(values.get(key), value) if merges else value
    locations = {key: where for key, where in defaults.locations.items() if key not in displaced}
    return ParsedSection(values, locations | own.locations)


def _merge(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merge(base.get(key), value) for key, value in over.items()}
    return over


def _target(check: SectionChecker, parsed: ParsedSection, where: Location) -> ParsedSection:
    """Check the rules that span a target's keys, and fill in defaults that depend on others."""
    values, locations = parsed
    keys = keys_of(Target)
    _require(check, parsed, where, url="http://127.0.0.1:8080")
    if values.get("status_command") and not parsed.has("restart_command"):
        here = locations["status_command"]
        if values.get("unit"):
            check.report(here, "systemd gives a unit's status; remove this or unit")
        elif values.get("container"):
            check.report(here, "the engine gives a container's status; remove this or container")
    if values.get("keep_loaded") and values.get("model", "auto") == "auto":
        check.report(locations["keep_loaded"], "needs to know which model; set `model` too")
    model = values.get("model", "auto")
    if model != "auto" and matches_any(model, values.get("skip_models", ())):
        check.report(locations["model"], "`skip_models` would skip this model; change one of them")
    if values.get("escalate_unit") and not any(map(parsed.has, _RESTARTS)):
        check.report(locations["escalate_unit"], "follows restarts; set `unit` or `container` too")
    in_a_row = values.get("failure_threshold", keys["failure_threshold"].default)
    values.setdefault("flaky_threshold", in_a_row + FLAKY_MARGIN)
    window = values.get("spike_window", keys["spike_window"].default)
    least = values.setdefault("spike_min_reports", min(window, keys["spike_min_reports"].default))
    if least > window and ("spike_window" in values or "spike_window" not in locations):
        check.report(locations["spike_min_reports"], "can never be reached; raise spike_window")
    values["thresholds"] = _thresholds(**values.get("thresholds", {}))
    return parsed


def _proxies(check: SectionChecker, targets: dict[str, ParsedSection], listen: Address) -> None:
    """Check that each proxy has an address of its own."""
    taken = {"probed's own `listen`; choose another port": listen}
    proxied = {name: parsed for name, parsed in targets.items() if parsed.values.get("proxy")}
    for name, parsed in targets.items() if proxied else ():
        server = url_address(parsed.values.get("url", ""))
        if re.fullmatch(_LOCAL, server.host):
            fix = "move the server to another port, and put that in `url`"
            taken[f"the server of {name}; {fix}"] = server
    for name, (values, locations) in proxied.items():
        if owner := next((o for o, other in taken.items() if overlap(values["proxy"], other)), ""):
            check.report(locations["proxy"], f"this is the address of {owner}")
        elif values["proxy"] == url_address(values.get("url", "")):
            check.report(locations["proxy"], "this is the address in `url`; choose another port")
        taken[f"the proxy of {name}; give each target its own"] = values["proxy"]


def _proxy_keys(
    check: SectionChecker, targets: dict[str, ParsedSection], defaults: ParsedSection
) -> None:
    """Check the keys that need a proxy. Those in `defaults` are for the targets that have one."""
    any_proxy = any(parsed.has("proxy") for parsed in targets.values())
    for name, parsed in targets.items():
        values, locations = parsed
        for key in filter(values.get, () if parsed.has("proxy") else PROXY_KEYS):
            if not (any_proxy and locations[key] == defaults.locations.get(key)):
                check.report(locations[key], "only the proxy can do this; set `proxy` too")
        if (spare := values.get("fallback")) and (proxy := values.get("proxy")):
            url = values.get("url", "")
            # With a path, `url` may be one of several servers behind a gateway.
            own = {"proxy": proxy} | ({"url": url_address(url)} if url.count("/") == 2 else {})
            for key in (key for key, address in own.items() if reaches(spare, address)):
                fix = f"name another server, or give {name} an empty `fallback:`"
                check.report(locations["fallback"], f"this is the `{key}` of {name} itself; {fix}")


def _receivers(check: SectionChecker, value: Any, where: Location) -> list[Json]:
    entries = value if isinstance(value, list) else [value]
    receivers = []
    for index, entry in enumerate(entries):
        here = Location(
            f"notify[{index}]", entry.place if isinstance(entry, Section) else where.place
        )
        if section := check.section(entry, here):
            receivers.append(_receiver(check, check.read(Receiver, section, here), here))
    return receivers


def _receiver(check: SectionChecker, parsed: ParsedSection, where: Location) -> Json:
    values = parsed.values
    _require(check, parsed, where, type="webhook")
    _at_most_one(check, parsed, "url", "url_env", "url_file")
    _at_most_one(check, parsed, "token_env", "token_file")
    if not any(map(parsed.has, ("url", "url_env", "url_file"))):
        check.report(where, "has no URL; add url, url_env or url_file")
    if values.get("url") and "type" in values:
        try:
            values["url"] = _receiver_url(values["url"], values["type"])
        except ValueError as error:
            check.report(parsed.locations["url"], str(error))
    return values


def _receiver_url(url: str, kind: str) -> str:
    # Guessing http for a public service would send its secret in the clear.
    if "://" not in url and (kind == "apprise" or not re.match(r"[^/]*:[0-9]+(/|$)", url)):
        raise ValueError("the URL has no scheme; begin it with one, such as https://")
    return url if kind == "apprise" else split_url(url).geturl()


def _fleet(check: SectionChecker, value: Any, where: Location) -> Json | None:
    if not (section := check.section(value, where)):
        return None
    parsed = check.read(Fleet, section, where)
    _require(check, parsed, where, endpoints="[http://127.0.0.1:2379]", group="chat")
    _at_most_one(check, parsed, "password_env", "password_file")
    if parsed.has("username") != (parsed.has("password_env") or parsed.has("password_file")):
        check.report(where, "a login needs both username and password_env or password_file")
    if parsed.has("key_file"):
        _require(check, parsed, where, cert_file="client.pem")
    return parsed.values


def _require(
    check: SectionChecker, parsed: ParsedSection, where: Location, **examples: str
) -> None:
    for key, example in examples.items():
        if not parsed.has(key):
            check.report(where, f"{key} is missing; add it, as in `{key}: {example}`")


def _at_most_one(check: SectionChecker, parsed: ParsedSection, *keys: str) -> None:
    first, *others = [key for key in keys if parsed.values.get(key)] or [""]
    for key in others:
        check.report(parsed.locations[key], f"cannot be used together with {first}; keep one")
