"""One round on one target: see what is loaded, and ask each model that may be asked."""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from probed.config import Target
from probed.model import SILENCE, Attempt, Cause, Fault, ProbeResult
from probed.probe.activity import Activity, Look, cpu_moved
from probed.probe.counters import counters_of
from probed.probe.examiner import Examiner, Memory, Start
from probed.probe.lookout import Lookout, Senses
from probed.probe.residents import Residents, Visits, idle_timer
from probed.recovery.state import SERVER, Reading, Signs, Skip
from probed.servers import connect
from probed.servers.base import Ask, Model, Reply, Residence, Server, Survey
from probed.text import quote
from probed.transport import Transport

SETTLE_S = 0.25  # a server books the end of a request a moment after its last byte
USE_MIN_CORES = 0.02
UNLOAD_WAIT_S = 60.0
_ANOTHER_SERVER = {Cause.REFUSED, Cause.NOT_FOUND, Cause.NOT_A_MODEL_SERVER}


@dataclass(frozen=True, slots=True, kw_only=True)
class Errand:
    """Why this round is made."""

    start: Start = field(default_factory=Start)
    confirming: Collection[str] = ()  # models that do not wait for use or a lull
    urgent: bool = False  # none of them does
    curing: Attempt | None = None  # its model may be loaded once, to confirm the cure


@dataclass(frozen=True, slots=True)
class Round:
    readings: Mapping[str, Reading]  # of every model
    results: Mapping[str, ProbeResult]  # of those that were not skipped
    on_demand: bool = False

    @property
    def troubled(self) -> bool:
        return any(reading.cause or reading.warning for reading in self.readings.values())


class Prober:
    def __init__(
        self,
        target: Target,
        transport: Transport,
        senses: Senses,
        memory: Memory | None = None,
        visits: Visits | None = None,
    ) -> None:
        self.target = target
        self.server: Server | None = None
        self.version = ""
        self.examiner = Examiner(target, memory)
        self.residents = Residents(target, memory, Visits() if visits is None else visits)
        self.lookout = Lookout(senses)
        self._transport, self._senses, self._memory = transport, senses, memory
        self._recognised = False
        self._invocation = ""
        self._up_since = ""  # stands in for the invocation where there is no unit
        self._was_down = False
        self._loaded_for = ""  # the attempt for which a model was last loaded
        self._rested: Look | None = None  # the CPU time when probed last left the server alone

    def configure(self, target: Target) -> None:
        """New settings for the same server."""
        self.target = self.residents.target = target
        self.examiner = Examiner(target, self._memory)
        self._recognised = False

    async def probe(self, errand: Errand) -> Round:
        if errand.start.id != self._invocation:
            self._invocation, self._recognised = errand.start.id, False
            self.residents.forget()
        began = time.monotonic()
        try:
            server, survey = await self._survey()
        except Fault as fault:
            return await self._unanswered(fault, time.monotonic() - began)

        if self._was_down:
            self._was_down, self._up_since = False, f"up since {time.time()}"
            self.residents.forget()
        loaded = self.residents.update(
            survey.models, time.monotonic(), on_demand=server.on_demand, worked=await self._used()
        )
        errand = replace(errand, start=replace(errand.start, id=errand.start.id or self._up_since))
        if failed := self._to_reload(server, survey, errand):
            self.residents.adopt(failed)
            proof, reading = await self._ask(server, failed, errand, load=True)
            return Round({failed.name: reading}, {failed.name: proof}, server.on_demand)

        readings: dict[str, Reading] = {}
        results: dict[str, ProbeResult] = {}
        can_unload = server.can_unload and len(self._awake()) + survey.others > 1
        for name in list(self.residents.models):
            result, reading = await self._visit(server, self.residents.models[name], errand)
            if result:
                results[name] = result
            readings[name] = replace(reading, just_loaded=name in loaded, can_unload=can_unload)
        if not readings:
            detail = "no model is loaded, and a probe loads none"
            readings[SERVER] = Reading(skip=Skip.ASLEEP, detail=detail)
        return Round(readings, results, server.on_demand)

    async def turn(self, *, engine_answers: bool) -> Activity:
        """Whether somebody else is being served, by any of the server's models."""
        return await self.lookout.turn(
            counters_of(self.server, self._awake()), engine_answers=engine_answers
        )

    async def unload(self, name: str) -> None:
        if self.server is None or name not in self.residents.models:
            raise Fault(Cause.NOT_FOUND, f"{quote(name)} is no longer loaded")
        await self.server.unload(self.residents.models[name], UNLOAD_WAIT_S)

    async def _survey(self) -> tuple[Server, Survey]:
        timeout_s = self.target.timeout
        # Reading the counters may wake a model that has gone to sleep since the last look.
        wakeful = [model for model in self._awake() if not model.expires]
        async with await self.lookout.vigil(counters_of(self.server, wakeful), timeout_s) as vigil:
            try:
                if self.server is None or not self._recognised:
                    self.server = await connect(self.target, self._transport, timeout_s)
                survey = await self.server.survey(timeout_s)
            except Fault as fault:
                if fault.cause in SILENCE:
                    self.lookout.timed_out(vigil)
                raise
        if not self._recognised:
            self._recognised = True
            plain_llama = self.server.kind == "llamacpp" and not self.server.on_demand
            lines = await self._senses.command_lines() if plain_llama else []
            self.residents.timer_s = idle_timer(lines)
        self.version = survey.version
        return self.server, survey

    async def _unanswered(self, fault: Fault, total_s: float) -> Round:
        """The server itself failed, and with it every model that it last held."""
        result = ProbeResult(
            at=time.time(), cause=fault.cause, detail=fault.detail, total_s=total_s
        )
        held = [m for m in self.residents.models.values() if m.residence is not Residence.ASLEEP]
        names = [model.name for model in held] or [SERVER]
        result, reading = await self._read(result, self._awake())
        results = {name: replace(result, model=name) for name in names}
        return Round(dict.fromkeys(names, reading), results)

    async def _visit(
        self, server: Server, model: Model, errand: Errand
    ) -> tuple[ProbeResult | None, Reading]:
        if model.residence is Residence.LOADING:
            detail = "the model is loading"
            result = ProbeResult(
                at=time.time(), model=model.name, cause=Cause.LOADING, detail=detail
            )
            return await self._read(result, [])
        pressing = errand.urgent or model.name in errand.confirming
        if model.residence is Residence.ASLEEP or not pressing:
            wait = self.residents.reason_to_wait(model, time.monotonic(), server.evicts_cache)
            if wait:
                return None, wait
        with self.residents.asking(model.name):
            return await self._ask(server, model, errand)

    def _to_reload(self, server: Server, survey: Survey, errand: Errand) -> Model | None:
        empty = not survey.others and all(m.residence is Residence.ASLEEP for m in survey.models)
        attempt = errand.curing
        if not (attempt and server.on_demand and empty) or attempt.id == self._loaded_for:
            return None
        self._loaded_for = attempt.id
        return next((m for m in self.residents.last_running if m.name == attempt.model), None)

    async def _ask(
        self, server: Server, model: Model, errand: Errand, *, load: bool = False
    ) -> tuple[ProbeResult, Reading]:
        embedding = self.target.probe == "embeddings" or (
            self.target.probe == "auto" and model.embedding
        )
        result = await self.examiner.examine(
            partial(self._send, server, model, embedding, load),
            model=model,
            server=server.kind,
            version=self.version,
            start=errand.start,
            embedding=embedding,
            idle=self._idle,
            now=time.monotonic(),
        )
        if result.cause in SILENCE or result.cause is Cause.OVERLOADED:
            self.residents.still_owed(model.name)
        else:
            await self._leave(server, model, refused=result.cause is Cause.BAD_REQUEST)
            latest = self.residents.models.get(model.name, model)
            if self.target.probe == "auto" and latest.embedding and not embedding:
                return await self._ask(server, latest, errand)  # its refusal told what it is
        return await self._read(result, [model])

    async def _send(
        self, server: Server, model: Model, embedding: bool, load: bool, ask: Ask
    ) -> Reply:
        # Hanging up would abort the load, so it gets as long as any other.
        timeout_s = max(self.target.timeout, self.target.grace) if load else self.target.timeout
        ask = replace(ask, may_load=True) if load else ask
        proof = await self.lookout.begin_proof()
        async with await self.lookout.vigil(counters_of(server, [model]), timeout_s) as vigil:
            if embedding:
                reply = await server.embed(model, ask, timeout_s)
            else:
                reply = await server.chat(model, ask, timeout_s, vigil.token)
        if reply.fault and reply.fault.cause in SILENCE:
            flowing = reply.fault.cause is Cause.TIMEOUT and reply.first_token_s is not None
            self.lookout.timed_out(vigil, flowing=flowing)
        else:
            await self.lookout.end_proof(proof)
        return reply

    async def _leave(self, server: Server, model: Model, *, refused: bool) -> None:
        """Note the traces of probed's own request, so that they do not pass for a user's."""
        if model.use_mark is not None or model.expires:
            await asyncio.sleep(SETTLE_S)
        # Another model may have unloaded meanwhile, and asking it would load it again.
        others = server.on_demand and len(self.residents.models) > 1
        if model.use_mark is not None or others or refused:
            with suppress(Fault):  # the next round reports it
                self.residents.refresh((await server.survey(self.target.timeout)).models)
        self.residents.visited(model.name, time.monotonic())
        if self.residents.use_is_hidden:
            self._rested = await self.lookout.cpu()

    async def _used(self) -> bool:
        if not self.residents.use_is_hidden:
            return False
        before, self._rested = self._rested, await self.lookout.cpu()
        if before is None or self.residents.asked_since(before.at):
            return False
        return cpu_moved([before, self._rested], USE_MIN_CORES)

    async def _read(self, result: ProbeResult, models: list[Model]) -> tuple[ProbeResult, Reading]:
        """A result, and what recovery is to make of it."""
        counters = counters_of(self.server, models)
        result, signs = await self.lookout.weigh(result, counters, self.target.timeout)
        if result.cause in _ANOTHER_SERVER:
            self._recognised = False
        self._was_down |= result.cause is Cause.REFUSED

        fatal = [name for name in result.warnings if name in self.target.restart_on]
        if fatal and result.cause is None:
            return result, Reading(warning=fatal[0], detail=result.warnings[fatal[0]])
        return result, Reading(cause=result.cause, signs=signs, detail=result.detail)

    async def _idle(self) -> bool:
        return (await self.turn(engine_answers=True)).signs in {Signs.NONE, Signs.STILL}

    def _awake(self) -> list[Model]:
        return [m for m in self.residents.models.values() if m.residence is Residence.READY]
