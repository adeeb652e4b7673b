"""Hugging Face's Text Embeddings Inference. A request of the wrong kind looks like a crash."""

from typing import Any

from probed.model import Json
from probed.model.servers import Model
from probed.reply.fields import count, label, mapping
from probed.servers.abilities import able, no_probe_fits
from probed.servers.base import Ask, Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import UNNAMED, OpenAI


class Tei(OpenAI):
    kind = "tei"
    rerank_path = "/rerank"

    async def look(self, deadline: Deadline) -> Survey:
        info = await self.description("/info", deadline, is_tei_info)
        kinds = mapping(info.get("model_type"))
        model = Model(
            name=self.wanted or label(info.get("model_id")) or UNNAMED,
            digest=label(info.get("model_sha") or info.get("model_id")),
            context_length=count(info.get("max_input_length")),
        )
        sparse = mapping(kinds.get("embedding")).get("pooling") == "splade"
        if sparse or not (found := able(model, kinds)):
            raise no_probe_fits([model.name])
        return Survey(models=(found,), version=label(info.get("version")))

    def rerank_body(self, model: Model, ask: Ask) -> Json:
        return {"query": ask.prompt, "texts": list(ask.passages)}


def is_tei_info(body: Any) -> bool:
    return "model_id" in mapping(body) and isinstance(body.get("model_type"), dict)
