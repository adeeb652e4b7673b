"""Why a row is as it is, said from the fields that a probed shows to anybody.

A peer's own sentences are never used. They may quote a model, may have been shown only because
the request came over loopback, and could advise any command.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from probed.model import Json
from probed.model.causes import Cause
from probed.model.gpus import GpuCure, GpuFaultKind
from probed.model.probes import Warn
from probed.model.server_errors import ErrorKind
from probed.model.status import State
from probed.model.units import Hold
from probed.reply.fields import amount, mapping, sequence
from probed.text import duration

LISTED_MAX = 5  # warnings, or GPU faults, in one row

_WORD = re.compile(r"[a-z][a-z_]{0,31}")
_CAUSES: Mapping[str, str] = {cause: cause.in_words for cause in Cause}
_ERRORS: Mapping[str, str] = {kind: kind.in_words for kind in ErrorKind}
_CURES: Mapping[str, str] = {cure: cure.in_words for cure in GpuCure}
_STATES: Mapping[str, str] = {
    State.STARTING: "waiting for its first good reply",
    State.RESTARTING: "probed is restarting it",
    State.GAVE_UP: "probed has stopped restarting it",
    State.BUSY: "busy with users' requests",
    State.ASLEEP: "idle, and a probe would wake it",
    State.STOPPED: "stopped on purpose",
    State.MISCONFIGURED: "probed cannot check it with its present config",
}
_HOLDS: Mapping[str, str] = {
    Hold.COOLDOWN: "the next restart waits, since the last was so recent",
    Hold.BUDGET: "no restart for now, since it has had its limit of restarts",
    Hold.TURN: "the restart waits for a user's request to end",
    Hold.PAUSED: "no restart while it is paused",
    Hold.DRY_RUN: "no restart, since this is a dry run",
    Hold.NO_UNIT: "no restart, since the config names nothing to restart",
    Hold.DENIED: "probed is not allowed to restart it",
    Hold.FLEET: "the restart waits for other restarts",
    Hold.PROOF: "no restart yet, since it might do harm",
    Hold.GRACE: "no restart yet, since it has only just started",
    Hold.GPU: "a restart cannot cure its GPU's fault",
}
_WARNINGS: Mapping[str, str] = {
    Warn.DRIFT: "its replies have changed",
    Warn.SLOW: "it is slower than it should be",
    Warn.CPU_FALLBACK: "the model runs on the CPU instead of the GPU",
    Warn.SAMPLING_LOOP: "replies loop with the server's own sampling settings",
    Warn.STARVED: "it has long been too busy to answer a probe",
    Warn.SPIKE: "many users' replies are garbage",
    Warn.TEMPLATE: "its chat template looks wrong",
    Warn.PROBE_RELOADS: "not probed, since that would reload the model",
    Warn.LOAD_FAILED: "a model fails to load",
    Warn.PROXY_DOWN: "its proxy is not running",
    Warn.PROXY_UNRESPONSIVE: "its proxy is not responding, so clients cannot reach it",
    Warn.PROXY_FAILING: "its proxy is failing",
    Warn.MEMORY: "its memory use keeps growing",
    Warn.DEEP: "it fails a harder test prompt",
    Warn.TOOLS: "its tool calls are broken",
    Warn.CANNOT_RESTART: "probed would not be able to restart it",
    Warn.NEVER_PASSED: "a model has never given a good reply",
    Warn.RECURRING: "it needs restarting again and again",
    Warn.CORRUPTED_REQUESTS: "the server reports corrupted requests",
    Warn.GPU: "its GPU has a fault",
}
_GPU_FAULTS: Mapping[str, str] = {
    GpuFaultKind.LOST: "a GPU has disappeared",
    GpuFaultKind.NO_DRIVER: "the GPU driver is not loaded",
    GpuFaultKind.MISMATCH: "the GPU driver and its library differ in version",
    GpuFaultKind.NO_ANSWER: "the GPU driver does not answer",
    GpuFaultKind.MEMORY_ERRORS: "a GPU has memory errors",
    GpuFaultKind.KERNEL: "the kernel logged a GPU fault",
    GpuFaultKind.NEEDS_RESET: "the driver asks for a GPU to be reset",
}


def word(value: Any) -> str:
    """A name such as `gave_up`, which may be a newer release's, or "" for anything else."""
    return value if isinstance(value, str) and _WORD.fullmatch(value) else ""


def of_target(target: Json) -> str:
    return "; ".join(filter(None, _clauses(target))) or "no reason given"


def of_gpu_faults(faults: list[Any]) -> str:
    listed = [mapping(fault) for fault in faults[:LISTED_MAX]]
    kinds = [_GPU_FAULTS.get(word(each.get("kind")), "a GPU has a fault") for each in listed]
    cures = filter(None, (_CURES.get(word(each.get("cure"))) for each in listed))
    return "; ".join(dict.fromkeys([*kinds, *(f"it needs {cure}" for cure in cures)]))


def _clauses(target: Json) -> Iterator[str]:
    state, cause = word(target.get("state")), word(target.get("cause"))
    if error := word(mapping(target.get("server_error")).get("kind")):
        yield _ERRORS.get(error, _ERRORS[ErrorKind.OTHER])
    elif cause and state not in (State.BUSY, State.ASLEEP, State.STOPPED):
        yield f"last probe: {_said(_CAUSES, cause)}"
    if target.get("unexplained"):
        yield "it stopped, and nobody was seen to ask for that"
    elif target.get("drill"):
        yield "a planned restart, for a drill"
    elif state == State.HEALTHY and not cause:
        age_s = amount(mapping(target.get("last_probe")).get("age_s"))
        yield "good replies" if age_s is None else f"good reply {duration(round(age_s))} ago"
    else:
        yield _STATES.get(state, "")
    if hold := word(target.get("hold")):
        yield _HOLDS.get(hold) or f"the restart waits ({hold})"
    if target.get("paused_until") and hold != Hold.PAUSED:
        yield "restarts are paused"
    for warning in sequence(target.get("warnings"))[:LISTED_MAX]:
        yield _WARNINGS.get(word(warning)) or f"warning: {_said({}, word(warning) or 'unknown')}"


def _said(known: Mapping[str, str], name: str) -> str:
    return known.get(name) or name.replace("_", " ")
