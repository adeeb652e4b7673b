"""The secrets that systemd gives the service in variables, which this shell may lack."""

import os
from pathlib import Path

from probed.config import Settings
from probed.config.secrets import named_secrets
from probed.config.service import service_of


def service_variables(path: Path, settings: Settings) -> dict[str, str | None] | None:
    """Each variable that the service's config names, with its value there if it has one.

    Empty for any other config, and None where this user cannot find out.
    """
    names = {name for _, name, _ in named_secrets(settings) if name}
    in_service = "MAINPID" in os.environ  # as systemd runs a unit's ExecReload
    if not names or in_service or not (installed := service_of(path)):
        return {}
    from probed.setup.service import find_service  # it runs systemctl

    service = find_service(installed.scope)
    if service is None or service.variables is None:
        return None
    return {name: service.variables.get(name) for name in names}
