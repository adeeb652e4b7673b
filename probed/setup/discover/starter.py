"""Turn discovered servers into targets, a report, a first config, or additions to a config."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probed.config import Address, ConfigError, Settings, Target
from probed.config.document import CannotExtend, read_document, with_targets
from probed.config.loader import load
from probed.config.settings import Form
from probed.config.values import read_form, url_address
from probed.control.engine import DOCKER
from probed.host import sockets
from probed.model import Json
from probed.model.causes import Cause
from probed.model.servers import Residence
from probed.model.units import Scope
from probed.setup.discover import Discovery, Found
from probed.text import clip, printable, quote

MODELS_SHOWN = 3
NOTHING_FOUND = "found no model server; start one, or name its port with `probed init --port PORT`"

_HEAD = """\
# probed's config, from `probed init`. docs/configuration.md lists every key.
# `probed install` makes it the service's. After that, `probed validate` names the file to edit.
"""
_TAIL = """
# defaults:
#   interval: 30s
#   grace: 10m      # longer than your slowest model takes to load

# notify:
#   - {type: gotify, url: "https://push.example.org", token_env: GOTIFY_TOKEN}
"""


def targets(found: Iterable[Found]) -> dict[str, Target]:
    return {
        name: Target(
            name=name,
            url=each.port.url,
            unit=_unit(each),
            scope=_scope(each),
            container=_container(each),
            container_socket=_socket(each),
        )
        for name, each in named(found).items()
    }


def config_text(found: Iterable[Found]) -> str:
    each = (_entry(name, server, {})[0] for name, server in named(found).items())
    entries = ("".join(f"  {line}\n" for line in lines) for lines in each)
    return f"{_HEAD}\ntargets:\n" + "\n".join(entries) + _TAIL


def report(discovery: Discovery, taken: Collection[str] = ()) -> Iterator[str]:
    """Lines that say what was found and what was left out. `taken`: target names in use."""
    for name, found in named(discovery.found, taken).items():
        unit = _unit(found)
        place = f", {_scope(found)} unit {unit}" if unit else ""
        place += f", container {found.port.container.name}" if found.port.container else ""
        yield printable(f"Found {name} at {found.port.url}{place}: {_summary(found)}")
        yield from (printable(f"  {remark}") for remark, _ in _remarks(found))
    for left in discovery.left_out:
        yield printable(f"Left out {left.where}: {left.why}")
    if discovery.not_contacted:
        numbers = ", ".join(map(str, discovery.not_contacted))
        yield f"Not contacted, as nothing suggests a model server: port {numbers} (see --port)"


def _entry(name: str, found: Found, defaults: Mapping[str, object]) -> tuple[list[str], Json]:
    """One target as YAML lines and as values, for a config that has these `defaults`."""
    values = _values(found, defaults)
    # What a server says goes only into comments, and `printable` keeps each to one line.
    lines = [f"# {printable(_summary(found))}", f"{_scalar(name)}:"]
    for key, value in values.items():
        line = f"  {key}: {_as_yaml(value)}"
        if defaults.get(key) and (value is None or value == "auto"):
            line += "  # `defaults` has another server's"
        lines.append(line)
    for remark, setting in _remarks(found):
        lines += [f"  # {line}" for line in (printable(remark), setting) if line]
    return lines, values


def _values(found: Found, defaults: Mapping[str, object]) -> Json:
    """A target's settings, with overrides for any default that is meant for another server."""
    unit, container = _unit(found), _container(found)
    values: Json = {"url": found.port.url}
    own = {"unit": unit, "container": container, "container_socket": _socket(found), "proxy": None}
    if not (unit or container):
        own |= dict.fromkeys(("restart_command", "status_command", "escalate_unit"))
    for key, value in own.items():
        if value or defaults.get(key):
            values[key] = value
        if key == "unit" and unit and _scope(found) != (defaults.get("scope") or "system"):
            values["scope"] = _scope(found)
    if defaults.get("server") not in {None, "auto", found.kind}:
        values["server"] = "auto"
    if defaults.get("model") not in {None, "auto", *(model.name for model in found.models)}:
        values["model"] = "auto"
        if defaults.get("keep_loaded"):
            values["keep_loaded"] = False
    return values


def _as_yaml(value: object) -> str:
    return _scalar(value) if isinstance(value, str) else json.dumps(value)


def _summary(found: Found) -> str:
    server = found.kind or "a server of unknown kind"
    server += f" {quote(found.version, 40)}" if found.version else ""
    if found.fault or found.dormant:
        return server
    awake = [model.name for model in found.models if model.residence is not Residence.ASLEEP]
    more = f" and {len(awake) - MODELS_SHOWN} more" if len(awake) > MODELS_SHOWN else ""
    shown = ", ".join(quote(name, 60) for name in awake[:MODELS_SHOWN])
    return f"{server} with {shown or 'no model loaded'}{more}"


def _remarks(found: Found) -> Iterator[tuple[str, str]]:
    """What the operator should know, each with a setting to suggest, or an empty one."""
    cause = found.fault.cause if found.fault else None
    if found.needs_key:
        yield (
            "It needs an API key. Until it has one, probed cannot probe it and restarts nothing.",
            "api_key_file: /path/to/key",
        )
    if cause is Cause.LOADING or any(m.residence is Residence.LOADING for m in found.models):
        yield "It is still loading. If that takes over 10m, raise `grace`.", "grace: 30m"
    elif found.fault and cause is Cause.BAD_REQUEST:
        setting = "model: NAME" if found.fault.setting == "model" else ""
        yield f"It cannot be probed yet: {clip(found.fault.detail, 300)}", setting
    elif found.fault and cause is not Cause.AUTH:
        yield f"It failed to answer: {quote(found.fault.detail, 160)}", ""
    if found.kind == "openai":
        yield (
            "Remove it if it is a gateway: probes may cost money, and a restart cures nothing.",
            "",
        )
    if found.dormant:
        yield "It was not contacted, because a connection would start it.", ""
    if _container(found):
        yield (
            "To restart it, probed will get access to the container engine, which equals root.",
            "",
        )
    elif (inside := found.port.container) and _unit(found):
        yield (
            "With `container_socket`, probed can also read its container's CPU time and log. "
            "That access equals root.",
            f"container_socket: {_scalar(str(inside.socket))}",
        )
    elif not _unit(found):
        why = found.port.listener.not_restartable or "`unit` cannot name its unit"
        yield f"Watched but never restarted: {why}.", "container: NAME"


def _unit(found: Found) -> str | None:
    listener, inside = found.port.listener, found.port.container
    if inside:
        return _valid(Form.UNIT, inside.unit)
    return _valid(Form.UNIT, listener.unit) if listener.restartable else None


def _scope(found: Found) -> Scope:
    return (found.port.container or found.port.listener).scope


def _container(found: Found) -> str | None:
    """The container to restart. None if a unit runs it, which needs no access to the engine."""
    inside = found.port.container
    return _valid(Form.CONTAINER, inside.name) if inside and not _unit(found) else None


def _socket(found: Found) -> str | None:
    """The engine's socket, unless it is Docker's: the service may have another default."""
    inside = found.port.container
    return str(inside.socket) if inside and _container(found) and inside.socket != DOCKER else None


def _valid(form: Form, name: str | None) -> str | None:
    """`name`, if the config would accept it."""
    try:
        return str(read_form(form, name, Path())) if name else None
    except ValueError:
        return None


def named(found: Iterable[Found], taken: Collection[str] = ()) -> dict[str, Found]:
    """Give each server a unique target name: after its unit or container, or else its kind."""
    names: dict[str, Found] = {}
    for each in found:
        unit = (_unit(each) or _container(each) or "").removesuffix(".service")
        stem = re.sub(r"\\x..|[^\w.@-]", "-", unit)[:80].strip("-.@") or each.kind or "server"
        name = f"{stem}-{each.port.number}" if stem in names or stem in taken else stem
        while name in names or name in taken:
            name += "+"
        names[name] = each
    return names


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z][\w.@:/+-]*\w", text, re.ASCII)
    return text if plain and text.lower() not in {"null", "true", "false"} else json.dumps(text)


def why_not_new(found: Found, settings: Settings) -> str | None:
    """Why `init --add` leaves this server out, or None if it is to be added."""
    [new] = targets([found]).values()
    url, inside = found.port.url, found.port.container
    for name, old in settings.targets.items():
        if any(_is_at(found, each) for each in (url_address(old.url), old.proxy) if each):
            return f"Already watched as {name}: {url}"
    for name, old in settings.targets.items():
        same_unit = new.unit and old.scope == new.scope and _has_unit(old, str(new.unit))
        if same_unit or (inside and old.container == inside.name):
            return (
                f"Left out {url}: it runs in the {'unit' if same_unit else 'container'} of {name}. "
                f"If {name} does not answer for it, add it by hand"
            )
    return None


def _is_at(found: Found, address: Address) -> bool:
    if address.port != found.port.number:
        return False
    bound, loopback = found.port.listener.host, {"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}
    if address.host == bound or {address.host, bound} <= loopback:
        return True
    return bound in {"0.0.0.0", "::"} and _is_this_machine(address.host)


def _is_this_machine(host: str) -> bool:
    """Whether `host` is this machine's name or one of its addresses. Asks no DNS."""
    own = os.uname().nodename.lower()
    if host in {own, own.partition(".")[0], f"{own}.local"} or re.fullmatch(r"127\.[\d.]+", host):
        return True
    with suppress(OSError):
        return host in map(str, sockets.local_addresses())
    return False


def _has_unit(target: Target, unit: str) -> bool:
    names = target.unit.values() if isinstance(target.unit, Mapping) else [target.unit or ""]
    return any(re.fullmatch(".+".join(map(re.escape, n.split("{model}"))), unit) for n in names)


def extended(data: bytes, new: Mapping[str, Found]) -> bytes:
    """Add targets to a config's text. Raises CannotExtend if that breaks or changes the rest."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "config.yaml")
        try:
            copy.write_bytes(data)
            before = load(copy)
            defaults = read_document(copy)[0].get("defaults") or {}
            entries = {name: _entry(name, each, defaults) for name, each in new.items()}
            copy.write_bytes(result := with_targets(data, entries))
            after = load(copy)
        except ConfigError as error:
            problem = replace(error.problems[0], line=0)
            raise CannotExtend(f"the result would not be valid ({problem})") from None
    kept = {name: target for name, target in after.targets.items() if name not in new}
    if replace(after, targets=kept) != before or not new.keys() <= after.targets.keys():
        raise CannotExtend("its other settings would change too")
    return result
