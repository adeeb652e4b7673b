"""From nothing to protected: find the servers, write a config, install the service, check it.

Those are the jobs of `discover`, `install` and `doctor`. The modules beside them are shared.
"""


class SetupError(Exception):
    """Nothing more is attempted. The message gives the fix."""
