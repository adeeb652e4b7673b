"""Units that hold a port without being its server. Restarting one would take down other things."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

_SESSIONS = "hosts sessions or other programs"
_LOGINS = "sshd sshd@* sshd-session dropbear"

# Each pattern is tried on the unit's name, without its suffix, and on each program that runs in it.
_HOSTS = {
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


def why_not_restartable(unit: str | None, command_lines: Iterable[str]) -> str:
    """Why the unit that holds a port must not be taken for its server; "" if it may."""
    if unit is None:
        return "no systemd unit holds the port"
    if unit.endswith(".scope"):
        return f"{unit} is a session or a container, which systemd cannot restart"
    if unit.endswith(".socket"):
        return f"{unit} does not name the one service that it starts"
    names = _names(unit, command_lines)
    for what, patterns in _HOSTS.items():
        if _matches(names, patterns):
            return f"{unit} {what}, so it is not the model server itself"
    return ""


def hosts_sessions(unit: str | None, command_lines: Iterable[str]) -> bool:
    return _matches(_names(unit, command_lines), f"{_HOSTS[_SESSIONS]} {_LOGINS}")


def forwards(unit: str | None, command_lines: Iterable[str]) -> bool:
    """Whether it passes connections on: a proxy, a tunnel or a container's port."""
    if unit and unit.startswith("libpod-conmon-"):  # Podman holds a published port in this scope
        return True
    # A container's own scope is named after its runtime, and ssh.service is the login service.
    named = unit and unit.endswith(".service") and not unit.startswith(("ssh.", "ssh@"))
    names = _names(unit if named else None, command_lines)
    names = {name for name in names if not _matches([name], _LOGINS)}
    return any(_matches(names, each) for what, each in _HOSTS.items() if what != _SESSIONS)


def _names(unit: str | None, command_lines: Iterable[str]) -> set[str]:
    return {(unit or "").rpartition(".")[0]}.union(*map(_programs, command_lines))


def _matches(names: Collection[str], patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split() for name in names)


def _programs(command_line: str) -> list[str]:
    """`nginx: master process` gives nginx, and `python3 /usr/bin/supervisord` both names."""
    names = [word.strip("\"':").rpartition("/")[2] for word in command_line.split(None, 2)[:2]]
    return names if names and names[0].startswith(("python", "node", "perl")) else names[:1]
