"""Hugging Face's Text Generation Inference."""

from typing import Any

from probed.model import Json
from probed.model.servers import Model, Progress
from probed.reply.fields import count, label, mapping
from probed.servers.base import Ask, Survey
from probed.servers.endpoint import Deadline
from probed.servers.metrics import Gauges
from probed.servers.openai import UNNAMED, OpenAI

_GAUGES = Gauges(
    steps="tgi_batch_inference_success", running="tgi_batch_current_size", waiting="tgi_queue_size"
)


class Tgi(OpenAI):
    kind = "tgi"
    hang_up_is_harmless = True

    async def look(self, deadline: Deadline) -> Survey:
        info = await self.description("/info", deadline, is_info)
        model = Model(
            name=self.wanted or label(info.get("model_id")) or UNNAMED,
            digest=label(info.get("model_sha") or info.get("model_id")),
            context_length=count(info.get("max_total_tokens")),
        )
        return Survey(models=(model,), version=label(info.get("version")))

    def chat_body(self, model: Model, ask: Ask) -> Json:
        body = super().chat_body(model, ask)
        # TGI adds 2 to `presence_penalty` and uses that as its repetition penalty.
        body.pop("presence_penalty", None)
        if ask.repetition_penalty != 1:
            body["presence_penalty"] = round(ask.repetition_penalty - 2, 6)
        if ask.schema is not None:
            body["response_format"] = {"type": "json", "value": ask.schema}
        return body

    async def progress(self, model: Model, timeout_s: float) -> Progress | None:
        return await _GAUGES.scrape(self.endpoint, Deadline(timeout_s))


def is_info(body: Any) -> bool:
    return {"model_id", "max_total_tokens"} <= mapping(body).keys()
