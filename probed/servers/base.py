"""The interface to every kind of model server, and the types that cross it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import ClassVar

from probed.detect import Token
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Progress
from probed.reply.reader import Call


@dataclass(frozen=True, slots=True, kw_only=True)
class Survey:
    """What a server holds now. With `model: NAME`, that model alone, asleep if not loaded."""

    models: tuple[Model, ...]
    version: str = ""
    others: int = 0  # models that are loaded or loading but not listed, as under `model: NAME`


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask:
    """A probe's request, before an adapter words it in its server's dialect."""

    prompt: str
    max_tokens: int
    temperature: float = 0.0
    logprobs: bool = True  # with the top five
    thinking_off: bool = True
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    block_ngrams: bool = False
    schema: Json | None = None
    tools: tuple[Json, ...] = ()  # in OpenAI's form, which is Ollama's too
    passages: tuple[str, ...] = ()  # to rank against the prompt
    deep: bool = False  # it may take longer than `timeout`, while the server works
    optional: bool = False  # the verdict does not wait for it, so it gives way to any user
    extra_body: Json = field(default_factory=dict)
    load_options: Json = field(default_factory=dict)  # as real clients send them
    may_load: bool = False  # only to confirm a cure, or under `keep_loaded`
    # Called when the time is up. Gives the seconds to go on for, or 0.
    overtime: Callable[[], float] | None = field(default=None, compare=False)
    # Called with the reply so far. True ends the request, with no fault and no finish reason.
    enough: Callable[["ProbeReply"], bool] | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbeReply:
    """All that arrived, also when the request failed: the text is judged before the framing."""

    request: Json
    total_s: float
    fault: Fault | None = None
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    non_text: bool = False  # it holds a tool call, an image or audio
    calls: tuple[Call, ...] = ()
    tokens: tuple[Token, ...] = ()  # empty where the server gives no logprobs
    vector: tuple[float, ...] = ()  # an embedding, or the passages' scores; a null is NaN
    first_token_s: float | None = None
    tokens_per_s: float | None = None  # the server's own figure, else measured
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    load_s: float | None = None
    reloaded: bool = False  # this request made the server load anew a model that it held


class ProbeKind(StrEnum):
    """What a model is asked to do. If it rejects one kind, only a later kind is tried."""

    CHAT = auto()
    EMBEDDINGS = auto()
    RERANK = auto()


class Server(ABC):
    """One model server, as the prober sees it."""

    kind: ClassVar[str]
    # A probe replaces the user's cached prompt, so probes are sent seldom.
    evicts_cache: bool = False
    # Hanging up ends the generation, and does nothing else.
    hang_up_is_harmless: ClassVar[bool] = False
    # A model may answer to a name that its list does not show.
    has_aliases: ClassVar[bool] = True
    # A pattern for the command lines that `note_command_lines` reads.
    program: ClassVar[str] = ""
    # Held at the latest survey, which left them out: by `skip_models`, or as no probe fits them.
    skipped: tuple[Model, ...] = ()
    slots: int | None = None  # how many requests it runs at once, where it says

    @property
    def identified(self) -> bool:
        """Whether the URL has answered as a model server. `server` in the config proves nothing."""
        return False

    @property
    def on_demand(self) -> bool:
        """Whether a request loads the model that it names."""
        return False

    @property
    def can_unload(self) -> bool:
        return False

    def can_hang_up(self, model: Model) -> bool:
        """Whether a request to this model may be ended early."""
        return self.hang_up_is_harmless

    @property
    def why_no_models(self) -> str:
        """What to say of a survey that lists none."""
        return "no model is loaded, and a probe loads none"

    def skip_if_no_chat_route(self, model: Model, reply: ProbeReply) -> bool:
        """Leave a model out of surveys if this reply shows that it has no chat route.

        Only for a model that has never passed: one that has lost its route is at fault.
        """
        return False

    async def installed(self, timeout_s: float) -> list[str]:
        """The names of all its models, running or not. Empty if it does not say."""
        return []

    @abstractmethod
    async def survey(self, timeout_s: float) -> Survey:
        """List the models, without loading or waking one or resetting its timer. Raises Fault."""

    @abstractmethod
    async def chat(
        self, model: Model, ask: Ask, timeout_s: float, on_token: Callable[[], None] | None = None
    ) -> ProbeReply:
        """Send one streamed request, bounded in time and bytes. A failure is in `fault`."""

    @abstractmethod
    async def embed(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        """Embed `ask.prompt`, within the same bounds."""

    async def rerank(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        """Score `ask.passages` against `ask.prompt`, in their order, within the same bounds."""
        fault = Fault(Cause.BAD_REQUEST, f"{self.kind} cannot rerank; set `probe` to auto")
        return ProbeReply(request={}, total_s=0, fault=fault)

    async def send(
        self,
        kind: ProbeKind,
        model: Model,
        ask: Ask,
        timeout_s: float,
        on_token: Callable[[], None] | None = None,
    ) -> ProbeReply:
        if kind is ProbeKind.CHAT:
            return await self.chat(model, ask, timeout_s, on_token)
        return await (self.rerank if kind is ProbeKind.RERANK else self.embed)(
            model, ask, timeout_s
        )

    def note_command_lines(self, lines: Sequence[str]) -> None:  # noqa: B027
        """Receive the command lines that match `program`, before each survey, where visible."""

    async def paused_during(self, reply: ProbeReply, timeout_s: float) -> bool:
        """Whether somebody's pause or sleep is why this request failed. Call it for each reply."""
        return False

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        """The engine's work counters, or None if unreadable. It may reset an idle timer."""
        return None

    async def unload(self, model: Model, timeout_s: float) -> None:
        """Unload the model and wait until it is gone. Raises Fault."""
        raise NotImplementedError(f"{self.kind} cannot unload a model")
