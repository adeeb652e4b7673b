"""How a delivery fails."""


class Undelivered(Exception):
    """The message gives the reason, and never a URL or a token."""

    def __init__(self, reason: str, *, final: bool = False, wait_s: float = 0) -> None:
        super().__init__(reason)
        self.final = final  # another try would be refused too
        self.wait_s = wait_s  # what the receiver asked for
