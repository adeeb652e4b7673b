"""What one reply says about the model, taken by itself. No I/O."""

import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from probed.config.settings import Target
from probed.detect import Finding, Judgement, judge_probe, judge_text, visible_text
from probed.model import Cause, Verdict
from probed.servers.base import Ask, Reply
from probed.text import quote

Send = Callable[[Ask], Awaitable[Reply]]

HELLO = Target(name="", url="").prompt
# A stream can break anywhere, and its first few characters, such as `"` or `**`, are not garbage.
PARTIAL_MIN_CHARS = 8
GREETING_WITHIN_CHARS = 24  # of the start, in a reply that ran to the token limit

_GREETING = re.compile(
    r"(?i)\b(?:hello|hi|hey|hiya|howdy|greetings|salutations|welcome|good (?:morning|day|evening)"
    r"|hola|bonjour|salut|hallo|ciao|olá|hej|aloha|namaste|привет|здравствуйте)\b"
    r"|你好|您好|こんにちは|안녕|مرحبا|👋"
)


@dataclass(frozen=True, slots=True)
class Reading:
    """A reply, and what is wrong with it if anything."""

    reply: Reply
    cause: Cause | None = None
    detail: str = ""
    findings: tuple[Finding, ...] = ()

    @property
    def degenerate(self) -> bool:
        return self.cause is not None and self.cause.verdict is Verdict.DEGENERATE

    @property
    def loops(self) -> bool:
        """Whether the sampler could be to blame. It cannot be for NaN."""
        causes = {self.cause, *(finding.cause for finding in self.findings)}
        return Cause.NAN not in causes and not causes.isdisjoint({Cause.LOOP, Cause.CHAR_RUN})

    @property
    def hidden(self) -> bool:
        """Whether every token may have gone on reasoning that the server does not show."""
        reply = self.reply
        return (
            self.cause is Cause.EMPTY
            and reply.finish_reason == "length"
            and reply.completion_tokens != 0
        )


class NoEvidence(Exception):
    """A follow-up request got no answer that says anything about the model."""


def read(reply: Reply, prompt: str, target: Target) -> Reading:
    """Judge the text before the framing: garbage often ends in a broken stream."""
    judgement = _judge(reply, prompt, target)
    faults = [finding for finding in judgement.findings if finding.cause]
    # Tokens that print as nothing may still have logprobs that tell why.
    telling = next((finding for finding in faults if finding.cause != Cause.EMPTY), None)
    said = reply.text if reply.text.strip() else reply.reasoning or reply.text
    if reply.fault and not (telling and len(said) >= PARTIAL_MIN_CHARS):
        partial = f", after {quote(said)}" if said else ""
        return Reading(reply, reply.fault.cause, reply.fault.detail + partial)
    if finding := telling or next(iter(faults), None):
        detail = f"{finding}: {quote(said)}" if said else str(finding)
        if reply.fault:
            detail += f"; then {reply.fault.detail}"
        return Reading(reply, Cause(finding.cause), detail, judgement.findings)
    answer = visible_text(reply.text)
    detail = f"replied {quote(answer)}" if answer else f"spent its tokens thinking: {quote(said)}"
    return Reading(reply, None, detail, judgement.findings)


def _judge(reply: Reply, prompt: str, target: Target) -> Judgement:
    if prompt == HELLO:
        return judge_probe(
            reply.text,
            reasoning=reply.reasoning,
            finish_reason=reply.finish_reason,
            tokens=reply.tokens,
            strict=target.strict,
            thresholds=target.thresholds,
        )
    # The detector reads reasoning by the same rules as an answer, and lets it stand in for one.
    text = f"<think>{reply.reasoning}</think>{reply.text}" if reply.reasoning else reply.text
    return judge_text(
        text,
        finish_reason=reply.finish_reason,
        profile=target.profile,
        tokens=reply.tokens,
        strict=target.strict,
        thresholds=target.thresholds,
    )


def read_embedding(reply: Reply) -> Reading:
    vector, size = reply.vector, len(reply.vector)
    if reply.fault:
        return Reading(reply, reply.fault.cause, reply.fault.detail)
    if broken := sum(not math.isfinite(value) for value in vector):
        return Reading(
            reply, Cause.NAN, f"{broken} of the embedding's {size} values are not finite"
        )
    if not any(vector):
        detail = (
            f"all {size} values of the embedding are zero" if size else "the embedding is empty"
        )
        return Reading(reply, Cause.EMPTY, detail)
    return Reading(reply, None, f"returned an embedding of {size} values")


def greets(reply: Reply) -> bool:
    """Whether a sound reply is recognisably a greeting, or reasoning about one."""
    answer = visible_text(reply.text)
    if not answer:
        return bool(_GREETING.search(reply.reasoning + reply.text))
    found = _GREETING.search(answer)
    # Salad runs on to the limit, and often echoes a word of the prompt somewhere.
    return found is not None and (
        reply.finish_reason != "length" or found.start() <= GREETING_WITHIN_CHARS
    )


def exemplary(reply: Reply, prompt: str) -> bool:
    """Whether a reply that passed is fit to learn from: rambling may be salad that slipped by."""
    return prompt != HELLO or reply.finish_reason != "length" or greets(reply)
