"""The README and the manual's other ways to install, typed as they stand, on real systemd.

The tests are one story, in order, on one box: the package, then pipx, then pip for everyone.
"""

import json
import re
import shlex

import pytest

from tests.support import packages, small_units
from tests.support.box import CHECKOUT, PACKAGED, Box, Probed, wheelhouse
from tests.support.own_network import own_network
from tests.support.rig import http
from tests.support.waiting import wait_for

CONFIG = "/etc/probed/config.yaml"
HOME_CONFIG = "/home/alice/.config/probed/config.yaml"


def section(page, start):
    """A page's text from `start` to the next heading."""
    _, found, rest = (CHECKOUT / page).read_text().partition(start)
    assert found, f"{page} lacks {start!r}"
    return rest.partition("\n## ")[0]


def quick_start():
    """The lines of its shell blocks and the commands in its prose, in order."""
    text = section("README.md", "To protect a server")
    for block, inline in re.findall(r"(?s)(```sh\n.*?```)|```.*?```|`([^`]+)`", text):
        yield from shell_lines(block)
        if inline.startswith(("probed ", "sudo ", "journalctl ", "systemctl ")):
            yield inline


def shell_lines(text):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
    return [line.partition(" #")[0].strip() for block in blocks for line in block.splitlines()]


def steps(page, heading, source):
    """The commands under a heading of the manual, with `source` in the place of SOURCE."""
    lines = shell_lines(section(f"docs/{page}.md", f"\n## {heading}\n"))
    return [line.replace("SOURCE", source) for line in lines]


class Operator:
    """A user at a login shell's prompt, by default an administrator."""

    def __init__(self, box, name, uid, group="sudo"):
        self.box, self.name, self._exports = box, name, []
        box.run("useradd", "--create-home", "--uid", uid, "--groups", group, name)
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


def copy_checkout(box, folder, owner):
    copy = f"mkdir $0 && cd /opt/checkout && cp -r {shlex.join(PACKAGED)} $0 && chown -R $1: $0"
    box.run("sh", "-c", copy, folder, owner)


def set_version(box, checkout, version):
    edit = f's/^__version__ = .*/__version__ = "{version}"/'
    box.run("sed", "-i", edit, f"{checkout}/probed/__init__.py")


@pytest.fixture(scope="module")
def box():
    wheels, _ = wheelhouse(), packages.built()  # these need the network
    with own_network(), Box(f"{wheels}:/opt/wheels") as box:
        box.write("/etc/hosts", "127.0.0.1 localhost box\n")
        box.write("/etc/sudoers.d/test", "%sudo ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
        box.write("/etc/pip.conf", "[global]\nno-index = yes\nfind-links = /opt/wheels\n")
        box.run("rm", "-rf", "/var/lib/apt/lists")  # so that apt has nothing to fetch
        add_server(box, "llama", 8080)
        yield box


@pytest.fixture(scope="module")
def alice(box):
    """She has typed the quick start in a checkout; `said` is what each command printed."""
    alice = Operator(box, "alice", 4242)
    copy_checkout(box, "/home/alice/probed", "alice")
    alice.said = {}
    build, *rest = quick_start()
    assert build == "make package"  # the box has no network, so its output is brought in
    alice.type(f"mkdir dist && cp {packages.in_box(packages.deb())} dist")
    for line in rest:
        alice.said[line] = alice.type(line, input="y\n").stdout
        if line == "sudo probed install":
            daemon(box).wait_state("llama", "healthy")
    return alice


@pytest.fixture(scope="module")
def bob(box):
    return Operator(box, "bob", 4243)


@pytest.fixture(scope="module")
def carol(box):
    return Operator(box, "carol", 4244, group="users")


def test_every_command_works_as_typed(box, alice):
    assert "healthy" in alice.said["probed status"]
    assert "probed may restart llama.service" in alice.said["sudo probed doctor"]
    assert "watches" in alice.said["sudo journalctl -u probed"]
    assert CONFIG in alice.said["sudo probed init"]
    assert "Next: sudo probed install" in alice.said["sudo probed init"]
    assert "`sudo probed doctor`" in alice.said["sudo probed install"]
    assert "/usr/lib/probed/bin/python3" in box.show("probed", "ExecStart")
    status, page = http("http://127.0.0.1:9741/")
    assert status == 200 and "<html" in page


def test_everyone_can_look_and_only_administrators_can_act(box, alice, bob, carol):
    assert "healthy" in bob.type("sudo probed status").stdout
    assert "healthy" in carol.type("probed status").stdout
    refused = carol.type("probed reload", check=False)
    assert refused.returncode and "sudo" in refused.stderr
    bob.type("sudo probed reload")


def test_the_drill_restarts_the_real_unit(box, alice):
    told = alice.said["sudo probed drill llama"]
    passed = re.findall(r"(?m)\bok +(\w+) +[\d.]+m?s ", told)
    assert passed == ["turns", "restart", "reply", "alerts"] and "The drill passed" in told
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


def test_a_purge_leaves_neither_the_command_nor_the_config(box, alice):
    alice.type("sudo apt purge probed", input="y\n")
    assert "command not found" in alice.type("sudo probed doctor", check=False).stderr
    assert not box.path(CONFIG).exists() and not daemon(box).status()


def test_an_install_in_her_home_folder_works_as_typed(box, alice):
    for line in steps("setup", "Install in your home folder", "."):
        told = alice.type(line).stdout
    assert f"edit {CONFIG}" in told and f"{HOME_CONFIG} is no longer read" in told
    assert "`sudo probed doctor`" in told
    assert "/pipx/venvs/probed/bin/python" in box.show("probed", "ExecStart")
    daemon(box).wait_state("llama", "healthy")
    assert "healthy" in alice.type("sudo probed status").stdout


def test_nobody_else_runs_her_code_unawares(box, alice, bob):
    refused = bob.type("sudo probed --version", check=False)
    assert refused.returncode == 3 and not refused.stdout
    [command] = re.findall("`(.*)`", refused.stderr)
    assert "probed, version" in bob.type(f"sudo {command} --version").stdout


def test_an_upgrade_and_a_new_server_need_one_more_install_which_keeps_the_live_config(box, alice):
    [package] = alice.type("find ~/.local -path '*/site-packages/probed'").stdout.split()
    alice.type(f"touch {package}/__init__.py")
    assert "older than probed's installed files" in alice.type("sudo probed doctor", False).stdout
    set_version(box, "/home/alice/probed", "99.0")
    upgrade, install = steps("upgrading", "Upgrade with pipx", ".")
    alice.type(upgrade)
    told = alice.type("sudo probed doctor", check=False).stdout
    assert "older than this probed, 99.0" in told and "run `sudo probed install`" in told

    add_server(box, "second", 8001)
    second = "targets:\n  second: {url: 'http://127.0.0.1:8001', unit: second}\n"
    live = box.path(CONFIG).read_text().replace("targets:\n", second)
    box.write(CONFIG, live)
    alice.type(f"echo '# stale' >>{HOME_CONFIG}")
    assert f"Kept {CONFIG}" in alice.type(install).stdout
    assert box.path(CONFIG).read_text() == live
    daemon(box).wait_state("second", "healthy")
    assert daemon(box).status()["version"] == "99.0"
    assert "probed may restart second.service" in alice.type("sudo probed doctor").stdout


def test_uninstall_takes_the_command_away_too(box, alice):
    alice.type("sudo probed uninstall --purge")
    assert "command not found" in alice.type("sudo probed doctor", check=False).stderr


def test_an_install_for_everyone_from_a_git_url_and_its_upgrade_from_a_wheel(box, bob, carol):
    source = "/srv/probed"
    copy_checkout(box, source, "root")
    commit = "git init && git add . && git -c user.name=a -c user.email=a@box commit -m a"
    box.run("sh", "-c", f"cd {source} && {commit}")
    for line in steps("setup", "Install for everyone", f"git+file://{source}"):
        bob.type(line)
    assert "/opt/probed/bin/python" in box.show("probed", "ExecStart")
    daemon(box).wait_state("llama", "healthy")
    assert "healthy" in carol.type("probed status").stdout

    set_version(box, source, "99.0")
    box.run("/opt/probed/bin/pip", "wheel", "--no-deps", "--wheel-dir", "/srv", source)
    for line in steps("upgrading", "Upgrade with pip", "/srv/probed-99.0-py3-none-any.whl"):
        bob.type(line)
    assert daemon(box).status()["version"] == "99.0"
