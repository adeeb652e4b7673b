"""Durations, URLs and addresses as people type them. A ValueError gives the fix.

No message repeats a URL, since any part of one may be a secret.
"""

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

from probed.config.errors import shown
from probed.config.settings import Address

DURATION_MAX_S = 3650 * 86400
URL_MAX_CHARS = 4096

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
# What people paste from a client's settings or a curl line.
_ROUTE = (
    r"(?<!:/)(?:/v1(?:/chat/completions|/completions|/embeddings|/models|/responses)?"
    r"|/api/(?:chat|generate|tags))$"
)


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


def base_url(url: str) -> str:
    """A URL to which routes are added and which may be shown, so it holds no secret."""
    parts = split_url(url)
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "this URL must hold no user, password or ?query; "
            "give a secret with a key that ends in _env or _file"
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def split_url(url: str) -> SplitResult:
    """An HTTP URL. Without a scheme it is http, and a bare port is on this machine."""
    url = url.strip()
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
    """From `9741`, `:9741`, `host`, `host:9741` or `[::1]:9741`. Only a named host opens it up."""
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
    """Whether what listens on one would take connections meant for the other, by their names."""
    hosts = {"127.0.0.1" if each.host == "localhost" else each.host for each in (listener, other)}
    return listener.port == other.port and (len(hosts) == 1 or bool(hosts & {"0.0.0.0", "::"}))


def url_address(url: str) -> Address:
    parts = urlsplit(url)
    return Address(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))


def _is_host(host: str) -> bool:
    try:
        if ":" in host or host.replace(".", "").isdigit():
            ipaddress.ip_address(host)
            return True
        host.encode("idna")  # as the resolver will
    except ValueError:
        return False
    return re.fullmatch(_HOST, host) is not None
