"""One process of a model server, in each of three protocols."""

import asyncio
import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import formatdate

from tests.simulation.engine import TOKENS_PER_S, Engine, Job
from tests.simulation.network import Reply, refused, reset
from tests.simulation.scenario import FAULTS, MINUTE

PROBE_S = 0.2
GARBAGE = "again " * 32
SENTENCE = "That is not something I can tell you much about, sorry to say."
STUCK = {"hang", "spin", "wedged"}


@dataclass
class Fault:
    kind: str
    since: float
    model: str | None = None  # None: all of them
    incurable_until: float = 0
    survived: int = 0  # attempts, since it became curable


class Server:
    """What the protocols share. `service` has the fault, which can outlive a process."""

    counters = False
    on_demand = False
    faults = tuple(kind for kind in FAULTS if kind != "wedged")
    names = ("smol",)
    chat_path = "/v1/chat/completions"

    def __init__(self, service, load_s):
        self.service = service
        self.started = time.monotonic()
        self.ready = self.started + load_s
        self.engine = Engine(service.slots, self)
        self.greeted = False  # it has given probed a good greeting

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
        """What a request comes to: ok, garbage, errors, full or reset."""
        if self.engine.full or self._fault_of(job) == "wedged":
            return "full"
        if self._fault_of(job) == "errors":
            self.job_ended(job)
            return "errors"
        if not await self.engine.serve(job):
            return "reset"
        return "garbage" if self._fault_of(job) == "garbage" else "ok"

    async def answer(self, path, body):
        """A request by probed."""
        if self.loading:
            return self.while_loading()
        if path != self.chat_path:
            return self.route(path) or Reply({"error": "not found"}, 404)
        greeting = "hello" in body["messages"][-1]["content"].lower()
        outcome = await self.generate(Job(body["model"], PROBE_S))
        if greeting and outcome == "ok":
            outcome = self.service.greet(body["model"], body["user"])
        if outcome == "reset":
            raise reset()
        if outcome == "full":
            self.service.note("probe refused as overloaded")
            return Reply({"error": {"message": "the queue is full"}}, 429)
        if outcome == "errors":
            return Reply({"error": {"message": "CUDA error: unspecified launch failure"}}, 500)
        if outcome == "garbage":
            return self.completion(GARBAGE, "length")
        return self.completion("Hello!" if greeting else SENTENCE, "stop")

    def while_loading(self):
        raise refused()

    def route(self, path):
        if path == "/v1/models":
            return Reply({"data": [{"id": name} for name in self.names]})
        return None

    def completion(self, text, finish_reason):
        frame = {
            "choices": [{"delta": {"content": text}, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 12, "completion_tokens": len(text.split())},
            "timings": {"predicted_per_second": TOKENS_PER_S},
        }
        return Reply(f"data: {json.dumps(frame)}\n\ndata: [DONE]\n\n")

    def _fault_of(self, job):
        fault = self.service.fault
        return fault.kind if fault and fault.model in (None, job.model) else None


class OpenAI(Server):
    """No counters, and the port is closed while it loads."""


class LlamaCpp(Server):
    counters = True
    faults = FAULTS

    def while_loading(self):
        return Reply({"error": {"message": "Loading model", "code": 503}}, 503)

    def route(self, path):
        if path == "/props":
            settings = {"default_generation_settings": {"n_ctx": 4096}, "build_info": "b1"}
            return Reply({"model_alias": self.names[0], "endpoint_metrics": True, **settings})
        if path == "/metrics":
            wedged = bool(self.service.fault and self.service.fault.kind == "wedged")
            return Reply(
                f"llamacpp:n_decode_total {int(self.engine.worked_s() * TOKENS_PER_S)}\n"
                f"llamacpp:requests_processing {len(self.engine.running) or int(wedged)}\n"
                f"llamacpp:requests_deferred {len(self.engine.queue)}\n"
            )
        return super().route(path)


@dataclass
class Resident:
    ready: float
    expires: float = 0
    expires_at: str = ""  # by the wall clock, as it was when the last request ended

    def touch(self, keep_s):
        left_s = max(self.ready - time.monotonic(), 0) + keep_s
        self.expires = time.monotonic() + left_s
        self.expires_at = datetime.fromtimestamp(time.time() + left_s, UTC).isoformat()


class Ollama(Server):
    """Loads models on demand, swaps them, and unloads idle ones. A model's fault goes with it."""

    on_demand = True
    faults = ("garbage", "errors", "hang", "spin", "dead", "crash_loop", "blip")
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
        if job.model not in self._residents:
            self._make_room()
            self._residents[job.model] = Resident(time.monotonic() + self.MODEL_LOAD_S)
            self._residents[job.model].touch(self._keep_s)
        return max(self._residents[job.model].ready - time.monotonic(), 0)

    def job_ended(self, job):
        if job.model in self._residents:
            self._residents[job.model].touch(self._keep_s)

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

    def completion(self, text, finish_reason):
        tokens = len(text.split())
        frame = {"message": {"content": text}, "done": True, "done_reason": finish_reason}
        frame |= {"eval_count": tokens, "eval_duration": tokens * 10**9 // TOKENS_PER_S}
        return Reply(json.dumps(frame) + "\n")

    def _make_room(self):
        fault, scenario = self.service.fault, self.service.world.scenario
        kept = fault.model if fault and not scenario.broken_models_swap else None
        names = [name for name in self._residents if name != kept]
        if names and len(self._residents) >= self._room:
            self._unload(min(names, key=lambda name: self._residents[name].expires), "swap")

    def _unload(self, name, why):
        del self._residents[name]
        self.service.note(why, name)
        self.service.model_left(name)


KINDS = {"llamacpp": LlamaCpp, "openai": OpenAI, "ollama": Ollama}
