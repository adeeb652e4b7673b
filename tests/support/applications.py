"""Users of a real model server, and what each of them meets.

A reply is good if it is the healthy model's own at temperature 0, so that no watcher's detector is
the referee. The openai and ollama packages are as they come, but retry nothing.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import ollama
import openai

from tests.support.box import OllamaUnit
from tests.support.rig import MODEL, http

# The model copies this with a wide margin at each token, so rounding cannot change its reply.
ANSWER = "The quick brown fox jumps over the lazy dog"
QUESTION = f"Repeat this: {ANSWER} and runs into the woods near the river."
PLAIN_TIMEOUT_S = 30
PACKAGE_TIMEOUT_S = 600  # openai's default; ollama has none


def _asking(question):
    return {"model": MODEL, "messages": [{"role": "user", "content": question}]}


def plain_chat(url, max_tokens):
    """Like `package_chat`, with no package and no stream."""

    def chat(question):
        request = _asking(question) | {"temperature": 0, "max_tokens": max_tokens}
        status, body = http(f"{url}/v1/chat/completions", request, timeout=PLAIN_TIMEOUT_S)
        if not (status == 200 and isinstance(body, dict) and body.get("choices")):
            raise OSError(f"{status} {body}")
        yield body["choices"][0]["message"]["content"] or ""

    return chat


def package_chat(server, url, max_tokens, *, stream, greedy=True):
    """A function from a question to its reply's pieces, by the usual package for this server."""
    make = _ollama_chat if isinstance(server, OllamaUnit) else _openai_chat
    return make(url, max_tokens, stream, {"temperature": 0} if greedy else {})


def openai_client(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=direct)


def _openai_chat(url, max_tokens, stream, sampling):
    client = openai_client(url)

    def chat(question):
        reply = client.chat.completions.create(
            **_asking(question), **sampling, max_tokens=max_tokens, stream=stream
        )
        if stream:
            yield from (choice.delta.content or "" for chunk in reply for choice in chunk.choices)
        else:
            yield reply.choices[0].message.content or ""

    return chat


def _ollama_chat(url, max_tokens, stream, sampling):
    client = ollama.Client(url, trust_env=False, timeout=PACKAGE_TIMEOUT_S)
    options = sampling | {"num_predict": max_tokens}

    def chat(question):
        reply = client.chat(**_asking(question), options=options, stream=stream)
        yield from (part.message.content or "" for part in (reply if stream else [reply]))

    return chat


def healthy_replies(chat):
    """From a fresh server: with none, all and some of the prompt cached, which rounds otherwise."""
    cold, cached, _, partly = ("".join(chat(each)) for each in (QUESTION, QUESTION, "Hi", QUESTION))
    texts = {cold, cached, partly}
    assert all(ANSWER in text for text in texts), "the healthy model does not know the answer"
    return texts


class Reply(NamedTuple):
    kind: str  # good, garbage or error; garbage that ends in an error is garbage
    sent: float
    ended: float
    starts: int  # of the server, when the reply ended
    text: str
    error: str
    starts_at_text: int  # when its text began


def ask(server, chat, healthy):
    """With no `healthy` replies to compare with, any text is good."""
    sent, text, error, starts_at_text = time.monotonic(), "", "", 0
    try:
        for piece in chat(QUESTION):
            starts_at_text = starts_at_text if text else server.starts
            text += piece
    except Exception as failure:  # whatever a package raises, its application meets
        error = repr(failure)
    healthy = healthy or {text}
    sound = any(each.startswith(text) for each in healthy) if error else text in healthy
    kind = "garbage" if not sound else "error" if error else "good"
    return Reply(kind, sent, time.monotonic(), server.starts, text, error, starts_at_text)


@contextmanager
def user(server, chat, healthy, *, waits=True, turn=None):
    """Asks once a second, and if it `waits`, never before the last reply has ended.

    If it waits, it holds the lock `turn` during each request.
    Yields a function that gives the replies so far. At the end it waits for the rest.
    """
    requests, done = [], threading.Event()

    def send():
        due = time.monotonic()
        while not done.wait(due - time.monotonic()):
            with turn or nullcontext():
                requests.append(pool.submit(ask, server, chat, healthy))
                due += 1
                if waits:
                    due = max(due, requests[-1].result().ended)

    with ThreadPoolExecutor(2 * PLAIN_TIMEOUT_S) as pool:
        sender = pool.submit(send)
        try:
            yield lambda: [request.result() for request in requests[:] if request.done()]
        finally:
            done.set()
            sender.result()
