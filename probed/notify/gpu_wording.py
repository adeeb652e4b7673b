"""What to do about a GPU's fault. Alerts, the status and `doctor` all say the same."""

from collections.abc import Collection

from probed.model.gpus import GpuCure, GpuFault, GpuFaultKind

_KERNEL_LOG = "`sudo journalctl --dmesg --grep 'NVRM|amdgpu'`"
# Each table lists the gravest first.
_BY_CURE = {
    GpuCure.REBOOT: "Reboot the machine; probed never does. If the fault comes back, check the "
    "GPU's power, cooling and slot.",
    GpuCure.RELOAD: "Reboot, or stop everything that uses the GPU and reload its driver. Until "
    "then, a server that starts cannot use the GPU.",
    GpuCure.RESET: "Stop everything that uses the GPU, and run `sudo nvidia-smi --gpu-reset`, or "
    "reboot.",
}
_BY_KIND = {
    GpuFaultKind.LOST: f"Read {_KERNEL_LOG} and reboot. If it was taken away on purpose, run "
    "probed's `rebaseline` for any target.",
    GpuFaultKind.NO_DRIVER: "Load it with `sudo modprobe nvidia`. After a kernel upgrade, the "
    "driver may have to be installed again.",
    GpuFaultKind.NO_ANSWER: f"Read {_KERNEL_LOG}. If the driver stays stuck, reboot.",
    GpuFaultKind.NEEDS_RESET: "Follow the driver's advice once the servers can be stopped: see "
    "`nvidia-smi -q`.",
    GpuFaultKind.MEMORY_ERRORS: "Reset the GPU or reboot soon, so that it retires the bad memory. "
    "If the errors come back, replace it.",
    GpuFaultKind.KERNEL: "Restarting the program that met it is usually enough. If it comes back, "
    f"read {_KERNEL_LOG}.",
}


def gpu_advice(faults: Collection[GpuFault]) -> str:
    """The advice for the gravest of these faults, or "" if there is none."""
    cures, kinds = {each.cure for each in faults}, {each.kind for each in faults}
    advice = [words for cure, words in _BY_CURE.items() if cure in cures]
    advice += [words for kind, words in _BY_KIND.items() if kind in kinds]
    return advice[0] if advice else ""


def faults_in_words(faults: Collection[GpuFault]) -> str:
    return "; ".join(dict.fromkeys(each.detail for each in faults))
