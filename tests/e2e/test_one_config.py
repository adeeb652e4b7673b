"""After a system install, the commands and `init --add` mean the service's config."""

import json

from tests.e2e.test_setup import CONFIG, installed, may_restart
from tests.support.own_network import lone_box, sudo

HOME = "/home/alice/.config/probed/config.yaml"


def test_an_operator_edits_checks_and_extends_the_live_config():
    with lone_box() as box:
        llama, alice = box.llama(), box.add_user()

        def probed(*arguments):
            return box.run("probed", *arguments, user=alice, check=False)

        probed("init")
        sudo(box, alice, "probed", "install")
        good = box.path(CONFIG).read_text() + "\ndefaults: {api_key_env: KEY}  # mine\n"
        box.write(CONFIG, good + "dry_rnu: true\n")
        typo = probed("validate")
        assert typo.returncode == 3 and "dry_rnu" in typo.stderr
        assert f"{HOME} is not used" in typo.stderr

        box.write(CONFIG, good)
        box.write("/etc/probed/env", "KEY=the-services\n", mode=0o600)
        assert "were not checked" in probed("validate").stderr
        warnings = sudo(box, alice, "probed", "validate").stderr
        assert f"{HOME} is not used" in warnings and "KEY" not in warnings
        status = probed("status", "--json")
        assert not status.stderr and "llama" in json.loads(status.stdout)["targets"]
        assert ": ok: " in sudo(box, alice, "probed", "check", "llama", "--healthcheck").stdout
        box.systemctl("stop", "probed")
        keyless = probed("check")
        assert "run `sudo probed check`" in keyless.stderr and "Traceback" not in keyless.stderr

        box.run("chown", "root:probed", CONFIG)
        box.run("chmod", "640", CONFIG)
        assert "run `sudo probed validate`" in probed("validate").stderr
        second = box.llama(name="second")
        assert "run `sudo probed init --add`" in probed("init", "--add").stderr
        said = sudo(box, alice, "probed", "init", "--add").stdout
        assert "Already watched as llama" in said and "Next: sudo probed install" in said
        assert box.run("stat", "-c", "%U:%G %a", CONFIG).stdout == "root:probed 640\n"
        sudo(box, alice, "probed", "install")
        assert "# mine" in box.path(CONFIG).read_text()
        installed(box).wait_state("second", "healthy")
        assert may_restart(box, second.unit)

        llama.corrupt("nan")
        broken = box.run("probed", "check", "llama", "--healthcheck", check=False)
        assert broken.returncode == 1 and "degenerate" in broken.stdout
