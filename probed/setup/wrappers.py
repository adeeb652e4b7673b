"""Units that wrap a container, whose work probed sees only through the engine's socket."""

from probed.control.containers.listing import runs_container_tool
from probed.control.systemd.manager import Manager

OPT_IN = (
    "set `container` or `container_socket` and install again, which gives probed the engine's "
    "socket; that access equals root on this machine"
)


async def wraps_container(manager: Manager, unit: str) -> bool:
    """ExecStart tells of a unit that is down, or that leaves no process."""
    start = str((await manager.describe(unit)).get("ExecStart", ""))
    return runs_container_tool([*await manager.command_lines(unit), *start.split("; ")])


def unseen(unit: str) -> str:
    return f"{unit} wraps a container, whose CPU time and log probed cannot see"
