"""Put the proxy in a server's place, and take it out again.

This module reads the machine, and makes a plan of what `decide` says. `edit` changes the config,
`ollama` knows the server's unit, and `rollback` undoes a plan that fails.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from probed.config import ConfigError, Settings, Target
from probed.config.paths import installed
from probed.config.settings import PROXY_KEYS
from probed.control import port_owner
from probed.host import processes, programs, sockets
from probed.setup import SetupError, proxy
from probed.setup.backups import Backup
from probed.setup.install.config import ChosenConfig, Receipt, choose_config, load_as_service
from probed.setup.install.facts import Facts, facts_for, restartable
from probed.setup.install.plan import PortChange, install_plan
from probed.setup.layout import SERVICE, Layout
from probed.setup.move import advice, decide, ollama
from probed.setup.move.checks import AwaitOllama
from probed.setup.move.decide import Move, Sighting
from probed.setup.move.edit import edited, with_addresses
from probed.setup.move.ollama import OllamaService
from probed.setup.steps import Plan, Rewrite, RunCommand, Step
from probed.text import quote


@dataclass(frozen=True, slots=True)
class MovePlan:
    plan: Plan
    facts: Facts  # with the config as it will be
    moves: bool  # if not, the plan only installs again
    old_server: AwaitOllama | None  # for a rollback, if the plan restarts the server


@contextmanager
def only_move(layout: Layout) -> Iterator[None]:
    """Keep a second command out, whose rollback would undo the work of the first."""
    if not any(each.scope == layout.scope for each in installed()):
        raise SetupError("probed is not installed", f"run `{layout.command('install')}` first")
    try:
        folder = os.open(layout.config.parent, os.O_RDONLY)
    except OSError as error:
        raise SetupError(f"cannot read {layout.config.parent}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = "another `probed proxy` command is at work"
            raise SetupError(problem, "try again when it has finished") from None
        yield
    finally:
        os.close(folder)


def plan_add(layout: Layout, name: str) -> MovePlan:
    """Raises ConfigError, or SetupError with what to do by hand."""
    settings, target = _installed_target(layout, name)
    seen = _sight(layout, settings, target)
    move = decide.move_aside(settings, target, seen, layout.scope)
    try:
        if move.obstacle:
            raise SetupError(move.obstacle)
        files = (*_config_step(layout, move), *move.files)
    except SetupError as error:
        raise SetupError(advice.to_add(layout, target, seen, move, str(error))) from None
    port_change = PortChange(files, before_proxy=_restart(layout, move), notes=move.notes)
    old_url = proxy.url_of(proxy.bound(seen.listener)) if seen.listener else target.url
    return _plan(layout, settings, move, port_change, old_url)


def plan_remove(layout: Layout, name: str) -> MovePlan | None:
    """None if the target has no proxy. Raises as `plan_add` does."""
    settings, target = _installed_target(layout, name)
    targets = settings.targets.values()
    moved = decide.moved_for_proxy(ollama.moved_services(layout), targets)
    its = (each for each in moved if each.name == target.unit or decide.targets_of(each, [target]))
    service = next(its, None)
    # A target with no proxy may be left over from one, unless its server has another target's.
    if not target.proxy and (
        not service or any(t.proxy for t in decide.targets_of(service, targets))
    ):
        return None
    try:
        move = decide.move_back(service, targets) if service else Move()
        if service is None or (target.proxy and name not in move.changes):
            raise SetupError("probed did not move its server")
        files = (*_config_step(layout, move), *move.files)
    except SetupError as error:
        address = target.proxy or ollama.USUAL
        raise SetupError(advice.to_remove(layout, target, address, str(error))) from None
    lost = [f"`{key}`" for key in PROXY_KEYS if getattr(target, key)]
    notes = (*move.notes, *(f"{name} loses {key}, which needs the proxy." for key in lost))
    port_change = PortChange(files, (), _restart(layout, move), _ports([move]), notes)
    return _plan(layout, settings, move, port_change, target.url)


def give_back(layout: Layout) -> PortChange:
    """What `uninstall` does for the servers that made room for the proxy, whatever the config."""
    try:
        targets = list(load_as_service(layout.config, layout).targets.values())
    except ConfigError:
        targets = []
    services = decide.moved_for_proxy(ollama.moved_services(layout), targets)
    moves = [decide.move_back(each, targets) for each in services]
    files = [step for move in moves for step in move.files]
    notes = [note for move in moves for note in move.notes]
    changes = {name: new for move in moves for name, new in move.changes.items()}
    restarts: list[Step] = [RunCommand(layout.systemctl("try-restart", s.name)) for s in services]
    try:
        restarts += _config_step(layout, Move(changes))
    except SetupError:
        notes.append(f"Before you install again: {advice.config_changes(layout, changes)}")
    if moves and not targets:
        notes.append(f"{layout.config} cannot be read, so its `url` and `proxy` are unchanged.")
    return PortChange(tuple(files), (), tuple(restarts), _ports(moves), tuple(notes))


def _installed_target(layout: Layout, name: str) -> tuple[Settings, Target]:
    settings = choose_config(layout, layout.config, Receipt()).settings
    if name not in settings.targets:
        known = ", ".join(settings.targets)
        raise SetupError(f"{layout.config} has no target {quote(name)}", f"it has {known}")
    return settings, settings.targets[name]


def _sight(layout: Layout, settings: Settings, target: Target) -> Sighting:
    listeners, listener = port_owner.listeners(), port_owner.owner(target.url)
    if listener is None:  # the config may be ahead of the server, as after a power cut
        at_proxy = proxy.listeners_on(proxy.resolve(target), listeners)
        listener = next((each for each in at_proxy if each.model_server), None)
    ports = frozenset(each.port for each in listeners)
    if listener is None:
        return Sighting(ports=ports)
    holders = processes.holding(listener.inode, listener.cgroup, _is_ollama)
    # Only root sees who holds a socket, so another user's dry run goes by the unit's processes.
    is_ollama = any(_is_ollama(each.line) for each in port_owner.processes_of(listener))
    reachable = is_ollama and listener.restartable and listener.scope == layout.scope
    return Sighting(
        listener,
        is_ollama,
        OllamaService.read(layout, listener.unit) if reachable and listener.unit else None,
        next(map(ollama.started_with, holders), None),
        tuple(
            other.name
            for other in settings.targets.values()
            if other is not target and _inode_at(other.url) == listener.inode
        ),
        ports,
    )


def _is_ollama(command_line: str) -> bool:
    return any(name.startswith("ollama") for name in programs.names(command_line))


def _inode_at(url: str) -> int | None:
    return found.inode if (found := sockets.listening_socket(url)) else None


def _config_step(layout: Layout, move: Move) -> list[Step]:
    if not move.changes:
        return []
    old = layout.config.read_bytes()
    why = "; ".join(
        f"{name} is at {to.url}, " + (f"behind {to.proxy}" if to.proxy else "with no proxy")
        for name, to in move.changes.items()
    )
    new = edited(old, move.changes)
    return [Backup(layout.config), Rewrite(layout.config, old, new, why)] if new != old else []


def _restart(layout: Layout, move: Move) -> tuple[Step, ...]:
    """A server that somebody has stopped stays so."""
    if not (move.service and move.service.active):
        return ()
    unit = move.service.name
    wait = [AwaitOllama(layout.scope, unit, proxy.url_of(move.server))] if move.server else []
    return RunCommand(layout.systemctl("restart", unit)), *wait


def _ports(moves: list[Move]) -> frozenset[int]:
    return frozenset(move.server.port for move in moves if move.server)


def _plan(
    layout: Layout, old: Settings, move: Move, port_change: PortChange, old_url: str
) -> MovePlan:
    new, unit = with_addresses(old, move.changes), move.service.name if move.service else None
    # `unit: auto` is looked up at the old address, where the server still is.
    units = restartable(old, Receipt.read(layout.receipt).owners)
    urls = {old.targets[name].url: each.url for name, each in move.changes.items()}
    units = replace(units, owners={urls.get(url, url): u for url, u in units.owners.items()})
    addresses = proxy.proxy_addresses(new, layout.scope, leaving=unit)
    facts = facts_for(layout, ChosenConfig(new), units, addresses)
    if unit:
        facts = replace(facts, running=facts.running.with_daemon_stopped())
    plan = install_plan(facts, port_change)
    if unit:
        # A daemon that is not running takes the move for no outage. The last step starts it.
        plan = replace(plan, steps=(RunCommand(layout.systemctl("stop", SERVICE)), *plan.steps))
    return MovePlan(
        plan, facts, bool(unit), AwaitOllama(layout.scope, unit, old_url) if unit else None
    )
