"""The same work on a sound server, directly and through the proxy. Needs an idle machine.

    sudo .venv/bin/python -m tests.bench.same_work [--server NAME] [--work NAME] [--rounds N]

Two equal servers, each with one slot, run under a real systemd. Nothing watches the direct one.
The other has the daemon and the proxy, at default settings, so their probes count as a cost.

A workload first sends its opening prompt to both, untimed, so that both have it cached. Its rounds
then go to the two by turns, in the order AB BA AB…, which cancels a drift in the machine's speed.
Nothing refills a cache between rounds. "Probes" are the requests in the watched server's own log
beyond those in the other's. With --control there is no probed at all, which shows the noise.
"""

import argparse
import json
import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from random import Random

import ollama
import openai

from tests.support.applications import PACKAGE_TIMEOUT_S, QUESTION
from tests.support.behind_proxy import behind_proxy
from tests.support.box import Box
from tests.support.rig import MODEL, http

STAGGER_S = 0.1  # between users, so that they reach the slot in the same order both ways
LOG_DELAY_S = 0.5

# The model's own chat format, and a way to write the tool calls that it lacks.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
JINJA_TEMPLATE = """\
{{- '<|im_start|>system\\nSYSTEM' }}
{%- for tool in tools or [] %}{{ '\\n' + tool.function | tojson }}{% endfor %}
{{- '<|im_end|>\\n' }}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}</call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
""".replace("SYSTEM", SYSTEM)
GO_TEMPLATE = """\
<|im_start|>system
SYSTEM{{ range .Tools }}
{{ .Function }}{{ end }}<|im_end|>
{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}<call>{"name": "{{ .Function.Name }}", \
"arguments": {{ .Function.Arguments }}}</call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
""".replace("SYSTEM", SYSTEM)

GOODS = ("kettle", "lamp", "chair", "radio", "jacket", "camera", "pillow", "bicycle", "clock")
OPINIONS = {
    "broke within a week, and nobody answered my letters about it": 1,
    "came late and scratched, and is smaller than in the picture": 2,
    "does its job, though I had hoped for more at this price": 3,
    "works well and looks good, with only one small flaw": 4,
    "is the best that I have owned, and I use it every day": 5,
}
CITIES = ("Paris", "Rome", "Tokyo", "Madrid", "Cairo", "Ottawa", "Nairobi", "Lima", "Oslo", "Delhi")
WEATHER = {
    "name": "get_weather",
    "description": "Look up the weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CODE = """\
import json
from pathlib import Path


def load_settings(path):
    text = Path(path).read_text()
    return json.loads(text)


def save_settings(path, settings):
    text = json.dumps(settings, indent=2)
    Path(path).write_text(text)


def count_words(text):
    counts = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return counts
"""


def said(role, content):
    return {"role": role, "content": content}


class LlamaClient:
    """The openai package. Each method gives the reply as text."""

    logged_request = r"launch_slot_.*processing task"

    @staticmethod
    def start_server(box, name):
        box.write("/share/chat.jinja", JINJA_TEMPLATE)
        return box.llama("-c", 4096, "--chat-template-file", "/share/chat.jinja", name=name)

    def __init__(self, url):
        direct = openai.DefaultHttpxClient(trust_env=False)
        self._api = openai.OpenAI(
            base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=direct
        )

    def chat(self, messages, tokens, *, stream=False, **more):
        reply = self._api.chat.completions.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=tokens, stream=stream, **more
        )
        if stream:
            return "".join(each.delta.content or "" for chunk in reply for each in chunk.choices)
        message = reply.choices[0].message
        calls = [each.function for each in message.tool_calls or ()]
        return (message.content or "") + "".join(f"{c.name}({c.arguments})" for c in calls)

    def complete_line(self, prompt, tokens):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": tokens, "stop": ["\n"]}
        reply = self._api.post("/completions", body={"model": MODEL, **body}, cast_to=object)
        return reply["choices"][0]["text"]

    @staticmethod
    def call(name, arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"id": "call", "type": "function", "function": function}


class OllamaClient:
    """The same with the ollama package."""

    logged_request = r'POST +"/(api/(chat|generate)|v1/.*completions)"'

    @staticmethod
    def start_server(box, name):
        server = box.ollama(name=name, load=False)
        model = {"model": MODEL, "from": MODEL, "template": GO_TEMPLATE, "stream": False}
        status, body = http(f"{server.url}/api/create", model)
        assert status == 200, body
        server.load(keep_alive="5m")  # Ollama's default
        return server

    def __init__(self, url):
        self._api = ollama.Client(url, trust_env=False, timeout=PACKAGE_TIMEOUT_S)

    def chat(self, messages, tokens, *, stream=False, **more):
        options = {"temperature": 0, "num_predict": tokens}
        reply = self._api.chat(MODEL, messages, options=options, stream=stream, **more)
        if stream:
            return "".join(part.message.content or "" for part in reply)
        calls = [each.function for each in reply.message.tool_calls or ()]
        return (reply.message.content or "") + "".join(f"{c.name}({c.arguments})" for c in calls)

    def complete_line(self, prompt, tokens):
        options = {"temperature": 0, "num_predict": tokens, "stop": ["\n"]}
        return self._api.generate(MODEL, prompt, raw=True, options=options).response

    @staticmethod
    def call(name, arguments):
        return {"function": {"name": name, "arguments": arguments}}


# A user is a generator that sends one request at each step, and yields its reply.


def rater(client, examples=24):
    rng = Random(0)

    def review():
        opinion = rng.choice(list(OPINIONS))
        question = f"Rate from 1 to 5: The {rng.choice(GOODS)} {opinion}."
        return said("user", question), said("assistant", str(OPINIONS[opinion]))

    shown = [message for _ in range(examples) for message in review()]
    while True:
        yield client.chat([*shown, review()[0]], 4)


def agent(client):
    def ask(city):
        return said("user", f"What is the weather in {city}?")

    shown, tools = [], [{"type": "function", "function": WEATHER}]
    for city in CITIES[:3]:
        calls = [client.call(WEATHER["name"], {"city": city})]
        shown += ask(city), said("assistant", "") | {"tool_calls": calls}
    for city in cycle(CITIES[3:]):
        yield client.chat([*shown, ask(city)], 32, tools=tools)


def editor(client):
    """Asks in the middle of each line, and at its end, where there is nothing to add."""
    for line in cycle(list(re.finditer(r"(?m)^ +\w+(.*)$", CODE))):
        yield client.complete_line(CODE[: line.start(1)], 12)
        yield client.complete_line(CODE[: line.end()], 12)


def talker(client, earlier_turns=12):
    messages = []
    for good, opinion in islice(zip(cycle(GOODS), cycle(OPINIONS)), earlier_turns):
        messages += said("user", f"How is your {good}?"), said("assistant", f"It {opinion}.")
    for city in cycle(CITIES):
        messages.append(said("user", f"Tell me about {city}."))
        messages.append(said("assistant", client.chat(messages, 16, stream=True)))
        yield messages[-1]["content"]


def asker(client, question, tokens, *, stream):
    while True:
        yield client.chat([said("user", question)], tokens, stream=stream)


def mixed_users(client):
    return {
        "repeater": asker(client, "Repeat this: " + "ha " * 20, 24, stream=False),
        "rater": rater(client, examples=2),
        "reader": asker(client, QUESTION, 10, stream=True),
    }


SERVERS = {"llama-server": LlamaClient, "ollama": OllamaClient}
# The users of each workload, by name, and how many requests each of them sends in a round.
WORKLOADS = {
    "ratings": (lambda client: {"rater": rater(client)}, 4),
    "tools": (lambda client: {"agent": agent(client)}, 2),
    "code": (lambda client: {"editor": editor(client)}, 6),
    "conversation": (lambda client: {"talker": talker(client)}, 2),
    "mixed": (mixed_users, 1),
}


class Way:
    """One workload's users on one of the two servers, and what they have met."""

    def __init__(self, users):
        self._users = users
        self.replies = defaultdict(list)  # by user
        self.user_s = defaultdict(float)
        self.rounds_s = []

    def warm_up(self):
        for user in self._users.values():
            next(user)

    def play_round(self, requests):
        began = time.perf_counter()
        with ThreadPoolExecutor(len(self._users)) as pool:
            jobs = [
                pool.submit(self._play, name, requests, place * STAGGER_S)
                for place, name in enumerate(self._users)
            ]
        self.rounds_s.append(time.perf_counter() - began)
        for job in jobs:
            job.result()  # an error that a user meets ends the run

    def _play(self, name, requests, delay_s):
        time.sleep(delay_s)
        began = time.perf_counter()
        self.replies[name] += islice(self._users[name], requests)
        self.user_s[name] += time.perf_counter() - began


def requests_logged(server, client):
    time.sleep(LOG_DELAY_S)
    lines = (str(entry["MESSAGE"]) for entry in server.journal())
    return sum(bool(re.search(client.logged_request, line)) for line in lines)


def times(direct_s, proxied_s):
    return f"{direct_s:5.1f} s direct, {proxied_s:5.1f} s proxied: {proxied_s / direct_s:.3f} times"


def report(work, direct, proxied, probes, restarts, *, verbose):
    pairs = [
        pair
        for name in direct.replies
        for pair in zip(direct.replies[name], proxied.replies[name], strict=True)
    ]
    ratios = [b / a for a, b in zip(direct.rounds_s, proxied.rounds_s, strict=True)]
    print(
        f"  {work:13}{times(sum(direct.rounds_s), sum(proxied.rounds_s))}"
        f" (rounds {min(ratios):.2f} to {max(ratios):.2f});"
        f" {sum(a == b for a, b in pairs)} of {len(pairs)} replies the same,"
        f" {sum(not a for a, _ in pairs)} empty; {probes} probes; {restarts} restarts"
    )
    if len(direct.user_s) > 1:
        for name in sorted(direct.user_s):
            print(f"    {name:11}{times(direct.user_s[name], proxied.user_s[name])}")
    for a, b in pairs:
        if a != b:
            print(f"    {a!r} direct, but {b!r} proxied")
        elif verbose:
            print(f"    {a!r}")


def compare(box, client, args):
    alone, watched = (client.start_server(box, name) for name in ("alone", "watched"))
    urls = [alone.url, watched.url]
    if not args.control:
        daemon, proxy_urls = behind_proxy(box, chat=watched.target())
        daemon.wait_state("chat", "healthy", verdict="ok")
        urls[1] = proxy_urls["chat"]

    def counts():
        probes = requests_logged(watched, client) - requests_logged(alone, client)
        return probes, watched.starts

    for work in args.work or WORKLOADS:
        users, requests = WORKLOADS[work]
        ways = [Way(users(client(url))) for url in urls]
        before = counts()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Way.warm_up, ways))
        for number in range(args.rounds):
            for way in reversed(ways) if number % 2 else ways:
                way.play_round(requests)
        probes, restarts = (b - a for a, b in zip(before, counts(), strict=True))
        report(work, *ways, probes, restarts, verbose=args.verbose)
    if args.verbose:
        print(box.log(40))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", action="append", choices=SERVERS, help="default: each")
    parser.add_argument("--work", action="append", choices=WORKLOADS, help="default: each")
    parser.add_argument("--rounds", type=int, default=6, help="an even number is fairest")
    parser.add_argument("--control", action="store_true", help="run both ways without probed")
    parser.add_argument("--verbose", action="store_true", help="show each reply and the journal")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    for name in args.server or SERVERS:
        print(name)
        with Box() as box:
            compare(box, SERVERS[name], args)


if __name__ == "__main__":
    main()
