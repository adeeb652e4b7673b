"""What a request is, by its method and the end of its path. No I/O."""

import re
from dataclasses import dataclass
from enum import Enum, auto


class Dialect(Enum):
    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()
    OLLAMA = auto()


@dataclass(frozen=True, slots=True)
class Route:
    dialect: Dialect
    work: bool = False  # it runs a model, so it is a turn
    judged: bool = False
    monitoring: bool = False  # whoever asks wants the truth at once


_JUDGED = rb"(?:^|/)(?:chat/completions|completions|responses|v1/messages|api/chat|api/generate)$"
_WORK = rb"""(?x) /(?: completion | infill | generate | generate_stream | invocations
    | embed | embeddings? | rerank | reranking | score | classify | pooling | predict
    | audio/(?:speech|transcriptions|translations) | images/(?:generations|edits) )$"""
_MONITORING = rb"/(?:health\w*|ready\w*|live\w*|ping|metrics|api/version|)$"
_DIALECTS = (
    (rb"/v1/messages", Dialect.ANTHROPIC),
    (rb"/responses$", Dialect.RESPONSES),
    (rb"/api/(?!v\d)", Dialect.OLLAMA),
)


def route_of(method: bytes, target: bytes) -> Route:
    path = target.partition(b"?")[0]
    path = path.rstrip(b"/") or path
    dialect = next((each for sign, each in _DIALECTS if re.search(sign, path)), Dialect.OPENAI)
    if method != b"POST":
        return Route(dialect, monitoring=bool(re.search(_MONITORING, path)))
    judged = bool(re.search(_JUDGED, path))
    return Route(dialect, work=judged or bool(re.search(_WORK, path)), judged=judged)
