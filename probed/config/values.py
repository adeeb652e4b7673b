"""Parses single config values as people type them. Each ValueError says how to fix the value.

No message repeats a URL, since any part of one may be a secret.
"""

import ipaddress
import math
import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from probed.config.errors import closest, may_be_secret, shown
from probed.config.settings import Address, Form
from probed.model import Json
from probed.model.probes import Warn

NAME_MAX_CHARS = 100
UNIT_MAX_CHARS = 255  # systemd's limit
CONTAINER_MAX_CHARS = 255
DURATION_MAX_S = 3650 * 86400
URL_MAX_CHARS = 4096
GLOBS_MAX = 100
PEERS_MAX = 100

_UNIT = re.compile(r"(?:[A-Za-z0-9_]|\\x[0-9a-f]{2})(?:[A-Za-z0-9:_.@-]|\\x[0-9a-f]{2}|\{model\})*")
_CONTAINER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # Docker's and Podman's rule
_OTHER_UNITS = re.compile(r"\.(socket|target|timer|scope|slice|path|(auto)?mount|swap|device)$")
_JSON_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,99})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]+(?:_[0-9]+)*)(?:\.0+)?")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
# Meant as a switch. Taken as a host's name, one would be sent requests and keys.
_NOT_HOSTS = {*_BOOLEANS, "none", "null", "nil", "disabled", "auto"} - {"1"}
_UNITS_S = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = rf"({_NUMBER})\s*([A-Za-z]+)[\s,]*"
_HOST = r"[\w-]+(?:\.[\w-]+)*\.?"
# API routes that come along when a URL is pasted from a client's settings or a curl line.
_ROUTE = (
    r"(?<!:/)(?:/v1(?:/chat/completions|/completions|/embeddings|/models|/responses)?"
    r"|/api/(?:chat|generate|tags))$"
)


class Unquoted(str):
    """A YAML scalar written without quotes. In `extra_body` it may be a number or a boolean."""

    __slots__ = ()


def read_form(form: Form, value: Any, folder: Path) -> Any:
    """Parse a value of the given form. Relative paths start from `folder`, the config's own."""
    readers: dict[Form, Callable[[Any], Any]] = {
        Form.ADDRESS: lambda value: parse_address(one_line(value)),
        Form.COMMAND: lambda value: _command(value, folder),
        Form.CONTAINER: _container,
        Form.DURATION: lambda value: parse_duration(one_line(value)),
        Form.ENDPOINTS: _endpoints,
        Form.GLOBS: _globs,
        Form.JSON: _json_object,
        Form.LINE: one_line,
        Form.NAME: parse_name,
        Form.ORIGIN: _origin,
        Form.PATH: lambda value: _path(one_line(value), folder),
        Form.PEERS: _peers,
        Form.PROXY: _proxy,
        Form.SERVER_URL: lambda value: normalize_url(one_line(value)),
        Form.SERVICE: _service,
        Form.SHARE: _share,
        Form.SOCKET: lambda value: _socket(one_line(value), folder),
        Form.TEXT: _text,
        Form.UNIT: _unit,
        Form.VARIABLE: _variable,
        Form.WARNINGS: _warnings,
    }
    return readers[form](value)


def parse_bool(value: Any) -> bool:
    parsed = _BOOLEANS.get(one_line(value).lower())
    if parsed is None:
        raise ValueError(f"{shown(value)} is neither true nor false; write one of those")
    return parsed


def parse_int(value: Any) -> int:
    """From `3`, `3.0` or `1_000`."""
    if found := _WHOLE_NUMBER.fullmatch(one_line(value)):
        with suppress(ValueError):  # Python refuses thousands of digits
            return int(found[1])
    raise ValueError(f"{shown(value)} is not a whole number; write one such as 3")


def parse_float(value: Any) -> float:
    text = re.sub(r"(?<=[^_])_(?=[^_])", "", one_line(value))  # as in 1_000.5
    with suppress(ValueError):
        if text.isascii() and math.isfinite(number := float(text)):
            return number
    raise ValueError(f"{shown(value)} is not a finite number; write one such as 0.5")


def one_line(value: Any) -> str:
    text = _text(value).strip()
    if not text.isprintable():
        raise ValueError("holds a line break or an invisible character; remove it")
    if text[0] in "“”‘’„":
        raise ValueError('has curly quotes; use straight ones (")')
    return text


def parse_name(value: Any) -> str:
    text = _text(value)
    if len(text) > NAME_MAX_CHARS or not re.fullmatch(r"\w[\w.:@+-]*", text):
        raise ValueError(
            f"a name stands in URLs and logs; use up to {NAME_MAX_CHARS} letters, digits "
            "and _ . : @ + -, with a letter or digit first"
        )
    return text


def parse_choice(value: Any, choices: Iterable[str]) -> str:
    """The choice that `value` names, ignoring case and punctuation: `llama.cpp` is `llamacpp`."""
    known = {_letters(word): word for word in choices}
    text = one_line(value)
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
    return value if isinstance(value, list) else one_line(value).replace(",", " ").split()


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
    text = one_line(value).removesuffix("/").removesuffix("/v1")  # may be pasted from a client
    if not re.search(r"(?:^|:)0*[1-9][0-9]*$", text):
        raise ValueError(f"{shown(text)} has no port; write 127.0.0.1:8080")
    try:
        return parse_address(text)
    except ValueError:
        raise ValueError(f"{shown(text)} is not an address; write 127.0.0.1:8080") from None


def _origin(value: Any) -> str:
    parts = split_url(one_line(value))
    if "@" in parts.netloc:
        raise ValueError("must hold no user or password, since users' own keys are sent there")
    if parts.query or urlsplit(url := normalize_url(parts.geturl())).path:
        raise ValueError(
            "must hold no path or ?query, since users' own paths are sent there; "
            "write it like http://box2:8080"
        )
    return url


def _container(value: Any) -> str:
    text = one_line(value).removeprefix("/")  # as `docker inspect` shows a name
    if len(text) > CONTAINER_MAX_CHARS or not _CONTAINER.fullmatch(text):
        raise ValueError(
            f"{shown(text)} is not a container's name; write the one under NAMES in `docker ps` "
            "or `podman ps`, not its image"
        )
    return text


def _variable(value: Any) -> str:
    found = re.fullmatch(r"\$?\{?([A-Za-z_][A-Za-z0-9_]*)\}?", one_line(value))
    if not found or (may_be_secret(found[1]) and not found[1].isupper()):
        raise ValueError("expected the name of an environment variable, not the secret itself")
    return found[1]


def _share(value: Any) -> float:
    text = one_line(value)
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise ValueError(f"{shown(text)} is not a share; write 0.15 or 15%")
    return share


_CURED_BY_RESTART = (
    Warn.DRIFT,
    Warn.SLOW,
    Warn.CPU_FALLBACK,
    Warn.SAMPLING_LOOP,
    Warn.STARVED,
    Warn.MEMORY,
    Warn.TOOLS,
)


def _warnings(value: Any) -> frozenset[Warn]:
    # `probed init` used to write `exit`. Such an exit now always counts as a crash.
    words = [word for word in _words(value) if str(word).strip().lower() != "exit"]
    if any(str(word).lower() == Warn.SPIKE for word in words):
        raise ValueError(
            "spike comes from reported traffic, and only probed's own probes may cause a "
            "restart; remove it"
        )
    allowed = {str(each): each for each in _CURED_BY_RESTART}
    return frozenset(allowed[parse_choice(word, list(allowed))] for word in words)


def _globs(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        raise ValueError('expected a list of patterns; write ["whisper*", "*-tts"]')
    # A model's name may hold a space, so only commas part a line.
    words = value if isinstance(value, list) else one_line(value).split(",")
    if len(words) > GLOBS_MAX:
        raise ValueError(f"has more than {GLOBS_MAX} patterns; join some with *")
    if not all(isinstance(word, str) and word.strip() for word in words):
        raise ValueError('each pattern must be text, and not empty; write ["whisper*", "*-tts"]')
    globs = tuple(one_line(word.strip()) for word in words)
    if any(not glob.strip("*") for glob in globs):
        raise ValueError("* would skip every model; to probe none, remove the target")
    return globs


def _endpoints(value: Any) -> tuple[str, ...]:
    if not (words := _words(value)):
        raise ValueError("has no value; list at least one etcd URL")
    return tuple(base_url(one_line(word)) for word in words)


def _peers(value: Any) -> tuple[str, ...]:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str | None) for entry in entries):
        raise ValueError("expected a list of addresses, without names; write [gpu1, gpu2:9741]")
    words = [word for entry in entries for word in (entry or "").replace(",", " ").split()]
    urls = {}
    for number, word in enumerate(words, 1):
        try:
            urls[probed_url(word)] = number
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
    if len(urls) > PEERS_MAX:
        raise ValueError(f"has more than {PEERS_MAX} entries; use Prometheus for so many boxes")
    return tuple(urls)


def _command(value: Any, folder: Path) -> tuple[str, ...]:
    words = value if isinstance(value, list) else _split_command(_text(value))
    if not all(isinstance(word, str) for word in words):
        raise ValueError("each word of a command must be text; put it in quotes")
    if not words:
        return ()
    program = one_line(words[0])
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
        return {one_line(pattern): _unit_name(unit) for pattern, unit in value.items()}
    return "auto" if one_line(value).lower() == "auto" else _unit_name(value)


def _service(value: Any) -> str:
    text = one_line(value)
    if text == "auto" or "{model}" in text or _OTHER_UNITS.search(text):
        raise ValueError(
            f"{shown(text)} is not one service; write a name such as gpu-reset.service"
        )
    return _unit_name(text)


def _unit_name(value: Any) -> str:
    text = one_line(value)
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
    """Unquoted scalars are read by JSON's rules, so `no`, `007` and `1:30` stay text."""
    if isinstance(value, dict):
        return _json_object(value)
    if isinstance(value, list):
        return [_json(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in {"true", "false"}:
        return value.lower() == "true"
    number = _JSON_NUMBER.fullmatch(value)
    if value.lower().lstrip("+-") in {".nan", ".inf"} or (number and math.isinf(float(value))):
        raise ValueError("JSON has no NaN or infinity; write a finite number")
    if number:
        return float(value) if any(number.groups()) else int(value)
    return str(value)


def parse_duration(value: str | float) -> float:
    """Seconds, from `90`, `1.5m` or `1m 30s`."""
    text = str(value).strip()
    if isinstance(value, bool) or len(text) > 64:
        seconds = None
    elif re.fullmatch(rf"[-+]?{_NUMBER}(?:[eE][-+]?[0-9]+)?", text):
        seconds = float(text)
    else:
        seconds = _sum_of_parts(text)
    if seconds is None:
        raise ValueError(f"{shown(value)} is not a duration; write 30s, 5m or 1h")
    if not 0 <= seconds <= DURATION_MAX_S:
        raise ValueError(f"{shown(value)} is out of range; write a duration from 0 to 3650d")
    return seconds


def _sum_of_parts(text: str) -> float | None:
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    parts = re.findall(_PART, text)
    # To systemd, a capital M is a month.
    if any(unit == "M" or unit.lower() not in _UNITS_S for _, unit in parts):
        return None
    return sum(float(count) * _UNITS_S[unit.lower()] for count, unit in parts)


def normalize_url(url: str) -> str:
    """A model server's base URL: with a scheme, and without a trailing / or API route."""
    return re.sub(_ROUTE, "", base_url(url)).rstrip("/")


def probed_url(url: str) -> str:
    """A probed's base URL. A bare host has probed's usual port, and a pasted route is dropped."""
    parts = split_url(url)
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no user, password or ?query; write it like http://gpu1:9741")
    port = "" if parts.port or "://" in url else f":{Address().port}"
    path = re.sub(r"/(?:status|peers|health|metrics|index\.html)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc.lower().removesuffix(':')}{port}{path}"


def base_url(url: str) -> str:
    """A URL to append routes to. It appears in logs and status, so it may hold no secret."""
    parts = split_url(url)
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "this URL must hold no user, password or ?query; "
            "give a secret with a key that ends in _env or _file"
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def split_url(url: str) -> SplitResult:
    """Split an HTTP URL. The scheme defaults to http, and a bare port means localhost."""
    url = url.strip()
    if url.lower() in _NOT_HOSTS:
        raise ValueError("not a URL; write one like http://127.0.0.1:8080, or leave it out")
    if re.fullmatch(r":?[0-9]+(?:/.*)?", url):
        url = f"127.0.0.1:{url.lstrip(':')}"
    if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", url):
        url = f"http://{url}"
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        valid = parts.port != 0 and _is_host(host) and host not in {"http", "https"}
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable() or len(url) > URL_MAX_CHARS:
        raise ValueError("not a valid URL; write it like http://127.0.0.1:8080")
    if parts.scheme not in {"http", "https"}:
        raise ValueError("the URL must begin with http:// or https://")
    return parts


def parse_address(value: str | int) -> Address:
    """From `9741`, `:9741`, `host`, `host:9741` or `[::1]:9741`. The host defaults to loopback."""
    text = str(value).strip().removeprefix("http://").rstrip("/")
    if text.isdigit():
        text = f":{text}"
    found = re.fullmatch(r"(?:\[(.+)\]|([^:]*))(?::([0-9]{1,5}))?", text)
    if text and found:
        host = found[1] or found[2] or Address().host
        port = int(found[3] or Address().port)
        if _is_host(host) and port <= 65535:
            return Address(host, port)
    raise ValueError(f"{shown(value)} is not an address; write 127.0.0.1:9741 or [::1]:9741")


def overlap(listener: Address, other: Address) -> bool:
    """Whether a listener on one would take the other's connections. No name is resolved."""
    hosts = {"127.0.0.1" if each.host == "localhost" else each.host for each in (listener, other)}
    return listener.port == other.port and (len(hosts) == 1 or bool(hosts & {"0.0.0.0", "::"}))


def reaches(url: str, listener: Address) -> bool:
    """Whether the URL plainly leads to this listener. No name is resolved."""
    address = url_address(url)
    host = _one_spelling(address.host)
    takes_all = listener.host in {"0.0.0.0", "::"} and re.fullmatch(r"127\.[\d.]+", host)
    return address.port == listener.port and bool(takes_all or host == _one_spelling(listener.host))


def _one_spelling(host: str) -> str:
    """The host, with 127.0.0.1 for each usual way to say "this machine"."""
    host = host.lower().removesuffix(".")
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        host = str(address.ipv4_mapped or address)
    here = r"(.+\.)?localhost|localhost\.localdomain|ip6-(localhost|loopback)|0\.0\.0\.0|::1?"
    return "127.0.0.1" if re.fullmatch(here, host) else host


def url_address(url: str) -> Address:
    parts = urlsplit(url)
    return Address(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))


def _is_host(host: str) -> bool:
    try:
        if ":" in host or host.replace(".", "").isdigit():
            ipaddress.ip_address(host)
            return True
        host.encode("idna")  # the resolver does this too, and would fail later
    except ValueError:
        return False
    return re.fullmatch(_HOST, host) is not None
