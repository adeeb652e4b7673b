"""Why a server died or will not start, as its own log says."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from probed.model import Json

WHERE_THE_LINE_IS = "`sudo probed status` shows the line from its log"


class ErrorKind(StrEnum):
    BAD_FLAG = auto()
    PORT_IN_USE = auto()
    MISSING_FILE = auto()  # or one that it may not read or run
    HOST_MEMORY = auto()
    GPU_MEMORY = auto()
    GPU_ERROR = auto()  # of CUDA, ROCm or Vulkan
    NCCL_ERROR = auto()
    SIGNAL = auto()
    OTHER = auto()

    @property
    def in_words(self) -> str:
        return _IN_WORDS[self]


_IN_WORDS = {
    ErrorKind.BAD_FLAG: "the server rejects a flag",
    ErrorKind.PORT_IN_USE: "the server cannot bind its port",
    ErrorKind.MISSING_FILE: "a file that the server needs is missing or unreadable",
    ErrorKind.HOST_MEMORY: "the server ran out of system memory",
    ErrorKind.GPU_MEMORY: "the server ran out of GPU memory",
    ErrorKind.GPU_ERROR: "the server met a CUDA, ROCm or Vulkan error",
    ErrorKind.NCCL_ERROR: "the server met an NCCL error",
    ErrorKind.SIGNAL: "the server was killed by a signal",
    ErrorKind.OTHER: "the server logged an error",
}


@dataclass(frozen=True, slots=True)
class ServerError:
    kind: ErrorKind
    # What may be kept of the log's line; empty if there is none. It can hold paths and a command
    # line, so only a caller with the token may see it.
    logged: str = field(default="", repr=False)
    port_holder: str = ""  # the other unit that listens on the target's port


def error_in_words(view: Json, where_the_line_is: str = WHERE_THE_LINE_IS) -> str:
    """One line for a terminal, from the `server_error` of a route."""
    if view["line"] is None:
        return f"{view['summary']}; {where_the_line_is}"
    return ": ".join(filter(None, [view["summary"], view["line"]]))
