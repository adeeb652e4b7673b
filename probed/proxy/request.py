"""A client's request: its route, the facts read from its body, and its bytes."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property

import h11

from probed.activity.proxy_protocol import SPARE_HEADER, UNNAMED, model_key
from probed.model import Json
from probed.model.causes import Fault
from probed.model.traffic import generation_params, load_options, prompt_tokens
from probed.proxy import heads
from probed.proxy.answer import SLOW_CLIENT_S, ClientAnswer
from probed.proxy.cost import RequestCost
from probed.proxy.decide import SIDE_EFFECTS
from probed.proxy.errors import Refusal
from probed.proxy.messages import Copy, CopyBudget, Malformed, MessageReader, body_of, header
from probed.proxy.peer import BUFFER_BYTES, Peer
from probed.reply.continuation import ApiRequest
from probed.reply.fields import mapping, parse_json, string
from probed.reply.shapes import Dialect
from probed.text import duration

STALL_S = 30.0  # for which a client may send nothing in the middle of its request
COUNTED_MAX_BYTES = 256 << 10  # counting the words of a larger body would hold up other users
DIGEST_BYTES = 2 << 20  # of a body are hashed, since only so much can be read before it is sent

_JUDGED = rb"(?:^|/)(?:chat/completions|completions|responses|v1/messages|api/chat|api/generate)$"
_WORK = rb"""(?x) /(?: completion | infill | generate | generate_stream | invocations
    | embed | embeddings? | rerank | reranking | score | classify | pooling | predict
    | audio/(?:speech|transcriptions|translations) | images/(?:generations|edits) )$"""
_MONITORING = rb"/(?:health\w*|ready\w*|live\w*|ping|metrics|api/version|)$"
# What applications ask before they run a model. Ollama's own command first sends `HEAD /`.
_LOOKS_UP = rb"""(?x) GET [ ] .*/(?: models | api/tags ) | HEAD [ ] /
    | POST [ ] .*/(?: api/show | (?:de)?tokenize | count_tokens )"""
_DIALECTS = (
    (rb"/v1/messages", Dialect.ANTHROPIC),
    (rb"/responses$", Dialect.RESPONSES),
    (rb"/api/(?!v\d)", Dialect.OLLAMA),
)
# With any of these, or any other type of tool, the server itself may act or store something.
_ACTING_KEYS = ("mcp_servers", "integrations", "conversation", "background")
_CLIENT_TOOLS = (None, "function", "custom")
_LENGTH = re.compile(rb"(?im)^content-length:(.*)")
# Finds the model in a body too large to parse. Further in, the key may be part of a user's text.
_MODEL = re.compile(rb'\s{0,8}\{\s{0,8}"model"\s{0,8}:\s{0,8}"([^"\\]{1,200})"')


@dataclass(frozen=True, slots=True)
class Route:
    """What a request is, going by its method and the end of its path."""

    dialect: Dialect
    work: bool = False  # it runs a model, so it is a turn
    judged: bool = False  # its reply is text that probed can judge
    monitoring: bool = False  # a health check or a scrape, which must never be kept waiting
    looks_up: bool = False  # it changes nothing, and a server with the same models can answer it


def route_of(method: bytes, target: bytes) -> Route:
    path = target.partition(b"?")[0]
    path = path.rstrip(b"/") or path
    dialect = next((each for sign, each in _DIALECTS if re.search(sign, path)), Dialect.OPENAI)
    looks_up = bool(re.fullmatch(_LOOKS_UP, method + b" " + path))
    if method != b"POST":
        return Route(dialect, monitoring=bool(re.search(_MONITORING, path)), looks_up=looks_up)
    judged = bool(re.search(_JUDGED, path))
    work = judged or bool(re.search(_WORK, path))
    return Route(dialect, work=work, judged=judged, looks_up=looks_up)


@dataclass(frozen=True, slots=True)
class RequestFacts:
    """All that is read from a request. None of it is the user's text."""

    model: str = UNNAMED
    streamed: bool = False
    unloads: bool = False  # it only unloads a model, as `ollama stop` does
    continues: bool = False  # Ollama is to complete a text, and not to answer it
    renders: bool = False  # Ollama is only to show its prompt
    may_act: bool = True  # running it may have side effects, so it must not run twice
    prompt_tokens: int = 0  # at least
    greedy_hash: int | None = None  # of a request at temperature 0, whose reply should repeat
    params: Json = field(default_factory=dict)
    load_options: Json | None = None


class Upload:
    """A request's bytes: passed on as they arrive, and kept if small enough to be resent."""

    def __init__(
        self, reader: MessageReader, head: bytes, route: Route, budget: CopyBudget
    ) -> None:
        self.facts = RequestFacts()
        self._reader, self._route, self._head = reader, route, head
        self._raw, self._body = Copy(budget), Copy(budget)
        self._hash, self._hashed = hashlib.blake2b(b"".join(_LENGTH.findall(head))), 0
        self._unkept = b""  # read, and neither sent nor in the copy
        self._keep(head)
        self._lost = False  # bytes were sent of which there is no copy

    @property
    def complete(self) -> bool:
        return self._reader.complete

    @property
    def kept(self) -> bool:
        """Whether there is a copy of all of it."""
        return self.complete and self._raw.whole

    @property
    def digest(self) -> bytes:
        """Tells a retry of this request from other requests. Empty until enough has been read."""
        known = self._hashed and (self.complete or self._hashed == DIGEST_BYTES)
        return self._hash.digest() if known else b""

    @property
    def why_not_again(self) -> str:
        """Why it cannot be sent a second time, or ""."""
        if self._lost:
            return "it is too large"
        return SIDE_EFFECTS if self._route.judged and self.facts.may_act else ""

    def as_received(self) -> tuple[bytes, bytes]:
        """Its head, and its body in the client's framing. It must have been kept."""
        return self._head, bytes(self._raw.data[len(self._head) :])

    def rewritten(self, ask: ApiRequest) -> tuple[bytes, bytes]:
        """A head and a body that ask something else in the client's name."""
        body = json.dumps(ask.body).encode()
        return heads.for_body(self._head, ask.path, len(body)), body

    async def read_ahead(self) -> None:
        """Read as much as can be kept, to learn the model. Raises Refusal."""
        while not (self.complete or self._unkept):
            self._read_facts(await self._read())

    async def send(self, server: Peer, timeout_s: float) -> None:
        """Send it from its first byte. Raises Refusal, or ConnectionError if the server left."""
        for start in range(0, len(self._raw.data), BUFFER_BYTES):
            await server.send(bytes(self._raw.data[start : start + BUFFER_BYTES]), timeout_s)
        body, sent = b"", len(self._raw.data)
        while self._unkept or not self.complete:
            body = b"" if self._unkept else await self._read()
            piece, sent = bytes(self._raw.data[sent:]) + self._unkept, len(self._raw.data)
            if self._unkept:
                self._unkept, self._lost, sent = b"", True, 0
                self.drop()
            try:
                await server.send(piece, timeout_s)
            finally:
                self._read_facts(body)  # afterwards, so that the server need not wait for it

    def drop(self) -> None:
        self._raw.drop()
        self._body.drop()

    async def _read(self) -> bytes:
        try:
            raw, body = await self._reader.piece(STALL_S)
        except TimeoutError:
            raise Refusal(408, f"the request stalled for {duration(STALL_S)}") from None
        except Malformed:
            raise Refusal(400, "the request's body is cut short or badly framed") from None
        self._keep(raw)
        return body

    def _keep(self, raw: bytes) -> None:
        if not self._raw.add(raw):
            self._unkept = raw

    def _read_facts(self, body: bytes) -> None:
        if not self._route.work:
            return
        self._hash.update(part := body[: DIGEST_BYTES - self._hashed])
        self._hashed += len(part)
        if self._body.whole and not self._body.data and (named := _MODEL.match(body)):
            self.facts = RequestFacts(model_key(named[1].decode(errors="replace")))
        if self._body.add(body) and self.complete:
            self.facts = _facts(bytes(self._body.data), self._route) or self.facts
            self._body.drop()


@dataclass
class ClientRequest:
    client: Peer
    head: h11.Request
    route: Route
    upload: Upload
    sent_host: bytes | None = None  # what the server gets in place of the client's `Host`
    continued: bool = False  # the client has had its 100 Continue
    answer: ClientAnswer = field(init=False)
    cost: RequestCost = field(default_factory=RequestCost)

    def __post_init__(self) -> None:
        self.answer = ClientAnswer(self.client, self.head, self.route.dialect)

    @property
    def from_a_proxy(self) -> bool:
        """Whether this server is being asked as another's spare."""
        return bool(header(self.head, SPARE_HEADER.lower().encode()))

    @property
    def from_probed(self) -> bool:
        """Whether it is a probe or a check, as from `doctor` or from another box."""
        return header(self.head, b"user-agent").startswith(b"probed/")

    @property
    def may_use_spare(self) -> bool:
        """One that acts on this server, or on what it has stored, means nothing to another."""
        upload, route = self.upload, self.route
        portable = route.looks_up or (route.work and not upload.facts.unloads)
        return portable and upload.kept and not (upload.why_not_again or self.from_a_proxy)

    @property
    def can_be_spliced(self) -> bool:
        """Whether its API lets a second reply follow the frames of a first."""
        return self.route.dialect in {Dialect.OPENAI, Dialect.OLLAMA}

    @cached_property
    def ask(self) -> ApiRequest | None:
        """What it asks, read from its copy only when it must be asked in other words."""
        if not (self.route.judged and self.upload.kept) or self.upload.why_not_again:
            return None
        body = parse_json(body_of(b"".join(self.upload.as_received())))
        return ApiRequest(self.head.target.decode(), mapping(body))

    async def read_ahead(self) -> None:
        """Read the body before any server has asked for it. Raises Refusal."""
        if header(self.head, b"expect") == b"100-continue" and not self.continued:
            self.continued = True
            await self.client.send(b"HTTP/1.1 100 Continue\r\n\r\n", SLOW_CLIENT_S)
        await self.upload.read_ahead()


def _facts(body: bytes, route: Route) -> RequestFacts | None:
    try:
        request = mapping(parse_json(body))
    except Fault:
        return None
    native = route.dialect is Dialect.OLLAMA
    stream, asks = request.get("stream"), any(map(request.get, ("prompt", "messages", "input")))
    params = generation_params(request)
    return RequestFacts(
        model=model_key(string(request.get("model"))),
        streamed=route.judged and (native if stream is None else stream is True),
        unloads=native and request.get("keep_alive") in (0, "0", "0s") and not asks,
        continues=native and bool(request.get("suffix") or request.get("raw")),
        renders=bool(request.get("_debug_render_only")),
        may_act=_may_act(request),
        prompt_tokens=prompt_tokens(request) if len(body) <= COUNTED_MAX_BYTES else 0,
        greedy_hash=hash(body) if params.get("temperature") == 0 else None,
        params=params,
        load_options=load_options(request) if native else {},
    )


def _may_act(request: Json) -> bool:
    tools = request.get("tools")
    types = [mapping(tool).get("type") for tool in tools] if isinstance(tools, list) else []
    return any(map(request.get, _ACTING_KEYS)) or any(each not in _CLIENT_TOOLS for each in types)
