"""When the spare server has failed a request. No I/O and no clock."""

from probed.activity.proxy_protocol import UNNAMED
from probed.model.causes import Cause
from probed.model.traffic import Admit
from probed.proxy.decide import TargetView

SILENCE_S = 600.0  # as long as the SDKs wait
POLL_S = 1.0

_REQUESTS_FAULT = frozenset({400, 413, 422})


def patience_s(own: TargetView, *, streamed: bool) -> float:
    """For how long the spare may send nothing. Only a stream shows whether it is at work."""
    if own.admission.admit is Admit.PASS and own.suspicion is None:  # the server is back
        return own.probe_timeout_s if streamed else max(own.proxy_wait_s, own.probe_timeout_s)
    return max(own.proxy_wait_s, own.probe_timeout_s) if streamed else SILENCE_S


def is_other_model(own: TargetView, asked: str, answered: str) -> bool:
    """llama-server answers to any name, which is wrong where the name chooses among several."""
    return own.update.by_model and UNNAMED not in {asked, answered} and asked != answered


def problem(status: int, cause: Cause | None, *, unfit: bool) -> str:
    """Why its reply was of no use, for the operator. "": the request itself may be at fault."""
    if status >= 300:
        return "" if status in _REQUESTS_FAULT else f"it answered with status {status}"
    if cause:
        return f"its reply failed ({cause})"
    return "it answered for another model" if unfit else "it gave no sound reply"
