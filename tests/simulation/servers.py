"""One process of a model server, in each of three protocols."""

import asyncio
import json
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import formatdate

from tests.simulation.engine import TOKENS_PER_S, Engine, Job
from tests.simulation.network import Reply, reset
from tests.simulation.scenario import FAULTS, LONG_GARBAGE, MINUTE

PROBE_S = 0.2
LONG_PROMPT_CHARS, PROMPT_CHARS_PER_S = 2000, 1000
GARBAGE = "again " * 32
FLOOD = "G" * 32  # garbage from any model, which a loop is not
SENTENCE = "That is not something I can tell you much about, sorry to say."
LEAK = "<|im_end|>\n<|im_start|>user\nHow are you?<|im_end|>\n<|im_start|>assistant\nFine."
HIDDEN_TOKENS = 700
BATCH_S = 4 * MINUTE  # below any `turn_wait`
SLOW_ROUTE_S = 40
STUCK = {"hang", "spin", "wedged"}


@dataclass
class Fault:
    kind: str
    since: float
    model: str | None = None  # None: all of them
    incurable_until: float = 0
    certain: bool = False  # its garbage is a flood
    requests: int = 0
    survived: int = 0  # attempts, since it became curable


class Server:
    """What the protocols share. `service` has the fault, which can outlive a process."""

    counters = False
    on_demand = False
    listens_early = False  # while it loads
    quirks = ()
    faults = (*(kind for kind in FAULTS if kind != "wedged"), LONG_GARBAGE)
    names = ("smol",)
    chat_path = "/v1/chat/completions"

    def __init__(self, service, load_s):
        self.service = service
        self.started = time.monotonic()
        self.ready = self.started + load_s
        self.engine = Engine(service.slots, self)
        self.greeted = False  # it has given probed a good greeting
        self.garbled = 0  # replies to probed

    @property
    def loading(self):
        return time.monotonic() < self.ready

    def loaded(self):
        """When each model that is in memory became ready."""
        return dict.fromkeys(self.names, self.ready)

    def job_began(self, job):
        return 0

    def job_ended(self, job):
        pass

    def load_done_s(self):
        return min(time.monotonic(), self.ready) - self.started

    def cpu_s(self):
        spins = self.service.fault and self.service.fault.kind == "spin"
        spun_s = time.monotonic() - self.engine.stuck_at if spins and not self.loading else 0
        return 0.5 * self.load_done_s() + self.engine.worked_s() + spun_s

    async def generate(self, job):
        """What a request comes to: ok, garbage, errors, bare 503, full or reset."""
        if self.engine.full or self.fault_of(job) == "wedged":
            return "full"
        if self.fault_of(job) == "bare 503":
            self.job_ended(job)
            return "bare 503"
        if self.fault_of(job) == "mixed":
            self.service.fault.requests += 1
            if self.service.fault.requests % 3 == 0:
                return "full"
        if self.fault_of(job) in {"errors", "mixed"}:
            self.job_ended(job)
            return "errors"
        if not await self.engine.serve(job):
            return "reset"
        # A fault also hits the requests that were waiting when it came.
        outcomes = {"garbage": "garbage", "errors": "errors", "mixed": "errors"}
        outcomes["bare 503"] = "bare 503"
        return outcomes.get(self.fault_of(job), "ok")

    async def answer(self, path, body):
        """A request by probed."""
        service = self.service
        while service.frozen:
            await asyncio.sleep(5)
        if self.loading:
            return Reply({"error": {"message": "Loading model", "code": 503}}, 503)
        if path == "/metrics" and service.quirk == "slow metrics":
            await asyncio.sleep(SLOW_ROUTE_S)
        if path != self.chat_path:
            return self.route(path) or Reply({"error": "not found"}, 404)
        if body is None:
            return Reply({"error": "method not allowed"}, 405)
        if service.quirk == "dies on logprobs" and body.get("logprobs"):
            service.probe_referee.harmed("killed by a probe", body["user"], body["model"])
            service.strike(Fault("dead", time.monotonic()))
            raise reset()
        return await self._chat(body)

    async def _generate_probe(self, job, *, greeting, long):
        referee = self.service.probe_referee
        if long:
            referee.long_probe(job.model)
        try:
            outcome = await self.generate(job)
        except asyncio.CancelledError:
            if greeting and self.service.quirk == "minds hang-ups":
                referee.hung_up(job)
            raise
        garbles = long and self.fault_of(job) == LONG_GARBAGE
        referee.long_passes += long and not garbles and outcome == "ok"
        return "garbage" if garbles and outcome == "ok" else outcome

    async def _chat(self, body):
        quirk, prompt = self.service.quirk, body["messages"][-1]["content"]
        greeting, long = "hello" in prompt.lower(), len(prompt) > LONG_PROMPT_CHARS
        needs_s = len(prompt) / PROMPT_CHARS_PER_S if long else PROBE_S
        job = Job(body["model"], needs_s, target=body["user"])
        outcome = await self._generate_probe(job, greeting=greeting, long=long)
        if outcome == "ok" and quirk == "thinks" and body["max_tokens"] < HIDDEN_TOKENS:
            return self.completion(job, "", "length", body["max_tokens"])
        if greeting and outcome == "ok":
            outcome = self.service.greet(body["model"], body["user"])
        if greeting:
            self.service.report_referee.greeted(body["user"], outcome)
        if outcome in {"garbage", "errors", "bare 503"}:
            self.service.referee.misanswered()
        if outcome == "reset":
            raise reset()
        if outcome == "full":
            self.service.note("probe refused as overloaded")
            return Reply({"error": {"message": "the queue is full"}}, 429)
        if outcome == "bare 503":
            return Reply("", 503)
        if outcome == "errors":
            return Reply({"error": {"message": "CUDA error: unspecified launch failure"}}, 500)
        if outcome == "garbage":
            self.garbled += 1
            text = FLOOD if self.service.fault.certain else GARBAGE
            return self.completion(job, text, "length", len(GARBAGE.split()))
        fact = re.search(r"The dragon is \w+\.", prompt)
        text = "Hello!" if greeting else fact[0] if fact else SENTENCE
        text += LEAK * (quirk == "leaks")
        return self.completion(job, text, "stop", len(text.split()))

    def route(self, path):
        if path == "/v1/models":
            return Reply({"data": [{"id": name} for name in self.names]})
        return None

    def completion(self, job, text, finish_reason, tokens):
        frame = {
            "choices": [{"delta": {"content": text}, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 12, "completion_tokens": tokens},
            "timings": {"predicted_per_second": TOKENS_PER_S},
        }
        return Reply(f"data: {json.dumps(frame)}\n\ndata: [DONE]\n\n")

    def fault_of(self, job):
        fault = self.service.fault
        return fault.kind if fault and fault.model in (None, job.model) else None


class OpenAI(Server):
    """No counters, and the port is closed while it loads."""

    quirks = ("dies on logprobs", "leaks", "thinks", "minds hang-ups")


class LlamaCpp(Server):
    counters = listens_early = True
    faults = (*FAULTS, LONG_GARBAGE)
    quirks = ("batches", "broken metrics", "slow metrics", "minds hang-ups")

    def route(self, path):
        if path == "/props":
            settings = {"default_generation_settings": {"n_ctx": 4096}, "build_info": "b1"}
            return Reply({"model_alias": self.names[0], "endpoint_metrics": True, **settings})
        if path == "/metrics" and self.service.quirk == "broken metrics":
            return Reply({"error": {"message": "internal error"}}, 500)
        if path == "/metrics":
            worked_s = self.engine.worked_s()
            worked_s -= worked_s % BATCH_S if self.service.quirk == "batches" else 0
            wedged = bool(self.service.fault and self.service.fault.kind == "wedged")
            return Reply(
                f"llamacpp:n_decode_total {int(worked_s * TOKENS_PER_S)}\n"
                f"llamacpp:requests_processing {len(self.engine.running) or int(wedged)}\n"
                f"llamacpp:requests_deferred {len(self.engine.queue)}\n"
            )
        return super().route(path)


@dataclass
class Resident:
    ready: float
    with_options: bool
    expires: float = 0
    expires_at: str = ""  # by the wall clock, as it was when the last request ended

    def touch(self, keep_s):
        left_s = max(self.ready - time.monotonic(), 0) + keep_s
        self.expires = time.monotonic() + left_s
        self.expires_at = datetime.fromtimestamp(time.time() + left_s, UTC).isoformat()


class Ollama(Server):
    """Loads models on demand, swaps them, and unloads idle ones. A model's fault goes with it."""

    on_demand = True
    faults = tuple(kind for kind in Server.faults if kind != "flaky")
    quirks = ("load options",)
    names = ("a:latest", "b:latest", "c:latest")
    chat_path = "/api/chat"
    START_S, MODEL_LOAD_S = 2, 8

    def __init__(self, service, load_s):
        super().__init__(service, self.START_S)
        self.engine = Engine(1, self)
        self._room = service.rng.choice([1, 2, 2])
        self._keep_s = service.rng.choice([5, 60, 240]) * MINUTE
        self._residents = {}

    def loaded(self):
        now = time.monotonic()
        used = {job.model for job in self.engine.running + self.engine.queue}
        for name, resident in list(self._residents.items()):
            if now > resident.expires and name not in used and not self.engine.stuck_at:
                self._unload(name, "idle unload")
        return {name: r.ready for name, r in self._residents.items() if r.ready <= now}

    def job_began(self, job):
        options = self.service.quirk == "load options" and job.connection is not None
        if job.model in self._residents and self._residents[job.model].with_options != options:
            self._unload(job.model, "other options")
            if job.target:
                self.service.probe_referee.harmed("reloaded by a probe", job.target, job.model)
        if job.model not in self._residents:
            self._make_room()
            self._residents[job.model] = Resident(time.monotonic() + self.MODEL_LOAD_S, options)
            self._residents[job.model].touch(self._keep_s)
        return max(self._residents[job.model].ready - time.monotonic(), 0)

    def job_ended(self, job):
        if job.model in self._residents:
            self._residents[job.model].touch(self._keep_s)
            if job.connection is not None:
                self.service.referee.used(job.model)

    async def generate(self, job):
        self.loaded()
        return await super().generate(job)

    async def answer(self, path, body):
        if self.loading or not body or body.get("keep_alive") != 0:
            return await super().answer(path, body)
        self.service.unload_asked(body["model"])
        await asyncio.sleep(PROBE_S)
        if not self.engine.stuck_at and body["model"] in self._residents:
            self._unload(body["model"], "model unloaded")
        return Reply({"done": True, "done_reason": "unload"})

    def route(self, path):
        if path == "/api/ps":
            models = [
                {"name": name, "digest": name, "expires_at": self._residents[name].expires_at}
                for name in self.loaded()
            ]
            return Reply({"models": models}, headers={"Date": formatdate(time.time(), usegmt=True)})
        if path == "/api/version":
            return Reply({"version": "0.12.0"})
        if path == "/api/show":
            return Reply({"capabilities": ["completion"]})
        return super().route(path)

    def completion(self, job, text, finish_reason, tokens):
        frame = {"message": {"content": text}, "done": True, "done_reason": finish_reason}
        frame |= {"eval_count": tokens, "eval_duration": tokens * 10**9 // TOKENS_PER_S}
        frame["load_duration"] = int(job.load_s * 10**9)
        return Reply(json.dumps(frame) + "\n")

    def _make_room(self):
        names = list(self._residents)
        if len(names) >= self._room:
            self._unload(min(names, key=lambda name: self._residents[name].expires), "swap")

    def _unload(self, name, why):
        del self._residents[name]
        self.service.note(why, name)
        self.service.model_left(name)


KINDS = {"llamacpp": LlamaCpp, "openai": OpenAI, "ollama": Ollama}
