"""The real proxy on in-memory connections, between simulated users and servers."""

import asyncio
import errno
import re
import time

from probed.activity.proxy_protocol import DaemonAnswer, decode_answer, decode_message, encode
from probed.proxy.link import NoDaemon
from probed.proxy.peer import Peer
from probed.proxy.run import running
from tests.simulation.responder import Responder, stream_pieces
from tests.simulation.service import SPARE_PORT_OFFSET
from tests.simulation.trips import QUESTION, Send, Trip, http_message


class SimulatedProxy:
    """The proxy's process, and its `ProxyNetwork`."""

    socket_activated = False

    def __init__(self, world):
        self._world = world
        self._listeners = {}
        self._trips = {}  # those under way, by the name in X-Trip, which the proxy's checks keep

    @staticmethod
    def owns(task):
        frame = task.get_coro().cr_frame
        return bool(frame) and frame.f_globals["__name__"].startswith("probed.proxy.")

    async def keep_running(self):
        async with running(self._world.probed.settings.targets.values(), self, self._ask_daemon):
            await asyncio.Event().wait()

    async def ask(self, service, job, *, patience_s, prompts):
        """One user's request, and what came of it."""
        name = f"{service.name}/{job.connection}"
        messages = [{"role": "user", "content": QUESTION}]
        body = {"model": job.model, "messages": messages, "stream": job.streams, "user": name}
        request = http_message(f"POST {service.kind.chat_path} HTTP/1.1", body, f"X-Trip: {name}")
        uncut = stream_pieces(job, prompts, job.connection) if job.streams else []
        trip = self._trips[name] = Trip(job, request, prompts, uncut)
        wire = Wire(self._listeners[service.settings.proxy]())
        try:
            wire.send(request)
            async with asyncio.timeout(job.needs_s + patience_s):
                await wire.ended.wait()
        except TimeoutError:
            trip.gave_up = True
        finally:
            wire.close()
            del self._trips[name]
        trip.received, trip.opened_at = wire.received, wire.opened_at
        service.proxy_referee.judge(trip)
        return trip.outcome

    async def listen(self, address, accept):
        self._listeners[address] = accept
        return False

    async def start_accepting(self):
        pass

    async def stop_listening(self, addresses):
        for address in addresses:
            del self._listeners[address]

    async def connect(self, address, tls):
        spare_of = self._world.service_at(address.port - SPARE_PORT_OFFSET)
        service = spare_of or self._world.service_at(address.port)
        if not (service.spare == "sound" if spare_of else service.listening):
            raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")
        wire = Wire(peer := Peer())
        serving = self._world.spawn(self._serve(service, wire, spare=bool(spare_of)))
        wire.on_end = serving.cancel  # a hang-up ends the generation
        return peer

    async def _ask_daemon(self, message):
        """What `POST /proxy` does."""
        if not (daemon := self._world.probed.daemon):
            raise NoDaemon("probed is down")
        traffic = decode_message(encode(message)).targets
        updates = {name: daemon.proxy_update(name, each) for name, each in traffic.items()}
        return decode_answer(encode(DaemonAnswer(updates)))

    async def _serve(self, service, wire, *, spare):
        while not wire.received.endswith(b"}"):
            await wire.more()
        trip = self._trips.get(re.search(rb"X-Trip: (\S+)", wire.received)[1].decode())
        if trip is None:
            return  # its user has just left
        send = Send(wire.received, spare)
        (trip.asides if send.known or send.renders else trip.sends).append(send)
        service.proxy_referee.arrived(trip, send)

        def write(data):
            send.reply += data
            wire.send(data)

        try:
            send.outcome = await Responder(service, trip, send, write).respond()
        finally:
            send.ended, wire.on_end = time.monotonic(), lambda: None
            wire.close()


class Wire(asyncio.Transport):
    """One connection. The proxy holds it as a transport, and the world sends and receives."""

    def __init__(self, peer):
        super().__init__()
        self.received = b""  # from the proxy
        self.opened_at = None  # when that first held text
        self.ended = asyncio.Event()  # the proxy will send no more
        self.on_end = lambda: None
        self._peer, self._closing, self._written = peer, False, asyncio.Event()
        peer.connection_made(self)

    def send(self, data):
        if not self._closing:
            self._peer.get_buffer(-1)[: len(data)] = data
            self._peer.buffer_updated(len(data))

    async def more(self):
        self._written.clear()
        await self._written.wait()

    def write(self, data):
        self.received += data
        if self.opened_at is None and b'"content"' in data:
            self.opened_at = time.monotonic()
        self._written.set()

    def write_eof(self):
        self.ended.set()
        self.on_end()

    def close(self):
        if not self._closing:
            self._closing = True
            self.write_eof()
            asyncio.get_running_loop().call_soon(self._peer.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._closing

    def can_write_eof(self):
        return True

    def set_write_buffer_limits(self, high=None, low=None):
        pass
