"""What befalls a box: faults, operators, and steps of the clock. Each call is one of them."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from probed.web.backend import Declined
from tests.simulation.scenario import DAY, HOUR, MINUTE
from tests.simulation.servers import STUCK, Fault

BLIP_GAP = 25  # greetings for each target; any closer, and blips would be flakiness
ENDLESS_S = 3 * HOUR
DRILL_POLL_S = 2


async def fault(world, service, users, rng):
    scenario, now = world.scenario, time.monotonic()
    kinds = [kind for kind in scenario.faults if kind in service.kind.faults]
    if not service.counters:
        kinds = [kind for kind in kinds if kind != "wedged"]  # only they tell it from a full queue
    if not service.has_unit:
        kinds = [kind for kind in kinds if kind != "exit"]
    kind = rng.choice([kind for kind in kinds if service.has_unit or kind != "crash_loop"])
    if not service.calm:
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
    if kind in {"dead", "exit", "crash_loop"}:
        service.strike(Fault(kind, time.monotonic()))
    elif loaded := list(service.server.loaded()):
        model = rng.choice(loaded)
        service.strike(Fault(kind, time.monotonic(), None if kind in STUCK else model))
        await users.ask(model, 10, patience_s=20)


async def stop(service, rng):
    # Without a unit, probed learns of a start only by having seen the stop.
    seen_s = 2 * (service.settings.interval + service.settings.timeout) + 2 * MINUTE
    how = rng.choice(service.world.scenario.stops)
    for_s = rng.choice([1 if service.has_unit else seen_s, HOUR])
    if how == "freeze" and service.has_unit and service.calm:
        service.note(how)
        await service.freeze(for_s)
        return
    service.stop_failed = how == "failed stop" and service.control == "unit"
    service.note(how if service.stop_failed else "stop")
    await service.stop()
    if service.stop_failed:
        await asyncio.sleep(seen_s)
        service.world.probed.crash()
    await asyncio.sleep(for_s)
    service.start()


async def restart(service, rng):
    if service.calm and service.server.greeted:
        service.note("restart by hand")
        await service.restart_by_hand()
        # Any closer, and they would be flakiness.
        await asyncio.sleep(BLIP_GAP * service.settings.interval)


async def idle_exit(service, rng):
    """Behind a socket. A server goes by its users, and a proxy by any connection."""
    if not service.calm:
        return
    now, front, idle_s = time.monotonic(), service.front, 3 * service.settings.interval
    unused = now > max(service.ready, service.server.engine.connected_at()) + idle_s
    if unused and now > front.asked_at + (idle_s if front.forwards else 5):
        service.note("idle exit")
        await service.stop()


async def pause(world, service, rng):
    if not (daemon := world.probed.daemon):
        return
    target, for_s = rng.choice(service.targets).name, rng.choice([20 * MINUTE, 2 * HOUR])
    service.note("pause", f"{for_s}s")
    service.referee.paused_until = time.monotonic() + for_s
    await daemon.pause(target, for_s)
    if rng.random() < world.scenario.renamed_share:
        target = await _rename(world, service, target)
    await asyncio.sleep(for_s / 2)
    if rng.random() < 0.5 and (daemon := world.probed.daemon):
        service.note("resume")
        service.referee.resumed()
        await daemon.resume(target)
    await asyncio.sleep(for_s / 2)


async def drill(world, service, rng):
    """An operator runs `probed drill` and watches it to its end. Some call it off."""
    daemon, target = world.probed.daemon, rng.choice(service.targets).name
    patience_s = rng.choice([0, 5]) if rng.random() < world.scenario.called_off_share else DAY
    if daemon is None:
        return
    try:
        status = daemon.begin_drill(target, dry_run=False)
    except Declined as why:
        service.note("drill refused", why)
        return
    service.note("drill")
    watch = partial(daemon.drill, target)
    service.referee.drill_began(lambda: world.probed.daemon is daemon and watch(call_off=False))
    call_off_at = time.monotonic() + patience_s
    while status and status.running:
        if time.monotonic() >= call_off_at and not watch(call_off=True).incident:
            service.referee.drill_called_off()
        await asyncio.sleep(DRILL_POLL_S)
        status = world.probed.daemon is daemon and watch(call_off=False)
    service.referee.drill_ended(status)


async def _rename(world, service, old):
    new = f"{old}x"
    service.note("rename")
    service.targets = [replace(t, name=new) if t.name == old else t for t in service.targets]
    service.referee.renamed(old)
    await reload(world, world.rng(new))
    return new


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
    for service in world.services.values():
        service.probe_referee.clock_stepped()
