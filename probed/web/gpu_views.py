"""The GPUs in `/status`. Any caller may see these: nothing in them comes from a model or a user."""

from probed.model import Json
from probed.model.gpus import GpuFault, GpuReading
from probed.notify.gpu_wording import gpu_advice


def gpus(reading: GpuReading) -> Json:
    """`gpu_faults` has every fault, since a lost GPU or a broken driver may leave `gpus` empty."""
    listed = [
        {
            "id": gpu.id,
            "name": gpu.name,
            "memory_used_bytes": gpu.memory_used_bytes,
            "memory_total_bytes": gpu.memory_total_bytes,
            "temperature_c": gpu.temperature_c,
            "faults": [_fault(each) for each in reading.faults_of([gpu.id])],
        }
        for gpu in reading.gpus
    ]
    return {
        "gpus": listed,
        "gpu_faults": [_fault(each) for each in reading.faults],
        "gpu_advice": gpu_advice(reading.faults),
        "gpu_problem": bool(reading.problem),  # its words are in `problems`
    }


def _fault(fault: GpuFault) -> Json:
    return {
        "gpu": fault.gpu or None,
        "kind": fault.kind,
        "detail": fault.detail,
        "cure": fault.cure,
        "advice": gpu_advice([fault]),
    }
