"""Rules for output that is not language: character runs, special tokens and token salad."""

import re
import unicodedata
from itertools import pairwise

from probed.detect.loops import redundancy
from probed.detect.markup import END_OF_TURN, FILLER_TOKEN, SPECIAL_TOKEN, without_special_tokens
from probed.detect.types import Finding, Thresholds

SHORT_RUN = 4  # of a character that is the whole reply, or of any character when strict
CERTAIN_RUN = 8  # of a character or special token that is the whole reply
RULER_MAX_CHARS = 120
LINE_BREAK_WEIGHT = 3  # a line break takes a token, while a token may hold many spaces

_RULER = rf"\n[ ]?([-–—=_*─━═])\1{{2,{RULER_MAX_CHARS}}}\Z"


# Runs of one character or of special tokens


def sole_character(text: str, *, truncated: bool) -> Finding | None:
    """The text is one character, repeated. A few emoji in a finished reply are a greeting."""
    text = text.strip()
    if len(text) < SHORT_RUN or text.strip(text[0]):
        return None
    if not truncated and text[0] != "\ufffd" and _is_emoji(text[0]):
        return None
    return _char_run(text[0], len(text), SHORT_RUN)


def is_flood(text: str) -> bool:
    """Whether the text is nothing but one character or one special token, over and over."""
    text = text.strip() or text
    token = re.match(SPECIAL_TOKEN, text)
    unit = token[0] if token else text[:1]
    return bool(unit) and text.count(unit) >= CERTAIN_RUN and not text.replace(unit, "").strip()


def final_run(text: str, limits: Thresholds, *, truncated: bool) -> Finding | None:
    """The text ends in a run of one character, other than a finished Markdown horizontal rule."""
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
    """Tokenizer internals in the text: filler tokens, or its marks for a space or line break."""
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
    """The model keeps generating past its end-of-turn token, for several more turns."""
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


# Noise from flat logits. Sampling then draws from the first few dozen tokens of the vocabulary:
# special tags, and single characters from `!` to about `H`.

NOISE_CHARS = 400  # of the start are read
NOISE_POINTS = 3

_NOISE_TAG = r"<\|?[a-z]\w{1,30}\|?>"
_TRAINING_TAG = r"<(?:repo_name|file_sep|gh_stars|empty_output|(?:issue|jupyter)_[a-z]+)>"
# A spreadsheet's formula or number format, an entity, an escaped address, a quoted placeholder.
_NOTATION = r"""=\(*+\$?[A-H]|\W{0,2}#[,.](?:#|\Z)|&#\d\d|(?:%[\dA-F]{2}){2}|(["'])<\w+>\1?\Z"""
_ILL_FORMED = r"""(?x)
      \A [!%&),/;?]                                 # nothing begins so
    | ([!#$%&]) (?= (?!\1) [!#$%&] )                # different signs side by side
    | [-+/,(] (?= [!%&),/] | \$\$ | \*(?!\*) )      # an operator with nothing to work on
    | [#&] (?= [-+*/().,] ) | (?<!\$) \$ (?= [+/),] | \*(?!\*) )
    | (?<!\*) \* (?= [!#%&),/] )
    | \d (?= [#$&] [\d(] ) | (?<=.) [!%)] (?= \d )  # a sign inside a number
    | [!#$%&(*+/-] (?= ["'] [!#$%&'"\d] ) (?<!\*\*) (?<!\A\()"""


def flat_noise(text: str) -> Finding | None:
    """The text, or the start of one, is only such tokens, in an order that means nothing."""
    text = text[:NOISE_CHARS].strip()
    signs, tags = re.subn(_NOISE_TAG, "", text)
    if not re.fullmatch("[!-H]+", signs) or re.match(_NOTATION, text):
        return None
    distinct = not tags and len(set(signs)) == len(signs)
    if distinct and (set(signs) <= set("!@#$%&*?") or list(signs) == sorted(signs)):
        return None  # a list of signs, or a curse
    rare = len(set(signs) & set("!#$%&"))
    training_tags = len(re.findall(_TRAINING_TAG, text))
    if not (rare or training_tags):  # arithmetic, Morse, a smiley
        return None
    points = (
        len({found[0] for found in re.finditer(_ILL_FORMED, signs)})
        + max(rare - 1, 0)
        + (signs.count(")") > signs.count("("))
        + 2 * training_tags
        + (tags > 0 and not text.startswith("<"))
    )
    if points < NOISE_POINTS:
        return None
    return Finding("flat_noise", "salad", points, NOISE_POINTS, "only signs, in no order")


# Token salad: a reply that does not repeat, and is not language either.
# No single sign proves it. A greeting may start in lower case, come in a language that is not
# listed here, or hold `ChatGPT` or `:)`. So each sign scores points, and it takes several.

SALAD_MIN_CHARS = 16  # anything shorter may be a word of some language
SALAD_CHARS = 200  # only this much of the end is scored, so that length alone adds no points
SCRIPT_CHARS = 400
POINTS_PER_FLAW_MAX = 2  # one habit of style must not be enough
REPLACED_SHARE = 0.02
REPLACED_ALONE_MIN = 4  # one truncated character leaves at most three
CLAUSE_WORDS = 8
MANY_SCRIPTS = 3
GRAM_CHARS = 5
REPEATED_SHARE = 0.15  # each such share of repeated GRAM_CHARS-grams is a flaw

# A reply that greets, or talks about the request, has understood it. Lacking these is no fault.
_ON_TOPIC = r"""(?x)
    \b (?: h+[ae]+l+o+ | h+i+ | he+[yij]+ | h[oe]i | yo | ol[aá] | hola | hai | ciao | moin | oi
         | words? | user | ai | ia | mot | wort | sorry | thanks? | glad | happy | good ) \b
  | \b (?: greet | welcom | assist | help | howdy | hiya | wave | aho[yj] | aloha | namaste
         | bonjour | salu[dt] | hallo | guten | gr[uü][sß] | buen[oa]s | buon | palabra | palavra
         | parola | merhaba | cze[sś][cć] | witaj | szia | chào | jambo | habari | kumusta
         | sal[ao]+m | shalom | konnichi | прив[еі]т | здрав | слов | γει | χαίρ )
  | 你好 | 您好 | 问候 | 用户 | こんにち | 挨拶 | 안녕 | 인사 | مرحب | سلام | שלום | नमस् | สวัสดี
"""
# In any other language, a greeting is a word or two and then an exclamation mark.
_EXCLAIMS = r"""\s*+[*"“«¡]*+[^\x00-@\[-\xa0][^\s!]{0,15}(?: [^\s!]{1,15})?\s?[!！]"""
_CLAUSE_END = r"[^\s!-/:-@][.!?:,]\W{0,8}(?!\S)|[。，、]"
# Code, addresses and formulas have their own spelling.
_LITERAL = r"(?s)```\w*\n.*?(?:```|\Z)|`[^`\n]{1,80}`|https?://\S+|\$\\[^$]{1,80}\$|</?[a-z]\w*>"
# After any markup and quotes: a letter that is not lower case, an emoji, a list, JSON or a formula.
_OPENS_WELL = r"""(?x) [\s\ufeff\u200e\u200f]*+ (?: [-*>#]++ [ ] )? [*_"'“‘«„]*+
    (?: [^\x00-@\[-\xa0ß-öø-ÿа-џ] | \d++[.)][ ] | \{\s*" | [\[(]"?[A-Z] | \| | \\[\[(a-z] )"""

# What written language rarely has, and tokens drawn at random have all the time.
_FLAWS = {
    "glued words": r"""(?x)
        [a-z]{2}[A-Z] | [A-Z]{3}[a-z]{2} | [a-z]{3}\d(?![.\d]) | \d[A-Za-z]{3} | [A-Z]\d+[A-Z]""",
    "overlong words": r"[A-Za-z]{18,}",
    "stray punctuation": r"""(?x)
        \s[,)] | \s;\S | \s\.\.?(?![.\w]) | (?<![:;])\(\s | [a-z]-\s | [a-z],[a-z]
      | [a-z]\.[A-Z][a-z] | ,[,.!-] | [^\s:]""(?!") | [:;’]{3}
      | \s\*\*(?=\s) | \s["'](?=\s) | \s[=+_]\s | (?m:^[.,:"-]$)""",
    "scraps of code": r"""(?x)
        [A-Za-z\d][(\[{$%&+=<;][A-Za-z\d'"(] | [)\]}][A-Za-z\d] | [A-Za-z]_\s | \s_[a-z(]
      | [(\[]['"][.:/] | ['"][)\]}]{2} | [)\]}]{2}[:,{] | \|['|\\] | __\W*[\['] | [;#$%][{}(]""",
    "ragged spacing": r"""(?x)
        \xa0(?![!?:;»\w]) | [a-z,][ ]{2,}[A-Za-z] | \n{3,} | \n[ ][A-Za-z] | [a-z]\n+[a-z]+[ ]""",
    "unprintable characters": r"[\x00-\x08\x0b\x0c\x0e-\x1a]|\r\r|\ufffd++(?=.)|â(?![a-z])",
    "broken grammar": r"""(?x)
        \b (?: [Tt]he | an? | of | and | or ) \s+ (?: and | or | of ) \b
      | \b (?: [Tt]he | an ) (?: \s+ (?: the | a | in | to | is | for ) \b | [-,]?\s[-,(] | [-,]\s )
      | \b (?: and | or ) \s* [-.)]""",
    "stutter": r"\b([a-z]{2,}),?\s+\1\b|([a-z]{4,12})\2",
    "lone letters": r"(?<!\S)[B-HJ-Z]\s+[A-Z](?!\w)",
}
# Latin, Greek, Cyrillic, Armenian, Hebrew, Arabic, Indic, Thai, Chinese with Japanese, Korean.
# One or two Greek letters are a symbol.
_SCRIPTS = (
    r"([A-Za-zÀ-ÖØ-öø-ɏ]+)|([Ά-ώ]{3,})|([Ѐ-ӿ]+)|([Ա-և]+)|([א-ת]+)|([ء-ۓ]+)|([ऀ-෿]+)|([ก-๎]+)"
    r"|([ぁ-ヺ一-鿿]+)|([가-힣]+)"
)


def greeting_salad(text: str, limits: Thresholds, *, truncated: bool) -> Finding | None:
    """A reply to the hello prompt that scores too many signs of token salad."""
    if len(text.strip()) < SALAD_MIN_CHARS:
        return None
    points = {sign: count for sign, count in _salad_points(text, truncated).items() if count}
    score = sum(points.values())
    if score < limits.salad:
        return None
    return Finding("salad", "salad", score, limits.salad, "token salad: " + ", ".join(points))


def mixed_scripts(text: str, limits: Thresholds) -> Finding | None:
    """Words made of two scripts, in several pairings. Bilingual text has only one."""
    pairs = _script_pairs(text[-SCRIPT_CHARS:])
    if pairs < limits.script_pairs:
        return None
    detail = f"words mix {pairs} pairs of scripts"
    return Finding("script_pairs", "salad", pairs, limits.script_pairs, detail)


def replaced_bytes(text: str, limits: Thresholds) -> Finding | None:
    """Invalid UTF-8 throughout the reply. At the very end it is only a truncated character."""
    if "\ufffd" not in text:
        return None
    count = text.count("\ufffd")
    if count >= REPLACED_ALONE_MIN and not any(map(str.isalnum, text)) and 2 * count > len(text):
        return Finding("replaced", "salad", count, REPLACED_ALONE_MIN, "little but invalid UTF-8")
    places = len(re.findall("\ufffd+", text.rstrip("\ufffd")))
    if places < limits.debris or places < REPLACED_SHARE * len(text):
        return None
    return Finding("replaced", "salad", places, limits.debris, f"invalid UTF-8 in {places} places")


def _salad_points(text: str, truncated: bool) -> dict[str, int]:
    greets = bool(re.search(_ON_TOPIC, text.lower()) or re.match(_EXCLAIMS, text))
    text = re.sub(_LITERAL, "Code.", text)
    opens_well = bool(re.match(_OPENS_WELL, text))
    end = text[-SALAD_CHARS:]
    flaws = {name: len(re.findall(pattern, end)) for name, pattern in _FLAWS.items()}
    flaws["unpaired brackets"] = _unpaired_brackets(text)
    flaws["no sentence"] = _unpunctuated_words(text) // CLAUSE_WORDS
    flaws["mixed scripts"] = _script_pairs(end)
    flaws["repeats"] = int(redundancy(" ".join(end.split()), GRAM_CHARS) / REPEATED_SHARE)
    return {
        "no greeting": 0 if greets else 2,
        "starts mid-sentence": 0 if opens_well else 1 if greets else 2,
        "many scripts": 3 if not greets and _count_scripts(end) >= MANY_SCRIPTS else 0,
        "rambles on": truncated and not greets,
        "starts with a gap": opens_well and not greets and text[0].isspace(),
        **{name: min(count, POINTS_PER_FLAW_MAX) for name, count in flaws.items()},
    }


def _unpunctuated_words(text: str) -> int:
    """The number of words, if none ends a clause. ASCII only: some scripts have no punctuation."""
    return 0 if re.search(_CLAUSE_END, text) else sum(map(str.isascii, text.split()))


def _unpaired_brackets(text: str) -> int:
    """Count them, except smileys, `1)`, and one bracket that the token limit left open."""
    text = re.sub(r"[:;]-?[()]|(?<!\S)\w\)", "", text)
    surplus = [text.count(opener) - text.count(closer) for opener, closer in ("()", "[]", "{}")]
    return sum(count - 1 if count > 0 else -count for count in surplus)


def _count_scripts(text: str) -> int:
    return 1 if text.isascii() else len({run.lastindex for run in re.finditer(_SCRIPTS, text)})


def _script_pairs(text: str) -> int:
    if text.isascii():
        return 0
    runs = pairwise(re.finditer(_SCRIPTS, text))
    return len({frozenset((a.lastindex, b.lastindex)) for a, b in runs if a.end() == b.start()})
