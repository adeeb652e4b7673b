"""The messages between the proxy and the daemon, in `POST /proxy`. They never hold users' text.

Each message repeats all that is still open, so either side may restart at any moment.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import msgspec

from probed.detect import Finding
from probed.model import Json
from probed.model.causes import Cause
from probed.model.traffic import Admission, Cost, RequestShape, Suspicion
from probed.text import printable

MODELS_MAX = 64  # named in one message, for each target
NAME_MAX_CHARS = 200
PROBLEM_MAX_CHARS = 1000
SPARE_PROBLEM_MAX_CHARS = 200
UNNAMED = ""  # stands for any model, where a request's is unknown
# On each request to a spare. A proxy that gets it neither waits nor uses a spare of its own.
SPARE_HEADER = "X-Probed-Fallback"

T = TypeVar("T")


def model_key(name: str) -> str:
    """One spelling for all those by which Ollama knows a model.

    >>> model_key("library/Llama3:latest")
    'llama3'
    """
    name = name[:NAME_MAX_CHARS].lower().removeprefix("registry.ollama.ai/")
    return name.removeprefix("library/").removesuffix(":latest")


@dataclass(slots=True, kw_only=True)
class ModelTraffic:
    """One model's open requests."""

    turns: int = 0
    outputs: int = 0  # streamed pieces and whole replies, since the last message
    served_s: float | None = None  # the age of the oldest turn that is getting output
    unseen_s: float | None = None  # the age of the oldest turn that has had no output yet
    load_options: Json | None = None  # of the newest turn
    recheck: int = 0  # the number of the latest recheck that no probe has answered, or 0
    suspicion: Suspicion = Suspicion.ODD  # the gravest behind those rechecks


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxiedReply:
    """How one turn ended."""

    model: str
    judged: bool = False  # it counts as a report
    cause: Cause | None = None
    sound: bool = False  # it was judged, and nothing in it asks for a recheck
    varied: bool = False  # it is sound, and has more in it than a broken model writes by chance
    tool_call: bool = False  # it is sound, and calls a tool
    runaway: bool = False  # the proxy ended it or kept it from the client, as it had no end
    out_of_memory: bool = False  # the server's error says so
    findings: tuple[Finding, ...] = ()  # without their details, which quote the reply
    params: Json = field(default_factory=dict)
    load_options: Json | None = None  # None: unknown, or the request was refused
    shape: RequestShape | None = None  # where the reply was garbage
    sound_shape: RequestShape | None = None  # where it was varied
    status: int = 0  # of the server's response; 0 if it gave none
    no_route: bool = False  # a 404 that says nothing of a model


@dataclass(frozen=True, slots=True, kw_only=True)
class TrafficUpdate:
    """From the proxy, about one target."""

    instance: str  # changes when the numbering of rechecks starts again
    url: str  # of the server, to notice that the proxy and the daemon have different configs
    models: Mapping[str, ModelTraffic] = field(default_factory=dict)
    replies: tuple[ProxiedReply, ...] = ()  # since the last message
    waiting: int = 0  # requests and replies that are being held
    bad_replies: int = 0  # garbage and errors that clients got, since the last message
    # How many `replies` and `bad_replies` this proxy had before these. It tells a repeat.
    counted_before: tuple[int, int] | None = None
    cost: Cost = field(default_factory=Cost)  # since this proxy started
    open_requests: int = 0  # of those in `cost`
    unharmed: int = 0  # of those in `cost`: they have ended, and are in no other field of it
    spared: int = 0  # requests that the spare answered, since this proxy started
    continued: int = 0  # cut streams that were finished, since this proxy started
    spare_problem: str = ""  # why the spare failed its latest request, in probed's words
    draining: bool = False  # from an old proxy, which only finishes its open requests


@dataclass(frozen=True, slots=True, kw_only=True)
class AdmissionUpdate:
    """From the daemon, about one target. The defaults let everything pass."""

    shield: bool = (
        False  # the proxy may withhold replies and cut streams; not in a dry run or pause
    )
    server: Admission = field(default_factory=Admission)  # for a model that `models` does not name
    models: Mapping[str, Admission] = field(default_factory=dict)
    by_model: bool = False  # a request's `model` chooses among several
    names: tuple[str, ...] | None = None  # of the running models, if other names may be aliases
    unprobed: bool = False  # the server's process has had no probe yet, and may still be loading
    checked: int = 0  # rechecks up to this number have had their probe
    deferred: bool = False  # the next recheck waits for the rate limit
    muted: tuple[Suspicion, ...] = ()  # these bring no probe for now, after false alarms
    stopped_at: float = 0.0  # when the server was last stopped or restarted on purpose
    epoch: int = 0  # changes whenever the server's process may have, or a model was unloaded
    kind: str = ""  # of server, for the shape of errors

    def admission(self, model: str) -> Admission:
        return self.models.get(model, self.server)


@dataclass(frozen=True, slots=True)
class ProxyMessage:
    """The body of the request."""

    targets: Mapping[str, TrafficUpdate]
    followed: float = 0.0  # the daemon's `loaded_at` after which the proxy last read the config
    problem: str = ""  # why the proxy does not run the config as it then was


@dataclass(frozen=True, slots=True)
class DaemonAnswer:
    """The body of the response. It leaves out any target that the daemon does not watch."""

    targets: Mapping[str, AdmissionUpdate]
    loaded_at: float = 0.0  # when the daemon last read the config; the proxy then reads it too


def encode(message: ProxyMessage | DaemonAnswer) -> Json:
    body: Json = msgspec.to_builtins(message)
    return body


def decode_message(body: object) -> ProxyMessage:
    """Raises ValueError."""
    message = _convert(body, ProxyMessage)
    targets = {name: _bounded(update) for name, update in message.targets.items()}
    return ProxyMessage(targets, message.followed, message.problem[:PROBLEM_MAX_CHARS])


def decode_answer(body: object) -> DaemonAnswer:
    """Raises ValueError."""
    return _convert(body, DaemonAnswer)


def _convert(body: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:  # not a ValueError in every supported msgspec
        raise ValueError(error) from None


def _bounded(update: TrafficUpdate) -> TrafficUpdate:
    """Limit the names, which users choose, and drop any quotation from a reply."""
    models = islice(update.models.items(), MODELS_MAX + 1)  # and UNNAMED
    replies = (
        replace(
            reply,
            model=model_key(reply.model),
            findings=tuple(replace(finding, detail="") for finding in reply.findings),
        )
        for reply in update.replies
    )
    return replace(
        update,
        models={model_key(name): each for name, each in models},
        replies=tuple(replies),
        spare_problem=printable(update.spare_problem[:SPARE_PROBLEM_MAX_CHARS]),
    )
