"""The proxy's one conversation with the daemon. Nothing on a request's way ever awaits it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.model import Json
from probed.model.causes import Fault
from probed.proxy.guard import Guard
from probed.proxy.inspection import tell_of_bug
from probed.text import keep_secret, quote
from probed.transport import LocalError, Transport

log = logging.getLogger(__name__)

ANSWER_S = 2.0  # a daemon that takes longer counts as down
# Between messages: while a probe's verdict is awaited, while there is traffic, and otherwise.
PRESSING_S, ACTIVE_S, IDLE_S = 0.05, 0.25, 1.0
REPLIES_MAX = 400  # in one message, which so stays below the daemon's limit
NEWS_DELAY_S = 0.02  # so that the request which made the news goes first

# The URLs at which the daemon may be, each with its token. It reads small local files.
FindDaemon = Callable[[], Iterable[tuple[str, str]]]


class NoAdvice(Exception):
    pass


class DaemonLink:
    def __init__(self, guards: Mapping[str, Guard], find: FindDaemon) -> None:
        self.tried = asyncio.Event()  # once
        self.on_reload: Callable[[], None] = lambda: None  # after a `probed reload`
        self._reloaded_at: object = None
        self._guards, self._find = guards, find
        self._daemon: tuple[str, str] | None = None
        self._news, self._doubt = asyncio.Event(), asyncio.Event()
        self._problem: str | None = None

    def tell(self, at_once: bool) -> None:
        self._news.set()
        if at_once:
            self._doubt.set()

    async def run(self) -> None:
        async with Transport() as transport:
            while True:
                self._news.clear()
                self._doubt.clear()
                await self._exchange(transport)
                self.tried.set()
                await self._rest()

    async def _rest(self) -> None:
        guards = self._guards.values()
        await asyncio.sleep(PRESSING_S if self._daemon else ACTIVE_S)
        if any(guard.pressing for guard in guards):
            return
        if await _comes(self._doubt, ACTIVE_S - PRESSING_S) or any(g.active for g in guards):
            return
        if await _comes(self._news, IDLE_S - ACTIVE_S):
            await _comes(self._doubt, NEWS_DELAY_S)

    async def _exchange(self, transport: Transport) -> None:
        guards, now = dict(self._guards), time.monotonic()
        advice: dict[str, AdmissionUpdate] = {}
        try:
            share = REPLIES_MAX // (len(guards) or 1) or 1
            news = {name: asdict(guard.news(now, share)) for name, guard in guards.items()}
            advice = await self._ask(transport, {"targets": news})
            strangers = ", ".join(guards.keys() - advice.keys())
            self._note(strangers and f"probed does not watch {strangers} at the same `url`")
        except NoAdvice as problem:
            self._note(str(problem))
        except Exception as error:
            tell_of_bug(error, "spoiled a message to the daemon")
        for name, guard in guards.items():
            guard.advise(advice.get(name))

    async def _ask(self, transport: Transport, news: Json) -> dict[str, AdmissionUpdate]:
        known, self._daemon = self._daemon, None
        problem = "probed has left no token in its state folder, or it cannot be read"
        for url, token in [known] if known else self._find():
            headers = {"Authorization": f"Bearer {keep_secret(token)}"}
            try:
                answer = await transport.fetch(
                    "POST", f"{url}/proxy", timeout_s=ANSWER_S, headers=headers, json=news
                )
                if answer.status != 200:
                    problem = f"probed at {url} answers {answer.status}: {quote(answer.text, 200)}"
                    continue
                said = answer.json()
                advice = {name: AdmissionUpdate.from_json(a) for name, a in said["targets"].items()}
            except (Fault, LocalError) as error:
                problem = f"probed does not answer at {url}: {error}"
            except (AttributeError, KeyError, TypeError, ValueError):
                problem = f"what answers at {url} is not a probed of this version"
            else:
                self._daemon = url, token
                before, self._reloaded_at = self._reloaded_at, said.get("reloaded_at")
                if self._reloaded_at and before not in (None, self._reloaded_at):
                    self.on_reload()
                return advice
        raise NoAdvice(problem)

    def _note(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("%s; requests pass unguarded", problem)
        elif not problem and self._problem != "":
            log.info("probed answers; requests are guarded")
        self._problem = problem


async def _comes(event: asyncio.Event, within_s: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await event.wait()
    return event.is_set()
