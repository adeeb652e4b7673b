"""What the client asks probed about one target, and what the answers mean."""

from dataclasses import dataclass

from probed.client.api import Request, route
from probed.client.link import Link
from probed.client.replies import CallOutput, Result
from probed.client.sampling import numbers
from probed.model import Json
from probed.model.causes import Cause, cause_named
from probed.model.status import State
from probed.model.traffic import prompt_tokens

# Not `starting` or `stopped`: with a long interval, those can outlast the server's return.
_KNOWN_BAD = (State.UNHEALTHY, State.RESTARTING, State.GAVE_UP)


@dataclass(frozen=True, slots=True)
class TargetApi:
    """`kwargs` are always those of the application's call to its chat function."""

    link: Link
    name: str
    profile: str | None
    fail_fast: bool

    @property
    def turns_path(self) -> str:
        return route("targets", self.name, "turns")

    def refusal(self, kwargs: Json) -> Result | None:
        """The result of a call that is not worth making, since the target is known to be down."""
        return _refusal(self.link.ask(self._status()), kwargs) if self.fail_fast else None

    async def arefusal(self, kwargs: Json) -> Result | None:
        status = await self.link.ask_async(self._status()) if self.fail_fast else None
        return _refusal(status, kwargs)

    def report(self, output: CallOutput, kwargs: Json) -> Result:
        """Report a call's output to probed, and give the call's result."""
        request = self._report(output, kwargs)
        return output.result(self.link.ask(request) if request else None)

    async def areport(self, output: CallOutput, kwargs: Json) -> Result:
        request = self._report(output, kwargs)
        return output.result(await self.link.ask_async(request) if request else None)

    def _status(self) -> Request:
        return Request("GET", route("status", self.name))

    def _report(self, output: CallOutput, kwargs: Json) -> Request | None:
        if (body := output.report()) is None:
            return None
        model = kwargs.get("model")
        body |= {
            "model": model if isinstance(model, str) else None,
            "params": numbers(kwargs),
            "profile": self.profile,
            "prompt_tokens": prompt_tokens(kwargs),
        }
        return Request("POST", route("targets", self.name, "replies"), body)


def _refusal(status: Json | None, kwargs: Json) -> Result | None:
    if not status or status.get("state") not in _KNOWN_BAD:
        return None
    models = status.get("models")
    own = models.get(str(kwargs.get("model"))) if isinstance(models, dict) else None
    if status["state"] != State.RESTARTING and isinstance(own, dict) and own.get("verdict") == "ok":
        return None  # the fault is in another of the server's models
    return Result(cause=cause_named(status.get("cause")) or Cause.LOADING, attempts=0)
