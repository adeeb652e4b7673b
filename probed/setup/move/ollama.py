"""Where an Ollama unit gets its address from, and the drop-in that gives it another."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from probed.config import Address
from probed.setup import unitfile
from probed.setup.layout import Layout
from probed.setup.service import show

VARIABLE = "OLLAMA_HOST"
USUAL = Address("127.0.0.1", 11434)
# Drop-ins apply in the order of their names, so this one overrides `systemctl edit`'s.
DROP_IN = "zz-probed-proxy.conf"
FILE_MAX_BYTES = 1 << 20

_FILTERS = ("IPAddressDeny", "RestrictNetworkInterfaces", "IPIngressFilterPath")
_MARK = "# Written by `probed proxy add`, and removed by `probed proxy remove`.\n"
# The same drop-in as people write it by hand, from the manual of 0.2.0.
_BY_HAND = "port.conf"
_BY_HAND_TEXT = re.compile(rf"\s*\[Service\]\s+Environment=\"?{VARIABLE}=\S+\s*")


@dataclass(frozen=True, slots=True)
class HostSetting:
    """One place that sets OLLAMA_HOST."""

    file: Path
    value: str
    for_proxy: bool = False  # the file does nothing but make room for the proxy
    overrides: bool = False  # it would override probed's drop-in

    @property
    def address(self) -> Address | None:
        return parse_host(self.value)


@dataclass(frozen=True, slots=True)
class OllamaService:
    name: str
    drop_in: Path  # probed's, which may not exist yet
    hosts: tuple[HostSetting, ...] = ()  # the last one is in force
    loaded: str = ""  # OLLAMA_HOST, by the Environment= lines that systemd has loaded
    in_command: bool = False  # ExecStart= sets it
    active: bool = True
    filters: tuple[str, ...] = ()  # its settings that keep some clients out

    @classmethod
    def read(cls, layout: Layout, name: str) -> "OllamaService":
        names = ("FragmentPath", "DropInPaths", "Environment", "EnvironmentFiles", "ExecStart")
        pairs = show(layout.scope, name, *names, "ActiveState", *_FILTERS)
        found, drop_in = dict(pairs), layout.unit.with_name(f"{name}.d") / DROP_IN
        # The folder may have files that systemd loads only at its next reload.
        drop_ins = [
            *map(Path, found.get("DropInPaths", "").split()),
            *drop_in.parent.glob("*.conf"),
        ]
        by_name = {path.name: path for path in drop_ins}
        hosts = list(_in_unit_file(Path(found.get("FragmentPath", "")), overrides=False))
        for each in sorted(by_name):
            hosts += _in_unit_file(by_name[each], overrides=each > DROP_IN)
        for file in (Path(v.rpartition(" (")[0]) for key, v in pairs if key == "EnvironmentFiles"):
            if (value := unitfile.read_env(_text(file)).get(VARIABLE)) is not None:
                hosts.append(HostSetting(file, value, overrides=True))
        return cls(
            name,
            drop_in,
            tuple(hosts),
            _assigned(found.get("Environment", "")) or "",
            f"{VARIABLE}=" in found.get("ExecStart", ""),
            found.get("ActiveState") in {"active", "activating"},
            tuple(key for key in _FILTERS if found.get(key, "").strip("~")),  # "~" bars none
        )

    @property
    def moved_by(self) -> list[HostSetting]:
        return [each for each in self.hosts if each.for_proxy]

    @property
    def own_address(self) -> Address | None:
        """Where it listens without the proxy's drop-ins. None if that cannot be worked out."""
        return parse_host(next((e.value for e in reversed(self.hosts) if not e.for_proxy), ""))


def moved_services(layout: Layout) -> list[OllamaService]:
    """The units with a drop-in that may be there to make room for the proxy."""
    files = (f for name in (DROP_IN, _BY_HAND) for f in layout.unit.parent.glob(f"*.d/{name}"))
    names = {file.parent.stem for file in files if _is_for_proxy(file, _text(file))}
    return [OllamaService.read(layout, name) for name in sorted(names)]


def drop_in_text(address: Address) -> str:
    return (
        f"{_MARK}# Clients reach Ollama at the `proxy` in probed's config.\n"
        f"[Service]\nEnvironment={VARIABLE}={address}\n"
    )


def parse_host(value: str) -> Address | None:
    """The address that Ollama takes an OLLAMA_HOST for. None if it is not one."""
    if not (value := value.strip().strip("\"'")):
        return USUAL
    if value.count(":") > 1 and "[" not in value and "/" not in value:
        value = f"[{value}]"
    with suppress(ValueError):
        parts = urlsplit(value if "://" in value else f"//{value}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme, USUAL.port)
        return None if "%" in value else Address(parts.hostname or "0.0.0.0", port)
    return None


def started_with(pid: int) -> str | None:
    """A process's OLLAMA_HOST, which is "" if it has none. None if this user may not see that."""
    if not (environment := _text(Path(f"/proc/{pid}/environ"))):
        return None
    return dict(entry.partition("=")[::2] for entry in environment.split("\0")).get(VARIABLE, "")


def _in_unit_file(file: Path, *, overrides: bool) -> Iterator[HostSetting]:
    text = _text(file)
    for line in re.findall(r"(?m)^[ \t]*Environment[ \t]*=(.*)", text.replace("\\\n", " ")):
        value = _assigned(line) if line.strip() else ""  # an empty line resets every variable
        if value is not None:
            yield HostSetting(file, value, _is_for_proxy(file, text), overrides)


def _is_for_proxy(file: Path, text: str) -> bool:
    by_hand = file.name == _BY_HAND and _BY_HAND_TEXT.fullmatch(text) is not None
    return by_hand or (file.name == DROP_IN and text.startswith(_MARK))


def _assigned(line: str) -> str | None:
    with suppress(ValueError):
        return dict(word.partition("=")[::2] for word in shlex.split(line)).get(VARIABLE)
    return None


def _text(file: Path) -> str:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(FILE_MAX_BYTES).decode(errors="replace")
    return ""
