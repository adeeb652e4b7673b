"""Check that applications can reach a server through the proxy."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress

from probed.config import Address, Settings, Target
from probed.control import port_owner
from probed.control.port_owner import Listener
from probed.model.causes import Fault
from probed.setup import SetupError, named, proxy
from probed.setup.doctor import checks
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.setup.layout import PROXY_SOCKET, Layout
from probed.setup.proxy import SocketUnit
from probed.text import quote
from probed.transport import Transport, tls_context

ANSWER_WAIT_S = 10.0
ANSWER_MAX_BYTES = 16 << 20

_HARMLESS = "/v1/models"  # loads and wakes nothing; even a 401 or 404 shows that it got through
_GATEWAY_ERRORS = {502, 503, 504}


class ProxyChecks:
    """`layout` is that of the service which runs this config, if one does."""

    def __init__(self, settings: Settings, layout: Layout | None, install: str) -> None:
        self._settings, self._layout = settings, layout or Layout.of("system")
        self._unit = SocketUnit.read(layout.scope) if layout else None
        self._reinstall = f"run `{install}`"
        self._log = f"`{layout.journalctl('probed-proxy')}`" if layout else "the proxy's log"

    def leftovers(self) -> Iterator[Diagnosis]:
        """Report addresses in the socket unit that the config no longer has."""
        left = set(self._unit.listed if self._unit else ())
        for target in named.proxied(self._settings) if left else ():
            with suppress(SetupError):
                left -= set(proxy.resolve(target))
        if left:
            listed = ", ".join(sorted(map(str, left)))
            detail = f"{PROXY_SOCKET} listens on {listed}, but no target has that as its `proxy`"
            yield Diagnosis("proxy", Grade.FAIL, detail, self._reinstall)

    async def run(
        self, target: Target, server: Listener | None, transport: Transport, *, ask: bool
    ) -> list[Diagnosis]:
        """`server` listens at `url`. Without `ask`, no request is sent, as one would start it."""
        if target.proxy is None:
            return []
        try:
            addresses = await asyncio.to_thread(proxy.resolve, target)
        except SetupError as error:
            return [Diagnosis("proxy", Grade.FAIL, error.problem, error.fix)]
        listeners = proxy.listeners_on(addresses, await asyncio.to_thread(port_owner.listeners))
        results = [checks.proxy_socket(target, addresses, listeners, self._unit, self._reinstall)]
        foreign = any(self._unit and not self._unit.owns(each) for each in listeners)
        if listeners and not foreign:
            results.append(await self._request_through(target, addresses, transport, ask))
        return [*results, *checks.bypass(target, server, self._layout)]

    async def _request_through(
        self, target: Target, addresses: Sequence[Address], transport: Transport, ask: bool
    ) -> Diagnosis:
        address = next(filter(proxy.is_up, addresses), None)
        if address is None:
            detail = f"no network interface has the address {addresses[0].host} now"
            return Diagnosis("proxy", Grade.WARN, detail, "bring one up, or correct `proxy`")
        if not await asyncio.to_thread(proxy.accepts, address):
            detail = f"the proxy does not answer at {address}, so clients cannot connect"
            return Diagnosis(
                "proxy", Grade.FAIL, detail, f"see {self._log}, then {self._reinstall}"
            )
        if not ask:
            return Diagnosis("proxy", Grade.OK, f"runs at {address}; the server was not asked")
        through = await _answer(transport, proxy.url_of(address))
        if isinstance(through, int) and through not in _GATEWAY_ERRORS:
            return Diagnosis("proxy", Grade.OK, f"{address} reaches {target.url}")
        direct = await _answer(transport, target.url, target.ca_file)
        if not isinstance(direct, int) or direct in _GATEWAY_ERRORS:
            detail = f"runs at {address}, but the server behind it does not answer"
            return Diagnosis("proxy", Grade.WARN, detail, "run this again when the server answers")
        said = f"HTTP {through}" if isinstance(through, int) else quote(through, 160)
        detail = f"the server answers, but not through {address}: {said}"
        fix = f"see `probed status` and {self._log}; after a change of `url`, {self._reinstall}"
        return Diagnosis("proxy", Grade.FAIL, detail, fix)


async def _answer(transport: Transport, url: str, ca_file: str | None = None) -> int | str:
    """The HTTP status of a harmless request, or why it failed."""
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
