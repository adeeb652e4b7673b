"""The daemon's one way to the machine that it runs on. The simulation passes in its own."""

import asyncio
from collections.abc import Sequence

from probed.control.engine import Engine
from probed.control.port_owner import PortOwners
from probed.control.systemd.manager import Managers
from probed.host import command, journal
from probed.host.command import Completed
from probed.host.gpus import GpuReader
from probed.host.scanner import Scanner
from probed.model.commands import Commands


class LocalSystem:
    """systemd, container engines, the kernel's tables and other programs. It connects on use."""

    def __init__(self, commands: Commands | None = None) -> None:
        self.commands = commands or Commands()
        self.scanner = Scanner()
        self.managers = Managers()
        # A thread of its own, so that one target's slow scan hides no other's port owner.
        self._port_scanner = Scanner()
        self.ports = PortOwners(self._port_scanner, self.managers)
        self.gpus = GpuReader(lambda unit: self.managers["system"].processes(unit))
        self._engines: dict[str | None, Engine] = {}

    async def close(self) -> None:
        self.scanner.close()
        self._port_scanner.close()
        self.managers.close()
        engines = set(self._engines.values())
        await asyncio.gather(self.gpus.release(), *(engine.close() for engine in engines))

    def engine(self, socket: str | None) -> Engine:
        """The container engine at `socket`. Two spellings of one path give the same object."""
        if socket not in self._engines:
            new = Engine(socket)
            same = (engine for engine in self._engines.values() if engine.key == new.key)
            self._engines[socket] = next(same, new)
        return self._engines[socket]

    async def run(
        self, argv: Sequence[str], timeout_s: float, *, starts_server: bool = False
    ) -> Completed:
        """Run a program. Raises OSError if it cannot start."""
        if starts_server:
            return await command.launch(argv, timeout_s)
        return await command.run(argv, timeout_s)

    async def gpu_faults(self) -> list[str]:
        """The kernel's recent lines about a failing GPU."""
        return await journal.gpu_faults()
