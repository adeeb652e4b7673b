"""What holds the port in a target's URL: the server itself, or something in front of it."""

import asyncio
import time
from contextlib import suppress

import aiohttp

from probed.model.units import PortFacts
from tests.simulation.network import Reply, refused, reset

PROXY_TIMEOUT = 2 / 3  # as a share of probed's own


class Direct:
    forwards = on_demand = times_out = False
    shows_users = True  # their connections are to this port

    def __init__(self, service):
        self._service = service

    async def answer(self, path, body):
        if not self._service.listening:
            raise refused()
        return await self._service.server.answer(path, body)

    def facts(self, unit):
        service = self._service
        if not service.listening:
            return PortFacts()
        holder = service.unit or ""
        ours = holder == unit
        return PortFacts(
            holder=holder, ours=ours, foreign=bool(unit) and not ours, model_server=True
        )


class Published(Direct):
    """A container's port. It accepts while the container runs, and users' packets go past it."""

    forwards, shows_users = True, False

    async def answer(self, path, body):
        if self._service.server and not self._service.listening:
            raise reset()
        return await super().answer(path, body)

    def facts(self, unit):
        held = self._service.server
        return PortFacts(holder="docker.service", forwards=True) if held else PortFacts()


class Proxy(Direct):
    forwards = times_out = True

    def __init__(self, service):
        super().__init__(service)
        self._when_down = service.rng.choice([502, 503])

    async def answer(self, path, body):
        if not self._service.listening:
            return self._error(self._when_down)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(PROXY_TIMEOUT * self._service.settings.timeout):
                    return await super().answer(path, body)
        except aiohttp.ServerDisconnectedError:
            return self._error(502)
        return self._error(504)

    def facts(self, unit):
        return PortFacts(holder="nginx.service", forwards=True)

    def _error(self, status):
        self._service.note(f"proxy {status}")
        return Reply(f"<html><body><h1>{status}</h1></body></html>", status)


class SideProxy(Proxy):
    """Users reach the server past it."""

    shows_users = False


class Socket(Direct):
    """systemd holds the port, and a connection starts the server."""

    on_demand = True
    asked_at = 0.0  # by probed

    async def answer(self, path, body):
        service, self.asked_at = self._service, time.monotonic()
        if service.stopped:
            service.probe_referee.woken()
        while not service.listening:
            await asyncio.sleep(1)  # in the backlog
        return await super().answer(path, body)

    def facts(self, unit):
        return PortFacts(holder=unit, ours=True, socket=True, dormant=self._service.stopped)


class SocketProxy(Socket):
    """systemd-socket-proxyd with --exit-idle-time, which takes the server down with it."""

    forwards = True

    def facts(self, unit):
        dormant = self._service.stopped
        return PortFacts(
            holder="proxy.service", forwards=True, socket=True, dormant=dormant, idle_exit=True
        )


FRONTS = {
    None: Direct,
    "proxy": Proxy,
    "side proxy": SideProxy,
    "socket": Socket,
    "socket proxy": SocketProxy,
}
