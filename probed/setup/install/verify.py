"""After an install: does the service really run, and may it restart its units?"""

import asyncio
import time

from probed.setup import SetupError, polkit, proxy, service
from probed.setup.install.facts import Facts
from probed.setup.layout import PROXY_SERVICE, Layout
from probed.setup.steps import capture
from probed.systemd.errors import no_bus
from probed.systemd.names import PLACEHOLDER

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
    if facts.layout.scope == "system":
        deadline = time.monotonic() + POLKIT_WAIT_S
        rights = [(unit, polkit.VERBS) for unit in sorted(facts.units.system)]
        for unit, verbs in [*rights, *((unit, ("start",)) for unit in facts.units.escalations)]:
            example = unit.replace(PLACEHOLDER, polkit.SOME_MODEL)
            # The user that it really runs as, should another drop-in have changed that.
            while not polkit.allows(found.user, example, verbs):
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"probed runs, but polkit does not let {found.user} {verbs[-1]} {unit}. "
                        f"Look for a rule that overrides {facts.layout.rule}, or {polkit.NO_POLKIT}"
                    )
                time.sleep(POLL_S)
