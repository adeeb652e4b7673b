"""Send one alert to one receiver: Gotify, a webhook, Alertmanager, apprise or a heartbeat URL.

Each call tries once. `outbox` does the retrying.
"""

import asyncio
import ipaddress
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from probed.config import Receiver, SecretError, read_secret
from probed.model import Json
from probed.model.causes import Fault
from probed.notify.alert import EVENTS, Alert, Kind
from probed.text import duration, keep_secret, rfc3339
from probed.transport import LocalError, Response, Transport

TIMEOUT_S = 10.0
LATE_AFTER_S = 60.0
SECRET_PART_MIN_CHARS = 16  # shorter parts of a URL are words such as "services"

_PLAIN_IN_QUERY = "/?:@!$'()*,"  # aiohttp leaves these unescaped, and redaction must match it
_TRY_AGAIN = frozenset({408, 425, 429})
# These turn away every alert until the URL or the token is corrected, so the queue must last.
_WRONG_PLACE = frozenset({*range(300, 400), 401, 403, 404, 405, 407, 410})


class Undelivered(Exception):
    """A delivery failed. The message gives the reason, and never a URL or a token."""

    def __init__(
        self,
        reason: str,
        *,
        answered: bool = False,
        refused: bool = False,
        final: bool = False,
        wait_s: float = 0,
    ) -> None:
        super().__init__(reason)
        self.answered = answered or refused  # it is up, so only this alert may be at fault
        self.refused = refused  # it says that retrying this alert is no use, but may be wrong
        self.final = final  # never retry
        self.wait_s = wait_s  # from Retry-After


class Channel:
    """One receiver. Its methods raise Undelivered."""

    def __init__(
        self, receiver: Receiver, new_transport: Callable[..., Transport] = Transport
    ) -> None:
        self.receiver = receiver
        self._direct = new_transport()
        self._proxied = new_transport(use_proxy=True)
        self._reachable_since: float | None = None  # Alertmanager has accepted every post since

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()

    async def send(self, alert: Alert) -> None:
        match self.receiver.type:
            case "gotify":
                body = gotify_body(alert) | {"message": dated_message(alert)}
                await self._request("POST", "/message", body)
            case "webhook":
                await self._request("POST", "", webhook_body(alert))
            case "alertmanager":
                await self.post_to_alertmanager([alert])
            case "apprise":
                await _apprise_send(self._url(), alert)
            case "heartbeat":
                await self.ping()

    async def post_to_alertmanager(self, alerts: Iterable[Alert]) -> None:
        now, interval = time.time(), self.receiver.interval
        since = self._reachable_since or now
        body = [each for a in alerts for each in alertmanager_entries(a, now, interval, since)]
        if body:
            self._reachable_since = None
            await self._request("POST", "/api/v2/alerts", body)
            self._reachable_since = since

    async def ping(self) -> None:
        await self._request("GET", "", None)

    async def check(self) -> None:
        """Check, without sending an alert, that the secrets can be read and the host answers."""
        url = self._url()
        if self.receiver.type == "apprise":
            await _in_thread(lambda: _apprise_service(url))
        else:
            self._token()
            await self._fetch(
                "OPTIONS", urlsplit(url)._replace(path="/", query="").geturl(), {}, None
            )

    async def _request(self, method: str, route: str, body: Any) -> None:
        url, token, headers = urlsplit(self._url()), self._token(), {}
        if route:
            url = url._replace(path=url.path.rstrip("/").removesuffix(route) + route)
        if token and self.receiver.token_in == "query":
            encoded = keep_secret(quote(token, safe=_PLAIN_IN_QUERY))
            url = url._replace(query=f"{url.query}&token={encoded}".lstrip("&"))
        elif token and self.receiver.type == "gotify":
            headers["X-Gotify-Key"] = token
        elif token:
            headers["Authorization"] = f"Bearer {token}"
        _expect_success(await self._fetch(method, url.geturl(), headers, body))

    async def _fetch(
        self, method: str, url: str, headers: Mapping[str, str], body: Any
    ) -> Response:
        transport = self._direct if is_loopback(url) else self._proxied
        try:
            return await transport.fetch(
                method, url, timeout_s=TIMEOUT_S, headers=headers, json=body
            )
        except (Fault, LocalError) as error:
            raise Undelivered(str(error)) from None

    def _url(self) -> str:
        receiver = self.receiver
        url = receiver.url or _secret(receiver.url_env, receiver.url_file) or ""
        if receiver.type == "apprise":
            return keep_secret(url)
        try:
            parts = urlsplit(url)
        except ValueError:
            raise Undelivered("the URL is not valid") from None
        if parts.scheme not in {"http", "https"} or not parts.hostname:
            raise Undelivered("the URL must start with http:// or https:// and a host")
        # A bare host is no secret, and may well be the start of a target's URL.
        if parts.path.strip("/") or parts.query or parts.username:
            keep_secret(url)
        for part in [*parts.path.split("/"), *(value for _, value in parse_qsl(parts.query))]:
            if len(part) >= SECRET_PART_MIN_CHARS:
                keep_secret(part)
        return url

    def _token(self) -> str | None:
        return _secret(self.receiver.token_env, self.receiver.token_file)


def dated_message(alert: Alert) -> str:
    """For services that show only when a message arrived."""
    if (age_s := time.time() - alert.at) < LATE_AFTER_S:
        return alert.message
    when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(alert.at))
    return f"Sent late: this is from {when} ({duration(round(age_s))} ago)\n{alert.message}"


def gotify_body(alert: Alert) -> Json:
    return {"title": alert.title, "message": alert.message, "priority": alert.kind.priority}


def webhook_body(alert: Alert) -> Json:
    return {
        "schema": 1,
        "id": alert.id,
        "kind": alert.kind,
        "severity": alert.kind.severity,
        "at": rfc3339(alert.at),
        "host": alert.host,
        "target": alert.target,
        **gotify_body(alert),
        "details": dict(alert.details),
        "resolves": sorted(alert.resolves),
        "drill": alert.drill,
    }


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


def _secret(env: str | None, file: str | None) -> str | None:
    try:
        return read_secret(env, file)
    except SecretError as error:
        raise Undelivered(str(error)) from None


def _expect_success(response: Response) -> None:
    """Raise Undelivered unless it is a 2xx. Never quote the body: it may echo a token."""
    status = response.status
    if 200 <= status < 300:
        return
    if status >= 500 or status in _TRY_AGAIN:
        wait = response.headers.get("Retry-After", "")
        wait_s = float(wait) if wait.isdecimal() else 0
        raise Undelivered(f"HTTP {status}", answered=status >= 500 and not wait_s, wait_s=wait_s)
    hint = "check the token" if status in {401, 403} else "check the URL"
    raise Undelivered(f"HTTP {status}; {hint}", answered=True, refused=status not in _WRONG_PLACE)


# Alertmanager notifies people only of what is firing when it next flushes a group, and merges
# alerts with equal labels. So an event gets its id as a label, and fires until after that flush.

NOTICED_AFTER_S = 360.0  # the default group_interval, plus a minute
FIRING_MIN_S = 300.0  # an open alert stays firing at least this long without a resend
MISSED_RESENDS = 4


def alertmanager_entries(
    alert: Alert, now: float, interval: float, reachable_since: float
) -> Iterator[Json]:
    """What to post for an alert. Lifetimes count from `now`: it may have waited in the outbox."""
    if alert.kind in EVENTS:
        yield _event_entry(alert, now)
    elif not alert.resolves:
        until = now + max(FIRING_MIN_S, MISSED_RESENDS * interval)
        yield _entry(alert, alert.kind, alert.at, until)
    else:
        for kind, began in alert.resolves.items():
            if kind not in EVENTS:
                yield _entry(alert, kind, began, alert.at)
        fired_s = alert.at - max(reachable_since, min(alert.resolves.values()))
        if fired_s < NOTICED_AFTER_S and EVENTS.isdisjoint(alert.resolves):
            yield _event_entry(alert, now)  # too brief for Alertmanager to have flushed it


def _event_entry(alert: Alert, now: float) -> Json:
    return _entry(alert, alert.kind, min(alert.at, now), now + NOTICED_AFTER_S, id=alert.id)


def _entry(alert: Alert, kind: Kind, began: float, ends: float, **labels: str) -> Json:
    """Labels are an alert's identity, so whatever can change goes in the annotations."""
    return {
        "labels": {
            "alertname": "Probed" + kind.title().replace("_", ""),
            "instance": alert.host,
            "target": alert.target,
            "severity": kind.severity,
            **({"drill": "true"} if alert.drill else {}),
            **labels,
        },
        "annotations": {"summary": alert.title, "description": alert.message},
        "startsAt": rfc3339(min(began, ends)),
        "endsAt": rfc3339(ends),
    }


# apprise is optional, slow to import and blocking.

APPRISE_TIMEOUT_S = 60.0

_APPRISE_TYPES = {"critical": "failure", "warning": "warning", "info": "info"}


async def _apprise_send(url: str, alert: Alert) -> None:
    def deliver() -> None:
        if not _apprise_service(url).notify(
            title=alert.title,
            body=dated_message(alert),
            notify_type=_APPRISE_TYPES[alert.kind.severity],
            body_format="text",  # so that apprise escapes it for services that take HTML
        ):
            raise Undelivered(
                'apprise could not deliver; to learn why, see "Apprise" in docs/setup.md',
                answered=True,
            )

    await _in_thread(deliver)


def _apprise_service(url: str) -> Any:
    # These log URLs, and with them tokens.
    for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.handlers = [logging.NullHandler()]
    try:
        import apprise
    except ImportError:
        raise Undelivered(
            "apprise is not installed; add it to probed's Python, as with "
            "`pipx inject probed apprise` or `sudo /opt/probed/bin/pip install apprise`"
        ) from None
    service = apprise.Apprise()
    if not service.add(url):
        raise Undelivered("apprise does not know this kind of URL, or a part of it is missing")
    return service


async def _in_thread(work: Callable[[], object]) -> None:
    """Run in a daemon thread. One that hung in asyncio's pool would block DNS lookups and exit."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Undelivered as error:
            done.set_exception(error)
        except Exception as error:  # its message may contain the URL
            done.set_exception(Undelivered(f"apprise failed with {type(error).__name__}"))
        else:
            done.set_result(None)

    threading.Thread(target=run, name="apprise", daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(done), APPRISE_TIMEOUT_S)
    except TimeoutError:
        raise Undelivered(f"apprise did not finish in {APPRISE_TIMEOUT_S:g}s") from None
