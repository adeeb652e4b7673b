"""Which rules apply to which kind of reply. Their order picks the cause."""

from collections.abc import Iterable, Iterator, Sequence

from probed.detect import logprobs, loops, runs, salad
from probed.detect.markup import is_code, mask_structure, split_thinking, without_special_tokens
from probed.detect.types import DEFAULTS, Finding, Judgement, Thresholds, Token

PROBE_CHARS = 4000  # of a longer reply to the hello prompt, the middle is not read

_SAYS_NOTHING = "`\x00\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"  # an empty fence, or invisible
_EMPTY = Finding("empty", "empty", 0, 1, "the reply is empty")
_TRUNCATED = Finding("truncated", "", 1, 1, "the reply was cut at the token limit")


def judge_probe(
    text: str,
    *,
    reasoning: str = "",
    finish_reason: str | None = None,
    tokens: Sequence[Token] = (),
    strict: bool = False,
    thresholds: Thresholds = DEFAULTS,
) -> Judgement:
    """Judge a reply to "Say hello in one word". Sane reasoning with no answer is healthy."""
    truncated = finish_reason == "length"
    text, reasoning = text or "", reasoning or ""  # servers send null for either
    parts = [_both_ends(part) for part in (reasoning, *split_thinking(text)) if part]
    whole = _both_ends(reasoning + text)
    empty = all(map(_is_blank, parts))
    findings = [
        logprobs.nan_logprobs(tokens, thresholds),
        runs.special_run(whole, thresholds),
        runs.debris(whole, thresholds),
        _EMPTY if empty else None,
        runs.extra_turns(whole, thresholds),
    ]
    for part in () if empty else parts:
        findings += _greeting_rules(part, thresholds, truncated=truncated, strict=strict)
    findings.append(logprobs.flat_logprobs(tokens, thresholds))
    return _judgement(findings, truncated=truncated)


def judge_text(
    text: str,
    *,
    finish_reason: str | None = None,
    profile: str = "prose",
    tokens: Sequence[Token] = (),
    strict: bool = False,
    thresholds: Thresholds = DEFAULTS,
) -> Judgement:
    """Judge a reply to any prompt. `profile` is "prose", or the more lenient "code"."""
    code, truncated, text = is_code(profile), finish_reason == "length", text or ""
    thinking, answer = split_thinking(text)
    parts = [part for part in (thinking, answer) if part]
    empty = all(map(_is_blank, parts))
    findings = [
        logprobs.nan_logprobs(tokens, thresholds),
        runs.special_run(text, thresholds),
        runs.debris(text, thresholds),
        _EMPTY if empty else None,
    ]
    for part in () if empty else parts:
        findings += _character_rules(part, thresholds, truncated=truncated, strict=strict)
        # Thinking may go round, as long as the model gets out and answers.
        if part is answer or _is_blank(answer):
            findings += loops.text_loops(part, thresholds, code=code, finish_reason=finish_reason)
        else:
            findings.append(loops.stuck_word(part, thresholds))
        findings += salad.replaced_bytes(part, thresholds), salad.mixed_scripts(part, thresholds)
    findings.append(logprobs.flat_logprobs(tokens, thresholds))
    return _judgement(findings, truncated=truncated)


def _greeting_rules(
    text: str, limits: Thresholds, *, truncated: bool, strict: bool
) -> Iterator[Finding | None]:
    text = without_special_tokens(text)
    yield runs.sole_character(text, truncated=truncated)
    yield runs.final_run(text, limits, truncated=truncated)
    yield runs.any_run(text) if strict else None
    yield runs.blank_run(text, limits.blank_run)
    yield from loops.greeting_loops(text, limits)
    yield salad.replaced_bytes(text, limits)
    yield salad.mixed_scripts(text, limits)
    yield salad.greeting_salad(text, limits, truncated=truncated)


def _character_rules(
    text: str, limits: Thresholds, *, truncated: bool, strict: bool
) -> Iterator[Finding | None]:
    yield runs.sole_character(text, truncated=truncated)
    if run := runs.final_run(text, limits, truncated=truncated):
        # A rule or a number may end a reply, but not make up most of one that had to be cut.
        swamped = truncated and run.measured > len(text) / 2
        yield run if swamped else runs.final_run(mask_structure(text), limits, truncated=truncated)
    yield runs.any_run(text) if strict else None
    # White space inside a text is layout. Only a flood that the reply never left is a fault.
    yield runs.blank_run(text[len(text.rstrip()) :], limits.blank_run)


def _judgement(findings: Iterable[Finding | None], *, truncated: bool) -> Judgement:
    by_rule: dict[str, Finding] = {}
    for finding in filter(None, findings):
        by_rule.setdefault(finding.rule, finding)
    return Judgement((*by_rule.values(), _TRUNCATED) if truncated else (*by_rule.values(),))


def _is_blank(text: str) -> bool:
    return not without_special_tokens(text).strip().strip(_SAYS_NOTHING).strip()


def _both_ends(text: str) -> str:
    if len(text) <= PROBE_CHARS:
        return text
    return text[: PROBE_CHARS // 2] + text[-PROBE_CHARS // 2 :]
