"""SGLang. Its /health generates a token, so probed never asks for it."""

from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Progress, Residence
from probed.reply.fields import count, label, mapping
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline, Endpoint, json_or_none
from probed.servers.metrics import Gauges
from probed.servers.openai import DEFAULT_MODEL, OpenAI, is_model_listing, model_entries

# The other token totals move only when a request ends.
_GAUGES = Gauges(
    steps="sglang:realtime_tokens_total",
    running="sglang:num_running_reqs",
    waiting="sglang:num_queue_reqs",
    engine_label="dp_rank",
)


class Sglang(OpenAI):
    kind = "sglang"
    hang_up_is_harmless = True
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._started = False
        self._described: tuple[str, bool] | None = None  # a model, and whether it only embeds

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        paused = await self._is_paused(deadline)
        listing = await self.description("/v1/models", deadline, is_model_listing)
        self._started = True
        served, entry = next(iter((model_entries(listing) or {}).items()), (DEFAULT_MODEL, {}))
        if not self._described or self._described[0] != served:
            response = await self.endpoint.get_optional("/model_info", deadline)
            response = response or await self.endpoint.get_optional("/get_model_info", deadline)
            embeds = mapping(json_or_none(response)).get("is_generation") is False
            self._described = (served, embeds) if response else None
        model = Model(
            name=self.wanted or served,  # it answers to any name
            residence=Residence.ASLEEP if paused else Residence.READY,
            cannot_wake=paused,
            digest=label(entry.get("root")),
            embedding=bool(self._described and self._described[1]),
            context_length=count(entry.get("max_model_len")),
        )
        return Survey(models=(model,))

    async def _is_paused(self, deadline: Deadline) -> bool:
        """Whether somebody has paused the engine. Raises Fault while it is starting."""
        response = await self.endpoint.try_request("/ready", deadline)
        # A 503 with a page or a message may be a gateway's, for this route alone.
        if not response or response.status != 503 or response.body.strip():
            return False
        self.endpoint.backoff.clear("/ready")
        # /ready also fails for a server that is starting or broken, but then so does /ping.
        ping = await self.endpoint.try_request("/ping", deadline)
        if ping and ping.status == 503:
            self.endpoint.backoff.clear("/ping")
        paused = bool(ping and ping.status == 200)
        if not (paused or self._started):
            raise Fault(Cause.LOADING, "SGLang is not ready yet")
        return paused

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return await self.endpoint.read_gauges(_GAUGES, timeout_s)
