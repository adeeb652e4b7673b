"""Which unit a target belongs to, and the one supervisor of each unit."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from probed.config import Scope, Target
from probed.daemon.gate import Gate
from probed.daemon.handles import CommandHandle, Handle, NoUnit, SystemdHandle
from probed.daemon.supervisor import Supervisor
from probed.model import Phase
from probed.store import Store
from probed.systemd import ports
from probed.systemd.manager import Manager
from probed.systemd.names import resolve_unit
from probed.text import quote

CLOSE_WAIT_S = 10.0
FIRST_LOOK_S = 3.0
_OWNER = "port_owner"


@dataclass(frozen=True, slots=True)
class Place:
    """A systemd unit, or why there is none."""

    unit: str | None
    scope: Scope = "system"
    why_none: str = ""


class Units:
    def __init__(self, store: Store, gate: Gate) -> None:
        self._store, self._gate = store, gate
        self._managers: dict[Scope, Manager] = {}
        self._supervisors: dict[str, Supervisor] = {}

    def place(self, target: Target, model: str | None) -> Place:
        if target.unit is None:
            return Place(None, why_none="no `unit` or `restart_command` is set")
        if target.unit == "auto":
            owner = self._store.get(_OWNER, target.name)
            if owner and owner["url"] == target.url:
                return Place(owner["unit"], owner["scope"], owner["why_none"])
            return Place(None, why_none="no unit has been seen to own the port")
        if unit := resolve_unit(target.unit, model):
            return Place(unit, target.scope)
        why = f"`unit` names none for {quote(model)}" if model else "no model has been seen yet"
        return Place(None, why_none=why)

    async def find_owner(self, target: Target) -> None:
        """For `unit: auto`. It is remembered, because a dead server holds no port."""
        listener = await asyncio.to_thread(ports.owner, target.url)
        if listener is None:
            return
        known = self._store.get(_OWNER, target.name)
        if known and known["unit"] and (known["url"], known["unit"]) == (target.url, listener.unit):
            return  # a stalled bus hides what runs in it, which is no reason to disown it
        owner = {
            "url": target.url,
            "unit": listener.unit if listener.restartable else None,
            "scope": listener.scope,
            "why_none": listener.not_restartable,
        }
        if owner != known:
            self._store.put(_OWNER, target.name, owner)

    def supervisor(self, target: Target, place: Place) -> Supervisor:
        handle = self._handle(target, place)
        if handle.key not in self._supervisors:
            self._supervisors[handle.key] = Supervisor(handle, self._store, self._gate)
        supervisor = self._supervisors[handle.key]
        if supervisor.handle != handle:
            supervisor.handle = handle  # the same unit, with another status_command, say
        return supervisor

    def forget_if_idle(self, supervisor: Supervisor) -> None:
        """The ledger has what must outlive a unit that no target uses."""
        if supervisor.idle:
            self._supervisors.pop(supervisor.unit.key, None)

    async def observe(self) -> None:
        """Look at the new units, so that one that is long up does not show as starting."""
        new = [each for each in self._supervisors.values() if not each.observed]
        with suppress(TimeoutError):  # each target's first round looks again
            async with asyncio.timeout(FIRST_LOOK_S):
                for supervisor in new:
                    await supervisor.observe(fresh=False)

    def problems(self) -> set[str]:
        statuses = (each.unit.status for each in self._supervisors.values())
        return {s.detail for s in statuses if s.phase is Phase.UNKNOWN and s.detail}

    async def close(self) -> None:
        await asyncio.gather(*(each.close(CLOSE_WAIT_S) for each in self._supervisors.values()))
        await self._gate.close()
        for manager in self._managers.values():
            manager.close()

    def _handle(self, target: Target, place: Place) -> Handle:
        if target.restart_command:
            return CommandHandle(target.restart_command, target.status_command)
        if place.unit is None:
            return NoUnit(target.name, place.why_none)
        if place.scope not in self._managers:
            self._managers[place.scope] = Manager(place.scope)
        return SystemdHandle(self._managers[place.scope], place.unit)
