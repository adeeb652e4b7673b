"""How a command fails."""

import click

USAGE_ERROR = 3


class Problem(click.ClickException):
    """Printed without a traceback. The message names the cause and, where there is one, the fix."""

    def __init__(self, message: str, exit_code: int = USAGE_ERROR) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]
