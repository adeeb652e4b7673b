"""`probed doctor` names each fault, on real systemd, polkit and servers, and disturbs nothing."""

import json
import re

import pytest

from tests.support.own_network import lone_box
from tests.support.waiting import wait_for

CONFIG = "/etc/probed/config.yaml"
KEY = "the-right-key"


@pytest.fixture(scope="module")
def box():
    with lone_box() as box:
        box.llama_unit = box.llama("--api-key", KEY)
        box.ollama_unit = box.ollama(load=False)
        box.add_unit("other.service", "[Service]\nExecStart=sleep infinity\n")
        box.add_user("alice")
        yield box


@pytest.fixture
def install(box):
    """Installs a config in which all is well, but for what the test changes."""

    def install(chat=(), pool=(), key=KEY, **top):
        box.write("/etc/probed/env", f"KEY={key}\n", mode=0o600)
        targets = {
            "chat": box.llama_unit.target(api_key_env="KEY") | dict(chat),
            "pool": box.ollama_unit.target(**dict(pool)),
        }
        box.write(CONFIG, json.dumps({"targets": targets, **top}))
        box.systemctl("reset-failed")  # the tests restart it more often than anybody would
        box.run("probed", "install")

    yield install
    assert (box.llama_unit.starts, box.ollama_unit.starts) == (1, 1)
    assert box.ollama_unit.loaded() == []


def doctor(box, *args, **options):
    """The exit code, and each line that is not ok, with its fix."""
    done = box.run("probed", "doctor", *args, check=False, **options)
    print(done.stdout, done.stderr)
    found = re.findall(r"(?m)^  ((?:FAIL|warn) .*(?:\n +fix: .*)?)", done.stdout)
    return done.returncode, [" ".join(each.split()) for each in found]


def test_all_is_well(box, install):
    install()
    assert doctor(box) == (0, [])


def test_wrong_key_even_where_the_shell_has_the_right_one(box, install):
    install(key="a-wrong-key")
    code, [fault] = doctor(box, env={"KEY": KEY})
    assert code == 2 and fault.startswith("FAIL key") and "$KEY, in /etc/probed/env" in fault
    assert "a-wrong-key" not in fault


def test_a_key_that_the_service_has_not_picked_up(box, install):
    install(key="a-wrong-key")
    wait_for(lambda: "misconfigured" in box.run("probed", "status", check=False).stdout)
    box.write("/etc/probed/env", f"KEY={KEY}\n", mode=0o600)
    code, [fault] = doctor(box)
    assert code == 2 and "not for the service" in fault


def test_wrong_unit(box, install):
    install(chat={"unit": "other"})
    code, [fault] = doctor(box)
    assert code == 2 and "wrong unit" in fault and "fix: set `unit: llama.service`" in fault


def test_a_unit_that_does_not_exist(box, install):
    install(chat={"unit": "lama"})
    code, [missing, port] = doctor(box)
    assert code == 2 and "lama.service does not exist" in missing
    assert "fix: set `unit: llama.service`" in port


def test_missing_polkit_rule(box, install):
    install()
    box.run("rm", "/etc/polkit-1/rules.d/50-probed.rules")
    box.systemctl("restart", "polkit.service")  # it would notice, but not at once
    for user in (None, "probed"):
        code, faults = doctor(box, user=user)
        assert code == 2
        assert [fault for fault in faults if fault.startswith("FAIL")] == [
            f"FAIL permission no polkit rule lets probed restart {unit} "
            "fix: run `sudo probed install`"
            for unit in ("llama.service", "ollama.service")
        ]


def test_unknown_model(box, install):
    install(pool={"model": "nonesuch"})
    code, [fault] = doctor(box)
    assert code == 2 and fault.startswith("FAIL model")
    assert "nonesuch" in fault and "smol:latest" in fault


def test_a_model_name_that_llama_server_ignores(box, install):
    install(chat={"model": "nonesuch"})
    code, [warning] = doctor(box)
    assert code == 1 and 'unknown model "nonesuch"' in warning and "smol.gguf" in warning


def test_a_model_that_is_only_asleep_stays_so(box, install):
    install(pool={"model": "smol"})
    assert doctor(box) == (0, [])


def test_without_root_it_says_what_it_could_not_check(box, install):
    install()
    code, warnings = doctor(box, user="alice")
    assert code == 1 and len(warnings) == 3
    assert all("sudo probed doctor" in warning for warning in warnings)


def test_grace_shorter_than_the_units_start(box, install):
    box.add_unit("slow.service", "[Service]\nExecStartPre=sleep 1.5\nExecStart=sleep infinity\n")
    install(pool={"unit": "slow", "grace": "1s"})
    assert any(
        re.match(r"FAIL grace 1s to load.*fix: set `grace: 1m`", each) for each in doctor(box)[1]
    )


def test_a_stopped_service_and_a_bad_config(box, install):
    install()
    box.systemctl("stop", "probed")
    code, [fault] = doctor(box)
    assert code == 2 and "probed.service is inactive" in fault
    box.write(CONFIG, "targets: {chat: {urll: x}}")
    assert doctor(box) == (3, [])


def test_a_spare_is_checked_and_loads_nothing(box, install):
    install(pool={"proxy": 18000, "fallback": box.llama_unit.url})
    code, [fault] = doctor(box)
    assert code == 2 and fault.startswith("FAIL spare") and "wants a key" in fault
    install(chat={"proxy": 18000, "fallback": box.ollama_unit.url})
    code, [fault] = doctor(box)
    assert code == 1 and fault.startswith("warn spare") and "give it one name" in fault
