"""A pretend model behind `send`, and a clock on which to probe and judge it."""

import json
import re
from dataclasses import replace
from random import Random

from probed.config.settings import Target
from probed.detect import Token
from probed.model.causes import Fault
from probed.model.servers import Model
from probed.model.units import Run
from probed.probe.assess import HELLO
from probed.probe.baseline import SAMPLES
from probed.probe.followups.options import GaveWay
from probed.probe.followups.questions import JSON_PROMPT, KINDS
from probed.probe.followups.speed import TIMED_PROMPT
from probed.probe.models import LoadedModels, Uses
from probed.probe.verdict import judge
from probed.servers.base import ProbeReply

GREETING = "Hello, welcome to our chat about the world of technology."
LOOP = "hello " * 32
SHRUG = "That is a good question, and I am glad that you asked."
ESSAY = " ".join(f"In {1700 + 7 * n} they built {n * n} more." for n in range(3))
TOP = (("Hello", -1.47), ('"', -1.79), ("I", -2.11), ("The", -3.63), ("Sure", -3.7))
QUESTIONS = {each.prompt: (kind, each.answer) for kind in KINDS for each in KINDS[kind]}


def says(text, *, shift=0.0, logprobs=True, **fields):
    """A reply of one token a word, whose likeliest first token has lost `shift`."""
    words = re.findall(r"\s*\S+", text)
    top = (("Hello", TOP[0][1] - shift), *TOP[1:])
    usual = {
        "finish_reason": "length" if len(words) >= 32 else "stop",
        "tokens": tuple(Token(word, -1.0, top) for word in words) if logprobs else (),
        "completion_tokens": len(words) + 1,
        "tokens_per_s": 30.0,
        "first_token_s": 0.1,
        "total_s": 0.5,
    }
    return ProbeReply(request={}, text=text, **usual | fields)


def fails(cause, detail="it failed", text=""):
    return says(text, logprobs=False, finish_reason=None, fault=Fault(cause, detail))


class Pretend:
    """Healthy until a test sets an attribute. `quirk(ask)` may return a reply of its own."""

    def __init__(self):
        self.greeting = GREETING
        self.shift = 0.0
        self.speed = 30.0
        self.logprobs = True
        self.knows = set(KINDS) | {"recall"}
        self.quirk = lambda ask: None
        self.in_use = False  # optional requests give way
        self.asks = []

    async def __call__(self, ask):
        if ask.optional and self.in_use:
            raise GaveWay
        self.asks.append(ask)
        reply = self.quirk(ask) or says(
            self._text(ask.prompt),
            shift=self.shift,
            logprobs=self.logprobs and ask.logprobs,
            tokens_per_s=self.speed,
        )
        return replace(reply, request={"prompt": ask.prompt, "temperature": ask.temperature})

    def _text(self, prompt):
        if prompt in QUESTIONS:
            kind, answer = QUESTIONS[prompt]
            return f"It is {answer}." if kind in self.knows else SHRUG
        if fact := re.search(r"The dragon is (\w+)", prompt):
            return f"It is {fact[1]}." if "recall" in self.knows else SHRUG
        if "essay" in prompt:
            return ESSAY
        others = {
            JSON_PROMPT: '{"greeting": "hello"}',
            TIMED_PROMPT: "The sea is wide and deep, and its waves never come to rest.",
        }
        return others.get(prompt, self.greeting)


def on_follow_ups(reply):
    """A quirk that spares the probe's own request."""
    return lambda ask: None if ask.prompt == HELLO else reply


class Notebook:
    """A store that holds only strict JSON, and counts writes."""

    def __init__(self):
        self.pages = {}
        self.writes = 0

    def get(self, kind, key):
        return json.loads(self.pages.get((kind, key), "null"))

    def put(self, kind, key, value):
        self.pages[kind, key] = json.dumps(value, allow_nan=False)
        self.writes += 1

    def delete(self, kind, key):
        del self.pages[kind, key]

    def keys(self, kind, prefix=""):
        return [key for of, key in self.pages if of == kind and key.startswith(prefix)]


class Watch:
    """Probes `send` at 30-second steps of a clock of its own."""

    def __init__(self, *, memory=None, seed=0, **settings):
        self.send = Pretend()
        self.memory = memory or Notebook()
        self.target = Target(**{"name": "chat", "url": "http://llm.invalid"} | settings)
        self.model = Model(name="smol")
        self.version = "1"
        self.run = Run("first")
        self.idle = True
        self.idle_checks = 0
        self.undisturbing = False  # the default long prompt may be sent
        self.tools = False  # its users call tools, and the tool probe may be sent
        self.now = 0.0
        self._rng = Random(seed)
        self.restart_probed()

    def restart_probed(self):
        self.models = LoadedModels(self.target, self.memory, Uses(), self._rng)

    @property
    def asks(self):
        """The requests of the latest probe."""
        return self.send.asks

    @property
    def baseline(self):
        return self.models.baseline(self.model.name)

    async def probe(self, after=30):
        self.now += after
        self.send.asks = []
        model = self.model
        subject = {"server": "llamacpp", "version": self.version, "digest": model.digest}
        subject["probe"] = (
            "rerank" if model.reranks else "embeddings" if model.embedding else "chat"
        )
        with self.models.learning(model.name, subject, self.run) as sequence:
            if model.reranks:
                seen = await sequence.rerank(self.send, model)
            elif model.embedding:
                seen = await sequence.embed(self.send, model)
            else:
                seen = await sequence.chat(
                    self.send,
                    model,
                    self._idle,
                    self.now,
                    undisturbing=self.undisturbing,
                    tools=self.tools,
                )
        return judge(model.name, seen, self.target)

    async def probes(self, count):
        return [await self.probe() for _ in range(count)]

    async def settle(self):
        """Probe until the baseline is learned and the questions are calibrated."""
        for number in range(30):
            result = await self.probe()
            assert result.cause is None, result.detail
            if number > SAMPLES and len(self.asks) == 1:
                return self
        raise AssertionError("probed never stopped asking")

    async def _idle(self):
        self.idle_checks += 1
        return self.idle
