import shutil

import pytest

from release import bump
from release.packages import ROOT, ranges_without, read_packages


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "packages", tmp_path / "packages", ignore=shutil.ignore_patterns("tests", "__pycache__"))
    return tmp_path


def versions(root):
    return {name: str(package.version) for name, package in read_packages(root).items()}


def test_each_package_takes_a_bounded_range_of_its_siblings_that_holds_their_version():
    packages = read_packages()
    for name, package in packages.items():
        assert ranges_without(name, package.version, packages) == []
        for need in package.required + package.optional:
            assert need.name not in packages or {part.operator for part in need.specifier} == {">=", "<"}


def test_a_bump_changes_and_builds_one_package(workspace):
    before = versions(workspace)
    bump.main(["bridge-inspect", "9.1.0"], workspace)
    assert versions(workspace) == before | {"bridge-inspect": "9.1.0"}
    built = {path.name for path in workspace.glob("dist/bridge*")}
    assert built == {"bridge_inspect-9.1.0.tar.gz", "bridge_inspect-9.1.0-py3-none-any.whl"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bridge-diffusion", "9.0.0"], "bridge-bagel needs bridge-diffusion"),
        (["bridge-omni", "0.0.1"], "Choose a later version"),
        (["bridge-inspect", "9.0.0", "--check"], "not 9.0.0"),
    ],
)
def test_a_refused_bump_changes_nothing(workspace, arguments, message):
    with pytest.raises(SystemExit, match=message):
        bump.main(arguments, workspace)
    assert versions(workspace) == versions(ROOT)
    assert not (workspace / "dist").exists()
