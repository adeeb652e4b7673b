"""A real reranker on a real llama-server, under systemd."""

import pytest

from tests.support import rig
from tests.support.box import QUICK, LlamaUnit


def reranker(box):
    model, program = (
        f"/opt/rig/{path.relative_to(rig.cache_dir())}"
        for path in (rig.reranker(), rig.rig().llama_server)
    )
    llama, copy = LlamaUnit(box, "llama", None), "/share/llama/smol.gguf"
    command = [program, "-m", copy, "--port", llama.port, *rig.LLAMA_ARGS, "--reranking"]
    llama.install(f"install -D -m 644 {model} {copy}", command, "")
    return llama


def test_a_reranker_is_left_alone_until_its_weights_are_damaged(box):
    llama = reranker(box)
    probed = box.probed({"defaults": QUICK, "targets": {"rank": llama.target()}})
    probed.wait_probes("rank", 6)
    status = probed.wait_state("rank", "healthy", restarts=0)
    assert "scored a relevant passage" in status["reason"]
    assert llama.starts == 1

    llama.corrupt("head")
    assert rig.http(f"{llama.url}/health")[0] == 200
    probed.wait_state("rank", "healthy", restarts=1)
    [incident] = probed.get("/incidents")[1]["incidents"]
    assert (incident["cause"], incident["outcome"], llama.starts) == ("wrong_answer", "cured", 2)


@pytest.mark.parametrize("probe", ["embeddings", "chat"])
def test_the_wrong_probe_is_a_mistake_in_the_config(box, probe):
    llama = reranker(box)
    probed = box.probed({"defaults": QUICK, "targets": {"rank": llama.target(probe=probe)}})
    probed.wait_probes("rank", 6)
    status = probed.wait_state("rank", "misconfigured", restarts=0)
    assert "reranker" in status["reason"] and "`probe" in status["reason"]
    assert llama.starts == 1
