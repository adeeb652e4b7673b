"""The few calls of etcd's JSON gateway that a semaphore needs."""

import asyncio
import base64
import ssl
from dataclasses import dataclass

from probed.config import Fleet, SecretError, read_secret
from probed.model import Json
from probed.model.causes import Fault
from probed.text import keep_secret, quote
from probed.transport import LocalError, Transport, tls_context

REQUEST_TIMEOUT_S = 1.5
KEYS_MAX = 1000

# The token has expired, or predates a change of roles.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "revision in header is old")


class EtcdError(Exception):
    """etcd cannot be reached, or refuses us."""


@dataclass(frozen=True, slots=True)
class KeyValue:
    value: str
    lease: str
    revision: str


class Etcd:
    """Every call raises EtcdError once each endpoint has failed."""

    def __init__(self, settings: Fleet) -> None:
        self._settings = settings
        self._transport = Transport()
        # In the order to try them: one that fails moves to the end.
        self._endpoints = [url.rstrip("/") for url in settings.endpoints]
        self._token: str | None = None
        self._tls: ssl.SSLContext | None = None

    async def close(self) -> None:
        await self._transport.close()

    async def entries(self, prefix: str) -> dict[str, KeyValue]:
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        query = {"key": _encode(prefix), "range_end": _encode(end), "limit": KEYS_MAX}
        reply = await self._call("kv/range", query)
        try:
            return {
                _decode(kv["key"]): KeyValue(
                    _decode(kv.get("value", "")), kv.get("lease", ""), kv["mod_revision"]
                )
                for kv in reply.get("kvs", ())
            }
        except (KeyError, TypeError, ValueError):
            raise EtcdError("the list of keys is malformed") from None

    async def put_if_unchanged(
        self, key: str, value: str, lease: str, seen: KeyValue | None
    ) -> bool:
        """Write only if the key is still as it was `seen`; None means absent."""
        revision = seen.revision if seen else "0"
        unchanged = {"target": "MOD", "result": "EQUAL", "mod_revision": revision}
        put = {"key": _encode(key), "value": _encode(value), "lease": lease}
        body = {"compare": [{"key": _encode(key), **unchanged}], "success": [{"request_put": put}]}
        return bool((await self._call("kv/txn", body)).get("succeeded"))

    async def check_writable(self, key: str) -> None:
        """Test write permission with a compare that always fails, since etcd checks it first."""
        await self.put_if_unchanged(key, "", "0", KeyValue("", "0", revision="-1"))

    async def grant(self, ttl_s: int) -> str:
        if lease := (await self._call("lease/grant", {"TTL": ttl_s})).get("ID"):
            return str(lease)
        raise EtcdError("no lease was granted")

    async def renew(self, lease: str) -> bool:
        """Renew a lease. Returns False if it has already expired."""
        result = (await self._call("lease/keepalive", {"ID": lease})).get("result")
        return isinstance(result, dict) and result.get("TTL", "0") != "0"

    async def revoke(self, lease: str) -> None:
        await self._call("kv/lease/revoke", {"ID": lease})

    async def _call(self, route: str, body: Json) -> Json:
        errors = []
        for endpoint in list(self._endpoints):
            answered = False
            try:
                reply = await self._call_as_user(endpoint, route, body)
                answered = True
                return reply
            except (Fault, LocalError, SecretError, EtcdError) as error:
                errors.append(str(error))
                self._tls = None  # certificates may have been renewed
            finally:
                # In `finally`, so that a call cancelled by a timeout also moves on to the next.
                if not answered:
                    self._endpoints.remove(endpoint)
                    self._endpoints.append(endpoint)
        raise EtcdError("; ".join(dict.fromkeys(errors)))

    async def _call_as_user(self, endpoint: str, route: str, body: Json) -> Json:
        settings = self._settings
        if not settings.username:
            return await self._post(endpoint, route, body, None)
        if self._token:
            try:
                return await self._post(endpoint, route, body, self._token)
            except EtcdError as error:
                if not any(sign in str(error) for sign in _STALE_TOKEN):
                    raise
        password = read_secret(settings.password_env, settings.password_file)
        login = {"name": settings.username, "password": password or ""}
        reply = await self._post(endpoint, "auth/authenticate", login, None)
        self._token = keep_secret(str(reply.get("token", "")))
        return await self._post(endpoint, route, body, self._token)

    async def _post(self, endpoint: str, route: str, body: Json, token: str | None) -> Json:
        settings = self._settings
        if self._tls is None and endpoint.startswith("https:"):
            self._tls = await asyncio.to_thread(
                tls_context, settings.ca_file, settings.cert_file, settings.key_file
            )
        response = await self._transport.fetch(
            "POST",
            f"{endpoint}/v3/{route}",
            timeout_s=REQUEST_TIMEOUT_S,
            headers={"Authorization": token} if token else None,
            json=body,
            tls=self._tls,
        )
        try:
            reply = response.json()
        except Fault:
            reply = None
        if not isinstance(reply, dict):
            raise EtcdError(f"HTTP {response.status}: {quote(response.text.strip(), 120)}")
        # A streaming call, such as a renewal, reports its failure under HTTP 200.
        if error := reply.get("error") or reply.get("message"):
            message = error.get("message") if isinstance(error, dict) else error
            raise EtcdError(quote(str(message), 120))
        if response.status != 200 or not {"header", "result"} & reply.keys():
            raise EtcdError(f"HTTP {response.status}, but not from etcd's v3 gateway")
        return reply


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decode(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")
