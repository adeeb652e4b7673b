"""The rules that only a probe's reply is held to. No I/O."""

import math
import re
from dataclasses import dataclass, replace

from probed.config.settings import Target
from probed.detect import Finding, Judgement, judge_probe, judge_text, visible_text
from probed.detect.runs import END_OF_TURN
from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault, Verdict
from probed.servers.base import ProbeReply
from probed.text import quote

HELLO = Target(name="", url="").prompt

# A stream can break anywhere, and its first few characters, such as `"` or `**`, are not garbage.
PARTIAL_MIN_CHARS = 8

GREETING_WITHIN_CHARS = 24  # of the start, in a reply that ran to the token limit

_CONSTRAINT = r"grammar|schema|format|guided|structured|regex|ebnf|tool"  # in a request's keys

_GREETING = re.compile(
    r"(?i)\b(?:hello|hi|hey|hiya|howdy|greetings|salutations|welcome|good (?:morning|day|evening)"
    r"|hola|bonjour|salut|hallo|ciao|olá|hej|aloha|namaste|привет|здравствуйте)\b"
    r"|你好|您好|こんにちは|안녕|مرحبا|👋"
)


@dataclass(frozen=True, slots=True)
class ProbeAssessment:
    """A reply, and what is wrong with it if anything."""

    reply: ProbeReply
    cause: Cause | None = None
    detail: str = ""
    findings: tuple[Finding, ...] = ()

    @property
    def degenerate(self) -> bool:
        return self.cause is not None and self.cause.verdict is Verdict.DEGENERATE

    @property
    def gateway_status(self) -> int | None:
        fault = self.reply.fault
        return fault.gateway_status if fault and fault.cause is self.cause else None

    @property
    def silent(self) -> bool:
        """Whether the time ran out: probed's own, or that of a proxy in front."""
        return self.cause in SILENCE or self.gateway_status == 504

    @property
    def cut_off(self) -> bool:
        """Whether it ended before the engine said anything, by a proxy's doing for all we know."""
        reset = self.cause is Cause.RESET and self.reply.first_token_s is None
        return reset or self.gateway_status in {502, 503}

    @property
    def broke(self) -> bool:
        """Whether the request itself may have thrown or killed the engine."""
        errors = {Cause.SERVER_ERROR, Cause.BAD_BODY, Cause.RESET}
        return self.cause in errors and self.gateway_status in {None, 502}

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


def assess(reply: ProbeReply, prompt: str, target: Target) -> ProbeAssessment:
    """Judge the text before the framing: garbage often ends in a broken stream."""
    judgement = _detect(reply, prompt, target)
    faults = [finding for finding in judgement.findings if finding.cause]
    # Tokens that print as nothing may still have logprobs that tell why.
    telling = next((finding for finding in faults if finding.cause != Cause.EMPTY), None)
    said = reply.text if reply.text.strip() else reply.reasoning or reply.text
    if reply.fault and not (telling and len(said) >= PARTIAL_MIN_CHARS):
        partial = f", after {quote(said)}" if said else ""
        return ProbeAssessment(
            reply, _fault_cause(reply.fault, reply.request), reply.fault.detail + partial
        )
    if finding := telling or next(iter(faults), None):
        detail = f"{finding.detail}: {quote(said)}" if said else finding.detail
        if reply.fault:
            detail += f"; then {reply.fault.detail}"
        return ProbeAssessment(reply, Cause(finding.cause), detail, judgement.findings)
    answer = visible_text(reply.text)
    detail = f"replied {quote(answer)}" if answer else f"spent its tokens thinking: {quote(said)}"
    return ProbeAssessment(reply, None, detail, judgement.findings)


def _fault_cause(fault: Fault, request: Json) -> Cause:
    """Output that fails a grammar which nobody sent is the server's own failure."""
    unconstrained = not any(re.search(_CONSTRAINT, key) for key in request)
    if fault.cause is Cause.GRAMMAR and unconstrained and (fault.status or 0) >= 500:
        return Cause.SERVER_ERROR
    return fault.cause


def surely_garbage(so_far: ProbeReply, prompt: str, target: Target) -> bool:
    """Whether no ending could make this reply sound, from a model that has passed before."""
    cause = assess(so_far, prompt, target).cause
    return cause is Cause.NAN or (prompt == HELLO and cause in {Cause.CHAR_RUN, Cause.LOOP})


def _detect(reply: ProbeReply, prompt: str, target: Target) -> Judgement:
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


def before_leak(assessed: ProbeAssessment, prompt: str, target: Target) -> ProbeAssessment | None:
    """The reply up to its first turn marker, if that much is sound and more follows it."""
    reply = assessed.reply
    head, *rest = re.split(END_OF_TURN, reply.text, maxsplit=1)
    if not (rest and rest[0].strip()) or reply.fault:
        return None
    cut = assess(replace(reply, text=head, finish_reason="stop"), prompt, target)
    sound = cut.cause is None and (prompt != HELLO or greets(cut.reply))
    return replace(cut, reply=reply) if sound else None


def assess_embedding(reply: ProbeReply) -> ProbeAssessment:
    vector, size = reply.vector, len(reply.vector)
    if reply.fault:
        return ProbeAssessment(reply, reply.fault.cause, reply.fault.detail)
    if broken := sum(not math.isfinite(value) for value in vector):
        return ProbeAssessment(
            reply, Cause.NAN, f"{broken} of the embedding's {size} values are not finite"
        )
    if not any(vector):
        detail = (
            f"all {size} values of the embedding are zero" if size else "the embedding is empty"
        )
        return ProbeAssessment(reply, Cause.EMPTY, detail)
    return ProbeAssessment(reply, None, f"returned an embedding of {size} values")


def assess_ranking(reply: ProbeReply) -> ProbeAssessment:
    """Of two passages, the second answers the query, so an order left as it was fails."""
    if reply.fault:
        return ProbeAssessment(reply, reply.fault.cause, reply.fault.detail)
    irrelevant, relevant = reply.vector
    scores = f"scored a relevant passage {relevant:.3g} and an irrelevant one {irrelevant:.3g}"
    if not all(map(math.isfinite, reply.vector)):
        return ProbeAssessment(reply, Cause.NAN, scores)
    return ProbeAssessment(reply, None if relevant > irrelevant else Cause.WRONG_ANSWER, scores)


def greets(reply: ProbeReply) -> bool:
    """Whether a sound reply is recognisably a greeting, or reasoning about one."""
    answer = visible_text(reply.text)
    if not answer:
        return bool(_GREETING.search(reply.reasoning + reply.text))
    found = _GREETING.search(answer)
    # Salad runs on to the limit, and often echoes a word of the prompt somewhere.
    return found is not None and (
        reply.finish_reason != "length" or found.start() <= GREETING_WITHIN_CHARS
    )


def fit_for_baseline(reply: ProbeReply, prompt: str) -> bool:
    """Whether a reply that passed is fit to learn from: rambling may be salad that slipped by."""
    return prompt != HELLO or reply.finish_reason != "length" or greets(reply)
