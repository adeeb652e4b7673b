"""SGLang. Its /health generates a token, so probed never asks for it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault
from probed.model.servers import Model, Progress, Residence
from probed.reply.fields import count, label, mapping, mappings, real, sequence
from probed.servers.base import Ask, ProbeKind, ProbeReply, Survey
from probed.servers.endpoint import Deadline, Endpoint, json_or_none
from probed.servers.metrics import SERIES_MAX, Gauges, samples
from probed.servers.openai import DEFAULT_MODEL, OpenAI, is_model_listing, model_entries

# The scheduler counts its tokens before the detokenizer, which can hang alone. These come after it.
_OUTPUTS = ("sglang:time_to_first_token_seconds_count", "sglang:inter_token_latency_seconds_count")
UNREPORTED_TOKENS_MAX = 500  # of one reply; an unstreamed one reports about every 50
# The other token totals move only when a request ends.
_GAUGES = Gauges(
    steps="sglang:realtime_tokens_total",
    also=_OUTPUTS,
    running="sglang:num_running_reqs",
    waiting="sglang:num_queue_reqs",
    engine_label="dp_rank",
    part_label="priority",
)


@dataclass(frozen=True, slots=True)
class _Totals:
    outputs: float
    prefilled: float
    decoded: float
    running: int  # the most at once, since `outputs` last changed


class Sglang(OpenAI):
    kind = "sglang"
    hang_up_is_harmless = True
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._started = False  # it has been ready, or has answered
        self._paused = False  # it was seen paused, and has not been ready or answered since
        self._unready = False  # /ready and /ping both fail
        self._at_last_output: _Totals | None = None
        self._described: tuple[str, bool] | None = None  # a model, and whether it only embeds

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        paused = await self._is_paused(deadline)
        listing = await self.description("/v1/models", deadline, is_model_listing)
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
        """Whether somebody is known to have paused the engine."""
        paused = self._unready = False
        if await self._status("/ready", deadline) == 503:
            # Both fail while it starts, and after anybody's /health has timed out. It may be
            # serving all the same, or paused, so only a probe can tell.
            ping = await self._status("/ping", deadline)
            paused, self._unready = ping == 200, ping == 503
        if not self._unready:
            self._started, self._paused = True, paused
        return paused

    async def _status(self, path: str, deadline: Deadline) -> int | None:
        response = await self.endpoint.try_request(path, deadline)
        # A 503 with a page or a message may be a gateway's, for this route alone.
        if not response or (response.status == 503 and response.body.strip()):
            return None
        if response.status == 503:
            self.endpoint.backoff.clear(path)
        return response.status

    async def send(
        self,
        kind: ProbeKind,
        model: Model,
        ask: Ask,
        timeout_s: float,
        on_token: Callable[[], None] | None = None,
    ) -> ProbeReply:
        reply = await super().send(kind, model, ask, timeout_s, on_token)
        if reply.first_token_s is not None:
            self._started, self._paused = True, False
        elif reply.fault and reply.fault.cause in SILENCE and self._unready and not self._started:
            return replace(reply, fault=Fault(Cause.LOADING, "SGLang is not ready yet"))
        return reply

    async def paused_during(self, reply: ProbeReply, timeout_s: float) -> bool:
        if reply.fault is None:
            return False
        await self._is_paused(Deadline(timeout_s))
        return self._paused

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        deadline = Deadline(timeout_s)
        with suppress(Fault):
            response = await self.endpoint.get_counters("/metrics", deadline, _GAUGES.names)
            if response and (progress := _GAUGES.read(response.body)):
                return self._if_replies_come_out(progress, response.body, model)
            return _loads(json_or_none(await self.endpoint.get_counters("/v1/loads", deadline)))
        return None

    def _if_replies_come_out(self, progress: Progress, metrics: bytes, model: Model) -> Progress:
        """Leave out the counters once the scheduler has done more than can be without output."""
        if progress.counters.keys().isdisjoint(_OUTPUTS):
            return replace(progress, before_output=True)
        series = samples(metrics, [_GAUGES.steps])
        decoded = sum(value for _, labels, value in series if labels.get("mode") == "decode")
        outputs = sum(progress.counters.get(name, 0) for name in _OUTPUTS)
        now = _Totals(
            outputs, progress.counters[_GAUGES.steps] - decoded, decoded, progress.running or 0
        )
        then = self._at_last_output
        if then is None or then.outputs != now.outputs:
            then = now
        then = self._at_last_output = replace(then, running=max(then.running, now.running))
        requests = then.running + 2  # the gauge lags, and leaves out a prompt that is being read
        lost = (
            now.decoded - then.decoded > requests * UNREPORTED_TOKENS_MAX
            or now.prefilled - then.prefilled > requests * (model.context_length or inf)
        )
        return replace(progress, counters={}, engines={}) if lost else progress


def _loads(body: Any) -> Progress | None:
    """The scheduler's counters in /v1/loads, which needs no `--enable-metrics`."""
    entries = list(mappings(mapping(body).get("loads")))[:SERIES_MAX]
    ranks = {str(count(entry.get("dp_rank"))): _load(entry) for entry in entries}
    # Older versions give no totals, and standing still would prove nothing.
    if not any("total_prefill_uncached_tokens" in entry for entry in entries):
        return None
    each = list(ranks.values())
    return Progress(
        {name: sum(rank.counters[name] for rank in each) for name in each[0].counters},
        running=sum(rank.running or 0 for rank in each),
        waiting=sum(rank.waiting for rank in each),
        before_output=True,
        engines=ranks if len(ranks) > 1 else {},
    )


def _load(entry: Json) -> Progress:
    decode_steps = real(next(iter(sequence(entry.get("decode_moments"))), 0)) or 0
    return Progress(
        {
            "prefill_steps": count(entry.get("total_prefill_steps")) or 0,
            "prefill_tokens": count(entry.get("total_prefill_uncached_tokens")) or 0,
            "decode_steps": decode_steps if 0 < decode_steps < inf else 0,
        },
        running=count(entry.get("num_running_reqs")) or 0,
        waiting=count(entry.get("num_waiting_reqs")) or 0,
        before_output=True,
    )
