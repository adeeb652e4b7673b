"""Reading a server's counters, for one model or for several as one."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from probed.servers.base import Model, Progress, Server

Counters = Callable[[float], Awaitable[Progress | None]]  # takes a time-out


def counters_of(server: Server | None, models: list[Model]) -> Counters | None:
    return partial(_read, server, models) if server and models else None


async def _read(server: Server, models: list[Model], timeout_s: float) -> Progress | None:
    """If any model's cannot be read, neither can the whole."""
    each = await asyncio.gather(*(server.progress(model, timeout_s) for model in models))
    read = {model.name: found for model, found in zip(models, each, strict=True) if found}
    if len(read) < len(models):
        return None
    running = [found.running for found in read.values()]
    return Progress(
        {f"{name}/{key}": n for name, found in read.items() for key, n in found.counters.items()},
        running=None if None in running else sum(filter(None, running)),
        waiting=sum(found.waiting for found in read.values()),
    )
