"""Print what the probed in the current folder offers, as JSON with one thing on each line."""

import asyncio
import json
import os
import tempfile
from pathlib import Path

from tests.support.offered import declared, observed

with tempfile.TemporaryDirectory() as scratch:
    # Neither this machine's config nor its systemd has a part in this.
    for variable in ("PROBED_CONFIG", "PROBED_URL", "PROBED_TOKEN", "STATE_DIRECTORY"):
        os.environ.pop(variable, None)
    for variable in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        os.environ[variable] = scratch
    for variable in ("DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"):
        os.environ[variable] = f"unix:path={scratch}/no-bus"
    things = dict(declared.things(Path(scratch))) | asyncio.run(observed.things(Path(scratch)))

lines = (f"{json.dumps(name)}: {json.dumps(things[name])}" for name in sorted(things))
print("{\n" + ",\n".join(lines) + "\n}")
