"""How a restart fails."""

from probed.model.units import Outcome


class RecoveryError(Exception):
    """A restart that did not end in a new start."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.detail = detail
