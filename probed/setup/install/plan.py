"""From facts to the steps that install or uninstall the service. No I/O."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from probed.config import Address, Settings
from probed.config.values import parse_address
from probed.setup import named, polkit, unitfile
from probed.setup.backups import Backup, backup_number
from probed.setup.install.activate import (
    changed_by,
    is_unit_file,
    load_units,
    update_daemon,
    update_proxy,
)
from probed.setup.install.config import digest
from probed.setup.install.facts import Facts
from probed.setup.install.host import launcher_script
from probed.setup.install.needs import Need, drop_in, needs, proxy_needs
from probed.setup.layout import (
    HELPER_SCRIPT,
    HELPER_SERVICE,
    HELPER_SOCKET,
    MARK,
    PROXY_SERVICE,
    PROXY_SOCKET,
    SERVICE,
    SERVICE_USER,
    Layout,
    is_ours,
    with_sudo,
)
from probed.setup.steps import Plan, Remove, RunCommand, Step, Write


@dataclass(frozen=True, slots=True)
class PortChange:
    """What a plan must also do when a port passes between a server and the proxy."""

    files: tuple[Step, ...] = ()
    before_proxy: tuple[Step, ...] = ()  # the server leaves the port
    after_proxy: tuple[Step, ...] = ()  # the server takes it back
    given_back: frozenset[int] = frozenset()  # the ports that servers take back
    notes: tuple[str, ...] = ()


_NO_PORT_CHANGE = PortChange()


def install_plan(facts: Facts, port_change: PortChange = _NO_PORT_CHANGE) -> Plan:
    """Write the files that differ, and put in force whatever the services do not have yet."""
    layout, wanted, settings = facts.layout, needs(facts), facts.config.settings
    user, config, state = list(_user(facts)), list(_config(facts)), list(_state_dir(facts))
    steps = [*port_change.files, *user, *config, *_env(facts), *state]
    steps += _service_files(facts, layout.unit, _unit(facts), "the service", layout.drop_in, wanted)
    steps += [*_permission(facts), *_launcher(facts)]
    proxy = _proxy_files(facts) if facts.proxy.wanted else Plan(_proxy_removal(layout, facts.files))
    steps += [*proxy.steps, *_receipt(facts)]
    by_commands = ((layout.sysusers, user), (layout.config, config), (settings.state_dir, state))
    changed = changed_by(steps) | {path for path, its_steps in by_commands if its_steps}
    steps += load_units(facts, changed, helper=_needs_helper(facts))
    # The proxy first: applications depend on it, even if the daemon then fails to start.
    steps += [*port_change.before_proxy, *update_proxy(facts, changed), *port_change.after_proxy]
    steps += update_daemon(facts, changed)
    gone = _proxy_gone(layout, facts.files, facts.proxy.wanted, port_change)
    notes = [*facts.config.notes, *facts.units.notes, *_news(facts, wanted, changed), *proxy.notes]
    notes += [*port_change.notes, *gone, *_still_to_do(facts, changed, acts=bool(steps))]
    return Plan(tuple(steps), tuple(notes))


def refreshed_units(facts: Facts) -> Iterator[Step]:
    """This release's text for the units that install wrote. It needs no config."""
    layout = facts.layout
    old = {p: c.decode(errors="replace") for p, c in facts.files.items() if is_ours(c)}
    texts = {
        layout.unit: _unit(facts),
        layout.proxy_unit: _proxy_unit(facts),
        layout.helper_unit: _helper_unit(facts),
    }
    for path, key in ((layout.proxy_socket, "ListenStream"), (layout.helper_socket, "SocketUser")):
        if values := re.findall(rf"(?m)^{key}=(.+)$", old.get(path, "")):
            lines = f"\n{key}=".join(values)
            texts[path] = unitfile.with_setting(facts.shipped[path.name], key, lines)
    for path, text in texts.items():
        yield from _sync_file(facts, path, text, "as this release has it") if path in old else ()


def uninstall_plan(
    layout: Layout,
    files: Mapping[Path, bytes],
    *,
    has_state: bool,
    has_user: bool,
    purge: bool,
    port_change: PortChange = _NO_PORT_CHANGE,
) -> Plan:
    """Remove the files that install wrote and, with `purge`, the config, state and user."""
    found = [p for p in (layout.unit, layout.drop_in, layout.rule, layout.sysusers) if p in files]
    ours = [path for path in found if is_ours(files[path])]
    found += [p for p in layout.proxy_files if p in files and not is_ours(files[p])]
    notes = [f"Kept {path}, which install did not write." for path in found if path not in ours]
    if {layout.unit, layout.proxy_socket} & (set(found) - set(ours)):
        port_change = _NO_PORT_CHANGE  # what stays still needs the servers where they are
    units = [*_proxy_removal(layout, files), *_helper_removal(layout, files), *port_change.files]
    steps = [*units, *map(Remove, ours)]
    if layout.unit in ours:  # first, or it would report that the proxy is down
        steps.insert(0, _disable(layout, SERVICE))
    steps += (Remove(path) for path in layout.launchers if is_ours(files.get(path, b"")))
    notes += [*port_change.notes, *_proxy_gone(layout, files, (), port_change)]
    if any(map(is_unit_file, changed_by(steps))):
        steps += [RunCommand(layout.systemctl("daemon-reload")), *port_change.after_proxy]

    data = [path for path in (layout.config, layout.env) if path in files]
    data += (path for path in files if backup_number(path, layout.config))
    data += [layout.state_dir] if has_state else []
    # Never purge under a service that was installed by hand, and so stays.
    if purge and not {layout.unit, layout.proxy_unit} & (set(found) - set(ours)):
        steps = [step for step in steps if step != Backup(layout.config)]
        steps += map(Remove, [*data, *([layout.receipt] if layout.receipt in files else [])])
        steps += [RunCommand(("userdel", SERVICE_USER))] if has_user else []
    elif kept := [*map(str, data), *([f"the user {SERVICE_USER}"] if has_user else [])]:
        # With the full path, since the `probed` on sudo's PATH may be about to go.
        how = f" To remove them too, run `{layout.command('uninstall --purge', full_path=True)}`."
        notes.append(f"Kept {', '.join(kept)}.{'' if purge else how}")
    return Plan(tuple(steps), tuple(notes))


def _disable(layout: Layout, *units: str) -> Step:
    return RunCommand(layout.systemctl("disable", "--now", "--no-reload", *units))


def _user(facts: Facts) -> Iterator[Step]:
    if facts.layout.scope == "system" and facts.account.uid is None:
        path = facts.layout.sysusers
        yield from _sync_file(facts, path, facts.shipped["probed.sysusers"], "the service's user")
        if not facts.has_account:
            yield RunCommand(("systemd-sysusers", str(path)))


def _service_files(
    facts: Facts, unit: Path, text: str, why: str, its_drop_in: Path, wanted: list[Need]
) -> list[Step]:
    steps = list(_sync_file(facts, unit, text, why))
    rest = list(_sync_file(facts, its_drop_in, drop_in(wanted), "its settings for this machine"))
    if not steps and Remove(its_drop_in) in rest:
        # A file that is gone has no time, so after an interruption nothing would ask for a restart.
        steps.append(Write(unit, facts.files[unit], f"{why}, which needs its drop-in no more"))
    return steps + rest


def _unit(facts: Facts) -> str:
    layout = facts.layout
    unit = facts.shipped["probed.service" if layout.scope == "system" else "probed-user.service"]
    argv = facts.program.argv("run", "-c", str(layout.config))
    unit = unitfile.with_setting(unit, "ExecStart", unitfile.command_line(argv))
    validate = unitfile.command_line(facts.program.argv("validate", "-c", str(layout.config)))
    unit = unitfile.with_setting(unit, "ExecReload", validate, old=".* validate .*")
    return unitfile.with_setting(unit, "EnvironmentFile", f"-{unitfile.whole(layout.env)}")


def _needs_helper(facts: Facts) -> bool:
    wanted = bool(facts.units.system or facts.units.escalations)
    return facts.layout.scope == "system" and facts.host.old_polkit and wanted


def _permission(facts: Facts) -> Iterator[Step]:
    """Install the polkit rule or, on an old polkit, the restart helper."""
    layout, shipped, user = facts.layout, facts.shipped, facts.account.name
    if layout.scope == "user":
        return
    units, started = facts.units.system, facts.units.escalations
    rights = {"restart": units, "start": started}
    may = " and ".join(f"{verb} {', '.join(sorted(on))}" for verb, on in rights.items() if on)
    if not _needs_helper(facts):
        rule = polkit.rule(shipped["50-probed.rules"], units, user, started)
        yield from _sync_file(facts, layout.rule, may and rule, f"{user} may {may}")
        yield from _helper_removal(layout, facts.files)
        return
    script = polkit.helper_script(shipped[HELPER_SCRIPT], units, started)
    unit = _helper_unit(facts)
    socket = unitfile.with_setting(shipped[HELPER_SOCKET], "SocketUser", unitfile.whole(user))
    yield from _sync_file(facts, layout.rule, "", "")
    yield from _sync_file(facts, layout.helper_script, script, f"{user} may {may}")
    yield from _sync_file(facts, layout.helper_unit, unit, "runs that, as this polkit has no rules")
    yield from _sync_file(facts, layout.helper_socket, socket, f"only {user} may ask for that")


def _helper_unit(facts: Facts) -> str:
    command = unitfile.command_line(["/bin/sh", str(facts.layout.helper_script)])
    return unitfile.with_setting(facts.shipped[HELPER_SERVICE], "ExecStart", command)


def _helper_removal(layout: Layout, files: Mapping[Path, bytes]) -> Iterator[Step]:
    ours = [path for path in layout.helper_files if is_ours(files.get(path, b""))]
    if layout.helper_socket in ours:
        yield _disable(layout, HELPER_SOCKET)
    yield from map(Remove, ours)


def _launcher(facts: Facts) -> Iterator[Step]:
    if wanted := facts.launcher:
        text = launcher_script(wanted, facts.program)
        for path in facts.layout.launchers:
            if path == wanted.path or is_ours(facts.files.get(path, b"")):
                yield from _sync_file(facts, path, text, "so that `sudo probed` works")


def _proxy_files(facts: Facts) -> Plan:
    layout, wanted = facts.layout, facts.proxy.wanted
    lines = "\nListenStream=".join(map(_listen_stream, wanted))
    socket = unitfile.with_setting(facts.shipped[PROXY_SOCKET], "ListenStream", lines)
    unit, its_needs = _proxy_unit(facts), proxy_needs(facts)
    steps = (
        *_sync_file(facts, layout.proxy_socket, socket, f"listen on {', '.join(map(str, wanted))}"),
        *_service_files(
            facts, layout.proxy_unit, unit, "the proxy", layout.proxy_drop_in, its_needs
        ),
    )
    if set(wanted) == facts.proxy.held:
        return Plan(steps)
    notes = [
        f"Applications reach {target.name} through the proxy at {target.proxy}."
        for target in named.proxied(facts.config.settings)
    ]
    notes += (
        f"No interface has {address.host} now. The proxy answers there once one does."
        for address in facts.proxy.down
    )
    return Plan(steps, tuple(notes))


def _proxy_unit(facts: Facts) -> str:
    layout = facts.layout
    unit = facts.shipped[PROXY_SERVICE if layout.scope == "system" else "probed-proxy-user.service"]
    argv = facts.program.argv("proxy", "-c", str(layout.config))
    return unitfile.with_setting(unit, "ExecStart", unitfile.command_line(argv))


def _listen_stream(address: Address) -> str:
    """To systemd, a port alone is `[::]`, or `0.0.0.0` if the kernel has booted without IPv6."""
    return str(address.port if address.host == "::" else address)


def _proxy_removal(layout: Layout, files: Mapping[Path, bytes]) -> tuple[Step, ...]:
    ours = [path for path in layout.proxy_files if is_ours(files.get(path, b""))]
    steps: list[Step] = list(map(Remove, ours))
    if units := [path.name for path in ours if path != layout.proxy_drop_in]:
        # A proxy from before a restart may still be finishing requests, and outlives the stop.
        kill = RunCommand(layout.systemctl("kill", PROXY_SERVICE), may_fail=True)
        steps[:0] = [_disable(layout, *units), kill]
    return tuple(steps)


def _proxy_gone(
    layout: Layout,
    files: Mapping[Path, bytes],
    wanted: Collection[Address],
    port_change: PortChange,
) -> Iterator[str]:
    """A note on the addresses of the old socket unit at which nothing will answer."""
    socket = files.get(layout.proxy_socket, b"")
    if not (wanted or is_ours(socket)):
        return
    gone = []
    for line in re.findall(r"(?m)^ListenStream=(.+)$", socket.decode(errors="replace")):
        with suppress(ValueError):  # a handwritten unit may list a path
            old = parse_address(f"[::]:{line}" if line.isdigit() else line)
            kept = old in wanted or Address("::", old.port) in wanted
            gone += [] if kept or old.port in port_change.given_back else [str(old)]
    if gone:
        yield (
            f"The proxy no longer answers at {', '.join(gone)}. Point the applications that "
            "used it back at the server, or move the server there."
        )


def _sync_file(facts: Facts, path: Path, text: str, why: str) -> Iterator[Step]:
    """Make the file hold `text`, or remove it if that is empty. Backs up a handwritten one."""
    now = facts.files.get(path)
    if not text:
        yield from [Remove(path)] if now is not None and is_ours(now) else []
        return
    comment = "//" if path == facts.layout.rule else "#"
    shebang = "#!/bin/sh\n" if text.startswith("#!") else ""
    content = f"{shebang}{comment} {MARK}\n{text.removeprefix(shebang)}".encode()
    if now and not is_ours(now):
        yield Backup(path)
    if content != now:
        yield Write(path, content, why, 0o755 if shebang else 0o644)


def _config(facts: Facts) -> Iterator[Step]:
    layout, config = facts.layout, facts.config
    group = facts.account.group if layout.scope == "system" else None
    if config.content is not None:
        why = f"a copy of {config.source}" if config.source else "the servers that were found"
        private = _may_hold_secret(config.settings)
        mode = (0o640 if group else 0o600) if private else 0o644
        shown = config.source is None
        if layout.config in facts.files:
            yield Backup(layout.config)
        yield Write(layout.config, config.content, why, mode, group if private else None, shown)
    for path, access in ((layout.config.parent, "g+rx"), (layout.config, "g+r")):
        replaced = path == layout.config and config.content is not None
        if group and path in facts.closed and not replaced:
            yield from (
                RunCommand(("chgrp", group, str(path))),
                RunCommand(("chmod", access, str(path))),
            )


def _may_hold_secret(settings: Settings) -> bool:
    """A receiver's URL, or a word of a command, may be one."""
    return any(r.url for r in settings.notify) or bool(named.commands(settings))


def _env(facts: Facts) -> Iterator[Step]:
    """Add to the env file the secrets that this shell has and the file lacks."""
    if new := {
        name: facts.variables[name] for name in _unset_variables(facts) if name in facts.variables
    }:
        old = facts.files.get(facts.layout.env, b"")
        old += b"\n" if old and not old.endswith(b"\n") else b""
        lines = "".join(unitfile.env_line(*item) for item in new.items())
        why = f"{', '.join(new)}, from this shell"
        content = old + lines.encode(errors="surrogateescape")
        yield Write(facts.layout.env, content, why, 0o600, shown=False)


def _unset_variables(facts: Facts) -> list[str]:
    given = unitfile.read_env(facts.files.get(facts.layout.env, b"").decode(errors="replace"))
    return [name for name in named.secret_variables(facts.config.settings) if name not in given]


def _state_dir(facts: Facts) -> Iterator[Step]:
    folder, account = facts.config.settings.state_dir, facts.account
    if (
        facts.layout.scope == "system"
        and folder != facts.layout.state_dir
        and not facts.state_dir_ready
    ):
        yield RunCommand(
            ("install", "-d", "-m700", "-o", account.name, "-g", account.group, str(folder))
        )


def _receipt(facts: Facts) -> Iterator[Step]:
    receipt, config = replace(facts.receipt, owners=facts.units.owners), facts.config
    if config.content is not None:
        receipt = replace(receipt, digest=digest(config.content), source=str(config.source or ""))
    # Whoever can read a digest can test guesses at what it was made of.
    content = config.content or facts.files.get(facts.layout.config, b"")
    secret = _may_hold_secret(config.settings) and receipt.digest == digest(content)
    if receipt != facts.receipt or (secret and facts.receipt_is_open):
        was_private = facts.layout.receipt in facts.files and not facts.receipt_is_open
        mode, why = 0o600 if secret or was_private else 0o644, "a record for the next install"
        yield Write(facts.layout.receipt, receipt.encode(), why, mode, shown=False)


def _news(facts: Facts, wanted: list[Need], changed: Collection[Path]) -> Iterator[str]:
    """The grants that the drop-in does not have yet, and advice."""
    layout = facts.layout
    granted = set(facts.files.get(layout.drop_in, b"").decode(errors="replace").splitlines())
    for need in wanted:
        if lines := {*need.service, *need.unit}:
            yield from [] if lines <= granted else [need.why]
        elif not need.once or layout.unit in changed or layout.drop_in in changed:
            yield need.why


def _still_to_do(facts: Facts, changed: Collection[Path], *, acts: bool) -> Iterator[str]:
    """Notes on what the operator must still do or know."""
    layout, settings, user = facts.layout, facts.config.settings, facts.account.name
    restart = f"run `{layout.typed_systemctl('restart', 'probed')}`"
    for name in _unset_variables(facts):
        if name not in facts.variables:
            yield f"A secret is missing. Put {name}=… in {layout.env} (mode 600), then {restart}."
    for path in (*named.secret_files(settings), *named.plain_files(settings)):
        if path in facts.missing:
            yield f"{path} does not exist. Create it, then {restart}."
    if layout.scope == "system" and facts.config.content is not None:
        source = facts.config.source
        unread = f" {source} is no longer read." if source else ""
        yield f"From now on, edit {layout.config}, then run `sudo systemctl reload probed`.{unread}"
    if settings.dry_run and acts:
        yield "The config says `dry_run: true`, so nothing will be restarted."
    new_rights = layout.rule in changed or layout.helper_script in changed
    if layout.scope == "system" and facts.account.uid and facts.units.system and new_rights:
        yield f"Every program of {user} may restart the system units that the config names."
    if layout.scope == "user" and facts.units.system and facts.account.uid:
        units = ", ".join(sorted(facts.units.system))
        yield f"A user service may not restart {units}. For that, use `{with_sudo('install')}`."
    if layout.scope == "user" and facts.units.escalations and facts.account.uid:
        yield "A user service may not start an `escalate_unit` of the system."
    if layout.scope == "user" and not facts.lingers:
        yield f"It stops when you log out, unless you run `loginctl enable-linger {user}`."
