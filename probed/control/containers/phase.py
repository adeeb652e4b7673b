"""From a container's state and events to its phase: did it crash, or did someone stop it? No I/O.

Both can end as `exited` with 137, so only the events tell. A crash needs its `die` on record with
no sign of a stop around it. Whatever is less certain counts as a stop, but as `unasked`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from probed.control.containers.replies import Container, ContainerEvent
from probed.model.units import Phase

SETTLE_S = 2.0  # a stop's events, and a restart's start, come just after the exit
START_MAX_S = 60.0  # from the exit to the start, in a restart
KILL_MARGIN_S = 30.0  # beyond the stop's own time-out

DOWN = frozenset({"exited", "stopped", "dead", "created", "configured", "initialized"})

_SIGKILL_EXIT = 137
_ASKED_TO_END = frozenset({0, 130, 143})  # by itself, by SIGINT or by SIGTERM
# HUP, USR1, USR2, CONT and WINCH ask a server for something else than to end.
_OTHER_SIGNALS = frozenset({"1", "10", "12", "18", "28"})


class ContainerPhase(NamedTuple):
    phase: Phase
    detail: str = ""
    certain: bool = True
    unasked: bool = False
    exited: bool = False


def stopped(container: Container) -> ContainerPhase:
    detail = f"container {container.name} was stopped on purpose, so it stays stopped"
    return ContainerPhase(Phase.STOPPED, detail)


def while_up(container: Container, events: Sequence[ContainerEvent]) -> ContainerPhase:
    """Docker says `running` all through a stop, which only a recent `kill` shows."""
    match container.state:
        case "running":
            return ContainerPhase(Phase.STOPPING if any(map(_ends_it, events)) else Phase.RUNNING)
        case "stopping" | "removing":
            return ContainerPhase(Phase.STOPPING)
        case "restarting":  # it waits for its restart policy
            return ContainerPhase(Phase.CRASHED)
        case "paused":
            detail = f"container {container.name} is paused, and probed leaves it so"
            return ContainerPhase(Phase.STOPPED, detail)
    detail = f"container {container.name} is in the state {container.state}; see the engine's log"
    return ContainerPhase(Phase.UNKNOWN, detail)


def while_down(
    container: Container, events: Sequence[ContainerEvent], now: float, *, podman: bool
) -> ContainerPhase:
    """`events` are those around the end of its last run."""
    name, code = container.name, container.exit_code
    if container.started is None:
        return ContainerPhase(Phase.STOPPED, f"container {name} has never been started")
    down_s = now - (container.finished or 0)
    actions = [event.action for event in events]
    # Podman notes a restart as it begins, and Docker when it is over.
    restarting = podman and "restart" in actions
    if 0 <= down_s < (START_MAX_S if restarting else SETTLE_S):
        return ContainerPhase(Phase.STOPPING)
    # Podman 4.3 often loses its `stop`. But a stop cleans up once more than an exit does.
    if restarting or "stop" in actions or actions.count("cleanup") > 1:
        return stopped(container)
    if any(map(_ends_it, events)):
        return stopped(container)
    if container.oom_killed and code == _SIGKILL_EXIT:
        return ContainerPhase(Phase.CRASHED)
    died = not {"die", "died"}.isdisjoint(actions)
    if died and code == 0:
        detail = (
            f"container {name} exited with 0, and nobody stopped it; see its log, and start it "
            "if it should run; `restart_on: [exit]` restarts it after such an exit"
        )
        return ContainerPhase(Phase.STOPPED, detail, unasked=True, exited=True)
    if code in _ASKED_TO_END:
        why = "as it does on a stop"
    elif not died:
        why = "and the engine has no events of that"
    else:
        return ContainerPhase(Phase.CRASHED)
    detail = (
        f"container {name} exited with {code}, {why}: probed cannot tell a stop from a crash, "
        "and leaves it stopped; start it if it should run"
    )
    return ContainerPhase(Phase.STOPPED, detail, certain=False, unasked=True)


def _ends_it(event: ContainerEvent) -> bool:
    return event.action == "kill" and event.signal not in _OTHER_SIGNALS
