"""What `tests/rig/more-servers` recorded, replayed byte for byte."""

import pytest

from probed.probe.assess import assess_embedding, assess_ranking
from tests.support.recordings import look, replay

LINES = ["python -m llama_cpp.server --interrupt_requests false"]


@pytest.mark.parametrize(
    ("name", "kind", "probes"),
    [
        ("llama-1.0.0-chat", "llamacpp", ["chat"]),
        ("llama-1.0.0-reranker", "llamacpp", ["rerank"]),
        ("llama-1.0.0-router", "llamacpp", ["rerank"]),
        ("llama-cpp-python-0.3.38", "llama-cpp-python", ["chat"]),
        ("transformers-5.27.1-loaded", "transformers", ["chat"]),
        ("transformers-5.27.1-unloaded", "transformers", []),
        ("infinity-0.0.78", "infinity", ["embeddings", "rerank"]),
    ],
)
async def test_a_real_server_is_known_and_passes(name, kind, probes):
    async with replay(name) as fake:
        found, replies = await look(fake.url, LINES)
    kinds = ["rerank" if m.reranks else "embeddings" if m.embedding else "chat" for m in replies]
    assert (found, kinds) == (kind, probes)
    for probe, reply in zip(probes, replies.values(), strict=True):
        assert reply.fault is None
        if probe == "chat":
            assert "Hello" in reply.text
        else:
            assert (assess_ranking if probe == "rerank" else assess_embedding)(reply).cause is None
