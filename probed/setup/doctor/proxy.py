"""The links from an application to its server: the proxy's socket, its process, and the way on."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from probed.config import Address, Settings, Target
from probed.control.systemd import ports
from probed.control.systemd.ports import Listener
from probed.model.causes import Fault
from probed.setup import SetupError, named, proxy
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.setup.layout import PROXY_SOCKET, Layout, with_sudo
from probed.setup.proxy import SocketUnit
from probed.text import quote
from probed.transport import Transport, tls_context

ANSWER_WAIT_S = 10.0
ANSWER_MAX_BYTES = 16 << 20

_HARMLESS = "/v1/models"  # loads and wakes nothing; a 401 or a 404 shows the way as well as a 200
_GATEWAY_ERRORS = {502, 503, 504}


class ProxyLinks:
    """`layout` is that of the service which runs this config, if one does."""

    def __init__(self, settings: Settings, layout: Layout | None) -> None:
        self._settings, self._layout = settings, layout
        self._unit = SocketUnit.read(layout.scope) if layout else None
        self._again = f"run `{layout.command('install') if layout else with_sudo('install')}`"
        user = "user-" if layout and layout.scope == "user" else ""
        self._log = f"`journalctl --{user}unit probed-proxy`" if layout else "the proxy's log"

    def leftovers(self) -> Iterator[Diagnosis]:
        """Addresses in the socket unit that the config no longer has."""
        left = set(self._unit.listed if self._unit else ())
        for target in named.proxied(self._settings) if left else ():
            with suppress(SetupError):
                left -= set(proxy.resolve(target))
        if left:
            listed = ", ".join(sorted(map(str, left)))
            detail = f"{PROXY_SOCKET} has {listed}, which is no target's `proxy`"
            yield Diagnosis("proxy", Grade.FAIL, detail, self._again)

    async def links(self, target: Target, transport: Transport, *, ask: bool) -> list[Diagnosis]:
        """Without `ask` nothing is sent, as a connection would start the server."""
        if target.proxy is None:
            return []
        try:
            addresses = await asyncio.to_thread(proxy.resolve, target)
        except SetupError as error:
            detail, _, fix = str(error).rpartition("; ")
            return [Diagnosis("proxy", Grade.FAIL, detail, fix)]
        there = proxy.in_the_way(addresses, await asyncio.to_thread(ports.listeners))
        links = [socket_link(target, addresses, there, self._unit, self._again)]
        foreign = any(self._unit and not self._unit.owns(each) for each in there)
        if there and not foreign:
            links.append(await self._passage(target, addresses, transport, ask))
        return links

    async def _passage(
        self, target: Target, addresses: Sequence[Address], transport: Transport, ask: bool
    ) -> Diagnosis:
        address = next(filter(proxy.is_up, addresses), None)
        if address is None:
            detail = f"no interface has {addresses[0].host} now"
            return Diagnosis("proxy", Grade.WARN, detail, "bring it up, or correct `proxy`")
        if not await asyncio.to_thread(proxy.accepts, address):
            detail = f"nothing takes the connections to {address}"
            return Diagnosis("proxy", Grade.FAIL, detail, f"see {self._log}, then {self._again}")
        if not ask:
            return Diagnosis("proxy", Grade.OK, f"runs at {address}; the server was not asked")
        through = await _answer(transport, address.url)
        if isinstance(through, int) and through not in _GATEWAY_ERRORS:
            return Diagnosis("proxy", Grade.OK, f"{address} reaches {target.url}")
        direct = await _answer(transport, target.url, target.ca_file)
        if not isinstance(direct, int) or direct in _GATEWAY_ERRORS:
            detail = f"runs at {address}, but the server is not ready for it"
            return Diagnosis("proxy", Grade.WARN, detail, "run this again when the server answers")
        said = f"HTTP {through}" if isinstance(through, int) else quote(through, 160)
        detail = f"the server answers, but not through {address}: {said}"
        fix = f"see `probed status` and {self._log}; after a change of `url`, {self._again}"
        return Diagnosis("proxy", Grade.FAIL, detail, fix)


def socket_link(
    target: Target,
    addresses: Collection[Address],
    there: Sequence[Listener],
    unit: SocketUnit | None,
    again: str,
) -> Diagnosis:
    """`there` listen on the proxy's addresses. `unit` is None with no service. No I/O."""
    if unit and (other := next((each for each in there if not unit.owns(each)), None)):
        detail, fix = proxy.held(target, other)
        return Diagnosis("socket", Grade.FAIL, detail, f"{fix}; then {again}")
    if not there:
        fix = again if unit else f"{again}, or `probed proxy`"
        return Diagnosis("socket", Grade.FAIL, f"nothing listens on {target.proxy}", fix)
    if unit is None or not set(addresses) <= {proxy.bound(e) for e in there if unit.holds(e)}:
        detail = f"{PROXY_SOCKET} does not hold {target.proxy}, so a restart refuses connections"
        return Diagnosis("socket", Grade.WARN, detail, again)
    if not unit.enabled:
        return Diagnosis("socket", Grade.WARN, f"{PROXY_SOCKET} will not start at boot", again)
    return Diagnosis("socket", Grade.OK, f"{PROXY_SOCKET} holds {target.proxy}")


async def _answer(transport: Transport, url: str, ca_file: str | None = None) -> int | str:
    """The status, or why there is none."""
    try:
        response = await transport.fetch(
            "GET",
            url + _HARMLESS,
            timeout_s=ANSWER_WAIT_S,
            max_bytes=ANSWER_MAX_BYTES,
            tls=tls_context(ca_file) if ca_file else None,
        )
    except Fault as fault:
        return fault.detail
    return response.status
