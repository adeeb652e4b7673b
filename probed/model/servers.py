"""What a model server holds, and its engine's counters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

MODELS_MAX = 32  # loaded at once on one server


class Residence(StrEnum):
    READY = auto()
    LOADING = auto()
    ASLEEP = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """A model that the server holds, or that the config names."""

    name: str
    residence: Residence = Residence.READY
    digest: str = ""  # changes when the weights behind the name do
    embedding: bool = False  # it cannot chat
    reranks: bool = False  # it can only rank passages; this outranks `embedding`
    cannot_wake: bool = False  # it is ASLEEP, and no request can wake or load it
    context_length: int | None = None
    vram_share: float | None = None
    upstream: str | None = None  # where a proxy runs it
    expires: bool = False  # it has an idle timer, which a probe would reset
    idle_s: float | None = None  # that timer's length, where known
    use_mark: str | None = None  # changes whenever a request to it ends
    in_use: bool = False  # a request is known to be in flight
    failure: str = ""  # the server says that it died or could not be loaded, in these words
    corrupted: int | None = None  # how many requests the server has found NaN in since its start


@dataclass(frozen=True, slots=True)
class Progress:
    """The engine's own counters. A rise in any of them is work done."""

    counters: Mapping[str, float]
    running: int | None  # None: the engine does not say
    waiting: int = 0
    per_batch: bool = False  # they move only when a batch ends, which can take minutes
    # `running` and `waiting` too move only when a step ends, so an engine at work may read as idle.
    between_steps: bool = False
    # They are a scheduler's, and also rise while no reply comes out of the server.
    before_output: bool = False
    engines: Mapping[str, "Progress"] = field(default_factory=dict)  # if there are several
