"""What probed knows of this machine's GPUs: their faults, and who holds their memory."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from math import inf

RIVAL_SHARE = 0.1  # of a GPU's memory; a desktop holds less
RIVALS_MAX = 3  # that are named


class GpuFaultKind(StrEnum):
    LOST = auto()  # it has fallen off the bus, or is no longer listed
    NO_DRIVER = auto()  # the card and the library are there, and the driver is not loaded
    MISMATCH = auto()  # the driver was upgraded under a running system
    NO_ANSWER = auto()  # the driver did not answer in time
    MEMORY_ERRORS = auto()  # uncorrected ones
    KERNEL = auto()  # the kernel has logged a fault, such as an Xid
    NEEDS_RESET = auto()  # the driver's own advice


class GpuCure(StrEnum):
    """What the driver says is needed, where restarting the server cannot help."""

    RESET = auto()
    RELOAD = auto()
    REBOOT = auto()

    @property
    def in_words(self) -> str:
        return {
            GpuCure.RESET: "a reset of the GPU",
            GpuCure.RELOAD: "a reload of the GPU's driver",
            GpuCure.REBOOT: "a reboot",
        }[self]


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuFault:
    kind: GpuFaultKind
    detail: str  # in probed's own words, and the same for as long as the fault lasts
    gpu: str = ""  # its id; empty if the fault is the driver's, and so every GPU's
    cure: GpuCure | None = None
    logged_at: float | None = None  # on the monotonic clock; None for a state that lasts


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuProcess:
    pid: int
    memory_bytes: int | None = None
    name: str = ""  # the program's, without its arguments
    unit: str = ""  # the systemd unit that it runs in
    container: str = ""  # the full id of the container that it runs in

    def belongs_to(self, owners: Collection[str]) -> bool:
        """`owners` are names of units and ids of containers."""
        return any(each and each in owners for each in (self.unit, self.container))

    def __str__(self) -> str:
        owner = f"container {self.container[:12]}" if self.container else self.unit
        where = ", ".join(filter(None, [f"pid {self.pid}", owner]))
        return f"{self.name or 'a process'} ({where})"


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    """A figure that the card does not give is None."""

    id: str  # its PCI address, such as 0000:01:00.0, which outlasts a reboot
    name: str = ""
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_c: float | None = None
    # Shown as evidence only. A kernel that spins is as busy as one that works.
    busy_share: float | None = None
    processes: tuple[GpuProcess, ...] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuReading:
    """The default is that of a machine without a GPU."""

    gpus: tuple[Gpu, ...] = ()
    faults: tuple[GpuFault, ...] = ()
    problem: str = ""  # why probed cannot read a GPU that is there, through no fault of the GPU

    def after(self, escalated_at: float) -> "GpuReading":
        """The kernel logs no reset, so the faults that it logged end with an escalation."""
        faults = (each for each in self.faults if (each.logged_at or inf) > escalated_at)
        return replace(self, faults=tuple(faults))

    def used_by(self, owners: Collection[str]) -> tuple["GpuUse", ...]:
        uses = []
        for gpu in self.gpus:
            if sizes := [p.memory_bytes for p in gpu.processes or () if p.belongs_to(owners)]:
                uses.append(GpuUse(gpu.id, sum(filter(None, sizes)) or None))
        return tuple(uses)

    def units_named(self, name: str) -> frozenset[str]:
        """The system's unit of this name, and any user's, which is "NAME of uid N"."""
        units = (process.unit for gpu in self.gpus for process in gpu.processes or ())
        return frozenset({name, *(unit for unit in units if unit.partition(" ")[0] == name)})

    def among(self, ids: Collection[str]) -> list[Gpu]:
        """These GPUs, or all if none is named."""
        return [gpu for gpu in self.gpus if not ids or gpu.id in ids]

    def rivals(self, owners: Collection[str], ids: Collection[str]) -> tuple[GpuProcess, ...]:
        """Others that hold a good part of these GPUs, the largest first."""
        found = (
            process
            for gpu in self.among(ids)
            for process in gpu.processes or ()
            if not process.belongs_to(owners)
            and (process.memory_bytes or 0) >= RIVAL_SHARE * (gpu.memory_total_bytes or inf)
        )
        return tuple(sorted(found, key=lambda each: -(each.memory_bytes or 0))[:RIVALS_MAX])

    def faults_of(self, ids: Collection[str]) -> list[GpuFault]:
        """The faults of these GPUs, and of their driver."""
        return [fault for fault in self.faults if ids and (not fault.gpu or fault.gpu in ids)]


@dataclass(frozen=True, slots=True)
class GpuUse:
    """A server's part of one GPU."""

    gpu: str
    memory_bytes: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuFacts:
    """What recovery needs to know of one server's GPUs."""

    incurable: GpuFault | None = None  # a fault that no restart of the server can cure
    on_cpu: frozenset[str] = frozenset()  # the models that have lost their GPU
    restart_for: str | None = None  # one of them, if a restart may bring it back


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def holders_in_words(processes: Iterable[GpuProcess]) -> str:
    return "; ".join(
        f"{each} holds {gigabytes(each.memory_bytes or 0)} of GPU memory" for each in processes
    )
