"""What a config needs beyond the hardened unit, as settings for a drop-in. No I/O."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from probed.setup import SetupError, named
from probed.setup.install.facts import Account, Facts
from probed.setup.install.host import TEMPORARY, is_hidden
from probed.setup.proxy import FIRST_UNPRIVILEGED_PORT
from probed.setup.unitfile import whole, word

_MOUNTS = ("BindPaths=", "BindReadOnlyPaths=")
# The versions of systemd that brought $STATE_DIRECTORY, LoadCredential= and the last sandbox key.
STATE_VARIABLE_SINCE, CREDENTIALS_SINCE, WHOLE_SANDBOX_SINCE = 240, 247, 248


@dataclass(frozen=True, slots=True)
class Need:
    """One addition to the unit, with the reason to print. With no lines, it is only advice."""

    why: str
    service: tuple[str, ...] = ()  # lines for [Service]
    unit: tuple[str, ...] = ()  # lines for [Unit]
    once: bool = False  # advice that asks for nothing, and so is printed only with new units


def needs(facts: Facts) -> list[Need]:
    """What the daemon's unit needs. Raises SetupError if no drop-in can provide it."""
    if facts.layout.scope == "user":
        return list(_python_path(facts))
    each = (
        _code,
        _python_path,
        _user_units,
        _secrets,
        _files,
        _state,
        _commands,
        _evidence,
        _low_port,
    )
    return [need for find in (*each, _containers, _old_systemd) for need in find(facts)]


def proxy_needs(facts: Facts) -> list[Need]:
    """What the proxy's unit needs: the daemon's code and user, but not its secrets or state."""
    if facts.layout.scope == "user":
        return list(_python_path(facts))
    settings, account = facts.config.settings, facts.account
    certificates = {Path(each.ca_file) for each in named.proxied(settings) if each.ca_file}
    found = [*_code(facts), *_python_path(facts), *_readable(facts, sorted(certificates))]
    if account.uid is not None:
        why = f"Only {whole(account.name)} can read the proxy's token."
        found.append(Need(why, (*_run_as(account), "RemoveIPC=no")))
    found += _without_state(facts, certificates)
    secrets = set(named.secret_files(settings))
    if settings.fleet and settings.fleet.key_file:
        secrets.add(Path(settings.fleet.key_file))
    if hidden := sorted(secrets - certificates):
        lines = tuple(f"InaccessiblePaths={word(f'-{path}')}" for path in hidden)
        found.append(Need("These secrets are the daemon's alone.", lines))
    return found


def _without_state(facts: Facts, certificates: Iterable[Path]) -> Iterator[Need]:
    """The unit hides the usual state folder. Hide another too, but not what the proxy needs."""
    folders = usual, own = facts.layout.state_dir, facts.config.settings.state_dir
    if own != usual and not is_hidden(own):
        emptied = f"TemporaryFileSystem={word(f'{own}:ro')}"
        yield Need("The operator's token and the store are the daemon's alone.", (emptied,))
    used = sorted({facts.layout.config, *facts.program.paths, *certificates})
    if inside := [path for path in used if any(map(path.is_relative_to, folders))]:
        mounts = tuple(f"BindReadOnlyPaths={word(f'-{path}')}" for path in inside)
        yield Need("The proxy needs these from the state folder.", mounts)


def drop_in(needs: list[Need]) -> str:
    """The drop-in's text, which is empty if nothing is needed."""
    unit = "".join(f"{line}\n" for need in needs for line in need.unit)
    blocks = [[f"# {need.why}", *need.service] for need in needs if need.service]
    if any(line.startswith(_MOUNTS) for block in blocks for line in block):
        blocks.append(["# Homes stay empty, but for what is mounted above.", "ProtectHome=tmpfs"])
    service = "\n".join("".join(f"{line}\n" for line in block) for block in blocks)
    return (f"[Unit]\n{unit}\n" if unit else "") + (f"[Service]\n{service}" if service else "")


def _code(facts: Facts) -> Iterator[Need]:
    paths = facts.program.paths
    if barred := facts.host.barred:
        raise SetupError(
            f"SELinux does not let a system service run {barred[0]}, which is labelled as a home's "
            f"or a temporary file. Nothing was changed. {_system_wide_fix(facts)}"
        )
    if closed := [str(path) for path in (*paths, facts.program.package) if path in facts.closed]:
        raise SetupError(
            f"the user {facts.account.name} may not read {', '.join(closed)}, so the service could "
            f"not start. Run `sudo chmod -R a+rX {shlex.join(closed)}`, and let everyone enter "
            "the folders above too. Or else: "
            f"{_system_wide_fix(facts)}"
        )
    if hidden := list(filter(is_hidden, paths)):
        yield Need(
            "probed or its Python is in a folder that the service's sandbox hides, so that is "
            "mounted read-only. Whoever can write there can run code as the service.",
            tuple(f"BindReadOnlyPaths={word(path)}" for path in hidden),
        )
    for path in paths:
        if ".cache" in path.parts or any(map(path.is_relative_to, TEMPORARY)):
            yield Need(f"{whole(path)} may get cleaned away, and the service needs it to start.")


def _system_wide_fix(facts: Facts) -> str:
    python = facts.program.system_python
    return (
        "Install probed's package, or install probed for everyone: "
        f"`sudo sh -c 'umask 022; {python} -m venv /opt/probed && "
        "/opt/probed/bin/pip install SOURCE'`, where SOURCE is the checkout or the wheel, then "
        "`sudo /opt/probed/bin/probed install`"
    )


def _old_systemd(facts: Facts) -> Iterator[Need]:
    if facts.host.systemd_before(STATE_VARIABLE_SINCE):
        variable = word(f"STATE_DIRECTORY={facts.layout.state_dir}")
        lines = (f"Environment={variable}", "Environment=RUNTIME_DIRECTORY=/run/probed")
        yield Need("This systemd may not name the state and runtime folders.", lines)
    if facts.host.systemd_before(WHOLE_SANDBOX_SINCE):
        yield Need(
            f"systemd {facts.host.systemd} lacks a few of the sandbox's settings. It logs each "
            "as unknown, and applies the rest.",
            once=True,
        )


def _python_path(facts: Facts) -> Iterator[Need]:
    if entries := ":".join(map(str, facts.program.python_path)):
        why = "probed is found through this shell's environment, so the service gets a PYTHONPATH."
        yield Need(why, (f"Environment={word(f'PYTHONPATH={entries}')}",))


def _user_units(facts: Facts) -> Iterator[Need]:
    account = facts.account
    if account.uid is not None:
        manager = f"user@{account.uid}.service"
        yield Need(
            f"Only {whole(account.name)} can reach their own units, so the service runs as them.",
            (
                *_run_as(account),
                # The whole folder, since each user's is mounted anew when their manager starts.
                "BindReadOnlyPaths=/run/user",
                "RemoveIPC=no",  # or stopping probed would take their servers' shared memory
            ),
            (f"Wants={manager}", f"After={manager}"),
        )


def _run_as(account: Account) -> tuple[str, str]:
    return f"User={whole(account.name)}", f"Group={whole(account.group)}"


def _secrets(facts: Facts) -> Iterator[Need]:
    """Pass secret files that the service cannot read as credentials, where probed looks next."""
    files = named.secret_files(facts.config.settings)
    credentials = [p for p in files if is_hidden(p) or p in facts.closed or p in facts.missing]
    if facts.host.systemd_before(CREDENTIALS_SINCE):
        if closed := [str(path) for path in credentials if path in facts.closed]:
            raise SetupError(
                f"the service may not read {', '.join(closed)}, and systemd {facts.host.systemd} "
                f"cannot pass a secret file on. Put the secret in {facts.layout.env} and name its "
                "variable in the config, as with `api_key_env`"
            )
        yield from _readable(facts, credentials)
        return
    for path in credentials:
        if [other.name for other in credentials].count(path.name) > 1:
            raise SetupError(f"two secret files are called {path.name}; rename one of them")
        if not re.fullmatch(r"[\w.@+-]+", path.name, re.ASCII):
            raise SetupError(
                f"systemd cannot pass {path} on; use only A-Z a-z 0-9 . _ - in its name"
            )
        yield Need(
            f"systemd passes {whole(path)} to the service. After changing it, run "
            "`sudo systemctl restart probed`.",
            # Without the empty fallback, one missing file would keep the whole watchdog down.
            (f"LoadCredential={path.name}:{whole(path)}", rf"SetCredential={path.name}:\n"),
        )


def _files(facts: Facts) -> Iterator[Need]:
    return _readable(facts, named.plain_files(facts.config.settings))


def _readable(facts: Facts, paths: Iterable[Path]) -> Iterator[Need]:
    for path in paths:
        if is_hidden(path):
            why = f"{whole(path)} is hidden by the sandbox, so it is mounted read-only."
            yield Need(why, (f"BindReadOnlyPaths={word(f'-{path}')}",))
        if path in facts.closed:
            yield Need(
                f"The service may not read {path}. Give the group {facts.account.group} access "
                "to it and to the folders above it."
            )


def _state(facts: Facts) -> Iterator[Need]:
    folder, account = facts.config.settings.state_dir, facts.account
    if folder == facts.layout.state_dir:
        return
    if facts.state_dir_taken:
        raise SetupError(
            f"state_dir {folder} has files and is not {account.name}'s; name a new folder or, if "
            f"it is probed's alone, run `sudo chown -R {account.name}: {folder}`"
        )
    setting = "BindPaths" if is_hidden(folder) else "ReadWritePaths"
    yield Need(f"The service may write to {whole(folder)}.", (f"{setting}={word(folder)}",))


def _commands(facts: Facts) -> Iterator[Need]:
    commands = named.commands(facts.config.settings)
    # Look at every word, to find a program inside `sh -c "…"` too.
    programs = {Path(name).name for command in commands for name in " ".join(command).split()}
    if programs & {"docker", "docker-compose"} and "docker" in facts.groups:
        why = "The service joins the group docker to restart containers. That is as good as root."
        yield Need(why, ("SupplementaryGroups=docker",))
    if programs & {"sudo", "doas", "su", "pkexec", "podman", "systemctl"}:
        yield Need(
            "sudo, systemctl and podman do not work in the service, which has no privileges. "
            "Name the server's systemd unit in `unit`, or its container in `container`."
        )
    elif commands:
        yield Need(
            f"Commands run as {facts.account.name}, on a read-only file system. "
            "So does a server that they leave running. "
            "`sudo systemctl edit probed` can allow them more.",
            once=True,
        )
    if any(target.restart_command for target in facts.config.settings.targets.values()):
        yield Need(
            "A server that `restart_command` starts keeps its temporary files and shared memory "
            "when probed stops, and has no limit on its threads.",
            (
                "PrivateTmp=no",  # which systemd deletes at a stop; these last while they are used
                "TemporaryFileSystem=/tmp:mode=1777 /var/tmp:mode=1777",
                "RemoveIPC=no",
                "TasksMax=infinity",
            ),
        )


def _containers(facts: Facts) -> Iterator[Need]:
    for socket in facts.sockets:
        path = socket.path
        if path is None or socket.group is None:
            yield Need(
                f"There is no container engine's socket{f' at {whole(path)}' if path else ''}. "
                "Start Docker, or run `sudo systemctl enable --now podman.socket`, then run "
                "`sudo probed install` again."
            )
            continue
        power = f"the user {socket.owner}" if socket.rootless else "root on this machine"
        lines = (
            [] if socket.owner == facts.account.name else [f"SupplementaryGroups={socket.group}"]
        )
        if socket.by_default:  # the service would look with another user and environment
            lines.append(f"Environment={word(f'DOCKER_HOST=unix://{path}')}")
        yield Need(
            f"The service may use {whole(path)}, to watch and restart containers. That access "
            f"equals {power}: whoever takes over probed gets it, whatever the sandbox says.",
            tuple(lines),
            ("After=docker.socket podman.socket",),
        )
        if not socket.group_may_use and socket.owner != facts.account.name:
            fix = f"sudo chmod 660 {shlex.quote(whole(path))}"
            yield Need(f"Only its owner may use {whole(path)}. Give it mode 660: `{fix}`.")
        # A person's service has all of /run/user already.
        mounted = facts.account.uid is not None and path.is_relative_to("/run/user")
        if (is_hidden(path) and not mounted) or socket.closed_folder:
            emptied = [socket.closed_folder] if socket.closed_folder else []
            yield Need(
                "The socket's folder is closed to the service, so the socket alone is mounted. "
                "If the engine makes a new one, run `sudo systemctl restart probed`.",
                (
                    *(f"TemporaryFileSystem={word(f'{folder}:ro')}" for folder in emptied),
                    f"BindReadOnlyPaths={word(f'-{path}')}",
                ),
            )


def _evidence(facts: Facts) -> Iterator[Need]:
    targets = facts.config.settings.targets.values()
    restarts = any(t.unit or t.container or t.restart_command for t in targets)
    if (restarts or facts.nvidia or facts.amd) and "systemd-journal" in facts.groups:
        why = "The service may read the journal, to tell you why a server or a GPU failed."
        yield Need(why, ("SupplementaryGroups=systemd-journal",))
    if facts.nvidia and "video" in facts.groups:
        why = "The service joins the group video, which some systems require for NVIDIA's GPUs."
        yield Need(why, ("SupplementaryGroups=video",))


def _low_port(facts: Facts) -> Iterator[Need]:
    if 0 < (port := facts.config.settings.listen.port) < FIRST_UNPRIVILEGED_PORT:
        yield Need(
            f"The service may listen on port {port}.",
            tuple(
                f"{key}=CAP_NET_BIND_SERVICE"
                for key in ("CapabilityBoundingSet", "AmbientCapabilities")
            ),
        )
