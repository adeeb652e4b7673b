"""What can be read from the code: Python names, commands, config keys and kinds of alert."""

import ast
import inspect
import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Literal, get_args, get_origin, get_type_hints

import click

from probed import client, detect
from probed.cli import cli
from probed.config import ConfigError, Fleet, Receiver, Settings, Target
from probed.config.loader import load
from probed.config.settings import Bounds
from probed.detect import Thresholds
from probed.model.probes import Warn
from probed.notify.alert import Kind
from tests.support.offered import path

PLAIN = (type(None), bool, int, float, str)
MADE_BY_PROBED = {client.Stream, client.AsyncStream, client.Turn}  # no manual shows a constructor
PROTOCOLS = {
    *("__enter__", "__exit__", "__iter__", "__next__", "__call__", "__bool__"),
    *("__aenter__", "__aexit__", "__aiter__", "__anext__", "__await__"),
}


def things(folder):
    yield from _python()
    yield from _command("command", cli)
    yield from _config(folder)
    for kind in Kind:
        yield path("alert", "kind", kind), {"severity": kind.severity, "priority": kind.priority}


def _python():
    for package in (client, detect):
        for name in package.__all__:
            yield from describe(
                path("python", f"{package.__name__}.{name}"), getattr(package, name)
            )


def describe(name, value):
    return _class(name, value) if inspect.isclass(value) else _function(name, value)


def _class(name, cls):
    yield name, {}
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("probed.")]
    members = dict.fromkeys(attribute for base in own for attribute in _assigned(base))
    members |= dict.fromkeys(field.name for field in (fields(cls) if is_dataclass(cls) else ()))
    members |= {key: value for base in own for key, value in vars(base).items()}
    if cls not in MADE_BY_PROBED:
        yield path(name, "()"), {}
        if inspect.isfunction(cls.__init__):
            yield from _arguments(path(name, "()"), cls.__init__, skip=1)
    for key, member in members.items():
        if key.startswith("_") and key not in PROTOCOLS:
            continue
        if isinstance(member, classmethod | staticmethod):
            yield from _function(path(name, key), getattr(cls, key))
        elif inspect.isfunction(member):
            yield from _function(path(name, key), member, skip=1)
        else:
            yield path(name, key), {}


def _assigned(cls):
    """The attributes that its methods set on `self`."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _function(name, function, skip=0):
    yield name, {"call": "async" if inspect.iscoroutinefunction(function) else "plain"}
    yield from _arguments(name, function, skip)


def _arguments(name, function, skip=0):
    for position, each in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield path(name, "*" if each.kind is each.VAR_POSITIONAL else "**"), {}
            continue
        traits = {}
        if each.kind is not each.KEYWORD_ONLY:
            traits["position"] = position
        if each.kind is not each.POSITIONAL_ONLY:
            traits["keyword"] = True
        if each.default is each.empty:
            traits["required"] = True
        elif isinstance(each.default, PLAIN):
            traits["default"] = each.default
        yield path(name, each.name), traits


def _command(name, command):
    yield name, {}
    context = click.Context(command, **command.context_settings)
    params = command.get_params(context)
    arguments = [each for each in params if isinstance(each, click.Argument)]
    for param in params:
        traits = {"required": True} if param.required else {}
        if param in arguments:
            spellings = [f"argument {arguments.index(param) + 1}"]
        else:
            spellings = [*param.opts, *param.secondary_opts]
            traits["takes_value"] = not (param.is_flag or param.count)
            if isinstance(param.default, PLAIN) and param.default is not None and not param.is_flag:
                traits["default"] = param.default
        if param.multiple or param.nargs == -1:
            traits["repeats"] = True
        if param.envvar:
            traits["variable"] = param.envvar
        for spelling in spellings:
            yield path(name, spelling), traits
            for choice in getattr(param.type, "choices", ()):
                yield path(name, spelling, choice), {}
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            yield from _command(path(name, each), command.get_command(context, each))


def _config(folder):
    """Defaults are those that the loader gives to the least that can be written."""

    def read(**target):
        file = folder / "least.yaml"
        least = {
            "targets": {"chat": {"url": "http://127.0.0.1:1", **target}},
            "notify": [{"type": "webhook", "url": "http://127.0.0.1:1"}],
            "fleet": {"endpoints": ["http://127.0.0.1:1"], "group": "all"},
        }
        file.write_text(json.dumps(least))
        return load(file)

    settings = read()
    target = settings.targets["chat"]
    yield from _keys("config", Settings, settings, written={"notify", "fleet"})
    yield from _keys(path("config", "targets"), Target, target)
    yield from _keys(path("config", "targets", "thresholds"), Thresholds, target.thresholds)
    yield from _keys(path("config", "notify"), Receiver, settings.notify[0], written={"url"})
    yield from _keys(path("config", "fleet"), Fleet, settings.fleet)
    yield "config", {}
    for warning in Warn:
        try:
            read(restart_on=[warning])
        except ConfigError:
            continue
        yield path("config", "targets", "restart_on", warning), {}


def _keys(name, cls, loaded, written=()):
    hints = get_type_hints(cls, include_extras=True)
    for field in fields(cls):
        hint, traits = hints[field.name], {}
        if field.default is MISSING and field.default_factory is MISSING:
            traits["required"] = True
        elif field.name not in {*written, "thresholds"}:
            traits["default"] = _as_json(getattr(loaded, field.name))
        for note in getattr(hint, "__metadata__", ()):
            if isinstance(note, Bounds):
                traits |= {key: value for key, value in asdict(note).items() if value is not None}
        yield path(name, field.name), traits
        if get_origin(hint) is Literal:
            yield from ((path(name, field.name, choice), {}) for choice in get_args(hint))


def _as_json(value):
    if isinstance(value, tuple | frozenset):
        return sorted(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value if isinstance(value, PLAIN) else value.url
