"""Whether a reply to any prompt may be garbage.

A doubt costs only a probe, so these rules are far more sensitive than `judge_text`. They read only
the first characters and the end of a text.
"""

import re

from probed.detect.markup import mask_structure, without_special_tokens
from probed.detect.repeats import redundancy

END_CHARS = 1000  # read, to tell prose from code
OPENING_CHARS = 16
PROSE_CHARS = 240  # of the prose, judged
UNFINISHED_MIN_CHARS = 32
RUN_CHARS = 128  # wider than a rule
TORN_CHARS = 64
NUMBER_MIN_DIGITS = 4  # flat logits give shorter numbers by chance
ECHO_CHARS = 6
ECHO_SHARE = 0.6
SALAD_POINTS = 4
POINTS_PER_FLAW_MAX = 2  # one habit of style must not be enough
LONG_WORDS_LETTERS = 10  # on average; Finnish has about 8
LONG_WORDS_MIN = 4
CLAUSE_WORDS = 8

# A fault that begins near the end of a reply leaves only a few tokens to show it.
_TORN = r"([^\s\-=_*#`~)\]}0─━═])\1{3}\Z|(\W{0,2}[^\W\d]\S{1,15} ?)\2{2}\Z"
_TAG = r"<\|?\w{1,30}\|?>"
_NUMBER = r"[-$]?\d++(?:[-.,:/]\d++)*+[%.]?"
_DATA = r"(?s)\d\W{0,3}\s\W{0,3}\d|\A[\[{].*[\]}]\Z"
_ROLE = r"(?m)^(?:\w{1,12} )?assistant[.:]?$"
# Code, addresses and formulas have their own spelling.
_LITERAL = r"(?s)```.*?(?:```|\Z)|`[^`\n]{1,200}+`|https?://\S+|\$\$?[^$]{1,200}+\$\$?"
_GLUED = r"[a-z]{40}"
_FLAWS = (
    r"\b[a-z]{17}|[a-z][A-Z]{1,2}[a-z]{12}",  # overlong words, other than German nouns
    r"[a-z]{7}[A-Z]|[a-z]\d+[a-z]{4}|[a-z]{3}[$@%][a-z]{3}",  # glued words
    r"""\|['|=]|\]//|[a-z]["”][a-z]|[)\]}]["”]?[a-z]{2}|[a-z]\xa0[a-z,]""",  # scraps
    r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]|\r(?=\r)|(?<=\r)\r|\ufffd++(?=.)",  # unprintable
)


def doubt(text: str, *, finished: bool = True, continues: bool = False) -> str | None:
    """The name of the first rule that fires. An empty text is left to `judge_text`.

    A text that `continues` its prompt, as a plain completion does, may start in mid-sentence.
    """
    torn = finished and re.search(_TORN, text[-TORN_CHARS:]) and not text.count("```") % 2
    if torn or (text and text.endswith(text[-1] * RUN_CHARS)):
        return "run"
    if not text.strip() or not (finished or len(text) >= UNFINISHED_MIN_CHARS):
        return None
    if len(text) <= END_CHARS and _has_no_words(text):
        return "no_words"
    end = without_special_tokens(_end(text))
    prose = re.sub(_LITERAL, " ", end)[-PROSE_CHARS:]
    if "assistant" in prose and re.search(_ROLE, prose):
        return "role"
    if re.search(_GLUED, prose):
        return "glued"
    # Masking costs more than the rule does, and most replies pass without it.
    if _echoes(prose) and _echoes(re.sub(r"\ufffc\d+", "", mask_structure(end))[-PROSE_CHARS:]):
        return "echo"
    points = _flaws(prose) + (0 if continues else _opening(text))
    return "salad" if points >= SALAD_POINTS else None


def _end(text: str) -> str:
    """With the openings of the fence and the line that it starts in, which say if it is code."""
    start, end = text[:-END_CHARS], text[-END_CHARS:]
    fence = "```\n" * (start.count("```") % 2)
    return fence + start.rpartition("\n")[2][:OPENING_CHARS].replace("`", "") + end


def _has_no_words(text: str) -> bool:
    """With flat logits, a server samples the first tokens of the vocabulary: tags and signs."""
    text, tags = re.subn(_TAG, "", text.strip())
    if not text.isascii() or re.search("[A-Za-z]", text):
        return False
    number = re.fullmatch(_NUMBER, text) and sum(map(str.isdigit, text)) >= NUMBER_MIN_DIGITS
    return bool(tags) or not (number or re.search(_DATA, text))


def _echoes(prose: str) -> bool:
    return redundancy(" ".join(prose.split()), ECHO_CHARS) > ECHO_SHARE


def _opening(text: str) -> int:
    if re.match(" [a-z]", text):
        return 3
    return 2 if re.match("[a-z]", text) else 0


def _flaws(prose: str) -> int:
    counts = [len(re.findall(pattern, prose)) for pattern in _FLAWS]
    words = re.findall("[A-Za-z]+", prose)
    letters = sum(map(len, words))
    if letters * 2 > len(prose):  # other scripts quote long names, and do without punctuation
        long_words = len(words) >= LONG_WORDS_MIN and letters >= LONG_WORDS_LETTERS * len(words)
        counts.append(POINTS_PER_FLAW_MAX * long_words)
        counts.append(len(words) >= CLAUSE_WORDS and not re.search(r"\S[.!?:](?!\w)", prose))
    return sum(min(count, POINTS_PER_FLAW_MAX) for count in counts)
