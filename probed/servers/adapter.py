"""What all adapters share. Each adds how to look at its server and how to word a request."""

import asyncio
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import MODELS_MAX, Model, Residence
from probed.reply.errors import CANNOT_CHAT, CANNOT_EMBED
from probed.reply.fields import label, mapping, merged, real
from probed.reply.shapes import Dialect
from probed.servers.base import Ask, ProbeReply, Server, Survey
from probed.servers.endpoint import ABSENT, Deadline, Endpoint, is_loading_model, peek
from probed.servers.reader import ProbeReader
from probed.text import duration, quote

FRESH_S = 1.0  # how long a survey vouches that a model is still loaded
VERSION_S = 60  # between looks at a version that has a route of its own
UNLOAD_POLL_S = 0.2
VECTOR_MAX = 65_536
NAMES_SHOWN = 5


class Adapter(Server):
    chat_path: ClassVar[str]
    embed_path: str
    dialect: ClassVar[Dialect]

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.wanted = None if endpoint.target.model == "auto" else endpoint.target.model
        self.asked = False  # for a reply or an embedding
        self._cannot_chat: set[tuple[str, str]] = set()  # names and digests
        self._surveyed = float("-inf")
        self._descriptions: dict[str, Json] = {}  # the last good answer, by route
        self._version = ""
        self._version_due = float("-inf")

    @abstractmethod
    async def look(self, deadline: Deadline) -> Survey:
        """The survey, as the server tells it."""

    @abstractmethod
    def chat_body(self, model: Model, ask: Ask) -> Json: ...

    @abstractmethod
    def vector(self, body: Json) -> Any:
        """The embedding in a reply."""

    def embed_body(self, model: Model, ask: Ask) -> Json:
        return {"model": model.name, "input": ask.prompt}

    def load_s(self, body: Json) -> float | None:
        """How long the model took to load, by an embedding's reply."""
        return None

    def query(self, ask: Ask) -> str:
        return ""

    def refuses_chat(self, fault: Fault) -> bool:
        """Whether this is how the server says that a model can only embed."""
        return fault.cause is Cause.BAD_REQUEST and _says(fault, CANNOT_CHAT)

    @property
    def identified(self) -> bool:
        return self.endpoint.proven

    @property
    def loads_unasked(self) -> bool:
        """Whether nothing in a request can forbid loading its model."""
        return self.on_demand

    async def survey(self, timeout_s: float) -> Survey:
        survey = await self.look(Deadline(timeout_s))
        self._surveyed = time.monotonic()
        if not self._cannot_chat:
            return survey
        models = tuple(
            replace(model, embedding=True)
            if (model.name, model.digest) in self._cannot_chat
            else model
            for model in survey.models
        )
        return replace(survey, models=models)

    async def chat(
        self, model: Model, ask: Ask, timeout_s: float, on_token: Callable[[], None] | None = None
    ) -> ProbeReply:
        deadline = Deadline(timeout_s)
        try:
            model = await self.still_loaded(model, ask, deadline)
        except Fault as fault:
            return ProbeReply(request={}, total_s=deadline.spent_s, fault=fault)
        body = merged(self.chat_body(model, ask), ask.extra_body)
        self.asked = True
        path = self.chat_path + self.query(ask)
        reply = await self.endpoint.generate(
            path, body, ProbeReader(self.dialect, on_token), Deadline(deadline.left_s), ask
        )
        if reply.fault and self.refuses_chat(reply.fault):
            if len(self._cannot_chat) >= MODELS_MAX:
                self._cannot_chat.pop()
            self._cannot_chat.add((model.name, model.digest))
            refusal = replace(reply.fault, cause=Cause.BAD_REQUEST)
            return replace(reply, fault=refusal)
        return reply

    async def embed(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        def read(answer: Any) -> tuple[float, ...]:
            return numbers(self.vector(mapping(answer)), "embedding")

        reply = await self.compute(model, ask, timeout_s, self.embed_path, self.embed_body, read)
        if (fault := reply.fault) and (
            fault.cause is Cause.NOT_FOUND or _says(fault, CANNOT_EMBED)
        ):
            self._cannot_chat.discard((model.name, model.digest))
        return reply

    async def compute(
        self,
        model: Model,
        ask: Ask,
        timeout_s: float,
        path: str,
        word: Callable[[Model, Ask], Json],
        read: Callable[[Any], tuple[float, ...]],
    ) -> ProbeReply:
        """One request whose answer is a list of numbers."""
        deadline = Deadline(timeout_s)
        body: Json = {}
        try:
            model = await self.still_loaded(model, ask, deadline)
            body = merged(word(model, ask), ask.extra_body)
            self.asked = True
            answer = await self.endpoint.json(path + self.query(ask), deadline, body)
            vector = read(answer)
        except Fault as fault:
            return ProbeReply(request=body, total_s=deadline.spent_s, fault=fault)
        self.endpoint.proven = True
        spent_s = deadline.spent_s
        load_s = self.load_s(mapping(answer))
        return ProbeReply(
            request=body, total_s=spent_s, first_token_s=spent_s, vector=vector, load_s=load_s
        )

    async def still_loaded(self, model: Model, ask: Ask, deadline: Deadline) -> Model:
        """The model as it is now, so that a request does not load what has since left."""
        if ask.may_load or not self.loads_unasked or time.monotonic() < self._surveyed + FRESH_S:
            return model
        return await self.current(model, deadline)

    async def current(self, model: Model, deadline: Deadline) -> Model:
        """Raises Fault if it is no longer loaded."""
        for current in (await self.survey(deadline.left_s)).models:
            if current.name == model.name and current.residence is Residence.READY:
                return current
        raise gone(model)

    async def await_unloaded(self, model: Model, deadline: Deadline) -> None:
        while True:
            models = (await self.look(deadline)).models
            if not any(
                m.name == model.name and m.residence is not Residence.ASLEEP for m in models
            ):
                return
            if deadline.left_s < 2 * UNLOAD_POLL_S:
                waited = duration(deadline.spent_s)
                raise Fault(Cause.TIMEOUT, f"{quote(model.name)} is still loaded after {waited}")
            await asyncio.sleep(UNLOAD_POLL_S)

    async def version(self, path: str, deadline: Deadline, key: str = "version") -> str:
        """From a route of its own, which is asked now and then."""
        due = time.monotonic() >= self._version_due
        if due and (response := await self.endpoint.aside(path, deadline)):
            self._version = label(mapping(peek(response)).get(key)) or self._version
            self._version_due = time.monotonic() + VERSION_S
        return self._version

    async def description(
        self, path: str, deadline: Deadline, valid: Callable[[Any], bool]
    ) -> Json:
        """What a route says of the server's one engine, or last said; empty if it never has.

        Raises Fault only if the whole server is loading, down, silent or refusing the key.
        """
        response = await self.endpoint.attempt(path, deadline)
        if valid(body := peek(response)):
            self.endpoint.proven = True
            self._descriptions[path] = body
        elif response and response.status in ABSENT:
            self._descriptions.pop(path, None)
        else:
            try:
                if response and is_loading_model(fault := self.endpoint.fault(response)):
                    raise fault
                await self.require_answer(deadline)
            except Fault:
                self.endpoint.backoff.clear(path)  # the route was not to blame
                raise
        return self._descriptions.get(path, {})

    async def require_answer(self, deadline: Deadline) -> None:
        """Tells one broken route from a broken server. A GET of the chat route runs no model."""
        response = await self.endpoint.get(self.chat_path, deadline)
        if response.status == 401 or response.status > 501:
            raise self.endpoint.fault(response)


def narrowed(held: list[Model], wanted: Model | None, version: str = "") -> Survey:
    """A survey of all that the server holds, or of the one model that the config names."""
    if wanted is None:
        return Survey(
            models=tuple({m.name: m for m in held[:MODELS_MAX]}.values()), version=version
        )
    others = sum(m.name != wanted.name and m.residence is not Residence.ASLEEP for m in held)
    return Survey(models=(wanted,), version=version, others=others)


def listed(body: Any, key: str) -> Any:
    """The list that a route must give. Go writes an empty one as null."""
    if not isinstance(mapping(body).get(key, ""), list | None):
        raise Fault(Cause.NOT_A_MODEL_SERVER, "the list of models is missing; check `server`")
    return body[key]


def unknown_model(name: str, known: Iterable[str]) -> Fault:
    return Fault(Cause.NOT_FOUND, f"the server has no model {quote(name)}; it has {some(known)}")


def gone(model: Model) -> Fault:
    return Fault(Cause.LOADING, f"{quote(model.name)} was unloaded during the probe")


def some(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(map(quote, names[:NAMES_SHOWN])) + more or "none"


def _says(fault: Fault, pattern: str) -> bool:
    return bool(re.search(pattern, fault.message.lower()))


def numbers(vector: Any, what: str) -> tuple[float, ...]:
    if isinstance(vector, list) and len(vector) <= VECTOR_MAX:
        found = tuple(number for number in map(real, vector) if number is not None)
        if len(found) == len(vector):
            return found
    raise Fault(Cause.BAD_BODY, f"the reply holds no {what}")
