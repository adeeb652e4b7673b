"""How a request is asked again after its reply fell into a loop."""

from collections.abc import Mapping

from probed.model import Json
from probed.model.traffic import generation_params
from probed.reply.fields import merged
from probed.reply.shapes import Dialect

DEFAULT_TEMPERATURE = 0.7  # assumed where the request leaves it to the server
# For each parameter, what a retry adds and where it stops.
STEPS = {"temperature": (0.3, 1.2), "frequency_penalty": (0.4, 1.2), "presence_penalty": (0.3, 0.9)}
ANTHROPIC_TEMPERATURE_MAX = 1.0


def raised(params: Mapping[str, float]) -> dict[str, float]:
    """The temperature and the penalties for a retry. No value is lowered."""
    current = {**dict.fromkeys(STEPS, 0.0), "temperature": DEFAULT_TEMPERATURE, **params}
    return {
        name: max(current[name], min(round(current[name] + step, 2), limit))
        for name, (step, limit) in STEPS.items()
    }


def loosened(request: Json, dialect: Dialect) -> Json:
    """A request's body for the retry, with those of the values that its API has."""
    values = raised(generation_params(request))
    match dialect:
        case Dialect.OPENAI:
            return request | values
        case Dialect.OLLAMA:
            return merged(request, {"options": values})
        case Dialect.RESPONSES:
            return request | {"temperature": values["temperature"]}
        case Dialect.ANTHROPIC:
            return request | {"temperature": min(values["temperature"], ANTHROPIC_TEMPERATURE_MAX)}
