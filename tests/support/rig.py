"""Real model servers, as child processes, each on a free port with a private copy of the model.

    with LlamaServer(tmp_path, "--metrics") as server:
        ...  # server.url answers
        server.corrupt("nan")  # /health still says 200
        server.restart()  # a fresh copy of the model: healed

    with Ollama(tmp_path) as server:
        server.load()  # MODEL is now in /api/ps

The first use builds the rig in $PROBED_RIG (default /var/tmp/probed-rig), which takes about a
minute and 1.3 GB. Where it cannot be built, tests skip, or fail under CI.
"""

import fcntl
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.ports import free_port
from tests.support.waiting import require, wait_for

SCRIPTS = Path(__file__).resolve().parents[1] / "rig"
MODEL = "smol:latest"  # the model's name on Ollama
MODES = ("nan", "zero", "loop", "salad", "invert", "drift")
LLAMA_ARGS = ("--host", "127.0.0.1", "-t", "1", "-c", "2048", "-np", "1")
OLLAMA_ENV = {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Rig:
    root: Path
    llama_server: Path
    ollama: Path
    gguf: Path  # read-only: serve a copy
    python: Path  # has what corrupt-weights needs


@contextmanager
def building(root):
    """Hold the lock on a cache folder, since test runs side by side share it."""
    root.mkdir(parents=True, exist_ok=True)
    with (root / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cache_dir():
    return Path(os.environ.get("PROBED_RIG", "/var/tmp/probed-rig")).resolve()


@functools.cache
def _build():
    root = cache_dir()
    with building(root):
        return subprocess.run([SCRIPTS / "model-rig", root], capture_output=True, text=True)


def rig():
    """The paths of the servers and the model, built on first use."""
    built = _build()
    require(built.returncode == 0, f"cannot build the model rig: {built.stderr[-500:]}")
    paths = dict(line.split("=", 1) for line in shlex.split(built.stdout))
    names = ("RIG_LLAMA_SERVER", "RIG_OLLAMA", "RIG_GGUF", "RIG_PYTHON")
    return Rig(cache_dir(), *(Path(paths[name]) for name in names))


def reranker():
    """The path of a reranking model, built on first use. Serve a copy."""
    path = rig().root / "ms-marco-minilm-l6.gguf"
    with building(path.parent):
        if not path.exists():
            command = [rig().python, SCRIPTS / "build-reranker", path]
            built = subprocess.run(command, capture_output=True, text=True)
            require(built.returncode == 0, f"cannot build the reranker: {built.stderr[-500:]}")
    return path


def corrupt(gguf, mode, seed=0):
    """Damage a model file in place, under the server that has it mapped. Takes a few seconds."""
    command = [rig().python, SCRIPTS / "corrupt-weights", gguf, mode, "--seed", str(seed)]
    subprocess.run(command, check=True)


def http(url, body=None, *, method=None, headers=None, timeout=60):
    """GET, or POST `body` as JSON. Returns (status, JSON or else text); (0, "") for no answer."""
    request = urllib.request.Request(
        url,
        data=None if body is None else json.dumps(body).encode(),
        headers={"Content-Type": "application/json", **(headers or {})},
        method=method,
    )
    try:
        try:
            response = opener.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            status, text = response.status, response.read().decode(errors="replace")
    except OSError:
        return 0, ""
    with suppress(ValueError):
        return status, json.loads(text)
    return status, text


def load_on_ollama(url, model=MODEL, keep_alive=-1):
    """Load a model as a user would. By default it then stays loaded."""
    status, body = http(f"{url}/api/generate", {"model": model, "keep_alive": keep_alive})
    assert status == 200, body


def ollama_blob(store, model=MODEL):
    """The file that holds a model's weights, in a folder that OLLAMA_MODELS names."""
    manifest = store / "manifests/registry.ollama.ai/library" / model.replace(":", "/")
    layers = json.loads(manifest.read_text())["layers"]
    digest = next(layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
    return store / "blobs" / digest.replace(":", "-")


def ollama_store(models=(MODEL,)):
    """A cached folder fit for OLLAMA_MODELS, with a blob of its own for each name. Serve a copy."""
    paths = rig()
    store = paths.root / "ollama-stores" / "+".join(models).replace(":", "-")
    with building(store.parent):
        if not store.exists():
            with tempfile.TemporaryDirectory(dir=store.parent) as work:
                _create_models(Path(work), models)
                subprocess.run(["chmod", "-R", "a+rX", f"{work}/models"], check=True)
                Path(work, "models").rename(store)
    return store


def _create_models(work, models):
    with Ollama(work, models=()) as server:
        for number, model in enumerate(models):
            # Models with equal weights would share one blob and one runner.
            weights = bytearray(rig().gguf.read_bytes())
            weights[-4] ^= number
            (work / "model.gguf").write_bytes(weights)
            # Damage to the file reaches only a server that has it mapped.
            (work / "Modelfile").write_text(
                "FROM ./model.gguf\nPARAMETER use_mmap true\nPARAMETER num_thread 1\n"
            )
            server.cli("create", model, "-f", work / "Modelfile")


class _Child:
    """A server in a process group of its own. `log` is the path of its output."""

    ready_path = "/"

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = self.folder / f"server-{self.port}.log"
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    def start(self, wait=True):
        """Start on a fresh copy of the model, and wait until the server answers."""
        self._copy_model()
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.argv, env=self.env, stdout=log, stderr=log, start_new_session=True
            )
        if wait:
            wait_for(self._ready, what=f"{self.url} to answer", timeout=120)
        return self

    def stop(self):
        """Kill the server and its runners, and delete its copy of the model."""
        if self.process:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()
            self.process = None
        self._delete_model()

    def restart(self):
        self.stop()
        self.start()

    def signal(self, number):
        """Signal the whole group: SIGSTOP hangs the server, SIGCONT frees it."""
        os.killpg(self.process.pid, number)

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text(errors="replace")[-2000:]
        return http(self.url + self.ready_path, timeout=5)[0] == 200


class LlamaServer(_Child):
    """llama-server with one thread and one slot. Later `args` override those."""

    ready_path = "/health"

    def __init__(self, folder, *args):
        super().__init__(folder)
        self.gguf = self.folder / str(self.port) / "smol.gguf"
        self.env = None
        self.argv = [rig().llama_server, "-m", self.gguf, "--port", str(self.port), *LLAMA_ARGS]
        self.argv += map(str, args)

    def corrupt(self, mode, seed=0):
        """One of MODES. It lasts until the next start."""
        corrupt(self.gguf, mode, seed)

    def _copy_model(self):
        self.gguf.parent.mkdir(exist_ok=True)
        shutil.copyfile(rig().gguf, self.gguf)

    def _delete_model(self):
        self.gguf.unlink(missing_ok=True)


class Ollama(_Child):
    """Ollama with `models` installed and none loaded. `env` adds variables."""

    def __init__(self, folder, models=(MODEL,), env=None):
        super().__init__(folder)
        self.models = tuple(models)
        self.store = self.folder / (f"models-{self.port}" if models else "models")
        self.argv = [rig().ollama, "serve"]
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(self.store),
            **OLLAMA_ENV,
            **(env or {}),
        }

    def load(self, model=MODEL, keep_alive=-1):
        load_on_ollama(self.url, model, keep_alive)

    def loaded(self):
        """The entries of /api/ps."""
        return http(f"{self.url}/api/ps")[1]["models"]

    def corrupt(self, mode, seed=0, model=MODEL):
        """One of MODES. It outlasts an unload, and lasts until the next start."""
        corrupt(ollama_blob(self.store, model), mode, seed)

    def cli(self, *args):
        """Run `ollama ARGS` against this server."""
        done = subprocess.run([rig().ollama, *args], env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def _copy_model(self):
        if self.models:
            shutil.copytree(ollama_store(self.models), self.store)

    def _delete_model(self):
        if self.models:
            shutil.rmtree(self.store, ignore_errors=True)
