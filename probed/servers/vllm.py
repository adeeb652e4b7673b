"""vLLM."""

from probed.model import Cause, Fault
from probed.servers.adapter import listed, unknown_model
from probed.servers.base import Model, Progress, Residence, Survey
from probed.servers.endpoint import Deadline, peek
from probed.servers.fields import count, label, mapping
from probed.servers.metrics import Gauges, samples
from probed.servers.openai import OpenAI, is_model_listing, model_entries

# Both token totals stand still through a long prefill, but the cache fills with each chunk.
_GAUGES = Gauges(
    steps="vllm:generation_tokens_total",
    also=("vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    running="vllm:num_requests_running",
    waiting="vllm:num_requests_waiting",
)


class Vllm(OpenAI):
    kind = "vllm"
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    async def look(self, deadline: Deadline) -> Survey:
        body = await self.endpoint.json("/v1/models", deadline)
        listed(body, "data")
        self.endpoint.proven |= is_model_listing(body)
        entries = model_entries(body) or {}
        # There is one engine: later entries are other names for it, or its LoRA adapters.
        name = self.wanted or next(iter(entries), None)
        if name is None:
            return Survey(models=())
        if name not in entries:
            raise unknown_model(name, entries)
        model = Model(
            name=name,
            residence=Residence.ASLEEP if await self._asleep(deadline) else Residence.READY,
            digest=label(entries[name].get("root")),
            context_length=count(entries[name].get("max_model_len")),
        )
        return Survey(models=(model,), version=await self.version("/version", deadline))

    async def _asleep(self, deadline: Deadline) -> bool:
        """A request would hang a sleeping engine, or crash it."""
        answer = mapping(peek(await self.endpoint.optional("/is_sleeping", deadline)))
        if "is_sleeping" in answer:
            return answer["is_sleeping"] is True
        metrics = await self.endpoint.optional("/metrics", deadline)
        states = samples(metrics.body, ["vllm:engine_sleep_state"]) if metrics else ()
        return any(
            labels.get("sleep_state") == "awake" and not value for _, labels, value in states
        )

    def refuses_chat(self, fault: Fault) -> bool:
        # A pooling model's server has no chat route at all.
        no_route = fault.cause is Cause.NOT_FOUND and fault.detail.endswith('"Not Found"')
        return no_route or super().refuses_chat(fault)

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return await _GAUGES.scrape(self.endpoint, Deadline(timeout_s))
