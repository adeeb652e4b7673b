"""Copies of requests, to send them again, and of replies, to hold them. All in memory."""

MESSAGE_MAX_BYTES = 4 << 20
TOTAL_MAX_BYTES = 64 << 20
FREE_BYTES = 32 << 10  # of each message, so that large ones cannot crowd out the usual ones


class Allowance:
    def __init__(self) -> None:
        self.left = TOTAL_MAX_BYTES


class Copy:
    """Whoever makes one calls `drop`."""

    def __init__(self, allowance: Allowance) -> None:
        self.data = bytearray()
        self.whole = True  # nothing has been left out, or dropped
        self._allowance = allowance

    def add(self, piece: bytes) -> bool:
        """False, and nothing is added, beyond the bounds."""
        size = len(self.data) + len(piece)
        cost = max(size - FREE_BYTES, 0) - max(len(self.data) - FREE_BYTES, 0)
        self.whole &= size <= MESSAGE_MAX_BYTES and cost <= self._allowance.left
        if self.whole:
            self._allowance.left -= cost
            self.data += piece
        return self.whole

    def drop(self) -> None:
        self._allowance.left += max(len(self.data) - FREE_BYTES, 0)
        self.data, self.whole = bytearray(), False
