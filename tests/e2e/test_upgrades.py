"""The .deb over earlier releases and over itself, and then removed and purged, on real systemd."""

import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import pytest

from probed import __version__
from tests.support import packages, releases, rig
from tests.support.box import CHECKOUT, QUICK, Box, Probed
from tests.support.own_network import own_network, sudo
from tests.support.receiver import Listener
from tests.support.rig import http
from tests.support.small_server import TEXT
from tests.support.small_units import PROGRAM, serve, url
from tests.support.waiting import wait_for

CONFIG = "/etc/probed/config.yaml"
STORE = "/var/lib/probed/probed.db"
PYTHON = "/usr/lib/probed/bin/python3"
SERVICES = ("probed", "probed-proxy")
NEXT = "99.0"
COUNT = "Count slowly"


@pytest.fixture
def release(request):
    return request.param, releases.built(request.param)


@pytest.fixture
def box(request):
    # Building needs the real network.
    packages.deb()
    if "release" in request.fixturenames:
        request.getfixturevalue("release")
    else:
        packages.deb(version=NEXT), rig.rig(), rig.ollama_store((rig.MODEL,))
    with own_network(), Box() as box:
        yield box


def daemon_at(box, port=9741, user=None):
    daemon = Probed(box, user)
    daemon.url = url(port)
    return daemon


def dpkg_install(box, env=None, **which):
    done = box.run("dpkg", "--install", packages.in_box(packages.deb(**which)), env=env)
    print(done.stdout, done.stderr)
    assert "Traceback" not in done.stderr and "may be out of date" not in done.stderr
    return done.stdout


def script(box, name, *arguments):
    """Run one of the package's scripts as dpkg or rpm would, without the time to unpack it."""
    done = box.run("sh", f"/opt/checkout/packaging/scripts/{name}", *arguments)
    return done.stdout + done.stderr


def runs(box, *units, user=None):
    return [box.show(unit, "InvocationID", user) for unit in units]


def reloads(box):
    return sum(str(each["MESSAGE"]).startswith("Reloading.") for each in box.journal("_PID=1"))


def restore_as_the_manual_says(box):
    """Run the commands of docs/upgrading.md that put back the store's copy."""
    manual = (CHECKOUT / "docs/upgrading.md").read_text()
    commands = re.findall(r"(?m)^ +sudo (.*/var/lib/probed.*)", manual)
    [copy] = re.findall(r"probed\.db\.format-\S+", box.run("sh", "-c", commands[0]).stdout)
    box.run("sh", "-ec", "\n".join(commands[1:]).replace("COPY", copy))


@pytest.mark.parametrize("release", releases.COMMITS, indirect=True)
def test_an_earlier_releases_service_moves_to_the_package_whole_and_back(box, release):
    version, folder = release
    alice, probed = box.add_user(), daemon_at(box)
    chat = serve(box, "chat", program=f"env BROKEN_WHILE=/share/broken {PROGRAM}")
    targets = {
        "chat": {"url": url(chat), "unit": "chat", "grace": "1s", "max_restarts": 1},
        "other": {"url": url(serve(box, "other")), "unit": "other"},
    }
    targets["other"] |= {"proxy": "127.0.0.1:8080"} if version != "0.1.0" else {}

    def incidents():
        found = probed.get("/incidents")[1]["incidents"]
        return [(each["id"], each["target"], each["outcome"]) for each in found]

    def pause_ends():
        return datetime.fromisoformat(probed.status("other")["paused_until"]).timestamp()

    def alerts(kind):
        return [each for each in hook.bodies if (each["kind"], each["target"]) == (kind, "chat")]

    with Listener() as hook:
        notify = [{"type": "webhook", "url": hook.url}]
        config = json.dumps({"defaults": QUICK, "targets": targets, "notify": notify})
        box.write(f"/home/{alice}/.config/probed/config.yaml", config, user=alice)
        old = releases.as_with_pipx(box, alice, folder)
        sudo(box, alice, *old, "install")
        probed.wait_state("chat", "healthy")
        (box.share / "broken").touch()
        wait_for(lambda: [each[2] for each in incidents()] == ["not_cured"], what="a restart")
        wait_for(lambda: alerts("restarted"), what="the alerts")
        sudo(box, alice, *old, "pause", "other", "--for", "2d")
        before = incidents(), pause_ends()
        own, servers = runs(box, *SERVICES), runs(box, "chat", "other")
        if version != "0.1.0":  # which wrote no launcher
            assert "belongs to the user" in sudo(box, "bob", "probed", check=False).stderr

        assert "`sudo probed install` moves the service" in dpkg_install(box)
        assert __version__ in sudo(box, "bob", "probed", "--version").stdout
        # Nor does taking the package away touch a service that is not its own.
        assert script(box, "preremove", "remove") == ""
        assert "Kept" in script(box, "postremove", "purge")
        assert (runs(box, *SERVICES), probed.status()["version"]) == (own, version)

        print(sudo(box, "bob", "probed", "install").stdout)
        assert "/home" not in box.run("sh", "-c", "cat /etc/systemd/system/probed*/*.conf").stdout
        assert not box.path("/usr/local/bin/probed").exists()
        box.run("rm", "-r", f"/home/{alice}/.local")
        probed.wait_probes("other", 2)
        assert probed.status()["version"] == __version__ and probed.status()["problems"] == []
        assert incidents() == before[0] and box.path(CONFIG).read_text() == config
        assert pause_ends() == pytest.approx(before[1], abs=1)
        assert probed.status("chat")["restarts"] == 1
        if "proxy" in targets["other"]:
            assert PYTHON in box.show("probed-proxy", "ExecStart")
            assert http(f"{url(8080)}/v1/models")[0] == 200

        (box.share / "broken").unlink()
        [recovered] = wait_for(lambda: alerts("recovered"), what="the open alert to end")
        assert "unhealthy" in recovered["resolves"] and len(alerts("unhealthy")) == 1
        assert runs(box, "chat", "other") == servers

        box.run("dpkg", "--remove", "probed")
        restore_as_the_manual_says(box)
        sudo(box, alice, *releases.as_with_pipx(box, alice, folder), "install")
        probed.wait_state("chat", "healthy")
        assert (probed.status()["version"], probed.status()["problems"]) == (version, [])
        assert incidents() == before[0] and pause_ends() == pytest.approx(before[1], abs=1)
        assert runs(box, "chat", "other") == servers


class Counting:
    """A server's answers: a greeting, or for COUNT a stream that lasts until `enough` is set."""

    def __init__(self):
        self.enough, self.sent = threading.Event(), []

    def __call__(self, heard):
        if heard.method == "GET":
            models = json.dumps({"object": "list", "data": [{"id": "small"}]}).encode()
            return (200, {}, models) if heard.path == "/v1/models" else (404, {}, b"{}")
        if heard.json.get("stream"):
            long = heard.json["messages"][-1]["content"] == COUNT
            frames = self.frames(self.numbers() if long else [TEXT])
            return 200, {"Content-Type": "text/event-stream"}, frames
        choice = {"message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
        return 200, {"Content-Type": "application/json"}, json.dumps({"choices": [choice]}).encode()

    def numbers(self):
        while not self.enough.wait(0.1):
            self.sent.append(f" {len(self.sent)}")
            yield self.sent[-1]

    def frames(self, pieces):
        def frame(**choice):
            return f"data: {json.dumps({'choices': [{'index': 0, **choice}]})}\n\n".encode()

        yield from (frame(delta={"content": piece}) for piece in pieces)
        yield frame(delta={}, finish_reason="stop") + b"data: [DONE]\n\n"


def ask(prompt, **more):
    body = {"model": "small", "messages": [{"role": "user", "content": prompt}], **more}
    return http(f"{url(8080)}/v1/chat/completions", body)


@contextmanager
def users(server):
    """One stream and many short requests through the proxy, all of which must succeed."""
    met = Counter()

    def keep_asking():
        while not server.enough.wait(0.05):
            met.update([ask("Hi")[0], http(f"{url(11434)}/api/version")[0]])

    def served():
        pieces, answers = len(server.sent), met.total()
        wait_for(lambda: len(server.sent) > pieces + 10 and met.total() > answers + 4, what="users")

    with ThreadPoolExecutor() as threads:
        stream, short = threads.submit(ask, COUNT, stream=True), threads.submit(keep_asking)
        try:
            served()
            yield
            served()
        finally:
            server.enough.set()
    short.result()
    *frames, end = stream.result()[1].strip().split("\n\n")
    choices = [json.loads(frame.removeprefix("data: "))["choices"][0] for frame in frames]
    assert [each["delta"]["content"] for each in choices[:-1]] == server.sent
    assert (choices[-1]["finish_reason"], end, set(met)) == ("stop", "data: [DONE]", {200})


def test_the_package_is_upgraded_under_a_stream_then_removed_and_purged(box):
    alice, ollama, counting = box.add_user(), box.ollama(port=11434, load=False), Counting()
    probed, hers = daemon_at(box), daemon_at(box, 9742, alice)

    def settings():
        files = "/etc/probed /etc/polkit-1/rules.d /etc/systemd/system/probed*.d"
        return box.run("sh", "-c", f"find {files} -type f | sort | xargs sha256sum").stdout

    assert "`sudo probed init`, then `sudo probed install`" in dpkg_install(box)
    assert box.systemctl("list-units", "--all", "--no-legend", "probed*") == ""
    with Listener(counting) as server:
        her_server = {"url": url(serve(box, "small"))}
        hers.configure({"listen": "127.0.0.1:9742", "targets": {"small": her_server}})
        box.run("probed", "install", "--user", user=alice)
        targets = {
            "chat": {"url": server.url, "proxy": 8080},
            "ollama": {"url": ollama.url, "unit": "ollama"},
        }
        box.write(CONFIG, json.dumps({"targets": targets}))
        box.run("probed", "install")
        box.run("probed", "proxy", "add", "ollama")
        box.run("probed", "pause", "chat", "--for", "2d")
        # As if this release's unit were unlike the next one's.
        box.run("sed", "-i", "/^WatchdogSec/d", "/etc/systemd/system/probed.service")
        box.systemctl("daemon-reload")
        before, own, starts = settings(), runs(box, *SERVICES), ollama.starts
        her_shell = {"SUDO_USER": alice, "PROBED_CONFIG": f"{hers.config_dir}/config.yaml"}

        with users(counting):
            assert "Next:" not in dpkg_install(box, her_shell, version=NEXT)
        assert probed.status()["version"] == hers.status()["version"] == NEXT
        assert not set(runs(box, *SERVICES)) & set(own)
        assert (settings(), ollama.starts) == (before, starts)
        assert probed.show("WatchdogUSec") == "1min" and probed.status("chat")["paused_until"]

    # None of these is a removal or the end of an upgrade.
    own, reloaded = runs(box, *SERVICES), reloads(box)
    idle = {
        "postinstall": ("abort-upgrade", "abort-deconfigure", "1", "2"),
        "preremove": ("upgrade", "failed-upgrade", "deconfigure", "1"),
        "postremove": ("remove", "upgrade", "failed-upgrade", "abort-upgrade", "0", "1"),
    }
    assert {script(box, name, each) for name in idle for each in idle[name]} == {""}
    no_systemd = "mount -t tmpfs tmpfs /run; sh /opt/checkout/packaging/scripts/posttrans"
    box.write("/usr/local/bin/probed", "#!/bin/sh\n", 0o755)
    told = box.run("unshare", "--mount", "sh", "-ec", no_systemd).stdout
    assert "still runs the old" in told and "/usr/local/bin/probed is another probed" in told
    assert runs(box, *SERVICES) == own

    good = box.path(CONFIG).read_text()
    box.systemctl("disable", "--now", "--no-reload", "probed")
    box.write(CONFIG, "targets: [")
    assert "has a mistake" in script(box, "posttrans")
    assert (probed.show("ActiveState"), probed.systemctl("is-enabled", check=False)) == (
        "inactive",
        "disabled",
    )
    assert runs(box, "probed-proxy") != own[1:] and reloads(box) == reloaded > 0
    assert http(f"{url(11434)}/api/version")[0] == 200
    box.write(CONFIG, good)

    box.add_unit("probed-proxy.service.d/t.conf", "[Service]\nExecStartPre=false", start=False)
    assert "may be out of date" in script(box, "postinstall", "configure", "0.3.0-1")
    box.run("rm", "-r", "/etc/systemd/system/probed-proxy.service.d")

    print(box.run("dpkg", "--remove", "probed").stdout)
    ollama.wait_ready()
    assert ollama.starts == starts + 1 and hers.show("LoadState") == "not-found"
    assert not box.run("find", "/etc/systemd", "/etc/polkit-1", "-name", "*probed*").stdout
    assert box.path(STORE).exists() and box.path(CONFIG).exists()

    held = ("flock", "/var/lib/probed", "sh", "/var/lib/dpkg/info/probed.postrm", "purge")
    assert "another probed is using them" in box.run(*held).stdout and box.path(STORE).exists()

    box.run("dpkg", "--purge", "probed")
    assert not any(box.path(f"/{each}/probed").exists() for each in ("etc", "var/lib", "usr/lib"))
    assert box.run("id", "probed", check=False).returncode
    assert box.path(f"{hers.config_dir}/config.yaml").exists()
    box.run("useradd", "--create-home", "probed")
    script(box, "postremove", "purge")
    box.run("id", "probed")
