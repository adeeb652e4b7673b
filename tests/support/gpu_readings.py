"""Readings of a GPU, for the tests of what shows them."""

import json
from dataclasses import asdict

from probed.model.gpus import Gpu, GpuCure, GpuFault, GpuFaultKind, GpuProcess, GpuReading, GpuUse
from probed.notify.gpu_wording import gpu_advice

FIRST, SECOND = "0000:01:00.0", "0000:02:00.0"
SERVER = GpuProcess(pid=41, memory_bytes=9 * 10**9, name="llama-server", unit="chat.service")
RIVAL = GpuProcess(pid=77, memory_bytes=12 * 10**9, name="train.py", container="c0ffee" * 10)
CARD = Gpu(
    id=FIRST,
    name="NVIDIA RTX 4090",
    memory_used_bytes=21 * 10**9,
    memory_total_bytes=24 * 10**9,
    temperature_c=61,
    busy_share=0.97,
    processes=(SERVER, RIVAL),
)
USE = GpuUse(FIRST, SERVER.memory_bytes)
FELL_OFF = GpuFault(
    kind=GpuFaultKind.LOST,
    detail=f"GPU {SECOND} has fallen off the bus",
    gpu=SECOND,
    cure=GpuCure.REBOOT,
)
UPGRADED = GpuFault(
    kind=GpuFaultKind.MISMATCH,
    detail="the driver no longer matches its library",
    cure=GpuCure.RELOAD,
)
SOUND = GpuReading(gpus=(CARD,))
ONE_LOST = GpuReading(gpus=(CARD, Gpu(id=SECOND)), faults=(FELL_OFF,))
MISMATCH = GpuReading(faults=(UPGRADED,))


def evidence(reading):
    """An incident's part, as it comes back from the store."""
    found = {"gpus": {"reading": asdict(reading), "used": [asdict(USE)]}}
    if reading.faults:
        found["advice"] = gpu_advice(reading.faults)
    return json.loads(json.dumps(found))
