"""`transformers serve`. It lists its download cache, and a request loads the model it names."""

import re
from collections.abc import Sequence

from probed.model import Json
from probed.model.servers import Model, Residence
from probed.reply.fields import mapping
from probed.servers.abilities import askable
from probed.servers.adapter import listed
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import OpenAI, model_entries

DEFAULT_IDLE_S = 300


class TransformersServe(OpenAI):
    kind = "transformers"
    program = r"transformers\S*\s+serve\b"
    _idle_s: int | None = None  # None: unknown; 0: it has no timer

    @property
    def on_demand(self) -> bool:
        return True

    def note_command_lines(self, lines: Sequence[str]) -> None:
        for line in lines:
            if re.search(rf"{self.program}\s+[^-\s]", line):
                self._idle_s = 0  # it keeps the model that it is started with
            elif re.search(self.program, line):
                given = re.findall(r"--model[-_]timeout[=\s]+(-?\d{1,9})\b", line)
                self._idle_s = max(int(given[-1]), 0) if given else DEFAULT_IDLE_S

    async def look(self, deadline: Deadline) -> Survey:
        body = await self.endpoint.json("/v1/models", deadline)
        listed(body, "data")
        self.endpoint.proven = True
        entries = model_entries(body) or {}
        if self.wanted:
            entries.setdefault(self.wanted, {})  # one from a folder is listed only while loaded
        known = {
            name: self._model(name, entry) if name == self.wanted or _chats(name, entries) else None
            for name, entry in entries.items()
        }
        return askable(known, self.wanted)

    def _model(self, name: str, entry: Json) -> Model:
        loaded = mapping(entry.get("status")).get("value") == "loaded"
        return Model(
            name=name,
            residence=Residence.READY if loaded else Residence.ASLEEP,
            expires=self._idle_s != 0,
            idle_s=self._idle_s or None,
        )


def has_statuses(entries: dict[str, Json]) -> bool:
    return bool(entries) and all("value" in mapping(e.get("status")) for e in entries.values())


def _chats(name: str, entries: dict[str, Json]) -> bool:
    """The cache's text models have a date. One that the server is started with stands alone."""
    return bool(entries[name].get("created")) or (len(entries) == 1 and "whisper" not in name)
