"""Streams of a real server that is killed in mid-reply, as the usual packages read them."""

import time
from dataclasses import dataclass, field

import ollama

from tests.support.applications import PACKAGE_TIMEOUT_S, openai_client
from tests.support.box import OllamaUnit
from tests.support.rig import MODEL

# The model copies this with a wide margin at each token, so rounding cannot change its reply.
TEXT = (
    "The quick brown fox jumps over the lazy dog and runs into the woods near the river and swims"
    " to the other side and climbs up the green hill and sleeps under an old oak tree until the sun"
    " comes up"
)
QUESTION = f"Repeat this: {TEXT}"
MAX_TOKENS = 32  # fewer than the text has, so a continuation must keep to what is left of them
OPENAI_APIS = ("openai-chat", "openai-completions")
OLLAMA_APIS = ("ollama-chat", "ollama-generate")


@dataclass
class Streamed:
    """Two are equal if an application cannot tell them apart."""

    text: str = ""
    ids: int = 0  # how many different ones
    finishes: list[str] = field(default_factory=list)
    usage: tuple[int, int] | None = None  # tokens of the prompt and of the reply
    error: str = ""
    pause_s: float = field(default=0, compare=False)  # the longest between two pieces
    before_pause: str = field(default="", compare=False)


def read_stream(server, url, api, *, seed=0, cut=None, cut_after=8):
    """Calls `cut` after that many pieces. `seed` makes it another request with the same reply."""
    streamed, pieces, ids = Streamed(), 0, set()
    read = _read_ollama if api in OLLAMA_APIS else _read_openai
    piece_at = None
    try:
        for piece, reply_id, finish, usage in read(server, url, api, seed):
            ids |= {reply_id} - {None}
            streamed.finishes += filter(None, [finish])
            streamed.usage = usage or streamed.usage
            if not piece:
                continue
            now = time.monotonic()
            if piece_at and now - piece_at > streamed.pause_s:
                streamed.pause_s, streamed.before_pause = now - piece_at, streamed.text
            streamed.text, pieces, piece_at = streamed.text + piece, pieces + 1, now
            if cut and pieces == cut_after:
                cut()
    except Exception as failure:  # whatever a package raises, its application meets
        streamed.error = repr(failure)
    streamed.ids = len(ids)
    return streamed


def _read_openai(server, url, api, seed):
    client = openai_client(url)
    request = {"model": MODEL, "temperature": 0, "max_tokens": MAX_TOKENS, "seed": seed}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    if api == "openai-chat":
        messages = [{"role": "user", "content": QUESTION}]
        chunks = client.chat.completions.create(messages=messages, **request)
    elif isinstance(server, OllamaUnit):  # which applies the template here too
        chunks = client.completions.create(prompt=QUESTION, **request)
    else:
        prompt = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
        chunks = client.completions.create(prompt=prompt, **request)
    for chunk in chunks:
        usage = chunk.usage and (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
        if not chunk.choices:
            yield "", chunk.id, None, usage
        for choice in chunk.choices:
            text = choice.delta.content if api == "openai-chat" else choice.text
            yield text, chunk.id, choice.finish_reason, usage


def _read_ollama(server, url, api, seed):
    client = ollama.Client(url, trust_env=False, timeout=PACKAGE_TIMEOUT_S)
    request = {"stream": True, "options": {"temperature": 0, "num_predict": MAX_TOKENS}}
    request["options"]["seed"] = seed
    chats = api == "ollama-chat"
    if chats:
        parts = client.chat(MODEL, [{"role": "user", "content": QUESTION}], **request)
    else:
        parts = client.generate(MODEL, QUESTION, **request)
    for part in parts:
        usage = (part.prompt_eval_count, part.eval_count) if part.done else None
        yield part.message.content if chats else part.response, None, part.done_reason, usage


def killer(server, *, runner=False):
    """A function that kills the unit's main process, or Ollama's runner, with little delay."""
    pid = int(server.show("MainPID"))
    if runner:
        children = server.box.run("sh", "-c", f"cat /proc/{pid}/task/*/children").stdout
        (pid,) = map(int, children.split())
    assert pid > 1, f"{server.unit} is not running"
    return lambda: server.box.run("sh", "-c", f"kill -9 {pid}")
