"""`probed check --healthcheck`: whether a container's engine should call the server healthy.

A single probe cannot wait out a deadline, so a silent server is busy only if it is seen to work.
"""

import asyncio
import time
from collections.abc import Mapping

from probed.activity.samples import WorkSample, counters_rose, reply_streams
from probed.config import Target
from probed.model.causes import SILENCE, Cause, Fault
from probed.model.probes import ProbeResult, Signs
from probed.model.servers import Residence
from probed.servers.recognise import connect
from probed.transport import Transport

HEALTHY, UNHEALTHY = range(2)  # Docker reserves 2
WATCH_S, SAMPLE_S = 3.0, 0.5


async def is_healthy(
    target: Target, results: Mapping[str, ProbeResult], transport: Transport
) -> bool:
    """Takes at most WATCH_S for each model."""
    for model, result in results.items():
        if result.cause is None:
            passed = result.fatal_warning is None  # one that `restart_on` names
        elif result.cause not in {*SILENCE, Cause.OVERLOADED}:
            passed = False
        elif result.signs is not Signs.NONE:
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
    from probed.host import sockets

    samples = []
    for _ in range(int(WATCH_S / SAMPLE_S)):
        if not (flows := await asyncio.to_thread(sockets.flows, url)):
            return False
        counts = {key: (flow.sent, flow.received) for key, flow in flows.items()}
        samples.append(WorkSample(at=time.monotonic(), flows=counts))
        if reply_streams(samples):
            return True
        await asyncio.sleep(SAMPLE_S)
    return False
