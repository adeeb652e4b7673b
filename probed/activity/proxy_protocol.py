"""What the proxy and the daemon tell each other, in `POST /proxy`. It never holds users' text.

The proxy repeats all that is still open each time, so either side may restart at any moment.
Unknown keys are ignored, since an upgrade reaches the two one after the other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from probed.detect import Finding
from probed.model import Json
from probed.model.causes import Cause
from probed.model.traffic import Admission, Admit, RequestShape

MODELS_MAX = 64  # named in one message, for each target
NAME_MAX_CHARS = 200
UNNAMED = ""  # stands for any model, where a request's is unknown


def model_key(name: str) -> str:
    """One spelling for all those by which Ollama knows a model.

    >>> model_key("library/Llama3:latest")
    'llama3'
    """
    name = name[:NAME_MAX_CHARS].lower().removeprefix("registry.ollama.ai/")
    return name.removeprefix("library/").removesuffix(":latest")


@dataclass(slots=True, kw_only=True)
class ModelTraffic:
    """One model's requests at this moment."""

    turns: int = 0
    streams: int = 0  # of those turns
    streams_begun: int = 0
    outputs: int = 0  # streamed pieces and whole replies, since the last message
    # The ages of the oldest turn that is seen to be served, and of the oldest with nothing to see.
    served_s: float | None = None
    unseen_s: float | None = None
    load_options: Json | None = None  # of the newest turn
    recheck: int = 0  # the number of the latest that awaits a probe

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        counts = ("turns", "streams", "streams_begun", "outputs", "recheck")
        return cls(
            **{key: int(sent.get(key, 0)) for key in counts},
            served_s=_seconds(sent.get("served_s")),
            unseen_s=_seconds(sent.get("unseen_s")),
            load_options=_options(sent.get("load_options")),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxiedReply:
    """How one turn ended."""

    model: str
    judged: bool = False  # it counts as a report
    cause: Cause | None = None
    sound: bool = False  # judged, and beyond doubt
    out_of_memory: bool = False  # by the words of the server's error
    findings: tuple[Finding, ...] = ()  # without their details
    params: Json = field(default_factory=dict)
    load_options: Json | None = None  # None: unknown, or the request was refused
    shape: RequestShape | None = None  # where the reply was garbage

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(
            model=model_key(sent["model"]),
            **{key: bool(sent.get(key)) for key in ("judged", "sound", "out_of_memory")},
            cause=_cause(sent.get("cause")),
            findings=tuple(
                Finding(str(f["rule"]), str(f["cause"]), float(f["measured"]), f["threshold"], "")
                for f in sent.get("findings", ())
            ),
            params=dict(sent.get("params", {})),
            shape=_shape(sent.get("shape")),
            load_options=_options(sent.get("load_options")),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class TrafficUpdate:
    """From the proxy, about one target."""

    instance: str  # changes when the numbers of doubts begin anew
    url: str  # of the server, so that two configs that differ are noticed
    models: Mapping[str, ModelTraffic] = field(default_factory=dict)
    replies: tuple[ProxiedReply, ...] = ()  # since the last message
    waiting: int = 0  # requests and replies that are being held
    bad_replies: int = 0  # garbage and errors that clients got, since the last message

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        models = list(sent.get("models", {}).items())[: MODELS_MAX + 1]
        return cls(
            instance=str(sent["instance"]),
            url=str(sent["url"]),
            models={model_key(name): ModelTraffic.from_json(each) for name, each in models},
            replies=tuple(map(ProxiedReply.from_json, sent.get("replies", ()))),
            waiting=int(sent.get("waiting", 0)),
            bad_replies=int(sent.get("bad_replies", 0)),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class AdmissionUpdate:
    """From the daemon, about one target."""

    shield: bool = False  # whether anything may be held or cut
    server: Admission = field(default_factory=Admission)  # for a model that `models` does not name
    models: Mapping[str, Admission] = field(default_factory=dict)
    by_model: bool = False  # a request's `model` chooses among several
    names: tuple[str, ...] | None = None  # of the models that run, where others may be aliases
    checked: int = 0  # doubts up to this number have had their probe
    deferred: bool = False  # the next such probe waits for the rate limit
    run: int = 0  # changes whenever the server's process may have, or a model was unloaded
    kind: str = ""  # of server, for the shape of errors

    def admission(self, model: str) -> Admission:
        return self.models.get(model, self.server)

    @classmethod
    def from_json(cls, sent: Json) -> Self:
        return cls(
            **{key: bool(sent.get(key)) for key in ("shield", "by_model", "deferred")},
            server=_admission(sent["server"]),
            models={name: _admission(each) for name, each in sent["models"].items()},
            names=None if sent.get("names") is None else tuple(map(str, sent["names"])),
            checked=int(sent["checked"]),
            run=int(sent["run"]),
            kind=str(sent.get("kind", "")),
        )


def _admission(sent: Json) -> Admission:
    return Admission(
        Admit(sent["admit"]),
        str(sent.get("why", "")),
        _cause(sent.get("cause")),
        int(sent.get("due_s", 0)),
    )


def _shape(sent: Json | None) -> RequestShape | None:
    keys = ("prompt_tokens", "reply_tokens", "parallel")
    return RequestShape(**{key: int(sent.get(key, 0)) for key in keys}) if sent else None


def _cause(name: Any) -> Cause | None:
    return None if name is None else Cause(name)


def _seconds(value: Any) -> float | None:
    return None if value is None else float(value)


def _options(value: Any) -> Json | None:
    return None if value is None else dict(value)
