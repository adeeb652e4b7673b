"""The one rule for what probed may keep of a server's log, which can hold users' text.

1. A line is kept only if it tells of an error or of the server's life.
2. It must not go on from an entry that may quote a user, as the lines of a prompt do.
3. A prompt can still imitate any line, and a real error can quote one. So a line keeps only the
   words that `log_words.py` knows.

systemd's own lines are kept whole. So are the errors of a start that failed before any request.
The patterns are strings, so that they compile only when first needed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from math import inf

from probed.activity.log_words import CUT, is_known, known_part
from probed.text import clip

SHOWN_MAX_CHARS = 300
READ_LINES = 2000  # of a log, to reach a failure's cause above any traceback or usage text
KEPT_LINES = 40
ENTRY_S = 2.0  # the lines of one entry reach the log within this time

# What journalctl, or a container's engine, puts before each line.
_JOURNAL = r"(\d{4}-\S+T[\d:]{8}[+-][\d:]+) \S+ ([^\s\[]+)(?:\[\d+\])?: ?"
_CONTAINER = r"(\d{4}-\d\d-\d\dT[\d:.Z+-]+) "
# What the servers' loggers put there.
_WORKER = r"(?:\([\w =-]{1,60}pid=\d+\) ?|\[rank\d+\]: ?)*"
_LLAMA = r"[\d.]{10,} ([DIWE]) "
_VLLM = r"([DIWEC])(?:EBUG|NFO|ARNING|RROR|RITICAL) [\d-]+ [\d:]+ \[?[\w./]+:\d+\] ?"
_LOGGERS = (
    _LLAMA,
    _VLLM,
    r"([DIWEC])(?:EBUG|NFO|ARNING|RROR|RITICAL):\s+",  # uvicorn
    r"\[([IWE])[\d :.]*\w+\.cpp:\d+\] ",  # PyTorch
    r"\[\d{4}-[\d :.,-]+(?: ?[A-Z_]{2,8}\d+)*\] ()(?:ERROR:\s+)?",  # SGLang names no level
)
_OLD_LLAMA = r"(?:srv|slot) +\w+: "  # nor does an older llama-server
_VALUE = r'"(?:\\.|[^"\\])*"?|\S*'
_OLLAMA = rf"(time=\S+ level=(\w)\w+ source=\S+ )msg=({_VALUE})(.*)"
_OLLAMA_FIELD = rf' ("[^"]*"|[^\s=]+)=({_VALUE})'
_OLLAMA_FAILED_LOAD = r"(?i)load failed|NewLlamaServer failed|model request too large"

# The shapes of errors that have no level. An abort is printed past the logger, at any moment.
_ABORT = (
    r"\s*what\(\): |\S+\.(?:c|cpp|cu|cuh|h):\d+: |Memory access fault by GPU"
    r"|(?:panic|fatal error|SIG[A-Z]+): "  # Go's
)
_ERROR = (
    r"(?i:error|fatal error|panic)(?::| while handling )"
    r"|\S+(?: serve)?: error(?::| while loading shared)|\S+: Failed (?:at step|to )"
    r"|\S+: (?:line )?\d+: .*(?:not found|No such file|Permission denied)"
    r"|\S*python[\d.]*: (?:can't open file|No module named)|exec \S+: "
    r"|docker: Error|\[Errno \d+\] |(?:CUDA|ROCm|HIP) error"
    r"|(?:ggml|gguf|llama|common|main|srv)[\w ]*: .*(?:error|failed|couldn't)"
)
EXCEPTION = r"(?:[a-z_][\w.]*\.)?\w*(?:Error|Exception)(?:: |$)"
_TRACEBACK = r"Traceback \(most recent call last\):$"
_FRAME = r'[\s|]*File "'
_SERVERS_FRAME = (
    r'/(?:vllm|sglang|torch|triton|transformers|flashinfer)/[\w/]+\.py", line \d+, in [\w<>]+$'
)

# What else is worth keeping: the server's life, warnings of trouble, and a command's refusals.
_LIFE = (
    r"(?i)(?:[\w ()]{1,40}: +){0,2}(?:loading (?:the )?model|model load|load weight|offloaded \d"
    r"|(?:http )?(?:server (?:is )?)?listening on|starting (?:go |llama )?(?:runner|server|vllm)"
    r"|llama(?: runner|-server) started|inference compute|(?:gpu|system) memory$|found \d+ \w+ dev"
    r"|(?:started|finished) server process|application (?:startup|shutdown)|uvicorn running on"
    r"|the server is fired up|cleaning up|shutting down|received (?:sig|second interrupt)"
    r"|terminate called|segmentation fault|process \d+ .* dumped core)"
)
_TROUBLE = r"(?i)fail|error|unable|cannot|timeout|timed out|recover|out of memory"
_REFUSAL = (
    r"Error response from daemon|Failed to (?:re)?start |Job for |sudo: |Cannot connect to "
    r"|permission denied|\S+: .*(?:not found|No such|ermission denied|not permitted)"
)

# A label after which a user's text may run on over several lines.
_LABEL = (
    r"(?i)\b(?:prompt|message|content|text|input(?:_value|_ids)?|request|response|grammar)s?"
    r"""["']?(?: [\w-]*\d[\w-]*)? ?[:=](?! (?:GET|POST) )"""
)
_SERVING = (
    r"(?i:listening|running on|startup complete|fired up|\bready\b|throughput)"
    r'|(?:GET|POST) +"?/'
)
_FAILED_START = (
    r"(?i)invalid (?:argument: -|parameter for)|error while (?:handling (?:arg|env)|loading shared)"
    r"|unknown (?:argument|(?:shorthand )?flag|command)|unrecognized arguments|error: argument "
    r"|arguments are required|ambiguous option|address already in use|couldn't bind|bind: "
    r"|exiting due to|error loading model|failed to open gguf|initialization failed"
    r"|, in (?:build_async_engine_client|create_engine_config|load_model)|docker: error|^exec \S+: "
    r"|failed (?:at step|to locate exec)|\d: \S+: (?:command )?not found|can't open file"
    r"|no module named"
)
ENDED = r"process exited, code=|Failed with result|Deactivated successfully|: Succeeded"


@dataclass(frozen=True, slots=True)
class Line:
    at: float
    in_journal: bool  # whose times are rounded down to the second
    by_manager: bool
    stamp: str
    head: str  # the logger's
    level: str  # its first letter, or "" if the line has none
    body: str
    message: str  # the body, or Ollama's message and error. Only `kept` may be stored or shown.
    is_error: bool = False
    kept: str = ""


def excerpt(log: Sequence[str], command: str) -> list[str]:
    """The last lines that may be kept, and then one on the rest. `command` prints the whole log."""
    kept = kept_lines(log)[-KEPT_LINES:]
    if kept == list(log):
        return kept
    how = f" For the whole log, run `{command}`." if command else ""
    return [
        *kept,
        f"(Left out: {len(log) - len(kept)} of the last {len(log)} lines, and the words at each "
        f"{CUT}, since a log can hold users' text.{how})",
    ]


def kept_lines(log: Iterable[str]) -> list[str]:
    return [line.kept for run in runs_of(log) for line in run if line.kept]


def runs_of(log: Iterable[str]) -> list[list[Line]]:
    """Split a journal at each start. A container's log or a command's output is one run."""
    runs: list[list[Line]] = [[]]
    starting = False
    for line in _lines(log):
        verb = line.message.partition(" ")[0] if line.by_manager else ""
        if verb == "Starting" or (verb == "Started" and not starting):
            runs.append([])
        if verb in {"Starting", "Started", "Failed"}:
            starting = verb == "Starting"
        runs[-1].append(line)
    return [list(_sifted(run, _failed_start(run, began=run is not runs[0]))) for run in runs]


def message_of(logged: str) -> str:
    """A log's line without its timestamps and level, short enough to lead a status."""
    return clip(next(_lines([logged])).message.strip(), SHOWN_MAX_CHARS)


def _lines(log: Iterable[str]) -> Iterator[Line]:
    at, in_journal = -inf, False
    for logged in log:
        journal = re.match(_JOURNAL, logged)
        if stamp := journal or re.match(_CONTAINER, logged):
            in_journal = journal is not None
            with suppress(ValueError):
                at = datetime.fromisoformat(stamp[1]).timestamp()
        by_manager = journal is not None and journal[2] == "systemd"
        before = stamp[0] if stamp else ""
        yield Line(at, in_journal, by_manager, before, *_split(logged[len(before) :]))


def _split(text: str) -> tuple[str, str, str, str]:
    """A line's head, level, body and message."""
    if found := re.match(_OLLAMA, text):
        message, fields = found[3].strip('"'), dict(re.findall(_OLLAMA_FIELD, found[4]))
        level = "E" if re.match(_OLLAMA_FAILED_LOAD, message) else found[2]
        error = fields.get("error", fields.get("err", "")).strip('"')
        return found[1], level, text[found.end(1) :], f"{message}: {error}" if error else message
    body = re.sub(f"^{_WORKER}", "", text)
    level = ""
    if found := next(filter(None, (re.match(logger, body) for logger in _LOGGERS)), None):
        level, body = found[1].replace("C", "E"), body[found.end() :]
    return text[: len(text) - len(body)], level, body, body


def _failed_start(run: Sequence[Line], began: bool) -> bool:
    """Whether the run ended before any request. A quiet log alone does not show that."""
    own = [line.body for line in run if not line.by_manager]
    ended = any(line.by_manager and re.search(ENDED, line.body) for line in run)
    # No line marks a container's start, so only a short log is known to go back to it.
    short = len(run) < READ_LINES and not any(line.in_journal for line in run)
    return (
        ((began and ended) or short)
        and not any(re.search(_SERVING, body) or re.search(_LABEL, body) for body in own)
        and any(re.search(_FAILED_START, body) for body in own)
    )


def _sifted(run: Iterable[Line], whole: bool) -> Iterator[Line]:
    """Each line, with whether it is an error and what may be kept of it."""
    open_tracebacks = 0  # several workers may print theirs at once
    quoting: Line | None = None  # the entry that the next line may go on from
    last_head = ""
    for line in run:
        if line.by_manager:
            yield replace(line, kept=line.stamp + line.head + line.body)
            continue
        message, level = line.message, line.level
        # vLLM repeats an entry's head on each of its lines.
        repeats = line.head == last_head and bool(re.search(_VLLM, line.head))
        last_head = line.head
        if quoting and _goes_on(quoting, line, repeats):
            aborts = not level and bool(re.match(_ABORT, message))
            yield replace(line, is_error=True, kept=_kept(line, whole)) if aborts else line
            continue
        is_source = open_tracebacks and message[:1].isspace()  # such as `model(input_ids=ids)`
        may_quote = not (is_source or line.head.startswith("time="))
        labelled = may_quote and bool(re.search(_LABEL, message))
        quoting = line if not whole and (labelled or re.match(_LLAMA, line.head)) else None

        is_error = tells = False
        if level in {"I", "W"}:
            tells = bool(
                re.match(_LIFE, message) or (level == "W" and re.search(_TROUBLE, message))
            )
        elif level not in {"", "E"}:
            pass
        elif (begins := bool(re.search(_TRACEBACK, message))) or re.match(_FRAME, message):
            open_tracebacks, tells = max(open_tracebacks + begins, 1), True
        elif open_tracebacks and re.match(EXCEPTION, message):
            open_tracebacks, is_error = open_tracebacks - 1, True
        elif level:  # an indented line is a traceback's source, or more about the line above
            is_error = bool(message[:1].strip()) and not repeats
        elif re.match(_ABORT, message):
            is_error = True
        elif not labelled:
            is_error = bool(re.match(_ERROR, message))
            tells = bool(re.match(_LIFE, message) or re.match(_REFUSAL, message))
        yield (
            replace(line, is_error=is_error, kept=_kept(line, whole)) if is_error or tells else line
        )


def _goes_on(entry: Line, line: Line, repeats: bool) -> bool:
    """Whether `line` may be one more line of `entry`."""
    if line.at > entry.at + ENTRY_S:
        return False
    if re.match(_LLAMA, entry.head):  # Ollama may run it, but any other logger's line is pasted
        return not (re.match(_LLAMA, line.head) or line.head.startswith("time="))
    return repeats or not (line.head or re.match(_OLD_LLAMA, line.body))


def _kept(line: Line, whole: bool) -> str:
    if whole:
        body = line.body
    elif found := re.match(_OLLAMA, line.head + line.body):
        message = known_part(found[3].strip('"'))
        body = message and " ".join([f'msg="{message}"', *_known_fields(found[4])])
    elif re.match(_FRAME, line.body):
        frame = re.search(_SERVERS_FRAME, line.body)
        body = f'  File "{CUT}{frame[0]}' if frame else ""
    else:
        body = known_part(line.body)
    return body and line.stamp + line.head + body


def _known_fields(fields: str) -> Iterator[str]:
    for name, logged in re.findall(_OLLAMA_FIELD, fields):
        value = logged.strip('"')
        is_figure = re.fullmatch(r"[\d.]+(?: ?[KMG]?i?B|m?s)?", value)
        if is_known(name) and (known := value if is_figure else known_part(value)):
            yield f'{name}="{known}"'
