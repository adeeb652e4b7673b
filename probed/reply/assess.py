"""The one judge of a reply, for probes, the proxy, the client, reports and `scan`."""

from dataclasses import dataclass

from probed.detect import Finding, Thresholds, judge_probe, judge_text
from probed.detect.arguments import judge_arguments
from probed.detect.garbage import is_flood, sole_character, special_run
from probed.detect.judge import LAYOUT
from probed.detect.logprobs import flat_logprobs, nan_logprobs
from probed.detect.markup import as_thinking
from probed.detect.recheck import recheck_reason
from probed.detect.types import DEFAULTS
from probed.model.causes import MISTAKES, Cause, Fault, Verdict
from probed.model.traffic import Suspicion
from probed.reply.errors import server_is_down
from probed.reply.fields import string
from probed.reply.reader import Choice, Reply

# A stream can break anywhere, and its first few characters, such as `"` or `**`, are not garbage.
PARTIAL_MIN_CHARS = 8
SO_FAR_MIN_LOGPROBS = 8  # to judge an unfinished reply by
SO_FAR_CHARS = 4000  # at the end of an unfinished reply are searched for special tokens

_NOT_THE_SERVERS_FAULT = MISTAKES | {Cause.OVERLOADED}
_RULE_CHARS = LAYOUT.replace(".", "")  # a reply may open with a horizontal rule of these


@dataclass(slots=True, kw_only=True)
class Rules:
    """How closely to judge."""

    profile: str = "prose"
    thresholds: Thresholds = DEFAULTS
    strict: bool = False
    greeting: bool = False  # it answers "Say hello in one word", so tighter rules apply
    needs_text: bool = False  # as a probe does, which learns nothing from a reply without any


@dataclass(slots=True)
class Assessment:
    """What is wrong with a reply, if anything. Of several choices, the worst stands for all."""

    reply: Reply
    choice: Choice
    cause: Cause | None = None
    finding: Finding | None = None  # the one that gave the cause, unless an error did
    findings: tuple[Finding, ...] = ()  # all, with remarks that have no cause

    @property
    def degenerate(self) -> bool:
        return self.cause is not None and self.cause.verdict is Verdict.DEGENERATE

    @property
    def certain(self) -> bool:
        """Whether it is garbage from any model: NaN, or one character or token over and over."""
        text = self.choice.reasoning + self.choice.text or self.choice.arguments
        number = self.choice.finish == "stop" and text.strip().isdecimal()
        return self.cause is Cause.NAN or (self.degenerate and is_flood(text) and not number)

    @property
    def fault(self) -> Fault | None:
        """The error that ended the reply, also where its text gave the cause."""
        return self.reply.fault or self.choice.fault

    @property
    def suspicion(self) -> Suspicion | None:
        """How much it says against the server. This runs more rules, so it is not precomputed."""
        if self.degenerate:
            return Suspicion.CERTAIN if self.certain else Suspicion.FAILED
        if self.cause and self.cause not in _NOT_THE_SERVERS_FAULT:
            return Suspicion.DOWN if self.fault and server_is_down(self.fault) else Suspicion.ODD
        finished, continues = self.reply.finished and not self.reply.fault, self.reply.continues
        odd = any(
            recheck_reason(choice.words, finished=finished, continues=continues)
            for choice in self.reply.choices
            if not (choice.non_text or (finished and choice.few_tokens))
        )
        return Suspicion.ODD if odd else None


def assess(reply: Reply, rules: Rules) -> Assessment:
    """Judge a reply. An unfinished one fails only for what no later text could excuse."""
    judge = _assess_finished if reply.finished else _assess_so_far
    if len(reply.choices) <= 1:
        return judge(reply, reply.choices[0] if reply.choices else Choice(), rules)
    each = (judge(reply, choice, rules) for choice in reply.choices)
    # A loop comes first, since the other choices were cut off on its account.
    return min(each, key=lambda one: (not one.choice.loop, not one.degenerate, not one.cause))


def may_be_empty(choice: Choice) -> bool:
    """Whether a user's request may rightly have got no text."""
    return _answered_otherwise(choice) or choice.few_tokens


def with_reasoning(choice: Choice) -> str:
    """The choice as one text, in the form in which the detectors tell reasoning from the answer."""
    return as_thinking(choice.reasoning) + choice.text if choice.reasoning else choice.text


def _assess_finished(reply: Reply, choice: Choice, rules: Rules) -> Assessment:
    """Garbage outranks an error, which it often leads to. An error outranks an empty text."""
    findings = _findings(choice, rules)
    if choice.calls:
        findings += _call_findings(choice, rules)
    fault = reply.fault or choice.fault
    if not (findings or fault or choice.loop):
        return Assessment(reply, choice)
    # Tokens that print as nothing may still have logprobs that show why.
    garbage = next((each for each in findings if each.cause not in ("", Cause.EMPTY)), None)
    if not garbage and choice.loop:
        garbage, findings = choice.loop, (choice.loop, *findings)
    if fault and not (garbage and len(choice.words + choice.arguments) >= PARTIAL_MIN_CHARS):
        return Assessment(reply, choice, fault.cause)
    empty = next((each for each in findings if each.cause == Cause.EMPTY), None)
    if empty and rules.needs_text:
        if not garbage and _answered_otherwise(choice):
            return Assessment(reply, choice, Cause.BAD_REQUEST)
    elif empty and (reply.continues or may_be_empty(choice)):
        empty, findings = None, tuple(each for each in findings if each is not empty)
    finding = garbage or empty
    return Assessment(reply, choice, Cause(finding.cause) if finding else None, finding, findings)


def _assess_so_far(reply: Reply, choice: Choice, rules: Rules) -> Assessment:
    """A repeat may yet end, so loops are left to the reader's more patient watcher."""
    text, limits = choice.words, rules.thresholds
    tokens = choice.tokens if len(choice.tokens) >= SO_FAR_MIN_LOGPROBS else ()
    run = sole_character(text, truncated=False)
    flood = run and run.measured >= limits.char_run and text.strip().strip(_RULE_CHARS)
    found = (
        choice.loop,
        (nan_logprobs(tokens, limits) or flat_logprobs(tokens, limits)) if tokens else None,
        special_run(text[-SO_FAR_CHARS:], limits),
        run if flood else None,
    )
    if findings := tuple(filter(None, found)):
        return Assessment(reply, choice, Cause(findings[0].cause), findings[0], findings)
    return Assessment(reply, choice)


def _findings(choice: Choice, rules: Rules) -> tuple[Finding, ...]:
    if rules.greeting:
        return judge_probe(
            string(choice.text),
            reasoning=string(choice.reasoning),
            finish_reason=choice.finish,
            tokens=choice.tokens,
            strict=rules.strict,
            thresholds=rules.thresholds,
        ).findings
    return judge_text(
        string(with_reasoning(choice)),
        finish_reason=choice.finish,
        profile=rules.profile,
        tokens=choice.tokens,
        strict=rules.strict,
        thresholds=rules.thresholds,
    ).findings


def _call_findings(choice: Choice, rules: Rules) -> tuple[Finding, ...]:
    """The first garbage in a tool call. Each is judged alone, since calls may well be equal."""
    for call in choice.calls:
        cut = choice.finish == "length" and call is choice.calls[-1]
        if found := judge_arguments(
            string(call.arguments), truncated=cut, thresholds=rules.thresholds
        ):
            return (found,)
    return ()


def _answered_otherwise(choice: Choice) -> bool:
    return choice.non_text or choice.finish in ("tool_calls", "content_filter")
