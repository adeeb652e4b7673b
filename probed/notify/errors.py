"""How a delivery fails."""


class Undelivered(Exception):
    """The message gives the reason, and never a URL or a token."""

    def __init__(
        self,
        reason: str,
        *,
        answered: bool = False,
        refused: bool = False,
        final: bool = False,
        wait_s: float = 0,
    ) -> None:
        super().__init__(reason)
        self.answered = answered or refused  # so the fault may lie with this alert alone
        self.refused = refused  # the receiver says that another try is no use, which may be wrong
        self.final = final  # there is to be no other try
        self.wait_s = wait_s  # what the receiver asked for
