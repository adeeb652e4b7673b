"""From nothing to protected: find the servers, write a config, install the service, check it."""


class SetupError(Exception):
    """Nothing more is attempted. The message gives the fix."""
