"""The requests of the deep probes: a long prompt, a long reply, and several questions at once."""

import asyncio
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from random import Random

from probed.model.causes import Cause
from probed.probe.assess import ProbeAssessment
from probed.probe.followups.asking import Answer, Asker, Question
from probed.probe.followups.options import STILL_THINKING, TEMPERATURES, NoEvidence
from probed.probe.followups.questions import COLORS, KINDS, THINGS
from probed.text import quote

FILLER_TOKENS = 8  # in one sentence of filler
SHOWN_CHARS = 80  # of the end of a long reply
ESSAY = "Write a long, detailed essay of at least {} words on the history of {}."
TOPICS = ("bridges", "printing", "farming", "railways", "astronomy", "medicine", "music", "maps")


class Depth(StrEnum):
    """Each is named after its config key."""

    RECALL = "recall_tokens"
    LONG_REPLY = "long_reply_tokens"
    PARALLEL = "parallel_probes"


@dataclass(frozen=True, slots=True)
class Trial:
    depth: Depth
    size: int

    @property
    def key(self) -> str:
        return f"{self.depth}:{self.size}"

    def __str__(self) -> str:
        return {
            Depth.RECALL: "a prompt of {:,} tokens",
            Depth.LONG_REPLY: "a reply of {:,} tokens",
            Depth.PARALLEL: "{} requests at once",
        }[self.depth].format(self.size)


class Flaw(Enum):
    WRONG = auto()  # a weak model gives these too
    LOOP = auto()  # and these
    GARBAGE = auto()
    ERROR = auto()
    CRASH = auto()  # or a hang


@dataclass(frozen=True, slots=True)
class Miss:
    flaw: Flaw
    detail: str

    def then(self, unanswered: NoEvidence) -> "Miss":
        """An error after which nothing answers was a crash. Otherwise raises `unanswered`."""
        if self.flaw is not Flaw.ERROR:
            raise unanswered
        return Miss(Flaw.CRASH, self.detail)


async def run_trial(trial: Trial, asker: Asker, rng: Random) -> Miss | None:
    """Raises NoEvidence."""
    run = {Depth.RECALL: _recall, Depth.LONG_REPLY: _long_reply, Depth.PARALLEL: _parallel}
    return await run[trial.depth](asker, trial.size, rng)


def recall_question(tokens: int, rng: Random) -> Question:
    """A fact, about `tokens` of filler, and a question about the fact. No cache has its prefix."""
    color = rng.choice(COLORS)
    sentences = [f"The {a} is next to the {b}." for a in THINGS for b in THINGS if a != b]
    filler = " ".join(rng.choices(sentences, k=tokens // FILLER_TOKENS))
    fact = f"Note {rng.randrange(10**6)}. The dragon is {color}."
    return Question(f"{fact}\n\n{filler}\n\nWhat color is the dragon?", color)


async def _recall(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    question = recall_question(tokens, rng)
    return _of_answer(Answer(question, await asker.hear(question.prompt)))


async def _long_reply(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    prompt = ESSAY.format(tokens, rng.choice(TOPICS))
    assessed = await asker.hear(prompt, tokens)
    if assessed.loops:  # as a healthy small model's essay often does at temperature 0
        assessed = await asker.hear(prompt, tokens, temperature=TEMPERATURES[-1])
    miss = _of_reply(assessed)
    if miss and assessed.degenerate:
        end = quote((assessed.reply.text or assessed.reply.reasoning)[-SHOWN_CHARS:])
        return Miss(miss.flaw, f"{assessed.cause}, ending in {end}")
    return miss


async def _parallel(asker: Asker, count: int, rng: Random) -> Miss | None:
    """No two questions share an answer. Only one that does better alone shows a fault."""
    questions = rng.sample(KINDS["sentence"], count)
    try:
        async with asyncio.TaskGroup() as group:
            rows = [group.create_task(asker.hear(question.prompt)) for question in questions]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None  # as one request would
    unanswered = None
    for question, row in zip(questions, rows, strict=True):
        try:
            miss = _of_answer(Answer(question, row.result()))
        except NoEvidence as reason:
            unanswered = reason
            continue
        if miss is None:
            continue
        if miss.flaw is Flaw.CRASH:
            return miss
        try:
            alone = _of_answer(Answer(question, await asker.hear(question.prompt)))
        except NoEvidence as reason:
            return miss.then(reason)
        if alone is None or (alone.flaw is Flaw.WRONG and miss.flaw is not Flaw.WRONG):
            return Miss(miss.flaw, f"{miss.detail}; the same question did better alone")
        if alone.flaw in {Flaw.ERROR, Flaw.CRASH}:
            return Miss(Flaw.CRASH, miss.detail)
        if alone.flaw is not Flaw.WRONG:
            unanswered = NoEvidence(f"a question gets garbage alone too: {alone.detail}")
    if unanswered:
        raise unanswered
    return None


def _of_answer(answer: Answer) -> Miss | None:
    if miss := _of_reply(answer.assessed):
        return miss
    if answer.right:
        return None
    if answer.unfinished:
        raise NoEvidence(STILL_THINKING)
    return Miss(
        Flaw.WRONG, f"it answered {quote(answer.text)}, not {quote(answer.question.answer)}"
    )


def _of_reply(assessed: ProbeAssessment) -> Miss | None:
    if assessed.cause is None:
        return None
    if assessed.hidden or not (assessed.degenerate or assessed.broke):
        raise NoEvidence(assessed.detail, silent=assessed.silent)
    if assessed.cause is Cause.RESET or assessed.cut_off:
        return Miss(Flaw.CRASH, assessed.detail)
    if not assessed.degenerate:
        return Miss(Flaw.ERROR, assessed.detail)
    return Miss(Flaw.LOOP if assessed.cause is Cause.LOOP else Flaw.GARBAGE, assessed.detail)
