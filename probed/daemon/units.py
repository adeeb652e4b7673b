"""Choose the unit that runs a model, and keep one supervisor for each unit."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from probed.config import Target
from probed.control import siblings
from probed.control.kinds import CommandControl, ContainerControl, Control, NoUnit, SystemdControl
from probed.control.system import LocalSystem
from probed.control.systemd.names import are_siblings, resolve_unit, template_of
from probed.daemon.gpu_watch import GpuWatch
from probed.daemon.supervisor import Box, FleetSlots, Supervisor, Transition
from probed.model.units import Phase, Scope
from probed.store import Store
from probed.text import quote

log = logging.getLogger(__name__)

CLOSE_WAIT_S = 10.0
ALIASES_MAX = 4096
_OWNER = "port_owner"
_FOLLOWED = "followed_sibling"


@dataclass(frozen=True, slots=True)
class UnitChoice:
    """A systemd unit or a container as the config names it, or why there is none."""

    name: str | None
    scope: Scope = "system"
    why_none: str = ""
    container: bool = False
    socket: str | None = None  # of the container's engine
    target: Target | None = field(default=None, compare=False)  # if it may follow a sibling


class Supervisors:
    """The supervisors of all units. Targets on one unit share its supervisor."""

    def __init__(
        self,
        store: Store,
        system: LocalSystem,
        slots: FleetSlots,
        gpus: GpuWatch,
        report: Callable[[Transition], None],
    ) -> None:
        self._store, self._system, self._gpus = store, system, gpus
        self._box = Box(
            store, slots, lambda: (s.unit for s in self._by_key.values()), report, self._escalate
        )
        self._by_key: dict[str, Supervisor] = {}
        self._real_names: dict[UnitChoice, str] = {}  # of aliases

    def choose(self, target: Target, model: str | None) -> UnitChoice:
        if target.unit is None and target.container:
            return UnitChoice(target.container, container=True, socket=target.container_socket)
        if target.unit is None:
            return UnitChoice(None, why_none="no `unit`, `container` or `restart_command` is set")
        if target.unit == "auto":
            owner = self._store.get(_OWNER, target.name)
            if owner and owner["url"] == target.url:
                choice = UnitChoice(owner["unit"], owner["scope"], owner["why_none"])
                return self._following(choice, target)
            return UnitChoice(None, why_none="no unit has been seen to own the port")
        if unit := resolve_unit(target.unit, model):
            choice = UnitChoice(unit, target.scope)
            # With a unit for each model, the model that answers names the instance.
            return self._following(choice, target) if unit == target.unit else choice
        why = f"`unit` names none for {quote(model)}" if model else "no model has been seen yet"
        return UnitChoice(None, why_none=why)

    async def find_owner(self, target: Target) -> None:
        """Find the unit for `unit: auto`. It is stored, because a dead server holds no port."""
        listener = await self._system.ports.owner(target.url)
        if listener is None:
            return
        known = self._store.get(_OWNER, target.name)
        if known and known["unit"] and (known["url"], known["unit"]) == (target.url, listener.unit):
            return  # keep it, even if a stalled bus now hides what runs in it
        owner = {
            "url": target.url,
            "unit": listener.unit if listener.restartable else None,
            "scope": listener.scope,
            "why_none": listener.not_restartable,
        }
        if owner != known:
            self._store.put(_OWNER, target.name, owner)
            self._store.delete(_FOLLOWED, target.name)

    async def follow_alias(self, choice: UnitChoice) -> None:
        """Learn the unit's real name, so that two names have one budget, or who has replaced it."""
        if choice.name is None:
            return
        if choice.target:
            await self._follow_sibling(choice.target, choice.name, choice.scope)
        system = self._system
        manager = (
            system.engine(choice.socket) if choice.container else system.managers[choice.scope]
        )
        name = (await manager.status(choice.name)).name
        if name == choice.name:
            self._real_names.pop(choice, None)
        elif name and self._real_names.get(choice) != name:
            if len(self._real_names) >= ALIASES_MAX:
                self._real_names.clear()
            self._real_names[choice] = name
            if supervisor := self._by_key.get(self._named(choice, name).key):
                supervisor.inherit(self._named(choice, choice.name).key)

    def control(self, target: Target, choice: UnitChoice) -> Control:
        if target.restart_command:
            return CommandControl(self._system, target.restart_command)
        if choice.name is None:
            return NoUnit(self._system, target.name, choice.why_none)
        return self._named(choice, self._real_names.get(choice, choice.name))

    def of(self, target: Target, choice: UnitChoice) -> Supervisor:
        control = self.control(target, choice)
        if (supervisor := self._by_key.get(control.key)) is None:
            supervisor = self._by_key[control.key] = Supervisor(control, self._box)
            for alias, name in self._real_names.items():
                if alias.name and self._named(alias, name) == control:
                    supervisor.inherit(self._named(alias, alias.name).key)
        elif supervisor.control != control:
            supervisor.control = control  # still no unit, but for another reason
        return supervisor

    def leave(self, supervisor: Supervisor, target: str) -> None:
        """Take a target off a unit. An unused supervisor goes, but its restarts stay stored."""
        supervisor.leave(target)
        if supervisor.idle:
            self._by_key.pop(supervisor.unit.key, None)

    def problems(self) -> set[str]:
        statuses = (each.unit.status for each in self._by_key.values() if each.unit.members)
        return {s.explanation for s in statuses if s.phase is Phase.UNKNOWN and s.detail}

    async def close(self) -> None:
        await asyncio.gather(*(each.close(CLOSE_WAIT_S) for each in self._by_key.values()))
        await self._box.slots.close()

    def _following(self, choice: UnitChoice, target: Target) -> UnitChoice:
        if not (choice.name and template_of(choice.name)) or target.restart_command:
            return choice
        known = self._store.get(_FOLLOWED, target.name)
        same = known and (known["url"], known["named"]) == (target.url, target.unit)
        name = known["unit"] if known and same else choice.name
        return UnitChoice(name, choice.scope, target=target)

    async def _follow_sibling(self, target: Target, unit: str, scope: Scope) -> None:
        """Once `unit` is down, take up the instance of its template that has its port.

        That is stored, because a dead server holds no port.
        """
        manager, named = self._system.managers[scope], str(target.unit)
        status = await manager.status(unit)
        if status.phase in {Phase.RUNNING, Phase.UNKNOWN}:
            return
        new = await siblings.on_port(self._system.ports, manager, unit, target.url)
        if not new and status.phase is Phase.STOPPED and are_siblings(unit, named):
            # Back to the config's own, which may hang before it ever listens.
            new = named if (await manager.status(named)).phase is Phase.RUNNING else None
        if new:
            log.info("%s: follows %s in place of %s", target.name, new, unit)
            self._store.put(
                _FOLLOWED, target.name, {"url": target.url, "named": named, "unit": new}
            )

    async def _escalate(self, target: Target) -> None:
        if target.escalate_unit:
            async with self._gpus.released():
                await self._system.managers[target.scope].start(target.escalate_unit)

    def _named(self, choice: UnitChoice, name: str) -> Control:
        system = self._system
        if choice.container:
            return ContainerControl(system, system.engine(choice.socket), name)
        return SystemdControl(system, system.managers[choice.scope], name)
