"""Spot a user's reply that is odd enough to recheck the server with a probe.

An odd reply is still delivered, so these rules are far more sensitive than `judge_text`. They
read only the first characters and the end of a text.
"""

import re

from probed.detect.decay import ends_in_equal_items
from probed.detect.loops import redundancy
from probed.detect.markup import in_open_fence, mask_structure, without_special_tokens

END_CHARS = 1000  # how much is read, to tell prose from code
OPENING_CHARS = 16
PROSE_CHARS = 240  # how much of that prose is judged
UNFINISHED_MIN_CHARS = 32
RUN_CHARS = 128  # wider than a horizontal rule
TAIL_CHARS = 64  # searched for a short run
GRAM_CHARS = 6
REPEATED_SHARE = 0.6
SALAD_POINTS = 4
POINTS_PER_FLAW_MAX = 2  # one habit of style must not be enough
LONG_WORDS_LETTERS = 10  # on average; Finnish has about 8
LONG_WORDS_MIN = 4
CLAUSE_WORDS = 8
VARIED_CHARS = 12  # different ones; a loop of a few fragments has fewer

# A fault that begins near the end of a reply leaves only a few tokens to show it.
_SHORT_RUN = r"([^\s\-=_*#`~)\]}0─━═])\1{3}\Z|(\W{0,2}[^\W\d]\S{1,15} ?)\2{2}\Z"
_TAG = r"<\|?\w{1,30}\|?>"
_NUMBER = r"""[\s*"(\[]*+[-+$]?\d++(?:[-.,:/]\d++)*+%?[\s*")\].]*+"""
_DECIMAL = r"(?<!\w)\d++[.,]\d++\Z"  # it may recur
# How JSON and a call of a function begin, also behind a tag such as <tool_call>.
_STRUCTURED = r"""(?x) \s*+ (?: <\|?\w++\|?>\s*+ | \[TOOL_CALLS\]\s*+ )?
    (?: [\[{] \s*+ ["'\[{\d\]}] | \[? \s*+ [A-Za-z][\w.]*+ \( \s*+ \w*+ [ ]? [="'){] )"""
_CODE = r"[=;{}_]|\w\(|\A\W{1,8}\Z"
_DATA = r"(?s)\d\W{0,3}\s\W{0,3}\d|\A[\[{].*[\]}]\Z"
_PATTERN = r"/?\^(?=.*[\[(]).*\$/?\Z"  # a regular expression
_DRAWING = r"[^\n]*+\n(?:(?=[^\n]*?[ ]{2})[^\n]*+\n?){2}"  # lines with gaps in them
_ROLE = r"(?m)^(?:\w{1,12} )?assistant[.:]?$"
# Code, addresses, formulas, hashtags and the names of products have their own spelling.
_LITERAL = r"""(?sx) ```.*?(?:```|\Z) | `[^`\n]{1,200}+` | https?://\S+ | \$\$?[^$]{1,200}+\$\$?
    | (?<!\S) [#@][A-Za-z]\w++ | (?<!\S) (?:[A-Z][a-z]++){2,4}+ (?=[,.:]?(?!\S))"""
_GLUED = r"[a-z]{40}"
_FLAWS = (
    r"\b[a-z]{17}|[a-z][A-Z]{1,2}[a-z]{12}",  # overlong words, other than German nouns
    r"[a-z]{7}[A-Z]|[a-z]\d+[a-z]{4}|[a-z]{3}[$@%][a-z]{3}",  # glued words
    r"""\|['|=]|\]//|[a-z]["”][a-z]|[)\]}]["”]?[a-z]{2}|[a-z]\xa0[a-z,]""",  # scraps
    r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]|\r(?=\r)|(?<=\r)\r|\ufffd++(?=.)",  # unprintable
)


def recheck_reason(text: str, *, finished: bool = True, continues: bool = False) -> str | None:
    """The name of the first rule that fires, or None. An empty text is left to `judge_text`.

    A text that `continues` its prompt, as a plain completion does, may start in mid-sentence.
    """
    if text and text.endswith(text[-1] * RUN_CHARS):
        return "run"
    if re.fullmatch(_NUMBER, text) or re.match(_STRUCTURED, text):
        return None
    if finished and _ends_in_short_run(text):
        return "run"
    if continues and re.search(_CODE, re.sub(_TAG, "", text[-END_CHARS:])):
        return None  # the rules below are for prose
    if not text.strip() or not (finished or len(text) >= UNFINISHED_MIN_CHARS):
        return None
    if len(text) <= END_CHARS and _has_no_words(text):
        return "no_words"
    if finished and ends_in_equal_items(text):
        return "echo"
    end = without_special_tokens(_end(text))
    prose = re.sub(_LITERAL, " ", end)[-PROSE_CHARS:]
    if "assistant" in prose and re.search(_ROLE, prose):
        return "role"
    if re.search(_GLUED, prose):
        return "glued"
    # Masking costs more than the rule does, and most replies pass without it.
    if _is_repetitive(prose) and _is_repetitive(
        re.sub(r"\ufffc\d+", "", mask_structure(end))[-PROSE_CHARS:]
    ):
        return "echo"
    points = _flaw_points(prose) + (0 if continues else _opening_points(text))
    return "salad" if points >= SALAD_POINTS else None


def is_varied(text: str) -> bool:
    """Whether the first few tokens of a reply already differ from a run or a tight loop."""
    text = without_special_tokens(text)
    return len(set(text.split())) > 1 or len(set(text)) >= VARIED_CHARS


def _end(text: str) -> str:
    """The end of the text, behind the opening of its code fence and line, which mark it as code."""
    start, end = text[:-END_CHARS], text[-END_CHARS:]
    fence = "```\n" if in_open_fence(start) else ""
    return fence + start.rpartition("\n")[2][:OPENING_CHARS].replace("`", "") + end


def _ends_in_short_run(text: str) -> bool:
    tail = text[-TAIL_CHARS:]
    return bool(re.search(_SHORT_RUN, tail)) and not (
        re.search(_DECIMAL, tail) or in_open_fence(text)
    )


def _has_no_words(text: str) -> bool:
    """Only tags and symbols: the start of the vocabulary, which is what flat logits select."""
    text, tags = re.subn(_TAG, "", text.strip())
    if not text.isascii() or re.search("[A-Za-z]", text):
        return False
    meant = re.search(_DATA, text) or re.match(_PATTERN, text) or re.match(_DRAWING, text)
    return bool(tags) or not meant


def _is_repetitive(prose: str) -> bool:
    return redundancy(" ".join(prose.split()), GRAM_CHARS) > REPEATED_SHARE


def _opening_points(text: str) -> int:
    if re.match(" [a-z]", text):
        return 3
    return 2 if re.match("[a-z]", text) else 0


def _flaw_points(prose: str) -> int:
    counts = [len(re.findall(pattern, prose)) for pattern in _FLAWS]
    words = re.findall("[A-Za-z]+", prose)
    letters = sum(map(len, words))
    if letters * 2 > len(prose):  # other scripts quote long names, and do without punctuation
        long_words = len(words) >= LONG_WORDS_MIN and letters >= LONG_WORDS_LETTERS * len(words)
        counts.append(POINTS_PER_FLAW_MAX * long_words)
        counts.append(len(words) >= CLAUSE_WORDS and not re.search(r"\S[.!?:](?!\w)", prose))
    return sum(min(count, POINTS_PER_FLAW_MAX) for count in counts)
