"""Find out whether there is a GPU to read. Nothing here asks a driver or wakes a card."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")
LIBRARY = "libnvidia-ml.so.1"
LIBRARY_CACHE = Path("/etc/ld.so.cache")
LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu")

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True, slots=True)
class Cards:
    """Cards go by their PCI address."""

    library: bool = False  # NVIDIA's is installed
    module: bool = False  # NVIDIA's is in the kernel
    nvidia: tuple[str, ...] = ()  # bound to NVIDIA's driver
    amd: tuple[str, ...] = ()

    @classmethod
    def find(cls) -> "Cards":
        return cls(
            library=_has_library(),
            module=os.access(SYSFS / "module/nvidia", os.F_OK),
            nvidia=_bound_to("nvidia"),
            amd=_bound_to("amdgpu"),
        )


def folder_of(card: str) -> Path:
    """The same folder as /sys/class/drm/card*/device, which a card without a display may lack."""
    return SYSFS / "bus/pci/devices" / card


def driver_of(card: str) -> str:
    with suppress(OSError):
        return (folder_of(card) / "driver").readlink().name
    return ""


def is_asleep(card: str) -> bool:
    return _text(folder_of(card) / "power/runtime_status") == "suspended"


def nvidia_on_bus() -> list[str]:
    """NVIDIA's GPUs, with any driver or none. It reads a file for each device of the machine."""
    return [
        card
        for card in _addresses(SYSFS / "bus/pci/devices")
        if _text(folder_of(card) / "vendor") == _NVIDIA_VENDOR
        and _text(folder_of(card) / "class").startswith(_DISPLAY_CLASS)
    ]


def _bound_to(driver: str) -> tuple[str, ...]:
    return _addresses(SYSFS / "bus/pci/drivers" / driver)


def _addresses(folder: Path) -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(sorted(entry.name for entry in folder.iterdir() if ":" in entry.name))
    return ()


def _has_library() -> bool:
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *LIBRARY_FOLDERS]
    if any(os.access(f"{folder}/{LIBRARY}", os.F_OK) for folder in folders):
        return True
    with suppress(OSError):
        return LIBRARY.encode() in LIBRARY_CACHE.read_bytes()
    return False


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
