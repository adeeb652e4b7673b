"""Which children of a llama.cpp router have failed. Its `failed` flag is set for others too."""

from probed.model import Json
from probed.reply.fields import mapping, real

NEVER_STARTED = 10  # the exit code that some builds give a preset that has not run
KILLED = 1  # also that of a child which was too slow to obey an unload


class ChildFailures:
    def __init__(self) -> None:
        self._held: set[str] = set()  # at the last look
        self._unloaded: set[str] = set()  # on purpose, and not held since

    def unloaded(self, name: str) -> None:
        self._unloaded.add(name)

    def loading(self, name: str) -> None:
        self._unloaded.discard(name)

    def read(self, entries: dict[str, Json], held: set[str]) -> dict[str, str]:
        """What to say of each child that has failed."""
        self._unloaded -= held - self._held
        made_room = self._held - held if held - self._held else set()
        self._held = held
        failures = {}
        for name, entry in entries.items():
            status = mapping(entry.get("status"))
            code = real(status.get("exit_code", ""))
            if name in made_room and code == KILLED:
                self._unloaded.add(name)
            if name in held or not _failed(entry) or code == NEVER_STARTED:
                continue
            if name not in self._unloaded:
                how = "" if code is None else f" with exit code {code:.0f}"
                failures[name] = f"the router says that the model's process failed{how}"
        self._unloaded &= {name for name in entries if name in held or _failed(entries[name])}
        return failures


def _failed(entry: Json) -> bool:
    return mapping(entry.get("status")).get("failed") is True
