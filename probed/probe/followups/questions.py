"""Requests whose right answer is known: simple questions, and output under a JSON schema.

Drift alone proves nothing, so a drifting model is asked kinds of questions that it used to pass.
A `Calibration` maps each kind to how many of its variants the model has passed while healthy, or
to UNRELIABLE after one miss. A kind can be used once it reaches CALIBRATION_PASSES.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from probed.detect import visible_text
from probed.model.causes import SILENCE, Cause
from probed.probe.assess import ProbeAssessment
from probed.probe.followups.options import STILL_THINKING, Asker, GaveWay, NoEvidence
from probed.text import quote

Calibration = Mapping[str, int]

CALIBRATION_PASSES = 3
UNRELIABLE = -1
CALIBRATION_REQUESTS = 3  # per probe
BACK_OFF_S = 300  # after a calibration question got no answer
# A weak model misses some variants of a kind that it knows. So it fails only by missing this many
# in a row, shared between two kinds if it has two.
MISSES = 6
KINDS_TO_FAIL = 2
EXAMINE_EVERY_S = 300  # while a drifting model passes
SPOT_CHECK_EVERY_S = 6 * 3600  # without drift
# The step between variants. It is coprime with every kind's count, so all come before any repeats.
STRIDE = 11

JSON_EVERY_S = 600
JSON_TOKENS = 64
JSON_PROMPT = 'Reply in JSON with the key "greeting", set to "hello" or "hi".'
JSON_SCHEMA = {
    "type": "object",
    "properties": {"greeting": {"type": "string", "enum": ["hello", "hi"]}},
    "required": ["greeting"],
    "additionalProperties": False,
}

_NOT_ABOUT_THE_SCHEMA = SILENCE | {Cause.OVERLOADED, Cause.LOADING, Cause.REFUSED}


@dataclass(frozen=True, slots=True)
class Question:
    prompt: str
    answer: str  # words that must appear, in this order


@dataclass(frozen=True, slots=True)
class Answer:
    question: Question
    assessed: ProbeAssessment

    @property
    def text(self) -> str:
        return visible_text(self.assessed.reply.text)

    @property
    def right(self) -> bool:
        said = iter(re.findall(r"[^\W_]+", self.text.casefold()))
        return all(word in said for word in self.question.answer.casefold().split())

    @property
    def unfinished(self) -> bool:
        """Whether the model was still thinking when its tokens ran out."""
        return self.assessed.reasoning_hidden or not (self.assessed.cause or self.text)

    def __str__(self) -> str:
        return f"{quote(self.question.prompt)} got {quote(self.text)}"


async def answer_to(question: Question, asker: Asker) -> Answer:
    """Ask the question. Raises NoEvidence if the request fails, though not for garbage."""
    assessed = await asker.request(question.prompt)
    if assessed.cause and not assessed.degenerate:
        raise NoEvidence(assessed.detail)
    return Answer(question, assessed)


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
    """Asks one model its known-answer questions, and decides when they are due."""

    def __init__(self, rng: Random) -> None:
        self.failure = ""  # what the model got wrong, if it failed its latest examination
        self._rng = rng
        self._next_variant: dict[str, int] = {}
        self._examine_at = self._calibrate_at = -math.inf
        self._spot_check_at: float | None = None

    def make_due(self) -> None:
        """Do not wait before the next examination."""
        self._examine_at = -math.inf

    async def examine(self, asker: Asker, calibration: Calibration, now: float) -> None:
        """Test the model and set `failure`, unless it passed recently. Raises NoEvidence."""
        if now >= self._examine_at:
            self.failure = await self._find_failure(asker, reliable(calibration))
            self._examine_at = now if self.failure else now + EXAMINE_EVERY_S

    async def calibrate(self, asker: Asker, calibration: Calibration, now: float) -> Calibration:
        """Ask a healthy model the few questions that are due, and return the new calibration."""
        self.failure = ""
        if self._spot_check_at is None:
            self._spot_check_at = now + SPOT_CHECK_EVERY_S
        counts = dict(calibration)
        try:
            if uncalibrated(counts) and now >= self._calibrate_at:
                await self._qualify(asker, counts)
            elif now >= self._spot_check_at and reliable(counts):
                kind = self._rng.choice(reliable(counts))
                # With no drift, a miss means that this kind is unreliable: calibrate it anew.
                if await self._miss(asker, kind, MISSES // KINDS_TO_FAIL):
                    del counts[kind]
                self._spot_check_at = now + SPOT_CHECK_EVERY_S
        except NoEvidence:
            self._calibrate_at = now + BACK_OFF_S
            if now >= self._spot_check_at:
                self._spot_check_at = now + SPOT_CHECK_EVERY_S
        except GaveWay:
            pass  # the answers so far still count
        return counts

    async def _qualify(self, asker: Asker, counts: dict[str, int]) -> None:
        for _ in range(CALIBRATION_REQUESTS):
            if not asker.has_time or not (kinds := uncalibrated(counts)):
                return
            answer = await answer_to(self._draw(kinds[0]), asker)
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
        """Ask up to `tries` questions of one kind. Returns the last answer if all were wrong."""
        answer = None
        for _ in range(tries):
            answer = await answer_to(self._draw(kind), asker)
            if answer.right or answer.unfinished:
                return None
        return answer

    def _draw(self, kind: str) -> Question:
        variants = KINDS[kind]
        place = self._next_variant.get(kind, self._rng.randrange(len(variants)))
        self._next_variant[kind] = (place + STRIDE) % len(variants)
        return variants[place]


class JsonCheck:
    """Checks output under a JSON schema, for `json_probe`.

    A failure does not bring the next check forward, since the request may have caused a crash.
    """

    def __init__(self) -> None:
        self._due = -math.inf
        self._problem = ""

    async def problem(self, asker: Asker, now: float) -> str:
        """What the latest check found, or "". Runs a new one if it is due."""
        if now >= self._due:
            # The first is not optional: until then, nothing shows that schemas work.
            asker = replace(asker, optional=self._due > -math.inf)
            due, self._due = self._due, now + JSON_EVERY_S
            try:
                with suppress(NoEvidence):
                    self._problem = await _json_problem(asker)
            except GaveWay:
                self._due = due
        return self._problem


async def _json_problem(asker: Asker) -> str:
    assessed = await asker.request(JSON_PROMPT, JSON_TOKENS, JSON_SCHEMA)
    reply = assessed.reply
    if assessed.cause in _NOT_ABOUT_THE_SCHEMA:
        raise NoEvidence(assessed.detail)
    if reply.fault:
        return f"a plain request passes, but one with a JSON schema fails: {reply.fault.detail}"
    text = visible_text(reply.text)
    if not text and reply.finish_reason == "length":
        raise NoEvidence(STILL_THINKING)
    with suppress(ValueError, RecursionError):
        if json.loads(text) in ({"greeting": "hello"}, {"greeting": "hi"}):
            return ""
    return f"the reply does not match the JSON schema: {quote(text)}"
