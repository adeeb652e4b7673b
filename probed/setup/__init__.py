"""Setting probed up: find the servers, write a config, install the service and check it.

The packages `discover`, `install` and `doctor` do that, and `move` puts the proxy in a server's
place. The modules beside them are shared.
"""


class SetupError(Exception):
    """Set-up cannot go on. Its text is the problem, followed by the fix if there is one."""

    def __init__(self, problem: str, fix: str = "", *, unit: str | None = None) -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix
        self.unit = unit  # whose journal may explain it, if not the daemon's
