"""vLLM, and LMDeploy, which lists its models and sleeps in the same way."""

import time
from contextlib import suppress

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Progress, Residence
from probed.reply.fields import count, label, mapping
from probed.servers.adapter import required_list, unknown_model
from probed.servers.base import ProbeReply, Survey
from probed.servers.endpoint import ABSENT, Deadline, Endpoint, json_or_none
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
_SLEEP_STATE = "vllm:engine_sleep_state"
_CORRUPTED = "vllm:corrupted_requests_total"  # only with VLLM_COMPUTE_NANS_IN_LOGITS=1
CORRUPTED_S = 60  # between readings of /metrics for this count alone
_CHECKPOINT = "/checkpoint/status"
_CHECKPOINT_PAUSES = frozenset({"preparing", "prepared", "resuming"})


class Vllm(OpenAI):
    kind = "vllm"
    hang_up_is_harmless = True
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._listing: Json = {}
        self._asleep = False
        self._checkpoint = ""  # its state, where the server has the route
        self._aborted = False  # a reply was, and none has been whole since
        self._corrupted: int | None = None
        self._metrics_due = float("-inf")

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        entries = await self._entries(deadline)
        # There is one engine: later entries are other names for it, or its LoRA adapters.
        name = self.wanted or next(iter(entries or {}), None)
        if name is None:
            return Survey(models=())
        if entries is not None and name not in entries:
            raise unknown_model(name, entries)
        entry = (entries or {}).get(name, {})
        paused = await self._is_paused(deadline)
        if time.monotonic() >= self._metrics_due:
            await self._read_metrics(deadline)
        model = Model(
            name=name,
            residence=Residence.ASLEEP if paused else Residence.READY,
            cannot_wake=paused,
            digest=label(entry.get("root")),
            context_length=count(entry.get("max_model_len")),
            failure="its checkpoint failed" if self._checkpoint == "failed" else "",
            corrupted=self._corrupted,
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

    async def _is_paused(self, deadline: Deadline) -> bool:
        """A request would hang such an engine, or crash it. If no route tells, nothing changed."""
        if (asleep := await self._says("is_sleeping", deadline)) is None:
            asleep = await self._read_metrics(deadline)
        else:
            asleep = asleep or bool(await self._says("is_paused", deadline))
        self._asleep = self._asleep if asleep is None else asleep
        await self._read_checkpoint(deadline)
        return self._checkpoint in _CHECKPOINT_PAUSES or (
            self._asleep and self._checkpoint != "failed"
        )

    async def _says(self, flag: str, deadline: Deadline) -> bool | None:
        answer = mapping(json_or_none(await self.endpoint.get_optional(f"/{flag}", deadline)))
        return answer[flag] is True if flag in answer else None

    async def _read_metrics(self, deadline: Deadline) -> bool | None:
        """Note the count of corrupted requests, and return whether the engine sleeps."""
        self._metrics_due = time.monotonic() + CORRUPTED_S
        names = _SLEEP_STATE, _CORRUPTED
        response = await self.endpoint.get_optional("/metrics", deadline, names)
        series = list(samples(response.body, names)) if response else []
        counts = [int(value) for name, _, value in series if name == _CORRUPTED]
        self._corrupted = sum(counts) if counts else None
        awake = [value for _, labels, value in series if labels.get("sleep_state") == "awake"]
        return not all(awake) if awake else None

    async def _read_checkpoint(self, deadline: Deadline) -> None:
        """The route answers 503 while the server runs as usual, so only its body tells."""
        if self.endpoint.is_absent(_CHECKPOINT):
            return
        response = await self.endpoint.try_request(_CHECKPOINT, deadline)
        if response and response.status in ABSENT:
            self.endpoint.mark_absent(_CHECKPOINT)
        self._checkpoint = ""
        with suppress(Fault):
            self._checkpoint = label(mapping(response and response.json()).get("state"))
        if self._checkpoint:
            self.endpoint.backoff.clear(_CHECKPOINT)

    async def paused_during(self, reply: ProbeReply, timeout_s: float) -> bool:
        if (fault := reply.fault) is None:
            self._aborted = False
            return False
        if fault.status == 503 and "paused" in fault.message.lower():
            return True
        # A pause aborts replies, and may be over or not yet shown. But it does not abort them all.
        if reply.finish_reason == "abort" and not self._aborted:
            self._aborted = True
            return True
        # The engine answers these only between steps, so long steps may have put them off.
        for path in ("/is_sleeping", "/is_paused", _CHECKPOINT):
            self.endpoint.backoff.clear(path)
        return await self._is_paused(Deadline(timeout_s))

    def refuses_chat(self, fault: Fault) -> bool:
        # A pooling model's server has no chat route at all.
        no_route = fault.cause is Cause.NOT_FOUND and fault.message == "Not Found"
        return no_route or super().refuses_chat(fault)

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return await self.endpoint.read_gauges(_GAUGES, timeout_s)


class LmDeploy(Vllm):
    kind = "lmdeploy"

    async def _read_checkpoint(self, deadline: Deadline) -> None:
        """It has no checkpoints."""

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return None
