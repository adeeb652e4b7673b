"""LM Studio."""

from collections.abc import Iterator
from typing import Any

from probed.model import Json
from probed.model.servers import Model, Residence
from probed.reply.fields import amount, count, label, mapping, mappings
from probed.servers.adapter import make_survey, required_list, unknown_model
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline, Endpoint, json_or_none
from probed.servers.openai import OpenAI, is_model_listing

DEFAULT_TTL_S = 3600.0  # of a model that was loaded on demand


class LmStudio(OpenAI):
    kind = "lmstudio"
    on_demand = True
    repetition_field = "repeat_penalty"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._has_v1 = True

    @property
    def can_unload(self) -> bool:
        return self._has_v1

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        known = await self._known(deadline)
        held = [model for _, model in known if model.residence is not Residence.ASLEEP]
        if not self.wanted:
            return make_survey(held, None)
        for key, model in known:
            if self.wanted.lower() in {key.lower(), model.name.lower()}:
                return make_survey(held, model)
        raise unknown_model(self.wanted, (key for key, _ in known))

    async def _known(self, deadline: Deadline) -> list[tuple[str, Model]]:
        """Each loaded instance and each idle model, with the key of its weights."""
        if self._has_v1:
            response = await self.endpoint.get("/api/v1/models", deadline)
            if response.status not in {200, 404}:
                raise self.endpoint.fault(response)
            if is_v1_listing(body := json_or_none(response)):
                self.endpoint.identified = True
                return [pair for entry in mappings(body["models"]) for pair in _from_v1(entry)]
        body = await self.endpoint.json("/api/v0/models", deadline)
        entries = required_list(body, "data")
        self.endpoint.identified |= is_model_listing(body)
        self._has_v1 = False
        return [(model.name, model) for model in map(_from_v0, mappings(entries)) if model.name]

    async def unload(self, model: Model, timeout_s: float) -> None:
        deadline = Deadline(timeout_s)
        await self.endpoint.json("/api/v1/models/unload", deadline, {"instance_id": model.name})
        await self.await_unloaded(model, deadline)


def is_v1_listing(body: Any) -> bool:
    models = mapping(body).get("models")
    return isinstance(models, list) and all("loaded_instances" in m for m in mappings(models))


def is_v0_listing(body: Any) -> bool:
    entries = mappings(mapping(body).get("data"))
    return bool(entries) and all("state" in entry for entry in entries)


def _from_v1(entry: Json) -> Iterator[tuple[str, Model]]:
    key = label(entry.get("key"))
    instances = mappings(entry.get("loaded_instances"))
    for instance in (instances or [{}]) if key else ():
        yield (
            key,
            Model(
                name=label(instance.get("id")) or key,
                residence=Residence.READY if instances else Residence.ASLEEP,
                digest=label(mapping(entry.get("quantization")).get("name")),
                embedding=entry.get("type") == "embedding",
                context_length=count(mapping(instance.get("config")).get("context_length")),
                # A listing need not show the timer, so assume one rather than pin the model.
                expires=True,
                idle_s=max(amount(instance.get("remaining_ttl_seconds")) or 0, DEFAULT_TTL_S),
            ),
        )


def _from_v0(entry: Json) -> Model:
    residences = {"loaded": Residence.READY, "loading": Residence.LOADING}
    return Model(
        name=label(entry.get("id")),
        residence=residences.get(label(entry.get("state")), Residence.ASLEEP),
        digest=label(entry.get("quantization")),
        embedding=entry.get("type") == "embeddings",
        context_length=count(entry.get("loaded_context_length")),
        expires=True,
        idle_s=DEFAULT_TTL_S,
    )
