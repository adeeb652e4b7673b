"""OpenAI-style servers that need only a short adapter, in alphabetical order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.reply.fields import count, label, mapping, mappings, sequence
from probed.servers.adapter import no_probe_fits, probeable_survey, required_list, with_kind
from probed.servers.base import Survey
from probed.servers.endpoint import Deadline
from probed.servers.openai import DEFAULT_MODEL, OpenAI, is_model_listing, model_entries

_KOBOLD_NO_MODEL = "inactive"

# In any other of Lemonade's states, a request would bring the model back.
_LEMONADE_STATES = {
    "ready": Residence.READY,
    "in_use": Residence.READY,
    "loading": Residence.LOADING,
}

_INTERRUPTS = (
    "llama-cpp-python cuts a user's stream for any other request; start it with "
    "`--interrupt_requests false`, or set `server: openai` if that is off in its environment "
    "or config file, or on another machine"
)
_OFF = frozenset({"0", "off", "f", "false", "n", "no"})

_TABBY_NO_MODEL = "models are currently loaded"


class Infinity(OpenAI):
    """It holds all its models all the time, and has no /v1 unless it is given that prefix."""

    kind = "infinity"
    _prefix = ""

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        response = await self.endpoint.get(f"{self._prefix}/models", deadline)
        if response.status == 404:
            self._prefix = "" if self._prefix else "/v1"
            response = await self.endpoint.get(f"{self._prefix}/models", deadline)
        required_list(body := self.endpoint.checked(response), "data")
        self.endpoint.identified = True
        self.embed_path, self.rerank_path = f"{self._prefix}/embeddings", f"{self._prefix}/rerank"
        known = {
            name: with_kind(Model(name=name), sequence(entry.get("capabilities")))
            for name, entry in (model_entries(body) or {}).items()
        }
        if not any(known.values()):
            raise no_probe_fits(known)
        # With one model, it answers to any name.
        return probeable_survey(known, self.wanted if len(known) > 1 else None)


class KoboldCpp(OpenAI):
    """It lists its one text model first, and in router mode those that it could load."""

    kind = "koboldcpp"
    repetition_field = "rep_pen"
    _router = False

    @property
    def on_demand(self) -> bool:
        return self._router

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        body = await self.endpoint.json("/v1/models", deadline)
        required_list(body, "data")
        self.endpoint.identified = True
        loaded, *others = model_entries(body) or [_KOBOLD_NO_MODEL]
        self._router = bool(others)
        version = await self.version("/api/extra/version", deadline)
        if self.wanted in others:
            model = Model(name=self.wanted, residence=Residence.ASLEEP)
        elif loaded == _KOBOLD_NO_MODEL:
            model = Model(name=self.wanted or loaded, residence=Residence.ASLEEP, cannot_wake=True)
        else:
            model = Model(name=self.wanted or loaded, digest=loaded, expires=self._router)
        return Survey(models=(model,), version=version)


class Lemonade(OpenAI):
    """Its copy of Ollama's routes hides each model's kind and idle timer."""

    kind = "lemonade"
    kinds_are_exact = True
    on_demand = True
    can_unload = True
    rerank_path = "/v1/reranking"
    repetition_field = "repeat_penalty"

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        health = await self.endpoint.json("/v1/health", deadline)
        entries = mappings(required_list(health, "all_models_loaded"))
        self.endpoint.identified = True
        known = {
            name: _lemonade_loaded(name, e) for e in entries if (name := label(e.get("model_name")))
        }
        if self.wanted and self.wanted not in known:
            installed = await self.listing(deadline) or {}
            known = {
                name: _lemonade_installed(name, entry) for name, entry in installed.items()
            } | known
        return probeable_survey(known, self.wanted, label(health.get("version")))

    async def unload(self, model: Model, timeout_s: float) -> None:
        deadline = Deadline(timeout_s)
        await self.endpoint.json("/v1/unload", deadline, {"model_name": model.name})
        await self.await_unloaded(model, deadline)


def is_lemonade_health(body: Any) -> bool:
    return "all_models_loaded" in mapping(body)


def _lemonade_loaded(name: str, entry: Json) -> Model | None:
    last_use = count(entry.get("last_use"))
    model = Model(
        name=name,
        residence=_LEMONADE_STATES.get(label(entry.get("status")) or "ready", Residence.ASLEEP),
        digest=label(entry.get("checkpoint")),
        context_length=count(mapping(entry.get("recipe_options")).get("ctx_size")),
        expires=entry.get("pinned") is not True,  # `auto_evict` cannot be seen
        use_mark=None if last_use is None else str(last_use),
        in_use=entry.get("is_busy") is True,
    )
    return None if entry.get("recipe") == "cloud" else with_kind(model, [entry.get("type")])


def _lemonade_installed(name: str, entry: Json) -> Model | None:
    if entry.get("recipe") == "cloud":
        return None
    model = Model(name=name, residence=Residence.ASLEEP, expires=True)
    # Without a label, its kind shows only once somebody else has loaded it.
    return with_kind(model, sequence(entry.get("labels"))) or replace(model, cannot_wake=True)


class WouldInterrupt(Fault):
    """Any request to this server would cut a user's stream, so none is sent."""


class LlamaCppPython(OpenAI):
    """By default a request that waits, even for /v1/models, ends a user's stream."""

    kind = "llama-cpp-python"
    program = r"llama_cpp[./]server"
    repetition_field = "repeat_penalty"
    _interrupts = True
    _survey: Survey | None = None

    def note_command_lines(self, lines: Sequence[str]) -> None:
        own = [line for line in lines if re.search(self.program, line)]
        self._interrupts = not own or any(map(_interrupts, own))

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        if self._interrupts:
            await self.require_answer(deadline)  # a dead server is not merely misconfigured
            raise WouldInterrupt(Cause.BAD_REQUEST, _INTERRUPTS)
        # The list never changes, and a request for it waits behind every user's.
        self._survey = self._survey or await super().fetch_survey(deadline)
        return self._survey


def _interrupts(line: str) -> bool:
    """Whether llama-cpp-python, started with this command line, cuts streams."""
    values = re.findall(r"\s--interrupt_requests[=\s]+['\"]?(\w+)", line)
    # With a config file, it ignores its other options.
    return not values or values[-1].lower() not in _OFF or "--config_file" in line


class LocalAi(OpenAI):
    """Its copy of Ollama's routes gives names that it then refuses, and a made-up expiry."""

    kind = "localai"
    on_demand = True
    repetition_field = "repeat_penalty"

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        entries = mappings(
            required_list(await self.endpoint.json("/system", deadline), "loaded_models")
        )
        self.endpoint.identified = True
        backends = {label(entry.get("id")): label(entry.get("backend")) for entry in entries}
        listing = await self.description("/v1/models/capabilities", deadline, is_model_listing)
        kinds = model_entries(listing)
        if self.wanted and self.endpoint.target.probe != "auto":
            kinds = {self.wanted: {"capabilities": [self.endpoint.target.probe]}}
        elif kinds is None:
            detail = "LocalAI does not say which models can chat; set `model` and `probe`"
            raise Fault(Cause.BAD_REQUEST, detail, setting="model")
        known: dict[str, Model | None] = {}
        for name, entry in kinds.items():
            residence = Residence.READY if name in backends else Residence.ASLEEP
            # Its watchdog's idle timer cannot be seen, so assume one rather than pin the model.
            model = Model(name=name, residence=residence, expires=True)
            local = backends.get(name) != "cloud-proxy"
            known[name] = with_kind(model, sequence(entry.get("capabilities"))) if local else None
        return probeable_survey(known, self.wanted)


def is_localai_system(body: Any) -> bool:
    return {"backends", "loaded_models"} <= mapping(body).keys()


class TabbyApi(OpenAI):
    """Its list of models shows an admin every folder, so probed asks for the loaded one."""

    kind = "tabbyapi"
    repetition_field = "repetition_penalty"
    takes_template_kwargs = True

    @property
    def always_loads(self) -> bool:
        return True  # with `inline_model_loading`

    async def fetch_survey(self, deadline: Deadline) -> Survey:
        model = (
            await self._loaded("/v1/model", deadline, embedding=False)
            or await self._loaded("/v1/model/embedding", deadline, embedding=True)
            or Model(
                name=self.wanted or DEFAULT_MODEL, residence=Residence.ASLEEP, cannot_wake=True
            )
        )
        self.endpoint.identified = True
        return Survey(models=(model,))

    async def _loaded(self, path: str, deadline: Deadline, *, embedding: bool) -> Model | None:
        """The loaded model, whatever `model` says: asking for another may swap it out."""
        try:
            card = mapping(await self.endpoint.json(path, deadline))
        except Fault as fault:
            if _TABBY_NO_MODEL in fault.message or (embedding and fault.status == 404):
                return None
            raise
        if not (name := label(card.get("id"))):
            raise Fault(Cause.NOT_A_MODEL_SERVER, "the model's name is missing; check `server`")
        context_length = count(mapping(card.get("parameters")).get("max_seq_len"))
        return Model(name=name, embedding=embedding, context_length=context_length)


def is_tabby_info(body: Any) -> bool:
    return mapping(mapping(body).get("software")).get("name") == "TabbyAPI"
