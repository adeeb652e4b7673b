"""People who use a server: they stream or not, wait, give up and try again."""

import asyncio
import itertools
import time
from contextlib import contextmanager, suppress

from probed.model.traffic import Report
from tests.simulation.engine import Job
from tests.simulation.scenario import HOUR, MINUTE, SHORT_S
from tests.simulation.servers import GARBAGE

TRIES, RETRY_S = 3, 10
QUICK_S = 0.3


class Users:
    def __init__(self, world, service):
        self._world, self._service = world, service
        self._rng = world.rng(f"users of {service.name}")
        self._connections = itertools.count()

    async def visit(self):
        """A few users come at once. Afterwards the server is left alone for a few probes."""
        service, rng = self._service, self._rng
        # Without counters, nothing tells work beyond `busy_limit` from a wedge that spins.
        longest_s = 2 * HOUR if service.counters else 0.7 * service.settings.busy_limit
        if rng.random() < self._world.scenario.starved_share:
            await self._starve(rng.uniform(0.1, 0.7) * service.settings.busy_limit)
        elif rng.random() < self._world.scenario.overlapping_share:
            await self._overlap(min(self._world.scenario.overlapping_s, longest_s))
        else:
            await self._crowd(longest_s)
        await asyncio.sleep(3 * (service.settings.interval + service.settings.timeout))

    async def chat(self, rng):
        """One short request, from a user who waits long enough to see what the proxy does."""
        model, streams = rng.choice(self._service.kind.names), rng.random() < 0.4
        began = time.monotonic()
        await self.ask(model, rng.uniform(1, 25), patience_s=10 * MINUTE, streams=streams)
        self._world.chats_s.append(time.monotonic() - began)

    async def ask_at_length(self, rng):
        await self.ask(rng.choice(self._service.kind.names), HOUR / 2, patience_s=MINUTE)

    async def ask_steadily(self):
        """Once a second, unless the last answer has yet to come."""
        model = self._service.kind.names[0]
        await asyncio.sleep(1)  # for the proxy to listen
        while True:
            next_at = time.monotonic() + 1
            outcome = await self.ask(model, QUICK_S, patience_s=10 * MINUTE, streams=False)
            self._world.seen[f"steady user: {outcome}"] += 1
            await asyncio.sleep(next_at - time.monotonic())

    async def poison(self, rng):
        """Through the proxy, from a client that retries whatever the answer."""
        connection, streams = next(self._connections), rng.random() < 0.4
        for _ in range(2 * TRIES):
            job = Job(self._service.kind.names[0], 1, connection, streams)
            await self._world.proxy.ask(self._service, job, patience_s=HOUR, prompts="crash")
            await asyncio.sleep(RETRY_S)

    async def _starve(self, for_s):
        """Their work is a neighbour's, and takes every processor."""
        service = self._service
        if service.calm:
            service.note("starved", f"{for_s:.0f}s")
            engine = service.server.engine
            engine.stick()
            engine.starved = True
            await asyncio.sleep(for_s)
            engine.resume()

    async def _overlap(self, for_s):
        """One user more than there are slots, and each asks again at once."""
        service, rng, until = self._service, self._rng, time.monotonic() + for_s
        model = rng.choice(service.kind.names)
        service.note("overlapping requests", model)

        async def keep_asking(streams):
            while time.monotonic() < until:
                needs_s = rng.uniform(0.8, 1) * SHORT_S
                outcome = await self.ask(model, needs_s, patience_s=2 * MINUTE, streams=streams)
                if outcome not in {"ok", "garbage"}:
                    await asyncio.sleep(SHORT_S)

        share = self._world.scenario.streamed_share
        users = [keep_asking(rng.random() < share) for _ in range(service.slots + 1)]
        await asyncio.wait([self._world.spawn(user) for user in users])

    async def _crowd(self, longest_s):
        service, rng = self._service, self._rng
        users = [
            self._world.spawn(self._user(rng.choice(service.kind.names), longest_s))
            for _ in range(rng.choice([1, 1, 2, 3, 8]))
        ]
        await asyncio.wait(users, timeout=longest_s)
        for user in users:
            user.cancel()

    async def ask(self, model, needs_s, *, patience_s, streams=True):
        """One request, and what came of it."""
        service = self._service
        if service.front.on_demand and service.stopped and not service.job:
            service.start()
        if not (service.up or service.settings.proxy):
            return "down"
        job = Job(model, needs_s, next(self._connections), streams)
        if service.settings.proxy:
            loops, odd = self._world.scenario.looping_share, self._world.scenario.odd_share
            runaways = self._world.scenario.runaway_share
            shares = {"loop": loops, "odd": odd, "rating": odd, "runaway": runaways}
            shares["prose"] = 1 - sum(shares.values())
            [prompts] = self._rng.choices(list(shares), list(shares.values()))
            return await self._world.proxy.ask(service, job, patience_s=patience_s, prompts=prompts)
        with suppress(TimeoutError):
            async with asyncio.timeout(needs_s + patience_s):
                return await service.server.generate(job)
        return "gave up"

    async def _user(self, model, longest_s):
        service, rng = self._service, self._rng
        needs_s = rng.uniform(MINUTE, longest_s if rng.random() < 0.15 else 3 * MINUTE)
        streams = rng.random() < self._world.scenario.streamed_share
        patience_s = rng.choice([0.5, 2, 10]) * MINUTE
        target, integrated = rng.choice(service.targets).name, rng.random() < 0.3
        await asyncio.sleep(rng.uniform(0, MINUTE))
        for _ in range(TRIES):
            with self._turn(target if integrated else None, needs_s + patience_s):
                outcome = await self.ask(model, needs_s, patience_s=patience_s, streams=streams)
            service.note(f"user: {outcome}", "streamed" if streams else "unstreamed")
            # Anyone can prompt a healthy model into a loop.
            if integrated and (outcome == "garbage" or rng.random() < 0.1):
                self._report(target, model)
            if outcome == "ok":
                return
            await asyncio.sleep(RETRY_S)

    def _report(self, target, model):
        if daemon := self._world.probed.daemon:
            self._service.note("report")
            daemon.report(target, Report(text=GARBAGE * 4, finish_reason="length", model=model))

    @contextmanager
    def _turn(self, target, ttl_s):
        probed, turns = self._world.probed, self._service.referee.turns
        daemon = probed.daemon if target else None
        if daemon is None:
            yield
            return
        id = daemon.begin_turn(target, ttl_s)
        turns[id] = daemon, time.monotonic()
        self._service.note("declared turn")
        try:
            yield
        finally:
            del turns[id]
            if probed.daemon is daemon:
                daemon.end_turn(target, id)
