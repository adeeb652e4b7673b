"""The tool call that a deep probe asks for, and what is wrong with the answer. No I/O."""

import json

from probed.detect import visible_text
from probed.reply.reader import Call
from probed.servers.base import ProbeReply
from probed.text import quote

# The request never varies, so that a model which made the call once has no reason to miss it.
TOOL_PROMPT = "What is the weather in Paris? Use the tool."
TOOL_NAME, CITY = "get_weather", "Paris"
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}
TOOL_TOKENS = 128  # a model may say a sentence before the call


def call_as_text(reply: ProbeReply) -> bool:
    """Whether the model wrote the call, and the server did not turn it into one."""
    text = visible_text(reply.text)
    return not reply.calls and TOOL_NAME in text and CITY in text.partition(TOOL_NAME)[2]


def call_problem(reply: ProbeReply) -> str:
    """Why the reply is not the call that was asked for, or ""."""
    text = visible_text(reply.text)
    if call_as_text(reply):
        return f"the call came as plain text: {quote(text)}"
    if not reply.calls:
        return f"it called no tool, and replied {quote(text)}" if text else "it called no tool"
    return next(filter(None, map(_problem_in, reply.calls)), "")


def _problem_in(call: Call) -> str:
    if call.name != TOOL_NAME:
        return f"it called {quote(call.name)}, not {quote(TOOL_NAME)}"
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return f"its arguments are not valid JSON: {quote(call.arguments)}"
    city = arguments.get("city") if isinstance(arguments, dict) else None
    if not (isinstance(city, str) and CITY.lower() in city.lower()):
        return f"its arguments do not name the city: {quote(call.arguments)}"
    return ""
