"""A real Podman of the test's own, with its own storage and socket.

with Podman() as podman:
    podman.run("llm", "sleep", "1000")
    engine = Engine(podman.socket)
"""

import os
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import require, wait_for

STAND_IN = Path(__file__).resolve().parents[2] / "probed/cli/standin.py"
IDLE = ("sh", "-c", "trap 'exit 1' TERM; sleep 1000 & wait")  # exits on a stop as on a crash


class Podman:
    def __init__(self, socket=None):
        self.socket = socket

    def __enter__(self):
        require(os.geteuid() == 0, "Podman needs root here")
        for program in ("podman", "runc", "busybox"):
            require(shutil.which(program), f"no {program}; run tests/rig/install-packages")
        self.folder = Path(tempfile.mkdtemp(prefix="podman-"))  # a socket's path must be short
        self.socket = str(self.socket or self.folder / "api.sock")
        with tarfile.open(self.folder / "image.tar", "w", dereference=True) as image:
            for name in ("sh", "sleep"):
                image.add(shutil.which("busybox"), f"busybox/{name}")
        self("import", "--quiet", "--change=ENV=PATH=/busybox", self.folder / "image.tar", "box")
        serve = self.argv("system", "service", "--time=0", f"unix://{self.socket}")
        self._service = subprocess.Popen(serve, stderr=subprocess.DEVNULL, cwd=self.folder)
        wait_for(Path(self.socket).exists, what="Podman's socket")
        return self

    def __exit__(self, *_):
        try:
            self.clear()
        finally:
            self._service.kill()
            self._service.wait()
            shutil.rmtree(self.folder, ignore_errors=True)

    def __call__(self, *args):
        # conmon leaves a file named `oom` in the folder that it was started from.
        done = subprocess.run(
            self.argv(*args), capture_output=True, text=True, timeout=120, cwd=self.folder
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def argv(self, *args):
        places = [f"--{name}={self.folder / name}" for name in ("root", "runroot", "tmpdir")]
        # crun refuses hybrid cgroups.
        how = "--storage-driver=vfs --cgroup-manager=cgroupfs --events-backend=file --runtime=runc"
        return ["podman", *places, *how.split(), *map(str, args)]

    def clear(self):
        self("rm", "--all", "--force", "--time=0")

    def run_args(self, name, *command, options=()):
        limits = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--stop-timeout=1")
        return ("run", f"--name={name}", "--network=host", *limits, *options, "box", *command)

    def run(self, name, *command, options=()):
        """Returns its id."""
        return self(*self.run_args(name, *(command or IDLE), options=("--detach", *options)))

    def server_args(self, name, port, options=(), delay_s=0):
        """The demo's stand-in on the host's Python. `POST /break` turns its replies to garbage."""
        shared = [path for path in ("/usr", "/lib", "/lib64") if Path(path).exists()]
        mounts = [f"--volume={path}:{path}:ro" for path in shared]
        mounts.append(f"--volume={STAND_IN}:/standin.py:ro")
        script = (
            f"trap 'exit 1' TERM; echo loading the model; sleep {delay_s}; "
            f"/usr/bin/python3 /standin.py {port} & wait $!"
        )
        return self.run_args(name, "sh", "-c", script, options=(*mounts, *options))

    def server(self, name, options=(), delay_s=0):
        """Returns its URL, once it answers."""
        port = free_port()
        self(*self.server_args(name, port, ("--detach", *options), delay_s))
        return answering(port)

    def inspect(self, name, field):
        return self("inspect", f"--format={{{{.{field}}}}}", name)

    def crash(self, name):
        os.kill(int(self.inspect(name, "State.Pid")), signal.SIGKILL)


def answering(port):
    url = f"http://127.0.0.1:{port}"
    wait_for(lambda: http(f"{url}/health")[0] == 200, what="the server in the container")
    return url
