"""LocalAI. Its copy of Ollama's routes gives names that it then refuses, and a made-up expiry."""

from typing import Any

from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.reply.fields import label, mapping, mappings, sequence
from probed.servers.abilities import able, askable
from probed.servers.adapter import listed
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import OpenAI, is_model_listing, model_entries


class LocalAi(OpenAI):
    kind = "localai"
    repetition_field = "repeat_penalty"

    @property
    def on_demand(self) -> bool:
        return True

    async def look(self, deadline: Deadline) -> Survey:
        entries = mappings(listed(await self.endpoint.json("/system", deadline), "loaded_models"))
        self.endpoint.proven = True
        backends = {label(entry.get("id")): label(entry.get("backend")) for entry in entries}
        listing = await self.description("/v1/models/capabilities", deadline, is_model_listing)
        kinds = model_entries(listing)
        if self.wanted and self.endpoint.target.probe != "auto":
            kinds = {self.wanted: {"capabilities": [self.endpoint.target.probe]}}
        elif kinds is None:
            detail = "LocalAI does not say which models can chat; set `model` and `probe`"
            raise Fault(Cause.BAD_REQUEST, detail, setting="model")
        known: dict[str, Model | None] = {}
        for name, entry in kinds.items():
            residence = Residence.READY if name in backends else Residence.ASLEEP
            # Its watchdog's idle timer cannot be seen, so assume one rather than pin the model.
            model = Model(name=name, residence=residence, expires=True)
            local = backends.get(name) != "cloud-proxy"
            known[name] = able(model, sequence(entry.get("capabilities"))) if local else None
        return askable(known, self.wanted)


def is_system(body: Any) -> bool:
    return {"backends", "loaded_models"} <= mapping(body).keys()
