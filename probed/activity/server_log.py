"""Pick the line of a server's log that says why it failed. It only explains, and decides nothing.

A log holds harmless errors too. So a line counts only if `log_lines.py` takes it for an error, and
it comes from the run that failed, after that run last said that it was ready.
The patterns are strings, so that they compile only when first needed.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf

from probed.activity.log_lines import ENDED, EXCEPTION, Line, runs_of
from probed.model import Json
from probed.model.server_errors import ErrorKind, ServerError

# How long before the last error its cause is looked for: one of a known kind, and any other.
KNOWN_CAUSE_S, OTHER_CAUSE_S = 60.0, 2.0

_READY = (
    r"(?:[\w ]+: +)?(?:server is listening on|model loaded$)|Application startup complete"
    r"|The server is fired up|llama(?: runner|-server) started in"
)
# Errors that a server lives with, and those about one request, which may quote it.
_HARMLESS = (
    r"ggml_cuda_init:|load_backend:|send_error:|got exception:|^Dumping |pinned memory"
    r"|failed to mlock|Error retrieving (?:safetensors|file list)|^Failed to import"
    r"|maximum context length|ValidationError: .*Request|ClientDisconnect|context canceled"
)
# These say only that something failed before them.
_VAGUE = (
    r"(?i)exiting due to|failed to load model(?:$|,| from| ')|see (?:root cause|stack trace)"
    r"|engine ?(?:core|dead|process)|worker ?proc|exit status \d+$|^traceback|^during handling"
    r"|^the above exception|failed to (?:create|initialize the) context|unable to load model"
    r"|cancellederror|process exited, code"
)
_KINDS = {  # the first that matches
    ErrorKind.HOST_MEMORY: r"more system memory|too large for system|defaultcpuallocator"
    r"|allocate (?:cpu\w*|\w+_host) buffer|ggml_backend_cpu\w+: failed to alloc",
    ErrorKind.GPU_MEMORY: r"(?:cuda|hip|rocm)\w*(?: error:| failed:| failure)? out of memory"
    r"|\[(?:cuda|hip)\]: out of memory|cuda error \S+ out of memory"
    r"|outofmemoryerror|outofdevicememory|alloc_failed|less than desired gpu memory"
    r"|allocate (?:cuda|rocm|vulkan)\d+ buffer|no available memory for the cache"
    r"|available kv cache memory|stored in kv cache|not enough (?:gpu )?memory.*mem.fraction",
    ErrorKind.NCCL_ERROR: r"nccl ?\w*error|worknccl|nccl (?:work|operations|communicator)",
    ErrorKind.GPU_ERROR: r"(?:cuda|hip|rocm) (?:\w+ )?error|cu(?:blas|dnn)_status|device.?lost"
    r"|memory access fault by gpu|no (?:cuda|hip) gpus|no nvidia driver|nvml ?error"
    r"|cuda driver|cudagetdevicecount|could not select device driver",
    ErrorKind.PORT_IN_USE: r"address already in use|couldn't bind|port is already allocated"
    r"|bind: (?:permission denied|cannot assign)",
    ErrorKind.BAD_FLAG: r"^error: invalid (?:argument|parameter)|error while handling (?:arg|env)"
    r"|unknown (?:argument|(?:shorthand )?flag|command)|unrecognized arguments"
    r"|error: argument |arguments are required|ambiguous option",
    ErrorKind.MISSING_FILE: r"no such file|failed to open|filenotfound|no module named"
    r"|permission denied|step exec|\d: \S+: (?:command )?not found|repositorynotfound"
    r"|not a local folder|repo id must|invalid repository id",
}
_NO_MEMORY = r"out of memory|bad_alloc|cannot allocate memory|^memoryerror|insufficient memory"
_QUOTED = r"""(?<!\w)(?:'[^']*'|"[^"]*")"""

# The service manager's lines.
_OOM_KILL = r"killed by the OOM killer|result 'oom-kill'|systemd-oomd killed"
_SIGNALLED = r"Main process exited, code=(?:killed|dumped)"
_NOT_RUN = r"status=203/EXEC|Failed to load environment files"
_CONTAINER_SIGNALS = {132: "SIGILL", 134: "SIGABRT", 135: "SIGBUS", 137: "SIGKILL", 139: "SIGSEGV"}


@dataclass(frozen=True, slots=True)
class LogSpan:
    """The part of a log that may explain a failure, on the wall clock."""

    died: bool  # the run that last ended by itself; otherwise the one that is still going
    since: float = -inf
    until: float = inf  # when the next run began. Only a journal shows that by itself.


def decisive_error(log: Iterable[str], span: LogSpan) -> ServerError | None:
    """`log` is a unit's journal or a container's log, oldest first, with its timestamps."""
    runs = list(filter(None, (_within(span, run) for run in runs_of(log))))
    if span.died and any(line.by_manager for run in runs for line in run):
        runs = [run for run in runs if _by_manager(run, ENDED)]
    run = runs[-1] if runs else []
    errors = (line for line in _since_ready(run) if line.is_error)
    own = _cause([line for line in errors if not re.search(_HARMLESS, line.message)])
    if own and own.kind is not ErrorKind.OTHER:
        return own
    if logged := _by_manager(run, _OOM_KILL):
        return ServerError(ErrorKind.HOST_MEMORY, logged)
    if logged := _by_manager(run, _NOT_RUN):
        return ServerError(ErrorKind.MISSING_FILE, logged)
    # A server gets no last word before SIGKILL, so an error before that is about something else.
    if (logged := _by_manager(run, _SIGNALLED)) and (not own or "/KILL" in logged):
        return ServerError(ErrorKind.SIGNAL, logged)
    return own


def with_container_exit(own: ServerError | None, facts: Json) -> ServerError | None:
    """Add what the engine knows of a container's end, as a journal has it for a unit."""
    if own and own.kind is not ErrorKind.OTHER:
        return own
    code = facts.get("ExitCode")
    if facts.get("OOMKilled") is True and code:
        return ServerError(ErrorKind.HOST_MEMORY, "the container was killed by the OOM killer")
    signal = _CONTAINER_SIGNALS.get(code) if isinstance(code, int) else None
    if signal and (not own or signal == "SIGKILL"):
        return ServerError(ErrorKind.SIGNAL, f"the container exited with {code} ({signal})")
    return own


def kind_of(error: str) -> ErrorKind:
    """The kind of an error message."""
    error = error.lower()
    kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, error))
    return next(kinds, ErrorKind.HOST_MEMORY if re.search(_NO_MEMORY, error) else ErrorKind.OTHER)


def _within(span: LogSpan, run: Iterable[Line]) -> list[Line]:
    """What a run logs once it has been told to stop is left out too."""
    return [
        line
        for line in takewhile(lambda e: not (e.by_manager and e.body.startswith("Stopping ")), run)
        if (line.at + 1 > span.since if line.in_journal else span.since <= line.at < span.until)
    ]


def _by_manager(run: Sequence[Line], pattern: str) -> str:
    return next((e.kept for e in run if e.by_manager and re.search(pattern, e.message)), "")


def _since_ready(run: Sequence[Line]) -> Sequence[Line]:
    for index in reversed(range(len(run))):
        if run[index].kept and re.match(_READY, run[index].message):
            return run[index + 1 :]
    return run


def _unquoted(quoted: re.Match[str]) -> str:
    """vLLM's own kernels quote CUDA's words."""
    by_cuda = quoted[0] == "'out of memory'" and "Cuda error" in quoted.string
    return "out of memory" if by_cuda else "''"


def _cause(errors: Sequence[Line]) -> ServerError | None:
    """The error that the last ones follow from."""
    # What an error quotes may be anything, such as a user's words or a file's name.
    found = [(line, kind_of(re.sub(_QUOTED, _unquoted, line.message))) for line in errors]
    telling = [
        (line, kind)
        for line, kind in found
        if kind is not ErrorKind.OTHER or not re.search(_VAGUE, line.message)
    ]
    if not telling:
        return ServerError(ErrorKind.OTHER, errors[-1].kept) if errors else None
    last_at = telling[-1][0].at
    known = [
        ServerError(kind, line.kept)
        for line, kind in telling
        if kind is not ErrorKind.OTHER and line.at >= last_at - KNOWN_CAUSE_S
    ]
    if not known:
        recent = [line for line, _ in telling if line.at >= last_at - OTHER_CAUSE_S]
        raised = [line for line in recent if re.match(EXCEPTION, line.message)]
        return ServerError(ErrorKind.OTHER, (raised or recent)[0].kept)
    # One GPU's lack of memory shows as CUDA errors, and those as NCCL errors on the others.
    chain = [ErrorKind.GPU_MEMORY, ErrorKind.GPU_ERROR, ErrorKind.NCCL_ERROR]
    causes = chain if known[-1].kind in chain else [known[-1].kind]
    same = next(filter(None, ([e for e in known if e.kind is kind] for kind in causes)))
    # ggml's abort says only "CUDA error", and may overtake the line that says which.
    return next((each for each in same if not each.logged.endswith(" error")), same[0])
