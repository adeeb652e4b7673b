"""Load the config in a child process, so that the daemon carries neither YAML nor pydantic.

The two would be a fifth of its memory.
"""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

from probed.config.errors import ConfigError, Mistake
from probed.config.settings import Settings

LOAD_MAX_S = 60


def load_apart(path: Path) -> Settings:
    """As `loader.load`."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, path],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            close_fds=False,  # the path may be /dev/fd/N
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        if getattr(error, "returncode", None) == -signal.SIGALRM:
            raise ConfigError(path, [Mistake(0, "", f"not read within {LOAD_MAX_S}s")]) from None
        from probed.config.loader import load

        return load(path)  # which either works, or shows why the child failed
    loaded: Settings | tuple[Mistake, ...] = pickle.loads(child.stdout)
    if isinstance(loaded, Settings):
        return loaded
    raise ConfigError(path, loaded)


def _answer(path: Path) -> Settings | tuple[Mistake, ...]:
    from probed.config.loader import load

    try:
        return load(path)
    except ConfigError as error:
        return error.problems


if __name__ == "__main__":
    signal.alarm(LOAD_MAX_S)
    sys.stdout.buffer.write(pickle.dumps(_answer(Path(sys.argv[1]))))
