"""vLLM, and LMDeploy, which lists its models and sleeps in the same way."""

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Progress, Residence
from probed.reply.fields import count, label, mapping
from probed.servers.adapter import required_list, unknown_model
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline, Endpoint, json_or_none
from probed.servers.metrics import Gauges, samples
from probed.servers.openai import OpenAI, is_model_listing, model_entries

# Both token totals stand still through a long prefill, but the cache fills with each chunk.
_GAUGES = Gauges(
    steps="vllm:generation_tokens_total",
    also=("vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    running="vllm:num_requests_running",
    waiting="vllm:num_requests_waiting",
    between_steps=True,
    engine_label="engine",
)
_SLEEP_SERIES = ("vllm:engine_sleep_state",)


class Vllm(OpenAI):
    kind = "vllm"
    hang_up_is_harmless = True
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._listing: Json = {}
        self._asleep = False

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        entries = await self._entries(deadline)
        # There is one engine: later entries are other names for it, or its LoRA adapters.
        name = self.wanted or next(iter(entries or {}), None)
        if name is None:
            return Survey(models=())
        if entries is not None and name not in entries:
            raise unknown_model(name, entries)
        entry = (entries or {}).get(name, {})
        if (asleep := await self._sleep_state(deadline)) is not None:
            self._asleep = asleep
        model = Model(
            name=name,
            residence=Residence.ASLEEP if self._asleep else Residence.READY,
            cannot_wake=self._asleep,
            digest=label(entry.get("root")),
            context_length=count(entry.get("max_model_len")),
        )
        return Survey(models=(model,), version=await self.version("/version", deadline))

    async def _entries(self, deadline: Deadline) -> dict[str, Json] | None:
        if self.wanted or model_entries(self._listing):
            body = await self.description("/v1/models", deadline, is_model_listing)
        else:  # a chat needs the model's name
            body = await self.endpoint.json("/v1/models", deadline)
            required_list(body, "data")
            self.endpoint.identified |= is_model_listing(body)
        self._listing = body or self._listing
        return model_entries(self._listing)

    async def _sleep_state(self, deadline: Deadline) -> bool | None:
        """None if no route tells. A request would hang a sleeping engine, or crash it."""
        answer = mapping(json_or_none(await self.endpoint.get_optional("/is_sleeping", deadline)))
        if "is_sleeping" in answer:
            return answer["is_sleeping"] is True or await self._is_paused(deadline)
        metrics = await self.endpoint.get_optional("/metrics", deadline, _SLEEP_SERIES)
        states = samples(metrics.body, _SLEEP_SERIES) if metrics else ()
        awake = [value for _, labels, value in states if labels.get("sleep_state") == "awake"]
        return not all(awake) if awake else None

    async def _is_paused(self, deadline: Deadline) -> bool:
        answer = mapping(json_or_none(await self.endpoint.get_optional("/is_paused", deadline)))
        return answer.get("is_paused") is True

    def refuses_chat(self, fault: Fault) -> bool:
        # A pooling model's server has no chat route at all.
        no_route = fault.cause is Cause.NOT_FOUND and fault.message == "Not Found"
        return no_route or super().refuses_chat(fault)

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return await self.endpoint.read_gauges(_GAUGES, timeout_s)


class LmDeploy(Vllm):
    kind = "lmdeploy"

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return None
