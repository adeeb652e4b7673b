"""A config file to `Settings`: inheritance from `defaults`, and the rules that span keys."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from probed.config import forms
from probed.config.document import Position, Section, Unreadable, read_document
from probed.config.errors import ConfigError, closest
from probed.config.paths import default_state_dir
from probed.config.sections import Checker, Given, Spot, keys_of
from probed.config.settings import Address, Fleet, Receiver, Settings, Target
from probed.config.spelling import overlap, split_url, url_address
from probed.detect import Thresholds
from probed.model import Json

FLAKY_MARGIN = 2  # flaky_threshold's default lies this far above failure_threshold

_LOCAL = r"localhost|127\.[\d.]+|0\.0\.0\.0|::1?"
_SECTIONS = ("defaults", "targets", "notify", "fleet")
# A target that gives the key inherits none of its rivals.
_RESTARTS = ("unit", "container", "restart_command")
_RIVALS = {
    "unit": ("restart_command", "status_command"),
    "container": ("restart_command", "status_command"),
    "restart_command": ("unit", "container"),
    "api_key_env": ("api_key_file",),
    "api_key_file": ("api_key_env",),
}
_thresholds = lru_cache(maxsize=64)(Thresholds)  # targets that agree share one


def load(path: Path) -> Settings:
    """Raises ConfigError, with every mistake in the file."""
    try:
        root, mistakes = read_document(path)
    except Unreadable as error:
        raise ConfigError(path, [error.mistake]) from None
    check = Checker(path.absolute().parent)
    settings = _settings(check, root)
    if settings is None or mistakes:
        raise ConfigError(path, mistakes + check.mistakes)
    return settings


def _settings(check: Checker, root: Any) -> Settings | None:
    top = Spot("", Position())
    section = check.section(root, top)
    if section is None:
        return None
    for key in [key for key in section if _only_holds_anchors(key, section[key])]:
        del section[key]
    given = check.read(Settings, section, top, nested=_SECTIONS)
    defaults, targets, notify, fleet = (
        (given.values.pop(key, None), given.spots.get(key, Spot(key, Position())))
        for key in _SECTIONS
    )
    inherited = _target_keys(check, *defaults) or Given({}, {})
    misspelt = given.spots.keys() - section.keys()
    by_name = {} if "targets" in misspelt else _targets(check, *targets, inherited)
    _proxies(check, by_name, given.values.get("listen", Address()))
    receivers = _receivers(check, *notify)
    etcd = _fleet(check, *fleet)
    if check.mistakes:
        return None
    return Settings(
        **{"state_dir": default_state_dir(), **given.values},
        targets={name: Target(name=name, **each.values) for name, each in by_name.items()},
        notify=tuple(Receiver(**values) for values in receivers),
        fleet=Fleet(**etcd) if etcd else None,
    )


def _only_holds_anchors(key: str, value: Any) -> bool:
    if key.startswith(("x-", ".")):
        return True
    aliased = isinstance(value, Section) and value.aliased
    return aliased and closest(key, [*keys_of(Settings), *_SECTIONS]) is None


def _targets(check: Checker, value: Any, spot: Spot, defaults: Given) -> dict[str, Given]:
    example = "write `targets: {chat: {url: http://127.0.0.1:8080}}`"
    if not value or not isinstance(value, Section):
        what = "expected each target under its name" if value else "nothing to watch"
        check.report(spot, f"{what}; {example}")
        return {}
    if isinstance(value.get("url"), str):
        check.report(spot.within(value, "url"), f"the target has no name; {example}")
        return {}
    targets = {}
    for name, body in value.items():
        here = spot.within(value, name)
        try:
            forms.name(name)
        except ValueError as error:
            check.report(here, str(error))
        if isinstance(body, str) and not (body := _url_alone(check, name, body, here)):
            continue
        if own := _target_keys(check, body, here):
            targets[name] = _target(check, _inherit(defaults, own), here)
    return targets


def _url_alone(check: Checker, name: str, url: str, spot: Spot) -> Section | None:
    """`chat: http://…` is a target, but `unit: llama` beside it has lost its indentation."""
    if not re.search(r"://|:[0-9]", url) or name in keys_of(Target):
        check.report(spot, "expected a target's keys or its URL; check the indentation")
        return None
    section = Section(spot.place)
    section["url"], section.places["url"] = url, spot.place
    return section


def _target_keys(check: Checker, value: Any, spot: Spot) -> Given | None:
    """What one target, or `defaults`, says by itself."""
    section = check.section(value, spot)
    if section is None:
        return None
    given = check.read(Target, section, spot, nested=("thresholds",))
    if "thresholds" in given.values:
        here = given.spots["thresholds"]
        inner = check.section(given.values["thresholds"], here)
        given.values["thresholds"] = check.read(Thresholds, inner, here).values if inner else {}
    _at_most_one(check, given, "unit", "restart_command")
    _at_most_one(check, given, "container", "restart_command")
    _at_most_one(check, given, "api_key_env", "api_key_file")
    return given


def _inherit(defaults: Given, own: Given) -> Given:
    displaced = {rival for key in _RIVALS if own.has(key) for rival in _RIVALS[key]}
    values = {key: value for key, value in defaults.values.items() if key not in displaced}
    for key in own.spots.keys() - own.values.keys():
        values.pop(key, None)
    for key, value in own.values.items():
        merges = key in {"extra_body", "thresholds"}
        values[key] = _merge(values.get(key), value) if merges else value
    spots = {key: spot for key, spot in defaults.spots.items() if key not in displaced}
    return Given(values, spots | own.spots)


def _merge(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merge(base.get(key), value) for key, value in over.items()}
    return over


def _target(check: Checker, given: Given, spot: Spot) -> Given:
    values, spots = given
    keys = keys_of(Target)
    _require(check, given, spot, url="http://127.0.0.1:8080")
    if values.get("status_command") and not given.has("restart_command"):
        here = spots["status_command"]
        if values.get("unit"):
            check.report(here, "systemd gives a unit's status; remove this or unit")
        elif values.get("container"):
            check.report(here, "the engine gives a container's status; remove this or container")
    if values.get("keep_loaded") and values.get("model", "auto") == "auto":
        check.report(spots["keep_loaded"], "needs to know which model; set `model` too")
    if values.get("escalate_unit") and not any(map(given.has, _RESTARTS)):
        check.report(spots["escalate_unit"], "follows restarts; set `unit` or `container` too")
    in_a_row = values.get("failure_threshold", keys["failure_threshold"].default)
    values.setdefault("flaky_threshold", in_a_row + FLAKY_MARGIN)
    window = values.get("spike_window", keys["spike_window"].default)
    least = values.setdefault("spike_min_reports", min(window, keys["spike_min_reports"].default))
    if least > window and ("spike_window" in values or "spike_window" not in spots):
        check.report(spots["spike_min_reports"], "can never be reached; raise spike_window")
    values["thresholds"] = _thresholds(**values.get("thresholds", {}))
    return given


def _proxies(check: Checker, targets: dict[str, Given], listen: Address) -> None:
    """Each needs an address of its own."""
    taken = {"probed's own `listen`; choose another port": listen}
    proxied = {name: given for name, given in targets.items() if given.values.get("proxy")}
    for name, given in targets.items() if proxied else ():
        server = url_address(given.values.get("url", ""))
        if re.fullmatch(_LOCAL, server.host):
            fix = "move the server to another port, and put that in `url`"
            taken[f"the server of {name}; {fix}"] = server
    for name, (values, spots) in proxied.items():
        if owner := next((o for o, other in taken.items() if overlap(values["proxy"], other)), ""):
            check.report(spots["proxy"], f"this is the address of {owner}")
        elif values["proxy"] == url_address(values.get("url", "")):
            check.report(spots["proxy"], "this is the address in `url`; choose another port")
        taken[f"the proxy of {name}; give each target its own"] = values["proxy"]


def _receivers(check: Checker, value: Any, spot: Spot) -> list[Json]:
    entries = value if isinstance(value, list) else [value]
    receivers = []
    for index, entry in enumerate(entries):
        here = Spot(f"notify[{index}]", entry.place if isinstance(entry, Section) else spot.place)
        if section := check.section(entry, here):
            receivers.append(_receiver(check, check.read(Receiver, section, here), here))
    return receivers


def _receiver(check: Checker, given: Given, spot: Spot) -> Json:
    values = given.values
    _require(check, given, spot, type="webhook")
    _at_most_one(check, given, "url", "url_env", "url_file")
    _at_most_one(check, given, "token_env", "token_file")
    if not any(map(given.has, ("url", "url_env", "url_file"))):
        check.report(spot, "has no URL; add url, url_env or url_file")
    if values.get("url") and "type" in values:
        try:
            values["url"] = _receiver_url(values["url"], values["type"])
        except ValueError as error:
            check.report(given.spots["url"], str(error))
    return values


def _receiver_url(url: str, kind: str) -> str:
    # Guessing http for a public service would send its secret in the clear.
    if "://" not in url and (kind == "apprise" or not re.match(r"[^/]*:[0-9]+(/|$)", url)):
        raise ValueError("the URL has no scheme; begin it with one, such as https://")
    return url if kind == "apprise" else split_url(url).geturl()


def _fleet(check: Checker, value: Any, spot: Spot) -> Json | None:
    if not (section := check.section(value, spot)):
        return None
    given = check.read(Fleet, section, spot)
    _require(check, given, spot, endpoints="[http://127.0.0.1:2379]", group="chat")
    _at_most_one(check, given, "password_env", "password_file")
    if given.has("username") != (given.has("password_env") or given.has("password_file")):
        check.report(spot, "a login needs both username and password_env or password_file")
    if given.has("key_file"):
        _require(check, given, spot, cert_file="client.pem")
    return given.values


def _require(check: Checker, given: Given, spot: Spot, **examples: str) -> None:
    for key, example in examples.items():
        if not given.has(key):
            check.report(spot, f"{key} is missing; add it, as in `{key}: {example}`")


def _at_most_one(check: Checker, given: Given, *keys: str) -> None:
    first, *others = [key for key in keys if given.values.get(key)] or [""]
    for key in others:
        check.report(given.spots[key], f"cannot be used together with {first}; keep one")
