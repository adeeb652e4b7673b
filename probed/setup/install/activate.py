"""The least that puts the installed files in force: what to enable, reload and restart. No I/O.

A reload of systemd can take the GPU from running containers, so a plan has at most one. `enable`
and `disable` would each add their own, but for --no-reload.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from probed.setup.install.facts import Facts
from probed.setup.install.running import ReloadDaemon
from probed.setup.layout import HELPER_SOCKET, PROXY_SERVICE, PROXY_SOCKET, SERVICE
from probed.setup.steps import Remove, Rewrite, RunCommand, Step, Write


def changed_by(steps: Iterable[Step]) -> set[Path]:
    return {step.path for step in steps if isinstance(step, Write | Rewrite | Remove)}


def is_unit_file(path: Path) -> bool:
    """Whether it is a unit or a drop-in."""
    unit = path.parent.stem if path.suffix == ".conf" else path.name
    return unit.endswith((".service", ".socket"))


def load_units(facts: Facts, changed: Collection[Path], *, helper: bool) -> Iterator[Step]:
    """Have systemd know the units as they are to be. `changed` are the files that the plan sets."""
    systemctl, running = facts.layout.systemctl, facts.running
    wanted = [SERVICE, *[HELPER_SOCKET] * helper]
    wanted += [PROXY_SOCKET, PROXY_SERVICE] if facts.proxy.wanted else []
    if disabled := [name for name in wanted if not running.unit(name).enabled]:
        yield RunCommand(systemctl("enable", "--no-reload", *disabled))
    unloaded = any(unit.unloaded_edit for unit in running.units.values())
    if disabled or unloaded or any(map(is_unit_file, changed)):
        yield RunCommand(systemctl("daemon-reload"))
    if helper and _needs_start(facts, HELPER_SOCKET, changed):
        yield RunCommand(systemctl("restart", HELPER_SOCKET))


def update_proxy(facts: Facts, changed: Collection[Path]) -> Iterator[Step]:
    """Restart the socket only if its addresses change: it holds connections meanwhile."""
    layout, running = facts.layout, facts.running
    if not facts.proxy.wanted:
        return
    if set(facts.proxy.wanted) != facts.proxy.held:
        yield RunCommand(layout.systemctl("restart", PROXY_SOCKET, PROXY_SERVICE))
    elif running.other_code or _needs_start(facts, PROXY_SERVICE, changed):
        yield RunCommand(layout.systemctl("restart", PROXY_SERVICE))
    elif not running.can_reload:
        # A proxy follows the daemon's config only once it has heard from a daemon.
        config = {layout.config: running.rereads.get(layout.config, 0.0)}
        if _any_newer(config, running.unit(PROXY_SERVICE).started_at, changed):
            yield RunCommand(layout.systemctl("reload", PROXY_SERVICE))


def update_daemon(facts: Facts, changed: Collection[Path]) -> Iterator[Step]:
    layout, running = facts.layout, facts.running
    read_at = max(running.unit(SERVICE).started_at, running.reloaded_at)
    if running.other_code or not running.can_reload or _needs_start(facts, SERVICE, changed):
        yield RunCommand(layout.systemctl("restart", SERVICE))
    elif _any_newer(running.rereads, read_at, changed):
        argv, settings = layout.systemctl("reload", SERVICE), facts.config.settings
        yield ReloadDaemon(argv, scope=layout.scope, settings=settings, last_at=running.reloaded_at)


def _needs_start(facts: Facts, name: str, changed: Collection[Path]) -> bool:
    unit = facts.running.unit(name)
    outdated = unit.unloaded_edit or unit.lacks_group
    return not unit.active or outdated or _any_newer(unit.reads, unit.started_at, changed)


def _any_newer(files: Mapping[Path, float], since: float, changed: Collection[Path]) -> bool:
    return any(at > since or path in changed for path, at in files.items())
