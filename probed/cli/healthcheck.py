"""`probed check --healthcheck`: whether a container's engine should call the server healthy.

A single probe cannot wait out a deadline, so a silent server is busy only if it is seen to work.
Nor can it wait out a queue, and to hang up may harm a user, so a busy server is not probed.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from probed.activity.samples import Flows, WorkSample, counters_jump, counters_rose, reply_streams
from probed.config import Target
from probed.model.causes import SILENCE, Cause, Fault
from probed.model.probes import ProbeResult, Signs, Skip
from probed.model.servers import Model, Residence
from probed.servers.base import Server
from probed.servers.recognise import connect
from probed.transport import Transport

HEALTHY, UNHEALTHY = range(2)  # Docker reserves 2
WATCH_S, SAMPLE_S = 3.0, 0.5


def read_flows(url: str) -> Flows | None:
    from probed.host import sockets

    return sockets.flows(url)


async def skip_if_busy(
    target: Target, transport: Transport
) -> tuple[str, dict[str, ProbeResult]] | None:
    """The kind of server and its result, if a probe might have to wait behind other clients."""
    with suppress(TimeoutError, Fault):  # the probe reports those
        async with asyncio.timeout(2 * WATCH_S):
            server = await connect(target, transport, WATCH_S)
            survey = await server.survey(WATCH_S)
            # With several models, the work of one must not excuse another.
            if len(survey.models) != 1 or survey.others:
                return None
            [model] = survey.models
            if model.residence is Residence.READY and await _crowded(server, model, target.url):
                why = "busy with other clients, and a probe would have to wait"
                skipped = ProbeResult(model=model.name, skip=Skip.IN_USE, detail=why)
                return server.kind, {model.name: skipped}
    return None


async def _crowded(server: Server, model: Model, url: str) -> bool:
    samples: list[WorkSample] = []
    for _ in range(int(WATCH_S / SAMPLE_S)):
        if (engine := await server.progress(model, WATCH_S)) is None:
            return not samples and await _streams_to_others(url)
        # llama.cpp has a few slots. Other engines take a probe into their next step, unless they
        # have a queue.
        has_slots = engine.per_batch and not engine.between_steps
        if not (engine.waiting or (has_slots and (engine.running or 0) >= (server.slots or 1))):
            return False
        samples.append(WorkSample(at=time.monotonic(), progress=engine))
        if samples[2:] and counters_rose(samples[0], samples[-1]):
            return not counters_jump(samples)
        await asyncio.sleep(SAMPLE_S)
    return False


async def is_healthy(
    target: Target, results: Mapping[str, ProbeResult], transport: Transport
) -> bool:
    """Takes at most WATCH_S for each model."""
    for model, result in results.items():
        if result.cause is None:
            passed = result.fatal_warning is None  # one that `restart_on` names
        elif result.cause not in {*SILENCE, Cause.OVERLOADED}:
            passed = False
        elif result.signs not in {Signs.NONE, Signs.CONNECTED, Signs.INDIRECT}:
            passed = result.signs in {Signs.COUNTERS, Signs.IDLE}  # idle: a rate limit
        elif result.cause is Cause.OVERLOADED:
            passed = not await _queue_stands_still(target, model, transport)
        else:
            # Ollama has no counters. With several models, connections do not tell which one works.
            passed = len(results) == 1 and await _streams_to_others(target.url)
        if not passed:
            return False
    return True


async def _queue_stands_still(target: Target, name: str, transport: Transport) -> bool:
    """A hung engine fills its queue, and then says that it is busy."""
    samples: list[WorkSample] = []
    try:
        async with asyncio.timeout(WATCH_S):
            server = await connect(target, transport, WATCH_S)
            models = (await server.survey(WATCH_S)).models
            # Reading a sleeping model's counters may wake it.
            model = next(
                (m for m in models if m.name == name and m.residence is Residence.READY), None
            )
            while model and (progress := await server.progress(model, WATCH_S)):
                samples.append(WorkSample(at=time.monotonic(), progress=progress))
                if counters_rose(samples[0], samples[-1]):
                    break
                await asyncio.sleep(SAMPLE_S)
    except (TimeoutError, Fault):
        idle = samples and samples[-1].progress and samples[-1].progress.running == 0
        return len(samples) != 1 and not idle
    return False


async def _streams_to_others(url: str) -> bool:
    samples = []
    for _ in range(int(WATCH_S / SAMPLE_S)):
        if not (flows := await asyncio.to_thread(read_flows, url)):
            return False
        samples.append(WorkSample(at=time.monotonic(), flows=flows))
        if reply_streams(samples):
            return True
        await asyncio.sleep(SAMPLE_S)
    return False
