"""llama-swap. A request through it swaps its model in and resets `ttl`, so probed bypasses it."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from urllib.parse import quote, urlsplit
from weakref import WeakKeyDictionary

from probed.config.settings import Target
from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault
from probed.model.servers import MODELS_MAX, Model, Progress, Residence
from probed.reply.fields import amount, label, mapping, mappings, string
from probed.servers.adapter import (
    lacks_route,
    make_survey,
    required_list,
    unknown_model,
    unloaded_fault,
)
from probed.servers.base import Ask, ProbeKind, ProbeReply, Server, Survey
from probed.servers.endpoint import OPTIONAL_S, Deadline, Endpoint
from probed.servers.llamacpp import RERANKING_FLAGS
from probed.servers.openai import OpenAI
from probed.servers.others import WouldInterrupt
from probed.transport import Transport

Recognise = Callable[[Endpoint, Deadline], Awaitable[Server]]

LIMITER_S = 2.0  # it refuses at once
_RESIDENCES = {"ready": Residence.READY, "starting": Residence.LOADING}

# These have a chat route, so a 404 for one of their models comes from something in between.
_CHAT_PROGRAMS = r"llama[-_]server|vllm|sglang|koboldcpp|tabbyapi|lmdeploy"

TTL_SLACK_S = 3.0  # llama-swap looks at its timers once a second

# When probed last reset each `ttl`, by URL and model. Targets share it, or each would take the
# other's check for a user, and together they would keep the model loaded.
_RESETS: WeakKeyDictionary[Transport, dict[tuple[str, str], float]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class _Upstream:
    """The server that runs one model, reached directly."""

    url: str
    server: Server
    model: Model  # under that server's name for it


class LlamaSwap(OpenAI):
    kind = "llama-swap"
    on_demand = True
    can_unload = True
    hang_up_is_harmless = True
    kinds_are_exact = True
    repetition_field = "repeat_penalty"
    takes_template_kwargs = True

    def __init__(self, endpoint: Endpoint, recognise: Recognise) -> None:
        super().__init__(endpoint)
        self._recognise = recognise
        self._upstreams: dict[str, _Upstream] = {}
        self._limiter = LimiterChecks(endpoint)
        self._chat_programs: set[str] = set()  # the models that one of those runs
        self._wanted_ran = False
        self._aliased = ""  # the model of which `model` is an alias
        self._needs_key = False  # an upstream has refused a request for lack of it

    def can_hang_up(self, model: Model) -> bool:
        up = self._upstreams.get(model.name)
        return up is None or up.server.can_hang_up(up.model)

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        running = await self._running(deadline)
        held = [_model(name, entry) for name, entry in running.items()]
        self._limiter.update(held)
        self._chat_programs = {
            name
            for name, e in running.items()
            if re.search(_CHAT_PROGRAMS, string(e.get("cmd")).lower())
        }
        wanted = await self._named(self.wanted, held, deadline) if self.wanted else None
        survey = make_survey(held, wanted)
        ready = [m.name for m in survey.models if m.residence is Residence.READY]
        part = deadline.part(OPTIONAL_S)
        found = await asyncio.gather(
            *(self._connect_upstream(name, running[name], part) for name in ready)
        )
        self._upstreams = {name: up for name, up in zip(ready, found, strict=True) if up}
        models = tuple(
            replace(up.model, name=m.name, upstream=up.url)
            if (up := self._upstreams.get(m.name))
            else m
            for m in survey.models
        )
        return replace(survey, models=models)

    async def _running(self, deadline: Deadline) -> dict[str, Json]:
        entries = mappings(required_list(await self.endpoint.json("/running", deadline), "running"))
        self.endpoint.identified = True
        named = ((label(entry.get("model")), entry) for entry in entries[: 2 * MODELS_MAX])
        return {name: e for name, e in named if name and label(e.get("state")) in _RESIDENCES}

    async def _named(self, wanted: str, held: list[Model], deadline: Deadline) -> Model:
        running = {model.name: model for model in held}
        if wanted in running:
            self._wanted_ran = True  # which is the only sign of an `unlisted` model
            return running[wanted]
        if not self._wanted_ran and (entries := await self.optional_listing(deadline)) is not None:
            if wanted not in entries:
                raise unknown_model(wanted, entries)
            meta = mapping(mapping(entries[wanted].get("meta")).get("llamaswap"))
            self._aliased = label(meta.get("modelID"))
        name = self._aliased or wanted
        return running.get(name) or Model(name=name, residence=Residence.ASLEEP)

    async def _connect_upstream(
        self, name: str, entry: Json, deadline: Deadline
    ) -> _Upstream | None:
        """Connect to a model's own server. None if it can be asked only through llama-swap."""
        url = direct_url(self.endpoint.target.url, label(entry.get("proxy")))
        if url is None or self._needs_key:
            return None
        known = self._upstreams.get(name)
        known = known if known and known.url == url else None
        if not known and not self.endpoint.backoff.due(url):
            return None
        # The key is for llama-swap, and goes nowhere else.
        target = Target(name=name, url=url, ca_file=self.endpoint.target.ca_file)
        endpoint = Endpoint(target, self.endpoint.transport)
        try:
            server = known.server if known else await self._recognise(endpoint, deadline)
            if isinstance(server, LlamaSwap) or not (known or endpoint.identified):
                return None
            server.note_command_lines([string(entry.get("cmd"))])
            models = (await server.survey(deadline.left_s)).models
        except WouldInterrupt:
            raise  # a request through llama-swap would do the same harm
        except Fault as fault:
            if fault.cause not in SILENCE:
                return None
            self.endpoint.backoff.failed(url)
            return known
        self.endpoint.backoff.clear(url)
        if server.on_demand or len(models) != 1:
            return None
        return _Upstream(url, server, models[0])

    def shows_no_chat_route(self, model: Model, fault: Fault) -> bool:
        return lacks_route(fault) and (fault.status == 501 or model.name not in self._chat_programs)

    def chat_body(self, model: Model, ask: Ask) -> Json:
        return super().chat_body(model, ask) | {"cache_prompt": False}  # as for llama.cpp

    async def chat(
        self, model: Model, ask: Ask, timeout_s: float, on_token: Callable[[], None] | None = None
    ) -> ProbeReply:
        deadline = Deadline(timeout_s)
        if reply := await self._send_direct(
            ProbeKind.CHAT, self.chat_path, model, ask, deadline, on_token
        ):
            return reply
        reply = await super().chat(model, ask, deadline.left_s, on_token)
        # `sendLoadingState` streams a progress bar as if it were reasoning.
        return replace(reply, reasoning="") if ask.may_load and reply.text else reply

    async def embed(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        deadline = Deadline(timeout_s)
        reply = await self._send_direct(ProbeKind.EMBEDDINGS, self.embed_path, model, ask, deadline)
        return reply or await super().embed(model, ask, deadline.left_s)

    async def rerank(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        deadline = Deadline(timeout_s)
        reply = await self._send_direct(ProbeKind.RERANK, self.rerank_path, model, ask, deadline)
        return reply or await super().rerank(model, ask, deadline.left_s)

    async def _send_direct(
        self,
        kind: ProbeKind,
        path: str,
        model: Model,
        ask: Ask,
        deadline: Deadline,
        on_token: Callable[[], None] | None = None,
    ) -> ProbeReply | None:
        """The upstream's reply, or None if the request must go through llama-swap after all."""
        if ask.may_load or not (up := self._upstreams.get(model.name)):
            return None
        reply = await up.server.send(kind, up.model, ask, deadline.left_s, on_token)
        if reply.fault is None:
            whole = reply.vector or (reply.finish_reason and (reply.text or reply.reasoning))
            # The text stays, so that a refusal cannot hide garbage.
            return replace(reply, fault=await self._limiter_fault(model, path)) if whole else reply
        if reply.fault.cause in SILENCE:
            return reply
        if reply.fault.cause is Cause.AUTH:
            self._needs_key, self._upstreams = True, {}
            return None
        # llama-swap does not know of a direct request, and may have stopped the model under it.
        with suppress(Fault):
            if model.name not in await self._running(Deadline(OPTIONAL_S)):
                return ProbeReply(
                    request=reply.request, total_s=reply.total_s, fault=unloaded_fault(model)
                )
        return reply

    async def _limiter_fault(self, model: Model, path: str) -> Fault | None:
        """Check for the 429 that users get from llama-swap, which a direct request never meets."""
        if not self._limiter.due(model.name):
            return None
        fault = None
        with suppress(Fault):
            running = await self._running(Deadline(LIMITER_S))
            if model.name not in running or any(e["state"] != "ready" for e in running.values()):
                return None  # a request would load it, or swap it back in
            # With no messages and no input, the upstream rejects it before any computing.
            body = {"model": model.name, "max_tokens": 1}
            response = await self.endpoint.post(path, Deadline(LIMITER_S), body)
            if response.status == 429:
                refusal = self.endpoint.fault(response).detail
                detail = f"the model answers, but llama-swap turns requests away: {refusal}"
                fault = Fault(Cause.OVERLOADED, detail, status=429)
        self._limiter.asked(model.name, refused=fault is not None)
        return fault

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        up = self._upstreams.get(model.name)
        progress = await up.server.progress(up.model, timeout_s) if up else None
        if progress and progress.running == 0 and self._limiter.refuses(model.name):
            # No user gets through, so only probed's direct requests have raised them.
            return replace(progress, counters={}, engines={})
        return progress

    async def unload(self, model: Model, timeout_s: float) -> None:
        deadline = Deadline(timeout_s)
        if {".", "..", ""} & set(model.name.split("/")):
            # The path would collapse into another, such as the one that unloads every model.
            raise Fault(Cause.BAD_REQUEST, "the model's name cannot stand in a URL")
        response = await self.endpoint.post(f"/api/models/unload/{quote(model.name)}", deadline, {})
        if response.status != 200:
            raise self.endpoint.fault(response)
        await self.await_unloaded(model, deadline)


def direct_url(own_url: str, proxy_url: str) -> str | None:
    """`proxy_url`, if it is a plain address on the host that the operator named."""
    try:
        own, proxy = urlsplit(own_url), urlsplit(proxy_url)
        host, port = proxy.hostname, proxy.port
    except ValueError:
        return None
    if proxy.scheme not in {"http", "https"} or not host or not port or proxy.path.strip("/"):
        return None
    if host != own.hostname and not (_loopback(host) and _loopback(own.hostname or "")):
        return None
    return f"{proxy.scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _model(name: str, entry: Json) -> Model:
    ttl_s = amount(entry.get("ttl"))
    return Model(
        name=name,
        residence=_RESIDENCES[entry["state"]],
        reranks=bool(re.search(RERANKING_FLAGS, string(entry.get("cmd")))),
        expires=ttl_s != 0,  # older versions do not show `ttl`, so there may be one
        idle_s=ttl_s or None,
    )


@dataclass(slots=True)
class _Ready:
    model: Model  # with llama-swap's timer, not the upstream's
    since: float
    just_used: bool  # somebody has loaded it since the survey before
    checked: bool = False  # since the last survey
    refused: bool = False


class LimiterChecks:
    """When to test the concurrency limit. A request that passes it resets the model's `ttl`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._url = endpoint.target.url
        self._resets = _RESETS.setdefault(endpoint.transport, {})
        self._ready: dict[str, _Ready] = {}
        self._surveyed = False

    def update(self, held: list[Model]) -> None:
        before, self._ready = self._ready, {}
        for model in held:
            if model.residence is Residence.READY:
                old = before.pop(model.name, None)
                self._ready[model.name] = (
                    _Ready(model, old.since, just_used=False, refused=old.refused)
                    if old
                    else _Ready(model, time.monotonic(), just_used=self._surveyed)
                )
        for name in before:
            self._resets.pop((self._url, name), None)
        self._surveyed = True

    def due(self, name: str) -> bool:
        ready = self._ready.get(name)
        if ready is None or (ready.checked and not ready.refused):
            return False
        if ready.refused or ready.just_used or not ready.model.expires:
            return True
        reset_at = max(ready.since, self._resets.get((self._url, name), ready.since))
        ttl_s = ready.model.idle_s
        return ttl_s is not None and time.monotonic() > reset_at + ttl_s + TTL_SLACK_S

    def refuses(self, name: str) -> bool:
        return name in self._ready and self._ready[name].refused

    def asked(self, name: str, *, refused: bool) -> None:
        """Note a test. A refused request never reaches the model, so it resets no timer."""
        if ready := self._ready.get(name):
            ready.checked, ready.refused = True, refused
            if not refused:
                self._resets[self._url, name] = time.monotonic()
