"""Turn what the drivers said into GPUs and faults. No I/O."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from probed.model import Json
from probed.model.gpus import Gpu, GpuCure, GpuFault, GpuFaultKind, GpuProcess
from probed.text import clip, printable

NAME_MAX_CHARS = 80
NO_PERMISSION, NOT_LOADED, TIMEOUT, MISMATCH = 4, 9, 10, 18  # NVML's errors

_GRAVE_ERRORS = {
    15: (GpuFaultKind.LOST, GpuCure.REBOOT, "has fallen off the bus"),
    16: (GpuFaultKind.NEEDS_RESET, GpuCure.RESET, "needs a reset, says its driver"),
}
# Why the driver may fail to open a GPU that it counts: its power, its interrupts, or "unknown",
# which is what many drivers say of one that has fallen off the bus.
_UNREACHABLE = frozenset({8, 11, 28, 999})
# NVML's recovery actions. The others, such as "drain peer-to-peer traffic", ask for less.
_ADVICE = {
    **dict.fromkeys((1, 4, 6), (GpuCure.RESET, "needs a reset, says its driver")),
    **dict.fromkeys((2, 7), (GpuCure.REBOOT, "needs a reboot, says its driver")),
}
_MISMATCH = GpuFault(
    kind=GpuFaultKind.MISMATCH,
    cure=GpuCure.RELOAD,
    detail="NVIDIA's GPU driver no longer matches its library, as after an upgrade",
)
NO_ANSWER = GpuFault(kind=GpuFaultKind.NO_ANSWER, detail="The GPU driver does not answer")


@dataclass
class DriverFindings:
    gpus: list[Gpu] = field(default_factory=list)
    faults: list[GpuFault] = field(default_factory=list)
    problem: str = ""
    complete: bool = True  # so a GPU that is not among them is gone


def of_amd(answers: Mapping[str, Json], cards: Collection[str]) -> DriverFindings:
    found = DriverFindings()
    for card in cards:
        _add(found, card, answers.get(card, {}))
    return found


def of_nvidia(answers: Mapping[str, Json], *expected: Collection[str]) -> DriverFindings:
    """Each of `expected` is a list of addresses that may tell which GPU no longer gives its own."""
    driver = answers.get("nvidia", {})
    if "count" not in driver:
        return _of_failed_driver(driver.get("error", TIMEOUT))
    each = [answers.get(f"nvidia {index}", {}) for index in range(driver["count"])]
    named = {facts["id"] for facts in each if "id" in facts}
    # NVML counts in the order of the bus. With nothing to go by, that count is the only name.
    fitting = (sorted(set(ids) - named) for ids in expected if len({*ids, *named}) == len(each))
    unnamed = iter(next(fitting, ()))
    found = DriverFindings()
    for index, facts in enumerate(each):
        card = facts.get("id") or next(unnamed, str(index))
        found.complete &= ":" in card
        _add(found, card, facts)
    return found


def _of_failed_driver(error: int) -> DriverFindings:
    if error == NOT_LOADED:
        return DriverFindings()
    faults = [NO_ANSWER] if error == TIMEOUT else list(_of_errors("", [error]))
    problem = "" if faults else _cannot_open("NVIDIA's driver", error)
    return DriverFindings(faults=faults, problem=problem, complete=False)


def _add(found: DriverFindings, card: str, facts: Json) -> None:
    faults = list(_faults(card, facts))
    if "error" in facts and not faults:
        found.problem = _cannot_open(f"GPU {card}", facts["error"])
    found.faults += faults
    listed, busy = facts.get("processes"), facts.get("busy")
    processes = tuple(GpuProcess(pid=pid, memory_bytes=held) for pid, held in listed or ())
    found.gpus.append(
        Gpu(
            id=card,
            name=clip(printable(facts.get("name") or ""), NAME_MAX_CHARS),
            memory_used_bytes=facts.get("used"),
            memory_total_bytes=facts.get("total"),
            temperature_c=facts.get("temperature"),
            busy_share=None if busy is None else busy / 100,
            processes=None if listed is None else processes,
        )
    )


def _faults(card: str, facts: Json) -> Iterator[GpuFault]:
    error = facts.get("error")
    yield from _of_errors(card, [error, *facts.get("errors", ())])
    if error in _UNREACHABLE:
        yield fault(card, GpuFaultKind.LOST, None, "cannot be reached by its driver")
    if error == TIMEOUT or not facts.get("done"):
        yield fault(card, GpuFaultKind.NO_ANSWER, None, "does not answer")
    if advice := facts.get("advice"):
        cure, words = _ADVICE.get(
            advice, (None, f"needs recovery action {advice}, says its driver")
        )
        yield fault(card, GpuFaultKind.NEEDS_RESET, cure, words)
    if facts.get("uncorrected"):
        yield fault(card, GpuFaultKind.MEMORY_ERRORS, None, "has uncorrected memory errors")


def _of_errors(card: str, errors: Collection[int | None]) -> Iterator[GpuFault]:
    if MISMATCH in errors:
        yield _MISMATCH
    yield from (fault(card, *meaning) for code, meaning in _GRAVE_ERRORS.items() if code in errors)


def fault(card: str, kind: GpuFaultKind, cure: GpuCure | None, words: str) -> GpuFault:
    subject = f"GPU {card}" if card else "A GPU"
    return GpuFault(kind=kind, gpu=card, cure=cure, detail=f"{subject} {words}")


def _cannot_open(what: str, error: int) -> str:
    verb = "may not" if error == NO_PERMISSION else "cannot"
    return f"probed {verb} open {what} (NVML error {error})"
