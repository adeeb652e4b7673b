"""Units that hold a port without being its server. Restarting one would take down other things."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

# Each pattern is tried on the unit's name, without its suffix, and on each program that runs in it.
_HOSTS = {
    "runs containers or forwards their ports": (
        "docker dockerd docker-proxy snap.docker.* containerd containerd-shim* podman conmon crio "
        "rootlessport rootlesskit slirp4netns pasta pasta.* passt gvproxy kubelet k3s k3s-* rke2-* "
        "kube-proxy kubectl lxd snap.lxd.* incus incusd lxc@* lxc-start systemd-nspawn* libvirtd "
        "qemu-system-*"
    ),
    "is a tunnel or a login service": (
        "ssh ssh@* sshd sshd@* sshd-session autossh dropbear socat ncat stunnel* tailscaled "
        "cloudflared frpc frps ngrok"
    ),
    "is a reverse proxy": (
        "nginx openresty haproxy caddy traefik envoy apache2 httpd lighttpd varnishd "
        "systemd-socket-proxyd"
    ),
    "hosts sessions or other programs": (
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
    names = {unit.rpartition(".")[0]}.union(*map(_programs, command_lines))
    for what, patterns in _HOSTS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split() for name in names):
            return f"{unit} {what}, so it is not the model server itself"
    return ""


def _programs(command_line: str) -> list[str]:
    """`nginx: master process` gives nginx, and `python3 /usr/bin/supervisord` both names."""
    names = [word.strip("\"':").rpartition("/")[2] for word in command_line.split(None, 2)[:2]]
    return names if names and names[0].startswith(("python", "node", "perl")) else names[:1]
