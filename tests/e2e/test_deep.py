"""Deep probes and the operator's expectations, on real llama-server and real Ollama."""

import os

from tests.support.box import QUICK
from tests.support.rig import MODEL, ollama_blob
from tests.support.waiting import wait_for

PATIENT = QUICK | {"timeout": "60s"}


def test_a_healthy_llama_server_passes_every_deep_probe(box):
    llama = box.llama("--parallel", "2", "--ctx-size", "2048")
    deep = {"parallel_probes": 2, "long_reply_tokens": 48, "recall_tokens": 100}
    probed = box.probed({"defaults": PATIENT, "targets": {"chat": llama.target(**deep)}})
    probed.wait_probes("chat", 4)
    status = probed.wait_state("chat", "healthy", restarts=0)
    assert (status["warnings"], llama.starts) == ([], 1)
    log = "\n".join(str(entry["MESSAGE"]) for entry in llama.journal())
    assert log.count(" 48 tokens") >= 3


def test_an_ollama_that_can_load_nothing_is_restarted_and_the_cpu_is_told(box):
    ollama = box.ollama(load=False)
    target = ollama.target(model=MODEL, keep_loaded=True, require_gpu=True)
    probed = box.probed({"defaults": PATIENT, "targets": {"chat": target}})
    assert probed.wait_state("chat", "healthy")["warnings"] == ["cpu_fallback"]

    assert probed.post("/targets/chat/pause", {"for": "5m"})[0] < 300
    wait_for(lambda: ollama.load(keep_alive=0) or not ollama.loaded(), what="the unload")
    os.truncate(ollama_blob(box.share / ollama.name / "models"), 1 << 20)
    assert probed.post("/targets/chat/resume")[0] < 300
    probed.wait_state("chat", "healthy", restarts=1)
    assert (ollama.starts, len(ollama.loaded())) == (2, 1)
