"""Choose the config to install, and load it as the service will."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from probed.config import Settings
from probed.config.loader import load
from probed.config.paths import environment, installed
from probed.setup import SetupError, named
from probed.setup.discover import discover, starter
from probed.setup.layout import Layout, operators_config


@dataclass(frozen=True, slots=True)
class Receipt:
    """What one install records for the next."""

    digest: str = ""  # of the config, if install wrote it
    source: str = ""  # the file that it was a copy of
    owners: Mapping[str, str] = field(default_factory=dict)  # each URL's unit, for `unit: auto`

    @classmethod
    def read(cls, path: Path) -> "Receipt":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2, sort_keys=True).encode() + b"\n"


@dataclass(frozen=True, slots=True)
class ChosenConfig:
    settings: Settings
    content: bytes | None = field(default=None, repr=False)  # None keeps the installed file
    source: Path | None = None  # None if the servers were discovered just now
    notes: tuple[str, ...] = ()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def choose_config(layout: Layout, given: Path | None, receipt: Receipt) -> ChosenConfig:
    """Keep the installed config, copy the operator's, or discover one.

    An installed config with edits is never replaced. Raises SetupError or ConfigError.
    """
    read = next((each.config for each in installed() if each.scope == layout.scope), layout.config)
    if read.resolve() != layout.config.resolve() and layout.drop_in.parent.is_dir():
        raise SetupError(
            f"the service reads {read}, and `install` sets it up for {layout.config}; "
            f"make that a link to {read}, or remove the drop-in that names it"
        )
    in_place = _read(layout.config) if os.path.lexists(layout.config) else None
    found = operators_config() if layout.scope == "system" else None
    if in_place is not None and given is None and not os.environ.get("PROBED_CONFIG"):
        return ChosenConfig(
            load_as_service(layout.config, layout), notes=_ignored_edit(found, layout, receipt)
        )
    source = given or found
    source = source.absolute() if source else None
    if source is None and in_place is None:
        discovery = discover()
        if not discovery.found:
            raise SetupError("\n".join([starter.NOTHING_FOUND, *starter.report(discovery)]))
        content = starter.config_text(discovery.found).encode()
        return ChosenConfig(
            _load_copy(content, layout), content, notes=tuple(starter.report(discovery))
        )

    if source is None or (content := _read(source)) == in_place:
        return ChosenConfig(load_as_service(layout.config, layout))
    # Another admin's old file must not replace the installed config, unless -c names it.
    same_source = given is not None or receipt.source in {"", str(source)}
    if in_place is None or (digest(in_place) == receipt.digest and same_source):
        load(source)  # so that a mistake is reported under the file's own name
        return ChosenConfig(_load_copy(content, layout), content, source)
    if given:
        raise SetupError(
            f"{layout.config} exists, and may hold edits that would be lost; edit that, "
            f"or move it away to install {source}"
        )
    note = f"Kept {layout.config}, which differs from {source}. The service reads only the first."
    return ChosenConfig(load_as_service(layout.config, layout), notes=(note,))


def _ignored_edit(other: Path | None, layout: Layout, receipt: Receipt) -> tuple[str, ...]:
    """A note, if the operator has edited a config that the service does not read."""
    with suppress(SetupError):
        if other and digest(_read(other)) not in {receipt.digest, digest(_read(layout.config))}:
            return (
                f"Kept {layout.config}, which differs from {other}. The service reads only the "
                "first, so make your changes there.",
            )
    return ()


def load_as_service(path: Path, layout: Layout) -> Settings:
    """Load with the service's state folder, which is also the system service's `~`."""
    return _load(path, layout, system_home=layout.state_dir)


def _load(path: Path, layout: Layout, system_home: Path) -> Settings:
    home = {"HOME": str(system_home)} if layout.scope == "system" else {}
    with environment({"STATE_DIRECTORY": str(layout.state_dir), **home}):
        return load(path)


def _load_copy(content: bytes, layout: Layout) -> Settings:
    """Load a config that is about to be copied. Refuses paths that depend on its location."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "config.yaml")
        copy.write_bytes(content)
        settings = _load(copy, layout, system_home=Path(folder))
    paths = [settings.state_dir, *named.secret_files(settings), *named.plain_files(settings)]
    paths += map(Path, filter(None, named.container_sockets(settings)))
    if relative := [str(p.relative_to(folder)) for p in paths if p.is_relative_to(folder)]:
        raise SetupError(
            f"the config is copied to {layout.config}, where a relative path or ~ would lead "
            f"elsewhere; write the full path of {', '.join(relative)}"
        )
    return settings


def _read(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a plain file")
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
