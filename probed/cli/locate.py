"""Work out the daemon's address, and which token files may be sent to it."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from probed.cli import Problem
from probed.cli.options import is_closed, read_config
from probed.config import Address, Settings, default_state_dir, find_config
from probed.config.paths import ADDRESS_FILE, SYSTEM_CONFIG, SYSTEM_STATE_DIR, service_of
from probed.config.shared import (
    PROXY_TOKEN_FILE,
    SHARED_FOLDER,
    SYSTEM_RUNTIME_DIR,
    places,
    shared_dir,
)
from probed.config.values import base_url


@dataclass(frozen=True, slots=True)
class DaemonLocation:
    """The places where the daemon may be."""

    urls: tuple[str, ...]  # to try in order
    state_dirs: tuple[Path, ...]  # likeliest first
    settings: Settings | None
    config: Path | None = None  # the file that was tried; `settings` is None if that failed
    service_url: str | None = None  # where the running system service says that it listens

    @property
    def config_remark(self) -> str:
        """A clause that says why the config could not be used, or "" if that does no harm."""
        if self.settings or self.config is None:
            return ""
        if is_closed(self.config):
            # A service leaves its address where everybody can read it.
            return "" if service_of(self.config) else ", which only root can read"
        return ", which is not valid; see `probed validate`"

    def is_system_service(self, url: str) -> bool:
        return _same_listener(url, self.service_url)

    def state_dirs_of(self, url: str) -> Iterator[Path]:
        """The state folders of the daemon at `url`. Only their tokens may be sent there."""
        listen = self.settings.listen if self.settings else Address()
        for state_dir in self.state_dirs:
            if _same_listener(url, _recorded_url(state_dir) or _configured_url(listen)):
                yield state_dir


def locate(config: Path | None, url: str | None) -> DaemonLocation:
    """Locate the daemon. If the user gave `config` or `url`, no other daemon is considered."""
    path = find_config(config)
    service = service_of(path) if path else None
    # The service is found without its config, which is closed if it may hold a secret.
    closed = bool(path and service and is_closed(path))
    settings = _load(path, asked_for=config is not None and not closed) if path else None
    where = replace(locate_by(settings, config, url), config=path)
    if service is None:
        return where
    if service.scope == "system":
        where = replace(where, service_url=_recorded_url(SYSTEM_RUNTIME_DIR))
    if url is not None:
        return where
    # Only the service's addresses: another daemon may have the default port.
    if settings:  # somebody may have run its config by hand
        urls = [_recorded_url(settings.state_dir), _configured_url(settings.listen)]
        state_dirs = [*where.state_dirs, default_state_dir()]
    else:
        state_dirs = [service.state_dir]
        urls = list(map(_recorded_url, places(state_dirs)))
    if where.service_url:
        urls = [where.service_url]
    return replace(
        where,
        urls=tuple(dict.fromkeys(filter(None, urls))),
        state_dirs=tuple(dict.fromkeys(state_dirs)),
    )


def locate_by(settings: Settings | None, config: Path | None, url: str | None) -> DaemonLocation:
    """Like `locate`, for a config that is already loaded."""
    path = find_config(config)
    usual = [default_state_dir(), SYSTEM_STATE_DIR]
    service = service_of(path) if path else None
    if service.scope == "system" if service else path == SYSTEM_CONFIG:
        usual.reverse()

    if settings and settings.state_dir != default_state_dir():
        state_dirs = [settings.state_dir]
        urls = [_recorded_url(settings.state_dir), _configured_url(settings.listen)]
    elif settings and settings.listen.port:
        # With no `state_dir`, the folder depends on whether systemd or the user started it.
        state_dirs, urls = usual, [_configured_url(settings.listen)]
    else:
        state_dirs, urls = usual, list(map(_recorded_url, usual))
        if settings is None:  # a service leaves its address there, whatever its `state_dir`
            urls += [_recorded_url(SYSTEM_STATE_DIR / SHARED_FOLDER), _configured_url(Address())]
    if config is None:
        state_dirs = [*state_dirs, *usual]
        urls += map(_recorded_url, usual)
    if url is not None:
        try:
            urls = [base_url(url)]
        except ValueError as error:
            raise Problem(f"--url: {error}") from None
    return DaemonLocation(
        tuple(dict.fromkeys(filter(None, urls))), tuple(dict.fromkeys(state_dirs)), settings
    )


def daemons_for_proxy(settings: Settings, config: Path) -> Iterator[tuple[str, str]]:
    """The URLs at which the daemon may be, each with the proxy's token."""
    state_dirs = locate_by(settings, config, None).state_dirs
    # Its own daemon is followed to a new `listen`. Any other must be where the config says.
    own = list(places(state_dirs[:1]))
    if os.environ.get("STATE_DIRECTORY"):
        own.insert(0, shared_dir())
    configured = _configured_url(settings.listen)
    for folder in dict.fromkeys([*own, *places(state_dirs)]):
        url = _recorded_url(folder) or configured
        if url and (folder in own or not configured or _same_listener(url, configured)):
            with suppress(OSError, ValueError):
                yield url, (folder / PROXY_TOKEN_FILE).read_text().strip()


def _load(path: Path, *, asked_for: bool) -> Settings | None:
    try:
        return read_config(path)
    except Problem:
        from probed.config.last_good import last_good

        # The daemon keeps running after a bad edit, and must still be found.
        if (settings := last_good(path)) is None and asked_for:
            raise
        return settings


def _recorded_url(folder: Path) -> str | None:
    """The address that a daemon wrote into this folder of its own."""
    try:
        return base_url((folder / ADDRESS_FILE).read_text())
    except (OSError, ValueError):
        return None


def _configured_url(listen: Address) -> str | None:
    return listen.url if listen.port else None


def _same_listener(one: str, other: str | None) -> bool:
    return other is not None and _listener(one) == _listener(other)


def _listener(url: str) -> tuple[str, str, int | None, str]:
    """A URL's parts, with every spelling of the loopback address made equal."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    with suppress(ValueError):
        if str(ipaddress.ip_address(host)) in ("127.0.0.1", "::1", "0.0.0.0", "::"):
            host = "localhost"
    return parts.scheme, host, parts.port, parts.path
