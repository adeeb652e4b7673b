"""The faults of GPUs that the kernel has logged in the last hour."""

import re
import time
from dataclasses import replace
from datetime import datetime

from probed.host import command
from probed.host.gpus.answers import fault
from probed.model.gpus import GpuCure, GpuFault, GpuFaultKind

STANDS_S = 3600.0
WAIT_S = 5.0
FAULTS_MAX = 64
FLOOD_LINES = 50  # with this many, earlier ones may have been cut off

# From NVIDIA's Xid catalogue: RESET_GPU, and RESTART_BM or RESTART_VM.
_CURES = {
    **dict.fromkeys((46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143), GpuCure.RESET),
    **dict.fromkeys((155, 156, 158), GpuCure.RESET),
    **dict.fromkeys((79, 151), GpuCure.REBOOT),
}
# Those that the catalogue says to ignore, and then some more.
_HARMLESS = (
    *(14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157),
    *(160, 161, 162),
    45,  # a process was killed
    *range(144, 151),  # NVLink's, and mostly corrected; the driver's advice tells of the others
    154,  # that advice has changed
)
_AMD_EVENTS = {
    "GPU reset begin": "was reset by its driver",
    "GPU Recovery Failed": "did not recover from a reset",
    "ring": "had a job time out",
}

# Each begins at the start of the message, since a process's name may follow, which anyone can set.
_XID_START = r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})[^)]*\): "
_XID = _XID_START + rf"(?!(?:{'|'.join(map(str, _HARMLESS))}),)(\d{{1,4}}),"
_GRAVE_XID = _XID_START + rf"(?:{'|'.join(map(str, _CURES))}),"
# The driver then leaves the card out of its count, and logs this at each try to open it.
_NO_START = r"NVRM: GPU ([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d): RmInitAdapter failed"
_AMD = (
    r"amdgpu ([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d): (?:amdgpu: |\[drm\] |\*ERROR\* )*"
    r"(GPU reset begin|GPU Recovery Failed|ring(?= \S+ timeout(?!, but soft recovered)))"
)


class KernelFaults:
    def __init__(self) -> None:
        self._standing: dict[str, tuple[float, GpuFault]] = {}  # by detail, with its wall time

    async def read(self) -> list[GpuFault]:
        """A fault stands for its hour, also if the journal cannot be read again."""
        lines = await _lines(f"^(?:{_XID}|{_NO_START}|{_AMD})")
        if len(lines) >= FLOOD_LINES:
            lines += await _lines(f"^{_GRAVE_XID}")
        now, wall_now = time.monotonic(), time.time()
        for at, found in filter(None, map(_parse, lines)):
            if at > self._standing.get(found.detail, (0.0,))[0]:
                logged_at = now - max(wall_now - at, 0)
                self._standing[found.detail] = at, replace(found, logged_at=logged_at)
        fresh = [e for e in self._standing.values() if now - (e[1].logged_at or 0) < STANDS_S]
        fresh.sort(key=lambda each: (each[1].cure is None, each[1].detail))
        self._standing = {each[1].detail: each for each in fresh[:FAULTS_MAX]}
        return [found for _, found in self._standing.values()]


async def _lines(pattern: str) -> list[str]:
    # Without --all, a control character in a process's name would hide the whole line.
    options = ["--dmesg", "--quiet", "--no-pager", "--all", "--output=short-iso-precise"]
    argv = ["journalctl", *options, f"--since=-{STANDS_S:.0f}s", f"--grep={pattern}"]
    try:
        return (await command.run(argv, WAIT_S)).output.split("\n")
    except OSError:
        return []


def _parse(line: str) -> tuple[float, GpuFault] | None:
    # A message's later lines are indented, so none of them can pass for an entry.
    entry = re.match(r"(\d\S+) \S+ kernel: (.*)", line)
    if not entry:
        return None
    if xid := re.match(_XID, entry[2]):
        card, number = f"{xid[1].lower()}.0", int(xid[2])
        found = fault(card, GpuFaultKind.KERNEL, _CURES.get(number), f"reported Xid {number}")
    elif failed := re.match(_NO_START, entry[2]):
        found = fault(failed[1], GpuFaultKind.LOST, None, "cannot be started by its driver")
    elif event := re.match(_AMD, entry[2]):
        found = fault(event[1], GpuFaultKind.KERNEL, None, _AMD_EVENTS[event[2]])
    else:
        return None
    try:
        return datetime.fromisoformat(entry[1]).timestamp(), found
    except ValueError:
        return None
