"""Where the daemon may be, and which token may be sent there."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from probed.cli.errors import Problem
from probed.cli.options import is_closed, read_config, refusal
from probed.config import Address, ConfigError, Settings, default_state_dir, find_config
from probed.config.paths import ADDRESS_FILE, SYSTEM_CONFIG, SYSTEM_STATE_DIR
from probed.config.service import service_of
from probed.config.spelling import base_url


@dataclass(frozen=True, slots=True)
class Whereabouts:
    urls: tuple[str, ...]  # to try in order
    state_dirs: tuple[Path, ...]  # likeliest first
    settings: Settings | None
    config: Path | None = None  # that was read, or tried

    @property
    def remark(self) -> str:
        """Why the config was of no use, if so."""
        if self.settings or self.config is None:
            return ""
        if is_closed(self.config):
            return ", which only sudo can read"
        return ", which is not valid; see `probed validate`"

    def state_dirs_of(self, url: str) -> Iterator[Path]:
        """The folders of a daemon at `url`. No other folder's token may be sent there."""
        listen = self.settings.listen if self.settings else Address()
        for state_dir in self.state_dirs:
            if _same_listener(url, _address(state_dir) or _url(listen)):
                yield state_dir


def locate(config: Path | None, url: str | None) -> Whereabouts:
    """`config` and `url` are what the operator asked for; then no other daemon will do."""
    path = find_config(config)
    settings = _load(path, asked_for=config is not None) if path else None
    where = replace(locate_by(settings, config, url), config=path)
    if path and settings and url is None and service_of(path):
        # No other daemon will do for the service, but its config may have been run by hand.
        urls = filter(None, (_address(settings.state_dir), _url(settings.listen)))
        state_dirs = dict.fromkeys([*where.state_dirs, default_state_dir()])
        return replace(where, urls=tuple(dict.fromkeys(urls)), state_dirs=tuple(state_dirs))
    return where


def locate_by(settings: Settings | None, config: Path | None, url: str | None) -> Whereabouts:
    """As `locate`, with the config already loaded."""
    path = find_config(config)
    usual = [default_state_dir(), SYSTEM_STATE_DIR]
    service = service_of(path) if path else None
    if service.scope == "system" if service else path == SYSTEM_CONFIG:
        usual.reverse()

    if settings and settings.state_dir != default_state_dir():
        state_dirs = [settings.state_dir]
        urls = [_address(settings.state_dir), _url(settings.listen)]
    elif settings and settings.listen.port:
        # The config names no folder, so it is systemd's or the user's, by who started the daemon.
        state_dirs, urls = usual, [_url(settings.listen)]
    else:
        state_dirs, urls = usual, [*map(_address, usual), None if settings else _url(Address())]
    if config is None:
        state_dirs = [*state_dirs, *usual]
        urls += map(_address, usual)
    if url is not None:
        try:
            urls = [base_url(url)]
        except ValueError as error:
            raise Problem(f"--url: {error}") from None
    return Whereabouts(
        tuple(dict.fromkeys(filter(None, urls))), tuple(dict.fromkeys(state_dirs)), settings
    )


def _load(path: Path, *, asked_for: bool) -> Settings | None:
    try:
        return read_config(path)
    except ConfigError as error:
        if asked_for:
            raise refusal(path, error) from None
        return None  # the daemon runs on after a bad edit, and must still be found


def _address(state_dir: Path) -> str | None:
    try:
        return base_url((state_dir / ADDRESS_FILE).read_text())
    except (OSError, ValueError):
        return None


def _url(listen: Address) -> str | None:
    return listen.url if listen.port else None


def _same_listener(one: str, other: str | None) -> bool:
    return other is not None and _listener(one) == _listener(other)


def _listener(url: str) -> tuple[str, str, int | None, str]:
    parts = urlsplit(url)
    host = parts.hostname or ""
    with suppress(ValueError):
        if str(ipaddress.ip_address(host)) in ("127.0.0.1", "::1", "0.0.0.0", "::"):
            host = "localhost"
    return parts.scheme, host, parts.port, parts.path
