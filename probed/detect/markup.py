"""Separate a reply's prose from thinking tags, special tokens, code, tables and data."""

import re
from itertools import count, groupby

EQUAL_CALLS = 8  # lines in a row that are a loop, and no longer parallel calls

_THINKING_TAG = r"</?think(?:ing)?>|\[/?THINK\]|<\|channel\|>(?:analysis|final)<\|message\|>"
# Padding, placeholder and "unknown" tokens. No healthy model generates them.
FILLER_TOKEN = (
    r"<\|?(?:pad|unk|mask|unused|extra_id|reserved|dummy|SPECIAL)(?:[_\d]\w{0,24})?\|?>"
    r"|\[(?:PAD|UNK|MASK|unused|control|multimodal)(?:[_\d][^\]\s]{0,40})?\]"
)
# Each branch begins with a plain character, which lets `re` skip ahead to it.
SPECIAL_TOKEN = (
    rf"{FILLER_TOKEN}|<[|｜][^<>\s]{{1,40}}>|\\<\|[^<>\s]{{1,40}}>"
    r"|<0x[0-9A-F]{2}>|\[/?(?:INST|THINK|CLS|SEP)\]"
    r"|</?(?:s|bos|eos|think|thinking|tool_call|(?:start|end)_of_\w{1,12})>"
)
END_OF_TURN = (
    r"\\?<[|｜](?:im_end|eot_id|end|endoftext|end▁of▁sentence)[|｜]\\?>|<end_of_turn>|</s>"
    r"|(?<![ \w])(?:assistant|user)\n"
)

_FENCED = r"(?ms)^[ \t]{0,8}(```|~~~(?!~)).*?(?:\n[ \t]{0,8}\1|\Z)"
_STRUCTURED_LINE = r"""(?x)
      [ ]{2} | \t | [|+│┃║<]                                    # indented, a table, markup
    | [\[{(] \s? (?: ["'\d\[{(-] | null | true | false ) | "[^"]*+" \s? :       # JSON
    | [^|\t]*+ [|\t] [^|\t]*+ [|\t] | [^,]*+ ,(?![ ]) [^,]*+ ,(?![ ])           # rows of cells
    | [-=_*#~.+|:^/\\\d\s,()\[\]{}─-▟]++ $                      # rules, numbers, brackets
    | (?: [#;%] | // | /\* | -- ) [ ]? ([^\w\s]) \1{7,120}+ \W{0,4} $           # a comment rule
    | (?! (?P<same>\w++) (?: [ ](?P=same) )++ \s?$ )                            # chords
      (?: [A-G][#b♯♭]? (?: maj | min | dim | aug | sus | add | [m\d] ){0,4}+ (?: /[A-G][#b]? )?
          (?: [-–,\ ]++ | \s?$ ) ){2,16}+ $
    | .* (?: [;{}\[(] | [)\]"'\d], ) \s? $                      # ends as a line of code does
"""
_STRUCTURED_SPAN = r"""(?x)
      `[^`\n]{1,200}+`                                          # inline code
    | <t[dhr][ >] .* </?t[dhr][ >]                              # an HTML table
    | (?<![\w.]) [A-Za-z_][\w.]{0,80}+ \( (?: \w{1,40}+[ ]?= | ["'{] )          # a call
      (?: [^()\n]++ | \( [^()\n]*+ \) )*+ \)
    | (?<![\w+/]) (?=[\w+/]{0,64}?\d) (?=[\w+/]{0,64}?[A-Za-z])
      [A-Za-z\d+/]{40,}+                                        # base64, hashes
    | [ ]{8,}+                                                  # columns
    | \d [\d.,:\ ]{15,}+                                        # numbers
    | (?: [_─-▟] | (?<=\s)[-–—=*#~.+] | [-=*#~.·…](?=[-=*#~.·…\ ]{8,200}+\s?[\w(\[$€£]) )
      [-–—=*#~.+·…_─-▟\ ]{8,}+                                  # rules, blanks, dot leaders
"""


def visible_text(text: str) -> str:
    """The answer without its thinking, trimmed."""
    return split_thinking(text)[1].strip()


def split_thinking(text: str) -> tuple[str, str]:
    """Split a text into its thinking and its answer.

    The opening tag may be missing, since some templates put it in the prompt, and so may the
    closing one, when the tokens ran out.
    """
    if "<" not in text and "[" not in text:
        return "", text
    thinking: list[str] = []
    answer: list[str] = []
    start, opener = 0, ""
    for tag in re.finditer(_THINKING_TAG, text):
        closes = _closes(tag[0])
        inside = opener or (start == 0 and closes)
        (thinking if inside else answer).append(text[start : tag.start()])
        start, opener = tag.end(), "" if closes else tag[0]
    if opener and not "".join(answer).strip():
        thinking.append(text[start:])
    else:  # an answer may well mention the tag
        answer.append(opener + text[start:])
    return "\n".join(thinking), "".join(answer)


def as_thinking(text: str) -> str:
    """Wrap a text in thinking tags. Tags inside become opening ones, so none ends it early."""
    return f"<think>{re.sub(_THINKING_TAG, '<think>', text)}</think>"


def ends_in_thinking(piece: str, *, was: bool) -> bool:
    """Whether a stream is thinking after this piece, given whether it was before."""
    tags = re.findall(_THINKING_TAG, piece)
    return not _closes(tags[-1]) if tags else was


def _closes(tag: str) -> bool:
    return "/" in tag or "final" in tag


def in_open_fence(text: str) -> bool:
    return text.count("```") % 2 == 1


def without_fenced(text: str) -> str:
    return re.sub(_FENCED, "```", text) if "```" in text or "~~~" in text else text


def with_plain_tables(text: str) -> str:
    """Write HTML tables as Markdown does, one row a line, so that tags do not count as words."""
    if "</t" not in text:
        return text
    rows = re.split(r"</?tr\b[^<>]{0,400}+>", text)
    cells = (re.split(r"</?t[dh]\b[^<>]{0,400}+>", row) for row in rows)
    return "\n".join(
        re.sub(r"&#?\w{1,8};|<[^<>]{1,400}+>", "", "|".join(map(str.strip, row)))
        if len(row) > 1
        else row[0]
        for row in cells
    )


def without_special_tokens(text: str) -> str:
    return re.sub(SPECIAL_TOKEN, "", text) if "<" in text or "[" in text else text


def mask_structure(text: str) -> str:
    """Replace code, tables and data, which may repeat legitimately, with placeholders.

    The placeholders are numbered, so that masking cannot make a repeat where there was none.
    """
    marks = map("\ufffc{}".format, count())
    text = re.sub(_FENCED, lambda _: next(marks), text.lstrip())
    is_structured = re.compile(_STRUCTURED_LINE).match
    lines = [next(marks) if is_structured(line) else line for line in text.split("\n")]
    runs = ((line.strip(), len(list(run))) for line, run in groupby(lines))
    looping = {line for line, copies in runs if copies >= EQUAL_CALLS and line.endswith(")")}
    return re.sub(
        _STRUCTURED_SPAN,
        lambda span: span[0] if span[0] in looping else next(marks),
        "\n".join(lines),
    )


def is_code(profile: str) -> bool:
    if profile not in ("prose", "code"):
        raise ValueError(f"profile must be 'prose' or 'code', not {profile!r}")
    return profile == "code"
