"""Ollama, through its native API: /v1 cannot keep the context size, and drops errors."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.reply.fields import amount, count, label, mapping, mappings, sequence
from probed.reply.shapes import Dialect, load_seconds
from probed.servers.adapter import (
    Adapter,
    make_survey,
    no_probe_fits,
    required_list,
    unknown_model,
    with_kind,
)
from probed.servers.base import Ask, ProbeReply, Survey
from probed.servers.endpoint import ABSENT, OPTIONAL_S, Deadline, Endpoint, json_or_none
from probed.servers.openai import TOP_LOGPROBS, penalties
from probed.text import quote
from probed.transport import Response

PINNED_S = 10 * 365 * 86400  # `keep_alive: -1` shows as an expiry centuries away

POLL_MIN_S = 0.1
POLL_MAX_S = 0.5
POLL_QUEUED_S = 10.0  # past its time limit, a request may wait in a queue for half an hour
LONG_LOAD_S = 1.0
OVERHEAD_TIMES = 4  # a reload takes this much longer than reading the model's metadata


class Ollama(Adapter):
    kind = "ollama"
    on_demand = True
    can_unload = True
    hang_up_is_harmless = True
    evicts_cache = True
    has_aliases = False
    chat_path = "/api/chat"
    embed_path = "/api/embed"
    dialect = Dialect.OLLAMA

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._abilities: dict[tuple[str, str], list[Any]] = {}  # by name and digest
        self._last_named: Model | None = None
        self._held: set[str] = set()  # at the last survey
        self._own_use = OwnUse()

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        response = await self._ps(deadline)
        now = _server_time(response)
        entries = _entries(self.endpoint.checked(response))
        self.endpoint.identified = True
        held = [_loaded(name, entry, now) for name, entry in entries.items() if _local(entry)]
        self._held = set(entries)
        self._own_use.update(held)
        wanted = await self._named(self.wanted, held, deadline) if self.wanted else None
        survey = make_survey(held, wanted, await self.version("/api/version", deadline))
        models = await self._with_abilities(survey.models, deadline)
        if wanted and not models:
            raise no_probe_fits([wanted.name])
        others = survey.others + len(survey.models) - len(models)
        return replace(survey, models=models, others=others)

    async def installed(self, timeout_s: float) -> list[str]:
        with suppress(Fault):
            tags = await self.endpoint.get_optional("/api/tags", Deadline(timeout_s))
            return list(_entries(json_or_none(tags)))
        return []

    async def _ps(self, deadline: Deadline) -> Response:
        try:
            return await self.endpoint.get("/api/ps", deadline.part(OPTIONAL_S))
        except Fault as fault:
            if fault.cause is not Cause.TIMEOUT:
                raise
        await self.description("/api/version", deadline, lambda body: "version" in mapping(body))
        raise Fault(Cause.LOADING, "Ollama answers but holds back /api/ps, as while a model loads")

    async def _named(self, wanted: str, held: list[Model], deadline: Deadline) -> Model:
        for model in held:
            if full_name(model.name) == full_name(wanted):
                self._last_named = model
                return model
        tags = json_or_none(await self.endpoint.get_optional("/api/tags", deadline))
        if not isinstance(mapping(tags).get("models", ""), list | None):
            last = self._last_named or Model(name=wanted)
            return Model(
                name=last.name, residence=Residence.ASLEEP, digest=last.digest, expires=True
            )
        installed = _entries(tags)
        for name, entry in installed.items():
            if full_name(name) != full_name(wanted):
                continue
            if not _local(entry):
                raise Fault(Cause.BAD_REQUEST, f"{quote(name)} is a cloud model; name a local one")
            digest = label(entry.get("digest"))
            return Model(name=name, residence=Residence.ASLEEP, digest=digest, expires=True)
        raise unknown_model(wanted, installed)

    async def _with_abilities(
        self, models: tuple[Model, ...], deadline: Deadline
    ) -> tuple[Model, ...]:
        keys = [(model.name, model.digest) for model in models]
        self._abilities = {key: self._abilities[key] for key in keys if key in self._abilities}
        part = deadline.part(2 * OPTIONAL_S)
        for name, digest in set(keys) - self._abilities.keys():
            shown = await self.endpoint.try_request("/api/show", part, {"model": name})
            if shown is None or shown.status not in {200, *ABSENT}:
                continue
            capabilities = mapping(json_or_none(shown)).get("capabilities")
            # Older versions do not say. Ollama refuses chat to a model that cannot.
            chats = not isinstance(capabilities, list) or "completion" in capabilities
            embeds = "embedding" in sequence(capabilities)
            self._abilities[name, digest] = ["chat"] if chats else ["embedding"] if embeds else []
        found = (with_kind(m, self._abilities.get((m.name, m.digest), ["chat"])) for m in models)
        return tuple(filter(None, found))

    async def chat(
        self, model: Model, ask: Ask, timeout_s: float, on_token: Callable[[], None] | None = None
    ) -> ProbeReply:
        send = super().chat

        def request(
            model: Model, left_s: float, loaded: Callable[[], None]
        ) -> Awaitable[ProbeReply]:
            def token() -> None:
                loaded()
                if on_token:
                    on_token()

            return send(model, ask, left_s, token)

        return await self._noting_reload(model, ask, timeout_s, request)

    async def embed(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        send = super().embed
        return await self._noting_reload(
            model, ask, timeout_s, lambda model, left_s, _: send(model, ask, left_s)
        )

    async def _noting_reload(
        self,
        model: Model,
        ask: Ask,
        timeout_s: float,
        request: Callable[[Model, float, Callable[[], None]], Awaitable[ProbeReply]],
    ) -> ProbeReply:
        """Send a request, and mark its reply if it made Ollama reload the model.

        The options that a model was loaded with cannot be read, so that shows only afterwards.
        """
        if ask.may_load:
            return await request(model, timeout_s, lambda: None)
        deadline = Deadline(timeout_s)
        try:
            # However fresh the survey: somebody else's reload must not pass for this request's.
            model = await self.current(model, deadline)
        except Fault as fault:
            return ProbeReply(request={}, total_s=deadline.spent_s, fault=fault)
        held, untouched = self._held, model.name in self._own_use
        watch = ListingWatch(model.name, self._loaded_names, deadline.left_s)
        try:
            reply = await request(model, deadline.left_s, watch.stop)
        finally:
            watch.stop()
        # With probed's own options, a reload only replaces a runner that has died.
        if not untouched and await self._reloaded(model, reply, watch.vanished, held):
            return replace(reply, reloaded=True)
        if reply.first_token_s is not None:  # one that was never served has set no options
            self._own_use.asked(model)
        return reply

    async def _reloaded(
        self, model: Model, reply: ProbeReply, vanished: bool, held: set[str]
    ) -> bool:
        if vanished:
            return waited_for_load(reply)
        if reply.load_s is None or reply.load_s < LONG_LOAD_S:
            return False
        # The list never showed a gap, so a slow machine or another model's load may explain it.
        deadline = Deadline(OPTIONAL_S)
        with suppress(Fault):
            # With `system`, Ollama reads the model's file as for a chat, and not its cache.
            await self.endpoint.post("/api/show", deadline, {"model": model.name, "system": "."})
        if reply.load_s < OVERHEAD_TIMES * deadline.spent_s:
            return False
        names = await self._loaded_names()
        return names is not None and names <= held

    async def _loaded_names(self) -> set[str] | None:
        try:
            return set(_entries(await self.endpoint.json("/api/ps", Deadline(OPTIONAL_S))))
        except Fault:
            return None

    def load_s(self, body: Json) -> float | None:
        return load_seconds(body.get("load_duration"))

    def chat_body(self, model: Model, ask: Ask) -> Json:
        body = _as_loaded(model, ask)
        body |= {"messages": [{"role": "user", "content": ask.prompt}], "stream": True}
        body["options"] |= {"temperature": ask.temperature, "num_predict": ask.max_tokens}
        body["options"] |= penalties(ask, "repeat_penalty")
        if ask.logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if ask.thinking_off:
            body["think"] = False
        if ask.schema is not None:
            body["format"] = ask.schema
        if ask.tools:
            body["tools"] = list(ask.tools)
        return body

    def embed_body(self, model: Model, ask: Ask) -> Json:
        return _as_loaded(model, ask) | {"input": ask.prompt}

    def vector(self, body: Json) -> Any:
        return next(iter(sequence(body.get("embeddings"))), None)

    async def unload(self, model: Model, timeout_s: float) -> None:
        deadline = Deadline(timeout_s)
        body = {"model": model.name, "messages": [], "keep_alive": 0, "stream": False}
        await self.endpoint.json(self.chat_path, deadline, body)
        await self.await_unloaded(model, deadline)


def full_name(name: str) -> str:
    """A model's name as Ollama compares it.

    >>> full_name("library/Llama3")
    'llama3:latest'
    """
    name = name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _as_loaded(model: Model, ask: Ask) -> Json:
    """The start of a request's body that leaves the model as it is loaded.

    Any other context size would reload it, and any `keep_alive` would replace the user's.
    """
    body: Json = {"model": model.name, "options": dict(ask.load_options)}
    if "shift" in body["options"]:
        body["shift"] = body["options"].pop("shift")
    if model.context_length:
        body["options"]["num_ctx"] = model.context_length
    if ask.may_load and model.use_mark and not model.expires:
        body["keep_alive"] = -1  # it was pinned when last seen
    return body


def _entries(body: Any) -> dict[str, Json]:
    entries = mappings(required_list(body, "models"))
    return {name: e for e in entries if (name := label(e.get("name") or e.get("model")))}


def _local(entry: Json) -> bool:
    return not entry.get("remote_host")


def _loaded(name: str, entry: Json, now: float) -> Model:
    mark = label(entry.get("expires_at"))
    left_s = None
    with suppress(ValueError, OverflowError):
        left_s = datetime.fromisoformat(mark).timestamp() - now
    size, vram = count(entry.get("size")), amount(entry.get("size_vram"))
    return Model(
        name=name,
        digest=label(entry.get("digest")),
        context_length=count(entry.get("context_length")),
        vram_share=min(vram / size, 1) if size and vram is not None else None,
        expires=left_s is None or left_s < PINNED_S,
        use_mark=mark or None,
        in_use=left_s is not None and left_s < 0,  # only a running request outlasts the timer
    )


def _server_time(response: Response) -> float:
    """The time by the server's clock, which wrote the expiry times and may differ from ours."""
    try:
        return parsedate_to_datetime(response.headers.get("Date", "")).timestamp()
    except (ValueError, OverflowError):
        return time.time()


class ListingWatch:
    """Polls the loaded models until a request's first token, to see if its model vanishes."""

    def __init__(
        self, name: str, read: Callable[[], Awaitable[set[str] | None]], timeout_s: float
    ) -> None:
        self._overtime_at = time.monotonic() + timeout_s
        self.vanished = False
        self._name, self._read = name, read
        self._task = asyncio.create_task(self._poll())

    def stop(self) -> None:
        if not self._task.cancel() and not self._task.cancelled():
            self._task.result()  # it ended early, which only a bug can make it do

    async def _poll(self) -> None:
        wait_s = POLL_MIN_S
        while True:
            await asyncio.sleep(wait_s)
            queued = time.monotonic() > self._overtime_at
            wait_s = min(1.25 * wait_s, POLL_QUEUED_S if queued else POLL_MAX_S)
            if (names := await self._read()) is not None:
                self.vanished |= self._name not in names


@dataclass(slots=True)
class _UseMarks:
    before: str | None  # the use mark before probed's request
    after: str | None = None


class OwnUse:
    """Which models nobody has used since probed did. They still have probed's load options."""

    def __init__(self) -> None:
        self._marks: dict[str, _UseMarks] = {}

    def __contains__(self, name: str) -> bool:
        marks = self._marks.get(name)
        return marks is not None and marks.after not in {None, marks.before}

    def asked(self, model: Model) -> None:
        self._marks[model.name] = _UseMarks(model.use_mark)

    def update(self, held: Iterable[Model]) -> None:
        kept = {}
        for model in held:
            if marks := self._marks.get(model.name):
                if marks.after in {None, marks.before}:
                    marks.after = model.use_mark
                if marks.after == model.use_mark:
                    kept[model.name] = marks
        self._marks = kept


def waited_for_load(reply: ProbeReply) -> bool:
    """Whether a model that left the list was reloading. A crash takes it off the list too."""
    if reply.load_s is not None:
        return reply.load_s >= POLL_MIN_S
    # A large model may take longer to load than the probe waits.
    return reply.first_token_s is not None or bool(
        reply.fault and reply.fault.cause is Cause.TIMEOUT
    )
