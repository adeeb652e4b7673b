"""A fake model that knows a story, and can go on from any point of it as llama-server does."""

import re

from probed.reply.continuation import CHECKS
from tests.support.proxy import PROMPT

HELLO = "Hello there!"
STORY = (
    "The harbour woke early. Gulls circled over the boats, and men carried crates of ice along the "
    "quay. By noon the market had sold its last fish, so everybody went home to eat and to sleep."
)
TOKENS = re.findall(r" ?\w+|\W", STORY)
KNOWN = {PROMPT: STORY} | {check.question: check.text + check.goes_on for check in CHECKS}


def speaks(request):
    """For a fake's `text`."""
    first, last = request.json["messages"][0], request.json["messages"][-1]
    said = last["content"] if last.get("role") == "assistant" else ""
    text = KNOWN.get(first["content"], HELLO)
    assert text.startswith(said)
    return re.findall(r" ?\w+|\W", text.removeprefix(said))


def starts_anew(request):
    """As where the template closes the last assistant message."""
    return re.findall(r" ?\w+|\W", KNOWN.get(request.json["messages"][0]["content"], HELLO))


def about_the_harbour(server):
    """The user's request, and its continuations."""
    return [each for each in server.chats if each.json["messages"][0]["content"] == PROMPT]
