"""What a model can be asked, by its server's own words. A model of unknown kind is not asked."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.reply.fields import label
from probed.servers.adapter import narrowed, some, unknown_model
from probed.servers.base import Survey

_RERANKS = frozenset({"rerank", "reranker", "reranking"})
_EMBEDS = frozenset({"embed", "embedding", "embeddings"})
_CHATS = frozenset({"chat", "llm"})


def able(model: Model, abilities: Iterable[Any]) -> Model | None:
    """The model with its kind, or None if no probe fits it.

    Chat comes last, because servers that guess give that ability to nearly every model.
    """
    words = set(map(label, abilities))
    if words & _RERANKS:
        return replace(model, reranks=True)
    if words & _EMBEDS:
        return replace(model, embedding=True)
    return model if words & _CHATS else None


def askable(known: Mapping[str, Model | None], wanted: str | None, version: str = "") -> Survey:
    """A survey without the models that no probe fits. `known` has None for those."""
    held = [model for model in known.values() if model and model.residence is not Residence.ASLEEP]
    if wanted is None:
        return narrowed(held, None, version)
    if wanted not in known:
        raise unknown_model(wanted, known)
    if known[wanted] is None:
        raise no_probe_fits([wanted])
    return narrowed(held, known[wanted], version)


def no_probe_fits(names: Iterable[str]) -> Fault:
    detail = f"no probe fits {some(names)}: probed asks local models that chat, embed or rerank"
    return Fault(Cause.BAD_REQUEST, detail)
