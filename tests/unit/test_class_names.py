"""A class's name is enough to find it."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "probed"


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for file in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(PACKAGE)))
    assert "Target" in files
    shared = [f"{name}: {', '.join(each)}" for name, each in files.items() if len(each) > 1]
    assert not shared, "\n".join(shared)
