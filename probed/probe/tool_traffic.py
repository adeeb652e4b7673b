"""What the proxy's traffic means for the tool probe: whose users call tools, and when to ask."""

from collections import deque
from collections.abc import Iterable
from math import inf

from probed.activity.proxied import ProxiedTraffic
from probed.activity.proxy_protocol import MODELS_MAX, TrafficUpdate
from probed.config import Target
from probed.model.servers import Model
from probed.probe.learned import DocumentStore
from probed.probe.passes import PassedModels

_KIND = "tool_callers"


class ToolTraffic:
    """One target's."""

    def __init__(
        self, target: Target, store: DocumentStore | None, proxied: ProxiedTraffic
    ) -> None:
        self._proxied = proxied
        self._callers = PassedModels(target, store, _KIND)
        # The proxy's keys. A user can put any words there, so only a listed model is stored.
        self._unlisted: deque[str] = deque(maxlen=MODELS_MAX)
        self.overlapped_at = -inf  # when a model last had two users' requests at once

    def receive(self, update: TrafficUpdate, awake: Iterable[Model], now: float) -> None:
        if any(traffic.turns > 1 for traffic in update.models.values()):
            self.overlapped_at = now
        callers = {reply.model for reply in update.replies if reply.tool_call}
        self._unlisted.extend(callers.difference(self._unlisted))
        self.note_listed(awake)

    def note_listed(self, awake: Iterable[Model]) -> None:
        """The request that made the call may also have loaded the model, since the last survey."""
        for model in awake:
            for key in [key for key in self._unlisted if self._proxied.among(model.name, [key])]:
                self._unlisted.remove(key)
                self._callers.add(model.name, model.digest)

    def calls_tools(self, model: Model) -> bool:
        """Whether a user has ever got a sound tool call from it."""
        return self._callers.has(model.name, model.digest)
