"""What an exception from a chat function means, whichever package raised it. No I/O."""

from typing import Any

from probed.model.causes import Cause
from probed.reply.errors import cause_of, error_message

# These mean that the call itself is wrong, and say nothing about the server.
CALLERS_BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, ImportError)


class ReplyError(RuntimeError):
    """An error that came as a reply or a chunk, and that no package raised."""

    def __init__(self, body: Any) -> None:
        super().__init__(error_message(body) or str(body))
        self.body = body


def error_cause(error: Exception) -> Cause:
    return cause_of(error) or Cause.REFUSED
