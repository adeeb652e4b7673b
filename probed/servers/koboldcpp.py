"""KoboldCpp. It lists its one text model first, and in router mode those that it could load."""

from probed.model.servers import Model, Residence
from probed.servers.adapter import listed
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import OpenAI, model_entries

NO_TEXT_MODEL = "inactive"


class KoboldCpp(OpenAI):
    kind = "koboldcpp"
    repetition_field = "rep_pen"
    _router = False

    @property
    def on_demand(self) -> bool:
        return self._router

    async def look(self, deadline: Deadline) -> Survey:
        body = await self.endpoint.json("/v1/models", deadline)
        listed(body, "data")
        self.endpoint.proven = True
        loaded, *others = model_entries(body) or [NO_TEXT_MODEL]
        self._router = bool(others)
        version = await self.version("/api/extra/version", deadline)
        if self.wanted in others:
            model = Model(name=self.wanted, residence=Residence.ASLEEP)
        elif loaded == NO_TEXT_MODEL:
            model = Model(name=self.wanted or loaded, residence=Residence.ASLEEP, paused=True)
        else:
            model = Model(name=self.wanted or loaded, digest=loaded, expires=self._router)
        return Survey(models=(model,), version=version)
