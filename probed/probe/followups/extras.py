"""The opt-in probes, for faults that a short plain request does not reach."""

import json
import math
from contextlib import suppress
from random import Random

from probed.detect import visible_text
from probed.model import SILENCE, Cause, Warn
from probed.probe.followups.asking import Asker, Question
from probed.probe.followups.options import NoEvidence
from probed.probe.followups.questions import COLORS, THINGS
from probed.probe.verdict import Observation
from probed.text import quote

RECALL_EVERY_S = 3600
RECALL_PASSES = 3  # in a row, before a miss counts
RECALL_MISSES = 2  # in a row, within one probe
RECALL_MARGIN_TOKENS = 512  # of context, for the template and the answer
FILLER_TOKENS = 8  # in one sentence of filler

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
_STILL_THINKING = "the model was still thinking at the token limit"


def recall_question(tokens: int, rng: Random) -> Question:
    """A fact, about `tokens` of filler, and a question about the fact. No cache has its prefix."""
    color = rng.choice(COLORS)
    sentences = [f"The {a} is next to the {b}." for a in THINGS for b in THINGS if a != b]
    filler = " ".join(rng.choices(sentences, k=tokens // FILLER_TOKENS))
    fact = f"Note {rng.randrange(10**6)}. The dragon is {color}."
    return Question(f"{fact}\n\n{filler}\n\nWhat color is the dragon?", color)


class RecallCheck:
    """Whether the model still knows how a long prompt began."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._due = -math.inf
        self._miss = ""  # the latest finding

    def hurry(self) -> None:
        self._due = -math.inf

    async def run(
        self, found: Observation, asker: Asker, context: int | None, passes: int, now: float
    ) -> int:
        """`passes` counts those in a row while healthy. Returns its new value."""
        if context and asker.target.recall_tokens + RECALL_MARGIN_TOKENS > context:
            # Ollama would cut the prompt without a word, and the model would seem to forget.
            found.advice.append(f"lower recall_tokens: the context holds {context} tokens")
            return passes
        counts = passes >= RECALL_PASSES
        if now >= self._due and (counts or Warn.DRIFT not in found.warnings):
            try:
                self._miss = await self._ask(asker, RECALL_MISSES if counts else 1)
            except NoEvidence as reason:
                if counts and self._miss:
                    found.unsettled = (
                        f"it failed a long prompt, and the next got no answer: {reason}"
                    )
                else:
                    found.advice.append(f"the long prompt got no answer: {reason}")
                    self._due = now + RECALL_EVERY_S
                return passes
            if not counts:
                passes = 0 if self._miss else passes + 1
            unsettled = self._miss if counts else 0 < passes < RECALL_PASSES
            self._due = now if unsettled else now + RECALL_EVERY_S
        if self._miss and counts:
            found.missed = f"it no longer recalls a long prompt: {self._miss}"
        elif self._miss:
            found.advice.append(f"it does not recall a long prompt: {self._miss}")
        return passes

    async def _ask(self, asker: Asker, tries: int) -> str:
        """The last answer, if `tries` in a row were wrong. Raises NoEvidence."""
        tokens = asker.target.recall_tokens
        for _ in range(tries):
            answer = await asker.answer(recall_question(tokens, self._rng))
            if answer.right:
                return ""
            if answer.unfinished:
                raise NoEvidence(_STILL_THINKING)
        expected = quote(answer.question.answer)
        return f"after {tokens} tokens it answered {quote(answer.text)}, not {expected}"


class JsonCheck:
    """Whether output follows a JSON schema. Asks no sooner after a failure: that can be a crash."""

    def __init__(self) -> None:
        self._due = -math.inf
        self._problem = ""

    async def run(self, found: Observation, asker: Asker, now: float) -> None:
        if now >= self._due:
            self._due = now + JSON_EVERY_S
            with suppress(NoEvidence):
                self._problem = await _json_problem(asker)
        found.schema_problem = self._problem


async def _json_problem(asker: Asker) -> str:
    assessed = await asker.hear(JSON_PROMPT, JSON_TOKENS, JSON_SCHEMA)
    reply = assessed.reply
    if assessed.cause in _NOT_ABOUT_THE_SCHEMA:
        raise NoEvidence(assessed.detail)
    if reply.fault:
        return f"a plain request passes, but one with a JSON schema fails: {reply.fault.detail}"
    text = visible_text(reply.text)
    if not text and reply.finish_reason == "length":
        raise NoEvidence(_STILL_THINKING)
    with suppress(ValueError, RecursionError):
        if json.loads(text) in ({"greeting": "hello"}, {"greeting": "hi"}):
            return ""
    return f"the reply does not match the JSON schema: {quote(text)}"
