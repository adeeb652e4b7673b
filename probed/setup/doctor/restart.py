"""Check that a target can be restarted: its unit or container, its port, the permission, grace."""

import asyncio
import os
import pwd
import shutil
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probed.config import Settings, Target
from probed.control.engine import Engine
from probed.control.errors import EngineError
from probed.control.port_owner import Listener, related_units
from probed.control.systemd.jobs import RESTART_VERBS
from probed.control.systemd.manager import Manager, Managers
from probed.control.systemd.names import PLACEHOLDER, SOME_MODEL, resolve_unit
from probed.model.units import Outcome, Phase, Scope
from probed.setup import named, polkit
from probed.setup.doctor import checks
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.setup.install.containers import WRAPPER_FIX, wrapper_warning, wraps_container
from probed.setup.layout import SERVICE_USER, with_sudo
from probed.setup.polkit import NO_POLKIT
from probed.setup.service import Service, show
from probed.store import StoreError, read_incidents
from probed.text import quote

START_MIN_S = 1.0  # a unit that starts faster does not wait for its model to load

_BEGAN, _READY = "InactiveExitTimestampMonotonic", "ActiveEnterTimestampMonotonic"


def as_root() -> str:
    return f"run `{with_sudo('doctor')}`"


class RestartChecks:
    def __init__(self, settings: Settings, service: Service | None, managers: Managers) -> None:
        self._state_dir, self._managers = settings.state_dir, managers
        self._me = _user_name(os.geteuid())
        if service:
            self._user = service.user or self._me
        else:  # assume the user that `install` creates or, if there is none, this one
            self._user = SERVICE_USER if _user_exists(SERVICE_USER) else self._me
        self._installed = service is not None

    async def run(
        self, target: Target, model: str | None, listener: Listener | None
    ) -> AsyncIterator[Diagnosis]:
        loads_s = await asyncio.to_thread(_recoveries_s, self._state_dir, target.name)
        if target.unit == "auto" and listener and listener.restartable:
            target = replace(target, unit=listener.unit, scope=listener.scope)
        if target.container:
            yield await _container(target, listener)
        if target.restart_command:
            yield _command(target)
        elif target.unit is None or target.unit == "auto":
            if target.unit or not target.container:
                yield checks.no_unit(target, listener)
                return
        elif target.scope == "user" and self._installed and self._user != self._me:
            yield self._foreign_user_unit()
        else:
            current = resolve_unit(target.unit, model)
            if model and not current:
                detail = f"`unit` has no entry for the model {quote(model)}"
                yield Diagnosis("unit", Grade.FAIL, detail, 'add the model, or "*", to the map')
            for unit in _to_check(target, current):
                results, start_s = await self._unit(target, unit, listener, unit == current)
                loads_s += [start_s] if start_s >= START_MIN_S else []
                for result in results:
                    yield result
        if target.escalate_unit:
            yield await self._escalation(target.escalate_unit, target.scope)
        yield checks.grace(target, loads_s)

    async def _escalation(self, unit: str, scope: Scope) -> Diagnosis:
        status = await self._managers[scope].status(unit, fresh=True)
        if status.phase in {Phase.MISSING, Phase.UNKNOWN}:
            return Diagnosis("escalation", Grade.FAIL, status.explanation, "check `escalate_unit`")
        result = Diagnosis("escalation", Grade.OK, f"{self._user} may start {unit}")
        if scope == "system":
            result = await self._permission("escalation", status.name, start=True)
        return (
            result if result.grade else replace(result, detail=f"{result.detail}; it was not run")
        )

    async def _unit(
        self, target: Target, unit: str, listener: Listener | None, in_use: bool
    ) -> tuple[list[Diagnosis], float]:
        """Check one unit. Also returns how many seconds its last start took."""
        status = await self._managers[target.scope].status(unit, fresh=True)
        results = [checks.unit_state(target, unit, status, in_use)]
        found = dict(await asyncio.to_thread(show, target.scope, unit, "Id", _BEGAN, _READY))
        real = found.get("Id", unit)
        if listener and in_use:
            tied = await related_units(self._managers[target.scope], real)
            results.append(checks.port_owner(target, real, listener, tied))
        if target.scope == "system" and status.phase not in {Phase.MISSING, Phase.UNKNOWN}:
            results.append(await self._permission("permission", real))
        if in_use and not target.container:
            no_socket = self._user == SERVICE_USER and not target.container_socket
            results += await _wrapped_container(
                target, unit, self._managers[target.scope], no_socket
            )
        results = [replace(each, detail=each.detail.replace(SOME_MODEL, "*")) for each in results]
        return results, (int(found.get(_READY, 0)) - int(found.get(_BEGAN, 0))) / 1e6

    async def _permission(self, name: str, unit: str, *, start: bool = False) -> Diagnosis:
        user, reinstall = self._user, f"run `{with_sudo('install')}`"
        verbs = ("start",) if start else RESTART_VERBS
        what = f"{verbs[-1]} {unit}"
        if not _user_exists(user):
            return Diagnosis(name, Grade.FAIL, f"there is no user {user}", reinstall)
        if os.geteuid() == 0 or user == "root":
            allowed = await asyncio.to_thread(polkit.allows, user, unit, verbs)
        elif user == self._me:
            allowed = not await self._managers["system"].refusal(unit, start=start)
        else:
            detail = f"only root can ask polkit whether {user} may {what}"
            return Diagnosis(name, Grade.WARN, detail, as_root())
        if allowed:
            return Diagnosis(name, Grade.OK, f"{user} may {what}")
        if allowed is None:
            return Diagnosis(name, Grade.FAIL, "polkit does not answer", NO_POLKIT)
        return Diagnosis(name, Grade.FAIL, f"no polkit rule lets {user} {what}", reinstall)

    def _foreign_user_unit(self) -> Diagnosis:
        if self._user == SERVICE_USER:
            detail = f"the service runs as {SERVICE_USER}, who cannot reach a user's units"
            return Diagnosis("unit", Grade.FAIL, detail, f"run `{with_sudo('install')}`")
        detail = f"only {self._user} can see their own units"
        fix = f"log in as {self._user}, and run `probed doctor`"
        return Diagnosis("unit", Grade.WARN, detail, fix)


def _to_check(target: Target, current: str | None) -> list[str]:
    """Every unit that the target names. If no model is known, a template gets a dummy one."""
    names = [unit for unit in named.units(target) if not (current and PLACEHOLDER in unit)]
    names = [unit.replace(PLACEHOLDER, SOME_MODEL) for unit in names]
    return list(dict.fromkeys([current, *names] if current else names))


def _command(target: Target) -> Diagnosis:
    for command in filter(None, (target.restart_command, target.status_command)):
        if not shutil.which(command[0]):
            fix = "install it, or give its full path"
            return Diagnosis(
                "command", Grade.FAIL, f"cannot find the program {quote(command[0])}", fix
            )
    return Diagnosis(
        "command", Grade.OK, f"{quote(target.restart_command[0])} exists; it was not run"
    )


def _recoveries_s(state_dir: Path, target: str) -> list[float]:
    try:
        incidents = read_incidents(state_dir, target, evidence=False)
    except StoreError:
        return []
    return [
        each.recover_s for each in incidents if each.outcome is Outcome.CURED and each.recover_s
    ]


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _user_exists(user: str) -> bool:
    try:
        return bool(pwd.getpwnam(user))
    except KeyError:
        return False


async def _container(target: Target, listener: Listener | None) -> Diagnosis:
    engine = Engine(target.container_socket)
    try:
        status = await engine.status(target.container or "", fresh=True)
        result = checks.container_state(target, status)
        if status.no_access:  # the service may have what this shell lacks
            result = replace(result, grade=Grade.WARN, fix=as_root())
        if listener and status.phase is Phase.RUNNING:
            result = await _wrong_container(engine, status.name, listener) or result
        return result
    finally:
        await engine.close()


async def _wrapped_container(
    target: Target, unit: str, manager: Manager, no_socket: bool
) -> list[Diagnosis]:
    """Check a unit that runs a container. `no_socket`: the service cannot use the engine."""
    if not await wraps_container(manager, unit):
        return []
    fix = WRAPPER_FIX
    if not no_socket:
        engine = Engine(target.container_socket)
        try:
            name = await engine.wrapped_by(unit, await manager.command_lines(unit))
        finally:
            await engine.close()
        if name:
            return [Diagnosis("container", Grade.OK, f"{unit} wraps container {name}")]
        if target.container_socket:
            fix = "check that the container runs and `container_socket` answers, or set `container`"
    return [Diagnosis("container", Grade.WARN, wrapper_warning(unit), fix)]


async def _wrong_container(engine: Engine, name: str, listener: Listener) -> Diagnosis | None:
    """Warn if another container has the port. It may be a proxy in front of this one."""
    with suppress(EngineError):
        holders = [
            each.name
            for each in await engine.running()
            if each.id in listener.cgroup or listener.port in {p.port for p in each.published}
        ]
        if holders and name not in holders:
            detail = f"port {listener.port} belongs to container {holders[0]}, not to {name}"
            fix = f"set `container: {holders[0]}`, unless that is a proxy"
            return Diagnosis("container", Grade.WARN, detail, fix)
    return None
