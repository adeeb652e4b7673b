"""One round on one target: survey it, and ask each model that may be asked."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from math import inf

import msgspec

from probed.activity import skipping
from probed.activity.proxied import ProxiedTraffic
from probed.activity.proxy_protocol import TrafficUpdate, model_key
from probed.activity.samples import HostSignals
from probed.activity.signs import Activity
from probed.activity.usage import Leases
from probed.config import Target
from probed.model import Json
from probed.model.causes import MISTAKES, SILENCE, Cause, Fault
from probed.model.probes import AT_WORK, SERVER, Asking, ProbeResult, RoundPlan, Signs, Skip
from probed.model.servers import Model, Residence
from probed.model.traffic import RequestShape
from probed.probe.failures import RecentFailures
from probed.probe.followups.sequence import RELOADS
from probed.probe.learned import DocumentStore
from probed.probe.lookout import Lookout
from probed.probe.models import LoadedModels, Uses
from probed.probe.progress import ProgressMonitor
from probed.probe.request import ModelRequest, OpenRequests, SwappedOut
from probed.probe.survey import Surveyor
from probed.probe.tool_traffic import ToolTraffic
from probed.probe.verdict import Observation
from probed.servers.base import Ask, ProbeKind, ProbeReply, Server, Survey
from probed.text import digest, duration, quote
from probed.transport import Transport

UNLOAD_WAIT_S = 60.0
_EVIDENCE_KEYS = {
    "at",
    "model",
    "cause",
    "detail",
    "text",
    "reasoning",
    "finish_reason",
    "findings",
    "request",
    "first_token_s",
    "total_s",
    "tokens_per_s",
    "drift",
    "warnings",
    "advice",
}
_KINDS = tuple(ProbeKind)
_LOAD_OPTIONS = "load_options"
_ANOTHER_SERVER = {Cause.REFUSED, Cause.NOT_FOUND, Cause.NOT_A_MODEL_SERVER}


class Prober:
    """Makes every request to one target's server."""

    def __init__(
        self,
        target: Target,
        transport: Transport,
        host: HostSignals,
        store: DocumentStore | None = None,
        uses: Uses | None = None,
        leases: Leases | None = None,
    ) -> None:
        self.target = target
        self.models = LoadedModels(target, store, Uses() if uses is None else uses)
        self.unlisted_models = 0  # that the server holds too, such as those of `skip_models`
        self.in_round = asyncio.Lock()
        self._host, self._store, self._leases = host, store, leases or Leases()
        stored = (store.get(_LOAD_OPTIONS, target.name) if store else None) or {}
        self._stored_options = stored.get("models", {})
        same_server = stored.get("url") == digest(target.url)
        self.proxied = ProxiedTraffic(self._stored_options if same_server else None)
        self._tools = ToolTraffic(target, store, self.proxied)
        self.progress = ProgressMonitor(host, self.proxied)
        self._surveyor = Surveyor(target, transport, host, self.models, self.progress, self.proxied)
        self._open = OpenRequests()
        self._failures = RecentFailures()
        self._loaded_for = ""  # the id of the attempt for which a model was last loaded
        self._put_off_until = inf  # the soonest end of a wait that the latest round began

    def configure(self, target: Target) -> None:
        """Take new settings for the same server."""
        self.target = target
        self.hang_up()
        self.models.configure(target)
        self._surveyor.configure(target)

    def hang_up(self) -> None:
        self._open.hang_up()

    async def round(self, plan_for: Callable[[str], RoundPlan]) -> dict[str, Observation]:
        """Returns what was seen of each model, or of SERVER if there is none."""
        async with self.in_round:
            at, self._put_off_until = time.time(), inf
            observed = await self._round(plan_for)
        # A model that a probe is reloading is not listed meanwhile, and only the reply shows it.
        watched = [name for name, r in self._open.queued.items() if self._swaps and not r.stale]
        self._open.leave_queue(but=[*watched, *(model.name for model in self.models.awake)])
        self._save_load_options()
        for seen in observed.values():
            seen.at = seen.at or at
            if seen.greeting.cause in _ANOTHER_SERVER:
                self._surveyor.recognise_again()
            if seen.greeting.cause is Cause.REFUSED:
                self.models.run_ended()
        return observed

    def keep(self, results: Mapping[str, ProbeResult], now: float) -> None:
        """Keep a round's results, for the status and for the next incident."""
        probed = {name: None if result.skip else result for name, result in results.items()}
        self.models.keep(probed, now)
        for name, result in probed.items():
            if result:
                self._failures.add(name, result, now)

    def next_round_s(self, observed: Mapping[str, Observation]) -> float:
        """How soon the prober itself wants the next round, whatever the verdicts."""
        target = self.target
        if any(seen.again for seen in observed.values()):
            return 0
        if self._open.queued:
            return target.timeout / 2  # before its reply is stale
        survey_s = skipping.survey_interval_s(target.interval)
        if any(map(self._deep_probe_due, observed)):
            return min(target.retry_interval, survey_s)
        evicts_cache = self.server and self.server.evicts_cache
        counts_uses = evicts_cache and self.models.lately_used(time.monotonic())
        # After a failure, the next round would probe and not only survey.
        passed = all(seen.passed for seen in observed.values())
        usual_s = survey_s if counts_uses and passed else target.interval
        return min(usual_s, max(self._put_off_until - time.monotonic(), skipping.SURVEY_MIN_S))

    # What users' traffic changes.

    def receive(self, update: TrafficUpdate, now: float) -> None:
        self.proxied.receive(update, now)
        self._tools.receive(update, self.models.awake, now)
        self._save_load_options()

    def listed_name(self, name: str) -> str:
        """The server's own name for a user's `model`, or "": a user can put any words there."""
        return next((each for each in self.models.listed if model_key(each) == model_key(name)), "")

    def probe_like(self, key: str, shape: RequestShape) -> bool:
        """Schedule deep probes shaped like a request that got garbage. Returns if any are due."""
        model = self._model_for(key)
        sequence = self.models.state(model.name).sequence if model else None
        if model is None or sequence is None:
            return False
        sequence.suspected = True
        # One that cannot be ended would keep the next user waiting.
        if not (self.server and self.server.can_hang_up(model)):
            return False
        return sequence.deep.schedule_shaped(shape, model.context_length, time.monotonic())

    def note_sound(self, key: str, shape: RequestShape) -> None:
        """A request of this shape got a sound reply, which shows that its size works."""
        if (model := self._model_for(key)) and (deep := self.models.deep(model.name)):
            deep.note_sound(shape)

    def _model_for(self, key: str) -> Model | None:
        models = [m for m in self.models.awake if self.proxied.among(m.name, [key])]
        return models[0] if len(models) == 1 else None

    def _deep_probe_due(self, name: str) -> bool:
        deep = self.models.deep(name)
        return deep is not None and deep.urgent(time.monotonic())

    def _confirm_anew(self, names: Collection[str]) -> None:
        for deep in filter(None, map(self.models.deep, names)):
            deep.confirm_anew()

    def _save_load_options(self) -> None:
        options = self.proxied.listed_options()
        if self._store and options is not None and options != self._stored_options:
            self._stored_options = options
            stored = {"url": digest(self.target.url), "models": self._stored_options}
            self._store.put(_LOAD_OPTIONS, self.target.name, stored)

    # What is known of the server.

    @property
    def server(self) -> Server | None:
        return self._surveyor.server

    @property
    def version(self) -> str:
        return self._surveyor.version

    @property
    def identified(self) -> bool:
        """Whether the URL is known to have answered as a model server."""
        return bool(self.server and self.server.identified)

    @property
    def _swaps(self) -> bool:
        """Whether a request can be queued behind one that swaps its model out."""
        return bool(self.server and self.server.on_demand and self.server.evicts_cache)

    async def unused(self) -> bool:
        """Whether nobody is connected, and nothing was computed since the last call."""
        return not await self._surveyor.used() and not await self._host.flows()

    async def serves_others(self, names: Collection[str]) -> Activity:
        """Whether one of these models is serving somebody else. SERVER stands for all."""
        models = self._awake(names)
        return await self.progress.serves_others(models, engine_answers=self.answers(names))

    def answers(self, names: Collection[str]) -> bool:
        """Whether these models gave their last probes a token, and so are not stuck."""
        results = [r for model in self._awake(names) if (r := self.models.state(model.name).result)]
        return bool(results) and all(r.first_token_s and r.cause not in SILENCE for r in results)

    def _awake(self, names: Collection[str]) -> list[Model]:
        """These models, and the skipped ones: no unit lists those, but they have users too."""
        skipped = self.server.skipped if self.server else ()
        named = [model for model in self.models.awake if SERVER in names or model.name in names]
        return named + [model for model in skipped if model.residence is Residence.READY]

    # For a restart.

    async def unload(self, name: str) -> None:
        if self.server is None or name not in self.models.listed:
            raise Fault(Cause.NOT_FOUND, f"{quote(name)} is no longer loaded")
        await self.server.unload(self.models.listed[name], UNLOAD_WAIT_S)
        self._confirm_anew([name])

    def evidence(self, model: str, since: float) -> Json:
        """For an incident: its failures after `since`, the signals and the model's baseline."""
        failures = self._failures.behind_restart(
            model, since, in_a_row=self.target.failure_threshold, flaky=self.target.flaky_threshold
        )
        probes = [
            {key: value for key, value in asdict(result).items() if key in _EVIDENCE_KEYS}
            | {"verdict": result.verdict}
            for result in failures
        ]
        evidence: Json = {"probes": probes, "signals": self.progress.evidence()}
        if baseline := self.models.baseline(model):
            evidence["baseline"] = msgspec.to_builtins(baseline)
        return evidence

    # A round.

    async def _round(self, plan_for: Callable[[str], RoundPlan]) -> dict[str, Observation]:
        if (run_id := plan_for(SERVER).run.id) != self._open.run_id:
            self._open.hang_up()
            self._open = OpenRequests(run_id)
            self._surveyor.recognise_again()
            self.models.run_ended()
        began = time.monotonic()
        try:
            server, survey = await self._surveyor.survey()
        except Fault as fault:
            # The server itself failed, and with it every model that it last held.
            seen = Observation.unanswered(fault, time.monotonic() - began)
            await self._add_activity(seen, SERVER, self.models.awake)
            listed = self.models.listed.values()
            held = [model.name for model in listed if model.residence is not Residence.ASLEEP]
            return dict.fromkeys(held or [SERVER], seen)

        self.models.state(SERVER).answered()
        self.unlisted_models = survey.others
        loaded = await self._surveyor.note_use(server, survey)
        self._confirm_anew(loaded)
        self._tools.note_listed(self.models.awake)
        if self.target.keep_loaded and (unloaded := await self._keep_loaded(server, plan_for)):
            return unloaded
        if failed := self._to_reload(server, survey, plan_for):
            self.models.adopt(failed)
            plan = plan_for(failed.name)
            seen = await self._ask(server, failed, plan, load=True)
            if plan.curing and (
                seen.passed or seen.greeting.degenerate or seen.greeting.cause in MISTAKES
            ):
                self._loaded_for = plan.curing.id
            return {failed.name: seen}

        observed = {}
        can_unload = server.can_unload and len(self.models.awake) + survey.others > 1
        for name in list(self.models.listed):
            seen = await self._visit(server, name, plan_for(name))
            model, reply = self.models.listed[name], seen.greeting.reply
            if self.models.never_passed(name) and server.skip_if_no_chat_route(model, reply):
                continue
            observed[name] = seen
            seen.just_loaded, seen.can_unload = name in loaded, can_unload
        return observed or {SERVER: Observation.skipped(Skip.ASLEEP, server.why_no_models)}

    async def _keep_loaded(
        self, server: Server, plan_for: Callable[[str], RoundPlan]
    ) -> dict[str, Observation]:
        """Load the configured model if it is gone, and probe it. Empty if nothing was loaded."""
        model = next(iter(self.models.listed.values()), None)
        if model is None:
            return {}
        target, plan, began = self.target, plan_for(model.name), time.monotonic()
        if not self._open.loader.under_way:
            if model.residence is not Residence.ASLEEP or model.cannot_wake or plan.paused:
                return {}
            options = self.proxied.load_options(model.name, began) or {}
            self._open.loader.begin(server, model, self._kind(model), options, target)
        fault = await self._open.loader.outcome(target.timeout)
        if not self._open.loader.under_way:
            with suppress(Fault):  # the probe reports it
                self.models.refresh((await server.survey(target.timeout)).models)
            model = self.models.listed[model.name]
        ready = model.residence is Residence.READY and not self._open.loader.under_way
        if fault and not ready:
            seen = Observation.unanswered(fault, time.monotonic() - began)
            seen.request_ruled_out = "the plainest request could not load the model"
            return {model.name: await self._add_activity(seen, model.name, [model])}
        self.models.adopt(model)
        with suppress(SwappedOut):
            return {model.name: await self._ask(server, model, plan, load=not ready)}
        return {}

    def _to_reload(
        self, server: Server, survey: Survey, plan_for: Callable[[str], RoundPlan]
    ) -> Model | None:
        """The model that failed before a restart, if it may now be loaded to confirm the cure."""
        empty = not survey.others and all(m.residence is Residence.ASLEEP for m in survey.models)
        for model in self.models.last_running if server.on_demand and empty else ():
            attempt = plan_for(model.name).curing
            if attempt and attempt.model == model.name and attempt.id != self._loaded_for:
                return model
        return None

    async def _visit(self, server: Server, name: str, plan: RoundPlan) -> Observation:
        """Probe one model, unless there is a reason to skip it."""
        model = self.models.listed[name]
        if model.failure:
            return Observation.unanswered(Fault(Cause.SERVER_ERROR, model.failure))
        if model.residence is Residence.LOADING:
            seen = Observation.unanswered(Fault(Cause.LOADING, "the model is loading"))
            return await self._add_activity(seen, name, [model])
        if (
            model.residence is Residence.READY
            and name not in plan.confirming
            and self.models.safe_asking(name) is Asking.NONE
        ):
            with self.models.learning(name, {}, plan.run) as sequence:
                if not sequence.may_risk_reload():
                    return Observation.skipped(Skip.RELOADS, RELOADS)
        pressing = plan.urgent or name in plan.confirming or self.proxied.among(name, plan.rechecks)
        if model.residence is Residence.READY and not pressing and self._deep_probe_due(name):
            pressing, asked_at = await self._idle(plan), self.models.state(name).asked_at
            if not pressing and asked_at and time.monotonic() < asked_at + self.target.interval:
                return Observation.skipped(Skip.IN_USE, "in use; a deep probe waits for a gap")
        if model.residence is Residence.ASLEEP or not pressing:
            skip = self.models.skip_reason(model, time.monotonic(), server.evicts_cache)
            if skip:
                return Observation.skipped(*skip)
            if wait_s := self._put_off_s(name):
                self._put_off_until = min(self._put_off_until, time.monotonic() + wait_s)
                why = f"in use, with sound replies; the next probe is due in {duration(wait_s)}"
                return Observation.skipped(Skip.IN_USE, why)
        with self.models.probing(name), suppress(SwappedOut):
            return await self._ask(server, model, plan)
        return Observation.skipped(
            Skip.ASLEEP, "the model was paused or swapped out while a probe waited"
        )

    def _put_off_s(self, name: str) -> float:
        """For how long users' sound replies can stand in for this model's probe."""
        state, now = self.models.state(name), time.monotonic()
        last = state.result
        if state.asked_at is None or last is None or last.cause or last.fatal_warning:
            return 0
        return skipping.put_off_s(
            now - state.asked_at,
            self.proxied.sound_ages_s(name, now),
            last.total_s - (last.first_token_s or last.total_s),  # without its wait in the queue
            interval_s=self.target.interval,
            max_age_s=self.target.max_verdict_age,
        )

    async def _ask(
        self, server: Server, model: Model, plan: RoundPlan, *, load: bool = False
    ) -> Observation:
        """Send the greeting and its follow-ups. `load`: they may load the model."""
        at, began, kind = time.time(), time.monotonic(), self._kind(model)
        subject = {"server": server.kind, "version": self.version, "digest": model.digest}
        subject["probe"] = kind.value
        lookout = Lookout(partial(self._has_users, plan), self._host, server, model)
        greeted = False
        # After its runner has died, any request loads the model anew, whatever its options.
        runner_died = self.proxied.take_broken_off(model.name)

        async def send(ask: Ask) -> ProbeReply:
            return await (lookout.send(partial(exchange, ask)) if ask.optional else exchange(ask))

        async def exchange(ask: Ask) -> ProbeReply:
            nonlocal greeted
            first, greeted = not greeted, True
            ask = replace(
                ask,
                may_load=load,
                load_options=self.proxied.load_options(model.name, time.monotonic()) or {},
                enough=ask.enough if server.can_hang_up(model) and not load else None,
            )
            request = self._open.queued.pop(model.name, None)
            if request is None or request.stale:
                request = ModelRequest(
                    self.progress, self.models.state(model.name), model, self.target
                )
                keep_place = first and plan.keep_place and not load
                request.send(server, ask, kind=kind, keep_place=keep_place)
                if self._swaps and not load:
                    awake = [each.name for each in self.models.awake]
                    request.leave_on_swap(server, {model.name, *awake})
            reply = await request.reply()
            if await server.paused_during(reply, self.target.timeout):
                request.hang_up()
                raise SwappedOut
            if request.waiting:
                self._open.queued[model.name] = request
            return replace(reply, reloaded=False) if runner_died else reply

        with self.models.learning(model.name, subject, plan.run) as sequence:
            if kind is ProbeKind.CHAT:
                idle, now = partial(self._idle, plan), time.monotonic()
                evicts = server.evicts_cache and self.models.lately_used(now)
                free = server.can_hang_up(model) and not (model.expires or evicts or plan.paused)
                # A short request lands where the greeting has already replaced the cached prompt.
                # Only users who came at once can have left theirs in another slot.
                cached = evicts and now - self._tools.overlapped_at < self.target.max_verdict_age
                tools = self._tools.calls_tools(model) and not (cached or plan.paused)
                seen = await sequence.chat(send, model, idle, now, undisturbing=free, tools=tools)
            else:
                compute = sequence.rerank if kind is ProbeKind.RERANK else sequence.embed
                seen = await compute(send, model)
        seen.at = at
        seen.again |= model.name in self._open.queued
        self.progress.discount_own_work()
        if seen.greeting.silent or seen.greeting.cut_off or seen.turned_away:
            # It was not served, so the next probe need not wait for somebody else's use.
            self.models.state(model.name).asked_at = None
        else:
            await self._surveyor.after_probe(
                server, model, began, refused=seen.greeting.cause is Cause.BAD_REQUEST
            )
            latest = self.models.listed.get(model.name, model)
            if _KINDS.index(self._kind(latest)) > _KINDS.index(kind):
                return await self._ask(server, latest, plan)  # its refusal showed which kind it is
        await self._add_activity(seen, model.name, [model])
        excused = seen.again or seen.activity.signs in AT_WORK
        if seen.greeting.silent and kind is ProbeKind.CHAT and not excused:
            sequence.record_hang(confirmed=seen.activity.signs is not Signs.NONE)
        return seen

    def _kind(self, model: Model) -> ProbeKind:
        if self.target.probe != "auto":
            return ProbeKind(self.target.probe)
        if model.reranks:
            return ProbeKind.RERANK
        return ProbeKind.EMBEDDINGS if model.embedding else ProbeKind.CHAT

    async def _add_activity(self, seen: Observation, name: str, models: list[Model]) -> Observation:
        state = self.models.state(name)
        seen.activity = await self.progress.activity_during(seen, state, models, self.target)
        return seen

    def _has_users(self, plan: RoundPlan) -> bool:
        """Whether the proxy or an application shows a user. Users wait on a round with rechecks."""
        now = time.monotonic()
        leased = plan.in_use or self._leases.count(now)
        return bool(leased or plan.rechecks or self.proxied.has_users(now))

    async def _idle(self, plan: RoundPlan) -> bool:
        """Whether further requests would delay nobody."""
        if self._has_users(plan):
            return False
        seen = await self.progress.serves_others(self._awake([SERVER]), engine_answers=True)
        return seen.signs in {Signs.NONE, Signs.STILL}
