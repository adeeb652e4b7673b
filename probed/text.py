"""Prepare text for people: remove secrets, escape untrusted strings, and format times."""

import hashlib
import re
from datetime import UTC, datetime

REDACTED = "[redacted]"
SECRET_MIN_CHARS = 4  # replacing anything shorter would shred ordinary words
SECRETS_MAX = 4096

_secrets: dict[str, None] = {}

# No pattern here backtracks or looks far ahead, so scrubbing takes linear time.

_COLOUR = re.compile(r"\x1b\[[\d;]{0,64}m")  # loggers put it between a name and its value
# Credentials that show by their form: a bearer token, a URL's userinfo, a known prefix.
_UNNAMED = re.compile(
    r"""(?x)
    ( (?i: \b bearer ) [ \t]++ ) [^\s"'&,\\]++
    | (://) [^/\s@]++ (?=@)
    | \b (?: hf | gsk | gh[opsu] | github_pat ) _ (?= [a-z]{0,19} [A-Z\d] | [a-z]{20} ) \w{8,}+
    | (?<![\w/-]) (?: sk | nvapi | glpat | xox[abp] ) - [\w-]{6,}+
    """
)
# A name that may label a credential, and what links it to its value.
_NAMED = re.compile(
    r"""(?ix)
    (?<![\w-]) (?P<name> [\w-]++ )
    (?: (?<=key) | (?<=api.keys) | (?<=token) | (?<=secret) | (?<=password) | (?<=passwd)
      | (?<=passphrase) | (?<=_pass) | (?<=_pwd) | (?<=credentials) | (?<=authorization)
      | (?<=-hft) | (?<=key\d) | (?<=key_\d) | (?<=token\d) | (?<=token_\d) )
    (?P<link> = | (?: \\*+["'] \]? )? [ \t]*+ [=:] [ \t]*+
            | \\*+["'] , [ \t]*+ | [ \t]++ )
    """
)
_SECRET_NAME = re.compile(
    r"(?i)(?:(?:api|secret|access|private|master).?keys?|(?:access|auth|api|hf|hub).?token"
    r"|secret|passw(?:or)?d|passphrase|authorization|-hft)$"
)
_HARMLESS_NAME = re.compile(
    r"(?i:(?:^|[_-])(?:[be]os|eo[tmg]|pad|unk|sep|cls|mask|stop|first|last|next|per)[_-]token$)"
    r"|^[a-z]+key$|^--no-"
)
_EMPTY_VALUE = re.compile(r"""(?i)(?:none|null|true|false|""|''|\[\])(?![^\s,;)}\]])""")
# A number, a token of a model's vocabulary, or a file name.
_HARMLESS_VALUE = re.compile(
    r"""(?:-?\d{1,7}(?:\.\d{1,20})?(?:m?s)?|[~.]?/[\w./-]{1,200}\.\w{1,4})(?![^\s,;)}\]])|["']?<"""
)
_RANDOM_VALUE = re.compile(r"""["']?(?=[\w+/-]{0,64}\d)[\w+/-]{16}""")
_SCHEME = re.compile(r"(?i)(?:basic|bearer|token|apikey)[ \t]++")
# How far a value reaches, in the syntaxes that logs and command lines use.
_QUOTED = r"""(?:b?"(?:\\.|[^"\n])*+"?|b?'(?:\\.|[^'\n])*+'?|\\++"[^"\n]*+"?)"""
_BARE = r"""(?:\\[ ]|["'](?=\w)|[,;)}\]]++(?=[^\s"'])|[^\s"',;)}\]])++"""
_JOINED = rf"(?:{_QUOTED})++(?:(?=\w){_BARE})?"  # as a shell joins them
_WORD = rf"(?:{_JOINED}(?:,{_JOINED})*+|\[redacted\](?:{_BARE})?|{_BARE})"
_LIST = rf"[\[(](?:{_QUOTED}|[^\])\n])*+[\])]?(?:{_BARE})?"
_VALUE = re.compile(rf"{_JOINED}|{_LIST}|Digest [^\n]++|{_BARE}")
_IN_QUERY = re.compile(r"""[^\s"'&]++""")
_TO_QUOTE = {mark: re.compile(rf"""(?:'"'"'|[^{mark}\n])++""") for mark in "\"'"}
_ARGUMENT = re.compile(rf"(?!--){_WORD}")
_ARGUMENTS = re.compile(rf"(?!--){_WORD}(?:,?[ \t]++(?![\"']?-|[|&<>]){_WORD})*+")
_ITEMS = re.compile(rf"{_QUOTED}(?:,[ \t]*+(?!\\*+[\"']-){_QUOTED})*+")


def keep_secret(value: str) -> str:
    """Have `redact` remove `value` from now on, and return it."""
    if len(value) >= SECRET_MIN_CHARS:
        _secrets.pop(value, None)
        _secrets[value] = None
        if len(_secrets) > SECRETS_MAX:
            del _secrets[next(iter(_secrets))]
    return value


def redact(text: str) -> str:
    """Remove every secret that probed has read."""
    for secret in sorted((s for s in tuple(_secrets) if s in text), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def scrub(text: str) -> str:
    """`redact`, and also remove what looks like a credential: for other programs' output."""
    text, kept, at = redact(_COLOUR.sub("", text)), [], 0
    for named in _NAMED.finditer(text):
        if named.start() >= at and (value := _secret_after(named, text)):
            mark = value[0][0] if value[0][0] in "\"'" else ""
            kept += [text[at : value.start()], mark, REDACTED, mark]
            at = value.end()
    text = "".join([*kept, text[at:]])
    return _UNNAMED.sub(lambda found: (found[1] or found[2] or "") + REDACTED, text)


def _secret_after(named: re.Match[str], text: str) -> re.Match[str] | None:
    """The value after a variable, flag, header or field name, or None if it is no secret."""
    name, link, at = named["name"], named["link"], named.end()
    before = text[named.start() - 1 : named.start()]
    flag, variable = name.startswith("-"), link == "=" and name[-4:].isupper()
    if link == "=" and before in {"?", "&"}:
        return _IN_QUERY.match(text, at)
    if (link.isspace() and not flag) or ("," in link and "-" not in name):
        return None
    if _EMPTY_VALUE.match(text, at):
        return None
    if not _SECRET_NAME.search(name):
        if _HARMLESS_NAME.search(name) or (not variable and _HARMLESS_VALUE.match(text, at)):
            return None
        in_prose = name.lower() in {"key", "token", "credentials"} and link[-1].isspace()
        if in_prose and link[0] in " \t:" and not _RANDOM_VALUE.match(text, at):
            return None
    several = flag and name.endswith(("api-key", "api_key", "keys"))  # as vLLM takes them
    if "," in link:  # a command line that was printed as a list
        return (_ITEMS if several else _VALUE).match(text, at)
    if (
        before in _TO_QUOTE
        and link == "="
        and (flag or variable)
        and not text.endswith("-c ", 0, named.start() - 1)  # the quote holds a whole command
        and text[at : at + 1] not in "\"'"
    ):
        return _TO_QUOTE[before].match(text, at)
    if flag:
        return (_ARGUMENTS if several else _ARGUMENT).match(text, at)
    scheme = _SCHEME.match(text, at)
    return _VALUE.match(text, scheme.end() if scheme else at)


def digest(value: object) -> str:
    """A short hash, to store in place of a value. Stored keys depend on it: never change it."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: str) -> str:
    """One line in which control characters, escapes and lone surrogates show as their codes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str, limit: int = 80) -> str:
    """Untrusted text, redacted, escaped, shortened and in quotes, for use inside a sentence."""
    return f'"{clip(printable(redact(text)[: limit + 1]), limit)}"'


def duration(seconds: float) -> str:
    """The two largest units, as the config would spell them: `450ms`, `2.5s`, `1m 30s`."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g}s"
    minutes, secs = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (secs, "s")]
    first = next(i for i, (count, _) in enumerate(parts) if count)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def rfc3339(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
