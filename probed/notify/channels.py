"""How an alert reaches each type of receiver. One try each; `outbox` does the retrying."""

import ipaddress
import time
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from probed.config import Receiver, SecretError, read_secret
from probed.model import Json
from probed.model.causes import Fault
from probed.notify import alertmanager, apprise_extra
from probed.notify.alert import Alert
from probed.notify.errors import Undelivered
from probed.text import keep_secret, rfc3339
from probed.transport import LocalError, Response, Transport

TIMEOUT_S = 10.0
SECRET_PART_MIN_CHARS = 16  # shorter parts of a URL are words such as "services"

_PLAIN_IN_QUERY = "/?:@!$'()*,"  # as aiohttp sends them, so that redaction knows that spelling
_TRY_AGAIN = frozenset({408, 425, 429})


class Channel:
    """One receiver. Its methods raise Undelivered."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._direct = Transport()
        self._proxied = Transport(use_proxy=True)
        self._heard_since: float | None = None  # Alertmanager has taken every post since then

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()

    async def send(self, alert: Alert) -> None:
        match self.receiver.type:
            case "gotify":
                await self._request("POST", "/message", gotify_body(alert))
            case "webhook":
                await self._request("POST", "", webhook_body(alert))
            case "alertmanager":
                await self.assert_firing([alert])
            case "apprise":
                await apprise_extra.send(self._url(), alert)
            case "heartbeat":
                await self.ping()

    async def assert_firing(self, alerts: Iterable[Alert]) -> None:
        now, interval = time.time(), self.receiver.interval
        since = self._heard_since or now
        body = [each for a in alerts for each in alertmanager.entries(a, now, interval, since)]
        if body:
            self._heard_since = None
            await self._request("POST", "/api/v2/alerts", body)
            self._heard_since = since

    async def ping(self) -> None:
        await self._request("GET", "", None)

    async def check(self) -> None:
        """As much as can be known without disturbing anyone: secrets, and that the host answers."""
        url = self._url()
        if self.receiver.type == "apprise":
            await apprise_extra.check(url)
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
            spelled = keep_secret(quote(token, safe=_PLAIN_IN_QUERY))
            url = url._replace(query=f"{url.query}&token={spelled}".lstrip("&"))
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
    """The body is never quoted, since receivers echo URLs and tokens."""
    status = response.status
    if 200 <= status < 300:
        return
    if status >= 500 or status in _TRY_AGAIN:
        wait = response.headers.get("Retry-After", "")
        wait_s = float(wait) if wait.isdecimal() else 0
        raise Undelivered(f"HTTP {status}", answered=status >= 500 and not wait_s, wait_s=wait_s)
    hint = "check the token" if status in {401, 403} else "check the URL"
    raise Undelivered(f"HTTP {status}; {hint}", refused=True)
