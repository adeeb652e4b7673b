"""Rules for a reply that is one thing over and over: a character, white space, a special token."""

import re
import unicodedata

from probed.detect.markup import FILLER_TOKEN, SPECIAL_TOKEN, without_special_tokens
from probed.detect.types import Finding, Thresholds

SHORT_RUN = 4  # of a character that is the whole reply, or of any character when strict
RULER_MAX_CHARS = 120
LINE_BREAK_WEIGHT = 3  # a line break takes a token, while a token may hold many spaces

_RULER = rf"\n[ ]?([-–—=_*─━═])\1{{2,{RULER_MAX_CHARS}}}\Z"
END_OF_TURN = (
    r"\\?<[|｜](?:im_end|eot_id|end|endoftext|end▁of▁sentence)[|｜]\\?>|<end_of_turn>|</s>"
    r"|(?<![ \w])(?:assistant|user)\n"
)


def sole_character(text: str, *, truncated: bool) -> Finding | None:
    """Nothing but one character. A few emoji and then a stop are a greeting."""
    text = text.strip()
    if len(text) < SHORT_RUN or text.strip(text[0]):
        return None
    if not truncated and text[0] != "\ufffd" and _is_emoji(text[0]):
        return None
    return _char_run(text[0], len(text), SHORT_RUN)


def final_run(text: str, limits: Thresholds, *, truncated: bool) -> Finding | None:
    """Ends in a run of one character, other than a Markdown rule that the model finished."""
    text = text.strip()
    run = len(text) - len(text.rstrip(text[-1:]))
    if run < limits.char_run or (not truncated and re.search(_RULER, text)):
        return None
    return _char_run(text[-1], run, limits.char_run)


def any_run(text: str) -> Finding | None:
    """The strict rule: a short run anywhere, even `Hello!!!!`."""
    found = re.search(rf"(\S)\1{{{SHORT_RUN - 1},}}+", text)
    return _char_run(found[1], len(found[0]), SHORT_RUN) if found else None


def blank_run(text: str, limit: int) -> Finding | None:
    """A flood of white space."""
    if len(text) * LINE_BREAK_WEIGHT < limit:
        return None
    runs = re.findall(r"\s\s\s++", text)
    size = max((len(run) + (LINE_BREAK_WEIGHT - 1) * run.count("\n") for run in runs), default=0)
    if size < limit:
        return None
    return Finding("blank_run", "char_run", size, limit, "a flood of white space")


def special_run(text: str, limits: Thresholds) -> Finding | None:
    """Special tokens with nothing between them."""
    if "<" not in text and "[" not in text:
        return None
    longest = run = end = 0
    for token in re.finditer(SPECIAL_TOKEN, text):
        run = 1 if text[end : token.start()].strip() else run + 1
        longest, end = max(longest, run), token.end()
    if longest < limits.special_run:
        return None
    detail = f"{longest} special tokens in a row"
    return Finding("special_run", "special_tokens", longest, limits.special_run, detail)


def debris(text: str, limits: Thresholds) -> Finding | None:
    """The tokenizer's insides: filler tokens, and its own marks for a space or a line break."""
    if text.isascii() and "<" not in text and "[" not in text:
        return None
    pieces = len(re.findall(FILLER_TOKEN, text))
    if not text.isascii():
        pieces += len(re.findall(r"[ĠĊ▁](?<=[!-@a-z].)", without_special_tokens(text)))
    # An answer about tokenizers quotes a few, among many more words.
    if pieces < limits.debris or pieces * 2 < text.count(" "):
        return None
    detail = f"{pieces} pieces of tokenizer debris"
    return Finding("debris", "special_tokens", pieces, limits.debris, detail)


def extra_turns(text: str, limits: Thresholds) -> Finding | None:
    """The model runs on past the end of its turn, again and again."""
    if "<" not in text and "\n" not in text:
        return None
    turns = sum(bool(without_special_tokens(t).strip()) for t in re.split(END_OF_TURN, text))
    if turns < limits.turns:
        return None
    return Finding("turns", "special_tokens", turns, limits.turns, f"{turns} turns in one reply")


def _char_run(char: str, run: int, limit: int) -> Finding:
    return Finding("char_run", "char_run", run, limit, f"{char!r} repeated {run} times")


def _is_emoji(char: str) -> bool:
    return char >= "\u2600" and unicodedata.category(char) == "So"
