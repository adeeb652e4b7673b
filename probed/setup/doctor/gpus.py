"""Diagnose the GPUs from the doctor's own reading and the daemon's. No I/O."""

from collections.abc import Iterator
from datetime import datetime

from probed.model import Json
from probed.model.gpus import Gpu, GpuReading, gigabytes
from probed.model.probes import Warn
from probed.notify.gpu_wording import gpu_advice
from probed.setup.doctor.checks import Diagnosis, Grade, Typed


def since_escalation(reading: GpuReading, status: Json, now: float) -> GpuReading:
    """Without the logged faults that an escalation has dealt with. `now` is monotonic."""
    if not status.get("escalated_at"):
        return reading
    ago = datetime.fromisoformat(status["time"]) - datetime.fromisoformat(status["escalated_at"])
    return reading.after(now - ago.total_seconds())


def diagnose(reading: GpuReading, status: Json, command: Typed) -> Iterator[Diagnosis]:
    """Nothing on a machine without a GPU. `status` is the daemon's, or empty if none runs.

    Only the daemon may know of a fault, such as a GPU that is no longer listed.
    """
    # A GPU that is already lost gives only its index, while the daemon remembers its address.
    told = {each["kind"] for each in status.get("gpu_faults", ())}
    own = (each for each in reading.faults if not (each.gpu.isdecimal() and each.kind in told))
    faults = {each.detail: (each.gpu, gpu_advice([each])) for each in own}
    for each in status.get("gpu_faults", ()):
        faults.setdefault(each["detail"], (each["gpu"] or "", each["advice"]))
    for detail, (_, advice) in faults.items():
        yield Diagnosis("gpu", Grade.FAIL, detail, advice)
    if reading.problem:
        fix = "check that `nvidia-smi` works for this user; until then, a GPU's fault goes unseen"
        yield Diagnosis("gpu", Grade.WARN, reading.problem, fix)
    faulty = {gpu for gpu, _ in faults.values()}
    for gpu in reading.gpus:
        if not (faulty & {"", gpu.id} or reading.faults_of([gpu.id])) and (
            gpu.memory_total_bytes or not reading.problem
        ):
            yield Diagnosis("gpu", Grade.OK, _summary(gpu))
    for name, target in status.get("targets", {}).items():
        if Warn.CPU_FALLBACK in target["warnings"]:  # only the daemon knows where it used to run
            why = target.get("warning_details", {}).get(Warn.CPU_FALLBACK) or "it runs on the CPU"
            accept = command(f"rebaseline {name}")
            fix = f"restart it once the GPU is free; if it should run on the CPU, run `{accept}`"
            yield Diagnosis("gpu", Grade.WARN, f"{name}: {why}", fix)
    if _hidden_from_daemon(reading, status):
        detail = "the running probed cannot read a GPU that this command can"
        fix = f"run `{command('install')}`; if that does not help, see whether a drop-in hides /dev"
        yield Diagnosis("service", Grade.FAIL, detail, fix)


def _hidden_from_daemon(reading: GpuReading, status: Json) -> bool:
    """A daemon that has no GPU and no problem may only be waiting for its first reading."""
    if not status.get("gpu_problem"):
        return False
    read = {gpu["id"] for gpu in status["gpus"] if gpu["memory_total_bytes"]}
    return any(gpu.memory_total_bytes and gpu.id not in read for gpu in reading.gpus)


def _summary(gpu: Gpu) -> str:
    used, total, heat = gpu.memory_used_bytes, gpu.memory_total_bytes, gpu.temperature_c
    parts = [
        f"{gpu.id} {gpu.name}".strip(),
        f"{gigabytes(used)} of {gigabytes(total)} used" if used is not None and total else "",
        "" if heat is None else f"{heat:.0f} C",
    ]
    return ", ".join(filter(None, parts))
