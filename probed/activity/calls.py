"""Whether other clients' unstreamed calls complete, on a server that has no counters.

A hung server may still answer health checks and scrapes, but those never have to wait.
"""

from collections.abc import Sequence
from itertools import pairwise

from probed.activity.samples import Flow, WorkSample, awaits_reply

WAIT_MIN_S = 2.0
REPLY_MIN_BYTES = 1024  # more than an error, and less than any embedding
# A connection that closes does not show whether it was served. Common clients give up sooner.
GIVE_UP_S = 660.0


def calls_complete(samples: Sequence[WorkSample]) -> bool:
    """Whether a request that was seen to wait got a reply."""
    waiting_since: dict[int, float] = {}
    for earlier, later in pairwise(samples):
        then, now = earlier.flows or {}, later.flows or {}
        waiting_since = {
            key: min(waiting_since.get(key, earlier.at), earlier.at - _unanswered_s(flow))
            for key, flow in then.items()
            if key in now and _waits(flow)
        }
        for key in [key for key in waiting_since if now[key][0] != then[key][0]]:
            waited_s = earlier.at - waiting_since.pop(key)
            if waited_s >= WAIT_MIN_S and now[key][0] - then[key][0] >= REPLY_MIN_BYTES:
                return True
    return False


def queue_shortens(first: WorkSample, samples: Sequence[WorkSample]) -> bool:
    """Whether a call that has waited since `first`, ahead of the probe, has ended.

    There are only so many of those, so clients that give up and ask again cannot keep this true.
    """
    ahead = {key: flow[:2] for key, flow in (first.flows or {}).items() if _waits(flow)}
    late = [s.flows for s in samples if s.flows is not None and s.at - first.at >= GIVE_UP_S]
    return bool(late) and any(
        late[0].get(key, ())[:2] == flow != late[-1].get(key, ())[:2] for key, flow in ahead.items()
    )


def _waits(flow: Flow) -> bool:
    return awaits_reply(flow) or _unanswered_s(flow) > 0


def _unanswered_s(flow: Flow) -> float:
    return flow[2] / 1000 if flow[2:] else 0
