"""Recognise a program by its command line or its unit's name. No I/O.

The process that holds a port is often not the model server, but a proxy, a tunnel, a container
engine or a terminal session. Restarting its unit would take down other things.
"""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

MODEL_SERVERS = re.compile(
    r"(?i)llama[-_]?(server|swap|file|cpp)|.*\.llamafile|ollama|vllm|sglang|text-generation"
    r"|lm-?studio|llmster|koboldcpp|local-?ai|aphrodite|tabbyapi|lemond|lemonade|lmdeploy"
    r"|transformers$|text-embeddings|infinity_emb"
)
_EXIT_IDLE_TIME = re.compile(r"systemd-socket-proxyd\s(?:.*\s)?--exit-idle-time[= ](\S+)")

_SESSIONS = "hosts sessions or other programs"
_LOGINS = "sshd sshd@* sshd-session dropbear"

# What such a unit is, and globs for its name (without the suffix) or any program that runs in it.
_NOT_SERVERS = {
    "runs containers or forwards their ports": (
        "docker dockerd docker-proxy snap.docker.* containerd containerd-shim* podman conmon crio "
        "rootlessport rootlesskit slirp4netns pasta pasta.* passt gvproxy kubelet k3s k3s-* rke2-* "
        "kube-proxy kubectl lxd snap.lxd.* incus incusd lxc@* lxc-start systemd-nspawn* libvirtd "
        "qemu-system-*"
    ),
    "is a tunnel or a login service": (
        f"{_LOGINS} ssh ssh@* autossh socat ncat stunnel* tailscaled cloudflared frpc frps ngrok"
    ),
    "is a reverse proxy": (
        "nginx openresty haproxy caddy traefik envoy apache2 httpd lighttpd varnishd "
        "systemd-socket-proxyd probed-proxy"
    ),
    _SESSIONS: (
        "user@* getty@* serial-getty@* login display-manager gdm* sddm lightdm *-terminal-server "
        "konsole tmux screen SCREEN cron crond atd rc-local supervisor supervisord runsvdir "
        "s6-svscan pm2-* PM2 monit xinetd inetd jupyter* code-server* slurmd slurmstepd nomad"
    ),
}


def names(line: str) -> list[str]:
    """The program's name and, for an interpreter, its script's or module's."""
    words = [word.rpartition("/")[2] for word in line.split() if not word.startswith("-")]
    return (
        words[:2] if words and words[0].startswith(("python", "node", "ape", ".ape")) else words[:1]
    )


def is_model_server(line: str) -> bool:
    return any(map(MODEL_SERVERS.match, names(line)))


def exits_when_idle(line: str) -> bool:
    """Whether it is systemd-socket-proxyd with an idle time-out."""
    found = _EXIT_IDLE_TIME.search(line)
    return found is not None and found[1] != "infinity"


def why_not_restartable(unit: str | None, command_lines: Iterable[str]) -> str:
    """Why the unit that holds a port is not the model server's own, or "" if it is."""
    if unit is None:
        return "no systemd unit holds the port"
    if unit.endswith(".scope"):
        return f"{unit} is a session or a container, which systemd cannot restart"
    if unit.endswith(".socket"):
        return f"{unit} does not name the one service that it starts"
    names = _unit_and_programs(unit, command_lines)
    for what, patterns in _NOT_SERVERS.items():
        if _matches(names, patterns):
            return f"{unit} {what}, so it is not the model server itself"
    return ""


def hosts_sessions(unit: str | None, command_lines: Iterable[str]) -> bool:
    """Whether it runs unrelated programs side by side, as tmux, cron and sshd do."""
    return _matches(_unit_and_programs(unit, command_lines), f"{_NOT_SERVERS[_SESSIONS]} {_LOGINS}")


def forwards(unit: str | None, command_lines: Iterable[str]) -> bool:
    """Whether it passes connections on: a proxy, a tunnel or a container's port."""
    if unit and unit.startswith("libpod-conmon-"):  # Podman holds a published port in this scope
        return True
    # A container's own scope is named after its runtime, and ssh.service is the login service.
    named = unit and unit.endswith(".service") and not unit.startswith(("ssh.", "ssh@"))
    names = _unit_and_programs(unit if named else None, command_lines)
    names = {name for name in names if not _matches([name], _LOGINS)}
    return any(_matches(names, globs) for what, globs in _NOT_SERVERS.items() if what != _SESSIONS)


def _unit_and_programs(unit: str | None, command_lines: Iterable[str]) -> set[str]:
    return {(unit or "").rpartition(".")[0]}.union(*map(_programs, command_lines))


def _matches(names: Collection[str], patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split() for name in names)


def _programs(command_line: str) -> list[str]:
    """`nginx: master process` gives nginx, and `python3 /usr/bin/supervisord` both names."""
    names = [word.strip("\"':").rpartition("/")[2] for word in command_line.split(None, 2)[:2]]
    return names if names and names[0].startswith(("python", "node", "perl")) else names[:1]
