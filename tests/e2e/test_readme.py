"""The README, typed as it stands by an ordinary user with real sudo and pipx, on real systemd.

The tests are one story, in order, on one box.
"""

import json
import re
import shlex

import pytest

from tests.support import small_units
from tests.support.box import CHECKOUT, PACKAGED, Box, Probed, wheelhouse
from tests.support.own_network import own_network
from tests.support.rig import http
from tests.support.waiting import wait_for

CONFIG = "/etc/probed/config.yaml"
HOME_CONFIG = "/home/alice/.config/probed/config.yaml"
QUICK_START = (
    (CHECKOUT / "README.md").read_text().partition("To protect a server")[2].partition("\n## ")[0]
)


def readme_commands():
    """The lines of its shell blocks and the commands in its prose, in order."""
    for block, inline in re.findall(r"(?s)```(sh\n.*?)```|```.*?```|`([^`]+)`", QUICK_START):
        yield from (line.partition(" #")[0].strip() for line in block.splitlines()[1:])
        if inline.startswith(("probed ", "sudo ", "journalctl ", "systemctl ")):
            yield inline


class Operator:
    """A member of the group sudo, at a login shell's prompt."""

    def __init__(self, box, name, uid):
        self.box, self.name, self._exports = box, name, []
        box.run("useradd", "--create-home", "--uid", uid, "--groups", "sudo", name)
        box.run("chmod", "750", f"/home/{name}")  # as on Ubuntu

    def type(self, line, check=True, input=None):
        """Returns a CompletedProcess."""
        script = "\n".join(["cd ~/probed 2>/dev/null || cd", *self._exports, line])
        self._exports += [line] if line.startswith("export ") else []
        env = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
        done = self.box.run("bash", "-c", script, user=self.name, env=env, check=check, input=input)
        print(f"$ {line}\n{done.stdout}{done.stderr}")
        return done


def add_server(box, name, port):
    """NAME.service. It answers with garbage from `touch /run/NAME.broken` until it restarts."""
    unit = f"""
        [Service]
        Environment=BROKEN_WHILE=/run/{name}.broken
        ExecStartPre=rm -f /run/{name}.broken
        ExecStart={small_units.PROGRAM} {port}
    """
    box.add_unit(f"{name}.service", unit)
    small_units.wait_answering(port)


def daemon(box):
    probed = Probed(box)
    probed.url = "http://127.0.0.1:9741"
    return probed


@pytest.fixture(scope="module")
def box():
    wheels = wheelhouse()
    with own_network(), Box(f"{wheels}:/opt/wheels") as box:
        box.write("/etc/hosts", "127.0.0.1 localhost box\n")
        box.write("/etc/sudoers.d/test", "%sudo ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
        box.write("/etc/pip.conf", "[global]\nno-index = yes\nfind-links = /opt/wheels\n")
        add_server(box, "llama", 8080)
        yield box


@pytest.fixture(scope="module")
def alice(box):
    """She has typed the quick start in a checkout; `said` is what each command printed."""
    alice = Operator(box, "alice", 4242)
    copy = f"mkdir $0 && cd /opt/checkout && cp -r {shlex.join(PACKAGED)} $0 && chown -R alice: $0"
    box.run("sh", "-c", copy, "/home/alice/probed")
    alice.said = {}
    for line in readme_commands():
        alice.said[line] = alice.type(line, input="y\n").stdout
        if line.startswith("sudo ") and line.endswith(" install"):
            daemon(box).wait_state("llama", "healthy")
    return alice


def test_every_command_works_as_typed(box, alice):
    assert "healthy" in alice.said["probed status"]
    assert "probed may restart llama.service" in alice.said["sudo probed doctor"]
    assert "watches" in alice.said["sudo journalctl -u probed"]
    told = alice.said['sudo "$(which probed)" install']
    assert f"edit {CONFIG}" in told and f"{HOME_CONFIG} is no longer read" in told
    assert "`sudo probed doctor`" in told
    assert "/pipx/venvs/probed/bin/python" in box.show("probed", "ExecStart")
    status, page = http("http://127.0.0.1:9741/")
    assert status == 200 and "<html" in page


def test_the_drill_restarts_the_real_unit(box, alice):
    told = alice.said["sudo probed drill llama"]
    steps = re.findall(r"(?m)\bok +(\w+) +[\d.]+m?s ", told)
    assert steps == ["turns", "restart", "reply", "alerts"] and "The drill passed" in told
    assert daemon(box).status("llama")["restarts"] == 0
    assert re.search(r"llama +drill +\S+ +- +probed", alice.said["probed report"])


def test_a_new_server_breaks_and_the_report_accounts_for_it(box, alice):
    add_server(box, "code", 8000)
    alice.type("sudo probed init --add")
    reloaded = alice.type("sudo probed reload", check=False)
    assert reloaded.returncode == 1 and "restart code.service" in reloaded.stderr
    assert "warning cannot_restart" in alice.type("probed status").stdout
    alice.type("sudo probed install")
    daemon(box).wait_state("code", "healthy", warnings=[])

    box.write("/run/code.broken", "")
    daemon(box).post("/targets/code/probe")
    daemon(box).wait_state("code", "healthy", restarts=1)
    report = json.loads(alice.type("probed report --json").stdout)
    outage = report["outages"][0]
    assert (outage["target"], outage["cause"], outage["ended_by"]) == ("code", "char_run", "probed")
    assert (
        report["targets"]["code"]["availability"] < 1 == report["targets"]["llama"]["availability"]
    )
    assert "causes: char_run 1" in alice.type("probed report").stdout

    asked = f"probed incidents {outage['incidents'][0]} --json"
    open_to_all = json.loads(alice.type(asked).stdout)["evidence"]
    assert open_to_all["journal"] is None is open_to_all["unit"]["ExecStart"]
    with_token = json.loads(alice.type(f"sudo {asked}").stdout)["evidence"]
    assert with_token["journal"] and "8000" in with_token["unit"]["ExecStart"]


def test_a_broken_config_fails_both_reloads_and_changes_nothing(box, alice):
    good = box.path(CONFIG).read_text()
    box.write(CONFIG, f"{good}dry_rnu: true\n")
    refused = alice.type("sudo probed reload", check=False)
    assert refused.returncode == 3 and "dry_rnu" in refused.stderr
    assert alice.type("sudo systemctl reload probed", check=False).returncode
    assert "dry_rnu" in alice.type("sudo systemctl status probed").stdout
    assert "old config is in force" in alice.type("probed status").stdout
    box.write(CONFIG, good)
    alice.type("sudo systemctl reload probed")
    wait_for(lambda: daemon(box).status()["problems"] == [])


def test_nobody_else_runs_her_code_unawares(box, alice):
    bob = Operator(box, "bob", 4243)
    refused = bob.type("sudo probed --version", check=False)
    assert refused.returncode == 3 and not refused.stdout
    [command] = re.findall("`(.*)`", refused.stderr)
    assert "probed, version" in bob.type(f"sudo {command} --version").stdout


def test_an_upgrade_and_a_new_server_need_one_more_install_which_keeps_the_live_config(box, alice):
    [package] = alice.type("find ~/.local -path '*/site-packages/probed'").stdout.split()
    alice.type(f"touch {package}/__init__.py")
    assert "older than probed's installed files" in alice.type("sudo probed doctor", False).stdout
    alice.type(f"""sed -i 's/^__version__ = .*/__version__ = "99.0"/' {package}/__init__.py""")
    told = alice.type("sudo probed doctor", check=False).stdout
    assert "older than this probed, 99.0" in told and "run `sudo probed install`" in told

    add_server(box, "second", 8001)
    second = "targets:\n  second: {url: 'http://127.0.0.1:8001', unit: second}\n"
    live = box.path(CONFIG).read_text().replace("targets:\n", second)
    box.write(CONFIG, live)
    alice.type(f"echo '# stale' >>{HOME_CONFIG}")
    assert f"Kept {CONFIG}" in alice.type("sudo probed install").stdout
    assert box.path(CONFIG).read_text() == live
    daemon(box).wait_state("second", "healthy")
    assert "probed may restart second.service" in alice.type("sudo probed doctor").stdout


def test_uninstall_takes_the_command_away_too(box, alice):
    alice.type("sudo probed uninstall")
    assert "command not found" in alice.type("sudo probed doctor", check=False).stderr
