"""Pick the line of a server's log that says why it failed. It only explains, and decides nothing.

A log holds prompts and harmless errors too. So a line counts only if it has the level or the shape
of an error, and comes from the run that failed, after that run last said that it was ready.
The patterns are strings, so that they compile only when first needed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import inf

from probed.model import Json
from probed.model.server_errors import ErrorKind, ServerError
from probed.text import clip

SHOWN_MAX_CHARS = 300
# How long before the last error its cause is looked for: one of a known kind, and any other.
KNOWN_CAUSE_S, OTHER_CAUSE_S = 60.0, 2.0

# What journalctl, or a container's engine, puts before each line.
_JOURNAL = r"(\d{4}-\S+T[\d:]{8}[+-][\d:]+) \S+ ([^\s\[]+)(?:\[\d+\])?: ?"
_CONTAINER = r"(\d{4}-\d\d-\d\dT\S+) "
# What the servers' loggers put there.
_WORKER = r"(?:\([\w =-]{1,60}pid=\d+\) ?|\[rank\d+\]: ?)*"
_LLAMA_LEVEL = r"[\d.]{10,} ([DIWE]) "
_LEVELS = (
    _LLAMA_LEVEL,
    r"([DIWEC])(?:EBUG|NFO|ARNING|RROR|RITICAL)(?::\s+| [\d-]+ [\d:]+ \[?[\w./]+:\d+\] ?)",  # vLLM
    r"\[([IWE])[\d :.]*\w+\.cpp:\d+\] ",  # PyTorch
    r"\[\d{4}-[^\]]{1,60}\] ()(?:ERROR:\s+)?",  # SGLang names no level
)
_OLLAMA = r'time=\S+ level=(\w)\w+ source=\S+ msg=("(?:\\.|[^"\\])*"|\S+)(.*)'
_OLLAMA_ERROR = r' err(?:or)?="((?:\\.|[^"\\])*)'
_OLLAMA_FAILED_LOAD = r"(?i)load failed|NewLlamaServer failed|model request too large"

# The shapes of errors that have no level. C and Go print the first group past any logger.
_FATAL = (
    r"(?i:error|fatal error|panic)(?::| while handling )|SIG[A-Z]+: |\s*what\(\): "
    r"|\S+\.(?:c|cpp|cu|cuh|h):\d+: |Memory access fault by GPU"
    r"|\S+(?: serve)?: error(?::| while loading shared)|\S+: Failed (?:at step|to )"
    r"|\S+: (?:line )?\d+: .*(?:not found|No such file|Permission denied)"
    r"|\S*python[\d.]*: (?:can't open file|No module named)|exec \S+: "
    r"|docker: Error|\[Errno \d+\] "
)
_ERROR = (
    r"(?:CUDA|ROCm|HIP) error"
    r"|(?:ggml|gguf|llama|common|main|srv)[\w ]*: .*(?:error|failed|couldn't)"
)
_EXCEPTION = r"(?:[a-z_][\w.]*\.)?\w*(?:Error|Exception)(?:: |$)"
_FRAME = r'Traceback \(most recent call last\)|^[\s|]*File "'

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
_ENDED = r"process exited, code=|Failed with result|Deactivated successfully|: Succeeded"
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


@dataclass(frozen=True, slots=True)
class _Line:
    logged: str
    at: float
    text: str
    by_manager: bool


def decisive_error(log: Iterable[str], span: LogSpan) -> ServerError | None:
    """`log` is a unit's journal or a container's log, oldest first, with its timestamps."""
    runs = _runs(_lines(log, span))
    if span.died and any(line.by_manager for run in runs for line in run):
        runs = [run for run in runs if _by_manager(run, _ENDED)]
    run = runs[-1] if runs else []
    own = _cause(list(_errors(_since_ready(run))))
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


def message_of(logged: str) -> str:
    """A log's line without its timestamps and level, short enough to lead a status."""
    stamp = re.match(_JOURNAL, logged) or re.match(_CONTAINER, logged)
    return clip(_split(logged[stamp.end() if stamp else 0 :])[1].strip(), SHOWN_MAX_CHARS)


def _lines(log: Iterable[str], span: LogSpan) -> Iterator[_Line]:
    at = -inf
    for logged in log:
        journal = re.match(_JOURNAL, logged)
        stamp = journal or re.match(_CONTAINER, logged)
        if stamp:
            try:
                at = datetime.fromisoformat(stamp[1]).timestamp()
            except ValueError:
                continue
        # A journal's times are rounded down to the second.
        if at + 1 > span.since if journal else span.since <= at < span.until:
            by_manager = journal is not None and journal[2] == "systemd"
            yield _Line(logged, at, logged[stamp.end() if stamp else 0 :], by_manager)


def _runs(lines: Iterable[_Line]) -> list[list[_Line]]:
    """Split at each start. What a run logs once it has been told to stop is left out."""
    runs: list[list[_Line]] = [[]]
    starting = stopping = False
    for line in lines:
        verb = line.text.partition(" ")[0] if line.by_manager else ""
        if verb == "Starting" or (verb == "Started" and not starting):
            runs.append([])
            stopping = False
        if verb in {"Starting", "Started", "Failed"}:
            starting = verb == "Starting"
        stopping = stopping or verb == "Stopping"
        if not stopping:
            runs[-1].append(line)
    return runs


def _by_manager(run: Sequence[_Line], pattern: str) -> str:
    return next((e.logged for e in run if e.by_manager and re.search(pattern, e.text)), "")


def _since_ready(run: Sequence[_Line]) -> Sequence[_Line]:
    for index in reversed(range(len(run))):
        if re.match(_READY, _split(run[index].text)[1]):
            return run[index + 1 :]
    return run


def _split(text: str) -> tuple[str, str]:
    """The first letter of a line's level, or "" if it has none, and its message."""
    if found := re.match(_OLLAMA, text):
        message, error = found[2].strip('"'), re.search(_OLLAMA_ERROR, found[3])
        level = "E" if re.match(_OLLAMA_FAILED_LOAD, message) else found[1]
        return level, f"{message}: {error[1]}" if error else message
    text = re.sub(f"^{_WORKER}", "", text)
    for pattern in _LEVELS:
        if found := re.match(pattern, text):
            return found[1].replace("C", "E"), text[found.end() :]
    return "", text


def _errors(run: Iterable[_Line]) -> Iterator[tuple[_Line, str]]:
    """The server's error lines, each with its message."""
    open_tracebacks = 0  # several workers may print theirs at once
    in_remark = False  # llama.cpp gives a level only to the first line of a prompt that it logs
    for line in run:
        level, message = _split(line.text)
        if level:
            in_remark = level != "E" and bool(re.match(_LLAMA_LEVEL, line.text))
        if line.by_manager or level not in {"", "E"}:
            continue
        if re.search(_FRAME, message):
            open_tracebacks = max(open_tracebacks + ("Traceback" in message), 1)
            continue
        if re.match(_EXCEPTION, message) and open_tracebacks:
            open_tracebacks -= 1
        elif level:
            if not message[:1].strip():  # a traceback's source, or more about the line above
                continue
        elif not (re.match(_FATAL, message) or (re.match(_ERROR, message) and not in_remark)):
            continue
        if not re.search(_HARMLESS, message):
            yield line, message


def _unquoted(quoted: re.Match[str]) -> str:
    """vLLM's own kernels quote CUDA's words."""
    by_cuda = quoted[0] == "'out of memory'" and "Cuda error" in quoted.string
    return "out of memory" if by_cuda else "''"


def _cause(errors: Sequence[tuple[_Line, str]]) -> ServerError | None:
    """The error that the last ones follow from."""
    # What an error quotes may be anything, such as a user's words or a file's name.
    found = [(line, text, kind_of(re.sub(_QUOTED, _unquoted, text))) for line, text in errors]
    telling = [e for e in found if e[2] is not ErrorKind.OTHER or not re.search(_VAGUE, e[1])]
    if not telling:
        return ServerError(ErrorKind.OTHER, errors[-1][0].logged) if errors else None
    last_at = telling[-1][0].at
    known = [
        ServerError(kind, line.logged)
        for line, _, kind in telling
        if kind is not ErrorKind.OTHER and line.at >= last_at - KNOWN_CAUSE_S
    ]
    if not known:
        recent = [(line, text) for line, text, _ in telling if line.at >= last_at - OTHER_CAUSE_S]
        raised = [each for each in recent if re.match(_EXCEPTION, each[1])]
        return ServerError(ErrorKind.OTHER, (raised or recent)[0][0].logged)
    # One GPU's lack of memory shows as CUDA errors, and those as NCCL errors on the others.
    chain = [ErrorKind.GPU_MEMORY, ErrorKind.GPU_ERROR, ErrorKind.NCCL_ERROR]
    causes = chain if known[-1].kind in chain else [known[-1].kind]
    same = next(filter(None, ([e for e in known if e.kind is kind] for kind in causes)))
    # ggml's abort says only "CUDA error", and may overtake the line that says which.
    return next((each for each in same if not each.logged.endswith(" error")), same[0])
