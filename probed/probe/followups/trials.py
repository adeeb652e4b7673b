"""The requests of a deep probe, and what their replies show."""

import asyncio
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum, auto
from random import Random

from probed.detect.markup import split_thinking
from probed.model import Json
from probed.model.causes import Cause
from probed.probe.assess import ProbeAssessment, assess
from probed.probe.followups.options import (
    ANSWER_TOKENS,
    DECAYED,
    STILL_THINKING,
    TEMPERATURES,
    Asker,
    NoEvidence,
)
from probed.probe.followups.questions import COLORS, KINDS, THINGS, Answer, Question
from probed.probe.followups.tools import TOOL, TOOL_PROMPT, TOOL_TOKENS, call_as_text, call_problem
from probed.reply.errors import server_is_down
from probed.text import quote

FILLER_TOKENS = 8  # in one sentence of filler
SHOWN_CHARS = 80  # of the end of a long reply
CITY_MAX_CHARS = 16  # a shorter argument may be wrong, but is too little to call garbage
ESSAY = "Write a long, detailed essay of at least {} words on the history of {}."
TOPICS = ("bridges", "printing", "farming", "railways", "astronomy", "medicine", "music", "maps")


class Depth(StrEnum):
    """The kinds of deep probe. Each value is its config key."""

    RECALL = "recall_tokens"
    LONG_REPLY = "long_reply_tokens"
    PARALLEL = "parallel_probes"
    TOOLS = "tool_probe"


@dataclass(frozen=True, slots=True)
class Trial:
    """One kind of deep probe at one size."""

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
            Depth.TOOLS: "a tool call",
        }[self.depth].format(self.size)


TOOL_CALL = Trial(Depth.TOOLS, 1)  # it has no other size


class Flaw(IntEnum):
    """From the mildest to the gravest."""

    WRONG = auto()  # a healthy but weak model can do this
    LOOP = auto()  # and this, or an empty reply, or one that decays
    ONCE = auto()  # garbage that the next try did not repeat
    GARBAGE = auto()
    ERROR = auto()
    HANG = auto()  # of a tool call that the model used to make
    CRASH = auto()  # or a hang


@dataclass(frozen=True, slots=True)
class Miss:
    flaw: Flaw
    detail: str

    def then(self, unanswered: NoEvidence) -> "Miss":
        """This miss, given that the next request got no answer.

        After an error, that means a crash. After any other flaw, `unanswered` is raised.
        """
        if self.flaw is not Flaw.ERROR:
            raise unanswered
        return Miss(Flaw.CRASH, self.detail)


async def run_trial(trial: Trial, asker: Asker, rng: Random, *, graded: bool) -> Miss | None:
    """Unless `graded`, any sound reply to a long prompt will do. Raises NoEvidence."""
    if trial == TOOL_CALL:
        return await _tool_call(asker)
    recall = _recall if graded else _long_prompt
    run = {Depth.RECALL: recall, Depth.LONG_REPLY: _long_reply, Depth.PARALLEL: _parallel}
    return await run[trial.depth](asker, trial.size, rng)


def _recall_question(tokens: int, rng: Random) -> Question:
    """A fact, `tokens` of filler, then a question. The random note defeats the prompt cache."""
    color = rng.choice(COLORS)
    sentences = [f"The {a} is next to the {b}." for a in THINGS for b in THINGS if a != b]
    filler = " ".join(rng.choices(sentences, k=tokens // FILLER_TOKENS))
    fact = f"Note {rng.randrange(10**6)}. The dragon is {color}."
    return Question(f"{fact}\n\n{filler}\n\nWhat color is the dragon?", color)


async def _recall(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    question = _recall_question(tokens, rng)
    return _miss_in_answer(Answer(question, await asker.request(question.prompt)))


async def _long_prompt(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    prompt = _recall_question(tokens, rng).prompt
    return _miss_in_reply(await _request_past_loop(asker, prompt, ANSWER_TOKENS))


async def _request_past_loop(
    asker: Asker, prompt: str, tokens: int, tools: tuple[Json, ...] = ()
) -> ProbeAssessment:
    """Ask again after a loop, which a healthy small model often falls into at temperature 0."""
    assessed = await asker.request(prompt, tokens, tools=tools)
    if assessed.loops and not assessed.certain:
        retry = await asker.request(prompt, tokens, temperature=TEMPERATURES[-1], tools=tools)
        return replace(retry, penalised=True)
    return assessed


async def _long_reply(asker: Asker, tokens: int, rng: Random) -> Miss | None:
    assessed = await _request_past_loop(asker, ESSAY.format(tokens, rng.choice(TOPICS)), tokens)
    miss = _miss_in_reply(assessed)
    if miss and assessed.degenerate:
        end = quote((assessed.reply.text or assessed.reply.reasoning)[-SHOWN_CHARS:])
        return Miss(miss.flaw, f"{assessed.cause and assessed.cause.in_words}, ending in {end}")
    return miss


async def _parallel(asker: Asker, count: int, rng: Random) -> Miss | None:
    """Ask different questions at once, and judge every reply, the worst first.

    Garbage speaks for itself. Any other miss counts only if that question does better alone.
    """
    questions = rng.sample(KINDS["sentence"], count)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(asker.request(question.prompt)) for question in questions]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None  # as a single request would raise it
    unanswered, misses = None, []
    for question, task in zip(questions, tasks, strict=True):
        try:
            if miss := _miss_in_answer(Answer(question, task.result())):
                misses.append((question, miss))
        except NoEvidence as reason:
            unanswered = reason
    for question, miss in sorted(misses, key=lambda each: -each[1].flaw):
        if miss.flaw in {Flaw.GARBAGE, Flaw.CRASH}:
            return miss
        try:
            alone = _miss_in_answer(Answer(question, await asker.request(question.prompt)))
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


async def _tool_call(asker: Asker) -> Miss | None:
    assessed = await _request_past_loop(asker, TOOL_PROMPT, TOOL_TOKENS, (TOOL,))
    reply, cause = assessed.reply, assessed.cause
    if cause in {Cause.BAD_REQUEST, Cause.GRAMMAR} and reply.fault:
        return Miss(Flaw.WRONG, assessed.detail)  # a refusal, which harms no engine
    # A server that cannot read a call drops it, or passes it on with the model's own markers.
    unread = cause in {Cause.EMPTY, Cause.BAD_REQUEST} or (
        cause is Cause.SPECIAL_TOKENS and call_as_text(reply) and not assessed.certain
    )
    if not unread and (miss := _miss_in_reply(assessed)):
        # A second try would make Ollama load the model again, and crash it again.
        died = miss.flaw is Flaw.ERROR and reply.fault and server_is_down(reply.fault)
        return Miss(Flaw.CRASH, miss.detail) if died else miss
    if miss := _garbage_in_arguments(assessed, asker):
        return miss
    if not (problem := call_problem(reply)):
        return None
    thought = reply.reasoning or asker.options.hidden_tokens or split_thinking(reply.text)[0]
    if thought and reply.finish_reason == "length":
        raise NoEvidence(STILL_THINKING)
    return Miss(Flaw.WRONG, problem)


def _garbage_in_arguments(assessed: ProbeAssessment, asker: Asker) -> Miss | None:
    """Users' arguments may hold any data. These should name a city, so the rules for text apply."""
    values = (call.arguments.split(":", 1)[-1].strip('"} \n') for call in assessed.reply.calls)
    for value in (each for each in values if len(each) > CITY_MAX_CHARS):
        as_text = replace(assessed.reply, text=value, reasoning="", calls=())
        found = replace(assess(as_text, TOOL_PROMPT, asker.target), penalised=assessed.penalised)
        if found.degenerate and (miss := _miss_in_reply(found)):
            return Miss(miss.flaw, f"in its arguments, {miss.detail}")
    return None


def _miss_in_answer(answer: Answer) -> Miss | None:
    if miss := _miss_in_reply(answer.assessed):
        return miss
    if answer.right:
        return None
    if answer.unfinished:
        raise NoEvidence(STILL_THINKING)
    return Miss(
        Flaw.WRONG, f"it answered {quote(answer.text)}, not {quote(answer.question.answer)}"
    )


def _miss_in_reply(assessed: ProbeAssessment) -> Miss | None:
    if assessed.cause is None:
        return None
    if assessed.reasoning_hidden or not (assessed.degenerate or assessed.engine_error):
        raise NoEvidence(assessed.detail, silent=assessed.silent)
    if assessed.cause is Cause.RESET or assessed.cut_off:
        return Miss(Flaw.CRASH, assessed.detail)
    if not assessed.degenerate:
        return Miss(Flaw.ERROR, assessed.detail)
    if assessed.decays and assessed.penalised:
        raise NoEvidence(DECAYED)
    weak = assessed.decays or assessed.cause in {Cause.LOOP, Cause.EMPTY}
    return Miss(Flaw.LOOP if weak else Flaw.GARBAGE, assessed.detail)
