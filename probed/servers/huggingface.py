"""Hugging Face's servers: TGI, TEI and `transformers serve`."""

import re
from collections.abc import Sequence
from typing import Any

from probed.model import Json
from probed.model.servers import Model, Progress, Residence
from probed.reply.fields import count, label, mapping
from probed.servers.adapter import no_probe_fits, probeable_survey, required_list, with_kind
from probed.servers.base import Ask, Survey
from probed.servers.endpoint import Deadline
from probed.servers.metrics import Gauges
from probed.servers.openai import DEFAULT_MODEL, OpenAI, model_entries

_TGI_GAUGES = Gauges(
    steps="tgi_batch_inference_success", running="tgi_batch_current_size", waiting="tgi_queue_size"
)

TRANSFORMERS_IDLE_S = 300


class Tgi(OpenAI):
    """Text Generation Inference."""

    kind = "tgi"
    hang_up_is_harmless = True

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        info = await self.description("/info", deadline, is_tgi_info)
        model = Model(
            name=self.wanted or label(info.get("model_id")) or DEFAULT_MODEL,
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
        return await self.endpoint.read_gauges(_TGI_GAUGES, timeout_s)


def is_tgi_info(body: Any) -> bool:
    return {"model_id", "max_total_tokens"} <= mapping(body).keys()


class Tei(OpenAI):
    """Text Embeddings Inference. A request of the wrong kind looks like a crash."""

    kind = "tei"
    kinds_are_exact = True
    rerank_path = "/rerank"

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        info = await self.description("/info", deadline, is_tei_info)
        kinds = mapping(info.get("model_type"))
        model = Model(
            name=self.wanted or label(info.get("model_id")) or DEFAULT_MODEL,
            digest=label(info.get("model_sha") or info.get("model_id")),
            context_length=count(info.get("max_input_length")),
        )
        sparse = mapping(kinds.get("embedding")).get("pooling") == "splade"
        if sparse or not (found := with_kind(model, kinds)):
            raise no_probe_fits([model.name])
        return Survey(models=(found,), version=label(info.get("version")))

    def rerank_body(self, model: Model, ask: Ask) -> Json:
        return {"query": ask.prompt, "texts": list(ask.passages)}


def is_tei_info(body: Any) -> bool:
    return "model_id" in mapping(body) and isinstance(body.get("model_type"), dict)


class TransformersServe(OpenAI):
    """`transformers serve`. It lists its download cache, and a request loads the model it names."""

    kind = "transformers"
    on_demand = True
    program = r"transformers\S*\s+serve\b"
    _idle_s: int | None = None  # None: unknown; 0: it has no timer

    def note_command_lines(self, lines: Sequence[str]) -> None:
        for line in lines:
            if re.search(rf"{self.program}\s+[^-\s]", line):
                self._idle_s = 0  # it keeps the model that it is started with
            elif re.search(self.program, line):
                given = re.findall(r"--model[-_]timeout[=\s]+(-?\d{1,9})\b", line)
                self._idle_s = max(int(given[-1]), 0) if given else TRANSFORMERS_IDLE_S

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        body = await self.endpoint.json("/v1/models", deadline)
        required_list(body, "data")
        self.endpoint.identified = True
        entries = model_entries(body) or {}
        if self.wanted:
            entries.setdefault(self.wanted, {})  # one from a folder is listed only while loaded
        known = {
            name: self._model(name, entry) if name == self.wanted or _chats(name, entries) else None
            for name, entry in entries.items()
        }
        return probeable_survey(known, self.wanted)

    def _model(self, name: str, entry: Json) -> Model:
        loaded = mapping(entry.get("status")).get("value") == "loaded"
        return Model(
            name=name,
            residence=Residence.READY if loaded else Residence.ASLEEP,
            expires=self._idle_s != 0,
            idle_s=self._idle_s or None,
        )


def is_transformers_listing(entries: dict[str, Json]) -> bool:
    return bool(entries) and all("value" in mapping(e.get("status")) for e in entries.values())


def _chats(name: str, entries: dict[str, Json]) -> bool:
    """Whether it is a text model: those in the cache have a date, and a preloaded one is alone."""
    return bool(entries[name].get("created")) or (len(entries) == 1 and "whisper" not in name)
