"""A server's error as JSON. Its line can hold a command line, and so needs the token."""

from probed.activity.log_lines import message_of
from probed.model import Json
from probed.model.server_errors import ErrorKind, ServerError
from probed.model.status import TargetStatus
from probed.model.units import Incident
from probed.notify.error_wording import error_advice
from probed.text import printable, scrub
from probed.web.access import Caller


def of_target(status: TargetStatus, caller: Caller) -> Json | None:
    error = status.server_error
    return _view(error, error_advice(status), caller) if error else None


def of_incident(record: Incident, caller: Caller) -> Json | None:
    if (stored := record.evidence.get("server_error")) is None:
        return None
    index = stored.get("journal_index")
    logged = stored["line"] if index is None else record.evidence["journal"][index]
    kind = next((each for each in ErrorKind if each == stored["kind"]), ErrorKind.OTHER)
    return _view(ServerError(kind, logged), stored["advice"], caller)


def _view(error: ServerError, advice: str, caller: Caller) -> Json:
    """`line` is None if it is hidden, and empty if there is none."""
    shown = caller.has_token or not error.logged
    return {
        "kind": error.kind,
        "summary": error.kind.in_words,
        "line": message_of(printable(scrub(error.logged))) if shown else None,
        "advice": advice if caller.trusted else None,
    }
