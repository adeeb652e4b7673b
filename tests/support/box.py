"""A throwaway real systemd, with real model servers and probed as its units. Needs root.

    def test_heals(box):  # the fixture in tests/e2e/conftest.py; or `with Box() as box`
        llama = box.llama()
        probed = box.probed({"defaults": QUICK, "targets": {"chat": llama.target()}})
        probed.wait_state("chat", "healthy")
        llama.corrupt("nan")
        wait_for(lambda: llama.starts == 2)
        probed.wait_state("chat", "healthy")

The box shares the host's network, so every URL works from both sides. Inside it, /share is
`box.share`, /opt/checkout is this checkout and /opt/rig is the rig's cache. All else that it writes
is gone when it goes down.

Most methods take `user=`: a name from `box.add_user()`, for that user's own manager and units.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
import tomllib
from pathlib import Path

from tests.support import rig
from tests.support.ports import free_port
from tests.support.rig import MODEL, http
from tests.support.waiting import require, wait_for

CHECKOUT = Path(__file__).resolve().parents[2]
UNITS = CHECKOUT / "units"
PACKAGED = ("pyproject.toml", "README.md", ".gitignore", "probed", "units")
SYSTEM_PYTHON = "/usr/bin/python3"  # a hardened unit cannot see an interpreter under /root or /home
# Target settings under which a fault is noticed in a second or two.
QUICK = {"interval": "1s", "retry_interval": "300ms", "timeout": "20s", "cooldown": "5s"}


def _build_once(folder, *commands):
    with rig.building(folder.with_name(f"{folder.name}.lock")):
        if not (folder / ".done").exists():
            for command in commands:
                done = subprocess.run(command, capture_output=True, text=True, umask=0o022)
                require(done.returncode == 0, f"cannot build {folder}: {done.stderr[-500:]}")
            (folder / ".done").touch()
    return folder


@functools.cache
def daemon_venv():
    """A cached venv of the system's Python with probed's locked dependencies, but not probed."""
    wanted = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    lock = CHECKOUT / "requirements.lock"
    digest = hashlib.sha256(repr(wanted).encode() + lock.read_bytes()).hexdigest()[:12]
    venv = rig.cache_dir() / "daemon-venvs" / digest
    return _build_once(
        venv,
        [SYSTEM_PYTHON, "-m", "venv", "--clear", venv],
        [venv / "bin/pip", "install", "--quiet", "--constraint", lock, *wanted],
    )


@functools.cache
def wheelhouse():
    """A cached folder of all that `pipx install .` needs, for a box with no network."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    wanted += ["pip", "setuptools", "wheel"]  # for pipx itself
    venv = daemon_venv()
    digest = hashlib.sha256(f"{venv.name} {wanted}".encode()).hexdigest()[:12]
    folder = rig.cache_dir() / "wheelhouses" / digest
    pip = [venv / "bin/pip", "wheel", "--constraint", CHECKOUT / "requirements.lock"]
    return _build_once(folder, [*pip, "--wheel-dir", folder, *wanted])


@functools.cache
def old_polkit():
    """The files of the real polkit 0.105."""
    folder = rig.cache_dir() / "old-polkit"
    return _build_once(folder, [rig.SCRIPTS / "old-polkit", folder]) / "root"


def _in_box(path):
    """Where a file in the rig's cache appears inside."""
    return Path("/opt/rig", path.relative_to(rig.cache_dir()))


class Box:
    def __init__(self, *binds):
        """Each of `binds` is "HOST_FOLDER:PATH_INSIDE", read-only."""
        self._binds = [f"{CHECKOUT}:/opt/checkout", f"{rig.cache_dir()}:/opt/rig", *binds]
        self._uids = {}

    def __enter__(self):
        return self.up()

    def __exit__(self, *_):
        self.down()

    def up(self):
        require(os.geteuid() == 0, "a systemd box needs root")
        rig.cache_dir().mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="probed-box-"))
        self.share = self.folder / "share"
        booted = self._script("up", *self._binds)
        if booted.returncode:
            self.down()
        require(booted.returncode == 0, f"cannot boot a systemd box: {booted.stderr[-500:]}")
        self.pid = int((self.folder / "pid").read_text())  # of its systemd, as the host sees it
        return self

    def down(self):
        """Kill everything inside, and delete the box."""
        stopped = self._script("down")
        assert stopped.returncode == 0, stopped.stderr
        shutil.rmtree(self.folder, ignore_errors=True)

    def _script(self, verb, *args):
        command = [rig.SCRIPTS / "systemd-box", verb, self.folder, *args]
        return subprocess.run(command, capture_output=True, text=True)

    # Commands and files

    def argv(self, *command, user=None, env=None):
        """The host's command line that runs `command` inside: for Popen."""
        prefix = ["env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
        if user:
            prefix[:0] = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
            prefix += [f"HOME=/home/{user}", f"USER={user}"]
        if user in self._uids:
            prefix += [f"XDG_RUNTIME_DIR=/run/user/{self._uids[user]}"]
        prefix += [f"{name}={value}" for name, value in (env or {}).items()]
        script = rig.SCRIPTS / "systemd-box"
        return [str(word) for word in (script, "exec", self.folder, *prefix, *command)]

    def run(self, *command, user=None, env=None, check=True, input=None, timeout=120):
        """Run a command inside, as root unless `user`. Returns a CompletedProcess, with text."""
        done = subprocess.run(
            self.argv(*command, user=user, env=env),
            input=input or "",
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
        assert done.returncode == 0 or not check, f"{command}:\n{done.stdout}{done.stderr}"
        return done

    def path(self, inside):
        """The host's path to a file in the box. Absolute symlinks in it would lead to the host."""
        return Path(f"/proc/{self.pid}/root", str(inside).lstrip("/"))

    def write(self, path, text, mode=0o644, user=None):
        """Write a file inside, with its folders. Common indentation is removed."""
        script = (
            'umask 022; mkdir -p "${0%/*}" && cat >"$0.new" && chmod $1 "$0.new" && mv "$0"{.new,}'
        )
        text = textwrap.dedent(text).lstrip("\n")
        self.run("bash", "-c", script, path, f"{mode:o}", input=text, user=user)

    def add_user(self, name="alice", uid=4242):
        """Create a user with a running user manager and session bus. Returns the name."""
        self.run("useradd", "--create-home", "--uid", uid, name)
        self._uids[name] = uid
        self.systemctl("start", f"user@{uid}.service")
        return name

    # systemd

    @property
    def bus_address(self):
        """Of the box's system bus: for `Manager("system", box.bus_address)` on the host."""
        return f"unix:path={self.path('/run/dbus/system_bus_socket')}"

    def systemctl(self, *args, user=None, check=True):
        """Returns its output."""
        scope = ["--user"] if user else []
        return self.run("systemctl", *scope, *args, user=user, check=check).stdout.strip()

    def show(self, unit, name, user=None):
        """One property, such as ActiveState, MainPID or InvocationID."""
        return self.systemctl("show", "--value", "--property", name, unit, user=user)

    def add_unit(self, name, text, *, start=True, user=None):
        """Install a unit file, or a drop-in such as "probed.service.d/x.conf" with start=False."""
        folder = f"/home/{user}/.config/systemd/user" if user else "/etc/systemd/system"
        self.write(f"{folder}/{name}", text, user=user)
        self.systemctl("daemon-reload", user=user)
        if start:
            self.systemctl("start", name, user=user)

    def journal(self, *matches):
        """Entries as dicts, oldest first. `matches` are journalctl's, such as PRIORITY=3."""
        output = self.run("journalctl", "--quiet", "--all", "--output=json", *matches).stdout
        return [json.loads(line) for line in output.split("\n") if line]

    def reloads(self):
        """How often the system's manager has been reloaded."""
        self.run("journalctl", "--sync")
        return sum(entry["MESSAGE"] == "Reloading." for entry in self.journal("_PID=1"))

    def log(self, lines=150):
        """The end of the journal, for people, without the model servers' chatter."""
        output = self.run("journalctl", "--output=short-precise", check=False).stdout
        kept = [line for line in output.splitlines() if not re.search(r" box model-server\[", line)]
        return "\n".join(kept[-lines:])

    def use_old_polkit(self):
        """Replace polkit with 0.105. In a `lone_box`, call `old_polkit()` before that begins."""
        script = """
            cp -r --remove-destination $0/usr $0/etc /
            cp $0/lib/systemd/system/polkit.service /usr/lib/systemd/system/
            rm -r /etc/polkit-1/rules.d
        """
        self.run("sh", "-ec", script, _in_box(old_polkit()))
        self.systemctl("daemon-reload")
        self.systemctl("reload", "dbus.service")
        self.systemctl("restart", "polkit.service")

    # Model servers

    def llama(self, *args, name="llama", service="", user=None, wait=True):
        """Start a real llama-server as NAME.service, with one thread and one slot.

        `args` are added to its command line, and `service` to its [Service] section.
        """
        server = LlamaUnit(self, name, user)
        source, copy = _in_box(rig.rig().gguf), f"/share/{name}/smol.gguf"
        command = [_in_box(rig.rig().llama_server), "-m", copy, "--port", server.port]
        server.install(
            f"install -D -m 644 {source} {copy}", [*command, *rig.LLAMA_ARGS, *args], service, wait
        )
        return server

    def ollama(
        self, *, name="ollama", models=(MODEL,), env=None, service="", user=None, load=True, port=0
    ):
        """Start a real Ollama as NAME.service and, if `load`, load the first model for good."""
        server = OllamaUnit(self, name, user, port)
        source, copy = _in_box(rig.ollama_store(tuple(models))), f"/share/{name}/models"
        variables = {
            "HOME": f"/share/{name}",
            "OLLAMA_HOST": f"127.0.0.1:{server.port}",
            "OLLAMA_MODELS": copy,
            **rig.OLLAMA_ENV,
            **(env or {}),
        }
        settings = "".join(f'Environment="{key}={value}"\n' for key, value in variables.items())
        server.install(
            f"mkdir -p /share/{name} && cp -r {source} {copy}",
            [_in_box(rig.rig().ollama), "serve"],
            settings + service,
        )
        if load:
            server.load(models[0])
        return server

    # probed

    @functools.cached_property
    def python(self):
        """An interpreter inside that imports this checkout's probed, for any user or unit."""
        venv = "/opt/probed"
        version = self.run(SYSTEM_PYTHON, "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
        packages = f"lib/python{version.stdout.strip()}/site-packages"
        self.run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv)
        self.write(
            f"{venv}/{packages}/probed.pth", f"/opt/checkout\n{_in_box(daemon_venv())}/{packages}\n"
        )
        return f"{venv}/bin/python"

    def install_command(self):
        """Put `probed` in /usr/local/bin and do nothing else: the state before `probed init`."""
        script = f"#!{self.python}\nfrom probed.cli import main\n\nmain()\n"
        self.write("/usr/local/bin/probed", script, mode=0o755)

    def allow_restarts(self, *units):
        """Create the user `probed`, and install the shipped polkit rule for exactly these units."""
        self.run("systemd-sysusers", "/opt/checkout/units/probed.sysusers")
        rule = (UNITS / "50-probed.rules").read_text()
        assert '["llama.service"]' in rule
        rule = rule.replace('["llama.service"]', json.dumps(units))
        self.write("/etc/polkit-1/rules.d/50-probed.rules", rule)
        self.systemctl("reset-failed", "polkit.service")
        self.systemctl("restart", "polkit.service")  # it would notice the file, but not at once

    def probed(self, config, *, allow=None, env=None, service="", user=None, start=True):
        """Install this checkout's daemon under the shipped unit, and start it.

        `config` is the config file as a dict; `listen` defaults to a free port. polkit allows the
        units in `allow`, by default those that the targets name. `env` goes in the unit's
        EnvironmentFile, and `service` in a drop-in. With `user`, it is the shipped user unit.
        """
        daemon = Probed(self, user)
        self.install_command()
        if user:
            self.write(
                f"/home/{user}/.local/bin/probed",
                '#!/bin/sh\nexec /usr/local/bin/probed "$@"\n',
                0o755,
                user,
            )
        else:
            self.allow_restarts(*(_named_units(config) if allow is None else allow))
        daemon.configure(config)
        variables = "".join(f"{name}={value}\n" for name, value in (env or {}).items())
        self.write(f"{daemon.config_dir}/env", variables, 0o600, user)
        if service:
            drop_in = "[Service]\n" + textwrap.dedent(service)
            self.add_unit("probed.service.d/test.conf", drop_in, start=False, user=user)
        shipped = UNITS / ("probed-user.service" if user else "probed.service")
        self.add_unit("probed.service", shipped.read_text(), start=start, user=user)
        return daemon


def _named_units(config):
    for target in (config.get("defaults", {}), *config["targets"].values()):
        unit = target.get("unit") or {}
        for name in [unit] if isinstance(unit, str) else unit.values():
            yield name if name.endswith(".service") else f"{name}.service"


class _Unit:
    def __init__(self, box, name, user, port=0):
        self.box, self.name, self.user = box, name, user
        self.unit = f"{name}.service"
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def systemctl(self, *args, check=True):
        """As in `llama.systemctl("stop")` or `llama.systemctl("kill", "--signal=STOP")`."""
        return self.box.systemctl(*args, self.unit, user=self.user, check=check)

    def show(self, name):
        return self.box.show(self.unit, name, self.user)

    def journal(self):
        """What the unit's own processes logged, as dicts."""
        return self.box.journal(f"_SYSTEMD_{'USER_' if self.user else ''}UNIT={self.unit}")


class _ServerUnit(_Unit):
    """Every start serves a fresh copy of the model, so a restart heals any damage."""

    ready_path = "/"

    def install(self, copy_model, command, service, wait=True):
        prepare = f"echo >>/share/{self.name}.starts; rm -rf /share/{self.name}; {copy_model}"
        lines = [
            "[Service]",
            "Type=exec",
            f"ExecStartPre=sh -c '{prepare}'",
            f"ExecStart={shlex.join(map(str, command))}",
            "SyslogIdentifier=model-server",
            "TimeoutStopSec=5",
            textwrap.dedent(service),
        ]
        self.box.add_unit(self.unit, "\n".join(lines), user=self.user)
        if wait:
            self.wait_ready()

    def wait_ready(self):
        url = self.url + self.ready_path
        wait_for(lambda: http(url, timeout=5)[0] == 200, what=f"{self.unit} to answer", timeout=120)

    @property
    def starts(self):
        """How often the unit has begun to start: 1 until something restarts it."""
        return len((self.box.share / f"{self.name}.starts").read_text())

    def target(self, **settings):
        """An entry for the config's `targets`."""
        scope = {"scope": "user"} if self.user else {}
        return {"url": self.url, "unit": self.unit, **scope, **settings}


class LlamaUnit(_ServerUnit):
    ready_path = "/health"

    def corrupt(self, mode, seed=0):
        """One of rig.MODES. Takes a few seconds, and lasts until the next start."""
        rig.corrupt(self.box.share / self.name / "smol.gguf", mode, seed)


class OllamaUnit(_ServerUnit):
    def load(self, model=MODEL, keep_alive=-1):
        rig.load_on_ollama(self.url, model, keep_alive)

    def loaded(self):
        """The entries of /api/ps."""
        return http(f"{self.url}/api/ps")[1]["models"]

    def corrupt(self, mode, seed=0, model=MODEL):
        """One of rig.MODES. It outlasts an unload, and lasts until the next start."""
        rig.corrupt(rig.ollama_blob(self.box.share / self.name / "models", model), mode, seed)


class Probed(_Unit):
    """The daemon as a unit. `Probed(box)` with its `url` set also fits one that `install` made."""

    def __init__(self, box, user=None):
        super().__init__(box, "probed", user)
        self.config_dir = f"/home/{user}/.config/probed" if user else "/etc/probed"
        self.state_dir = f"/home/{user}/.local/state/probed" if user else "/var/lib/probed"

    def configure(self, config):
        """Write the config file. `systemctl("reload")` applies it."""
        config = {"listen": f"127.0.0.1:{self.port}", **config}
        self.url = f"http://{config['listen']}"
        self.box.write(
            f"{self.config_dir}/config.yaml", json.dumps(config, indent=2), user=self.user
        )

    def cli(self, *args, check=True):
        """Run `probed ARGS` inside, as the operator. Returns a CompletedProcess."""
        return self.box.run("probed", *args, user=self.user, check=check)

    def get(self, path):
        """(status, JSON or text); (0, "") while the daemon is down."""
        return http(self.url + path)

    def post(self, path, body=None):
        """As `get`, with the operator's token."""
        token = self.box.path(f"{self.state_dir}/token").read_text().strip()
        return http(self.url + path, body or {}, headers={"Authorization": f"Bearer {token}"})

    def status(self, target=None):
        """/status, or one target's part of it; {} while the daemon is down."""
        code, status = self.get("/status")
        return {} if code != 200 else status["targets"][target] if target else status

    def wait_state(self, target, *states, timeout=90, **fields):
        """Wait until a target is in one of `states`, with `fields` such as restarts=1."""
        last = {}

        def reached():
            nonlocal last
            last = self.status(target)
            return last.get("state") in states and all(last[k] == v for k, v in fields.items())

        try:
            wait_for(
                reached, what=f"{target} to be {' or '.join(states)} {fields}", timeout=timeout
            )
        except AssertionError as error:
            raise AssertionError(f"{error}; it is {last}") from None
        return last

    def wait_probes(self, target, count):
        """Wait for this many more verdicts."""
        times = set()

        def enough():
            times.add((self.status(target).get("last_probe") or {}).get("time"))
            return len(times) > count

        wait_for(enough, what=f"{count} probes of {target}", timeout=150)

    def messages(self):
        """The daemon's log lines, oldest first."""
        return [entry["MESSAGE"] for entry in self.journal()]
