"""Earlier releases of probed, built from this repository's history."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import rig
from tests.support.box import CHECKOUT, SYSTEM_PYTHON, _build_once, _in_box, daemon_venv

COMMITS = {"0.1.0": "c6a4727", "0.2.0": "6f3cebd"}


def built(version):
    """A cached folder with the release and its locked dependencies. A build needs the network."""
    folder = rig.cache_dir() / "releases" / COMMITS[version]
    if (folder / ".done").exists():
        return folder
    with tempfile.TemporaryDirectory() as scratch:
        archive, source = Path(scratch, "source.tar"), Path(scratch, "source")
        git = ["git", "-C", CHECKOUT, "archive", "--output", archive, COMMITS[version]]
        if subprocess.run(git, capture_output=True).returncode:
            pytest.skip(f"this checkout lacks the history of {version}; `git fetch --unshallow`")
        source.mkdir()
        pip = [daemon_venv() / "bin/pip", "install", "--upgrade", "--target", folder]
        return _build_once(
            folder,
            ["tar", "--extract", "--file", archive, "--directory", source],
            [*pip, "--constraint", source / "requirements.lock", source],
        )


def as_with_pipx(box, user, folder):
    """Put a built release where pipx would. Returns the words of its command."""
    venv = f"/home/{user}/.local/share/pipx/venvs/probed"
    script = f"""
        umask 022; {SYSTEM_PYTHON} -m venv --without-pip {venv}
        cp -r --preserve=timestamps {_in_box(folder)}/* {venv}/lib/*/site-packages/
    """
    box.run("sh", "-ec", script, user=user)
    return f"{venv}/bin/python", "-m", "probed"
