"""probed against the real servers that `more-servers` installs. Each test records a wire folder."""

import asyncio
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from probed.setup.discover import examine
from tests.support import rig
from tests.support.daemon import Restarter, probed
from tests.support.ports import free_port
from tests.support.recordings import look, recording

MORE = Path(os.environ["MORE_SERVERS"])
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_S = 180
ENV = {
    "LLAMA_CPP_LIB_PATH": str(MORE / "build/bin"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MASTER_KEY": f"sk-{os.urandom(24).hex()}",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/smol.gguf").symlink_to(rig.rig().gguf)
    (tmp_path / "models/rank.gguf").symlink_to(rig.reranker())

    @asynccontextmanager
    async def serve(line, ready="/health"):
        port, (program, *args) = free_port(), line.split()
        argv = [MORE / program, *args, "--host", "127.0.0.1", "--port", str(port)]
        child = subprocess.Popen(argv, cwd=tmp_path, env=os.environ | ENV, start_new_session=True)
        url = f"http://127.0.0.1:{port}"
        try:
            async with asyncio.timeout(START_S):
                while (await http(url + ready))[0] != 200:
                    assert child.poll() is None
                    await asyncio.sleep(0.2)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    return serve


@pytest.fixture
def watch(tmp_path):
    @asynccontextmanager
    async def watch(url):
        shutil.rmtree(tmp_path / "state", ignore_errors=True)
        async with Restarter() as restarter:
            target = {"url": url, "interval": 0.5, "timeout": 60, **restarter.config}
            async with probed(tmp_path, chat=target) as daemon:
                yield daemon
            assert restarter.count == 0

    return watch


async def http(url, body=None):
    return await asyncio.to_thread(rig.http, url, body, timeout=120)


async def record(name, url, lines=()):
    async with recording(name, url, hide=str(MORE)) as relay:
        await look(relay, lines)


async def stream_is_whole(url):
    messages = [{"role": "user", "content": "Write a long story about a fox."}]
    body = {"model": SMOL, "messages": messages, "max_tokens": 60, "temperature": 0, "stream": True}
    _, text = await http(f"{url}/v1/chat/completions", body)
    return '"finish_reason":"length"' in text.replace(" ", "")


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("chat", "-m models/smol.gguf"),
        ("reranker", "-m models/rank.gguf --reranking"),
        ("router", "--models-preset presets.ini"),
    ],
)
async def test_llama_server(serve, watch, tmp_path, name, args):
    preset = "[rank]\nmodel = models/rank.gguf\nreranking = true\nload-on-startup = true\n"
    (tmp_path / "presets.ini").write_text(preset)
    async with serve(f"build/bin/llama-server -t 1 -c 512 {args}") as url:
        async with watch(url) as daemon:
            await daemon.reaches("healthy")
            assert (await daemon.probes(2)).state == "healthy"
        await record(f"llama-1.0.0-{name}", url)


LCP = "lcp/bin/python -m llama_cpp.server --model models/smol.gguf --n_threads 1 --n_ctx 512"


async def test_llama_cpp_python_at_its_defaults(serve, watch):
    async with serve(f"{LCP} --n_threads_batch 1", "/docs") as url:
        async with watch(url) as daemon:
            await daemon.reaches("misconfigured")
            before = daemon.probe_count()
            assert await stream_is_whole(url)
            assert daemon.probe_count() > before
        # The control: one look at its list does cut the stream.
        user = asyncio.create_task(stream_is_whole(url))
        await asyncio.sleep(0.3)
        await http(f"{url}/v1/models")
        assert not await user


async def test_llama_cpp_python_with_its_interrupts_off(serve, watch):
    line = f"{LCP} --n_threads_batch 1 --interrupt_requests false"
    async with serve(line, "/docs") as url:
        await record("llama-cpp-python-0.3.38", url, [line])
        async with watch(url) as daemon:
            await daemon.reaches("healthy")
            assert await stream_is_whole(url)
            assert (await daemon.probes(1)).state == "healthy"


async def test_transformers_serve(serve, watch):
    async with serve("tf/bin/transformers serve --model-timeout 10") as url:
        async with watch(url) as daemon:
            await daemon.reaches("asleep")
            hello = {"model": SMOL, "messages": [{"role": "user", "content": "Hi"}]}
            assert (await http(f"{url}/v1/chat/completions", hello | {"max_tokens": 2}))[0] == 200
            await record("transformers-5.27.1-loaded", url)
            await daemon.reaches("healthy")
            await daemon.reaches("asleep")
        await record("transformers-5.27.1-unloaded", url)


async def test_infinity(serve, watch):
    line = "inf/bin/infinity_emb v2 --no-bettertransformer --no-model-warmup"
    line += " --model-id sentence-transformers/all-MiniLM-L6-v2"
    async with serve(f"{line} --model-id cross-encoder/ms-marco-MiniLM-L6-v2") as url:
        await record("infinity-0.0.78", url)
        async with watch(url) as daemon:
            await daemon.reaches("healthy")
            assert len((await daemon.probes(4)).models) == 2


async def test_litellm(serve):
    async with serve("lit/bin/litellm", "/health/liveliness") as url:
        discovery = await examine([], only=[int(url.rpartition(":")[2])])
    assert not discovery.found
    assert "it is a gateway" in discovery.left_out[0].why
