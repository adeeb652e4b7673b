"""Rules for a reply that goes round in circles."""

import re
from collections.abc import Iterator
from functools import partial

from probed.detect.markup import mask_structure
from probed.detect.repeats import (
    TAIL_CHARS,
    Repeat,
    excess_repeat,
    longest_repeat_run,
    longest_run,
    redundancy,
    repetition_ratio,
    tail_repeats,
)
from probed.detect.ruts import breaks_off, cycle, in_open_fence, stale_end
from probed.detect.types import Finding, Thresholds

GREETING_CHARS = 400  # how much of a greeting's end is searched for loops
GRAM_CHARS = 10
CUT_CHARS = 50  # a loop may be followed by a few closing words
QUOTE_CHARS = 40
# In words, and in characters of a script without spaces.
SHORT_PHRASE = 3, 9
LONG_PHRASE = 8, 17
LIST_MIN_ITEMS = 4
SAMPLE_CHARS = 1000  # enough to tell the script

_ITEM = r"(?m)^(?:[^\w\s]|[^\n\d:：]{0,30}+[\d:：])"  # a bullet, a number or a label
_UNSPACED = r"[ぁ-ヺ一-鿿]"  # Japanese and Chinese


def greeting_loops(text: str, limits: Thresholds) -> Iterator[Finding]:
    """A greeting has no reason to repeat itself, so near copies and counting are loops too."""
    if len(text) < limits.loop_chars:
        return
    text = " ".join(text[-GREETING_CHARS:].lower().split())
    text = re.sub(r"\d+", "0", text)
    text = re.sub(r"([-=_*─━═])\1{2,120}", r"\1", text) + " "  # rules and table borders
    share = redundancy(text, GRAM_CHARS)
    if share == 0:
        return
    for found in re.finditer(r"(.{1,40}?)\1{2,}", text):
        repeat = Repeat(found[1], len(found[0]) // len(found[1]))
        if repeat.copies >= limits.loop_copies and repeat.chars >= limits.loop_chars:
            yield repeat_finding("loop", repeat, repeat.copies, limits.loop_copies)
            break
    if share > limits.redundancy:
        detail = f"{share:.0%} of the reply repeats itself"
        yield Finding("redundancy", "loop", share, limits.redundancy, detail)


def text_loops(
    text: str, limits: Thresholds, *, code: bool, finish_reason: str | None
) -> list[Finding]:
    """Prose is held to tight limits. Code, tables and data must repeat for much longer."""
    truncated = finish_reason == "length"
    cut = truncated or (finish_reason != "stop" and breaks_off(text))
    rules = partial(_code_rules if code else _prose_rules, limits=limits, cut=cut)
    # Masking costs more than the rules do, and most replies pass without it.
    findings = list(rules(mask_structure(text))) if any(rules(text)) else []
    if findings:
        return findings
    chars = limits.runaway_chars
    if truncated or (cut and in_open_fence(text)):
        # A short reply cannot reach that, but may have spent most of its tokens so.
        chars = min(chars, max(len(text.rstrip()) // 2, limits.loop_chars))
    text = text.rstrip().removesuffix("```").rstrip()
    found = runaway(text, limits, chars) or cycle(text, limits)
    if cut and not found:
        found = stale_end(text, limits)
    return [found] if found else []


def stuck_word(thinking: str, limits: Thresholds) -> Finding | None:
    """Ends in one word over and over: the model did not get out, its thinking was closed for it."""
    words = thinking[-TAIL_CHARS:].split()[-limits.word_run :]
    if len(words) < limits.word_run or len(set(words)) > 1 or not words[0][0].isalpha():
        return None
    return repeat_finding("word_run", Repeat(words[0], len(words)), len(words), limits.word_run)


def runaway(text: str, limits: Thresholds, chars: int) -> Finding | None:
    """Ends in a repeat too long even for code or data."""
    for repeat in tail_repeats(text):
        if repeat.chars >= chars and repeat.copies >= limits.loop_copies:
            return repeat_finding("runaway", repeat, repeat.chars, chars)
    return None


def repeat_finding(rule: str, repeat: Repeat, measured: int, limit: int) -> Finding:
    cause = "char_run" if len(repeat.unit) == 1 else "loop"
    unit = repeat.unit if len(repeat.unit) <= QUOTE_CHARS else repeat.unit[:QUOTE_CHARS] + "…"
    return Finding(rule, cause, measured, limit, f"{unit!r} repeated {repeat.copies} times")


def _prose_rules(text: str, limits: Thresholds, *, cut: bool) -> Iterator[Finding]:
    text = text.strip()
    if found := _tail_loop(text, limits):
        yield found
    lines = text.replace("。", "。\n")  # no spaces part these sentences into words
    yield from _repeated_lines(lines, limits.line_run)
    yield from _repeated_phrases(text, limits.repetition_ratio, cut=cut)
    if (run := longest_run(text.split())) >= limits.word_run:
        yield Finding("word_run", "loop", run, limits.word_run, f"one word {run} times in a row")


def _code_rules(text: str, limits: Thresholds, *, cut: bool) -> Iterator[Finding]:
    yield from _repeated_lines(text, limits.code_line_run)
    yield from _repeated_phrases(text, limits.code_repetition_ratio, cut=cut)


def _repeated_lines(text: str, limit: int) -> Iterator[Finding]:
    if (run := longest_repeat_run(text)) >= limit:
        yield Finding("line_run", "loop", run, limit, f"one line {run} times in a row")


def _repeated_phrases(text: str, limit: float, *, cut: bool) -> Iterator[Finding]:
    """A template repeats short phrases between its blanks, so a list must repeat long ones."""
    unspaced = _is_unspaced(text[-SAMPLE_CHARS:])
    for words, chars in (SHORT_PHRASE, LONG_PHRASE):
        ratio = redundancy(text, chars) if unspaced else repetition_ratio(text, words)
        if ratio <= limit:
            return
        if cut or len(re.findall(_ITEM, text)) < LIST_MIN_ITEMS:
            break
    detail = f"{ratio:.0%} of {words}-word phrases are repeats"
    yield Finding("repetition_ratio", "loop", ratio, limit, detail)


def _is_unspaced(text: str) -> bool:
    return not text.isascii() and 2 * len(re.findall(_UNSPACED, text)) > len(text)


def _tail_loop(text: str, limits: Thresholds) -> Finding | None:
    # The separator that would have followed completes the last copy.
    words = text.rstrip(".!?。！")
    for ending in (words + " ", words + ", ", text + " ", text):
        for repeat in tail_repeats(ending):
            if repeat.copies >= limits.loop_copies and repeat.chars >= limits.loop_chars:
                return repeat_finding("loop", repeat, repeat.copies, limits.loop_copies)
    for ending in (text, text[:-CUT_CHARS]):
        # Runs of one character have a rule and a threshold of their own.
        if (excess := excess_repeat(ending)) and excess[0].chars >= limits.char_run:
            repeat, needed = excess
            return repeat_finding("repeat_token", repeat, repeat.copies, needed)
    return None
