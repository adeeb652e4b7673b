"""Assesses a probe's reply: the shared judge's cause in words, and the rules for probes alone."""

import math
import re
from dataclasses import dataclass, replace

from probed.config.settings import Target
from probed.detect import Finding, visible_text
from probed.detect.markup import END_OF_TURN
from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault, Verdict
from probed.reply.assess import Rules
from probed.reply.assess import assess as assess_reply
from probed.reply.reader import Choice, Reply
from probed.servers.base import ProbeReply
from probed.text import quote

HELLO = Target(name="", url="").prompt

GREETING_WITHIN_CHARS = 24  # of the start, in a reply that ran to the token limit

_FILTERED = "the server's content filter withheld the reply; change `prompt`"
_NOT_TEXT = (
    "the reply holds a tool call or other output, but no text; check `prompt` and `extra_body`"
)

_DECAY_RULES = {"word_chain", "lost_spaces", "mutating_loop"}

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
    certain: bool = False  # it is garbage from any model
    penalised: bool = False  # it answers a retry with penalties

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
        """Whether it ended before the first token, so it may never have reached the engine."""
        reset = self.cause is Cause.RESET and self.reply.first_token_s is None
        return reset or self.gateway_status in {502, 503}

    @property
    def engine_error(self) -> bool:
        """Whether the request itself may have caused an exception or a crash in the engine."""
        errors = {Cause.SERVER_ERROR, Cause.BAD_BODY, Cause.RESET}
        return self.cause in errors and self.gateway_status in {None, 502}

    @property
    def loops(self) -> bool:
        """Whether the sampler could be to blame. It cannot be for NaN."""
        causes = {self.cause, *(finding.cause for finding in self.findings)}
        return Cause.NAN not in causes and not causes.isdisjoint({Cause.LOOP, Cause.CHAR_RUN})

    @property
    def decays(self) -> bool:
        """Whether its only fault is to fall apart, as a weak model does, or any under penalties."""
        rules = {finding.rule for finding in self.findings if finding.cause}
        return self.degenerate and not self.reply.fault and bool(rules) and rules <= _DECAY_RULES

    @property
    def reasoning_hidden(self) -> bool:
        """Whether every token may have gone on reasoning that the server does not show."""
        reply = self.reply
        return (
            self.cause is Cause.EMPTY
            and reply.finish_reason == "length"
            and reply.completion_tokens != 0
        )


def assess(reply: ProbeReply, prompt: str, target: Target) -> ProbeAssessment:
    """Judge the reply to `prompt`, and say in a sentence what was found."""
    choice = Choice(
        text=reply.text,
        reasoning=reply.reasoning,
        calls=reply.calls,
        tokens=reply.tokens,
        finish=reply.finish_reason,
        non_text=reply.non_text,
    )
    rules = Rules(
        profile=target.profile,
        thresholds=target.thresholds,
        strict=target.strict,
        greeting=prompt == HELLO,
        needs_text=True,
    )
    found = assess_reply(Reply([choice], reply.fault), rules)
    cause, fault, said = found.cause, found.fault, choice.words
    if found.finding:
        detail = f"{found.finding.detail}: {quote(said)}" if said else found.finding.detail
        detail += f"; then {fault.detail}" if fault else ""
    elif fault:
        cause = _fault_cause(fault, reply.request)
        detail = f"{fault.detail}, after {quote(said)}" if said else fault.detail
    elif cause:
        detail = _FILTERED if reply.finish_reason == "content_filter" else _NOT_TEXT
    elif answer := visible_text(reply.text):
        detail = f"replied {quote(answer)}"
    else:
        detail = f"spent its tokens thinking: {quote(said)}"
    return ProbeAssessment(reply, cause, detail, found.findings, found.certain)


def _fault_cause(fault: Fault, request: Json) -> Cause:
    """The fault's cause, except that failing a grammar which nobody sent is a server error."""
    unconstrained = not any(re.search(_CONSTRAINT, key) for key in request)
    if fault.cause is Cause.GRAMMAR and unconstrained and (fault.status or 0) >= 500:
        return Cause.SERVER_ERROR
    return fault.cause


def surely_garbage(so_far: ProbeReply, prompt: str, target: Target) -> bool:
    """Whether no ending could make this reply sound, from a model that has passed before."""
    cause = assess(so_far, prompt, target).cause
    return cause is Cause.NAN or (prompt == HELLO and cause in {Cause.CHAR_RUN, Cause.LOOP})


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
        detail = f"{broken} of the embedding's {size} values are not finite"
        return ProbeAssessment(reply, Cause.NAN, detail, certain=True)
    if not any(vector):
        detail = (
            f"all {size} values of the embedding are zero" if size else "the embedding is empty"
        )
        return ProbeAssessment(reply, Cause.EMPTY, detail)
    return ProbeAssessment(reply, None, f"returned an embedding of {size} values")


def assess_ranking(reply: ProbeReply) -> ProbeAssessment:
    """Check two passages' scores. The relevant one is sent second, so an unsorted pair fails."""
    if reply.fault:
        return ProbeAssessment(reply, reply.fault.cause, reply.fault.detail)
    irrelevant, relevant = reply.vector
    scores = f"scored a relevant passage {relevant:.3g} and an irrelevant one {irrelevant:.3g}"
    if not all(map(math.isfinite, reply.vector)):
        return ProbeAssessment(reply, Cause.NAN, scores, certain=True)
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
