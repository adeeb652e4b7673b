"""The proxy's polling of the daemon: traffic goes out, admissions come back.

It runs in the background. No request ever awaits a message.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from probed.activity.proxy_protocol import (
    PROBLEM_MAX_CHARS,
    AdmissionUpdate,
    DaemonAnswer,
    ProxyMessage,
    decode_answer,
    encode,
)
from probed.model.causes import Fault
from probed.proxy.errors import log_bug
from probed.proxy.guard import Guard
from probed.text import keep_secret, quote
from probed.transport import LocalError, Transport

log = logging.getLogger(__name__)

ANSWER_S = 2.0  # a daemon that takes longer counts as down
# Between messages: while a probe's verdict is awaited, while there is traffic, and otherwise.
URGENT_GAP_S, ACTIVE_GAP_S, IDLE_GAP_S = 0.05, 0.25, 1.0
SEND_REST_S, SEND_REST_POLL_S = 0.5, 0.01  # at the exit, for which new clients may be waiting
REPLIES_MAX = 400  # in one message, to keep it below the daemon's limit on a body
TRAFFIC_DELAY_S = 0.02  # lets a new request reach the server before the daemon is told of it

# Sends one message and returns the answer. Raises NoDaemon.
AskDaemon = Callable[[ProxyMessage], Awaitable[DaemonAnswer]]
# The URLs at which the daemon may be, each with the proxy's token. It reads small local files.
FindDaemon = Callable[[], Iterable[tuple[str, str]]]


class NoDaemon(Exception):
    """The daemon gave no usable answer. The message says why."""


class DaemonOverHttp:
    """Asks the daemon with `POST /proxy`, and looks for it again after any failure."""

    def __init__(self, transport: Transport, find: FindDaemon) -> None:
        self._transport, self._find = transport, find
        self._found: tuple[str, str] | None = None

    async def ask(self, message: ProxyMessage) -> DaemonAnswer:
        found, self._found = self._found, None
        problem = "probed is not running yet, or its token cannot be read"
        for url, token in [found] if found else self._find():
            headers = {"Authorization": f"Bearer {keep_secret(token)}"}
            body = encode(message)
            try:
                response = await self._transport.fetch(
                    "POST", f"{url}/proxy", timeout_s=ANSWER_S, headers=headers, json=body
                )
                if response.status == 200:
                    answer = decode_answer(response.json())
                    self._found = url, token
                    return answer
                problem = f"probed at {url} answers {response.status}: {quote(response.text, 200)}"
            except (Fault, LocalError) as error:
                problem = f"probed does not answer at {url}: {error}"
            except ValueError:
                problem = f"what answers at {url} is not a probed of this version"
        raise NoDaemon(problem)


class DaemonLink:
    def __init__(self, guards: Mapping[str, Guard], ask: AskDaemon) -> None:
        self.tried = asyncio.Event()  # set after the first message, answered or not
        self.on_reload: Callable[[], None] = lambda: None  # the daemon has read the config anew
        self.draining = False  # this process only finishes its open requests
        self._guards, self._ask = guards, ask
        self._connected = False
        self._loaded_at = self._followed = 0.0
        self._config_problem = ""
        self._traffic, self._urgent = asyncio.Event(), asyncio.Event()
        self._problem: str | None = None  # as last logged; empty while all is well

    def send_soon(self, urgent: bool) -> None:
        self._traffic.set()
        if urgent:
            self._urgent.set()

    def reloaded(self, problem: str) -> None:
        """Tell the daemon why the config could not be put in force, or "" if it was."""
        self._followed, self._config_problem = self._loaded_at, problem[:PROBLEM_MAX_CHARS]
        self.send_soon(True)

    async def run(self) -> None:
        while True:
            self._traffic.clear()
            self._urgent.clear()
            await self._exchange()
            self.tried.set()
            await self._wait_until_next()

    async def send_rest(self) -> None:
        """Before an exit, let `run` tell the daemon what is new, unless the daemon is away."""
        self._urgent.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(SEND_REST_S):
                while not self._problem and (self._traffic.is_set() or not self._connected):
                    await asyncio.sleep(SEND_REST_POLL_S)

    async def _wait_until_next(self) -> None:
        guards = self._guards.values()
        await asyncio.sleep(URGENT_GAP_S if self._connected else ACTIVE_GAP_S)
        if any(guard.awaits_probe for guard in guards):
            return
        if await _is_set(self._urgent, ACTIVE_GAP_S - URGENT_GAP_S):
            return
        if any(guard.active for guard in guards):
            return
        if await _is_set(self._traffic, IDLE_GAP_S - ACTIVE_GAP_S):
            await _is_set(self._urgent, TRAFFIC_DELAY_S)

    async def _exchange(self) -> None:
        guards, now = dict(self._guards), time.monotonic()
        updates: Mapping[str, AdmissionUpdate] = {}
        self._connected = False
        try:
            share = REPLIES_MAX // (len(guards) or 1) or 1
            traffic = {name: guard.take_traffic(now, share) for name, guard in guards.items()}
            if self.draining:
                traffic = {name: replace(each, draining=True) for name, each in traffic.items()}
            answer = await self._ask(ProxyMessage(traffic, self._followed, self._config_problem))
            self._connected, updates = True, answer.targets
            self._follow_reload(answer.loaded_at)
            unknown = ", ".join(guards.keys() - updates.keys())
            self._log_problem(unknown and f"probed does not watch {unknown} at the same `url`")
        except NoDaemon as problem:
            self._log_problem(str(problem))
        except Exception as error:
            log_bug(error, "spoiled a message to the daemon")
        for name, guard in guards.items():
            guard.receive(updates.get(name))

    def _follow_reload(self, loaded_at: float) -> None:
        before, self._loaded_at = self._loaded_at, loaded_at
        if not (before or self._config_problem):
            self._followed = loaded_at  # it has read the config at its own start
        elif before != loaded_at and not self.draining:
            self.on_reload()

    def _log_problem(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("%s; requests pass, but nothing shields users", problem)
        elif not problem and self._problem != "":
            log.info("connected to probed; users are shielded")
        self._problem = problem


async def _is_set(event: asyncio.Event, within_s: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await event.wait()
    return event.is_set()
