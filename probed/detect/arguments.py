"""Rules for the arguments of a tool call: JSON, which may be cut off, or a custom tool's text.

Arguments hold files and data, which repeat more than any reply does. So only exact repeats count,
and what is repeated decides how long it may go on.
"""

import math
import re
from dataclasses import dataclass, replace

from probed.detect import garbage, loops
from probed.detect.markup import SPECIAL_TOKEN
from probed.detect.types import DEFAULTS, Finding, Thresholds

STEP_CHARS = 128  # the watcher looks once for every this many characters
MATCH_CHARS = 256  # it notices a repeat once the last this many have come before
ESCAPE_MAX_CHARS = 12  # a pair of surrogates
MANY_COPIES = 256  # of a short word are a loop at half the length; a line or sentence needs them
SENTENCE_ROWS = 128  # a page may have dozens of rows with the same dummy text
WRAPPED_MIN_CHARS = 60  # a line of base64

_PADDING = "-=_*#~xX─━═█░\x00 \t\r\n\xa0\u3000"
_ESCAPE = (
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"
    r'|["\\/bfnrt])'
)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_CUT_ESCAPE = r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z"
# What a table holds where it has nothing to say.
_BLANK_CELL = r"""(?xi)
      \\[nrtux] | </?t[dhr]\b[^<>]{0,200}> | &\#?\w{2,8}; | \#[\da-f]{3,8}\b | \b\d[\w.]*+
    | \b (?: null | nil | none | nan | n/?a | true | false | (?:ff)+ ) \b
"""
_KEY = r"""["'][\w -]{1,40}\\?["'] ?:"""
_TAG = r"</?[A-Za-z][^<>]{0,200}>"
# Signs of a table or a list: a comma after an item, a tab or a bar, numbers in a row, a setting.
_CELLS = r"""[\]})],|["'],\s*["'\d\[{]|[^\s] ?[\t|]|\d[, ] ?-?\d|[:=] ?-?\d"""
# Words with no line break, tab, comma, quote or bracket between them are no rows.
_RUNNING_TEXT = r"[\w .:=|!?-]+"
_WORD = r"(?i) (?!nan\b|[a-f]+\b)[^\W\d_]{2,}+\b"
_LINE_END = r"\n|[.!?] |[。！？]"
_SENTENCE = r"[^\W\d] [^\W\dA-Z]++ [^\W\dA-Z]|[ぁ-ヺ一-鿿]{8}"


@dataclass(frozen=True, slots=True)
class _Patience:
    """How long a repeat may be, in multiples of `runaway_chars`."""

    anywhere: float
    at_cut: float  # where the arguments were cut off inside it
    copies: int = 0  # needed too, unless they were


_FLOOD = _Patience(1, 1)  # one symbol or special token
_PHRASE = _Patience(4, 1)  # words, or lines of code
_PADDED = _Patience(16, 1)
_SENTENCES = _Patience(4, 4, SENTENCE_ROWS)  # in rows, items or tags
_ROWS = _Patience(64, 4)  # the same with single words, such as a map of tiles
_ENCODED = _Patience(math.inf, 4)  # base64 or hex
_DATA = _Patience(math.inf, math.inf)  # numbers, empty cells or a drawing


def judge_arguments(
    text: str, *, truncated: bool = False, thresholds: Thresholds = DEFAULTS
) -> Finding | None:
    """Judge one call's arguments. `truncated`: the token limit ended the reply in them."""
    if len(text) < thresholds.char_run:
        return None
    return (
        _special_flood(text, thresholds)
        or ArgumentsWatcher(thresholds).feed(text)
        or _repeat_at_cut(text, thresholds, truncated=truncated)
    )


def unescaped(text: str) -> str:
    """Arguments with JSON's escapes undone. They need not be valid JSON."""
    return _unescape(text, len(text))[0]


class ArgumentsWatcher:
    """Detect a loop in one call's arguments, in linear time and constant memory.

    It checks at fixed offsets, so how they are split into chunks makes no difference.
    """

    def __init__(self, thresholds: Thresholds = DEFAULTS) -> None:
        self._limits = thresholds
        self._pending = ""
        self._tail = ""  # without escapes
        self._unit = ""  # of the repeat that the tail ends in
        self._chars = 0  # of that repeat
        self._limit = math.inf
        self._finding: Finding | None = None

    def feed(self, chunk: str) -> Finding | None:
        """Add a chunk. Once a loop is found, this and every later call return the finding."""
        text, start = self._pending + chunk, 0
        while not self._finding and len(text) - start >= STEP_CHARS + ESCAPE_MAX_CHARS:
            piece, used = _unescape(text[start : start + STEP_CHARS + ESCAPE_MAX_CHARS], STEP_CHARS)
            start += used
            self._step(piece)
        self._pending = "" if self._finding else text[start:]
        return self._finding

    def _step(self, piece: str) -> None:
        tail = self._tail = (self._tail + piece)[-MATCH_CHARS - loops.UNIT_MAX_CHARS :]
        earlier = tail.rfind(tail[-MATCH_CHARS:], 0, -1)
        if earlier < 0:
            self._unit = ""
            return
        length = len(tail) - MATCH_CHARS - earlier
        if length == len(self._unit):
            self._chars += len(piece)
        else:
            self._unit, self._chars = tail[-length:], MATCH_CHARS + length
            self._limit = _limit(self._unit, self._limits)
        if self._chars >= self._limit:
            self._finding = _finding(self._unit, self._chars, self._limit)


def _limit(unit: str, limits: Thresholds) -> float:
    """The characters at which copies of `unit` are a loop, whatever follows them."""
    patience = _patience(unit)
    chars = patience.anywhere * limits.runaway_chars
    if patience is _PHRASE and re.search(_LINE_END, 2 * unit):  # dummy text, a log, `nop`
        chars = max(chars, min(MANY_COPIES * len(unit), _ROWS.anywhere * limits.runaway_chars))
    elif patience is _PHRASE:
        chars = min(chars, max(chars / 2, MANY_COPIES * len(unit)))
    return max(chars, max(patience.copies, limits.code_line_run) * len(unit))


def _patience(unit: str) -> _Patience:
    """Tell what kind of thing is repeated."""
    if not unit.strip() or (len(unit) == 1 and unit in _PADDING):
        return _PADDED
    if _is_encoded(unit):
        return _ENCODED
    if len(unit) == 1:
        return _PHRASE if unit.isalnum() else _FLOOD
    # A repeat may begin anywhere in its unit, so the middle one of three copies is read.
    text, middle = unit * 3, slice(len(unit), 2 * len(unit))
    if not _blanked(SPECIAL_TOKEN, text)[middle].strip():
        return _FLOOD
    if re.fullmatch(_RUNNING_TEXT, unit) and re.search(_WORD, text):
        return _PHRASE
    cells = _blanked(_BLANK_CELL, _blanked(_KEY, text) if "{" in unit else text)
    if not any(map(str.isalpha, cells[middle])):
        return _DATA
    words = _blanked(_TAG, cells)
    if words != cells or re.search(_CELLS, text) or ("\n" in unit and re.search(r",\S", text)):
        return _SENTENCES if re.search(_SENTENCE, words[middle.start :]) else _ROWS
    one_letter = len(set(filter(str.isalpha, unit))) == 1 and unit.isascii()
    one_label = cells != text and len(re.findall(r"\b\w", cells[middle])) <= 1 and unit.isascii()
    return _ROWS if one_letter or one_label else _PHRASE  # `W W W W`, `.word 0`


def _is_encoded(unit: str) -> bool:
    """Whether it looks like equal bytes in base64 or hex, and not like a word."""
    if len(unit) == 1:
        return unit in "A/0fF"
    unit = unit.replace("\n", "").replace("\r", "") if len(unit) > WRAPPED_MIN_CHARS else unit
    if unit.isdecimal() or not re.fullmatch(r"[A-Za-z\d+/]+", unit):
        return False
    # In words, even joined ones, small letters follow each capital.
    return bool(re.search(r"\d|^[a-f]+$|[A-Z].?[A-Z]|[A-Z].*[+/]", 2 * unit))


def _blanked(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda found: " " * len(found[0]), text)


def _special_flood(text: str, limits: Thresholds) -> Finding | None:
    """One special token over and over. A chat template or a vocabulary has different ones."""
    # Servers that are written in Go escape the brackets.
    text = text.replace("\\u003c", "<").replace("\\u003e", ">").replace("\\n", " ")
    found = re.search(rf"({SPECIAL_TOKEN})(?:\s*+\1){{{limits.char_run - 1},}}+", text)
    if not found:
        return None
    return _finding(
        found[1], found[0].count(found[1]) * len(found[1]), limits.char_run * len(found[1])
    )


def _repeat_at_cut(text: str, limits: Thresholds, *, truncated: bool) -> Finding | None:
    # Some servers give the finish reason of a whole call for one that they cut off.
    unclosed = text.startswith("{") and not text.rstrip().endswith("}")
    if not (truncated or unclosed or _is_bare_flood(text)):
        return None
    text = text[-loops.TAIL_CHARS * ESCAPE_MAX_CHARS :]
    end = re.sub(_CUT_ESCAPE, "", text[-ESCAPE_MAX_CHARS:])
    text = unescaped(text[:-ESCAPE_MAX_CHARS] + end)
    for repeat in loops.tail_repeats(text):
        patience = _patience(repeat.unit)
        limit = patience.at_cut * limits.runaway_chars
        if patience.at_cut == 1:  # short arguments cannot reach the limit, so half of them count
            limit = min(limit, max(len(text) // 2, limits.loop_chars))
        if repeat.chars >= limit and repeat.copies >= limits.loop_copies:
            return _finding(repeat.unit, repeat.chars, limit)
    return None


def _is_bare_flood(text: str) -> bool:
    return garbage.is_flood(text) and _patience(text[0]) in (_FLOOD, _PHRASE)


def _finding(unit: str, chars: int, limit: float) -> Finding:
    repeat = loops.Repeat(unit, chars // len(unit))
    found = loops.repeat_finding("arguments", repeat, chars, int(limit))
    cause = "special_tokens" if len(unit) > 1 and _patience(unit) is _FLOOD else found.cause
    return replace(found, cause=cause, detail=f"{found.detail} in a tool call")


def _unescape(text: str, chars: int) -> tuple[str, int]:
    """The start of a text without JSON's escapes, and how much of the text that is.

    It is `chars` long, or longer where that would split an escape.
    """
    if "\\" not in text:
        return text[:chars], chars
    parts: list[str] = []
    end = 0
    for escape in re.finditer(_ESCAPE, text):
        if escape.start() >= chars:
            break
        parts += text[end : escape.start()], _character(escape[0])
        end = escape.end()
    return "".join(parts) + text[end:chars], max(end, chars)


def _character(escape: str) -> str:
    if escape[1] != "u":
        return _CONTROLS.get(escape[1], escape[1])
    if len(escape) < ESCAPE_MAX_CHARS:
        return chr(int(escape[2:], 16))
    return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be")
