"""How long a server may stay silent, by what shows of its work.

The weaker the sign of work, the sooner its excuse runs out.
"""

from math import inf
from typing import NamedTuple

from probed.model.probes import Signs


class Patience(NamedTuple):
    """A target's two settings that all deadlines come from."""

    turn_wait_s: float
    busy_limit_s: float


class Deadlines(NamedTuple):
    """Seconds of silence, after which..."""

    leave_queue: float  # a probe that has timed out gives up its place in the server's queue
    warn: float  # the warning `starved` is raised
    fail: float  # each silent probe counts as a failure
    restart: float  # those failures may restart it, although somebody may still be being served
    queue_stuck: float  # a server that says "overloaded", and whose counters stand still, is hung


def deadlines(signs: Signs, patience: Patience) -> Deadlines:
    turn, busy = patience
    both = max(turn, busy)
    # fmt: off
    table = {
        #                 leave_queue  warn  fail  restart  queue_stuck
        Signs.COUNTERS:  (busy,        busy, inf,  0,       0),
        Signs.INDIRECT:  (busy,        busy, both, busy,    busy),
        Signs.CONNECTED: (busy,        turn, both, busy,    0),
        Signs.BATCH:     (turn,        busy, turn, turn,    turn),
        Signs.SPINS:     (turn,        busy, turn, 0,       turn),
        Signs.NONE:      (turn,        busy, turn, busy,    0),
        Signs.ALONE:     (0,           busy, turn, 0,       turn),
        Signs.IDLE:      (0,           turn, turn, 0,       0),
        Signs.STILL:     (0,           busy, 0,    0,       0),
    }
    # fmt: on
    return Deadlines(*table[signs])
