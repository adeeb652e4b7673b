"""A stand-in for NVIDIA's library, for the real bindings to load. It needs gcc.

    nvml = StandInNvml(tmp_path)  # one sound GPU, whose id is FIRST
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml.folder))  # or pass `nvml.env` to a daemon
    nvml.set(Card(processes={pid: 4 * GB}), Card(error=LOST))  # also while a daemon runs
    nvml.set(init=MISMATCH)

For a box, use `StandInNvml(box.share / "nvml")` and `LD_LIBRARY_PATH=/share/nvml`.
"""

import functools
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

GB = 10**9
FIRST, SECOND = "0000:01:00.0", "0000:02:00.0"
NAME = "NVIDIA Stand-In 24GB"
# What a call returns. BLOCKED never does, and CRASH aborts the caller.
NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH = 3, 4, 9, 15, 16, 18
UNKNOWN, BLOCKED, CRASH = 999, -1, -2


@dataclass
class Card:
    used: int = 5 * GB
    total: int = 24 * GB
    temperature: int = 55
    busy: int = 30
    processes: dict = field(default_factory=dict)  # bytes by pid; -1 is "not available"
    graphics: dict = field(default_factory=dict)
    mps: dict = field(default_factory=dict)
    uncorrected: int = 0
    advice: int = 0  # the recovery action: 1 is a reset, 2 a reboot
    advice_error: int = 0  # that field's own return code
    error: int = 0  # of every call, from the one that opens it
    figures_error: int = 0  # of every call but those for its address and name
    bus: int = 0  # by default its place in the list, from 1


class StandInNvml:
    def __init__(self, folder, *, without=()):
        """`without` names functions to leave out, as an old driver does."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o755)
        self.env = {"LD_LIBRARY_PATH": str(self.folder)}
        self.set(Card())
        self._write("libnvidia-ml.so.1", _library(tuple(without)))

    def set(self, *cards, init=0):
        """What the next reading finds. `init` is what the first call returns."""
        lines = [f"{init} {len(cards)}"]
        for place, card in enumerate(cards, 1):
            numbers = [card.bus or place, card.error, card.figures_error, card.used, card.total]
            numbers += [card.temperature, card.busy, card.uncorrected]
            numbers += [card.advice, card.advice_error]
            for listed in (card.processes, card.graphics, card.mps):
                numbers += [len(listed), *(number for pair in listed.items() for number in pair)]
            lines.append(" ".join(map(str, numbers)))
        self._write("state", "\n".join(lines).encode())

    def _write(self, name, data):
        new = self.folder / f"{name}.new"
        new.write_bytes(data)
        new.chmod(0o644)
        new.replace(self.folder / name)


@functools.cache
def _library(without):
    with tempfile.TemporaryDirectory() as work:
        renamed = [f"-D{name}=without_{name}" for name in without]
        source, built = Path(__file__).with_suffix(".c"), Path(work, "library")
        command = ["gcc", "-shared", "-fPIC", f'-DNAME="{NAME}"', *renamed, "-o", built, source]
        subprocess.run([*command, "-ldl"], check=True)
        return built.read_bytes()
