"""How long processes have waited for a CPU, by the scheduler's count for each thread."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

THREADS_MAX = 4096


class CpuWait:
    """A count that only rises, though threads come and go."""

    def __init__(self, pids: Collection[int]) -> None:
        self.pids = pids
        self._waited_ns: dict[str, int] = {}
        self._total_ns = 0

    def read_s(self, others: Iterable[int]) -> float | None:
        """Counts the descendants among `others` too, since one of them may run the model."""
        now = _waited_ns(_with_descendants(self.pids, others))
        if not now:
            return None
        # The thread that waited longest, as a sum over threads would outrun the clock.
        rises = (waited - self._waited_ns.get(thread, 0) for thread, waited in now.items())
        self._total_ns += max(0, *rises)
        self._waited_ns = now
        return self._total_ns / 1e9


def _with_descendants(pids: Collection[int], others: Iterable[int]) -> set[int]:
    parents = {}
    for pid in others:
        with suppress(OSError, IndexError):
            stat = Path(f"/proc/{pid}/stat").read_bytes()
            parents[pid] = int(stat.rpartition(b")")[2].split()[1])
    family = set(pids)
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def _waited_ns(pids: Iterable[int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for pid in pids:
        with suppress(OSError):
            for thread in islice(Path(f"/proc/{pid}/task").iterdir(), THREADS_MAX - len(found)):
                with suppress(OSError, IndexError):
                    found[thread.name] = int((thread / "schedstat").read_text().split()[1])
    return found
