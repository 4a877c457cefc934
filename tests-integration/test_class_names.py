import ast
from collections import defaultdict
from pathlib import Path

PACKAGES = Path(__file__).parents[1] / "packages"


def test_no_two_classes_share_a_name():
    files_by_name = defaultdict(list)
    for path in PACKAGES.glob("*/src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files_by_name[node.name].append(str(path.relative_to(PACKAGES)))
    assert "Piece" in files_by_name
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
