"""`init`, `install` and `uninstall` as a new user meets them, on real systemd and servers."""

import json
import subprocess
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException

import pytest
import yaml

from tests.support.box import QUICK, Probed
from tests.support.own_network import lone_box, sudo
from tests.support.rig import MODEL, http
from tests.support.waiting import wait_for

CONFIG = "/etc/probed/config.yaml"
RULE = "/etc/polkit-1/rules.d/50-probed.rules"
SLEEPER = "[Service]\nExecStart=sleep infinity\n"
# A server that is not a model server, and that logs whoever connects.
BYSTANDER = """
    import socket, sys
    server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print("listening", flush=True)
    while True:
        server.accept()[0].close()
        print("contacted", flush=True)
"""
# Prints which of the daemon's rights and secrets it has. The argument is the daemon's pid.
RIGHTS = """
    import glob, socket, sys
    def can(name, attempt):
        try:
            attempt()
            print("can", name)
        except (OSError, IndexError):
            pass
    can("bus", lambda: socket.socket(socket.AF_UNIX).connect("/run/dbus/system_bus_socket"))
    can("unix", lambda: socket.socket(socket.AF_UNIX))
    can("environment", lambda: open(f"/proc/{sys.argv[1]}/environ").read())
    can("journal", lambda: open(glob.glob("/run/log/journal/*/system.journal")[0]))
    can("key", lambda: open("/etc/open.key").read())
    can("write", lambda: open("/var/lib/probed/new", "w"))
    can("token", lambda: open("/var/lib/probed/token").read())
    can("store", lambda: open("/var/lib/probed/probed.db", "rb"))
    can("share", lambda: open("/var/lib/probed/shared/proxy-token").read())
    can("plant", lambda: open("/var/lib/probed/shared/new", "w"))
"""


@pytest.fixture
def box():
    with lone_box() as box:
        yield box


def installed(box, user=None):
    daemon = Probed(box, user)
    daemon.url = "http://127.0.0.1:9741"
    return daemon


def configure(box, path=CONFIG, user=None, **config):
    box.write(path, json.dumps({"defaults": QUICK, **config}), user=user)


def may_restart(box, unit):
    restart = ("systemctl", "--no-ask-password", "restart", unit)
    return box.run(*restart, user="probed", check=False).returncode == 0


def test_two_commands_get_damaged_models_healed_and_explained(box):
    llama, ollama = box.llama(), box.ollama()
    alice = box.add_user()

    found = box.run("probed", "init", user=alice).stdout
    print(found, box.path("/home/alice/.config/probed/config.yaml").read_text())
    assert f"Found llama at {llama.url}, system unit llama.service: llamacpp" in found
    assert f"Found ollama at {ollama.url}, system unit ollama.service: ollama" in found
    assert found.count("Found") == 2 and "ollama started it for one model" in found
    assert "Next: sudo probed install" in found
    print(sudo(box, alice, "probed", "install").stdout)

    probed = installed(box)
    assert probed.show("User") == "probed" and probed.show("UnitFileState") == "enabled"
    for server in (llama, ollama):
        probed.wait_state(server.name, "healthy")
    for server in (llama, ollama):
        server.corrupt("nan")
    for server in (llama, ollama):
        probed.wait_state(server.name, "healthy", restarts=1, timeout=200)
        assert server.starts == 2

    listed = sudo(box, alice, "probed", "incidents").stdout
    print(listed)
    assert listed.count("cured") == 2
    incidents = probed.get("/incidents")[1]["incidents"]
    incident = next(each for each in incidents if each["target"] == "llama")
    told = sudo(box, alice, "probed", "incidents", incident["id"]).stdout
    assert "llama.service" in told and incident["cause"] in told
    assert "model-server[" in told  # the unit's journal, which only the drop-in opens
    assert "the slowest start or recovery took" in sudo(box, alice, "probed", "doctor").stdout


def test_init_contacts_no_bystander_and_loads_or_starts_nothing(box):
    ollama = box.ollama(load=False)
    box.write("/opt/bystander.py", BYSTANDER)
    box.add_unit("db.service", "[Service]\nExecStart=/usr/bin/python3 /opt/bystander.py 5432\n")
    box.add_unit("llm.service", SLEEPER, start=False)
    box.add_unit("llm.socket", "[Socket]\nListenStream=127.0.0.1:8080\n")
    wait_for(lambda: box.journal("_SYSTEMD_UNIT=db.service"))

    said = box.run("probed", "init").stdout
    assert "port 5432" in said and "a connection would start it" in said
    assert list(yaml.safe_load(box.path(CONFIG).read_text())["targets"]) == ["llm", "ollama"]
    assert "not asked" in box.run("probed", "doctor", check=False).stdout
    assert [entry["MESSAGE"] for entry in box.journal("_SYSTEMD_UNIT=db.service")] == ["listening"]
    assert box.show("llm.service", "ActiveState") == "inactive"
    assert ollama.loaded() == []

    again = box.run("probed", "init", check=False)
    assert again.returncode == 3 and "--force" in again.stderr
    box.run("probed", "init", "--force", "--port", ollama.port)
    assert list(yaml.safe_load(box.path(CONFIG).read_text())["targets"]) == ["ollama"]
    assert "llm.service" in box.path(f"{CONFIG}.bak").read_text()


def test_with_no_server_nothing_is_written(box):
    for verb, code in (("init", 2), ("install", 3), ("run", 3)):
        done = box.run("probed", verb, check=False)
        assert done.returncode == code and "found no model server" in done.stderr
    assert not box.path("/etc/probed").exists()


def test_run_without_a_config_watches_in_dry_run(box):
    llama = box.llama()
    box.add_unit("bare.service", "[Service]\nType=notify\nExecStart=/usr/local/bin/probed run\n")
    probed = installed(box)
    assert probed.wait_state("llama", "healthy")["unit"] == llama.unit
    assert probed.status()["dry_run"]
    said = [entry["MESSAGE"] for entry in box.journal("_SYSTEMD_UNIT=bare.service")]
    assert any("no config" in line and "dry run" in line for line in said)


def test_install_previews_repeats_and_is_undone(box):
    box.llama()
    before = box.run("find", "/etc", "-not", "-type", "d").stdout
    preview = box.run("probed", "install", "--dry-run").stdout
    assert box.run("find", "/etc", "-not", "-type", "d").stdout == before
    assert '|   var units = ["llama.service"];' in preview

    done = box.run("sh", "-c", "umask 077; probed install").stdout
    assert steps(done) == steps(preview) and len(steps(done)) > 6
    installed(box).wait_state("llama", "healthy")
    exposure = box.run("systemd-analyze", "security", "probed.service").stdout.split()[-3]
    assert float(exposure) <= 1.7

    edited = box.path(CONFIG).read_text().replace("  llama:", "  mine:")
    box.write(CONFIG, edited, mode=0o600)
    assert not [step for step in steps(box.run("probed", "install").stdout) if "write" in step]
    assert list(installed(box).status()["targets"]) == ["mine"]

    box.run("probed", "uninstall")
    assert box.show("probed.service", "LoadState") == "not-found" and not installed(box).status()
    box.systemctl("restart", "polkit.service")  # it would notice, but not at once
    assert not may_restart(box, "llama.service")
    assert box.path(CONFIG).read_text() == edited and box.path("/var/lib/probed/token").exists()
    box.run("probed", "uninstall", "--purge")
    left = set(box.run("find", "/etc", "/var/lib", "-name", "*probed*").stdout.split())
    assert not left and box.run("id", "probed", check=False).returncode
    assert "nothing to uninstall" in box.run("probed", "uninstall").stdout


def steps(output):
    return [line for line in output.splitlines() if line.startswith(("write ", "run ", "remove "))]


def test_polkit_allows_exactly_the_configured_units(box):
    llama = box.llama()
    for name in ("a", "b", "real", "other", "pool@", "other@", "xpool@"):
        box.add_unit(f"{name}.service", SLEEPER, start=False)
    box.run("ln", "-s", "real.service", "/etc/systemd/system/alias.service")
    box.systemctl("daemon-reload")
    nowhere = "http://127.0.0.1:1"
    targets = {
        "found": {"url": llama.url, "unit": "auto"},
        "mapped": {"url": nowhere, "unit": {"x*": "a", "*": "b"}},
        "aliased": {"url": nowhere, "unit": "alias"},
        "typo": {"url": nowhere, "unit": "lama"},
        "pooled": {"url": nowhere, "unit": "pool@{model}"},
    }
    configure(box, targets=targets, dry_run=True)
    said = box.run("probed", "install").stdout
    assert "lama.service does not exist" in said and said.count("does not exist") == 1

    for unit in ("llama", "a", "b", "alias", "real", r"pool@qwen2.5\x2d7b:q4"):
        assert may_restart(box, f"{unit}.service"), unit
    for unit in ("other", "other@x", "xpool@x", "probed", "dbus"):
        assert not may_restart(box, f"{unit}.service"), unit
    stop = box.run("systemctl", "--no-ask-password", "stop", "a", user="probed", check=False)
    assert stop.returncode

    llama.systemctl("stop")  # `auto` cannot be looked up now, and must not lose its permission
    box.run("probed", "install")
    assert '"llama.service"' in box.path(RULE).read_text()


def test_secrets_and_a_state_folder_elsewhere_reach_the_service(box):
    key = 'se"cr$et\\key%'
    box.write("/root/my keys/100%/llama.key", key, mode=0o600)
    box.write("/etc/llama.keys", key)
    llama = box.llama("--api-key-file", "/etc/llama.keys")
    assert "It needs an API key" in box.run("probed", "init", "--dry-run").stdout
    targets = {
        "file": llama.target(api_key_file="/root/my keys/100%/llama.key"),
        "env": llama.target(api_key_env="LLAMA_KEY"),
        "no-file": {"url": llama.url, "api_key_file": "/etc/probed/later.key"},
        "no-env": {"url": llama.url, "api_key_env": "LATER_KEY"},
    }
    configure(box, targets=targets, state_dir="/srv/watch dog", listen="127.0.0.1:974")
    env = {"LLAMA_KEY": key}
    preview = box.run("probed", "install", "--dry-run", env=env).stdout
    said = box.run("probed", "install", env=env).stdout
    assert "cr$et" not in preview + said
    assert "Put LATER_KEY=… in /etc/probed/env" in said and "later.key does not exist" in said

    probed = installed(box)
    probed.url = "http://127.0.0.1:974"
    for name in targets:
        probed.wait_state(name, "misconfigured" if name.startswith("no-") else "healthy")
    assert probed.status()["problems"] == [] and box.path("/srv/watch dog/token").exists()
    assert box.run("stat", "-c", "%a %U", "/etc/probed/env").stdout == "600 root\n"
    assert "Nothing to do" in box.run("probed", "install", env=env).stdout


def test_a_python_under_a_closed_home_runs_and_the_rest_of_it_stays_hidden(box):
    alice = box.add_user()
    box.run("chmod", "700", "/home/alice")
    # As pipx does on top of pyenv: both the venv and its interpreter are in the home.
    base, venv = "/home/alice/.pyenv/3", "/home/alice/.local/share/pipx/venvs/probed"
    script = f"""
        umask 022; mkdir -p {base}/bin {base}/lib; cp -L /usr/bin/python3 {base}/bin/
        ln -s /usr/lib/python3.* {base}/lib/; {base}/bin/python3 -m venv --without-pip {venv}
        cp /opt/probed/lib/*/site-packages/probed.pth {venv}/lib/*/site-packages/; touch ~/diary
    """
    box.run("sh", "-ec", script, user=alice)
    configure(box, targets={"chat": {"url": "http://127.0.0.1:1", "proxy": 8080}})
    install = (f"{venv}/bin/python", "-m", "probed", "install")

    box.run("chmod", "700", venv)
    refused = sudo(box, alice, *install, check=False)
    assert refused.returncode == 3 and venv in refused.stderr and "a+rX" in refused.stderr
    box.run("chmod", "755", venv)
    assert "mounted read-only" in sudo(box, alice, *install).stdout
    for unit in ("probed", "probed-proxy"):
        pid = box.show(unit, "MainPID")
        assert box.run("readlink", f"/proc/{pid}/exe").stdout.startswith(base)
        seen = box.run("ls", "-A", f"/proc/{pid}/root/home/alice").stdout.split()
        assert sorted(seen) == [".local", ".pyenv"]
    assert "back at the server" in box.run("probed", "uninstall").stdout
    assert box.systemctl("list-units", "--all", "--no-legend", "probed*") == ""


def test_a_service_that_cannot_start_is_shown_with_its_journal(box):
    box.write("/opt/bystander.py", BYSTANDER)
    box.add_unit("db.service", "[Service]\nExecStart=/usr/bin/python3 /opt/bystander.py 9741\n")
    wait_for(lambda: box.journal("_SYSTEMD_UNIT=db.service"))
    configure(box, targets={"chat": {"url": "http://127.0.0.1:1"}})
    failed = box.run("probed", "install", check=False)
    assert failed.returncode == 2
    assert "journal ends" in failed.stderr and "9741" in failed.stderr
    box.systemctl("stop", "db.service")
    wait_for(lambda: installed(box).status(), what="probed to take the port once it is free")


def test_install_says_so_when_polkit_is_not_there(box):
    box.add_unit("a.service", SLEEPER)
    configure(box, targets={"chat": {"url": "http://127.0.0.1:1", "unit": "a"}})
    box.systemctl("mask", "polkit.service")
    box.systemctl("kill", "polkit.service")
    failed = box.run("probed", "install", check=False)
    assert failed.returncode == 2 and "install polkit" in failed.stderr


@pytest.mark.parametrize("scope", ["user", "system"])
def test_a_users_own_unit_is_healed(box, scope):
    alice = box.add_user()
    llama = box.llama(user=alice)
    assert "Next: probed install --user" in box.run("probed", "init", user=alice).stdout
    config = "/home/alice/.config/probed/config.yaml"
    defaults = json.dumps(QUICK | {"proxy": 8080})
    box.write(config, f"{box.path(config).read_text()}defaults: {defaults}", user=alice)
    if scope == "user":
        assert "enable-linger" in box.run("probed", "install", "--user", user=alice).stdout
    else:
        assert "the service runs as them" in sudo(box, alice, "probed", "install").stdout

    probed = installed(box)
    probed.wait_state("llama", "healthy")
    llama.corrupt("nan")
    probed.wait_state("llama", "healthy", restarts=1)
    assert llama.starts == 2
    assert "8080 reaches" in box.run("probed", "doctor", user=alice).stdout
    again = ("probed", "install", *["--user"] * (scope == "user"))
    assert "Nothing to do" in box.run(*again, user=alice if scope == "user" else None).stdout
    if scope == "user":
        box.run("probed", "uninstall", "--user", "--purge", user=alice)
        assert box.run("find", "/home/alice", "-name", "*probed*").stdout == ""
        assert http(probed.url)[0] == 0


def test_a_restart_command_gets_the_docker_group(box):
    llama = box.llama()
    box.run("groupadd", "--force", "--system", "docker")
    # A stand-in: the box has no Docker. Only the group may use this "socket".
    box.run("sh", "-ec", "mkfifo -m 660 /run/docker.sock; chgrp docker /run/docker.sock")
    box.write("/usr/local/bin/docker", '#!/bin/sh\necho "$@" >/run/docker.sock\n', 0o755)
    engine = "ExecStart=sh -c 'read line </run/docker.sock && systemctl restart llama'"
    box.add_unit("engine.service", f"[Service]\n{engine}\n")
    configure(box, targets={"chat": {"url": llama.url, "restart_command": "docker restart llm"}})

    assert "as good as root" in box.run("probed", "install").stdout
    assert not box.path(RULE).exists()
    probed = installed(box)
    probed.wait_state("chat", "healthy")
    llama.corrupt("nan")
    wait_for(lambda: llama.starts == 2)
    probed.wait_state("chat", "healthy", restarts=1)


def test_install_without_root_says_how(box):
    refused = box.run("probed", "install", user=box.add_user(), check=False)
    assert refused.returncode == 3 and "sudo probed install" in refused.stderr


@contextmanager
def asking(port):
    """Keeps asking, on a new connection each time. Yields a count of each status and error."""
    met, done = Counter(), threading.Event()

    def ask():
        while not done.wait(0.02):
            try:
                with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                    connection.request("GET", "/api/version")
                    met[connection.getresponse().status] += 1
            except (OSError, HTTPException) as error:
                met[type(error)] += 1

    def served():
        before = met[200]
        wait_for(lambda: met[200] > before + 1, what=f"answers on port {port}")

    client = threading.Thread(target=ask)
    client.start()
    try:
        served()
        yield met
        served()
    finally:
        done.set()
        client.join()


def test_the_proxy_takes_ollamas_port_refuses_nobody_and_gives_it_back(box):
    ollama, probed, usual = box.ollama(port=11434), installed(box), "http://127.0.0.1:11434"
    box.write("/etc/open.key", "a key")
    chat = {"url": "http://127.0.0.1:11435", "unit": "ollama", "api_key_file": "/etc/open.key"}
    # A privileged port on an address that no interface has yet.
    late = {"url": chat["url"], "proxy": "192.0.2.1:80"}

    def install(proxy, check=True, **more):
        targets = {"chat": chat | {"proxy": proxy}, **more}
        # Off loopback, the daemon takes reports only with its token.
        configure(box, defaults={}, targets=targets, listen="0.0.0.0:9741")
        return box.run("probed", "install", check=check)

    def move_by_hand(drop_in, host, port):
        moved = f"[Service]\nEnvironment=OLLAMA_HOST={host}:{port}\n"
        box.add_unit(f"ollama.service.d/{drop_in}", moved, start=False)
        ollama.systemctl("restart")
        ollama.url = f"http://127.0.0.1:{port}"
        ollama.wait_ready()

    def files():
        return box.run(
            "sh",
            "-c",
            "find /etc/systemd /etc/probed ! -name '*.bak*' -printf '%p %m %g\\n' | sort",
        ).stdout

    def answering(port):
        """127.0.0.2 stands for the machine's other addresses."""
        hosts = ("127.0.0.1", "127.0.0.2", "[::1]")
        return [host for host in hosts if http(f"http://{host}:{port}/api/version")[0] == 200]

    refused = install(11434, check=False)
    assert refused.returncode == 3 and "OLLAMA_HOST=127.0.0.1:11435" in refused.stderr
    assert not box.run("find", "/etc", "-name", "probed?*").stdout

    move_by_hand("override.conf", "0.0.0.0", 11434)
    everywhere = answering(11434)
    plain = f"targets:\n  chat:  # mine\n    url: {usual}  # as usual\n    unit: auto\n"
    box.write(CONFIG, plain)
    box.run("probed", "install")
    box.add_unit("probed-proxy.service.d/t.conf", "[Service]\nExecStartPre=false", start=False)
    before = files()
    failed = box.run("probed", "proxy", "add", "chat", check=False)
    assert failed.returncode == 2 and "as it was before" in failed.stderr, failed
    assert (files(), box.path(CONFIG).read_text()) == (before, plain)
    assert answering(11434) == everywhere and probed.status("chat")["proxy"] is None
    box.run("rm", "-r", "/etc/systemd/system/probed-proxy.service.d")

    before, starts, reloads = files(), ollama.starts, box.reloads()
    print(box.run("probed", "proxy", "add", "chat").stdout)
    assert (answering(11434), answering(11435)) == (everywhere, ["127.0.0.1"])
    assert http(f"{usual}/api/version", headers={"Host": "gpubox.lan"})[0] == 200
    assert "Nothing was changed" in box.run("probed", "proxy", "add", "chat").stdout
    assert '"ollama.service"' in box.path(RULE).read_text()
    print(box.run("probed", "proxy", "remove", "chat").stdout)
    assert (files(), box.path(CONFIG).read_text()) == (before, plain)
    assert (answering(11434), answering(11435)) == (everywhere, [])
    assert box.reloads() == reloads + 2
    assert ollama.starts == starts + 2 and probed.get("/incidents")[1]["incidents"] == []
    assert not box.journal("_SYSTEMD_UNIT=probed.service", *(f"PRIORITY={n}" for n in (2, 3, 4)))

    # The manual of 0.2.0 had Ollama listen on every address of the second port too.
    move_by_hand("port.conf", "0.0.0.0", 11435)
    install("0.0.0.0:11434")
    assert "without the proxy" in box.run("probed", "doctor", check=False).stdout
    box.run("probed", "proxy", "add", "chat")
    assert (answering(11434), answering(11435)) == (everywhere, ["127.0.0.1"])
    install(11434)
    assert "reaches http://127.0.0.1:11435" in box.run("probed", "doctor").stdout
    found = box.run("probed", "init", "--dry-run").stderr
    assert found.count("Found") == 1 and f"Left out {usual}: it is probed's proxy" in found
    assert ollama.loaded() == []

    request = {"model": MODEL, "prompt": "Say hi", "stream": False, "options": {"num_predict": 8}}
    assert http(f"{usual}/api/generate", request)[1]["response"]
    wait_for(lambda: probed.status("chat")["traffic"]["ok"] == 1, what="the proxy's report")

    box.write("/opt/rights.py", RIGHTS)
    box.run("usermod", "--append", "--groups", "systemd-journal", "probed")
    rights = f"/usr/bin/python3 /opt/rights.py {probed.show('MainPID')}"
    assert box.run(*rights.split(), user="probed").stdout.count("can") == RIGHTS.count('can("')
    box.add_unit("probed-proxy.service.d/t.conf", f"[Service]\nExecStartPre={rights}", start=False)
    with asking(11434) as met:
        box.systemctl("restart", "probed-proxy")
        said = [each["MESSAGE"] for each in box.journal("SYSLOG_IDENTIFIER=python3")]
        assert [line for line in said if line.startswith("can ")] == ["can share"]
        box.run("rm", "/etc/systemd/system/probed-proxy.service.d/t.conf")
        pid = box.show("probed-proxy", "MainPID")
        probed.systemctl("kill", "--signal=KILL")
        probed.systemctl("restart")
        probed.systemctl("reload")
        wait_for(lambda: "pid=0" not in box.show("probed-proxy", "ExecReload"))
        assert box.show("probed-proxy", "MainPID") == pid
        install(11434)
        assert box.show("probed-proxy", "MainPID") != pid
    assert set(met) == {200}

    with asking(11434) as met:
        good = box.path(CONFIG).read_text()
        box.write(CONFIG, "targets: [")
        box.systemctl("kill", "--signal=KILL", "probed-proxy")
        probed.systemctl("restart")
        assert "last good" in probed.cli("status", check=False).stdout
        wait_for(lambda: probed.status("chat")["proxy"]["connected"], what="the proxy to start")
        box.write(CONFIG, good)
    assert ConnectionRefusedError not in met and met.total() - met[200] <= 1, met

    configure(box, targets={"chat": chat | {"proxy": "localhost:8080"}}, listen="0.0.0.0:9741")
    told = box.run("probed", "doctor", check=False).stdout
    assert "nothing listens on localhost:8080" in told and "11434, but no target has" in told
    assert "No interface has 192.0.2.1" in install("localhost:8080", late=late).stdout
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    urls = (usual, "http://localhost:8080", "http://192.0.2.1")
    assert [http(f"{url}/api/version")[0] for url in urls] == [0, 200, 200]

    assert "back at the server" in box.run("probed", "uninstall").stdout
    assert not box.run("find", "/etc", "-name", "*probed-proxy*", "-o", "-name", "port.conf").stdout
    assert http("http://localhost:8080")[0] == 0
    wait_for(lambda: answering(11434) == everywhere, what="Ollama to have its port again")
    left = json.loads(box.path(CONFIG).read_text())["targets"]
    assert left == {"chat": chat | {"url": usual}, "late": {"url": usual}}
