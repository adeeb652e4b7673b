"""Ask the restart helper, which stands in for the rule where polkit is too old to name a unit."""

import asyncio
import re
from contextlib import closing, suppress
from pathlib import Path

from probed.control.systemd import errors
from probed.control.systemd.bus import CALL_TIMEOUT_S
from probed.control.systemd.errors import BusError, BusRefused, Unanswered
from probed.text import duration, quote

SOCKET = Path("/run/probed-restart.socket")


async def call(method: str, unit: str, mode: str) -> str | None:
    """The job's path, if the method makes one. None: there is no helper for this user.

    Raises BusError, as the same call on the bus would.
    """
    try:
        reader, writer = await asyncio.open_unix_connection(SOCKET)
    except (FileNotFoundError, PermissionError, ConnectionRefusedError):
        return None
    except OSError as error:
        raise BusError(f"cannot reach {SOCKET}: {error.strerror}") from error
    answer = b""
    # Also after a time-out, or a line that is longer than the reader's limit.
    with closing(writer), suppress(OSError, ValueError):
        async with asyncio.timeout(CALL_TIMEOUT_S):
            writer.write(f"{method} {unit} {mode}".encode(errors="replace"))
            writer.write_eof()
            answer = await reader.readline()
    return _job(answer.decode(errors="replace").strip())


def _job(answer: str) -> str:
    if found := re.fullmatch(r"done\s*(/\S+)?", answer):
        return found[1] or ""
    if not answer:
        raise Unanswered(f"the restart helper gave no answer in {duration(CALL_TIMEOUT_S)}")
    if not (found := re.fullmatch(r"Error ([\w.]+): (.*)", answer)):
        raise BusError(f"the restart helper failed: {quote(answer, 200)}")
    if found[1] == errors.NO_REPLY:
        raise Unanswered("systemd did not answer the restart helper")
    raise BusRefused(found[1], found[2])
