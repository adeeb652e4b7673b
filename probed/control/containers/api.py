"""Requests to a container engine's socket, bounded in time and bytes."""

import asyncio
import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from probed.control.containers.paths import find_socket
from probed.model.causes import Fault
from probed.text import duration, quote, scrub
from probed.transport import Response, StreamingResponse, parse_json

ANSWER_WAIT_S = 5.0
BODY_MAX_BYTES = 4 << 20

NO_PERMISSION = "probed has no permission to use"
_START_IT = (
    "start Docker, or run `systemctl enable --now podman.socket`, or correct `container_socket`"
)


class EngineError(Exception):
    """A request that failed, as `cause; fix`. Unless it is `EngineSilent`, it had no effect."""


class EngineSilent(EngineError):
    """The request was sent, and may or may not have been carried out."""


class EngineRefused(EngineError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the container engine answered {status}: {message}")
        self.status = status


class EngineApi:
    """Each request has a connection of its own, so an engine may restart between any two."""

    def __init__(self, socket: str | None) -> None:
        self.path: Path | None = find_socket(socket)
        self.is_podman = False  # by its last answer
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def json(
        self, route: str, query: Mapping[str, str] | None = None, timeout_s: float = ANSWER_WAIT_S
    ) -> Any:
        return self.parse(await self.request("GET", route, query, timeout_s))

    def parse(self, body: bytes) -> Any:
        try:
            return parse_json(body)
        except Fault:
            raise self.not_an_engine() from None

    def not_an_engine(self) -> EngineError:
        return EngineError(f"{self.path} does not speak the Docker API; correct `container_socket`")

    async def request(
        self,
        method: str,
        route: str,
        query: Mapping[str, str] | None = None,
        timeout_s: float = ANSWER_WAIT_S,
    ) -> bytes:
        """The route has no version, because each engine refuses other ones."""
        session, url = self._open(), f"http://localhost{route}"
        try:
            async with (
                asyncio.timeout(timeout_s),
                session.request(method, url, params=query, allow_redirects=False) as answer,
            ):
                response = await StreamingResponse(answer, BODY_MAX_BYTES).whole()
        except aiohttp.ClientConnectorError as error:
            raise EngineError(self._cannot_connect(error.os_error)) from None
        except TimeoutError:
            raise self._silent(f"gave no answer in {duration(timeout_s)}") from None
        except Fault as fault:
            raise self._silent(f"gave an unusable answer ({fault.detail})") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            raise self._silent("broke off its answer") from None
        self.is_podman = "Libpod-Api-Version" in response.headers
        if response.status >= 300:
            raise self._refused(response)
        return response.body

    def _open(self) -> aiohttp.ClientSession:
        self.path = self.path or find_socket(None)  # the engine may start after probed
        if self.path is None:
            raise EngineError(f"found no Docker or Podman socket that probed may see; {_START_IT}")
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(str(self.path), force_close=True, limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
            )
        return self._session

    def _cannot_connect(self, error: OSError) -> str:
        if error.errno in {errno.EACCES, errno.EPERM}:
            return (
                f"{NO_PERMISSION} {self.path}; run `sudo probed install` again, "
                "or let its user join the socket's group, which is as good as root"
            )
        if error.errno == errno.ENOENT:
            return f"there is no socket at {self.path}; {_START_IT}"
        return f"cannot connect to {self.path} ({error.strerror or error}); {_START_IT}"

    def _silent(self, what: str) -> EngineSilent:
        return EngineSilent(f"the container engine at {self.path} {what}; see the engine's log")

    def _refused(self, response: Response) -> EngineError:
        try:
            message = str(response.json()["message"])
        except (Fault, KeyError, TypeError):
            if response.status == 404:  # which must not read as a missing container
                return self.not_an_engine()
            message = response.text
        return EngineRefused(response.status, quote(scrub(message[:2000].strip()), 300))
