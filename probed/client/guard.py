"""The application's handle on one target."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal

from probed.client.link import Link
from probed.client.replies import CALLERS_BUGS, CallOutput, Result
from probed.client.sampling import loosen
from probed.client.streams import AsyncStream, Stream
from probed.client.target import TargetApi
from probed.client.turn import Turn
from probed.model.causes import Cause

_CURABLE_BY_SAMPLING = frozenset({Cause.LOOP, Cause.CHAR_RUN})


class Probed:
    """Safe to share between threads and tasks. It holds nothing that needs closing.

    `timeout` bounds each wait for probed, in seconds. `retries` is the budget of extra calls after
    a loop. `fail_fast` skips the call while probed knows the target to be unhealthy.
    """

    def __init__(
        self,
        target: str,
        *,
        url: str = "http://127.0.0.1:9741",
        token: str | None = None,
        timeout: float = 0.25,
        retries: int = 2,
        fail_fast: bool = True,
        profile: Literal["prose", "code"] | None = None,
    ) -> None:
        if profile not in (None, "prose", "code"):
            raise ValueError('profile must be "prose" or "code"')
        self._link = Link(url, token, timeout)
        self._target = TargetApi(self._link, target, profile, fail_fast)
        self._retries = retries

    def turn(self, ttl: float = 60) -> Turn:
        """Hold back restarts in a `with` or `async with` block, or `ttl` seconds past a crash."""
        return Turn(self._link, self._target.turns_path, ttl)

    def call(self, chat: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Result:
        """`chat(*args, **kwargs)`, judged and reported, and retried if it loops."""
        target = self._target
        if refused := target.refusal(kwargs):
            return refused
        for attempt in count(1):
            output = CallOutput(target.profile)
            try:
                output.add(chat(*args, **kwargs))
            except CALLERS_BUGS:
                raise
            except Exception as error:
                output.error = error
            result = target.report(output, kwargs)
            if not self._retry(result, attempt):
                break
            kwargs = loosen(chat, kwargs)
        return replace(result, attempts=attempt)

    async def acall(
        self, chat: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any
    ) -> Result:
        """`call`, for an async chat function."""
        target = self._target
        if refused := await target.arefusal(kwargs):
            return refused
        for attempt in count(1):
            output = CallOutput(target.profile)
            try:
                output.add(await chat(*args, **kwargs))
            except CALLERS_BUGS:
                raise
            except Exception as error:
                output.error = error
            result = await target.areport(output, kwargs)
            if not self._retry(result, attempt):
                break
            kwargs = loosen(chat, kwargs)
        return replace(result, attempts=attempt)

    def stream(self, chat: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Stream:
        """The chunks of `chat(*args, **kwargs)`, cut short if they loop."""
        return Stream(self._target, partial(chat, *args, **kwargs), kwargs)

    def astream(self, chat: Callable[..., Any], /, *args: Any, **kwargs: Any) -> AsyncStream:
        """`stream`, for an async chat function."""
        return AsyncStream(self._target, partial(chat, *args, **kwargs), kwargs)

    def report(self, reply: Any, /, **request: Any) -> Result:
        """Judge and report a reply, or an exception, from a call that the application made."""
        return self._target.report(self._output(reply), request)

    async def areport(self, reply: Any, /, **request: Any) -> Result:
        """`report`, without blocking the event loop."""
        return await self._target.areport(self._output(reply), request)

    def _retry(self, result: Result, attempt: int) -> bool:
        return result.cause in _CURABLE_BY_SAMPLING and attempt <= self._retries

    def _output(self, reply: Any) -> CallOutput:
        output = CallOutput(self._target.profile)
        if isinstance(reply, Exception):
            output.error = reply
        else:
            output.add(reply)
        return output
