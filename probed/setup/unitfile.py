"""systemd's file syntax, as far as set-up writes and reads it. No I/O."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress

from probed.setup import SetupError
from probed.text import quote


def word(text: object) -> str:
    """Escape and quote one item of a list-valued setting."""
    value = whole(text)
    if re.fullmatch(r"[\w@%+=,./-]+", value):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


def whole(text: object) -> str:
    """Escape a value that runs to the end of its line. Raises SetupError if it cannot be."""
    if not str(text).isprintable() or str(text).endswith("\\"):
        raise SetupError(f"{quote(str(text), 200)} cannot stand in a unit file; rename it")
    return str(text).replace("%", "%%")


def command_line(argv: Iterable[str]) -> str:
    program, *arguments = map(word, argv)
    return " ".join([program, *(argument.replace("$", "$$") for argument in arguments)])


def with_setting(unit: str, key: str, value: str, *, old: str = ".*") -> str:
    """Replace the one `key=` line of a unit whose value matches `old`."""
    text, count = re.subn(rf"(?m)^{key}={old}$", lambda _: f"{key}={value}", unit)
    assert count == 1, f"the shipped unit sets {key} {count} times"
    return text


def env_line(name: str, value: str) -> str:
    escaped = re.sub(r'(["\\$`])', r"\\\1", value)
    return f'{name}="{escaped}"\n'


def read_env(text: str) -> dict[str, str]:
    """Parse an EnvironmentFile. Values of several lines are not supported."""
    variables = {}
    for name, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", text):
        if quoted := re.fullmatch(r'"(.*)"', value):
            value = re.sub(r'\\(["\\$`])', r"\1", quoted[1])
        elif value.startswith("'"):
            with suppress(ValueError):
                value = "".join(shlex.split(value))
        else:
            value = re.sub(r"\\(.)", r"\1", value)
        variables[name] = value
    return variables
