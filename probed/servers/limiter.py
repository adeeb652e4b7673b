"""When to test llama-swap's concurrency limit. A request that passes it resets the `ttl`."""

import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from probed.model.servers import Model, Residence
from probed.servers.endpoint import Endpoint
from probed.transport import Transport

TTL_SLACK_S = 3.0  # llama-swap looks at its timers once a second

# When probed last reset each `ttl`, by URL and model. Targets share it, or each would take the
# other's check for a user, and together they would keep the model loaded.
_RESETS: WeakKeyDictionary[Transport, dict[tuple[str, str], float]] = WeakKeyDictionary()


@dataclass(slots=True)
class _Ready:
    model: Model  # with llama-swap's timer, not the upstream's
    since: float
    just_used: bool  # somebody has loaded it since the look before
    checked: bool = False  # since the last look
    refused: bool = False


class LimiterChecks:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url = endpoint.target.url
        self._resets = _RESETS.setdefault(endpoint.transport, {})
        self._ready: dict[str, _Ready] = {}
        self._looked = False

    def update(self, held: list[Model]) -> None:
        before, self._ready = self._ready, {}
        for model in held:
            if model.residence is Residence.READY:
                old = before.pop(model.name, None)
                self._ready[model.name] = (
                    _Ready(model, old.since, just_used=False, refused=old.refused)
                    if old
                    else _Ready(model, time.monotonic(), just_used=self._looked)
                )
        for name in before:
            self._resets.pop((self._url, name), None)
        self._looked = True

    def due(self, name: str) -> bool:
        ready = self._ready.get(name)
        if ready is None or (ready.checked and not ready.refused):
            return False
        if ready.refused or ready.just_used or not ready.model.expires:
            return True
        reset_at = max(ready.since, self._resets.get((self._url, name), ready.since))
        ttl_s = ready.model.idle_s
        return ttl_s is not None and time.monotonic() > reset_at + ttl_s + TTL_SLACK_S

    def refuses(self, name: str) -> bool:
        return name in self._ready and self._ready[name].refused

    def asked(self, name: str, *, refused: bool) -> None:
        """A refused request never reaches the model, and so leaves its timer alone."""
        if ready := self._ready.get(name):
            ready.checked, ready.refused = True, refused
            if not refused:
                self._resets[self._url, name] = time.monotonic()
