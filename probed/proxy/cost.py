"""Counts what users' requests meet, each thing when it happens and once for each request.

Requests that wait through an outage end after it, so counting at their end would miss them.
"""

from collections.abc import Callable
from typing import Literal

from probed.model.traffic import Cost

Fact = Literal["requests", "garbage", "waited", "spared", "refused"]  # the fields of Cost


class Costs:
    """Of one target, since this proxy started."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.total = Cost()
        self.open_requests = 0
        self.unharmed = 0  # requests that have ended, and met none of the other facts
        self.on_change = on_change


class RequestCost:
    """It counts only between `begin` and `end`, so nothing for a request that is not a user's."""

    def __init__(self) -> None:
        self._costs: Costs | None = None
        self._counted: set[Fact] = set()

    def begin(self, costs: Costs) -> None:
        self._costs = costs
        costs.open_requests += 1
        self.count("requests")

    def count(self, fact: Fact) -> None:
        if self._costs and fact not in self._counted:
            self._counted.add(fact)
            self._costs.total += Cost(**{fact: 1})
            self._costs.on_change()

    def end(self) -> None:
        if costs := self._costs:
            self._costs = None
            costs.open_requests -= 1
            costs.unharmed += self._counted == {"requests"}
            costs.on_change()
