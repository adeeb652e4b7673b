"""What the daemon is given of the world outside it, and one target's signals from this host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from probed.activity.samples import Flows, HostSignals
from probed.control.kinds import Control
from probed.control.system import LocalSystem
from probed.host.scanner import Scanner
from probed.model.probes import SERVER
from probed.store import Store
from probed.transport import Transport


@dataclass(frozen=True, slots=True)
class Outside:
    """The disk, this machine and the network. The simulation passes in its own."""

    store: Store
    system: LocalSystem = field(default_factory=LocalSystem)
    new_transport: Callable[..., Transport] = Transport

    async def close(self) -> None:
        try:
            await self.system.close()
        finally:
            await self.store.close()


class LocalSignals(HostSignals):
    """Reads a server through its unit where that can tell, and otherwise through its port."""

    def __init__(self, url: str, control_of: Callable[[str], Control], scanner: Scanner) -> None:
        self.behind_proxy = False
        self._url, self._control_of, self._scanner = url, control_of, scanner

    async def cpu_s(self, model: str) -> float | None:
        return await self._control_of(model).cpu_s()

    async def cpu_wait_s(self, model: str) -> float | None:
        wait_s = await self._control_of(model).cpu_wait_s()
        if wait_s is not None:
            return wait_s
        if self.behind_proxy:
            # The port leads only to the proxy, so take the server to wait whenever anything does.
            return await self._scanner.host_cpu_wait_s()
        return await self._scanner.cpu_wait_s(self._url)

    async def work_done(self, model: str) -> Mapping[str, float]:
        return await self._control_of(model).work_done()

    async def flows(self) -> Flows | None:
        flows = await self._scanner.flows(self._url)
        # Users may bypass a proxy, so a proxy without connections does not prove the server idle.
        return None if self.behind_proxy and not flows else flows

    async def command_lines(self, pattern: str) -> list[str]:
        lines = await self._control_of(SERVER).command_lines()
        return lines or await self._scanner.command_lines(self._url, pattern)
