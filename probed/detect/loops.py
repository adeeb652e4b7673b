"""Rules for a reply that repeats itself, and the measures of repetition that they use."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, count
from operator import eq
from typing import NamedTuple

from probed.detect.markup import in_open_fence, mask_structure, with_plain_tables
from probed.detect.templates import without_template
from probed.detect.types import Finding, Thresholds

UNIT_MAX_CHARS = 1000  # the longest repeating unit that is looked for
TAIL_CHARS = 5 * UNIT_MAX_CHARS
GREETING_CHARS = 400  # how much of a greeting's end is searched for loops
GRAM_CHARS = 10
CLOSING_CHARS = 50  # a loop may be followed by a few closing words
QUOTE_CHARS = 40
# Phrase lengths: in words, and in characters for a script without spaces.
SHORT_PHRASE = 3, 9
LONG_PHRASE = 8, 17
LIST_MIN_ITEMS = 4
SAMPLE_CHARS = 1000  # enough to recognise the script

# For near-duplicate loops.
STALE_MIN_CHARS = 1250
END_CHARS = 1000  # the end of the reply, which is checked for anything new
LOOKBACK_CHARS = 8000  # how far back earlier copies of that end are looked for
PIECE_CHARS = 16
DATA_PIECE_CHARS = 48  # data has fewer symbols, so short pieces of it repeat by chance
LETTERS_SHARE = 0.3  # text with fewer letters is a list of numbers or a drawing
LAST_CHARS = 4

_ITEM = r"(?m)^(?:[^\w\s]|[^\n\d:：]{0,30}+[\d:：])"  # a bullet, a number or a label
_UNSPACED = r"[ぁ-ヺ一-鿿]"  # Japanese and Chinese
_CLOSERS = '.!?。！？}])>|;*`"”」'
_LIST_MARK = r"\n[^\w\n]{0,80}+(?:\d++[ ]?[.):|]|[a-z][.)])[^\S\n]"
_SENTENCE_END = r"[.!?。！？](?:(?<=[。！？])|(?<=[^\W\d].)[ ](?=[^\W\d]))"


class Repeat(NamedTuple):
    """Copies of a unit, back to back."""

    unit: str
    copies: int

    @property
    def chars(self) -> int:
        return len(self.unit) * self.copies


# Rules


def greeting_loops(text: str, limits: Thresholds) -> Iterator[Finding]:
    """Loops in a reply to the hello prompt, where near copies and counting are loops too."""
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
    """Loops in any other reply. Code, tables and data may repeat for much longer than prose."""
    truncated = finish_reason == "length"
    cut_off = truncated or (finish_reason != "stop" and _looks_cut_off(text))
    rules = partial(_code_rules if code else _prose_rules, limits=limits, cut_off=cut_off)
    # Masking costs more than the rules do, and most replies pass without it.
    findings = list(rules(mask_structure(text))) if any(rules(text)) else []
    if findings:
        return findings
    chars = limits.runaway_chars
    if truncated or (cut_off and in_open_fence(text)):
        # A short reply cannot reach the limit, so a repeat that fills half of it counts.
        chars = min(chars, max(len(text.rstrip()) // 2, limits.loop_chars))
    text = text.rstrip().removesuffix("```").rstrip()
    found = runaway(text, limits, chars) or cycle(text, limits)
    if cut_off and not found:
        found = stale_end(text, limits)
    return [found] if found else []


def stuck_word(thinking: str, limits: Thresholds) -> Finding | None:
    """Thinking that ends in one word over and over: a loop that the server had to stop."""
    words = thinking[-TAIL_CHARS:].split()[-limits.word_run :]
    if len(words) < limits.word_run or len(set(words)) > 1 or not words[0][0].isalpha():
        return None
    return repeat_finding("word_run", Repeat(words[0], len(words)), len(words), limits.word_run)


def runaway(text: str, limits: Thresholds, chars: int) -> Finding | None:
    """The text ends in a repeat that is too long even for code or data."""
    for repeat in tail_repeats(text):
        if repeat.chars >= chars and repeat.copies >= limits.loop_copies:
            return repeat_finding("runaway", repeat, repeat.chars, chars)
    return None


def repeat_finding(rule: str, repeat: Repeat, measured: int, limit: int) -> Finding:
    cause = "char_run" if len(repeat.unit) == 1 else "loop"
    unit = repeat.unit if len(repeat.unit) <= QUOTE_CHARS else repeat.unit[:QUOTE_CHARS] + "…"
    return Finding(rule, cause, measured, limit, f"{unit!r} repeated {repeat.copies} times")


def _prose_rules(text: str, limits: Thresholds, *, cut_off: bool) -> Iterator[Finding]:
    text = text.strip()
    if found := _tail_loop(text, limits):
        yield found
    lines = text.replace("。", "。\n")  # Chinese and Japanese: one sentence a line
    yield from _repeated_lines(lines, limits.line_run)
    yield from _repeated_phrases(text, limits.repetition_ratio, cut_off=cut_off)
    if (run := _longest_run(text.split())) >= limits.word_run:
        yield Finding("word_run", "loop", run, limits.word_run, f"one word {run} times in a row")


def _code_rules(text: str, limits: Thresholds, *, cut_off: bool) -> Iterator[Finding]:
    yield from _repeated_lines(text, limits.code_line_run)
    yield from _repeated_phrases(text, limits.code_repetition_ratio, cut_off=cut_off)


def _repeated_lines(text: str, limit: int) -> Iterator[Finding]:
    if (run := longest_repeat_run(text)) >= limit:
        yield Finding("line_run", "loop", run, limit, f"one line {run} times in a row")


def _repeated_phrases(text: str, limit: float, *, cut_off: bool) -> Iterator[Finding]:
    """Too many repeated phrases. A finished list often follows a template, so it must repeat
    long phrases as well as short ones. Worked steps and a song may repeat even those.
    """
    unspaced = _is_unspaced(text[-SAMPLE_CHARS:])
    for words, chars in (SHORT_PHRASE, LONG_PHRASE):
        ratio = redundancy(text, chars) if unspaced else repetition_ratio(text, words)
        if ratio <= limit:
            return
        if cut_off or len(re.findall(_ITEM, text)) < LIST_MIN_ITEMS:
            break
    for parts in () if cut_off else without_template(text):
        ratios = (redundancy(p, chars) if unspaced else repetition_ratio(p, words) for p in parts)
        if max(ratios) <= limit:
            return
    detail = f"{ratio:.0%} of {words}-word phrases are repeats"
    yield Finding("repetition_ratio", "loop", ratio, limit, detail)


def _is_unspaced(text: str) -> bool:
    return not text.isascii() and 2 * len(re.findall(_UNSPACED, text)) > len(text)


def _tail_loop(text: str, limits: Thresholds) -> Finding | None:
    # The last copy lacks its separator, so try each one that could have followed.
    words = text.rstrip(".!?。！")
    for ending in (words + " ", words + ", ", text + " ", text):
        for repeat in tail_repeats(ending):
            if repeat.copies >= limits.loop_copies and repeat.chars >= limits.loop_chars:
                return repeat_finding("loop", repeat, repeat.copies, limits.loop_copies)
    for ending in (text, text[:-CLOSING_CHARS]):
        # Runs of one character have a rule and a threshold of their own.
        if (excess := _excess_repeat(ending)) and excess[0].chars >= limits.char_run:
            repeat, needed = excess
            return repeat_finding("repeat_token", repeat, repeat.copies, needed)
    return None


# Rules for near-duplicate loops, whose copies are numbered or vary a little.
# They read code and tables too, and plans, test cases and records repeat just as much. So the reply
# must also have been cut off while repeating, or cycle through the same lines dozens of times.


def _looks_cut_off(text: str) -> bool:
    """Guess, without a finish reason, whether the reply was cut off.

    It was if it ends inside a code fence, or in characters that so far came only in mid-line.
    """
    if in_open_fence(text):
        return True
    text = _without_numbers(text[-LOOKBACK_CHARS:].rstrip())
    if text.endswith(tuple(_CLOSERS)):
        return False
    text = "\n".join(map(str.rstrip, text.splitlines()))
    last = text[-LAST_CHARS:]
    return last in text[:-1] and last + "\n" not in text


def stale_end(text: str, limits: Thresholds) -> Finding | None:
    """The end of the text is almost all copied from earlier, apart from its numbers."""
    text = " ".join(text[-2 * LOOKBACK_CHARS :].split())
    if len(text) < STALE_MIN_CHARS:
        return None
    text, end, piece = text[-LOOKBACK_CHARS:], text[-END_CHARS:], DATA_PIECE_CHARS
    if _is_words(_without_numbers(end)):  # otherwise the numbers are the content
        text, end, piece = _without_numbers(text), _without_numbers(end), PIECE_CHARS
    stops = range(len(text), len(text) - len(end) + piece, -PIECE_CHARS // 2)
    earlier = [text.count(text[stop - piece : stop], 0, stop) - 1 for stop in stops]
    # What was said only once before counts half: an answer may restate its draft.
    share = sum(min(copies, 2) for copies in earlier) / max(2 * len(earlier), 1)
    if share <= limits.stale_end:
        return None
    detail = f"cut off while {share:.0%} of its end repeats"
    return Finding("stale_end", "loop", share, limits.stale_end, detail)


def cycle(text: str, limits: Thresholds) -> Finding | None:
    """The same lines or sentences keep coming in the same order, however they are numbered."""
    lines = _sentences(with_plain_tables(text))
    if len(lines) - len(set(lines)) < limits.cycle_lines:
        return None
    followed: dict[tuple[str, str], str] = {}  # for each pair of lines, the line that came next
    context, run, chars = ("", ""), 0, 0
    distinct: set[str] = set()
    for line in lines:
        if followed.get(context) != line:
            run, chars, distinct = 0, 0, set()
        elif _is_words(line):
            run, chars = run + 1, chars + len(line)
            distinct.add(line)
            rounds = 1 + run // len(distinct)  # a chorus or a listing may well come again
            long = run >= limits.cycle_lines and chars >= limits.runaway_chars
            if long and rounds >= limits.loop_copies:
                detail = f"{run} lines in a row go round the same words"
                return Finding("cycle", "loop", run, limits.cycle_lines, detail)
        followed[context] = line
        context = (context[1], line)
    return None


def _sentences(text: str) -> list[str]:
    text = re.sub(_LIST_MARK, "\n", "\n" + text)
    lines = re.sub(_SENTENCE_END, "\n", text).splitlines()
    return list(filter(None, (line.strip().rstrip(".!?") for line in lines)))


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+|\b[IVXLC]+\b", "0", text)


def _is_words(text: str) -> bool:
    letters = list(filter(str.isalpha, text))
    return len(letters) >= LETTERS_SHARE * len(text) and len(set(letters)) > 2


# Measures of repetition. They have no thresholds. The first three are public.


def repetition_ratio(text: str, n: int = 3) -> float:
    """1 - unique/total word n-grams; 0 with fewer than 2n words."""
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    words = text.split()
    if len(words) < 2 * n:
        return 0.0
    unique = set(zip(*(words[i:] for i in range(n)), strict=False))
    return 1 - len(unique) / (len(words) - n + 1)


def longest_repeat_run(text: str) -> int:
    """The longest run of identical stripped lines, ignoring blank ones; at least 1."""
    return _longest_run(list(filter(None, map(str.strip, text.splitlines()))))


def detect_repeat_token(
    text: str,
    base_max_repeats: int = 4,
    window_size: int = 500,
    cut_from_end: int = 0,
    scaling_factor: float = 3.0,
) -> bool:
    """Whether the text ends in too many copies of a unit of up to `window_size // 2` characters.

    A unit of length L may have `int(base_max_repeats * (1 + scaling_factor / L))` copies.
    """
    text = text[:-cut_from_end] if cut_from_end > 0 else text
    return _excess_repeat(text, base_max_repeats, window_size, scaling_factor) is not None


def _excess_repeat(
    text: str, base_max_repeats: int = 4, window_size: int = 500, scaling_factor: float = 3.0
) -> tuple[Repeat, int] | None:
    """The repeat that trips `detect_repeat_token`, and the number of copies at which it trips."""
    longest = min(window_size // 2, len(text))
    if longest < 1:
        return None
    # Only a unit that comes twice can be in excess, unless one copy is already too many.
    # The allowance is monotonic in the length, so that would show at the shortest or the longest.
    for length in (1, *_periods(text, longest), longest):
        needed = max(int(base_max_repeats * (1 + scaling_factor / length)) + 1, 1)
        if needed * length <= len(text) and text.endswith(text[-length:] * needed):
            return _repeat_at_end(text, length), needed
    return None


def tail_repeats(text: str) -> Iterator[Repeat]:
    """Each unit that the text ends in two or more copies of, shortest first."""
    text = text[-TAIL_CHARS:]
    explained = 0
    for length in _periods(text, UNIT_MAX_CHARS):
        if 2 * length > explained:  # else it is only a multiple of a shorter unit
            repeat = _repeat_at_end(text, length)
            explained = repeat.chars
            yield repeat


def redundancy(text: str, n: int) -> float:
    """Like `repetition_ratio`, over character n-grams, so it works without spaces."""
    total = len(text) - n + 1
    return 1 - len({text[i : i + n] for i in range(total)}) / total if total > n else 0.0


def _longest_run(items: Sequence[str]) -> int:
    """The most equal items in a row; at least 1."""
    longest = run = 1
    previous = -2
    for index in compress(count(), map(eq, items, items[1:])):
        run = run + 1 if index == previous + 1 else 2
        longest = max(longest, run)
        previous = index
    return longest


def _periods(text: str, longest: int) -> Iterator[int]:
    """Each length L, ascending, at which the last L characters come twice.

    For L >= k, the last k characters must also stand L characters earlier. So a few calls of
    `rfind`, with ever longer needles, take the place of a comparison at every length.
    """
    size = len(text)
    longest = min(longest, size // 2)
    low = 1
    while low <= longest:
        high = min(4 * low - 1, longest)
        needle, first, end = text[-low:], size - high - low, size - low
        while (at := text.rfind(needle, first, end)) >= 0:
            length = size - low - at
            if text.endswith(text[-length:], 0, size - length):
                yield length
            end = at + low - 1
        low = high + 1


def _repeat_at_end(text: str, length: int) -> Repeat:
    unit, copies = text[-length:], 1
    while copies * length < TAIL_CHARS and text.endswith(unit, 0, len(text) - copies * length):
        copies += 1
    return Repeat(unit, copies)
