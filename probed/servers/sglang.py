"""SGLang. Its /health generates a token, so probed never asks for it."""

from probed.model import Cause, Fault
from probed.servers.base import Model, Progress, Survey
from probed.servers.endpoint import Deadline, Endpoint, peek
from probed.servers.fields import count, label, mapping
from probed.servers.metrics import Gauges
from probed.servers.openai import UNNAMED, OpenAI

# The other token totals move only when a request ends.
_GAUGES = Gauges(
    steps="sglang:realtime_tokens_total",
    running="sglang:num_running_reqs",
    waiting="sglang:num_queue_reqs",
)


class Sglang(OpenAI):
    kind = "sglang"
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._started = False
        self._described: tuple[str, bool] | None = None  # a model, and whether it only embeds

    async def look(self, deadline: Deadline) -> Survey:
        if not self._started and (await self.endpoint.get("/ready", deadline)).status == 503:
            raise Fault(Cause.LOADING, "SGLang is not ready yet")
        entries = await self.listing(deadline) or {}
        self._started = True
        served, entry = next(iter(entries.items()), (UNNAMED, {}))
        if not self._described or self._described[0] != served:
            response = await self.endpoint.optional("/model_info", deadline)
            response = response or await self.endpoint.optional("/get_model_info", deadline)
            self._described = served, mapping(peek(response)).get("is_generation") is False
        model = Model(
            name=self.wanted or served,  # it answers to any name
            digest=label(entry.get("root")),
            embedding=self._described[1],
            context_length=count(entry.get("max_model_len")),
        )
        return Survey(models=(model,))

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return await _GAUGES.scrape(self.endpoint, Deadline(timeout_s))
