"""Finds out which kind of server a URL leads to, with GETs that load, wake and swap nothing."""

import asyncio
from collections.abc import Callable
from typing import Any

from probed.config.settings import Target
from probed.model.causes import Cause, Fault
from probed.reply.errors import web_page_fault
from probed.reply.fields import label, mapping
from probed.reply.frames import is_html
from probed.servers.base import Server
from probed.servers.endpoint import (
    ABSENT,
    LLAMA_CPP_HEADER,
    OPTIONAL_S,
    Deadline,
    Endpoint,
    json_or_none,
)
from probed.servers.huggingface import (
    Tei,
    Tgi,
    TransformersServe,
    is_tei_info,
    is_tgi_info,
    is_transformers_listing,
)
from probed.servers.llamacpp import LlamaCpp, is_llamacpp_props
from probed.servers.llamaswap import LlamaSwap
from probed.servers.lmstudio import LmStudio, is_v0_listing, is_v1_listing
from probed.servers.ollama import Ollama
from probed.servers.openai import OpenAI, is_model_listing, model_entries
from probed.servers.others import (
    Infinity,
    KoboldCpp,
    Lemonade,
    LlamaCppPython,
    LocalAi,
    TabbyApi,
    is_lemonade_health,
    is_localai_system,
    is_tabby_info,
)
from probed.servers.sglang import Sglang
from probed.servers.vllm import LmDeploy, Vllm
from probed.transport import Response, Transport

_ADAPTERS: dict[str, Callable[[Endpoint], Server]] = {
    adapter.kind: adapter
    for adapter in (
        Infinity,
        KoboldCpp,
        Lemonade,
        LlamaCpp,
        LlamaCppPython,
        LmDeploy,
        LmStudio,
        LocalAi,
        Ollama,
        OpenAI,
        Sglang,
        TabbyApi,
        Tei,
        Tgi,
        TransformersServe,
        Vllm,
    )
}
_ADAPTERS[LlamaSwap.kind] = lambda endpoint: LlamaSwap(endpoint, recognise)

# The kind of server, by the `owned_by` that it gives its models in /v1/models.
_OWNERS = {
    adapter.kind: adapter.kind
    for adapter in (LlamaCpp, LlamaSwap, Vllm, Sglang, Lemonade, KoboldCpp, LmDeploy, Infinity)
} | {"tabbyAPI": TabbyApi.kind}
_FASTAPI_404 = b'{"detail":"Not Found"}'
# The titles of FastAPI's page /docs.
_TITLES = {b"llama.cpp Python API": LlamaCppPython.kind, b"Infinity - Embedding": Infinity.kind}
# Weaker evidence, for when a server's own routes fail. Probed as `openai`, it would load models.
_USUAL_OWNERS = {"library": Ollama.kind, "organization_owner": LmStudio.kind}


def _has(*keys: str) -> Callable[[Any], bool]:
    return lambda body: all(key in mapping(body) for key in keys)


# A route, a test of its JSON, and the kind that this identifies. The first match wins.
# Servers copy each other's routes, so the bodies decide, and imitators come before Ollama.
_SIGNATURES: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    ("/v1/health", is_lemonade_health, Lemonade.kind),
    ("/system", is_localai_system, LocalAi.kind),
    ("/api/version", _has("version"), Ollama.kind),
    ("/api/v1/models", is_v1_listing, LmStudio.kind),
    ("/api/v0/models", is_v0_listing, LmStudio.kind),
    ("/info", is_tgi_info, Tgi.kind),
    ("/info", is_tei_info, Tei.kind),
    ("/.well-known/serviceinfo", is_tabby_info, TabbyApi.kind),
    ("/props", is_llamacpp_props, LlamaCpp.kind),
)


async def connect(target: Target, transport: Transport, timeout_s: float) -> Server:
    """The adapter for a target. Raises Fault while `server: auto` cannot be sure."""
    endpoint = Endpoint(target, transport)
    if target.server != "auto":
        return _ADAPTERS[target.server](endpoint)
    return await recognise(endpoint, Deadline(timeout_s))


async def recognise(endpoint: Endpoint, deadline: Deadline) -> Server:
    kind = await _kind(endpoint, deadline)
    # Ollama may be a guess, which its first survey settles.
    endpoint.identified |= kind not in {OpenAI.kind, Ollama.kind}
    return _ADAPTERS[kind](endpoint)


async def _kind(endpoint: Endpoint, deadline: Deadline) -> str:
    # llama-swap comes first, because it passes other routes on to a model that it loads for them.
    running = await endpoint.try_request("/running", deadline)
    if isinstance(mapping(json_or_none(running)).get("running", ""), list | None):
        return LlamaSwap.kind
    if running and running.headers.get("Server") == LLAMA_CPP_HEADER:
        return LlamaCpp.kind
    # llama-cpp-python comes before /v1/models, which would cut a user's stream.
    fastapi = bool(running and running.body == _FASTAPI_404)
    fetch = endpoint.get if fastapi else endpoint.try_request
    if (fastapi or not running) and (kind := _titled(await fetch("/docs", deadline))):
        return kind
    models = await _models(endpoint, deadline, not_swap=bool(running and running.status in ABSENT))
    if kind := _owner(models):
        return kind
    if fastapi and await _is_transformers(endpoint, deadline, models):
        return TransformersServe.kind
    paths = dict.fromkeys(path for path, _, _ in _SIGNATURES)
    answers = await asyncio.gather(*(endpoint.try_request(path, deadline) for path in paths))
    bodies = dict(zip(paths, map(json_or_none, answers), strict=True))
    for path, matches, kind in _SIGNATURES:
        if matches(bodies[path]) and (
            kind != Ollama.kind
            or (_may_be_ollama(models) and await _lists_running_models(endpoint, deadline))
        ):
            return kind
    if all(map(_is_definite, (running, models, *answers))):
        return OpenAI.kind
    # Either it always treats unknown routes so, or it has just gone down.
    models = await endpoint.get("/v1/models", deadline)
    _require_definite(endpoint, models)
    if not all(map(_is_definite, answers)):
        if _may_be_ollama(models) and _has("models")(
            json_or_none(await endpoint.try_request("/api/ps", deadline))
        ):
            return Ollama.kind
        for owner in _owners(models) & _USUAL_OWNERS.keys():
            return _USUAL_OWNERS[owner]
    return _owner(models) or OpenAI.kind


async def _models(endpoint: Endpoint, deadline: Deadline, *, not_swap: bool) -> Response | None:
    """GET /v1/models. Its failure raises Fault only if it is needed to rule out llama-swap."""
    if not_swap:
        models = await endpoint.try_request("/v1/models", deadline)
        if models is None or models.status >= 500:
            return models
    else:
        models = await endpoint.get("/v1/models", deadline)
    _require_definite(endpoint, models)
    return models


def _owners(models: Response | None) -> set[str]:
    return {
        label(entry.get("owned_by"))
        for entry in (model_entries(json_or_none(models)) or {}).values()
    }


def _owner(models: Response | None) -> str | None:
    owners = _owners(models)
    return _OWNERS.get(owners.pop()) if len(owners) == 1 else None


def _titled(page: Response | None) -> str | None:
    return next((kind for title, kind in _TITLES.items() if page and title in page.body), None)


async def _is_transformers(endpoint: Endpoint, deadline: Deadline, models: Response | None) -> bool:
    entries = model_entries(json_or_none(models))
    if entries != {}:
        return is_transformers_listing(entries or {})
    # Nothing is downloaded yet. This route takes only a POST.
    response = await endpoint.try_request("/load_model", deadline)
    return bool(response and response.status == 405)


def _may_be_ollama(models: Response | None) -> bool:
    """Whether the models' names fit Ollama, which tags every name. Its imitators do not."""
    names = model_entries(json_or_none(models))
    return not names or any(":" in name for name in names) or "library" in _owners(models)


def _is_definite(response: Response | None) -> bool:
    return response is not None and response.status in {200, *ABSENT}


async def _lists_running_models(endpoint: Endpoint, deadline: Deadline) -> bool:
    """Whether it has /api/ps, which tells Ollama from others that have an /api/version."""
    try:
        response = await endpoint.get("/api/ps", deadline.part(OPTIONAL_S))
    except Fault as fault:
        if fault.cause is not Cause.TIMEOUT:
            raise
        return True  # it holds that route back while a model loads
    return response.status >= 500 or _has("models")(json_or_none(response))


def _require_definite(endpoint: Endpoint, models: Response) -> None:
    """Raise Fault for a server that is loading, failing or refusing the key: it may be any kind."""
    if models.status == 200 and is_html(models.body):
        raise web_page_fault(models.status)
    if models.status != 200 and models.status not in ABSENT:
        raise endpoint.fault(models)
    endpoint.identified |= is_model_listing(json_or_none(models))
