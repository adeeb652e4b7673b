"""How the replies to repeated requests at temperature 0 began. It keeps hashes, and no text.

Damaged weights can give one fluent sentence, which no rule can fault. A client that keeps sending
the same request would get it every time, and each would put off the next probe.
"""

OPENING_CHARS = 16  # further in, rounding changes a healthy reply too often
REQUESTS_MAX = 256


class Openings:
    def __init__(self) -> None:
        self._known: dict[int, int] = {}  # the latest request last

    def changed(self, request: int, text: str) -> bool:
        """A change may be meant, as with a new model, so the next reply sets the standard anew."""
        opening = hash(text[:OPENING_CHARS])
        if self._known.pop(request, opening) != opening:
            return True
        self._known[request] = opening
        if len(self._known) > REQUESTS_MAX:
            del self._known[next(iter(self._known))]
        return False
