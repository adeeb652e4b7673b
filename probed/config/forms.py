"""One reader for each `Form`: a value as typed in, a setting out. A ValueError gives the fix."""

import math
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from probed.config.document import Bare
from probed.config.errors import closest, may_be_secret, shown
from probed.config.settings import Address, Form
from probed.config.spelling import base_url, normalize_url, parse_address, parse_duration
from probed.model import Json
from probed.model.probes import Warn
from probed.model.units import Trigger

NAME_MAX_CHARS = 100
UNIT_MAX_CHARS = 255  # systemd's limit
CONTAINER_MAX_CHARS = 255

_UNIT = re.compile(r"(?:[A-Za-z0-9_]|\\x[0-9a-f]{2})(?:[A-Za-z0-9:_.@-]|\\x[0-9a-f]{2}|\{model\})*")
_CONTAINER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # Docker's and Podman's rule
_OTHER_UNITS = re.compile(r"\.(socket|target|timer|scope|slice|path|(auto)?mount|swap|device)$")
_JSON_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,99})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?\d+)?")


def read_form(form: Form, value: Any, folder: Path) -> Any:
    """`folder` is the config's, which relative paths start from."""
    readers: dict[Form, Callable[[Any], Any]] = {
        Form.ADDRESS: lambda value: parse_address(line(value)),
        Form.COMMAND: lambda value: _command(value, folder),
        Form.CONTAINER: _container,
        Form.DURATION: lambda value: parse_duration(line(value)),
        Form.ENDPOINTS: _endpoints,
        Form.JSON: _json_object,
        Form.LINE: line,
        Form.NAME: name,
        Form.PATH: lambda value: _path(line(value), folder),
        Form.PROXY: _proxy,
        Form.SERVER_URL: lambda value: normalize_url(line(value)),
        Form.SERVICE: _service,
        Form.SHARE: _share,
        Form.SOCKET: lambda value: _socket(line(value), folder),
        Form.TEXT: _text,
        Form.UNIT: _unit,
        Form.VARIABLE: _variable,
        Form.WARNINGS: _warnings,
    }
    return readers[form](value)


def line(value: Any) -> str:
    text = _text(value).strip()
    if not text.isprintable():
        raise ValueError("holds a line break or an invisible character; remove it")
    if text[0] in "“”‘’„":
        raise ValueError('has curly quotes; use straight ones (")')
    return text


def name(value: Any) -> str:
    text = _text(value)
    if len(text) > NAME_MAX_CHARS or not re.fullmatch(r"\w[\w.:@+-]*", text):
        raise ValueError(
            f"a name stands in URLs and logs; use up to {NAME_MAX_CHARS} letters, digits "
            "and _ . : @ + -, with a letter or digit first"
        )
    return text


def choice(value: Any, choices: Iterable[str]) -> str:
    """Case and punctuation do not matter: `llama.cpp` is `llamacpp`."""
    known = {_letters(word): word for word in choices}
    text = line(value)
    if _letters(text) in known:
        return known[_letters(text)]
    meant = closest(text, known.values())
    fix = f'did you mean "{meant}"?' if meant else f"write one of {', '.join(known.values())}"
    raise ValueError(f"{shown(text)} is not known; {fix}")


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected one value, not {shown(value)}; quote text that has {{ [ or :")
    if not value.strip():
        raise ValueError("has no value; give one, or remove the key")
    return str(value)


def _words(value: Any) -> list[Any]:
    return value if isinstance(value, list) else line(value).replace(",", " ").split()


def _path(text: str, folder: Path) -> str:
    try:
        return str(folder / Path(text).expanduser())
    except RuntimeError:
        raise ValueError("cannot find that home folder; write the full path") from None


def _socket(text: str, folder: Path) -> str:
    scheme, has_scheme, path = text.partition("://")
    if not has_scheme:
        return _path(text, folder)
    if scheme != "unix" or not path.startswith("/"):
        raise ValueError("must be a socket on this machine; write unix:///run/docker.sock")
    return path


def _proxy(value: Any) -> Address:
    text = line(value).removesuffix("/").removesuffix("/v1")  # as an application's config has it
    if not re.search(r"(?:^|:)0*[1-9][0-9]*$", text):
        raise ValueError(f"{shown(text)} has no port; write 127.0.0.1:8080")
    try:
        return parse_address(text)
    except ValueError:
        raise ValueError(f"{shown(text)} is not an address; write 127.0.0.1:8080") from None


def _container(value: Any) -> str:
    text = line(value).removeprefix("/")  # as `docker inspect` shows a name
    if len(text) > CONTAINER_MAX_CHARS or not _CONTAINER.fullmatch(text):
        raise ValueError(
            f"{shown(text)} is not a container's name; write the one under NAMES in `docker ps` "
            "or `podman ps`, not its image"
        )
    return text


def _variable(value: Any) -> str:
    found = re.fullmatch(r"\$?\{?([A-Za-z_][A-Za-z0-9_]*)\}?", line(value))
    if not found or (may_be_secret(found[1]) and not found[1].isupper()):
        raise ValueError("expected the name of an environment variable, not the secret itself")
    return found[1]


def _share(value: Any) -> Any:
    text = line(value)
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise ValueError(f"{shown(text)} is not a share; write 0.15 or 15%")
    return share


_NO_RESTART_CURES = {
    Warn.SPIKE,
    Warn.TEMPLATE,
    Warn.PROBE_RELOADS,
    Warn.LOAD_FAILED,
    Warn.PROXY_DOWN,
    Warn.DEEP,
    Warn.CANNOT_RESTART,
}


def _warnings(value: Any) -> frozenset[Warn | Trigger]:
    words = _words(value)
    if any(str(word).lower() == Warn.SPIKE for word in words):
        raise ValueError(
            "spike comes from reported traffic, and only probed's own probes may cause a "
            "restart; remove it"
        )
    allowed = {str(each): each for each in (*Warn, *Trigger) if each not in _NO_RESTART_CURES}
    return frozenset(allowed[choice(word, list(allowed))] for word in words)


def _endpoints(value: Any) -> tuple[str, ...]:
    if not (words := _words(value)):
        raise ValueError("has no value; list at least one etcd URL")
    return tuple(base_url(line(word)) for word in words)


def _command(value: Any, folder: Path) -> tuple[str, ...]:
    words = value if isinstance(value, list) else _split_command(_text(value))
    if not all(isinstance(word, str) for word in words):
        raise ValueError("each word of a command must be text; put it in quotes")
    if not words:
        return ()
    program = line(words[0])
    if " " in program and "/" not in program.split()[0]:
        raise ValueError("the program's name has a space; write [docker, restart, llm]")
    return (_path(program, folder) if "/" in program else program, *map(str, words[1:]))


def _split_command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("has an unclosed quote; close it, or write a list of words") from None
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "", text.strip())
    if re.search(r"[;&|<>`$\n]", unquoted):
        raise ValueError('runs without a shell; for ; & | > or $, write [sh, -c, "…"]')
    return words


def _unit(value: Any) -> str | dict[str, str]:
    if isinstance(value, dict) and value:
        return {line(pattern): _unit_name(unit) for pattern, unit in value.items()}
    return "auto" if line(value).lower() == "auto" else _unit_name(value)


def _service(value: Any) -> str:
    text = line(value)
    if text == "auto" or "{model}" in text or _OTHER_UNITS.search(text):
        raise ValueError(
            f"{shown(text)} is not one service; write a name such as gpu-reset.service"
        )
    return _unit_name(text)


def _unit_name(value: Any) -> str:
    text = line(value)
    if text == "auto":
        raise ValueError("auto cannot stand in a map; name the unit")
    if text.startswith("{model}"):
        raise ValueError("a model's name could then pick any unit; write llama@{model}.service")
    if _OTHER_UNITS.search(text):
        raise ValueError(f"{shown(text)} is not a service; name the .service that runs the server")
    unit = text.removesuffix(".service") + ".service"
    if unit.endswith("@.service"):
        raise ValueError(f"{shown(text)} has no instance; put a name or {{model}} after the @")
    if len(unit) > UNIT_MAX_CHARS or not _UNIT.fullmatch(unit):
        raise ValueError(
            f"{shown(text)} is not a unit name; write llama.service or llama@{{model}}.service"
        )
    return unit


def _json_object(value: Any) -> Json:
    if not isinstance(value, dict):
        raise ValueError("expected a section, such as {seed: 1}")
    return {key: _json(item) for key, item in value.items()}


def _json(value: Any) -> Any:
    """Bare scalars are read as JSON would, so `no`, `007` and `1:30` stay text."""
    if isinstance(value, dict):
        return _json_object(value)
    if isinstance(value, list):
        return [_json(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if value.lower() in {"true", "false"}:
        return value.lower() == "true"
    number = _JSON_NUMBER.fullmatch(value)
    if value.lower().lstrip("+-") in {".nan", ".inf"} or (number and math.isinf(float(value))):
        raise ValueError("JSON has no NaN or infinity; write a finite number")
    if number:
        return float(value) if any(number.groups()) else int(value)
    return str(value)
