"""What befalls a box: faults, operators, and steps of the clock. Each call is one of them."""

import asyncio
import time
from dataclasses import replace

from tests.simulation.scenario import DAY, HOUR, MINUTE
from tests.simulation.servers import STUCK, Fault

BLIP_GAP = 25  # greetings for each target; any closer, and blips would be flakiness
ENDLESS_S = 3 * HOUR


async def fault(world, service, users, rng):
    scenario, now = world.scenario, time.monotonic()
    kinds = [kind for kind in scenario.faults if kind in service.kind.faults]
    kind = rng.choice([kind for kind in kinds if service.has_unit or kind != "crash_loop"])
    if service.fault or not service.up:
        return
    if kind == "blip":
        greetings, gap = service.greetings.total(), BLIP_GAP * len(service.targets)
        if not service.blip_at or greetings > service.blip_at + gap:
            service.blip_at = greetings + 1
        return
    if service.kind.on_demand:
        await _fault_on_demand(service, users, kind, rng)
        return
    incurable = kind != "flaky" and rng.random() < scenario.incurable_share
    if incurable:
        service.note("incurable")
    service.strike(Fault(kind, now, incurable_until=now + incurable * rng.uniform(2, 5) * HOUR))
    if kind == "garbage" and service.slots > 1 and rng.random() < scenario.endless_share:
        service.note("endless reply")
        world.spawn(users.ask(service.kind.names[0], ENDLESS_S, patience_s=MINUTE))


async def _fault_on_demand(service, users, kind, rng):
    """probed asks no model that nobody uses, so here a fault comes with a user's request."""
    if kind in {"dead", "crash_loop"}:
        service.strike(Fault(kind, time.monotonic()))
    elif loaded := list(service.server.loaded()):
        model = rng.choice(loaded)
        service.strike(Fault(kind, time.monotonic(), None if kind in STUCK else model))
        await users.ask(model, 10, patience_s=20)


async def stop(service, rng):
    # Without a unit, probed learns of a start only by having seen the stop.
    seen_s = 2 * (service.settings.interval + service.settings.timeout) + 2 * MINUTE
    service.note("stop")
    await service.stop()
    await asyncio.sleep(rng.choice([1 if service.has_unit else seen_s, HOUR]))
    service.start()


async def pause(world, service, rng):
    if not (daemon := world.probed.daemon):
        return
    target, for_s = rng.choice(service.targets).name, rng.choice([20 * MINUTE, 2 * HOUR])
    service.note("pause", f"{for_s}s")
    service.referee.paused_until = time.monotonic() + for_s
    await daemon.pause(target, for_s)
    await asyncio.sleep(for_s / 2)
    if rng.random() < 0.5 and (daemon := world.probed.daemon):
        service.note("resume")
        service.referee.resumed()
        await daemon.resume(target)
    await asyncio.sleep(for_s / 2)


async def reload(world, rng):
    """With a shorter interval, so that the referee's bounds still hold."""
    if daemon := world.probed.daemon:
        world.note("reload")
        targets = {
            target.name: replace(target, interval=target.interval * rng.choice([0.9, 1]))
            for service in world.services.values()
            for target in service.targets
        }
        world.probed.settings = replace(world.probed.settings, targets=targets)
        await daemon.configure(world.probed.settings)


async def crash(world, rng):
    world.probed.crash()


async def clock_step(world, rng):
    step_s = rng.choice([-1, 1]) * rng.choice([5, HOUR, 30 * DAY])
    world.note("clock step", f"{step_s}s")
    world.clock.wall_offset += step_s
