"""After an install: does the service really run, and may it restart its units?"""

import asyncio
import time

from probed.control.systemd.errors import no_bus
from probed.control.systemd.names import PLACEHOLDER, SOME_MODEL
from probed.control.systemd.rights import RESTART_VERBS
from probed.setup import SetupError, polkit, proxy, service
from probed.setup.install.facts import Facts
from probed.setup.layout import HELPER_SOCKET, PROXY_SERVICE, Layout
from probed.setup.steps import capture

POLKIT_WAIT_S = 5.0  # it notices a new rule by itself, but not at once
POLL_S = 0.2


def require_systemd(layout: Layout) -> None:
    code, output = capture(layout.systemctl("show", "--property=Version"))
    if code:
        raise SetupError(no_bus(layout.scope, output.strip().partition("\n")[0]))


def verify(facts: Facts) -> None:
    """Raises SetupError."""
    settings = facts.config.settings
    found = service.find_service(facts.layout.scope)
    if not found or found.state != "active":
        raise SetupError("probed.service does not run")
    if asyncio.run(service.ask_status(settings)) is None:
        raise SetupError(f"probed.service does not answer at {service.address(settings)}")
    for address in facts.proxy.wanted:
        if address not in facts.proxy.down and not proxy.accepts(address):
            raise SetupError(f"{PROXY_SERVICE} takes no connections at {address}")
    # The user that it really runs as, should another drop-in have changed that.
    if missing := await_permission(facts, found.user):
        fix = (
            f"Check that dbus-send is installed, and `systemctl status {HELPER_SOCKET}`"
            if facts.host.old_polkit
            else f"Look for a rule that overrides {facts.layout.rule}, or {polkit.NO_POLKIT}"
        )
        raise SetupError(f"probed runs, but polkit does not let {found.user} {missing}. {fix}")


def await_permission(facts: Facts, user: str) -> str:
    """What `user` still may not do after POLKIT_WAIT_S, such as "restart a.service"; else ""."""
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
