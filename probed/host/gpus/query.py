"""The program that asks the drivers, in a process of its own, since any call may block for good.

It is run by its path, and imports nothing of probed. It prints each fact as soon as it has it, as
the JSON line `[subject, {fact: value}]`, and asks each GPU in a thread of its own. So a GPU that
blocks hides no other.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

GPUS_MAX = 64
PROCESSES_MAX = 256  # for each GPU; a longer list counts as unknown
# The firmware, page tables and the console take some memory that no process is charged for.
UNCHARGED_BYTES, UNCHARGED_SHARE = 128 << 20, 0.002

_printing = threading.Lock()


def say(subject: str, **facts: object) -> None:
    with _printing:
        print(json.dumps([subject, facts]), flush=True)


def side_by_side(jobs: list[Callable[[], None]]) -> None:
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def ask_nvidia(nvml: Any) -> None:
    try:
        nvml.nvmlInit()
        count = min(nvml.nvmlDeviceGetCount(), GPUS_MAX)
    except nvml.NVMLError as error:
        say("nvidia", error=error.value)
        return
    say("nvidia", count=count)
    side_by_side([NvidiaQuery(nvml, index).run for index in range(count)])


class NvidiaQuery:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml, self._index = nvml, index
        self._say = partial(say, f"nvidia {index}")
        self._errors: set[int] = set()
        self._handle = None

    def run(self) -> None:
        try:
            self._handle = self._nvml.nvmlDeviceGetHandleByIndex(self._index)
        except self._nvml.NVMLError as error:
            self._say(error=error.value, done=True)
            return
        if pci := self._get("PciInfo"):
            self._say(id=_address(pci))
        self._say(name=self._get("Name"))
        self._say(advice=self._advice())
        kind = self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC
        self._say(uncorrected=self._get("TotalEccErrors", *kind))
        if memory := self._get("MemoryInfo"):
            self._say(used=memory.used, total=memory.total)
        self._say(temperature=self._get("Temperature", self._nvml.NVML_TEMPERATURE_GPU))
        if rates := self._get("UtilizationRates"):
            self._say(busy=rates.gpu)
        self._say(processes=self._processes(), done=True)

    def _get(self, what: str, *arguments: object, lacking: object = None) -> Any:
        """None if the call fails, and `lacking` if this card or driver has no such call."""
        nvml = self._nvml
        try:
            return getattr(nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                return lacking
            self._errors.add(error.value)
            self._say(errors=sorted(self._errors))
        except (AttributeError, UnicodeError):  # other bindings, or a name that is no text
            return lacking
        return None

    def _advice(self) -> int | None:
        fields = self._get("FieldValues", [self._nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if not fields:
            return None
        if code := fields[0].nvmlReturn:
            self._errors.add(code)
            self._say(errors=sorted(self._errors))
            return None
        return int(fields[0].value.uiVal)

    def _processes(self) -> list[tuple[int, int | None]] | None:
        compute, graphics = self._running("Compute", None), self._running("Graphics", [])
        # Under MPS, a server's work may be charged to the MPS daemon.
        if compute is None or graphics is None or self._running("MPSCompute", []):
            return None
        # A process of both kinds is in both lists, with all of its memory in each.
        found = {each.pid: each.usedGpuMemory for each in (*graphics, *compute)}
        return list(found.items()) if len(found) <= PROCESSES_MAX else None

    def _running(self, kind: str, lacking: object) -> Any:
        found = self._get(f"{kind}RunningProcesses_v3", lacking=False)
        return self._get(f"{kind}RunningProcesses_v2", lacking=lacking) if found is False else found


def _address(pci: Any) -> str:
    """As the kernel spells it. NVML's own text has a longer domain, and capitals."""
    domain, colon, rest = pci.busId.lower().partition(":")
    if colon:
        return f"{int(domain, 16):04x}:{rest}"
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def ask_amd(card: Path, kfd: Path) -> None:
    tell = partial(say, card.name)
    used, total = _number(card / "mem_info_vram_used"), _number(card / "mem_info_vram_total")
    tell(name=_text(card / "product_name"), used=used, total=total)
    counts = [_fields(path).get("ue:", 0) for path in card.glob("ras/*_err_count")]
    tell(uncorrected=sum(counts))
    # The first is the edge's sensor. Data centre cards have only the later ones.
    sensors = map(_number, sorted(card.glob("hwmon/hwmon*/temp*_input")))
    tell(temperature=next((each / 1000 for each in sensors if each is not None), None))
    tell(busy=_number(card / "gpu_busy_percent"))
    with suppress(OSError):
        found = _rocm_processes(card, kfd)
        # Vulkan's users are in no list that probed may read. Their memory gives them away.
        held = (used or 0) + (_number(card / "mem_info_gtt_used") or 0)
        allowed = max(UNCHARGED_BYTES, UNCHARGED_SHARE * (total or 0))
        if used is not None and held - sum(found.values()) <= allowed:
            tell(processes=list(found.items()) if len(found) <= PROCESSES_MAX else None)
    tell(done=True)


def _rocm_processes(card: Path, kfd: Path) -> dict[int, int]:
    domain, bus, slot = (int(part, 16) for part in card.name.partition(".")[0].split(":"))
    ids = set()  # a partitioned card has several, and their locations differ in the last 3 bits
    for node in kfd.glob("topology/nodes/*"):
        about = _fields(node / "properties")
        if (about.get("domain", 0), about.get("location_id", 0) >> 3) == (domain, bus << 5 | slot):
            ids.add(_number(node / "gpu_id"))
    found = {}
    for process in kfd.glob("proc/[0-9]*"):
        # It has such a file for every GPU, also for those that it does not use.
        held = sum(_number(process / f"vram_{each}") or 0 for each in ids)
        if held or ids.intersection(map(_number, process.glob("queues/*/gpuid"))):
            found[int(process.name)] = held
    return found


def _text(path: Path) -> str:
    with suppress(OSError):  # as during a reset
        return path.read_text(errors="replace").strip()
    return ""


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _fields(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _text(path).splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def main(order: dict[str, Any]) -> None:
    signal.alarm(order["limit_s"])  # in case probed is killed first
    # Python's own report would leave the others running, and look like a driver that hangs.
    threading.excepthook = lambda _: os._exit(1)
    kfd = Path(order["kfd"])
    jobs: list[Callable[[], None]] = [partial(ask_amd, Path(card), kfd) for card in order["amd"]]
    if order["bindings"]:
        sys.path.append(order["bindings"])
        import pynvml

        jobs.append(partial(ask_nvidia, pynvml))
    say("query", began=True)
    side_by_side(jobs)
    os._exit(0)  # which closes the devices, and cannot block in the library's own clean-up


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
