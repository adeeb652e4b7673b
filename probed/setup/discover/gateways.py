"""Gateways, which pass requests on to other servers or to paid providers."""

import re

from probed.config import Target
from probed.model.causes import Fault
from probed.servers.endpoint import Deadline, Endpoint
from probed.transport import Transport

# Of a program, or of a container's image.
GATEWAYS = re.compile(r"(?i)(litellm|one-api|new-api|portkey|bifrost|tensorzero|open[-_]webui)")
WHY = (
    "it is a gateway: a probe may be a paid call, and a restart cures no provider's fault; "
    "watch the servers behind it"
)


async def answers_as_litellm(url: str, transport: Transport, timeout_s: float) -> bool:
    """This route needs no key. Its /health would call every provider."""
    endpoint = Endpoint(Target(name="", url=url), transport)
    try:
        return (
            await endpoint.get("/health/liveliness", Deadline(timeout_s))
        ).body == b'"I\'m alive!"'
    except Fault:
        return False
