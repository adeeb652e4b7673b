"""The routes. Each takes the request, and what its caller may see."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files

from aiohttp import web

from probed.activity import proxy_protocol
from probed.model import Json
from probed.model.status import Snapshot, TargetStatus
from probed.peers.table import table
from probed.text import quote
from probed.web import bodies, ranges, report_views, timeline, views
from probed.web.access import Caller, Permission
from probed.web.backend import Backend, Rejected
from probed.web.bodies import JSON, CachedView, encode, json_response, send

Route = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]

TURN_DEFAULT_S, TURN_MAX_S = 60.0, 3600.0
PAUSE_DEFAULT_S, PAUSE_MAX_S = 3600.0, 365 * 86400.0
SPAN_DEFAULT_S, SPAN_MAX_S = 3600.0, 30 * 86400.0
INCIDENTS_DEFAULT = 100

REPORT_SHARE = 0.4  # of the event loop's time, at most, for judging reported replies
REPORT_BURST_S = 0.1
REPORT_ACTIVE_S = 5.0  # targets that reported this recently divide the share

_METRICS = "text/plain; version=0.0.4; charset=utf-8"
_PAGE_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "svg": "image/svg+xml",
    "js": "text/javascript",
}
_STATIC = files("probed.web") / "static"
_PAGE_FILES = {
    file.name: kind
    for file in _STATIC.iterdir()
    if (kind := _PAGE_TYPES.get(file.name.rpartition(".")[2]))
}


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._metrics = CachedView(backend.snapshot, _render_metrics)
        self._status = {
            caller: CachedView(backend.snapshot, partial(_render_status, caller=caller))
            for caller in (Caller(False, False), Caller(True, False), Caller(True, True))
        }
        self._reading_store = asyncio.Lock()  # one large read in memory at a time
        self._report_limit = ReportLimit()

    def table(self) -> list[tuple[str, str, Permission, Route]]:
        return [
            ("GET", "/", Permission.READ, self.page),
            ("GET", "/static/{file}", Permission.READ, self.page),
            ("GET", "/status", Permission.READ, self.status),
            ("GET", "/status/{name}", Permission.READ, self.target_status),
            ("GET", "/peers", Permission.READ, self.peers),
            ("GET", "/health", Permission.READ, self.health),
            ("GET", "/health/{name}", Permission.READ, self.target_health),
            # HAProxy's checks use OPTIONS unless told otherwise.
            ("OPTIONS", "/health", Permission.READ, self.health),
            ("OPTIONS", "/health/{name}", Permission.READ, self.target_health),
            ("GET", "/metrics", Permission.READ, self.metrics),
            ("GET", "/history/{name}", Permission.READ, self.history),
            ("GET", "/incidents", Permission.READ, self.incidents),
            ("GET", "/incidents/{id}", Permission.READ, self.incident),
            ("GET", "/report", Permission.READ, self.summary),
            ("POST", "/targets/{name}/turns", Permission.WRITE, self.begin_turn),
            ("PUT", "/targets/{name}/turns/{id}", Permission.WRITE, self.renew_turn),
            ("DELETE", "/targets/{name}/turns/{id}", Permission.WRITE, self.end_turn),
            ("POST", "/targets/{name}/replies", Permission.WRITE, self.report_reply),
            ("POST", "/targets/{name}/pause", Permission.OPERATE, self.pause),
            ("POST", "/targets/{name}/resume", Permission.OPERATE, self.resume),
            ("POST", "/targets/{name}/probe", Permission.OPERATE, self.probe),
            ("POST", "/targets/{name}/rebaseline", Permission.OPERATE, self.rebaseline),
            ("POST", "/targets/{name}/drill", Permission.OPERATE, self.begin_drill),
            ("GET", "/targets/{name}/drill", Permission.OPERATE, self.drill),
            ("DELETE", "/targets/{name}/drill", Permission.OPERATE, self.drill),
            ("POST", "/reload", Permission.OPERATE, self.reload),
            ("POST", "/proxy", Permission.PROXY, self.proxy),
        ]

    async def page(self, request: web.Request, caller: Caller) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if name not in _PAGE_FILES:
            raise web.HTTPNotFound
        return web.Response(body=_page_file(name), content_type=_PAGE_FILES[name], charset="utf-8")

    async def status(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        return await send(request, await self._status[caller].blocks(), JSON)

    async def target_status(self, request: web.Request, caller: Caller) -> web.Response:
        return json_response(_target(self._backend.target(_name(request)), caller))

    async def peers(self, request: web.Request, caller: Caller) -> web.Response:
        peers = self._backend.peers
        others = await peers.boxes(wait=request.query.get("wait") not in ("0", "false"))
        # This box is read as its peers read it, so that every box shows the same table.
        own = await peers.read(b"".join(await self._status[Caller(False, False)].blocks()))
        return json_response(table([own, *others], time.time()))

    async def health(self, request: web.Request, caller: Caller) -> web.Response:
        alive = self._backend.alive()
        return json_response({"ok": alive}, 200 if alive else 503)

    async def target_health(self, request: web.Request, caller: Caller) -> web.Response:
        status = self._backend.target(_name(request))
        ok = status.takes_traffic
        return json_response({"ok": ok, "state": status.state}, 200 if ok else 503)

    async def metrics(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        return await send(request, await self._metrics.blocks(), _METRICS)

    async def history(self, request: web.Request, caller: Caller) -> web.Response:
        span = request.query.get("span")
        span_s = max(1, bodies.seconds("span", span, default_s=SPAN_DEFAULT_S, max_s=SPAN_MAX_S))
        async with self._reading_store:
            name, end = _name(request), time.time()
            start = end - span_s
            samples = await self._backend.history(name, start - timeline.LOOK_BACK_S)
            summary = await self._backend.past(name, start, end)
            record = summary.targets[name] if summary else None
            return json_response(
                await asyncio.to_thread(timeline.timeline, samples, start, end, record)
            )

    async def incidents(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        limit = bodies.limit(
            request.query.get("limit"), default=INCIDENTS_DEFAULT, most=views.INCIDENTS_MAX
        )
        evidence = request.query.get("evidence") not in ("0", "false")
        async with self._reading_store:
            records = await self._backend.incidents(request.query.get("target"), limit)

        async def pieces() -> AsyncIterator[bytes]:
            head = encode({"schema": views.SCHEMA, **views.hidden(caller)})
            yield head.removesuffix(b"}") + b',"incidents":['
            for index, record in enumerate(records):
                # Read anew as it is sent, so that a slow reader holds one incident's evidence.
                wanted = evidence and caller.trusted
                whole = await self._backend.incident(record.id) if wanted else None
                view = views.incident(whole or record, caller, evidence=evidence)
                yield b"," * bool(index) + encode(view)
            yield b"]}\n"

        return web.Response(body=pieces(), content_type=JSON)

    async def incident(self, request: web.Request, caller: Caller) -> web.Response:
        id = request.match_info["id"]
        record = await self._backend.incident(id) if id.isprintable() else None
        if record is None:
            raise Rejected(404, f"no single incident has an id that starts with {quote(id)}")
        return json_response(views.incident(record, caller) | views.hidden(caller))

    async def summary(self, request: web.Request, caller: Caller) -> web.Response:
        query = request.query
        limit = bodies.limit(
            query.get("limit"), default=report_views.OUTAGES_DEFAULT, most=report_views.OUTAGES_MAX
        )
        async with self._reading_store:
            try:
                since, until = ranges.parse_range(
                    query.get("since"), query.get("until"), time.time()
                )
            except ValueError as error:
                raise Rejected(400, str(error)) from None
            summary = await self._backend.past(query.get("target") or None, since, until)
            if summary is None:
                raise Rejected(503, "probed cannot read its store; `probed status` says why")
            return json_response(report_views.report(summary, limit, caller.trusted))

    async def begin_turn(self, request: web.Request, caller: Caller) -> web.Response:
        ttl_s = _ttl_s(await bodies.read_json(request))
        return json_response(
            {"id": self._backend.begin_turn(_name(request), ttl_s), "ttl_s": ttl_s}
        )

    async def renew_turn(self, request: web.Request, caller: Caller) -> web.Response:
        id, ttl_s = request.match_info["id"], _ttl_s(await bodies.read_json(request))
        if not self._backend.renew_turn(_name(request), id, ttl_s):
            raise _no_such_turn(id)
        return json_response({"id": id, "ttl_s": ttl_s})

    async def end_turn(self, request: web.Request, caller: Caller) -> web.Response:
        id = request.match_info["id"]
        if not self._backend.end_turn(_name(request), id):
            raise _no_such_turn(id)
        return json_response({"id": id})

    async def report_reply(self, request: web.Request, caller: Caller) -> web.Response:
        # Read first, or all the reports that are still arriving would be let in together.
        name, body = _name(request), await bodies.read(request)
        with self._report_limit.charged_to(name):
            cause = self._backend.report(name, bodies.report(bodies.parse_json(body)))
        return json_response({"outcome": "unavailable" if cause else "ok", "cause": cause})

    async def proxy(self, request: web.Request, caller: Caller) -> web.Response:
        message = bodies.proxy_message(await bodies.read_json(request))
        updates = message.targets
        answers = {name: self._backend.proxy_update(name, each) for name, each in updates.items()}
        known = {name: each for name, each in answers.items() if each}
        answer = proxy_protocol.DaemonAnswer(known, self._backend.proxy_config(message))
        return json_response(proxy_protocol.encode(answer))

    async def pause(self, request: web.Request, caller: Caller) -> web.Response:
        body = bodies.only_keys(await bodies.read_json(request), "for", "mute")
        for_s = bodies.seconds("for", body.get("for"), default_s=PAUSE_DEFAULT_S, max_s=PAUSE_MAX_S)
        await self._backend.pause(_name(request), for_s, mute=bodies.flag(body, "mute"))
        return await self._changed(request)

    async def resume(self, request: web.Request, caller: Caller) -> web.Response:
        refill = bodies.flag(await bodies.read_json(request), "refill")
        await self._backend.resume(_name(request), refill=refill)
        return await self._changed(request)

    async def probe(self, request: web.Request, caller: Caller) -> web.Response:
        self._backend.probe(_name(request))
        return await self._changed(request)

    async def rebaseline(self, request: web.Request, caller: Caller) -> web.Response:
        await self._backend.rebaseline(_name(request))
        return await self._changed(request)

    async def begin_drill(self, request: web.Request, caller: Caller) -> web.Response:
        body = bodies.only_keys(await bodies.read_json(request), "dry_run")
        dry_run = bodies.flag(body, "dry_run")
        return json_response(
            views.drill(self._backend.begin_drill(_name(request), dry_run=dry_run))
        )

    async def drill(self, request: web.Request, caller: Caller) -> web.Response:
        call_off = request.method == "DELETE"
        return json_response(views.drill(self._backend.drill(_name(request), call_off=call_off)))

    async def reload(self, request: web.Request, caller: Caller) -> web.Response:
        try:
            await self._backend.reload()
        finally:
            self._expire_status()
        return json_response(views.reloaded(await self._backend.snapshot()))

    async def _changed(self, request: web.Request) -> web.Response:
        self._expire_status()
        return json_response(_target(self._backend.target(_name(request)), Caller(True, True)))

    def _expire_status(self) -> None:
        """Drop the cached `/status`, so that the next one shows an action's effect."""
        for view in self._status.values():
            view.expire()


def _name(request: web.Request) -> str:
    return request.match_info["name"]


def _ttl_s(body: Json) -> float:
    ttl = bodies.only_keys(body, "ttl").get("ttl")
    return bodies.seconds("ttl", ttl, default_s=TURN_DEFAULT_S, max_s=TURN_MAX_S)


def _no_such_turn(id: str) -> Rejected:
    return Rejected(404, f"turn {quote(id)} has ended or expired")


@cache
def _page_file(name: str) -> bytes:
    return (_STATIC / name).read_bytes()


def _target(status: TargetStatus, caller: Caller) -> Json:
    return views.target(status, caller.trusted, has_token=caller.has_token)


def _render_status(snapshot: Snapshot, caller: Caller) -> Iterator[bytes]:
    overview = views.overview(snapshot, caller.trusted) | views.hidden(caller)
    yield encode(overview).removesuffix(b"}") + b',"targets":{'
    for index, (name, status) in enumerate(snapshot.targets.items()):
        yield b"," * bool(index) + encode(name) + b":" + encode(_target(status, caller))
    yield b"}}\n"


def _render_metrics(snapshot: Snapshot) -> Iterable[bytes]:
    from probed.web import metrics  # a daemon that nobody scrapes never loads prometheus_client

    return metrics.render(snapshot)


@dataclass(slots=True)
class _Allowance:
    at: float
    left_s: float = REPORT_BURST_S

    def refill(self, now: float, share: float) -> None:
        self.left_s = min(REPORT_BURST_S, self.left_s + (now - self.at) * share)
        self.at = now


class ReportLimit:
    """Caps the time spent judging reports, so that probes and restarts always run.

    A report is charged afterwards for the time that it took. Any target may use spare time. Once
    there is none, only targets that are within an equal part of the share may go on.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._all = _Allowance(clock())
        self._targets: OrderedDict[str, _Allowance] = OrderedDict()  # longest quiet first

    @contextmanager
    def charged_to(self, target: str) -> Iterator[None]:
        """Charge the block's time to a target, or raise Rejected. The block must not await."""
        now = self._clock()
        self._all.refill(now, REPORT_SHARE)
        own = self._allowance(target, now)
        if self._all.left_s <= (-REPORT_BURST_S if own.left_s > 0 else 0):
            raise Rejected(
                429,
                f"too many reports: judging them may take {REPORT_SHARE:.0%} of probed's time",
                retry_after_s=max(1, math.ceil(-self._all.left_s / REPORT_SHARE)),
            )
        self._targets[target] = own
        try:
            yield
        finally:
            cost_s = self._clock() - now
            self._all.left_s -= cost_s
            # Cap its debt, so that using spare time does not count against it for long.
            own.left_s = max(own.left_s - cost_s, -max(cost_s, REPORT_BURST_S))

    def _allowance(self, target: str, now: float) -> _Allowance:
        while self._targets and now - next(iter(self._targets.values())).at > REPORT_ACTIVE_S:
            self._targets.popitem(last=False)
        if (own := self._targets.get(target)) is None:
            return _Allowance(now)
        own.refill(now, REPORT_SHARE / len(self._targets))
        self._targets.move_to_end(target)
        return own
