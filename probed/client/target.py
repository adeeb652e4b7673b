"""What to ask probed about one target, and what its answers mean. No I/O."""

from dataclasses import dataclass
from urllib.parse import quote

from probed.client.link import Request
from probed.client.replies import ParsedReply, Result, known_cause
from probed.client.sampling import numbers
from probed.model import Json
from probed.model.causes import Cause
from probed.model.status import State
from probed.model.traffic import prompt_tokens

# Not `starting` or `stopped`: with a long interval, those can outlast the server's return.
_KNOWN_BAD = (State.UNHEALTHY, State.RESTARTING, State.GAVE_UP)


@dataclass(frozen=True, slots=True)
class TargetRequests:
    name: str
    profile: str | None
    fail_fast: bool

    @property
    def turns_path(self) -> str:
        return f"/targets/{quote(self.name, safe='')}/turns"

    def status(self) -> Request:
        return Request("GET", f"/status/{quote(self.name, safe='')}")

    def report(self, reading: ParsedReply, kwargs: Json) -> Request:
        model = kwargs.get("model")
        body = {
            **reading.report(),
            "model": model if isinstance(model, str) else None,
            "params": numbers(kwargs),
            "profile": self.profile,
            "prompt_tokens": prompt_tokens(kwargs),
        }
        return Request("POST", f"/targets/{quote(self.name, safe='')}/replies", body)


def refusal(status: Json | None, kwargs: Json) -> Result | None:
    """The result of a call that is not worth making."""
    if not status or status.get("state") not in _KNOWN_BAD:
        return None
    models = status.get("models")
    own = models.get(str(kwargs.get("model"))) if isinstance(models, dict) else None
    if status["state"] != State.RESTARTING and isinstance(own, dict) and own.get("verdict") == "ok":
        return None  # the fault is in another of the server's models
    return Result(cause=known_cause(status.get("cause")) or Cause.LOADING, attempts=0)
