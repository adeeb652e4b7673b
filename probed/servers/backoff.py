"""Which routes to leave alone for a while, so that a broken one does not slow every round."""

import time

# After each failure in a row. The first may have been chance.
WAITS_S = (0, 30, 60, 120, 300)
ROUTES_MAX = 128


class RouteBackoff:
    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # how many, and when to ask again

    def due(self, route: str) -> bool:
        return route not in self._failures or time.monotonic() >= self._failures[route][1]

    def failed(self, route: str) -> None:
        count, _ = self._failures.pop(route, (0, 0))
        if len(self._failures) >= ROUTES_MAX:
            del self._failures[next(iter(self._failures))]
        wait_s = WAITS_S[min(count, len(WAITS_S) - 1)]
        self._failures[route] = count + 1, time.monotonic() + wait_s

    def clear(self, route: str) -> None:
        self._failures.pop(route, None)
