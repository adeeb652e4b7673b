"""Whether a model runs on a GPU, and whether a restart could bring it back there. No I/O.

Ollama says where each model runs. For every server, the driver says which processes hold a GPU.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from probed.model.gpus import GpuFaultKind, GpuReading, holders_in_words
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.probe.followups.speed import VRAM_SHARE_DROP
from probed.probe.verdict import Observation

STEP_BYTES = 1 << 26  # sizes are rounded up to this, so that small changes are not stored
# A server that finds no room for its model still opens the GPU, which takes some memory.
EMPTY_SHARE, EMPTY_MAX_BYTES = 0.1, 10**9
REPLACED_SHARE = 0.5  # of its memory; if others have gained this much, they have taken its place

_UNKNOWN = (
    "`require_gpu` cannot be checked, as neither the server nor a driver on this machine shows "
    "where the model runs; set `unit` or `container`, or else `min_tokens_per_s`"
)
_SHUT = {GpuFaultKind.LOST, GpuFaultKind.NO_DRIVER, GpuFaultKind.MISMATCH}
_USABLE_DESPITE = {GpuFaultKind.KERNEL, GpuFaultKind.MEMORY_ERRORS}


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """How a model last ran on a GPU. The field names are its keys in the store."""

    digest: str = ""
    context_length: int | None = None
    vram_share: float | None = None
    gpus: tuple[str, ...] = ()  # empty if only the server said that it ran on one
    own_bytes: int = 0
    others_bytes: int = 0  # that other servers and programs held of the same GPUs
    restart_due_in: str | None = None  # the run in which it fell, until it is back on a GPU


@dataclass(frozen=True, slots=True)
class DriverView:
    """A reading of the GPUs, and the units and containers in which one server runs."""

    reading: GpuReading
    owners: Collection[str]
    started_since_fault: bool = False  # so it cannot be on a GPU that no process can open

    def own_bytes(self) -> int | None:
        sizes = [use.memory_bytes for use in self.reading.used_by(self.owners)]
        return sum(filter(None, sizes)) if all(sizes) else None

    def on_gpu(self, ids: Collection[str] = ()) -> bool | None:
        """Whether the server holds any GPU. None if it may be on one of `ids` unseen."""
        reading = self.reading
        if reading.used_by(self.owners):
            return True
        shut = {f.gpu for f in reading.faults if self.started_since_fault and f.kind in _SHUT}
        blind = any(gpu.processes is None and gpu.id not in shut for gpu in reading.among(ids))
        blind |= bool(reading.problem or (reading.faults and not reading.gpus))
        blind &= "" not in shut  # a fault of the driver shuts them all
        return None if blind or not self.owners else False

    def others_bytes(self, ids: Collection[str]) -> int:
        processes = (each for gpu in self.reading.among(ids) for each in gpu.processes or ())
        return sum(p.memory_bytes or 0 for p in processes if not p.belongs_to(self.owners))


def on_gpu(model: Model, had: Placement | None, driver: DriverView | None) -> bool | None:
    """Whether any of the model is on a GPU. None if nothing shows it.

    Ollama goes on claiming a GPU that it has lost, so the driver's word counts for more. But it
    counts only once it has listed this server, since a server may start its models elsewhere.
    """
    if model.vram_share == 0:
        return False
    if driver and had and had.gpus and (listed := driver.on_gpu(had.gpus)) is not None:
        own = driver.own_bytes()
        empty = own is not None and own < min(EMPTY_SHARE * had.own_bytes, EMPTY_MAX_BYTES)
        return listed and not empty
    if model.vram_share is not None:
        doubted = had and had.gpus and had.restart_due_in is not None
        return None if doubted else True
    listed = driver.on_gpu() if driver else None
    if driver and model.upstream and listed is False:
        others = (each for gpu in driver.reading.gpus for each in gpu.processes or ())
        return None if any(each.container for each in others) else False  # it may have run one
    return listed


def placed(model: Model, had: Placement | None, driver: DriverView | None) -> Placement | None:
    """What to remember of a model that is on a GPU. Give `driver` only if the memory is its own."""
    share, usual = model.vram_share, had and had.vram_share
    if had and share is not None and usual and usual - share > VRAM_SHARE_DROP:
        return replace(had, restart_due_in=None)  # a spill sets no standard
    uses = driver.reading.used_by(driver.owners) if driver else ()
    if not (uses or share):
        return had
    new = replace(
        had or Placement(),
        digest=model.digest,
        context_length=model.context_length,
        vram_share=share,
        restart_due_in=None,
    )
    if not (driver and uses):
        return new
    if any(gpu.processes is None for gpu in driver.reading.gpus if gpu.id in new.gpus):
        return new  # it may still be there too
    ids = tuple(use.gpu for use in uses)
    own, others = sum(use.memory_bytes or 0 for use in uses), driver.others_bytes(ids)
    return replace(new, gpus=ids, own_bytes=_rounded(own), others_bytes=_rounded(others))


def obstacle(
    model: Model, had: Placement, driver: DriverView, *, displaced: bool, asked_for: bool
) -> str:
    """Why a restart would not put the model back on its GPU, or "".

    `displaced`: the server's other models are there. `asked_for`: a client chose where it runs.
    """
    reading = driver.reading
    gpus = reading.among(had.gpus)
    faults = reading.faults_of(had.gpus) if had.gpus else reading.faults
    if any(fault.cure or fault.kind not in _USABLE_DESPITE for fault in faults):
        return "its GPU has a fault"
    if len(gpus) < len(had.gpus) and not reading.problem:
        return "its GPU is gone"
    if asked_for:
        return "a client has set `num_gpu`"
    if had.context_length and (model.context_length or 0) > had.context_length:
        return f"its context has grown from {had.context_length:,} to {model.context_length:,}"
    if displaced:
        return "the server's other models hold the GPU"
    others = driver.others_bytes(had.gpus)
    total = sum(gpu.memory_total_bytes or 0 for gpu in gpus)
    replaced = others - had.others_bytes >= REPLACED_SHARE * had.own_bytes
    no_room = total and others > had.others_bytes and others + had.own_bytes > total
    rivals = reading.rivals(driver.owners, had.gpus)
    if (replaced or no_room) if had.own_bytes else rivals:
        return holders_in_words(rivals) or "other programs have taken its GPU memory"
    return ""


def check_required(seen: Observation, where: bool | None, *, timed: bool) -> None:
    """Apply `require_gpu` to a model that passed. `timed`: `min_tokens_per_s` is set."""
    if where is False:
        why = "the server holds no memory on any NVIDIA or AMD GPU, and `require_gpu` is set"
        seen.warnings.setdefault(Warn.CPU_FALLBACK, why)
    elif where is None and not timed:
        seen.advice.append(_UNKNOWN)


def _rounded(size: int) -> int:
    return -(-size // STEP_BYTES) * STEP_BYTES
