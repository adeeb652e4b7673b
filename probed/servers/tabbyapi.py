"""TabbyAPI. Its list of models shows an admin every folder, so probed asks for the loaded one."""

from typing import Any

from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.reply.fields import count, label, mapping
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import UNNAMED, OpenAI

_NOTHING_LOADED = "models are currently loaded"


class TabbyApi(OpenAI):
    kind = "tabbyapi"
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    @property
    def loads_unasked(self) -> bool:
        return True  # with `inline_model_loading`

    async def look(self, deadline: Deadline) -> Survey:
        model = (
            await self._loaded("/v1/model", deadline, embedding=False)
            or await self._loaded("/v1/model/embedding", deadline, embedding=True)
            or Model(name=self.wanted or UNNAMED, residence=Residence.ASLEEP, paused=True)
        )
        self.endpoint.proven = True
        return Survey(models=(model,))

    async def _loaded(self, path: str, deadline: Deadline, *, embedding: bool) -> Model | None:
        """Under its own name whatever `model` says, since any other may swap it out."""
        try:
            card = mapping(await self.endpoint.json(path, deadline))
        except Fault as fault:
            if _NOTHING_LOADED in fault.message or (embedding and fault.status == 404):
                return None
            raise
        if not (name := label(card.get("id"))):
            raise Fault(Cause.NOT_A_MODEL_SERVER, "the model's name is missing; check `server`")
        context_length = count(mapping(card.get("parameters")).get("max_seq_len"))
        return Model(name=name, embedding=embedding, context_length=context_length)


def is_service_info(body: Any) -> bool:
    return mapping(mapping(body).get("software")).get("name") == "TabbyAPI"
