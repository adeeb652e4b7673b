"""The GPUs in `probed status` and `probed incidents`, from the daemon's JSON."""

from collections.abc import Iterator

from probed.model import Json
from probed.model.gpus import GpuProcess, gigabytes


def fault_lines(status: Json) -> Iterator[tuple[str, str]]:
    """The lines that stand above the table, with their styles."""
    if faults := status["gpu_faults"]:
        yield f"GPU fault: {_faults(faults)}", "bold red"
        yield f"  advice: {status['gpu_advice']}", ""


def gpu_lines(status: Json) -> Iterator[tuple[str, str]]:
    """A line for each GPU, with the targets that use it, and its style."""
    for gpu in status["gpus"]:
        users = [
            _holds(name, use["memory_bytes"])
            for name, target in status["targets"].items()
            for use in target["gpus"]
            if use["gpu"] == gpu["id"]
        ]
        style = "red" if gpu["faults"] else "dim"
        yield "; ".join([_summary(gpu, faulty=bool(gpu["faults"])), *users]), style


def incident_fault(evidence: Json) -> str:
    return _faults(evidence["gpus"]["reading"]["faults"]) if "gpus" in evidence else ""


def incident_lines(evidence: Json) -> Iterator[str]:
    """Each GPU as it was before the restart, and who held it."""
    if "gpus" not in evidence:
        yield from (evidence.get("gpu") or "").splitlines()  # earlier releases kept nvidia-smi's
        return
    reading, used = evidence["gpus"]["reading"], evidence["gpus"]["used"]
    if reading["problem"]:
        yield reading["problem"]
    for gpu in reading["gpus"]:
        faulty = any(fault["gpu"] in ("", gpu["id"]) for fault in reading["faults"])
        ours = [
            _holds("this server", use["memory_bytes"]) for use in used if use["gpu"] == gpu["id"]
        ]
        yield "; ".join([_summary(gpu, faulty=faulty), *ours])
        for each in gpu["processes"] or ():
            names = {key: each[key] for key in ("pid", "name", "unit", "container")}
            yield f"  {_holds(str(GpuProcess(**names)), each['memory_bytes'])}"


def _faults(faults: list[Json]) -> str:
    return "; ".join(dict.fromkeys(fault["detail"] for fault in faults))


def _holds(who: str, size: int | None) -> str:
    return f"{who} uses it" if size is None else f"{who} holds {gigabytes(size)}"


def _summary(gpu: Json, *, faulty: bool) -> str:
    used, total = gpu["memory_used_bytes"], gpu["memory_total_bytes"]
    heat, busy = gpu["temperature_c"], gpu.get("busy_share")
    parts = [
        gpu["name"],
        faulty and "faulty",
        used is not None and total and f"{gigabytes(used)} of {gigabytes(total)} used",
        heat is not None and f"{heat:.0f} C",
        busy is not None and f"{busy:.0%} busy",
    ]
    return f"GPU {gpu['id']}: {', '.join(str(each) for each in parts if each) or 'no figures'}"
