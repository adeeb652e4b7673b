"""What passes on both sides of the proxy for one user's request, and how a client reads it."""

import json
import time
from dataclasses import dataclass, field

from tests.simulation.engine import Job

QUESTION = "Tell me"
CERTAIN_GARBAGE = "G" * 64
USER_TAG, ASSISTANT_TAG = "<user>", "<assistant>"  # the models' template
# What every model knows, by a word of the question.
KNOWN = {
    "fox": "The quick brown fox jumps over the lazy dog.",
    "Count": "One, two, three, four, five, six, seven, eight, nine, ten.",
}


@dataclass
class Send:
    """One arrival of a request at the server or its spare."""

    request: bytes
    spare: bool
    began: float = field(default_factory=lambda: time.monotonic())
    ended: float | None = None
    reply: bytes = b""
    outcome: str = ""  # as `Server.generate` gives it; empty if the proxy hung up first
    opened_at: float | None = None  # when the first text was written
    ran_away_at: float | None = None  # when a stream's run grew longer than any sound one

    def __post_init__(self):
        self.body = body = json.loads(self.request.partition(b"\r\n\r\n")[2])
        self.renders = bool(body.get("_debug_render_only"))
        # `so_far` is the start of the answer, which the model is to go on from.
        if body.get("raw"):
            prompt = body["prompt"].removeprefix(USER_TAG)
            self.question, _, self.so_far = prompt.partition(ASSISTANT_TAG)
        else:
            self.question, *answer = (message["content"] for message in body["messages"])
            self.so_far = "".join(answer)
        self.known = next((text for word, text in KNOWN.items() if word in self.question), None)


@dataclass
class Trip:
    """One user's request through the proxy, as seen from both sides of it."""

    job: Job
    request: bytes
    prompts: str  # from a sound server: prose, a crash, a runaway, or one of SHORT_REPLIES
    uncut: list[str]  # the pieces of a sound model's stream
    sends: list[Send] = field(default_factory=list)  # that have a model answer the user
    asides: list[Send] = field(default_factory=list)  # the proxy's checks, and renderings
    received: bytes = b""
    opened_at: float | None = None  # when the user had the first text
    gave_up: bool = False

    @property
    def continuations(self):
        return [send for send in self.sends if send.so_far]

    @property
    def refused(self):
        """By the proxy, in place of a reply or in a stream's last frame."""
        return b'"probed: ' in self.received

    @property
    def outcome(self):
        if self.gave_up:
            return "gave up"
        if CERTAIN_GARBAGE in text_of(self.received):
            return "garbage"
        return "refused" if self.refused or not self.sends else self.sends[-1].outcome


def frames_of(response):
    """No frame here spans two lines or two chunks."""
    lines = (line.removeprefix(b"data: ") for line in response.splitlines())
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def text_of(response, *, raw=False):
    """As a chat client reads it. `raw`: or one of Ollama's /api/generate."""
    texts = []
    for frame in frames_of(response):
        [choice] = frame.get("choices", [frame])
        texts.append(choice.get("delta", choice.get("message", {})).get("content", ""))
        texts.append(frame.get("response", "") if raw else "")
    return "".join(texts)


def is_last(frame):
    return bool(frame.get("done") or frame.get("choices", [{}])[0].get("finish_reason"))


def http_message(first_line, body, *headers):
    text = json.dumps(body)
    lines = [first_line, "Host: box", "Connection: close", *headers, f"Content-Length: {len(text)}"]
    return "\r\n".join([*lines, "", text]).encode()
