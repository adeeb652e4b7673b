"""What to do about a server's error. The advice is in probed's own words, and quotes no log."""

from probed.model.gpus import holders_in_words
from probed.model.server_errors import ErrorKind
from probed.model.status import TargetStatus
from probed.notify.gpu_wording import faults_in_words, gpu_advice

_FROM_GPU_FAULTS = {ErrorKind.GPU_ERROR, ErrorKind.NCCL_ERROR, ErrorKind.SIGNAL, ErrorKind.OTHER}
_ADVICE = {
    ErrorKind.BAD_FLAG: "Correct the flag in the server's command line or environment. An upgrade "
    "may have renamed it; see the server's --help.",
    ErrorKind.PORT_IN_USE: "Stop what holds the port, or give the server another. `sudo ss -ltnp` "
    "shows who listens; if nobody does, check the server's host address.",
    ErrorKind.MISSING_FILE: "Check the path, that its disk is mounted, and that the server's user "
    "may read it.",
    ErrorKind.HOST_MEMORY: "Free some memory, raise the server's memory limit, or use a smaller "
    "model or context.",
    ErrorKind.GPU_MEMORY: "Free some GPU memory, or use a smaller model or context, or put fewer "
    "layers on the GPU.",
    ErrorKind.GPU_ERROR: "Check that the server's build fits the GPU and its driver, and read "
    "`sudo journalctl --dmesg --grep 'NVRM|amdgpu'`.",
    ErrorKind.NCCL_ERROR: "Check that each GPU works, and that a container has enough shared "
    "memory. Start the server with NCCL_DEBUG=INFO to see more.",
    ErrorKind.SIGNAL: "After SIGKILL, look for who sent it, such as the OOM killer in `sudo "
    "journalctl --dmesg`. Other signals suggest a bug in the server, or a build for another CPU.",
    ErrorKind.OTHER: "Start from that error in {log}.",
}


def error_advice(status: TargetStatus) -> str:
    """The advice that follows from the target's `server_error`, or "" if it has none."""
    if (error := status.server_error) is None:
        return ""
    if error.kind in _FROM_GPU_FAULTS and status.gpu_faults:
        faults = status.gpu_faults
        return f"The likely cause: {faults_in_words(faults)}. {gpu_advice(faults)}".strip()
    if error.kind is ErrorKind.PORT_IN_USE and error.port_holder:
        holder = without_commands(error.port_holder)
        return f"{holder} holds the port. Stop it, or give one of the two another port."
    if error.kind is ErrorKind.GPU_MEMORY:
        return with_holders(status, _ADVICE[error.kind])
    return _ADVICE[error.kind].format(log=status.commands.servers_log)


def with_holders(status: TargetStatus, advice: str) -> str:
    """`advice`, after the other processes that hold much GPU memory."""
    holders = without_commands(holders_in_words(status.gpu_rivals))
    return f"{holders}. {advice}" if holders else advice


def without_commands(text: str) -> str:
    """Others' text, made fit to stand in advice, where backticks mark a command."""
    return text.replace("`", "'")
