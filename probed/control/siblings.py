"""Other instances of a unit's template, such as llama@b beside llama@a.

An operator switches models by ending one instance and starting another on the same port. A restart
of the first would then fight the second for the port and the GPU.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

from probed.config import Target
from probed.control.port_owner import PortOwners
from probed.control.systemd.manager import Manager
from probed.control.systemd.names import are_siblings
from probed.model.units import Phase


async def on_port(ports: PortOwners, manager: Manager, unit: str, url: str) -> str | None:
    """The sibling of `unit` that serves the URL's port."""
    port = await ports.facts(url, unit, manager.scope)
    # A holder that is not `foreign` is a proxy, or is tied to the unit, so the two serve together.
    return port.holder if port.foreign and are_siblings(unit, port.holder) else None


@dataclass
class SiblingWatch:
    """Tells how a sibling stands in the way of one unit's restart."""

    _waiting_since: float | None = None
    _last_seen: float = 0  # when a sibling was last seen starting

    def forget(self) -> None:
        self._waiting_since = None

    async def obstacle(
        self, ports: PortOwners, manager: Manager, unit: str, targets: Collection[Target]
    ) -> str:
        """A reason to hold the restart, or ""."""
        siblings = await manager.siblings(unit) if targets else []
        starting, now = "", time.monotonic()
        grace_s = max((target.grace for target in targets), default=0)
        for url in {target.url for target in targets} if siblings else ():
            if holder := await on_port(ports, manager, unit, url):
                return f"{holder}, another instance of its template, has taken its port"
        for name in siblings:
            status = await manager.status(name)
            # Until it listens, nothing shows which port it is for.
            young = status.phase is not Phase.RUNNING or now - (status.started or now) < grace_s
            if young and status.phase is not Phase.STOPPED:
                starting = starting if await ports.ports_of(name, manager.scope) else name
        if not starting:
            return ""
        if now - self._last_seen > grace_s + max(target.interval for target in targets):
            self.forget()  # that was another start
        self._last_seen = now
        # One wait for all, or a sibling in a crash loop would be starting for ever.
        self._waiting_since = self._waiting_since or now
        if now - self._waiting_since >= grace_s:
            return ""
        return f"{starting}, another instance of its template, is starting and may take its port"
