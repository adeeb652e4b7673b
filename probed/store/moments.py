"""A time on the monotonic clock, in a form that a later probed can read."""

from probed.model import Json
from probed.store.ledger import Clock


def to_stored(moment: float, clock: Clock) -> Json:
    ahead_s = moment - clock.monotonic()
    return {
        "boot": clock.boot,
        "monotonic": moment,
        "wall": clock.wall() + ahead_s,
        "ahead_s": ahead_s,
    }


def from_stored(stored: Json, clock: Clock) -> float:
    """Exact within one boot. After a reboot it goes by the wall clock, and never recedes."""
    if clock.boot and stored["boot"] == clock.boot:
        return float(stored["monotonic"])
    return clock.monotonic() + float(min(stored["wall"] - clock.wall(), stored["ahead_s"]))
