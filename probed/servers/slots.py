"""Progress from llama.cpp's /slots, whose counts begin again with each task."""

from dataclasses import dataclass
from typing import Any

from probed.model import Json
from probed.model.servers import Progress
from probed.reply.fields import amount, mapping, mappings

SLOTS_MAX = 1024


@dataclass(frozen=True, slots=True)
class _SlotReading:
    task: float
    prompt: float
    decoded: float
    running: bool
    finished: bool  # idle, and its reply was not broken off


class SlotCounters:
    """Counts the tasks that did work. A task's id alone also rises with retries on a wedge."""

    def __init__(self) -> None:
        self._slots: list[_SlotReading] = []
        self._tasks = 0

    def read(self, body: Any) -> Progress | None:
        slots = [_slot(entry) for entry in mappings(body)[:SLOTS_MAX]]
        if not slots:
            return None
        self._tasks += sum(map(_new_task_worked, self._slots, slots))
        self._slots = slots
        counters: dict[str, float] = {"tasks": self._tasks}
        for index, slot in enumerate(slots):
            counters[f"slot{index}.prompt"] = slot.prompt
            counters[f"slot{index}.decoded"] = slot.decoded
        return Progress(counters, sum(slot.running for slot in slots), per_batch=True)


def _new_task_worked(old: _SlotReading, new: _SlotReading) -> bool:
    # A task that has done nothing shows zero, or the counts that the one before it left.
    counted = new.prompt not in {0, old.prompt} or new.decoded not in {0, old.decoded}
    return new.task != old.task and (counted or new.finished)


def _slot(entry: Json) -> _SlotReading:
    token = entry.get("next_token")
    token = next(iter(mappings(token)), mapping(token))  # an object in older builds
    decoded = amount(token.get("n_decoded")) or 0
    running = entry.get("is_processing") is True or entry.get("state") == 1  # ik_llama.cpp
    return _SlotReading(
        task=amount(entry.get("id_task")) or 0,
        prompt=amount(entry.get("n_prompt_tokens_processed")) or 0,
        decoded=decoded,
        running=running,
        finished=not running and decoded > 0 and token.get("has_next_token") is not True,
    )
