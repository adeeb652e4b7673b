"""A later `install` does all that a change needs and no more, on real systemd."""

import json

import pytest

from tests.e2e.test_setup import CONFIG, installed, may_restart
from tests.support import small_units
from tests.support.own_network import lone_box
from tests.support.rig import http
from tests.support.waiting import wait_for

DAEMON, PROXY, SOCKET = UNITS = ("probed.service", "probed-proxy.service", "probed-proxy.socket")
ENV, KEY = "/etc/probed/env", "/etc/probed/chat.key"
NOTHING = f"Nothing to do: probed is up to date and running, with {CONFIG}.\n"


class Site:
    def __init__(self, box):
        self.box, self.said = box, ""
        self.ports = {name: small_units.serve(box, name) for name in ("chat", "other")}
        [self.packages] = box.run("sh", "-c", "echo /opt/probed/lib/*/site-packages").stdout.split()
        box.run("cp", "-a", "/opt/checkout/probed", "/opt/checkout/units", self.packages)
        box.write(KEY, "one", mode=0o600)
        box.write(ENV, "OTHER_KEY=one", mode=0o600)

    def configure(self, behind="chat", other=(), **top):
        url = small_units.url(self.ports[behind])
        targets = {
            "chat": {"url": url, "unit": "chat", "proxy": 8080, "api_key_file": KEY},
            "other": {"url": url, "api_key_env": "OTHER_KEY", **dict(other)},
        }
        self.box.write(CONFIG, json.dumps({"targets": targets, **top}))

    def runs(self):
        return [self.box.show(unit, "InvocationID") for unit in UNITS]

    def probed(self, *command):
        """Returns how often systemd was reloaded, and the units that were restarted."""
        reloads, runs = self.box.reloads(), self.runs()
        self.said = self.box.run("probed", *command or ["install"]).stdout
        print(self.said)
        anew = [unit for unit, a, b in zip(UNITS, runs, self.runs(), strict=True) if a != b]
        return self.box.reloads() - reloads, anew

    def is_settled(self):
        return self.probed() == (0, []) and self.said == NOTHING

    def passes_to(self, name):
        line = f"passes to {small_units.url(self.ports[name])}"
        said = [entry["MESSAGE"] for entry in self.box.journal(f"_SYSTEMD_UNIT={PROXY}")]
        return line in [each for each in said if "passes to" in each][-1]


@pytest.fixture
def box():
    with lone_box() as box:
        yield box


def test_each_change_takes_effect_by_the_least_means(box):
    site = Site(box)
    site.configure()
    assert site.probed() == (1, list(UNITS)) and "may read the journal" in site.said
    assert site.is_settled()

    # The config and the polkit rule take a reload, which need not be install's.
    site.configure(behind="other", other={"unit": "other"})
    assert site.probed() == (0, []) and "may read the journal" not in site.said
    assert installed(box).status("other")["unit"] == "other.service"
    assert may_restart(box, "other.service")
    wait_for(lambda: site.passes_to("other"))
    site.configure(other={"unit": "other"})
    box.run("probed", "reload")
    assert site.is_settled()

    # These are read only at a start.
    site.configure(retention="2d")
    assert site.probed() == (0, [DAEMON]) and installed(box).status()["problems"] == []
    for path, text in ((KEY, "two"), (ENV, "OTHER_KEY=two")):
        box.write(path, text, mode=0o600)
        assert site.probed() == (0, [DAEMON])
    box.run("rm", ENV)
    assert site.probed() == (0, [DAEMON]) and "A secret is missing" in site.said
    box.write(ENV, "OTHER_KEY=two", mode=0o600)
    box.run("touch", "--date=2001-01-01", f"{site.packages}/probed/proxy/run.py")
    assert site.probed() == (0, [DAEMON, PROXY])
    box.run("usermod", "--append", "--groups", "staff", "probed")
    assert site.probed() == (0, [DAEMON, PROXY])

    # What an install leaves if it is interrupted before systemd's reload, and after it.
    box.write(f"/etc/systemd/system/{PROXY}.d/more.conf", "[Service]\nNice=1\n")
    assert site.probed() == (1, [PROXY])
    box.run("touch", f"/etc/systemd/system/{DAEMON}")
    box.systemctl("daemon-reload")
    assert site.probed() == (0, [DAEMON])

    box.systemctl("disable", "--no-reload", PROXY)
    box.systemctl("stop", DAEMON)
    assert site.probed() == (1, [DAEMON]) and box.systemctl("is-enabled", PROXY) == "enabled"

    # A proxy that has never met a daemon does not follow one's config by itself.
    box.systemctl("stop", DAEMON)
    box.systemctl("restart", PROXY)
    site.configure(behind="other")
    assert site.probed() == (0, [DAEMON])
    wait_for(lambda: site.passes_to("other"))
    assert site.is_settled() and http("http://127.0.0.1:8080/v1/models")[0] == 200

    assert site.probed("uninstall")[0] == 1
    assert site.probed("uninstall", "--purge")[0] == 0
    assert not box.run("find", "/etc", "-name", "*probed*", "-not", "-type", "d").stdout
