"""OpenAI-style chat: a server of no known kind, and the dialect that most others extend."""

from typing import Any, ClassVar

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import MODELS_MAX, Model
from probed.reply.fields import count, label, mapping, mappings, sequence
from probed.reply.shapes import Dialect
from probed.servers.adapter import Adapter, name_list, required_numbers
from probed.servers.base import Ask, ProbeReply, Survey
from probed.servers.endpoint import ABSENT, Deadline, json_or_none

TOP_LOGPROBS = 5
DEFAULT_MODEL = "default"  # the model of a server that lists none


class OpenAI(Adapter):
    kind = "openai"
    chat_path = "/v1/chat/completions"
    embed_path = "/v1/embeddings"
    rerank_path = "/v1/rerank"
    dialect = Dialect.OPENAI
    # Neither is standard, and a strict server refuses a field that it does not know.
    repetition_field: ClassVar[str | None] = None
    takes_template_kwargs: ClassVar[bool] = False

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        if self.wanted:
            if self.requested and not self.identified:
                await self.optional_listing(deadline)  # it may show that a model server is here
            return Survey(models=(Model(name=self.wanted),))
        entries = await self.listing(deadline)
        names = [DEFAULT_MODEL] if entries is None else list(entries)
        kept = [name for name in names if not self.endpoint.target.skips(name)]
        if len(kept) > 1:
            raise Fault(
                Cause.BAD_REQUEST,
                f"the server lists {len(names)} models and asking one may load it; "
                f"set `model` to one of {name_list(kept)}",
                setting="model",
            )
        names = list(dict.fromkeys(kept + names))[:MODELS_MAX]
        return Survey(models=tuple(Model(name=name) for name in names))

    async def listing(self, deadline: Deadline) -> dict[str, Json] | None:
        """The entries of /v1/models by name, or None if the server has no such list."""
        response = await self.endpoint.get("/v1/models", deadline)
        if response.status != 200 and response.status not in ABSENT:
            raise self.endpoint.fault(response)
        body = json_or_none(response)
        self.endpoint.identified |= is_model_listing(body)
        return model_entries(body)

    async def optional_listing(self, deadline: Deadline) -> dict[str, Json] | None:
        """Like `listing`, but also None where the route fails."""
        body = json_or_none(await self.endpoint.get_optional("/v1/models", deadline))
        self.endpoint.identified |= is_model_listing(body)
        return model_entries(body)

    async def installed(self, timeout_s: float) -> list[str]:
        return list(await self.optional_listing(Deadline(timeout_s)) or {})

    def chat_body(self, model: Model, ask: Ask) -> Json:
        body: Json = {
            "model": model.name,
            "messages": [{"role": "user", "content": ask.prompt}],
            "max_tokens": ask.max_tokens,
            "temperature": ask.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
            **penalties(ask, self.repetition_field),
        }
        if ask.logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if ask.thinking_off and self.takes_template_kwargs:
            body["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}
        if ask.schema is not None:
            schema = {"name": "probe", "schema": ask.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if ask.tools:
            body["tools"] = list(ask.tools)
        return body

    def vector(self, body: Json) -> Any:
        return next((entry.get("embedding") for entry in mappings(body.get("data"))), None)

    async def rerank(self, model: Model, ask: Ask, timeout_s: float) -> ProbeReply:
        def read(answer: Any) -> tuple[float, ...]:
            return _scores(answer, len(ask.passages))

        return await self.compute(model, ask, timeout_s, self.rerank_path, self.rerank_body, read)

    def rerank_body(self, model: Model, ask: Ask) -> Json:
        return {"model": model.name, "query": ask.prompt, "documents": list(ask.passages)}


def _scores(answer: Any, passages: int) -> tuple[float, ...]:
    """The scores in the passages' order. Servers sort them, and SGLang and TEI give a bare list."""
    results = sequence(mapping(answer).get("results", answer))
    scores = {
        count(result.get("index")): result.get("relevance_score", result.get("score", ""))
        for result in mappings(results)
    }
    in_order = [scores.get(index, "") for index in range(passages)]
    return required_numbers(
        in_order if len(results) == passages else None, "score for each passage"
    )


def model_entries(body: Any) -> dict[str, Json] | None:
    data = mapping(body).get("data")
    if not isinstance(data, list):
        return None
    return {name: entry for entry in mappings(data) if (name := label(entry.get("id")))}


def is_model_listing(body: Any) -> bool:
    """Whether this is /v1/models. An empty `data` alone could come from any API."""
    entries = model_entries(body)
    return entries is not None and (bool(entries) or body.get("object") == "list")


def penalties(ask: Ask, repetition_field: str | None) -> Json:
    """The request's penalties. Neutral ones are left out, so that the server's defaults stand."""
    fields = {}
    if ask.frequency_penalty:
        fields["frequency_penalty"] = ask.frequency_penalty
    if ask.presence_penalty:
        fields["presence_penalty"] = ask.presence_penalty
    if ask.repetition_penalty != 1 and repetition_field:
        fields[repetition_field] = ask.repetition_penalty
    return fields
