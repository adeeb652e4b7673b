"""Streams that stop as soon as they loop."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Self

from probed.client.errors import CALLERS_BUGS
from probed.client.link import Link
from probed.client.replies import ReplyBuilder, Result
from probed.client.target import TargetRequests, refusal
from probed.model import Json


class _Guarded:
    """What the sync and the async stream share: everything but the waiting."""

    def __init__(
        self, link: Link, target: TargetRequests, start: Callable[[], Any], kwargs: Json
    ) -> None:
        self.result: Result | None = None  # None until the end, and if the caller leaves early
        self._link = link
        self._target = target
        self._start = start
        self._kwargs = kwargs
        self._builder = ReplyBuilder(target.profile, streamed=True)


class Stream(_Guarded):
    """Yields the chat function's own chunks. Afterwards, `result` says whether to trust them."""

    _running: Generator[Any, None, None] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._running = self._running or self._run()
        return next(self._running)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._running:
            self._running.close()

    def _run(self) -> Generator[Any, None, None]:
        link, target, kwargs = self._link, self._target, self._kwargs
        if target.fail_fast and (refused := refusal(link.ask(target.status()), kwargs)):
            self.result = refused
            return
        upstream = None
        try:
            upstream = self._start()
            for chunk in upstream:
                if not self._builder.add(chunk):
                    break
                yield chunk
        except CALLERS_BUGS:
            raise
        except Exception as error:
            self._builder.error = error
        finally:
            _close(upstream)
        whole = self._builder.build()
        self.result = whole.result(link.ask(target.report(whole, kwargs)), target.profile)


class AsyncStream(_Guarded):
    """`Stream`, for `async with` and `async for`."""

    _running: AsyncGenerator[Any, None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._running = self._running or self._run()
        return await anext(self._running)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._running:
            await self._running.aclose()

    async def _run(self) -> AsyncGenerator[Any, None]:
        link, target, kwargs = self._link, self._target, self._kwargs
        if target.fail_fast and (refused := refusal(await link.ask_async(target.status()), kwargs)):
            self.result = refused
            return
        upstream = None
        try:
            upstream = await _awaited(self._start())
            async for chunk in upstream:
                if not self._builder.add(chunk):
                    break
                yield chunk
        except CALLERS_BUGS:
            raise
        except Exception as error:
            self._builder.error = error
        finally:
            await _awaited(_close(upstream))
        whole = self._builder.build()
        answer = await link.ask_async(target.report(whole, kwargs))
        self.result = whole.result(answer, target.profile)


def _close(upstream: Any) -> Any:
    """Hanging up is what makes the server stop generating."""
    close = getattr(upstream, "aclose", None) or getattr(upstream, "close", None)
    return close() if close else None


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
