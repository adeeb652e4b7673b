"""A healthy model's usual reply and speed, and how far a new reply drifts from them. No I/O."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import median
from typing import NamedTuple, Self

from probed.detect import logprob_distance
from probed.servers.base import ProbeReply
from probed.text import clip, quote, redact

SAMPLES = 3
NOISE_MARGIN = 2  # the drift threshold is at least this many times the noise seen while learning
EMBEDDING_DRIFT = 0.02  # in cosine distance

TEXT_MAX = 512
TOKEN_MAX = 64
TOP_MAX = 5
VECTOR_MAX = 256  # damage reaches every dimension, so the first ones are enough
LOGPROB_MIN = -9999.0  # servers spell probability zero in several ways, and JSON has no infinity


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """The parts of a reply that are compared with the baseline."""

    text: str = ""
    top: tuple[tuple[str, float], ...] = ()  # the likeliest first tokens, with their logprobs
    vector: tuple[float, ...] = ()

    @classmethod
    def of(cls, reply: ProbeReply) -> Self:
        top = reply.tokens[0].top[:TOP_MAX] if reply.tokens else ()
        return cls(
            clip(redact(reply.text or reply.reasoning), TEXT_MAX),
            tuple((redact(text)[:TOKEN_MAX], max(logprob, LOGPROB_MIN)) for text, logprob in top),
            reply.vector[:VECTOR_MAX],
        )

    def distance(self, other: Self) -> float | None:
        """Between embeddings or logprobs. None if there are neither, leaving only the texts."""
        if self.vector:
            return _cosine_distance(self.vector, other.vector)
        return logprob_distance(self.top, other.top) if self.top and other.top else None


def _cosine_distance(a: Sequence[float], b: Sequence[float]) -> float:
    if len(a) != len(b):
        return math.inf
    size_a, size_b = math.hypot(*a) or 1, math.hypot(*b) or 1
    return math.dist([x / size_a for x in a], [y / size_b for y in b]) ** 2 / 2


class Drift(NamedTuple):
    distance: float | None = None  # between logprobs
    warning: str = ""  # empty within normal noise


@dataclass(frozen=True, slots=True, kw_only=True)
class Baseline:
    fingerprint: Fingerprint
    noise: float = 0.0  # the largest distance between the replies that it was learned from
    repeats: bool = False  # those replies had the same text, at temperature 0
    first_token_s: float | None = None
    total_s: float = 0.0
    tokens_per_s: float | None = None
    # The speed of a longer reply, where the greeting is too short to time. 0: that was short too.
    timed_tokens_per_s: float | None = None
    vram_share: float | None = None

    def drift(self, now: Fingerprint, threshold: float) -> Drift:
        then = self.fingerprint
        distance = then.distance(now)
        was = f"replied {quote(now.text)}, where the baseline is {quote(then.text)}"
        if distance is None:
            return Drift(None, was if self.repeats and now.text != then.text else "")
        limit = max(_limit(then, threshold), NOISE_MARGIN * self.noise)
        moved = f"moved by {distance:.2f} from the baseline"
        if then.vector:
            return Drift(None, f"the embedding {moved}" if distance > limit else "")
        if distance <= limit:
            return Drift(distance)
        warning = f"the first token's logprobs {moved}"
        return Drift(distance, warning if now.text == then.text else f"{warning}; it {was}")

    def renewed(self, new: Self) -> Self:
        """Take the new reply but keep the old speed: a reboot onto the CPU is not normal."""
        return replace(self, fingerprint=new.fingerprint, noise=new.noise, repeats=new.repeats)


def learn(
    replies: Sequence[ProbeReply], *, threshold: float, sampled: bool, vram_share: float | None
) -> Baseline | None:
    """A baseline, if there are enough replies and they agree. `sampled`: above temperature 0."""
    if len(replies) < SAMPLES:
        return None
    seen = [Fingerprint.of(reply) for reply in replies]
    distances = [a.distance(b) or 0.0 for a, b in combinations(seen, 2)]
    if not all(distance <= _limit(seen[0], threshold) for distance in distances):
        return None
    # The first reply is often the odd one out, since only it misses the prompt cache.
    central = min(seen, key=lambda a: (not a.top, sum(a.distance(b) or 0.0 for b in seen)))
    return Baseline(
        fingerprint=central,
        noise=max(distances),
        repeats=not sampled and len({each.text for each in seen}) == 1,
        first_token_s=_median(reply.first_token_s for reply in replies),
        total_s=median(reply.total_s for reply in replies),
        tokens_per_s=_median(reply.tokens_per_s for reply in replies),
        vram_share=vram_share,
    )


def _limit(fingerprint: Fingerprint, threshold: float) -> float:
    return EMBEDDING_DRIFT if fingerprint.vector else threshold


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
