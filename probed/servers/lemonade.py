"""Lemonade. Its copy of Ollama's routes hides each model's kind and idle timer."""

from dataclasses import replace
from typing import Any

from probed.model import Json
from probed.model.servers import Model, Residence
from probed.reply.fields import count, label, mapping, mappings, sequence
from probed.servers.abilities import able, askable
from probed.servers.adapter import listed
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import OpenAI

# In any other state, a request would bring the model back.
_RESIDENCES = {"ready": Residence.READY, "in_use": Residence.READY, "loading": Residence.LOADING}


class Lemonade(OpenAI):
    kind = "lemonade"
    rerank_path = "/v1/reranking"
    repetition_field = "repeat_penalty"

    @property
    def on_demand(self) -> bool:
        return True

    @property
    def can_unload(self) -> bool:
        return True

    async def look(self, deadline: Deadline) -> Survey:
        health = await self.endpoint.json("/v1/health", deadline)
        entries = mappings(listed(health, "all_models_loaded"))
        self.endpoint.proven = True
        known = {name: _loaded(name, e) for e in entries if (name := label(e.get("model_name")))}
        if self.wanted and self.wanted not in known:
            installed = await self.listing(deadline) or {}
            known = {name: _installed(name, entry) for name, entry in installed.items()} | known
        return askable(known, self.wanted, label(health.get("version")))

    async def unload(self, model: Model, timeout_s: float) -> None:
        deadline = Deadline(timeout_s)
        await self.endpoint.json("/v1/unload", deadline, {"model_name": model.name})
        await self.await_unloaded(model, deadline)


def is_health(body: Any) -> bool:
    return "all_models_loaded" in mapping(body)


def _loaded(name: str, entry: Json) -> Model | None:
    last_use = count(entry.get("last_use"))
    model = Model(
        name=name,
        residence=_RESIDENCES.get(label(entry.get("status")) or "ready", Residence.ASLEEP),
        digest=label(entry.get("checkpoint")),
        context_length=count(mapping(entry.get("recipe_options")).get("ctx_size")),
        expires=entry.get("pinned") is not True,  # `auto_evict` cannot be seen
        use_mark=None if last_use is None else str(last_use),
        in_use=entry.get("is_busy") is True,
    )
    return None if entry.get("recipe") == "cloud" else able(model, [entry.get("type")])


def _installed(name: str, entry: Json) -> Model | None:
    if entry.get("recipe") == "cloud":
        return None
    model = Model(name=name, residence=Residence.ASLEEP, expires=True)
    # Without a label, its kind shows only once somebody else has loaded it.
    return able(model, sequence(entry.get("labels"))) or replace(model, paused=True)
