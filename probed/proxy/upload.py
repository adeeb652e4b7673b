"""One request's bytes: passed on as they arrive, and kept if small enough to be sent again."""

import re
from dataclasses import dataclass, field

from probed.activity.proxy_protocol import UNNAMED, model_key
from probed.model import Json
from probed.model.causes import Fault
from probed.model.traffic import generation_params
from probed.proxy.errors import Refusal
from probed.proxy.keeping import Allowance, Copy
from probed.proxy.messages import Malformed, MessageReader
from probed.proxy.peer import BUFFER_BYTES, Peer
from probed.proxy.routes import Dialect, Route
from probed.servers.fields import mapping, string
from probed.servers.ollama import load_options
from probed.text import duration
from probed.transport import parse_json

STALL_S = 30.0  # for which a client may send nothing in the middle of its request
# Only as the first key: further in, it may be part of a user's text.
_MODEL = re.compile(rb'\s{0,8}\{\s{0,8}"model"\s{0,8}:\s{0,8}"([^"\\]{1,200})"')


@dataclass(frozen=True, slots=True)
class RequestFacts:
    """All that is read from a request. None of it is the user's text."""

    model: str = UNNAMED
    streamed: bool = False
    unloads: bool = False  # as `ollama stop` does, which may be the cure
    size: int = 0  # of its body
    greedy_hash: int | None = None  # of a request at temperature 0, whose reply should repeat
    params: Json = field(default_factory=dict)
    load_options: Json | None = None


class Upload:
    def __init__(
        self, reader: MessageReader, head: bytes, route: Route, allowance: Allowance
    ) -> None:
        self.facts = RequestFacts()
        self._reader, self._route = reader, route
        self._raw, self._body = Copy(allowance), Copy(allowance)
        self._unkept = b""  # read, and neither sent nor in the copy
        self._keep(head)
        self._lost = False  # some was sent of which there is no copy

    @property
    def complete(self) -> bool:
        return self._reader.complete

    @property
    def repeatable(self) -> bool:
        return not self._lost

    async def read_ahead(self) -> None:
        """As much as can be kept, to learn the model. Raises Refusal."""
        while not (self.complete or self._unkept):
            self._read_facts(await self._read())

    async def send(self, server: Peer, timeout_s: float) -> None:
        """From its first byte. Raises Refusal, or ConnectionError for the server."""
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
        if self._body.whole and not self._body.data and (named := _MODEL.match(body)):
            self.facts = RequestFacts(model_key(named[1].decode(errors="replace")))
        if self._body.add(body) and self.complete:
            self.facts = _facts(bytes(self._body.data), self._route) or self.facts
            self._body.drop()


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
        size=len(body),
        greedy_hash=hash(body) if params.get("temperature") == 0 else None,
        params=params,
        load_options=load_options(request) if native else {},
    )
