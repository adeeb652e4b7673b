"""probed as people get it: installed outside the checkout, from a wheel or from a git URL."""

import shutil
import subprocess
import sys

import pytest

from tests.support.box import CHECKOUT, SYSTEM_PYTHON, Box
from tests.support.own_network import lone_box
from tests.support.rig import http

PACKAGED = ("pyproject.toml", "README.md", ".gitignore", "probed", "units")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, umask=0o022, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a repository of its own, so that what is not yet committed is tested."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGED:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(
            CHECKOUT / name, folder / name
        )
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--message=test")
    return folder


def venv_with(folder, requirement):
    run(SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--constraint", CHECKOUT / "requirements.lock", requirement)
    return folder


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, repository)
    [wheel] = wheels.iterdir()
    return venv_with(tmp_path_factory.mktemp("venv") / "probed", wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return venv_with(tmp_path_factory.mktemp("venv") / "probed", f"git+file://{repository}")


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_demo_passes(source, request, tmp_path):
    venv = request.getfixturevalue(source)
    # With no user systemd in reach, so that nothing is started on this machine's own.
    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    told = run(venv / "bin/probed", "demo", cwd=tmp_path, env=env)
    assert "a child process" in told and "Healed" in told


def test_the_demo_uses_a_transient_unit_where_there_is_a_user_systemd(from_wheel):
    with Box(f"{from_wheel}:/opt/venv") as box:
        alice = box.add_user()
        told = box.run("/opt/venv/bin/python", "-m", "probed", "demo", user=alice).stdout
        assert "the systemd user unit probed-demo-" in told and "Healed" in told
        assert "probed-demo" not in box.systemctl("list-units", "--all", user=alice)


def test_a_wheel_under_a_home_installs_its_service_and_serves_its_page(from_wheel):
    venv = "/root/.local/share/pipx/venvs/probed"
    with lone_box(f"{from_wheel}:{venv}") as box:
        llama = box.llama()
        box.run(f"{venv}/bin/python", "-m", "probed", "install")
        assert "/opt/checkout" not in box.systemctl("cat", "probed")
        assert (
            f"{llama.unit} owns port"
            in box.run(f"{venv}/bin/python", "-m", "probed", "doctor").stdout
        )
        status, page = http("http://127.0.0.1:9741/")
        assert status == 200 and "<html" in page
