"""Known-answer questions: the second witness, since drift alone proves nothing.

A calibration maps each kind of question to how many of its variants the model has passed while
healthy, or to UNRELIABLE after one miss. A kind counts at CALIBRATION_PASSES.
"""

import math
from collections.abc import Mapping, Sequence
from random import Random

from probed.probe.followups.asking import Answer, Asker, Question
from probed.probe.followups.options import NoEvidence

Calibration = Mapping[str, int]

CALIBRATION_PASSES = 3
UNRELIABLE = -1
CALIBRATION_REQUESTS = 3  # per probe
BACK_OFF_S = 300  # after a question that could wait got no answer
# A weak model misses some variants of a kind that it knows. So it fails only by missing this many
# in a row, shared between two kinds if it has two.
MISSES = 6
KINDS_TO_FAIL = 2
EXAMINE_EVERY_S = 300  # while a drifting model passes
SPOT_CHECK_EVERY_S = 6 * 3600  # without drift
# Shares no factor with any kind's number of variants, so that none comes twice before all came.
STRIDE = 11


def _pairs(template: str, pairs: str) -> tuple[Question, ...]:
    split = (pair.split(":") for pair in pairs.split())
    return tuple(Question(template.format(given), answer) for given, answer in split)


THINGS = ("apple", "bottle", "candle", "castle", "garden", "mirror", "pencil", "rabbit", "window")
COLORS = ("red", "green", "blue", "yellow", "purple", "black")

KINDS: Mapping[str, Sequence[Question]] = {
    "sentence": tuple(
        Question(f"Repeat this sentence: The {a} is near the {b}.", f"{a} near {b}")
        for a in THINGS
        for b in THINGS
        if a != b
    ),
    "capital": _pairs(
        "What is the capital of {}?",
        "France:Paris Italy:Rome Japan:Tokyo Germany:Berlin Spain:Madrid Russia:Moscow "
        "Egypt:Cairo Greece:Athens",
    ),
    "color": tuple(
        Question(f"The {thing} is {color}. What color is the {thing}?", color)
        for thing in ("car", "door", "hat", "cup", "box", "chair")
        for color in COLORS
    ),
    "opposite": _pairs(
        "What is the opposite of {}?",
        "hot:cold up:down day:night good:bad fast:slow wet:dry left:right true:false",
    ),
    "plural": _pairs(
        "What is the plural of {}?",
        "child:children mouse:mice foot:feet tooth:teeth woman:women man:men knife:knives",
    ),
    "sum": tuple(
        Question(f"What is {a} + {b}? Reply with the number only.", str(a + b))
        for a in range(11, 20)
        for b in range(3, 10)
    ),
}


def reliable(calibration: Calibration) -> list[str]:
    return [kind for kind in KINDS if calibration.get(kind, 0) >= CALIBRATION_PASSES]


def uncalibrated(calibration: Calibration) -> list[str]:
    return [kind for kind in KINDS if 0 <= calibration.get(kind, 0) < CALIBRATION_PASSES]


class Quiz:
    """Asks one model its questions, and decides when."""

    def __init__(self, rng: Random) -> None:
        self.failure = ""  # the evidence, if the model failed its latest examination
        self._rng = rng
        self._next_variant: dict[str, int] = {}
        self._examine_at = self._calibrate_at = -math.inf
        self._spot_check_at: float | None = None

    def hurry(self) -> None:
        """Do not wait before the next examination."""
        self._examine_at = -math.inf

    async def examine(self, asker: Asker, calibration: Calibration, now: float) -> None:
        """Set `failure`, unless the model passed a short while ago. Raises NoEvidence."""
        if now >= self._examine_at:
            self.failure = await self._find_failure(asker, reliable(calibration))
            self._examine_at = now if self.failure else now + EXAMINE_EVERY_S

    async def calibrate(self, asker: Asker, calibration: Calibration, now: float) -> Calibration:
        """The calibration after a few more questions, if any are due. Only for a healthy model."""
        self.failure = ""
        if self._spot_check_at is None:
            self._spot_check_at = now + SPOT_CHECK_EVERY_S
        counts = dict(calibration)
        try:
            if uncalibrated(counts) and now >= self._calibrate_at:
                await self._qualify(asker, counts)
            elif now >= self._spot_check_at and reliable(counts):
                self._spot_check_at = now + SPOT_CHECK_EVERY_S
                kind = self._rng.choice(reliable(counts))
                # Without drift the question is to blame, and must earn its place again.
                if await self._miss(asker, kind, MISSES // KINDS_TO_FAIL):
                    del counts[kind]
        except NoEvidence:
            self._calibrate_at = now + BACK_OFF_S
        return counts

    async def _qualify(self, asker: Asker, counts: dict[str, int]) -> None:
        for _ in range(CALIBRATION_REQUESTS):
            if not asker.has_time or not (kinds := uncalibrated(counts)):
                return
            answer = await asker.answer(self._draw(kinds[0]))
            counts[kinds[0]] = counts.get(kinds[0], 0) + 1 if answer.right else UNRELIABLE

    async def _find_failure(self, asker: Asker, kinds: Sequence[str]) -> str:
        needed = min(KINDS_TO_FAIL, len(kinds))
        failed: list[Answer] = []
        for place, kind in enumerate(kinds):
            if len(failed) + len(kinds) - place < needed:
                break
            if miss := await self._miss(asker, kind, MISSES // needed):
                failed.append(miss)
            if len(failed) == needed:
                examples = " and ".join(map(str, failed))
                return f"missed {MISSES} questions of kinds that it used to pass: {examples}"
        return ""

    async def _miss(self, asker: Asker, kind: str, tries: int) -> Answer | None:
        """The last answer, if `tries` in a row were wrong."""
        answer = None
        for _ in range(tries):
            answer = await asker.answer(self._draw(kind))
            if answer.right or answer.unfinished:
                return None
        return answer

    def _draw(self, kind: str) -> Question:
        variants = KINDS[kind]
        place = self._next_variant.get(kind, self._rng.randrange(len(variants)))
        self._next_variant[kind] = (place + STRIDE) % len(variants)
        return variants[place]
