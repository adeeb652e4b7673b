"""llama.cpp's llama-server, with one model or as a router."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from urllib.parse import urlencode

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import MODELS_MAX, Model, Progress, Residence
from probed.reply.fields import amount, count, label, mapping, mappings, real, sequence, string
from probed.servers.adapter import make_survey, no_probe_fits, unknown_model, wrong_kind
from probed.servers.base import Ask, ProbeKind, ProbeReply, Survey
from probed.servers.endpoint import ABSENT, OPTIONAL_S, Deadline, Endpoint, json_or_none
from probed.servers.metrics import Gauges
from probed.servers.openai import DEFAULT_MODEL, OpenAI, is_model_listing, model_entries

DRY_MULTIPLIER = 0.8  # the usual strength of llama.cpp's penalty on repeated sequences

# The token totals move only when a phase ends.
_TOKEN_TOTALS = ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total")
_GAUGES = Gauges(
    steps="llamacpp:n_decode_total",
    also=_TOKEN_TOTALS,
    running="llamacpp:requests_processing",
    waiting="llamacpp:requests_deferred",
    per_batch=True,
)
_RESIDENCES = {
    "loaded": Residence.READY,
    "loading": Residence.LOADING,
    "downloading": Residence.ASLEEP,
    "downloaded": Residence.ASLEEP,
    "sleeping": Residence.ASLEEP,
}
_EMBEDDING_FLAGS = frozenset({"--embedding", "--embeddings"})
_DOWNLOADS = frozenset({"downloading", "downloaded"})
RERANKING_FLAGS = r"\s--(rerank(ing)?|pooling[=\s]+rank)(\s|$)"

# Exit codes of a router's children.
NEVER_STARTED = 10  # some builds give it to a preset that has not run
KILLED = 1  # also that of a child which was too slow to obey an unload

SLOTS_MAX = 1024


class LlamaCpp(OpenAI):
    kind = "llamacpp"
    hang_up_is_harmless = True
    kinds_are_exact = True
    repetition_field = "repeat_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._router = False
        self._has_metrics = True
        self._metrics_failed = False  # the last request for them
        self._slot_counters: dict[str, SlotCounters] = {}  # by query, which names the model
        self._failures = ChildFailures()
        self._no_text: set[str] = set()  # children whose output is audio or the like
        self._full: set[str] = set()  # models whose last reply said that the KV cache is full
        self._reranks: tuple[str, bool] | None = None  # the model's digest, and whether it does

    @property
    def on_demand(self) -> bool:
        return self._router

    @property
    def can_unload(self) -> bool:
        return self._router

    @property
    def always_loads(self) -> bool:
        return False

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        props = {} if self._router else await self.description("/props", deadline, _describes)
        name = self.wanted or label(props.get("model_alias"))
        if not props or props.get("role") == "router":
            # A gateway may let only /v1 through, and the server behind it may be a router.
            entries = await self.listing(deadline) or {}
            self._router = props.get("role") == "router" or any(
                "value" in mapping(entry.get("status")) for entry in entries.values()
            )
            if self._router:
                version = await self.version("/props", deadline, "build_info")
                return self._routed(entries, version)
            name = name or next(iter(entries), DEFAULT_MODEL)
        elif not name:
            listing = await self.description("/v1/models", deadline, is_model_listing)
            name = next(iter(model_entries(listing) or {}), DEFAULT_MODEL)
        self._has_metrics = props.get("endpoint_metrics") is not False
        self.slots = count(props.get("total_slots"))
        digest = label(props.get("model_path"))
        model = Model(
            name=name,
            residence=Residence.ASLEEP if props.get("is_sleeping") is True else Residence.READY,
            digest=digest,
            reranks=self._reranks == (digest, True),
            context_length=count(mapping(props.get("default_generation_settings")).get("n_ctx")),
        )
        return Survey(models=(model,), version=label(props.get("build_info")))

    def _routed(self, entries: dict[str, Json], version: str) -> Survey:
        held = [_child(name, entry) for name, entry in entries.items() if _residence(entry)]
        failures = self._failures.read(entries, {model.name for model in held})
        self._no_text = {name for name, entry in entries.items() if _has_no_text(name, entry)}
        if not self.wanted:
            failed = [replace(_child(n, entries[n]), failure=why) for n, why in failures.items()]
            return make_survey(held + failed, None, version)
        for name, entry in entries.items():
            if self.wanted in (name, *sequence(entry.get("aliases"))):
                if name in self._no_text:
                    raise no_probe_fits([name])
                child = replace(_child(name, entry), failure=failures.get(name, ""))
                return make_survey(held, child, version)
        raise unknown_model(self.wanted, entries)

    def has_no_text(self, model: Model) -> bool:
        return model.name in self._no_text

    def shows_no_chat_route(self, model: Model, fault: Fault) -> bool:
        return self._router and fault.status == 501

    def chat_body(self, model: Model, ask: Ask) -> Json:
        # A cached prompt shifts the logprobs, and keeps NaN after the fault has passed.
        body = super().chat_body(model, ask) | {"cache_prompt": False}
        if ask.block_ngrams:
            body["dry_multiplier"] = DRY_MULTIPLIER
        return body

    def query(self, ask: Ask) -> str:
        return f"?autoload={str(ask.may_load).lower()}" if self._router else ""

    async def still_loaded(self, model: Model, ask: Ask, deadline: Deadline) -> Model:
        if ask.may_load:
            self._failures.loading(model.name)
        return await super().still_loaded(model, ask, deadline)

    async def chat(
        self, model: Model, ask: Ask, timeout_s: float, on_token: Callable[[], None] | None = None
    ) -> ProbeReply:
        reply = await super().chat(model, ask, timeout_s, on_token)
        self._full.discard(model.name)
        if reply.fault and (reply.fault.cause, reply.fault.status) == (Cause.OVERLOADED, 500):
            if len(self._full) >= MODELS_MAX:
                self._full.pop()
            self._full.add(model.name)
        # A reranker refuses to chat, or says nonsense.
        answered = not reply.fault or reply.fault.cause is Cause.BAD_REQUEST or bool(reply.text)
        if answered and (fault := await self._reranker_fault(model)):
            return ProbeReply(request=reply.request, total_s=reply.total_s, fault=fault)
        return reply

    async def embed(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        # Asked first: to embed, a reranker reads past the end of its buffer.
        if fault := await self._reranker_fault(model):
            return ProbeReply(request={}, total_s=0, fault=fault)
        return await super().embed(model, ask, timeout_s)

    async def _reranker_fault(self, model: Model) -> Fault | None:
        """The fault for any other probe of a reranker. No GET shows that it is one."""
        if not (self._router or (self._reranks and self._reranks[0] == model.digest)):
            # With no query it computes nothing: a reranker asks for one, and any other gives 501.
            body = {"model": model.name}
            response = await self.endpoint.try_request(
                self.rerank_path, Deadline(2 * OPTIONAL_S), body
            )
            if response and (response.status < 429 or response.status in ABSENT):
                self._reranks = model.digest, response.status == 400 and b"query" in response.body
        reranks = model.reranks or self._reranks == (model.digest, True)
        return wrong_kind(ProbeKind.CHAT, replace(model, reranks=reranks))

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        progress = await self._counters(model, timeout_s)
        if not progress or progress.running or model.name not in self._full:
            return progress
        # The other counters also rise with a decode that fails, such as the probe's own.
        counters = {
            name: value
            for name, value in progress.counters.items()
            if name in _TOKEN_TOTALS or name.endswith(".decoded")
        }
        return replace(progress, counters=counters)

    async def _counters(self, model: Model, timeout_s: float) -> Progress | None:
        if model.residence is not Residence.READY:
            return None  # both routes would wake it
        deadline = Deadline(timeout_s)
        query = "?" + urlencode({"model": model.name, "autoload": "false"}) if self._router else ""
        if not self._has_metrics:
            return await self._slots(query, deadline)
        if self._metrics_failed:
            # Both routes wait for a batch to end. Only if /slots answers is /metrics to blame.
            metrics, slots = await asyncio.gather(
                self._metrics(query, deadline), self._slots(query, deadline)
            )
            if slots and not metrics:
                self.endpoint.mark_absent("/metrics")
            return metrics or slots
        return await self._metrics(query, deadline) or await self._slots(query, deadline)

    async def _metrics(self, query: str, deadline: Deadline) -> Progress | None:
        try:
            response = await self.endpoint.get_counters(f"/metrics{query}", deadline, _GAUGES.names)
        except Fault:
            self._metrics_failed = True
            return None
        self._metrics_failed = False
        return _GAUGES.read(response.body) if response else None

    async def _slots(self, query: str, deadline: Deadline) -> Progress | None:
        if not deadline.left_s:
            return None
        try:
            body = json_or_none(await self.endpoint.get_counters(f"/slots{query}", deadline))
        except Fault:
            return None
        counters = self._slot_counters.pop(query, None) or SlotCounters()
        self._slot_counters[query] = counters
        if len(self._slot_counters) > MODELS_MAX:
            del self._slot_counters[next(iter(self._slot_counters))]
        return counters.read(body)

    async def unload(self, model: Model, timeout_s: float) -> None:
        deadline = Deadline(timeout_s)
        try:
            await self.endpoint.json("/models/unload", deadline, {"model": model.name})
        except Fault as fault:
            if "model is not running" not in fault.message:
                raise
        else:
            self._failures.unloaded(model.name)
        await self.await_unloaded(model, deadline)


def is_llamacpp_props(body: Any) -> bool:
    return {"default_generation_settings", "build_info"} <= mapping(body).keys()


def _describes(body: Any) -> bool:
    """Whether this is /props of any build, or of a router."""
    props = mapping(body)
    return "default_generation_settings" in props or props.get("role") == "router"


def _status(entry: Json) -> str:
    return string(mapping(entry.get("status")).get("value"))


def _residence(entry: Json) -> Residence | None:
    return _RESIDENCES.get(_status(entry))


def _child(name: str, entry: Json) -> Model:
    args = [label(arg) for arg in sequence(mapping(entry.get("status")).get("args"))]
    values = dict(pairwise(args))
    sleep = values.get("--sleep-idle-seconds", "")
    idle_s = amount(int(sleep)) if sleep.isdecimal() else None
    return Model(
        name=name,
        residence=_residence(entry) or Residence.ASLEEP,
        digest=values.get("--model", ""),
        # A chat model may have the flag too, and without pooling it cannot embed.
        embedding=bool(_EMBEDDING_FLAGS & set(args)) and values.get("--pooling", "none") != "none",
        reranks=bool(re.search(RERANKING_FLAGS, " ".join(args))),
        cannot_wake=_status(entry) in _DOWNLOADS,
        context_length=count(mapping(entry.get("meta")).get("n_ctx")),
        expires=bool(idle_s),
        idle_s=idle_s or None,
    )


def _has_no_text(name: str, entry: Json) -> bool:
    outputs = sequence(mapping(entry.get("architecture")).get("output_modalities"))
    if not outputs or "text" in outputs:
        return False
    child = _child(name, entry)
    return not (child.embedding or child.reranks)


class ChildFailures:
    """Which children of a router have crashed. Its `failed` flag is set for unloaded ones too."""

    def __init__(self) -> None:
        self._held: set[str] = set()  # at the last survey
        self._unloaded: set[str] = set()  # on purpose, and not held since

    def unloaded(self, name: str) -> None:
        self._unloaded.add(name)

    def loading(self, name: str) -> None:
        self._unloaded.discard(name)

    def read(self, entries: dict[str, Json], held: set[str]) -> dict[str, str]:
        """A sentence for each child that has failed, by name."""
        self._unloaded -= held - self._held
        made_room = self._held - held if held - self._held else set()
        self._held = held
        failures = {}
        for name, entry in entries.items():
            status = mapping(entry.get("status"))
            code = real(status.get("exit_code", ""))
            if name in made_room and code == KILLED:
                self._unloaded.add(name)
            if name in held or not _failed(entry) or code == NEVER_STARTED:
                continue
            if name not in self._unloaded:
                how = "" if code is None else f" with exit code {code:.0f}"
                failures[name] = f"the router says that the model's process failed{how}"
        self._unloaded &= {name for name in entries if name in held or _failed(entries[name])}
        return failures


def _failed(entry: Json) -> bool:
    return mapping(entry.get("status")).get("failed") is True


@dataclass(frozen=True, slots=True)
class _SlotReading:
    task: float
    prompt: float
    decoded: float
    running: bool
    finished: bool  # idle, and its reply was not broken off


class SlotCounters:
    """Progress from /slots, whose counts begin again with each task.

    It counts only tasks that did work, since a hung server's task ids also rise, with retries.
    """

    def __init__(self) -> None:
        self._slots: list[_SlotReading] = []
        self._tasks = 0

    def read(self, body: Any) -> Progress | None:
        slots = [_slot(entry) for entry in mappings(body)[:SLOTS_MAX]]
        if not slots:
            return None
        self._tasks += sum(map(_new_task_worked, self._slots, slots))
        self._slots = slots
        counters: dict[str, float] = {"tasks": self._tasks}
        for index, slot in enumerate(slots):
            counters[f"slot{index}.prompt"] = slot.prompt
            counters[f"slot{index}.decoded"] = slot.decoded
        return Progress(counters, sum(slot.running for slot in slots), per_batch=True)


def _new_task_worked(old: _SlotReading, new: _SlotReading) -> bool:
    # A task that has done nothing shows zero, or the counts that the one before it left.
    counted = new.prompt not in {0, old.prompt} or new.decoded not in {0, old.decoded}
    return new.task != old.task and (counted or new.finished)


def _slot(entry: Json) -> _SlotReading:
    token = entry.get("next_token")
    token = next(iter(mappings(token)), mapping(token))  # an object in older builds
    decoded = amount(token.get("n_decoded")) or 0
    running = entry.get("is_processing") is True or entry.get("state") == 1  # ik_llama.cpp
    return _SlotReading(
        task=amount(entry.get("id_task")) or 0,
        prompt=amount(entry.get("n_prompt_tokens_processed")) or 0,
        decoded=decoded,
        running=running,
        finished=not running and decoded > 0 and token.get("has_next_token") is not True,
    )
