"""How a request is turned down."""


class Rejected(Exception):
    """Answered as `{"error": message}`. The message names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
