"""Infinity. It holds all its models all the time, and has no /v1 unless it is given that prefix."""

from probed.model.servers import Model
from probed.reply.fields import sequence
from probed.servers.abilities import able, askable, no_probe_fits
from probed.servers.adapter import listed
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import OpenAI, model_entries


class Infinity(OpenAI):
    kind = "infinity"
    _prefix = ""

    async def look(self, deadline: Deadline) -> Survey:
        response = await self.endpoint.get(f"{self._prefix}/models", deadline)
        if response.status == 404:
            self._prefix = "" if self._prefix else "/v1"
            response = await self.endpoint.get(f"{self._prefix}/models", deadline)
        listed(body := self.endpoint.checked(response), "data")
        self.endpoint.proven = True
        self.embed_path, self.rerank_path = f"{self._prefix}/embeddings", f"{self._prefix}/rerank"
        known = {
            name: able(Model(name=name), sequence(entry.get("capabilities")))
            for name, entry in (model_entries(body) or {}).items()
        }
        if not any(known.values()):
            raise no_probe_fits(known)
        # With one model, it answers to any name.
        return askable(known, self.wanted if len(known) > 1 else None)
