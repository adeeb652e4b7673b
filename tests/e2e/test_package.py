"""The .deb and the .rpm, installed by real dpkg and rpm, only ever inside a box.

The tests of the .deb are one story, in order, on one box with no network.
"""

import re
import shutil
import ssl
import subprocess
import sys

import pytest
import trustme

from probed import __version__
from tests.support import packages, rig
from tests.support.box import CHECKOUT, Box, Probed
from tests.support.own_network import own_network
from tests.support.receiver import Listener

PREFIX = "/usr/lib/probed"
PYTHON = f"{PREFIX}/bin/python3"
SITE = f"{PREFIX}/lib/python3.11/site-packages"
DOC = "/usr/share/doc/probed"
RHEL_CA_FILE = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"

# Whether probed's own client, and then apprise, get through to an HTTPS server.
TRUSTED = """
import sys, urllib.request, apprise
from probed.transport import tls_context
try:
    print(urllib.request.urlopen(f"https://{sys.argv[1]}", context=tls_context()).status == 200)
except OSError as error:
    assert "CERTIFICATE_VERIFY_FAILED" in str(error), error
    print(False)
print(bool(apprise.Apprise(f"jsons://{sys.argv[1]}").notify("hello")))
"""
STALE_BYTECODE = """
import importlib.util, pathlib, sys
for source in pathlib.Path(sys.argv[1]).rglob("*.py"):
    header = pathlib.Path(importlib.util.cache_from_source(source)).read_bytes()[4:16]
    if header != b"\\3\\0\\0\\0" + importlib.util.source_hash(source.read_bytes()):
        print(source)
"""
IMPORT_ALL = """
import importlib, pkgutil, probed, apprise
for module in pkgutil.walk_packages(probed.__path__, "probed."):
    if module.name != "probed.__main__":
        importlib.import_module(module.name)
assert all(map(apprise.Apprise().add, ["ntfy://a", "mailto://a:b@localhost", "gotify://a/b"]))
"""


@pytest.fixture(scope="module")
def built():
    """All that takes the network to make."""
    rig.rig(), packages.debian_11()
    files = {"deb": packages.deb(), "rpm": packages.rpm(), "next rpm": packages.rpm(release=2)}
    return {name: packages.in_box(path) for name, path in files.items()}


@pytest.fixture(scope="module")
def box(built):
    with own_network(), Box() as box:
        box.run("useradd", "--create-home", "bob")
        yield box


@pytest.fixture(scope="module")
def llama(box):
    return box.llama()


def services(box):
    return box.systemctl("show", "--property=Id,InvocationID", "*.service").split("\n\n")


def check_trust(box, trust):
    """HTTPS works once, and only once, `trust(pem)` has made the system trust its authority."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Listener(tls=context) as server:
        ask = (PYTHON, "-c", TRUSTED, server.url.removeprefix("https://"))
        assert box.run(*ask).stdout.split() == ["False", "False"]
        trust(authority.cert_pem.bytes().decode())
        assert box.run(*ask).stdout.split() == ["True", "True"]


def test_the_deb_installs_and_starts_nothing(box, built, llama):
    before = services(box)
    box.run("dpkg", "--install", built["deb"])
    assert sorted(services(box)) == sorted(before)
    assert "probed" not in box.systemctl("list-unit-files")
    assert not box.path("/etc/probed").exists()


def test_every_user_has_the_command_and_its_manual(box):
    assert __version__ in box.run("probed", "--version", user="bob").stdout
    listed = box.run("probed", "--help").stdout.partition("Commands:")[2]
    commands = re.findall(r"(?m)^  (\w+)  ", listed)
    commands += ["proxy-add", "proxy-remove"]
    pages = {path.name for path in box.path("/usr/share/man/man1").glob("probed-*")}
    assert "install" in commands and pages == {f"probed-{name}.1.gz" for name in commands}
    main, check = (box.run("man", "--warnings", p, user="bob") for p in ("probed", "probed-check"))
    assert "probed-install(1)" in main.stdout and DOC in main.stdout
    assert "--healthcheck" in check.stdout and re.search(r"(?m)^ +2 +failed$", check.stdout)
    assert main.stderr == check.stderr == ""
    assert "is valid" in box.run("probed", "validate", "-c", f"{DOC}/config.example.yaml").stdout
    assert box.path(f"{DOC}/docs/setup.md").is_file()


def test_each_shell_finds_the_completion(box):
    bash = """
        . /usr/share/bash-completion/bash_completion; __load_completion probed
        COMP_WORDS=(probed doc) COMP_CWORD=1
        $(complete -p probed | grep -oP -- '-F \\K\\S+') probed; echo $COMPREPLY
    """
    assert box.run("bash", "-c", bash, user="bob").stdout == "doctor\n"
    fish = box.run("fish", "-c", "complete -C 'probed doc'", user="bob")
    assert fish.stdout.startswith("doctor\t")
    zsh = "autoload compinit; compinit -D; echo $_comps[probed]"
    assert box.run("zsh", "-c", zsh, user="bob").stdout == "_probed\n"


def test_the_callers_python_settings_change_nothing(box):
    for folder in ("/tmp/path", "/home/bob/.local/lib/python3.11/site-packages"):
        for module in ("click", "usercustomize"):
            box.write(f"{folder}/{module}.py", "raise SystemExit('the wrong code')", user="bob")
    env = {"PYTHONPATH": "/tmp/path", "PYTHONHOME": "/tmp/path"}
    for command in (["probed"], [PYTHON, "-m", "probed"]):
        assert __version__ in box.run(*command, "--version", user="bob", env=env).stdout


def test_it_holds_the_locked_dependencies_and_their_licences(box):
    box.run(PYTHON, "-c", IMPORT_ALL)
    index = box.path(f"{DOC}/copyright").read_text().rpartition("\n\n")[2]
    bundled = dict(line.split() for line in index.splitlines())
    assert {"python", "openssl", "libsqlite", "apprise"} <= set(bundled)
    for name in bundled:
        assert any(box.path(f"{DOC}/licenses/{name}").iterdir())
    locked = dict(re.findall(r"(?m)^(\S+)==(\S+)", (CHECKOUT / "requirements.lock").read_text()))
    for about in box.path(SITE).glob("*.dist-info"):
        name, shipped = about.stem.replace("_", "-").rsplit("-", 1)
        assert name == "probed" or shipped == locked[name] == bundled[name]


def test_its_files_are_for_everyone_and_tell_nothing_of_the_build(box):
    odd = ("(", "!", "-user", "root", "-o", "!", "-perm", "644", "!", "-perm", "755", ")")
    assert box.run("find", PREFIX, DOC, "!", "-type", "l", *odd).stdout == ""
    assert box.run(PYTHON, "-c", STALE_BYTECODE, PREFIX).stdout == ""
    names = {path.name for path in box.path(PREFIX).rglob("*")}
    assert not names & {"conda-meta", "direct_url.json", "pip", "include", "tkinter"}
    assert not [name for name in names if "readline" in name]
    # The last is conda's stand-in for the folder that it installs into.
    folders = f"{rig.cache_dir()}\n/probed-package.\nplacehold_placehold"
    found = box.run("grep", "-rlF", folders, PREFIX, check=False)
    assert (found.returncode, found.stdout) == (1, "")


def test_https_trusts_what_debian_trusts(box):
    def trust(pem):
        box.write("/usr/local/share/ca-certificates/test.crt", pem)
        box.run("update-ca-certificates", "--hooksdir", "/nonexistent")

    check_trust(box, trust)


def test_after_init_and_install_it_heals_a_real_server(box, llama):
    box.run("probed", "init")
    box.run("probed", "install")
    assert PYTHON in box.show("probed", "ExecStart")
    assert not box.path("/usr/local/bin/probed").exists()
    probed = Probed(box)
    probed.url = "http://127.0.0.1:9741"
    [target] = probed.status()["targets"]
    probed.wait_state(target, "healthy")
    assert "probed may restart llama.service" in box.run("probed", "doctor").stdout

    llama.corrupt("nan")
    probed.post(f"/targets/{target}/probe")
    probed.wait_state(target, "healthy", restarts=1)
    assert llama.starts == 2
    assert "healthy" in box.run("probed", "status", user="bob").stdout


def test_a_purge_leaves_no_file_of_all_that_root_ran(box):
    box.run("probed", "status", env={"PYTHONOPTIMIZE": "1"})
    assert box.run("dpkg", "--verify", "probed").stdout == ""
    box.run("dpkg", "--purge", "probed")
    assert not any(box.path(path).exists() for path in (PREFIX, DOC, "/usr/bin/probed"))


def test_the_deb_runs_on_debian_11_without_python(box, built):
    root = "/tmp/debian-11"
    box.run("cp", "-a", packages.in_box(packages.debian_11()), root)
    box.run("cp", built["deb"], f"{root}/probed.deb")
    box.run("mount", "-t", "proc", "proc", f"{root}/proc")
    assert box.path(f"{root}/etc/debian_version").read_text().startswith("11.")
    assert not list(box.path(f"{root}/usr/bin").glob("python*"))
    box.run("chroot", root, "dpkg", "--install", "/probed.deb")
    box.run("chroot", root, PYTHON, "-c", IMPORT_ALL)
    assert "Healed" in box.run("chroot", root, "probed", "demo").stdout
    box.run("chroot", root, "dpkg", "--purge", "probed")
    assert not box.path(root + PREFIX).exists()


def test_the_rpm_neither_offers_nor_asks_for_what_it_bundles(box, built):
    def names(kind):
        lines = box.run("rpm", "--query", "--package", kind, built["rpm"]).stdout.splitlines()
        return {line for line in lines if not line.startswith("rpmlib(")}

    assert names("--requires") == {"/bin/sh", "ca-certificates", "glibc >= 2.17"}
    assert {line.split()[0] for line in names("--provides")} == {"probed", "probed(x86-64)"}


def test_the_rpm_is_installed_upgraded_and_removed_by_rpm(box, built, llama):
    # Debian's rpm does not know what dpkg has installed, such as glibc.
    box.run("rpm", "--install", "--nodeps", built["rpm"])
    assert __version__ in box.run("probed", "--version", user="bob").stdout
    assert "probed" not in box.systemctl("list-unit-files")
    box.run("probed", "check", llama.url, user="bob")
    check_trust(box, lambda pem: box.write(RHEL_CA_FILE, pem))

    box.run("probed", "init")
    box.run("probed", "install")
    first = box.show("probed", "InvocationID")
    box.run("rpm", "--upgrade", "--nodeps", built["next rpm"])
    assert box.run("rpm", "--query", "probed").stdout.endswith("-2.x86_64\n")
    assert box.show("probed", "ActiveState") == "active"
    assert box.show("probed", "InvocationID") != first
    assert box.run("rpm", "--verify", "--nodeps", "probed").stdout == ""

    box.run("rpm", "--erase", "probed")
    assert box.show("probed", "ActiveState") == "inactive"
    assert not any(box.path(path).exists() for path in (PREFIX, DOC, "/usr/bin/probed"))
    assert box.path("/etc/probed/config.yaml").exists()


def test_a_build_without_micromamba_says_so(tmp_path):
    for program in ("bash", "dirname", "realpath", "sed", "uname"):
        (tmp_path / program).symlink_to(shutil.which(program))
    command = [CHECKOUT / "packaging/build", tmp_path / "dist"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot find micromamba" in done.stderr


def test_nothing_is_bundled_without_its_licence(tmp_path):
    about = tmp_path / "site/thing-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Name: thing\nVersion: 1.0\n")
    command = [sys.executable, CHECKOUT / "packaging/licenses.py", "conda", "site", "doc"]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and "thing 1.0 comes with no licence" in refused.stderr
    (about / "COPYING").write_text("terms")
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "doc/licenses/thing/COPYING").read_text() == "terms"
