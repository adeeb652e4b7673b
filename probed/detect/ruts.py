"""Rules for long loops whose copies are not exact: they are numbered, or change a little.

These read code and tables too. Plans, test cases and records repeat as much, so a reply must also
have been cut off while it repeated, or go round the very same lines dozens of times.
"""

import re

from probed.detect.types import Finding, Thresholds

END_CHARS = 1000  # judged for whether it says anything new
STALE_MIN_CHARS = 1250
MEMORY_CHARS = 8000  # searched for what the end says
PIECE_CHARS = 16
DATA_PIECE_CHARS = 48  # few symbols repeat sooner by chance
LETTERS_SHARE = 0.3  # with fewer, it is a list of numbers or a drawing
LAST_CHARS = 4

_CLOSERS = '.!?。！？}])>|;*`"”」'
_LIST_MARK = r"\n[^\w\n]{0,80}+(?:\d++[ ]?[.):|]|[a-z][.)])[^\S\n]"
_SENTENCE_END = r"[.!?。！？](?:(?<=[。！？])|(?<=[^\W\d].)[ ](?=[^\W\d]))"


def in_open_fence(text: str) -> bool:
    return text.count("```") % 2 == 1


def breaks_off(text: str) -> bool:
    """For want of a finish reason: it ends in code, or in words that always went on before."""
    if in_open_fence(text):
        return True
    text = _without_numbers(text[-MEMORY_CHARS:].rstrip())
    if text.endswith(tuple(_CLOSERS)):
        return False
    text = "\n".join(map(str.rstrip, text.splitlines()))
    last = text[-LAST_CHARS:]
    return last in text[:-1] and last + "\n" not in text


def stale_end(text: str, limits: Thresholds) -> Finding | None:
    """Numbers apart, the end says next to nothing new."""
    text = " ".join(text[-2 * MEMORY_CHARS :].split())
    if len(text) < STALE_MIN_CHARS:
        return None
    text, end, piece = text[-MEMORY_CHARS:], text[-END_CHARS:], DATA_PIECE_CHARS
    if _is_words(_without_numbers(end)):  # else the numbers are all that it says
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
    """The same lines or sentences in the same order, however they are numbered."""
    lines = _sentences(text)
    if len(lines) - len(set(lines)) < limits.cycle_lines:
        return None
    followed: dict[tuple[str, str], str] = {}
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
