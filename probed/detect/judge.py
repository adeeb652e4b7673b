"""Apply the rules to a probe's reply, to any other reply, or to a stream.

The first rule that fires gives the cause, so their order here matters.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from probed.detect import decay, garbage, logprobs, loops
from probed.detect.markup import (
    ends_in_thinking,
    is_code,
    mask_structure,
    split_thinking,
    without_special_tokens,
)
from probed.detect.types import DEFAULTS, Finding, Judgement, Thresholds, Token

PROBE_CHARS = 4000  # a longer reply to the hello prompt is read only at both ends

# For streams.
STEP_CHARS = 16  # the rules run once for every this many characters
TAG_CHARS = 48  # holds any thinking tag that ends in the last step
# A finding cuts the stream short, and the repeat may yet end, so it must be this much longer.
STREAM_FACTOR = 4
CONTEXT_CHARS = 400  # what is read, before a repeat, to tell prose from a table or data
LAYOUT = "-=_*#~.·…—–+|:^ \t\r\n" + "".join(map(chr, range(0x2500, 0x25A2)))  # and box drawing
PADDING = frozenset(" -=─━═")
BORDERS = "|│┃║"
DECAY_STEP_CHARS = 16 * STEP_CHARS  # the rules for decay run once for every this many
TABLE_COPIES = 100  # of an HTML cell or row, which must also fill the whole tail

_TABLE_TAG = r"(?i)<(?:t[dhr]|col|[eflux]cel)\b"  # HTML, and the cells of OCR models

_INVISIBLE = (
    "`\x00\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"  # with the backticks of an empty fence
)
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
        garbage.special_run(whole, thresholds),
        garbage.debris(whole, thresholds),
        _EMPTY if empty else None,
        garbage.extra_turns(whole, thresholds),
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
        garbage.special_run(text, thresholds),
        garbage.debris(text, thresholds),
        _EMPTY if empty else None,
    ]
    for part in () if empty else parts:
        last = part is answer or _is_blank(answer)
        findings += _character_rules(part, thresholds, truncated=truncated and last, strict=strict)
        # Thinking may repeat itself, as long as an answer follows.
        if last:
            findings += loops.text_loops(part, thresholds, code=code, finish_reason=finish_reason)
            findings += () if code else decay.decay(part, thresholds, truncated=truncated)
        else:
            findings.append(loops.stuck_word(part, thresholds))
        findings += (
            garbage.replaced_bytes(part, thresholds),
            garbage.mixed_scripts(part, thresholds),
        )
    findings.append(logprobs.flat_logprobs(tokens, thresholds))
    findings.append(None if code else garbage.flat_noise(text))
    return _judgement(findings, truncated=truncated)


def _greeting_rules(
    text: str, limits: Thresholds, *, truncated: bool, strict: bool
) -> Iterator[Finding | None]:
    text = without_special_tokens(text)
    yield garbage.sole_character(text, truncated=truncated)
    yield garbage.final_run(text, limits, truncated=truncated)
    yield garbage.any_run(text) if strict else None
    yield garbage.blank_run(text, limits.blank_run)
    yield from loops.greeting_loops(text, limits)
    yield garbage.replaced_bytes(text, limits)
    yield garbage.mixed_scripts(text, limits)
    yield garbage.greeting_salad(text, limits, truncated=truncated)


def _character_rules(
    text: str, limits: Thresholds, *, truncated: bool, strict: bool
) -> Iterator[Finding | None]:
    number = not truncated and text.strip().isdecimal() and not garbage.is_flood(text)  # as 1111
    yield None if number else garbage.sole_character(text, truncated=truncated)
    if run := garbage.final_run(text, limits, truncated=truncated):
        # A horizontal rule or a number may end a reply, but not fill most of a truncated one.
        dominates = truncated and run.measured > len(text) / 2
        yield (
            run
            if dominates
            else garbage.final_run(mask_structure(text), limits, truncated=truncated)
        )
    yield garbage.any_run(text) if strict else None
    # White space inside a text is layout. Only a flood at its end is a fault.
    yield garbage.blank_run(text[len(text.rstrip()) :], limits.blank_run)
    # So is a far longer one with a last few characters after it, unless it pads a table's cell.
    start, end = text[: -loops.CLOSING_CHARS], text[-loops.CLOSING_CHARS :]
    if start[-1:].isspace() and not any(border in end for border in (*BORDERS, "</")):
        yield garbage.blank_run(start[len(start.rstrip()) :], limits.runaway_chars * STREAM_FACTOR)


def _judgement(findings: Iterable[Finding | None], *, truncated: bool) -> Judgement:
    by_rule: dict[str, Finding] = {}
    for finding in filter(None, findings):
        by_rule.setdefault(finding.rule, finding)
    return Judgement((*by_rule.values(), _TRUNCATED) if truncated else (*by_rule.values(),))


def _is_blank(text: str) -> bool:
    return not without_special_tokens(text).strip().strip(_INVISIBLE).strip()


def _both_ends(text: str) -> str:
    if len(text) <= PROBE_CHARS:
        return text
    return text[: PROBE_CHARS // 2] + text[-PROBE_CHARS // 2 :]


class LoopWatcher:
    """Detect a loop in one streamed reply, in linear time and constant memory.

    It checks at fixed offsets, so how the reply is split into chunks makes no difference.
    """

    def __init__(self, profile: str = "prose", thresholds: Thresholds = DEFAULTS) -> None:
        self._code = is_code(profile)
        self._limits = thresholds
        self._tail = "\n"
        self._pending = ""
        self._fenced = False
        self._thinking = False
        self._skip_chars = 0  # until a repeat that was found to be data is checked again
        self._chars = 0
        self._table_chars = 0  # for which a repeat in a table has filled the tail
        self._finding: Finding | None = None

    def feed(self, chunk: str) -> Finding | None:
        """Add a chunk. Once a loop is found, this and every later call return the finding."""
        if self._finding:
            return self._finding
        text = self._pending + chunk
        whole = len(text) - len(text) % STEP_CHARS
        self._pending = text[whole:]
        for start in range(0, whole, STEP_CHARS):
            self._finding = self._step(text[start : start + STEP_CHARS])
            if self._finding:
                break
        return self._finding

    def _step(self, piece: str) -> Finding | None:
        if (self._tail[-3:] + piece).count("\n```") % 2:
            self._fenced = not self._fenced
        self._tail = (self._tail + piece)[-loops.TAIL_CHARS :]
        if ">" in piece or "]" in piece:
            self._thinking = ends_in_thinking(self._tail[-TAG_CHARS:], was=self._thinking)
        self._skip_chars -= STEP_CHARS
        self._chars += STEP_CHARS
        return self._exact_loop() or (None if self._chars % DECAY_STEP_CHARS else self._decay())

    def _exact_loop(self) -> Finding | None:
        limits = self._limits
        table_chars, self._table_chars = self._table_chars, 0
        for repeat in loops.tail_repeats(self._tail):
            if (
                repeat.copies < limits.loop_copies
                or repeat.chars < limits.loop_chars * STREAM_FACTOR
            ):
                continue
            if "<" in repeat.unit and re.search(_TABLE_TAG, 2 * repeat.unit):
                # A form may have many empty cells in a row, and many rows of them.
                if repeat.chars + len(repeat.unit) <= loops.TAIL_CHARS:
                    continue
                self._table_chars = table_chars + STEP_CHARS
                copies = repeat.copies + table_chars // len(repeat.unit)
                found = loops.repeat_finding(
                    "runaway", repeat._replace(copies=copies), copies, TABLE_COPIES
                )
                return found if copies >= TABLE_COPIES else None
            if self._in_prose(repeat):
                return loops.repeat_finding("loop", repeat, repeat.copies, limits.loop_copies)
            if self._pads_a_cell(repeat):
                return None
            return loops.runaway(self._tail, limits, limits.runaway_chars * STREAM_FACTOR)
        return None

    def _decay(self) -> Finding | None:
        """The kinds of decay that go on to the token limit. Text without spaces is still of use."""
        if self._code or self._fenced:
            return None
        chain_chars = self._limits.chain_chars * STREAM_FACTOR
        found = None
        if decay.ends_unpunctuated(self._tail, chain_chars):  # far cheaper than the rule
            found = decay.word_chain(self._tail, chain_chars)
        return found or decay.mutating_loop(self._tail, self._limits.mutating_chars * STREAM_FACTOR)

    def _pads_a_cell(self, repeat: loops.Repeat) -> bool:
        """Whether the repeat is padding in a table row, which may be of any width.

        Endless padding is still caught, once the row's border has left the tail.
        """
        row = self._tail.rpartition("\n")[2]
        return repeat.unit in PADDING and any(border in row for border in BORDERS)

    def _in_prose(self, repeat: loops.Repeat) -> bool:
        lenient = self._code or self._fenced or self._thinking  # thinking stutters, and recovers
        if lenient or self._skip_chars > 0 or not repeat.unit.strip(LAYOUT):
            return False
        self._skip_chars = self._limits.runaway_chars
        prose = mask_structure(self._tail[-repeat.chars - CONTEXT_CHARS :])
        return repeat.unit * (repeat.copies - 1) in prose
