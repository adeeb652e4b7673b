"""Streams that stop as soon as they loop."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Self

from probed.client.replies import CALLERS_BUGS, CallOutput, Result
from probed.client.target import TargetApi
from probed.model import Json


class _Guarded:
    """What the sync and the async stream share: everything but the waiting."""

    def __init__(self, target: TargetApi, start: Callable[[], Any], kwargs: Json) -> None:
        self.result: Result | None = None  # None until the end, and if the caller leaves early
        self._target = target
        self._start = start
        self._kwargs = kwargs
        self._output = CallOutput(target.profile, streamed=True)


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
        if refused := self._target.refusal(self._kwargs):
            self.result = refused
            return
        upstream = None
        try:
            upstream = self._start()
            for chunk in upstream:
                if not self._output.add(chunk):
                    break
                yield chunk
        except CALLERS_BUGS:
            raise
        except Exception as error:
            self._output.error = error
        finally:
            _close(upstream)
        self.result = self._target.report(self._output, self._kwargs)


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
        if refused := await self._target.arefusal(self._kwargs):
            self.result = refused
            return
        upstream = None
        try:
            upstream = await _awaited(self._start())
            async for chunk in upstream:
                if not self._output.add(chunk):
                    break
                yield chunk
        except CALLERS_BUGS:
            raise
        except Exception as error:
            self._output.error = error
        finally:
            await _awaited(_close(upstream))
        self.result = await self._target.areport(self._output, self._kwargs)


def _close(upstream: Any) -> Any:
    """Close the chat function's stream. Hanging up is what makes the server stop generating."""
    close = getattr(upstream, "aclose", None) or getattr(upstream, "close", None)
    return close() if close else None


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
