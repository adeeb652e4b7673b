"""licenses.py CONDA_PREFIX SITE_PACKAGES DOC_FOLDER: keep the licence of all that is bundled.

Writes DOC_FOLDER/licenses and its index, DOC_FOLDER/copyright. Fails if a licence is missing.
"""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path

NOT_SHIPPED = {"pip"}
LICENSE_NAME = re.compile(r"(?i)licen[cs]e|copying|notice")
# These have no licence file. Their terms are the comment that opens a source file.
IN_A_COMMENT = {
    "libsqlite": ("include/sqlite3.h", r"(?s)/\*.*?disclaims copyright.*?\*{20,}\n"),
    "nvidia-ml-py": ("pynvml.py", r"(?s)#####\n# Copyright.*?#####\n"),
}
INDEX = """\
probed itself states no licence.

This package also holds the software below. The terms of each are in licenses/NAME.

"""


@dataclass(frozen=True)
class Part:
    name: str
    version: str
    installed: Path  # the folder that it was installed into
    about: Path  # the folder with its licence files, at any depth


def conda_parts(prefix: Path) -> Iterator[Part]:
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_text())
        if record["name"] not in NOT_SHIPPED:
            about = Path(record["extracted_package_dir"], "info/licenses")
            yield Part(record["name"], record["version"], prefix, about)


def wheel_parts(site: Path) -> Iterator[Part]:
    for about in sorted(site.glob("*.dist-info")):
        wheel = PathDistribution(about)
        yield Part(wheel.name.lower().replace("_", "-"), wheel.version, site, about)


def keep_license(part: Part, folder: Path) -> None:
    for path in part.about.rglob("*"):
        inside = path.relative_to(part.about.parent).parts
        if path.is_file() and ("licenses" in inside or LICENSE_NAME.match(path.name)):
            copy = folder.joinpath(*(name for name in inside[1:] if name != "licenses"))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    if part.name in IN_A_COMMENT:
        source, pattern = IN_A_COMMENT[part.name]
        if terms := re.match(pattern, (part.installed / source).read_text()):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "LICENSE").write_text(terms[0])
    if not folder.exists():
        sys.exit(f"{part.name} {part.version} comes with no licence, so it cannot be bundled")


def main(prefix: Path, site: Path, doc: Path) -> None:
    parts = [*conda_parts(prefix), *wheel_parts(site)]
    for part in parts:
        keep_license(part, doc / "licenses" / part.name)
    (doc / "copyright").write_text(INDEX + "".join(f"{p.name} {p.version}\n" for p in parts))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
