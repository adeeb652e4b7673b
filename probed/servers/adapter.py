"""What all adapters share. Each adds how to list its server's models, and how to word a request."""

import asyncio
import logging
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import Any, ClassVar

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import MODELS_MAX, Model, Residence
from probed.reply.errors import CANNOT_CHAT, CANNOT_EMBED
from probed.reply.fields import label, mapping, merged, real
from probed.reply.shapes import Dialect
from probed.servers.base import Ask, ProbeKind, ProbeReply, Server, Survey
from probed.servers.endpoint import ABSENT, Deadline, Endpoint, is_loading_model, json_or_none
from probed.servers.reader import ProbeReader
from probed.text import duration, quote

log = logging.getLogger(__name__)

FRESH_S = 1.0  # after a survey, its models are taken to be loaded for this long
VERSION_S = 60  # between requests for a version that has a route of its own
UNLOAD_POLL_S = 0.2
VECTOR_MAX = 65_536
NAMES_SHOWN = 5
NO_ROUTE_AGAIN_S = 3600  # after this, a model that had no chat route is asked again

# How servers say that a model cannot do what was asked, under any status.
_JOB = r"(embed|re-?rank|scor|chat|(text )?generat)"
_CANNOT_SERVE = (
    rf"(not|n't) support (the )?{_JOB}|(is not|not appear to be) an? {_JOB}"
    r"|(embed|re-?rank)\w* (is |are )?not (supported|enabled|implemented)"
    r"|created with embedding=true|pooling type .none"
)

_RERANKS = frozenset({"rerank", "reranker", "reranking"})
_EMBEDS = frozenset({"embed", "embedding", "embeddings"})
_CHATS = frozenset({"chat", "llm"})


class Adapter(Server):
    """A server that is reached over HTTP."""

    chat_path: ClassVar[str]
    embed_path: str
    dialect: ClassVar[Dialect]
    # A model that it calls a reranker can do nothing else, and one that embeds cannot rerank.
    kinds_are_exact: ClassVar[bool] = False

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        # The one model that the config names, if any.
        self.wanted = None if endpoint.target.model == "auto" else endpoint.target.model
        self.requested = False  # a chat, an embedding or a ranking has been sent
        self._cannot_chat: set[tuple[str, str]] = set()  # names and digests
        self._no_route: dict[str, float] = {}  # loaded models, and until when each is skipped
        self._surveyed = float("-inf")
        self._descriptions: dict[str, Json] = {}  # the last good answer, by route
        self._version = ""
        self._version_due = float("-inf")

    @abstractmethod
    async def fetch_survey(self, deadline: Deadline) -> Survey:
        """Ask the server which models it holds. Raises Fault."""

    @abstractmethod
    def chat_body(self, model: Model, ask: Ask) -> Json: ...

    @abstractmethod
    def vector(self, body: Json) -> Any:
        """The embedding in a reply."""

    def embed_body(self, model: Model, ask: Ask) -> Json:
        return {"model": model.name, "input": ask.prompt}

    def load_s(self, body: Json) -> float | None:
        """How long the model took to load, where an embedding's reply says so."""
        return None

    def query(self, ask: Ask) -> str:
        """The query string to add to a probe's path."""
        return ""

    def refuses_chat(self, fault: Fault) -> bool:
        """Whether this is how the server says that a model can only embed."""
        return fault.cause is Cause.BAD_REQUEST and _message_matches(fault, CANNOT_CHAT)

    def has_no_text(self, model: Model) -> bool:
        """Whether the server's list says that no probe fits the model, as for a speech model."""
        return False

    def shows_no_chat_route(self, model: Model, fault: Fault) -> bool:
        """Whether this fault is that of a model which another kind of program runs."""
        return False

    @property
    def identified(self) -> bool:
        return self.endpoint.identified

    @property
    def always_loads(self) -> bool:
        """Whether a request loads its model, with no option to forbid that."""
        return self.on_demand

    async def survey(self, timeout_s: float) -> Survey:
        survey = self._without_skipped(await self.fetch_survey(Deadline(timeout_s)))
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

    def _without_skipped(self, survey: Survey) -> Survey:
        if self.wanted:
            return survey
        now, skips = time.monotonic(), self.endpoint.target.skips
        self._no_route = {
            m.name: until
            for m in survey.models
            if now < (until := self._no_route.get(m.name, -inf))
        }
        skipped = [
            m
            for m in survey.models
            if skips(m.name) or self.has_no_text(m) or m.name in self._no_route
        ]
        models = tuple(model for model in survey.models if model not in skipped)
        self.skipped = tuple(m for m in skipped if m.residence is not Residence.ASLEEP)
        if skipped and not models and not self.on_demand:
            names = name_list(model.name for model in skipped)
            detail = f"`skip_models` leaves nothing to probe: the server has only {names}"
            raise Fault(Cause.BAD_REQUEST, detail)
        return replace(survey, models=models, others=survey.others + len(self.skipped))

    @property
    def why_no_models(self) -> str:
        if not self.skipped:
            return super().why_no_models
        names = name_list(model.name for model in self.skipped)
        return (
            f"nothing is probed: what is loaded has no chat route or is in `skip_models`: {names}"
        )

    def skip_if_no_chat_route(self, model: Model, reply: ProbeReply) -> bool:
        chatted = "messages" in reply.request and not self.wanted
        if not (chatted and reply.fault and self.shows_no_chat_route(model, reply.fault)):
            return False
        name, detail = self.endpoint.target.name, reply.fault.detail
        log.info("%s: skipping %s, which has no chat route: %s", name, quote(model.name), detail)
        # Asking again would reset an idle timer, so such a model waits for its next load.
        self._no_route[model.name] = inf if model.expires else time.monotonic() + NO_ROUTE_AGAIN_S
        self.skipped = (*self.skipped, model)
        return True

    async def send(
        self,
        kind: ProbeKind,
        model: Model,
        ask: Ask,
        timeout_s: float,
        on_token: Callable[[], None] | None = None,
    ) -> ProbeReply:
        """A kind of probe that the server says it cannot serve is a mistake in the config."""
        if self.kinds_are_exact and (fault := wrong_kind(kind, model)):
            return ProbeReply(request={}, total_s=0, fault=fault)
        reply = await super().send(kind, model, ask, timeout_s, on_token)
        if self.endpoint.target.probe == "auto" or not (fault := reply.fault):
            return reply
        no_route = fault.cause in {Cause.NOT_FOUND, Cause.BAD_REQUEST} and lacks_route(fault)
        if not (no_route or self.refuses_chat(fault) or _message_matches(fault, _CANNOT_SERVE)):
            return reply
        fix = "set `probe` to auto, or to the model's kind"
        detail = f"the server cannot serve `probe: {kind}` ({fault.detail}); {fix}"
        mistake = Fault(Cause.BAD_REQUEST, detail, status=fault.status, message=fault.message)
        return replace(reply, fault=mistake)

    async def chat(
        self, model: Model, ask: Ask, timeout_s: float, on_token: Callable[[], None] | None = None
    ) -> ProbeReply:
        deadline = Deadline(timeout_s)
        try:
            model = await self.still_loaded(model, ask, deadline)
        except Fault as fault:
            return ProbeReply(request={}, total_s=deadline.spent_s, fault=fault)
        body = merged(self.chat_body(model, ask), ask.extra_body)
        self.requested = True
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
            return required_numbers(self.vector(mapping(answer)), "embedding")

        reply = await self.compute(model, ask, timeout_s, self.embed_path, self.embed_body, read)
        if (fault := reply.fault) and (
            fault.cause is Cause.NOT_FOUND or _message_matches(fault, CANNOT_EMBED)
        ):
            self._cannot_chat.discard((model.name, model.digest))
        return reply

    async def compute(
        self,
        model: Model,
        ask: Ask,
        timeout_s: float,
        path: str,
        make_body: Callable[[Model, Ask], Json],
        read: Callable[[Any], tuple[float, ...]],
    ) -> ProbeReply:
        """Send one request whose answer is a list of numbers: an embedding or a ranking."""
        deadline = Deadline(timeout_s)
        body: Json = {}
        try:
            model = await self.still_loaded(model, ask, deadline)
            body = merged(make_body(model, ask), ask.extra_body)
            self.requested = True
            answer = await self.endpoint.json(path + self.query(ask), deadline, body, ask.overtime)
            vector = read(answer)
        except Fault as fault:
            return ProbeReply(request=body, total_s=deadline.spent_s, fault=fault)
        self.endpoint.identified = True
        spent_s = deadline.spent_s
        load_s = self.load_s(mapping(answer))
        return ProbeReply(
            request=body, total_s=spent_s, first_token_s=spent_s, vector=vector, load_s=load_s
        )

    async def still_loaded(self, model: Model, ask: Ask, deadline: Deadline) -> Model:
        """The model as it is now, so that a request does not load what has since left."""
        if ask.may_load or not self.always_loads or time.monotonic() < self._surveyed + FRESH_S:
            return model
        return await self.current(model, deadline)

    async def current(self, model: Model, deadline: Deadline) -> Model:
        """The model in a fresh survey. Raises Fault if it is no longer loaded."""
        for current in (await self.survey(deadline.left_s)).models:
            if current.name == model.name and current.residence is Residence.READY:
                return current
        raise unloaded_fault(model)

    async def await_unloaded(self, model: Model, deadline: Deadline) -> None:
        while True:
            models = (await self.fetch_survey(deadline)).models
            if not any(
                m.name == model.name and m.residence is not Residence.ASLEEP for m in models
            ):
                return
            if deadline.left_s < 2 * UNLOAD_POLL_S:
                waited = duration(deadline.spent_s)
                raise Fault(Cause.TIMEOUT, f"{quote(model.name)} is still loaded after {waited}")
            await asyncio.sleep(UNLOAD_POLL_S)

    async def version(self, path: str, deadline: Deadline, key: str = "version") -> str:
        """The server's version, from a route that is asked at most once in VERSION_S."""
        due = time.monotonic() >= self._version_due
        if due and (response := await self.endpoint.get_optional(path, deadline)):
            self._version = label(mapping(json_or_none(response)).get(key)) or self._version
            self._version_due = time.monotonic() + VERSION_S
        return self._version

    async def description(
        self, path: str, deadline: Deadline, valid: Callable[[Any], bool]
    ) -> Json:
        """GET a route that describes the server. If it fails, give its last good answer, or {}.

        Raises Fault only if the whole server is loading, down, silent or refusing the key.
        """
        response = await self.endpoint.try_request(path, deadline)
        if valid(body := json_or_none(response)):
            self.endpoint.identified = True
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
        """Raise Fault if the whole server is broken. A GET of the chat route runs no model."""
        response = await self.endpoint.get(self.chat_path, deadline)
        if response.status == 401 or response.status > 501:
            raise self.endpoint.fault(response)


def wrong_kind(kind: ProbeKind, model: Model) -> Fault | None:
    """Why this probe is not sent. A reranker's embedding is whatever lay in its memory."""
    if model.reranks and kind is not ProbeKind.RERANK:
        return Fault(Cause.BAD_REQUEST, "the model is a reranker; set `probe` to rerank or auto")
    if model.embedding and not model.reranks and kind is ProbeKind.RERANK:
        return Fault(Cause.BAD_REQUEST, "the model only embeds; set `probe` to embeddings or auto")
    return None


def lacks_route(fault: Fault) -> bool:
    """Whether the route is missing or switched off, and not the model that the request names."""
    return fault.status == 501 or (
        fault.status in {404, 405} and "model" not in fault.message.lower()
    )


def make_survey(held: list[Model], wanted: Model | None, version: str = "") -> Survey:
    """A survey of all that the server holds, or of the one model that the config names."""
    if wanted is None:
        return Survey(
            models=tuple({m.name: m for m in held[:MODELS_MAX]}.values()), version=version
        )
    others = sum(m.name != wanted.name and m.residence is not Residence.ASLEEP for m in held)
    return Survey(models=(wanted,), version=version, others=others)


def required_list(body: Any, key: str) -> Any:
    """The list under `key`, or Fault if it is missing. Go writes an empty one as null."""
    if not isinstance(mapping(body).get(key, ""), list | None):
        raise Fault(Cause.NOT_A_MODEL_SERVER, "the list of models is missing; check `server`")
    return body[key]


def unknown_model(name: str, known: Iterable[str]) -> Fault:
    return Fault(
        Cause.NOT_FOUND, f"the server has no model {quote(name)}; it has {name_list(known)}"
    )


def unloaded_fault(model: Model) -> Fault:
    return Fault(Cause.LOADING, f"{quote(model.name)} was unloaded during the probe")


def name_list(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(map(quote, names[:NAMES_SHOWN])) + more or "none"


def _message_matches(fault: Fault, pattern: str) -> bool:
    return bool(re.search(pattern, fault.message.lower()))


def required_numbers(vector: Any, what: str) -> tuple[float, ...]:
    if isinstance(vector, list) and len(vector) <= VECTOR_MAX:
        found = tuple(number for number in map(real, vector) if number is not None)
        if len(found) == len(vector):
            return found
    raise Fault(Cause.BAD_BODY, f"the reply holds no {what}")


def with_kind(model: Model, abilities: Iterable[Any]) -> Model | None:
    """The model with its kind, or None if no probe fits it.

    Chat comes last, because servers that guess give that ability to nearly every model.
    """
    words = set(map(label, abilities))
    if words & _RERANKS:
        return replace(model, reranks=True)
    if words & _EMBEDS:
        return replace(model, embedding=True)
    return model if words & _CHATS else None


def probeable_survey(
    known: Mapping[str, Model | None], wanted: str | None, version: str = ""
) -> Survey:
    """A survey without the models that no probe fits. `known` has None for those."""
    held = [model for model in known.values() if model and model.residence is not Residence.ASLEEP]
    if wanted is None:
        return make_survey(held, None, version)
    if wanted not in known:
        raise unknown_model(wanted, known)
    if known[wanted] is None:
        raise no_probe_fits([wanted])
    return make_survey(held, known[wanted], version)


def no_probe_fits(names: Iterable[str]) -> Fault:
    detail = (
        f"no probe fits {name_list(names)}: probed asks local models that chat, embed or rerank"
    )
    return Fault(Cause.BAD_REQUEST, detail)
