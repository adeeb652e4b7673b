"""How a request is turned down."""


class Rejected(Exception):
    """Answered as `{"error": message}`. The message names the cause."""

    def __init__(self, status: int, message: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s
