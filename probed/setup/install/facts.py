"""Read from the machine everything that an install plan depends on. Changes nothing."""

import asyncio
import grp
import os
import pwd
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from probed.config import Settings
from probed.control import port_owner
from probed.control.container_state import starts_container
from probed.control.systemd.manager import Manager
from probed.control.systemd.names import PLACEHOLDER, SOME_MODEL, template_of
from probed.host.gpus.cards import Cards, nvidia_on_bus
from probed.setup import SetupError, named
from probed.setup.backups import backups_of
from probed.setup.install.config import ChosenConfig, Receipt, choose_config
from probed.setup.install.containers import EngineSocket, engine_sockets, wrapper_notes
from probed.setup.install.host import Host, Launcher, Program, find_launcher, is_closed
from probed.setup.install.running import Running, read_running
from probed.setup.layout import (
    HELPER_SCRIPT,
    HELPER_SERVICE,
    HELPER_SOCKET,
    SERVICE_USER,
    Layout,
    operator,
    shipped,
)
from probed.setup.proxy import ProxyAddresses, proxy_addresses

SHIPPED = (
    *("probed.service", "probed-user.service", "probed.sysusers", "50-probed.rules"),
    *("probed-proxy.socket", "probed-proxy.service", "probed-proxy-user.service"),
    *(HELPER_SOCKET, HELPER_SERVICE, HELPER_SCRIPT),
)


@dataclass(frozen=True, slots=True)
class Account:
    """The user that the service runs as."""

    name: str = SERVICE_USER
    group: str = SERVICE_USER
    uid: int | None = None  # set if it runs as a person, in order to restart their user units


@dataclass(frozen=True, slots=True)
class Restartable:
    """The units that the service must be allowed to restart."""

    system: frozenset[str] = frozenset()  # real names, and templates
    user_ids: frozenset[int] = frozenset()  # whose user units are named
    owners: Mapping[str, str] = field(default_factory=dict)  # each URL's unit, for `unit: auto`
    notes: tuple[str, ...] = ()
    escalations: frozenset[str] = frozenset()  # real names of system units


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    layout: Layout
    config: ChosenConfig
    program: Program
    shipped: Mapping[str, str]
    units: Restartable = field(default_factory=Restartable)
    account: Account = field(default_factory=Account)
    receipt: Receipt = field(default_factory=Receipt)
    files: Mapping[Path, bytes] = field(default_factory=dict, repr=False)  # as they are now
    closed: frozenset[Path] = frozenset()  # paths that the account may not read
    missing: frozenset[Path] = frozenset()
    state_dir_taken: bool = False  # it has files, and another owner
    state_dir_ready: bool = False  # it is the account's alone
    has_account: bool = False  # its user and its group exist
    receipt_is_open: bool = False  # to other users
    running: Running = field(default_factory=Running)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # secrets in this shell
    groups: frozenset[str] = frozenset()  # those useful to the service that exist here
    sockets: tuple[EngineSocket, ...] = ()  # of the container engines that the config asks for
    proxy: ProxyAddresses = field(default_factory=ProxyAddresses)
    host: Host = field(default_factory=Host)
    launcher: Launcher | None = None
    nvidia: bool = False  # a card or the library, so also before the driver is installed
    amd: bool = False
    lingers: bool = True  # the account's user services outlive its login


def gather(layout: Layout, given: Path | None) -> Facts:
    """Collect the facts. `given` is the config from -c. Raises SetupError or ConfigError."""
    receipt = Receipt.read(layout.receipt)
    config = choose_config(layout, given, receipt)
    units = restartable(config.settings, receipt.owners)
    return facts_for(layout, config, units, proxy_addresses(config.settings, layout.scope))


def facts_for(
    layout: Layout, config: ChosenConfig, units: Restartable, proxy: ProxyAddresses
) -> Facts:
    """Collect the facts that do not depend on where the servers listen."""
    settings, program = config.settings, Program.this()
    account = _account(units.user_ids if layout.scope == "system" else {os.geteuid()})
    needed = [*named.secret_files(settings), *named.plain_files(settings), *program.paths]
    needed += [program.package, layout.config, layout.config.parent]
    variables, cards = named.secret_variables(settings), Cards.find()
    closed = frozenset(path for path in needed if is_closed(path, account.name))
    sockets = engine_sockets(settings, account.name)
    return Facts(
        layout=layout,
        config=config,
        program=program,
        shipped={name: shipped(name) for name in SHIPPED},
        units=units,
        account=account,
        receipt=Receipt.read(layout.receipt),
        files=read_files(layout),
        closed=closed,
        missing=frozenset(path for path in needed if not os.path.lexists(path)),
        state_dir_taken=_is_taken(settings.state_dir, account.name),
        state_dir_ready=_is_ready(settings.state_dir, account.name),
        has_account=_is_user(account.name) and _is_group(account.group),
        receipt_is_open=_is_open(layout.receipt),
        running=read_running(layout, settings, program, sockets, closed),
        variables={name: os.environ[name] for name in variables if os.environ.get(name)},
        groups=frozenset(filter(_is_group, ("systemd-journal", "docker", "video"))),
        sockets=sockets,
        proxy=proxy,
        host=Host.this(layout, program.python),
        launcher=find_launcher(layout, program),
        nvidia=cards.library or bool(nvidia_on_bus()),
        amd=bool(cards.amd),
        lingers=Path("/var/lib/systemd/linger", account.name).exists(),
    )


def read_files(layout: Layout) -> dict[Path, bytes]:
    """The content of each file of the installation that exists and can be read."""
    files = {}
    for path in (*layout.files, *backups_of(layout.config)):
        with suppress(OSError):
            files[path] = path.read_bytes()
    return files


def has_service_user(layout: Layout) -> bool:
    """Whether install's user exists. A person who is called probed has another home."""
    try:
        return Path(pwd.getpwnam(SERVICE_USER).pw_dir) == layout.state_dir
    except KeyError:
        return False


def restartable(settings: Settings, remembered: Mapping[str, str]) -> Restartable:
    """Resolve the config's units. `remembered` serves for an `auto` whose server is down now."""
    system, user_ids, owners, notes = set(), set(), {}, []
    for target in settings.targets.values():
        if target.unit != "auto" and target.scope == "system":
            system.update(named.units(target))
            continue
        listener = port_owner.owner(target.url) if target.unit else None
        if target.unit != "auto":
            person = operator()
            if listener and listener.scope == "user":
                user_ids.add(listener.uid)
            elif target.unit and person:
                user_ids.add(person.pw_uid)
        elif listener is None and target.url in remembered:
            owners[target.url] = remembered[target.url]
        elif listener is None or listener.unit is None or listener.not_restartable:
            why = listener.not_restartable if listener else "nothing here listens on its port"
            notes.append(
                f"{target.name} cannot be restarted, as `unit: auto` finds none: {why}. "
                "Name its unit or start it, then install again."
            )
        elif listener.scope == "user":
            user_ids.add(listener.uid)
        else:
            owners[target.url] = listener.unit
    real = asyncio.run(_real_names(system | set(owners.values())))
    notes += (
        f"{unit} does not exist; check `unit` and `scope`." for unit in real if not real[unit]
    )
    notes += asyncio.run(wrapper_notes(settings))
    names = frozenset(name or unit for unit, name in real.items())
    names |= asyncio.run(_templates_to_follow(settings, owners))
    started = asyncio.run(_real_names(named.escalations(settings)))
    notes += (
        f"{unit} does not exist; check `escalate_unit`." for unit in started if not started[unit]
    )
    escalations = frozenset(name or unit for unit, name in started.items())
    return Restartable(names, frozenset(user_ids), owners, tuple(notes), escalations)


async def _templates_to_follow(settings: Settings, owners: Mapping[str, str]) -> set[str]:
    """The templates whose other instances may take over a target's port.

    Not one that runs containers: its instances can be anything, as with podman-kube@.
    """
    manager, found = Manager("system"), set()
    try:
        for target in settings.targets.values():
            unit = target.unit if target.scope == "system" else None
            unit = owners.get(target.url) if target.unit == "auto" else unit
            if not isinstance(unit, str) or target.container or target.restart_command:
                continue
            if PLACEHOLDER not in unit and (template := template_of(unit)):
                described = await manager.describe(unit)
                if "ExecStart" in described and not starts_container(described):
                    found.add(template)
    finally:
        manager.close()
    return found


async def _real_names(units: Iterable[str]) -> dict[str, str | None]:
    """Map each unit to its real name, as polkit knows no aliases, or to None if it is missing."""
    manager = Manager("system")

    async def real(unit: str) -> str | None:
        example = unit.replace(PLACEHOLDER, SOME_MODEL)
        found = await manager.describe(example)
        if found.get("LoadState") == "not-found" and example == unit:
            return None
        name = str(found.get("Id", example))
        return unit if name == example else name.replace(SOME_MODEL, PLACEHOLDER)

    try:
        return {unit: await real(unit) for unit in sorted(units)}
    finally:
        manager.close()


def _account(user_ids: Iterable[int]) -> Account:
    """Choose the service's user. Only a user's own processes can reach their user units."""
    try:
        people = [pwd.getpwuid(uid) for uid in sorted(user_ids)]
        accounts = [Account(p.pw_name, grp.getgrgid(p.pw_gid).gr_name, p.pw_uid) for p in people]
    except KeyError as error:
        raise SetupError(f"cannot find the user that the service must run as: {error}") from None
    if len(accounts) > 1:
        raise SetupError(
            f"the config names user units of {' and '.join(a.name for a in accounts)}, and one "
            "service can reach only one user's; have each run `probed install --user`"
        )
    return accounts[0] if accounts else Account()


def _is_taken(folder: Path, user: str) -> bool:
    try:
        return any(folder.iterdir()) and folder.owner() != user
    except FileNotFoundError:
        return False
    except (OSError, KeyError):
        return os.geteuid() == 0  # without root this is a dry run, which cannot look inside


def _is_ready(folder: Path, user: str) -> bool:
    try:
        return folder.owner() == user and not _is_open(folder)
    except (OSError, KeyError):
        return False


def _is_open(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & 0o077)
    except OSError:
        return False


def _is_user(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except KeyError:
        return False


def _is_group(name: str) -> bool:
    try:
        return bool(grp.getgrnam(name))
    except KeyError:
        return False
