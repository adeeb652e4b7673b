"""The opt-in probe of output under a JSON schema."""

import json
import math
from contextlib import suppress

from probed.detect import visible_text
from probed.model.causes import SILENCE, Cause
from probed.probe.followups.asking import Asker
from probed.probe.followups.options import STILL_THINKING, NoEvidence
from probed.probe.verdict import Observation
from probed.text import quote

JSON_EVERY_S = 600
JSON_TOKENS = 64
JSON_PROMPT = 'Reply in JSON with the key "greeting", set to "hello" or "hi".'
JSON_SCHEMA = {
    "type": "object",
    "properties": {"greeting": {"type": "string", "enum": ["hello", "hi"]}},
    "required": ["greeting"],
    "additionalProperties": False,
}

_NOT_ABOUT_THE_SCHEMA = SILENCE | {Cause.OVERLOADED, Cause.LOADING, Cause.REFUSED}


class JsonCheck:
    """Whether output follows a JSON schema. Asks no sooner after a failure: that can be a crash."""

    def __init__(self) -> None:
        self._due = -math.inf
        self._problem = ""

    async def run(self, found: Observation, asker: Asker, now: float) -> None:
        if now >= self._due:
            self._due = now + JSON_EVERY_S
            with suppress(NoEvidence):
                self._problem = await _json_problem(asker)
        found.schema_problem = self._problem


async def _json_problem(asker: Asker) -> str:
    assessed = await asker.hear(JSON_PROMPT, JSON_TOKENS, JSON_SCHEMA)
    reply = assessed.reply
    if assessed.cause in _NOT_ABOUT_THE_SCHEMA:
        raise NoEvidence(assessed.detail)
    if reply.fault:
        return f"a plain request passes, but one with a JSON schema fails: {reply.fault.detail}"
    text = visible_text(reply.text)
    if not text and reply.finish_reason == "length":
        raise NoEvidence(STILL_THINKING)
    with suppress(ValueError, RecursionError):
        if json.loads(text) in ({"greeting": "hello"}, {"greeting": "hi"}):
            return ""
    return f"the reply does not match the JSON schema: {quote(text)}"
