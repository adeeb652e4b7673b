"""The .deb and .rpm of this checkout, built by `make package`'s script and cached in the rig.

    box.run("dpkg", "--install", packages.in_box(packages.deb()))
    box.run("dpkg", "--install", packages.in_box(packages.deb(release=2)))  # an upgrade

A first build needs the network, so ask for a package before `own_network()`.
"""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import rig
from tests.support.box import CHECKOUT, _build_once
from tests.support.waiting import require

CODE = ("packaging", "probed", "units", "pyproject.toml", "requirements.lock")
DOCS = ("README.md", "CHANGELOG.md", "config.example.yaml", "docs")  # these cause no new build
KEPT_S = 24 * 3600


def built():
    """The folder with both packages."""
    return _build("deb rpm", None, 1)


def deb(version=None, release=1):
    """With `version`, the same code calls itself that. A higher `release` is an upgrade too."""
    return _package("deb", version, release)


def rpm(version=None, release=1):
    return _package("rpm", version, release)


def in_box(path):
    """Where a file in the rig's cache appears in every Box."""
    return Path("/opt/rig", path.relative_to(rig.cache_dir()))


def debian_11():
    """The root of a Debian 11 that has no Python. Use a copy."""
    folder = rig.cache_dir() / "debian-11"
    return _build_once(folder, [rig.SCRIPTS / "debian-11", folder]) / "root"


def _package(kind, version, release):
    folder = built() if (version, release) == (None, 1) else _build(kind, version, release)
    [path] = folder.glob(f"*.{kind}")
    return path


def _digest(*more):
    digest = hashlib.sha256(repr(more).encode())
    for top in (CHECKOUT / name for name in CODE):
        for path in [top, *sorted(top.rglob("*"))]:
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(repr((str(path.relative_to(CHECKOUT)), path.read_bytes())).encode())
    return digest.hexdigest()[:12]


@functools.cache
def _build(formats, version, release):
    builds = rig.cache_dir() / "packages"
    folder = builds / _digest(formats, version, release)
    with rig.building(builds):
        if not folder.exists():
            with tempfile.TemporaryDirectory() as work:
                _run_build(_source(Path(work), version), formats, release)
                shutil.rmtree(builds / "new", ignore_errors=True)
                shutil.move(Path(work, "dist"), builds / "new")
                (builds / "new").rename(folder)
        folder.touch()
        for other in builds.glob("*/"):
            if other.stat().st_mtime < time.time() - KEPT_S:
                shutil.rmtree(other)
    return folder


def _source(folder, version):
    """A copy of the checkout as a builder with a strict umask has it."""
    subprocess.run(["cp", "-r", *CODE, *DOCS, folder], cwd=CHECKOUT, check=True, umask=0o077)
    if version:
        path = folder / "probed/__init__.py"
        path.write_text(re.sub(r'(?<=__version__ = ")[^"]+', version, path.read_text()))
    return folder


def _run_build(source, formats, release):
    cache = rig.cache_dir() / "package-cache"
    env = {**os.environ, "FORMATS": formats, "RELEASE": str(release), "PACKAGE_CACHE": str(cache)}
    command = [source / "packaging/build", source / "dist"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, umask=0o077)
    # Only a missing tool is a reason to skip.
    require("cannot find" not in done.stderr, f"cannot build the packages: {done.stderr[-500:]}")
    assert done.returncode == 0, done.stdout + done.stderr
