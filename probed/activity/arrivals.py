"""Whether samples show a user, while probed's own requests keep the server at work."""

from collections.abc import Sequence

from probed.activity.samples import Flows, WorkSample, reply_streams

SAMPLES_NEEDED = 3


def shows_user(samples: Sequence[WorkSample], own_requests: int) -> bool:
    """Each sign must last for two samples: a scrape passes, and counters lag behind a reply."""
    if len(samples) < SAMPLES_NEEDED:
        return False
    if all(_requests(sample) > own_requests for sample in samples[-2:]):
        return True
    before, earlier, later = (sample.flows for sample in samples[-SAMPLES_NEEDED:])
    if before is None or earlier is None or later is None:
        return False
    return reply_streams(samples) or _request_waits(before, earlier, later)


def _requests(sample: WorkSample) -> int:
    engine = sample.progress
    return (engine.running or 0) + engine.waiting if engine else 0


def _request_waits(before: Flows, earlier: Flows, later: Flows) -> bool:
    """Whether a request came between the first two samples, and has had nothing by the third."""
    for key, (_, received, *_) in earlier.items():
        # The handshake may count as a byte.
        sent_before, received_before, *_ = before.get(key, (1, 1))
        if received > received_before and key in later and later[key][0] <= max(sent_before, 1):
            return True
    return False
