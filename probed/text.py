"""Text for people: untrusted strings made harmless, secrets removed, times spelled out."""

import hashlib
import re
from datetime import UTC, datetime

REDACTED = "[redacted]"
SECRET_MIN_CHARS = 4  # replacing anything shorter would shred ordinary words
SECRETS_MAX = 4096

_secrets: dict[str, None] = {}
_CREDENTIALS = re.compile(
    r"""(?ix)
    ( (?: api[-_]?key | access[-_]?token | auth[-_]?token | hf[-_]?token | secret | password )
      ["']? \s{0,3} [=:] \s{0,3} ["']?
    | --(?: api-key | admin-api-key | hf-token | token | password ) [=\s]
    | [?&] (?: token | key ) =
    | \b bearer \s
    ) [^\s"'&,]+
    | (://) [^/\s@]+ (?=@)
    """
)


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
    return _CREDENTIALS.sub(lambda found: (found[1] or found[2]) + REDACTED, redact(text))


def digest(value: object) -> str:
    """Names a value in the store without revealing it. Stored keys depend on its spelling."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: str) -> str:
    """One line in which control characters, escapes and lone surrogates show as their codes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str, limit: int = 80) -> str:
    """Untrusted text, fit to stand inside a sentence."""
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
