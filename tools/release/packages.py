"""What the workspace's packages say about themselves and each other."""

import subprocess
import sys
import tomllib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Package:
    name: str
    folder: Path
    version: Version
    required: list[Requirement]
    optional: list[Requirement]


def read_packages(root: Path = ROOT) -> dict[str, Package]:
    packages = {}
    for path in sorted(root.glob("packages/*/pyproject.toml")):
        project = tomllib.loads(path.read_text())["project"]
        required = list(map(Requirement, project["dependencies"]))
        optional = list(map(Requirement, chain(*project.get("optional-dependencies", {}).values())))
        packages[project["name"]] = Package(
            project["name"], path.parent, Version(project["version"]), required, optional
        )
    return packages


def with_siblings(name: str, packages: dict[str, Package]) -> list[str]:
    """The package, and the others that installing it needs."""
    needed = (with_siblings(need.name, packages) for need in packages[name].required if need.name in packages)
    return list(dict.fromkeys([name, *chain(*needed)]))


def ranges_without(name: str, version: Version, packages: dict[str, Package]) -> list[str]:
    """The siblings' requirements that this version of a package would not meet."""
    return [
        f"{dependant.name} needs {need}"
        for dependant in packages.values()
        for need in dependant.required + dependant.optional
        if need.name == name and not need.specifier.contains(version, prereleases=True)
    ]


def uv(*arguments: object, cwd: Path = ROOT) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], cwd=cwd, check=True)


def build(name: str, out: Path, root: Path = ROOT) -> None:
    """An sdist, and a wheel made from it."""
    uv("build", "--package", name, "--out-dir", out.absolute(), cwd=root)
