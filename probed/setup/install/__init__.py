"""Install probed as a service.

`facts` reads the machine, and `plan` turns that into steps, with the drop-in from `needs`.
`running` finds what the services have in force, and `activate` adds the steps that update them.
This module has the checks that come before and after the steps.
"""

import time

from probed.control.errors import no_bus
from probed.control.systemd.jobs import RESTART_VERBS
from probed.control.systemd.names import PLACEHOLDER, SOME_MODEL
from probed.setup import SetupError, polkit, proxy, service
from probed.setup.install.facts import Facts
from probed.setup.layout import HELPER_SOCKET, PROXY_SERVICE, Layout
from probed.setup.steps import capture

POLKIT_WAIT_S = 5.0  # polkit notices a new rule by itself, but not at once
POLL_S = 0.2


def require_systemd(layout: Layout) -> None:
    code, output = capture(layout.systemctl("show", "--property=Version"))
    if code:
        raise SetupError(str(no_bus(layout.scope, output.strip().partition("\n")[0])))


def verify(facts: Facts) -> None:
    """Check that the services answer and may restart their units. Raises SetupError."""
    settings = facts.config.settings
    found = service.find_service(facts.layout.scope)
    if not found or found.state != "active":
        raise SetupError("probed.service did not start")
    if service.daemon_status(settings) is None:
        raise SetupError(f"probed.service does not answer at {service.daemon_url(settings)}")
    for address in facts.proxy.wanted:
        if address not in facts.proxy.down and not proxy.accepts(address):
            raise SetupError(
                f"{PROXY_SERVICE} takes no connections at {address}", unit=PROXY_SERVICE
            )
    # Ask about the user that it really runs as, which another drop-in may have changed.
    if missing := await_permission(facts, found.user):
        fix = (
            f"Check that dbus-send is installed, and see `sudo systemctl status {HELPER_SOCKET}`"
            if facts.host.old_polkit
            else f"Look for a rule that overrides {facts.layout.rule}, or {polkit.NO_POLKIT}"
        )
        raise SetupError(f"probed runs, but polkit does not let {found.user} {missing}. {fix}")


def await_permission(facts: Facts, user: str) -> str:
    """Wait for polkit to allow every unit. Returns what it refuses, as "restart a.service"."""
    if facts.layout.scope == "user":
        return ""
    deadline = time.monotonic() + POLKIT_WAIT_S
    rights = [(unit, RESTART_VERBS) for unit in sorted(facts.units.system)]
    for unit, verbs in [*rights, *((unit, ("start",)) for unit in facts.units.escalations)]:
        while not polkit.allows(user, unit.replace(PLACEHOLDER, SOME_MODEL), verbs):
            if time.monotonic() > deadline:
                return f"{verbs[-1]} {unit}"
            time.sleep(POLL_S)
    return ""
