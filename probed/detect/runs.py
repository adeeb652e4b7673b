"""Runs of one character or special token, as a stream shows them piece by piece."""

import re

from probed.detect.markup import SPECIAL_TOKEN
from probed.detect.types import Finding

ENDLESS_COPIES = 512  # no ruler, number or padding is this long
END_CHARS = 160  # hold two special tokens and the start of a third

_TOKEN = re.compile(SPECIAL_TOKEN)
# Flat logits pick among the first tokens of a vocabulary: tags, and the first ASCII characters.
_FIRST_TOKENS = re.compile(r"(?:<\|?\w{1,40}(?:\|?>|\Z)|[\x00-\x08\x0e-\x1f!-H])*+")


def run_unit(piece: str) -> str:
    """The character or special token of which this piece is nothing but copies, or "".

    >>> run_unit("...."), run_unit("<pad>"), run_unit(" the")
    ('.', '<pad>', '')
    """
    first = piece[:1]
    if first == piece[-1:] and not piece.strip(first):
        return first
    token = _TOKEN.match(piece) if first in "<[\\" else None
    return token[0] if token and not piece.replace(token[0], "") else ""


def could_be_garbage(opening: str) -> bool:
    """Whether a reply that begins so may yet turn out to be a flood, or the noise of flat logits.

    >>> could_be_garbage("I"), could_be_garbage("I am"), could_be_garbage("<pad><p")
    (True, False, True)
    """
    text = opening.strip()
    token = _TOKEN.match(text)
    if token and token[0].startswith(text.replace(token[0], "").strip()):
        return True
    if text[:1].isalpha() and not text[:1].isascii():
        return False  # in many scripts nearly every token is one letter
    return not text.strip(text[:1]) or bool(_FIRST_TOKENS.fullmatch(opening))


def final_copies(text: str) -> int:
    """How often the text's last character, or its last special token, stands in a row."""
    copies = len(text) - len(text.rstrip(text[-1:]))
    tokens = list(_TOKEN.finditer(text, max(len(text) - END_CHARS, 0)))
    if len(tokens) < 2:
        return copies
    end = tokens[-1].end()
    unit = text[tokens[-2].end() : end]  # with any white space between two
    if unit.strip() != tokens[-1][0] or not unit.startswith(text[end:]):
        return copies
    count = 0
    while text.endswith(unit, 0, end - count * len(unit)):
        count += 1
    return max(copies, count)


def endless_run(copies: int) -> Finding:
    """The finding for a text that ends in ENDLESS_COPIES or more."""
    detail = f"one character or special token {copies} times in a row"
    return Finding("endless_run", "char_run", copies, ENDLESS_COPIES, detail)
