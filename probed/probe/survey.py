"""Asks a server what it is, which models it holds and whether they were used. It runs no model."""

import asyncio
import time
from contextlib import suppress

from probed.activity.proxied import ProxiedTraffic
from probed.activity.samples import HostSignals, WorkSample, cpu_moved
from probed.config import Target
from probed.model.causes import Fault
from probed.model.probes import SERVER
from probed.model.servers import Model, Residence
from probed.probe.models import TIMER_PATTERN, LoadedModels, idle_timer, lacks_ram_cache
from probed.probe.progress import ProgressMonitor
from probed.probe.verdict import Observation
from probed.servers.base import Server, Survey
from probed.servers.recognise import connect
from probed.transport import Transport

SETTLE_S = 0.25  # a server records the end of a request a moment after its last byte
USE_MIN_CORES = 0.02


class Surveyor:
    """Keeps `models` up to date."""

    def __init__(
        self,
        target: Target,
        transport: Transport,
        host: HostSignals,
        models: LoadedModels,
        progress: ProgressMonitor,
        proxied: ProxiedTraffic,
    ) -> None:
        self.server: Server | None = None
        self.version = ""
        self._target, self._transport, self._host = target, transport, host
        self._models, self._progress, self._proxied = models, progress, proxied
        self._recognised = False
        self._cpu_at_rest: WorkSample | None = None  # read when probed's last request ended

    def configure(self, target: Target) -> None:
        self._target = target
        self.recognise_again()

    def recognise_again(self) -> None:
        """Another kind of server may answer at the next survey."""
        self._recognised = False

    async def survey(self) -> tuple[Server, Survey]:
        timeout_s, state = self._target.timeout, self._models.state(SERVER)
        # Reading the counters may wake a model that has gone to sleep since the last survey.
        wakeful = [model for model in self._models.awake if not model.expires]
        async with self._progress.watching(state, wakeful, timeout_s) as sampler:
            try:
                if self.server is None or not self._recognised:
                    self.server = await connect(self._target, self._transport, timeout_s)
                    self._progress.server = self.server
                # Read them each round: without a unit, nothing else would show a restart.
                program = self.server.program
                if program and (lines := await self._host.command_lines(program)):
                    self.server.note_command_lines(lines)
                survey = await self.server.survey(timeout_s)
            except Fault as fault:
                failure = Observation.unanswered(fault).greeting
                if failure.silent or failure.cut_off:
                    sampler.stop()
                    await self._progress.unanswered(state, sampler, wakeful, failure)
                raise
        if not self._recognised:
            self._recognised = True
            if self.server.kind == "llamacpp" and not self.server.on_demand:
                lines = await self._host.command_lines(TIMER_PATTERN)
                self._models.timer_s = idle_timer(lines)
                self.server.evicts_cache = lacks_ram_cache(lines)
            else:  # No other server hides an idle timer. The rest sleep when they are told to.
                self._models.timer_s = 0
        self.version = survey.version
        return self.server, survey

    async def note_use(self, server: Server, survey: Survey) -> set[str]:
        """Take in a survey, and return the names of the models that have just loaded."""
        worked = self._models.use_is_hidden and await self.used()
        count = len(survey.models) + survey.others
        self._progress.several_models = count > 1
        # The host cannot tell which of several models is being used.
        requests = (
            await self._progress.new_requests() if server.evicts_cache and count == 1 else None
        )
        now, self._proxied.by_model = time.monotonic(), server.on_demand or count > 1
        await self._check_names(server, survey)
        ready = [model.name for model in survey.models if model.residence is Residence.READY]
        proxied = self._proxied.take_used(ready, now)
        loaded = self._models.update(
            survey.models,
            now,
            on_demand=server.on_demand,
            worked=worked,
            requests=requests,
            proxied=proxied,
        )
        for name in loaded - proxied.keys():
            self._proxied.forget_options(name)
        for name in proxied:
            if self._proxied.load_options(name, now) is not None:
                self._models.ask_again(name)
        return loaded

    async def _check_names(self, server: Server, survey: Survey) -> None:
        """Tell the names that the server lists from other words in users' `model`."""
        names = [model.name for model in (*survey.models, *self._models.last_running)]
        if self._proxied.by_model and self._proxied.has_unknown(names):
            names += await server.installed(self._target.timeout)
        self._proxied.note_listed(names)

    async def after_probe(
        self, server: Server, model: Model, began: float, *, refused: bool
    ) -> None:
        """Note the traces of probed's own request, so that they do not pass for a user's."""
        if model.use_mark is not None or model.expires:
            await asyncio.sleep(SETTLE_S)
        # Another model may have unloaded meanwhile, and asking it would load it again.
        others = server.on_demand and len(self._models.listed) > 1
        if model.use_mark is not None or others or refused:
            with suppress(Fault):  # the next round reports it
                self._models.refresh((await server.survey(self._target.timeout)).models)
        self._models.served(model.name, began, time.monotonic())
        if self._models.use_is_hidden or self._cpu_at_rest:
            self._cpu_at_rest = await self._progress.cpu()

    async def used(self) -> bool:
        """Whether the server has computed for somebody else since the last call."""
        before, self._cpu_at_rest = self._cpu_at_rest, await self._progress.cpu()
        if before is None or self._models.asked_since(before.at):
            return False
        return cpu_moved([before, self._cpu_at_rest], USE_MIN_CORES)
