"""Rules for a reply that begins soundly and then decays, without repeating itself exactly.

Each kind has a sound twin that a user may ask for: a list of keywords, a text without its spaces,
a sequence of letters. Those are introduced and set apart, while decay grows out of a sentence. So
where a stretch begins decides how long it must be.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from probed.detect.loops import CLOSING_CHARS, LOOKBACK_CHARS, redundancy
from probed.detect.markup import without_fenced
from probed.detect.types import Finding, Thresholds

READ_CHARS = 4 * LOOKBACK_CHARS  # of the reply's end
INTRODUCTION_WORDS = 30  # at most, before what the user asked for
# How many times the threshold a stretch must be.
SET_APART_FACTOR = 2  # after a colon, a quote or a line break
RECOVERED_FACTOR = 2  # sound text follows it
ASKED_FOR_FACTOR = 4  # it is all of the reply, but for an introduction
SPACED_FACTOR = 3  # a loop with spaces in it, which labels and tags resemble

# A chain has hardly any of the short and repeated words that hold a sentence together.
CHAIN_WINDOW_WORDS = 50
CHAIN_WORDS_SHARE = 0.9
CHAIN_LOWER_CASE_SHARE = 0.3  # with fewer, it is a list of names
CHAIN_GRAMMAR_SHARE = 0.36  # short words, and repeated ones counted twice; English has about 0.7
SHORT_WORD_CHARS = 3
# Sound sentences of Turkish, Russian or Finnish have no such words either, so it must be English.
CHAIN_ASCII_SHARE = 0.94
CHAIN_ENDINGS_SHARE = 0.3

GLUED_LETTERS_SHARE = 0.8
GLUED_PIECES_MIN = 3  # different ones
GLUED_CHARS_PER_PIECE = 60  # random letters hold one in about a thousand

LOOP_WINDOW_CHARS = 160
LOOP_ALPHABET_MAX = 16
LOOP_GRAM_CHARS = 8
LOOP_REPEATED_SHARE = 0.6  # tosses of a coin have about 0.25
LOOP_LETTERS_SHARE = 0.5
LOOP_COMMONEST_SHARE = 0.7  # more of one character is padding

LIST_EQUAL_ITEMS = 6
LIST_HEAD_ITEMS = 3
LIST_DISTINCT_SHARE = 0.8  # of the items before the equal ones; an answer key has few

_BREAKS = r'.,;:!?\n\t|…։"“'
_OPENERS = ' *"“«'
_SET_APART = r"""(?:[:：\n="“«]|\n\W{0,8}\d{1,3}[.)])[^\w.,;!?]{0,12}\Z"""
_INLINE = r"[^\W_],? [A-Z]{0,40}\Z"  # as in "the path is RRDD"
_LIST_ITEM = r"\n[ ]{0,8}(?:\d{1,3}[.)]|[-*•])[ ].{0,80}\Z"
_JSON = r'\s*+[\[{][\s\[{]*+"'
_CHAIN_WORD = r"(?![#@\\])\W{0,2}[A-Za-zÀ-ɏ]++(?:[-'’/][^\W\d_]++)*+\W{0,2}"
_ENGLISH_ENDING = r"(?:s|ed|ing|[lrt]y|ion|nt|[cgrtv]e|[bz]le|ize|al|ful|ic|er)\W{0,2}\Z"
_SENTENCE_START = r"\W{0,8}[A-Z](?:.{0,60}? (?:the|an?|of|to|is|are|that|with)(?= )){2}"
_GLUED_RUN = r"[a-z]{30}"
_GLUED_STRETCH = r"\S{20,}+(?:(?:\s++\S{1,11}+(?!\S))?\s++\S{12,}+)*+"
_GLUED_CLAUSE = r"[a-z]{8}[,.;!?]\s*+(?:\d{1,3}\.[ ])?\W{0,4}[A-Za-z]"
_GLUED_SENTENCE = r"[a-z]{8}[.!?]"
_STRAY_SPACE = r"[a-z]{12} [a-z]{12}"
_GLUED_ON_PURPOSE = r"""(?ix) \b (?: without | no | remov\w++ | stripp\w++ ) [ ] (?:\w++[ ]){0,3}
    (?:white[ ]?)?spac | \b (?:white)?spaces?[ ](?:\w++[ ]){0,2}(?:removed|stripped)
  | \b (?: (?:de)?cipher | decrypt | decoded | plaintext )"""
_LONG_WORDS = r"(?:[A-Za-z]{1,64}+(?:,? and |, |,?\s*\n[\W\d]*+|\.?\Z))++"  # a list of them
_ENGLISH_PIECE = r"the|and|ing|tion|for|that|with|you|ment|ous|ive|ity|ful|ally|ble|nce|ver|ess"
_LITERAL = r"`[^`\n]{1,400}+`|(?<!\S)(?=\S{0,200}?(?:[#@]\w|://|\.(?:com|org|net|io)\b))\S++"
_NOTATION = frozenset('\n\t()[]{}<>|\\="')  # of formulas, markup, grids and data
_BASES = frozenset("ACGTUN -")
_ENCODED = r"(?a)\d[\w+/,]{0,40}\Z"
_NUMBERED_ITEM = r"(?m)^[ ]{0,8}\d{1,4}[.)][ ]++(.*+)"
# What a form or an answer key may well have many times in a row.
_FILLER_ITEM = r"""(?ix) [\W\d_]*+ .{0,3} \Z | .* (?: [\])>…_] | \.\. ) \W{0,3} \Z
  | \W*+ (?: true | false | yes | no | not | none | null | n/a | tb[ad] | todo | unknown | empty
           | blank | vacant | open | same | other | neutral | positive | negative | (?:in)?correct
           | pass(?:ed)? | fail(?:ed)? | done | pending | rest | repeat ) \b"""


def decay(text: str, limits: Thresholds, *, truncated: bool) -> Iterator[Finding | None]:
    """Each of these rules, on a whole reply. They do not read fenced code."""
    text = without_fenced(text)[-READ_CHARS:].rstrip()
    yield word_chain(text, limits.chain_chars, truncated=truncated)
    yield lost_spaces(text, limits.glued_chars, truncated=truncated)
    yield mutating_loop(text, limits.mutating_chars) or mutating_loop(
        text[:-CLOSING_CHARS], limits.mutating_chars
    )


def ends_unpunctuated(text: str, chars: int) -> bool:
    return len(text) >= chars and not re.search(f"[{_BREAKS}]", text[-chars:])


def word_chain(text: str, limit: int, *, truncated: bool = False) -> Finding | None:
    """An English sentence that never ends, and turns into a chain of associated words."""
    stretches = re.finditer(rf"(?<![^{_BREAKS}])[^{_BREAKS}]{{{limit},}}+", text)
    chains = (found for found in stretches if _is_chain(found[0].split()))
    if not (chars := _decayed_chars(chains, limit, truncated=truncated)):
        return None
    return Finding("word_chain", "salad", chars, limit, "a chain of words with no punctuation")


def lost_spaces(text: str, limit: int, *, truncated: bool = False) -> Finding | None:
    """English words that run together. Other languages have compounds that look the same."""
    if not re.search(_GLUED_RUN, text) or re.search(_GLUED_ON_PURPOSE, text):
        return None
    stretches = re.finditer(_GLUED_STRETCH, re.sub(_LITERAL, "-", text))
    glued = [found for found in stretches if _is_glued(found[0])]
    # A finished string of nothing but letters is a name, a key or a puzzle's answer.
    fading = (found for found in glued if truncated or re.search(_STRAY_SPACE, found[0]))
    chars = _glued_prose_chars(glued, limit) or _decayed_chars(fading, limit, truncated=truncated)
    if not chars:
        return None
    return Finding("lost_spaces", "salad", chars, limit, "words run together without spaces")


def mutating_loop(text: str, limit: int) -> Finding | None:
    """The text ends in one short unit over and over, with small changes."""
    end = text[-LOOP_WINDOW_CHARS:]
    if len(text) < limit or not _is_tight_loop(end):
        return None
    before = text.rstrip("".join(set(end)))
    chars = len(text) - len(before)
    if re.search(_ENCODED, before[-CLOSING_CHARS:]) and " " not in end and text[len(before)] != " ":
        return None  # a plain area of a picture in base64
    spaced = " " in end
    apart = _is_set_apart(before) or (not spaced and re.search(_INLINE, before[-CLOSING_CHARS:]))
    asked_for = apart and _is_introduction(before)
    factor = ASKED_FOR_FACTOR if asked_for else SET_APART_FACTOR if apart else 1
    if (spaced and asked_for) or chars < limit * factor * (SPACED_FACTOR if spaced else 1):
        return None
    return Finding("mutating_loop", "loop", chars, limit, "a short unit repeats with small changes")


def ends_in_equal_items(text: str) -> bool:
    """Whether a numbered list of different items ends in one item under ever new numbers.

    Sound answers do so too ("Not provided"), so this is only a reason for a recheck.
    """
    text = without_fenced(text[-READ_CHARS:])
    items = [item.strip() for item in re.findall(_NUMBERED_ITEM, text)]
    if len(items) < LIST_EQUAL_ITEMS + LIST_HEAD_ITEMS:
        return False
    last, copies = next((item, len(list(run))) for item, run in groupby(reversed(items)))
    head = items[:-copies]
    varied = len(set(head)) >= max(LIST_HEAD_ITEMS, LIST_DISTINCT_SHARE * len(head))
    if copies < LIST_EQUAL_ITEMS or not varied or re.match(_FILLER_ITEM, last):
        return False
    # Equal headings may each have a text of their own below them.
    lines = [line for line in text[: text.rindex(last)].splitlines() if line.strip()]
    return all(last in line for line in lines[-copies:-1])


def _glued_prose_chars(stretches: Iterable[re.Match[str]], limit: int) -> int:
    """The length of the first long stretch that has the punctuation of sentences, or 0."""
    for found in stretches:
        text, stretch = found.string, found[0]
        if not re.search(_GLUED_CLAUSE, stretch) or re.match(_JSON, text):
            continue
        factor = 1 if len(text) - found.end() <= CLOSING_CHARS else RECOVERED_FACTOR
        before = text[: found.start()]
        if _is_set_apart(before) and _is_introduction(before):
            if len(re.findall(_GLUED_SENTENCE, stretch)) < SET_APART_FACTOR:
                continue  # one sentence may have been asked for
            factor *= SET_APART_FACTOR
        if len(stretch) >= limit * factor:
            return len(stretch)
    return 0


def _decayed_chars(stretches: Iterable[re.Match[str]], limit: int, *, truncated: bool) -> int:
    """The length of the first stretch that is too long for where it stands, or 0."""
    start = 0  # after the last one that was asked for, since more of the same may follow
    for found in stretches:
        text, chars, words = found.string, len(found[0]), found[0].lstrip(_OPENERS)
        if re.match(_JSON, text):
            return 0
        factor = 1 if len(text) - found.end() <= CLOSING_CHARS else RECOVERED_FACTOR
        before = text[start : found.end() - len(words)]
        if _is_set_apart(before) and not re.match(_SENTENCE_START, found[0]):
            asked_for = _is_introduction(before)
            # An item that opens with a capital was meant to be a sentence.
            item = asked_for and words[:1].isupper() and re.search(_LIST_ITEM, "\n" + before)
            if asked_for and not (truncated or item):
                start = found.end()
                continue
            factor *= ASKED_FOR_FACTOR if asked_for else SET_APART_FACTOR
        if chars >= limit * factor:
            return chars
    return 0


def _is_set_apart(before: str) -> bool:
    return bool(re.search(_SET_APART, "\n" + before[-CLOSING_CHARS:]))


def _is_introduction(before: str) -> bool:
    return len(before.split(maxsplit=INTRODUCTION_WORDS)) <= INTRODUCTION_WORDS


def _is_chain(words: list[str]) -> bool:
    """Whether the last words have no grammar, or any whole window of words before them."""
    size = min(len(words), CHAIN_WINDOW_WORDS)
    if 2 * size < CHAIN_WINDOW_WORDS:
        return False
    stops = range(len(words), size - 1, -size)
    return any(_lacks_grammar(words[stop - size : stop]) for stop in stops)


def _lacks_grammar(words: list[str]) -> bool:
    size = len(words)
    grammar = sum(len(word) <= SHORT_WORD_CHARS for word in words) + 2 * (size - len(set(words)))
    return (
        grammar <= CHAIN_GRAMMAR_SHARE * size
        and sum(map(str.isascii, words)) >= CHAIN_ASCII_SHARE * size
        and sum(bool(re.search(_ENGLISH_ENDING, w)) for w in words) >= CHAIN_ENDINGS_SHARE * size
        and sum(map(str.islower, words)) >= CHAIN_LOWER_CASE_SHARE * size
        and sum(bool(re.fullmatch(_CHAIN_WORD, word)) for word in words) >= CHAIN_WORDS_SHARE * size
    )


def _is_glued(stretch: str) -> bool:
    if not re.search(_GLUED_RUN, stretch):
        return False
    pieces = re.findall(_ENGLISH_PIECE, stretch)
    return (
        len(re.findall("[A-Za-z]", stretch)) >= GLUED_LETTERS_SHARE * len(stretch)
        and len(set(pieces)) >= GLUED_PIECES_MIN
        and len(pieces) * GLUED_CHARS_PER_PIECE >= len(stretch)
        and not re.fullmatch(_LONG_WORDS, stretch)
    )


def _is_tight_loop(end: str) -> bool:
    alphabet = set(end)
    return (
        len(alphabet) <= LOOP_ALPHABET_MAX
        and not alphabet & _NOTATION
        and not set(end.upper()) <= _BASES  # DNA has such repeats
        and sum(map(str.isalpha, end)) >= LOOP_LETTERS_SHARE * len(end)
        and max(map(end.count, alphabet)) <= LOOP_COMMONEST_SHARE * len(end)
        and redundancy(end, LOOP_GRAM_CHARS) > LOOP_REPEATED_SHARE
    )
