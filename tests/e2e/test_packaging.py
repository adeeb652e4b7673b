"""probed as people get it: installed outside the checkout, from a wheel or from a git URL."""

import shutil
import subprocess
import sys

import pytest

from tests.support.box import CHECKOUT, PACKAGED, SYSTEM_PYTHON, Box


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
