"""The requests that have a server carry on from the text of a reply that was cut.

Whether a way of asking works depends on the server and on the model's template, and a failure is
silent: the model just begins a new answer. So `CHECKS` are asked in the same way first.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from probed.model import Json
from probed.model.traffic import GENERATION_PARAMS
from probed.reply.fields import mapping, mappings, sequence, string

CHECK_TOKENS = 4

_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict", "num_predict")
# With any of these the reply is more than one plain text, or the prompt is.
_NOT_PLAIN = (
    *("tools", "functions", "format", "json_schema", "grammar", "regex", "ebnf"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("top_logprobs", "n_probs", "prompt_logprobs", "return_token_ids", "return_tokens"),
    *("echo", "suffix", "audio", "use_beam_search", "continue_final_message", "context"),
)
_CHOICE_COUNTS = ("n", "n_cmpl", "best_of")
# These are the user's words or taste, which a check neither needs nor could pass with.
_NOT_FOR_CHECKS = (*GENERATION_PARAMS, *_LIMITS, "stop", "seed", "logit_bias", "system", "user")
_OPENAI_OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "stop")


class StreamApi(StrEnum):
    """The APIs whose streams can be continued. Each value is the end of its path."""

    CHAT = "/chat/completions"
    COMPLETIONS = "/completions"
    OLLAMA_CHAT = "/api/chat"
    OLLAMA_GENERATE = "/api/generate"

    @property
    def native(self) -> bool:
        return self in {StreamApi.OLLAMA_CHAT, StreamApi.OLLAMA_GENERATE}

    @property
    def chats(self) -> bool:
        return self in {StreamApi.CHAT, StreamApi.OLLAMA_CHAT}


class Way(Enum):
    APPEND = auto()  # the text as an open last message, or at the end of the prompt
    RENDER = auto()  # Ollama renders the prompt, and gets it back raw with the text at its end


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """A request: its path and its body."""

    path: str
    body: Json

    @property
    def api(self) -> StreamApi | None:
        path = self.path.partition("?")[0].rstrip("/")
        return next((api for api in StreamApi if path.endswith(api)), None)


@dataclass(frozen=True, slots=True)
class KnownText:
    """A reply that any model finishes in one way."""

    question: str
    text: str
    goes_on: str


# A new answer begins with neither a space nor a comma.
CHECKS = (
    KnownText(
        "Repeat this: The quick brown fox jumps over the lazy dog.", "The quick brown", " fox"
    ),
    KnownText("Count from one to ten in words, with commas.", "One, two, three, four", ", five"),
)


def is_plain(ask: ApiRequest) -> bool:
    """Whether the request can only have been answered with one plain text."""
    body, api = ask.body, ask.api
    if api is None or any(map(body.get, _NOT_PLAIN)):
        return False
    if any(body.get(key) not in (None, 1) for key in _CHOICE_COUNTS):
        return False
    if body.get("logprobs") is not None and body["logprobs"] is not False:  # 0 asks for them too
        return False
    if mapping(body.get("response_format")).get("type") not in (None, "text"):
        return False
    if not api.chats:
        return isinstance(body.get("prompt"), str)
    messages = mappings(body.get("messages"))
    return bool(messages) and messages[-1].get("role") != "assistant"


def ways(ask: ApiRequest, *, ollama: bool) -> tuple[Way, ...]:
    """The ways that may work for a plain request, the likeliest first."""
    if ask.api is StreamApi.OLLAMA_GENERATE and ask.body.get("raw"):
        return (Way.APPEND,)
    append = () if ask.api is StreamApi.OLLAMA_GENERATE else (Way.APPEND,)
    render = () if _has_media(ask.body) else (Way.RENDER,)  # a rendered prompt only names them
    return (*render, *append) if ollama else (*append, *render)


def with_tokens_left(ask: ApiRequest, used: int) -> ApiRequest | None:
    """The request, with what is left of its limit of tokens. None if nothing is."""

    def lowered(values: Json) -> Json:
        limits = {key: values.get(key) for key in _LIMITS}
        return {key: n - used for key, n in limits.items() if type(n) is int and n > 0}

    options = mapping(ask.body.get("options"))
    outer, inner = lowered(ask.body), lowered(options)
    if any(left <= 0 for left in (*outer.values(), *inner.values())):
        return None
    return ApiRequest(ask.path, ask.body | outer | ({"options": options | inner} if inner else {}))


def appended(ask: ApiRequest, text: str) -> ApiRequest:
    body, api = ask.body, ask.api
    assert api
    if not api.chats:
        return ApiRequest(ask.path, body | {"prompt": body["prompt"] + text})
    messages = [*body["messages"], {"role": "assistant", "content": text}]
    # llama.cpp and Ollama leave a last assistant message open unasked. vLLM and SGLang do not.
    flags = {} if api.native else {"continue_final_message": True, "add_generation_prompt": False}
    return ApiRequest(ask.path, body | {"messages": messages} | flags)


def rendering(ask: ApiRequest) -> ApiRequest:
    """Asks Ollama for the prompt that it would run. Its /v1/completions cannot tell."""
    if ask.api is StreamApi.COMPLETIONS:
        ask = _generate(ask, ask.body["prompt"])
    body = {key: value for key, value in ask.body.items() if key != "stream_options"}
    return ApiRequest(ask.path, body | {"stream": False, "_debug_render_only": True})


def rendered_prompt(reply: object) -> str:
    return string(mapping(mapping(reply).get("_debug_info")).get("rendered_template"))


def raw(ask: ApiRequest, prompt: str) -> ApiRequest:
    """Has Ollama go on from a rendered prompt, with the request's own settings."""
    generate = _generate(ask, prompt)
    return ApiRequest(generate.path, generate.body | {"raw": True})


def checking(ask: ApiRequest, check: KnownText) -> ApiRequest:
    """A check, with any setting of the request that could change the template or the load."""
    api = ask.api
    assert api
    body = _without(ask.body, _NOT_FOR_CHECKS)
    if api.native:
        options = _without(mapping(body.get("options")), _NOT_FOR_CHECKS)
        body["options"] = options | {"temperature": 0, "num_predict": CHECK_TOKENS}
    else:
        body |= {"temperature": 0, "max_tokens": CHECK_TOKENS}
    if api.chats:
        return ApiRequest(
            ask.path, body | {"messages": [{"role": "user", "content": check.question}]}
        )
    return ApiRequest(ask.path, _without(body, ("images",)) | {"prompt": check.question + "\n"})


def _generate(ask: ApiRequest, prompt: str) -> ApiRequest:
    body, api = ask.body, ask.api
    assert api
    if api.native:
        kept = _without(body, ("messages", "system", "template", "think"))
        return ApiRequest(StreamApi.OLLAMA_GENERATE.value, kept | {"prompt": prompt})
    # As Ollama itself reads an OpenAI request.
    given = {key: body[key] for key in _OPENAI_OPTIONS if body.get(key) is not None}
    options = {"temperature": 1.0, "top_p": 1.0} | given
    if isinstance(stop := options.get("stop"), str):
        options["stop"] = [stop]
    if body.get("max_tokens") is not None:
        options["num_predict"] = body["max_tokens"]
    native = {"model": body.get("model"), "prompt": prompt, "options": options}
    return ApiRequest(StreamApi.OLLAMA_GENERATE.value, native)


def _has_media(body: Json) -> bool:
    messages = mappings(body.get("messages"))
    parts = (part for each in messages for part in sequence(each.get("content")))
    images = any(each.get("images") for each in (body, *messages))
    return images or any(mapping(part).get("type") != "text" for part in parts)


def _without(values: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in values.items() if key not in keys}
