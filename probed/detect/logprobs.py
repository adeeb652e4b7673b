"""Rules and measures on logprobs: NaN, flat logits, drift, and the penalty that ends a loop."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from probed.detect.types import Finding, Thresholds, Token

BASELINE_TOP = 5
FLAT_MIN_TOKENS = 4
LOOP_MIN_COPIES = 3


@dataclass(frozen=True, slots=True)
class PenaltyAdvice:
    """Either penalty alone would have made the model pick something other than `token`."""

    token: str
    frequency: float
    presence: float


def nan_logprobs(tokens: Sequence[Token], limits: Thresholds) -> Finding | None:
    """NaN logprobs. Real NaN spreads to every later token, so a single null is only a quirk."""
    count = sum(math.isnan(token.logprob) for token in tokens)
    limit = min(limits.nan_tokens, len(tokens))
    if count == 0 or count < limit:
        return None
    return Finding("nan", "nan", count, limit, f"{count} of {len(tokens)} logprobs are NaN")


def flat_logprobs(tokens: Sequence[Token], limits: Thresholds) -> Finding | None:
    """Flat logits: with all equal, even the best token has a logprob of -ln(vocabulary size)."""
    # Some servers send -9999 for a logprob that they did not compute.
    surprises = sorted(-token.logprob for token in tokens if token.logprob > -9999)
    if len(surprises) < FLAT_MIN_TOKENS:
        return None
    median = surprises[len(surprises) // 2]
    if median <= limits.surprise:
        return None
    detail = f"the model prefers no token: the median logprob is {-median:.1f}"
    return Finding("surprise", "nan", median, limits.surprise, detail)


def logprob_distance(
    baseline_top: Sequence[tuple[str, float]], top: Sequence[tuple[str, float]]
) -> float:
    """The largest change of logprob among the baseline's five likeliest first tokens.

    A token that left the list counts as the lowest listed. NaN, or no list, is infinitely far.
    """
    if not baseline_top:
        return 0.0
    if not top or any(math.isnan(logprob) for _, logprob in (*baseline_top, *top)):
        return math.inf
    lowest = min(logprob for _, logprob in top)
    likeliest = sorted(baseline_top, key=lambda pair: -pair[1])[:BASELINE_TOP]
    # Partial characters all print alike, so a token may be listed twice. Keep its likeliest.
    before, after = dict(sorted(likeliest)), dict(sorted(top))
    pairs = ((logprob, after.get(text, lowest)) for text, logprob in before.items())
    return max(0.0 if old == new else abs(old - new) for old, new in pairs)


def penalty_advice(tokens: Sequence[Token]) -> PenaltyAdvice | None:
    """The smallest penalties, in hundredths, that would have changed a looping token.

    The frequency penalty takes f * count from a logit, the presence penalty p if count > 0. A gap
    between logprobs equals the gap between logits, so the listed rivals are all that is needed.
    None if nothing loops, or no rival that the penalties would spare is listed.
    """
    totals = Counter(token.text for token in tokens)
    # The token limit may have cut the last copy short, so some of its tokens come once less.
    often = max(max(totals.values(), default=0) - 1, LOOP_MIN_COPIES)
    frequency: dict[str, float] = {}
    presence: dict[str, float] = {}
    for text, gap, count, rival_count in _contests(tokens):
        if totals[text] >= often and count > rival_count:
            frequency[text] = min(frequency.get(text, math.inf), gap / (count - rival_count))
            if rival_count == 0:
                presence[text] = min(presence.get(text, math.inf), gap)
    if not presence:
        return None
    text = min(presence, key=frequency.__getitem__)
    return PenaltyAdvice(text, _just_above(frequency[text]), _just_above(presence[text]))


def _contests(tokens: Sequence[Token]) -> Iterator[tuple[str, float, int, int]]:
    """For each token and rival: the token, its lead, and how often each of the two came before."""
    seen: Counter[str] = Counter()
    for token in tokens:
        for rival, logprob in token.top:
            gap = token.logprob - logprob
            if 0 <= gap < 9999:
                yield token.text, gap, seen[token.text], seen[rival]
        seen[token.text] += 1


def _just_above(value: float) -> float:
    """The next hundredth up, since a penalty that only ties changes nothing."""
    return (math.floor(round(value * 100, 6)) + 1) / 100
