"""Installs each package alone in an empty environment outside the checkout, and runs its main job there.

`wheel` installs what was just built, and `git` the last commit by URL. `removal` installs all, and
takes them away one by one.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from itertools import pairwise
from pathlib import Path

from bridge.training.runtime.quiet import silence_libraries
from harness.together import write_oumi_config
from release.packages import ROOT, Package, build, read_packages, uv, with_siblings

WAYS = ("wheel", "git", "removal")
_SHORT = "train.steps=2", "output=run"
JOBS: dict[str, list[tuple[str, ...]]] = {
    "bridge-training": [("train", "sft-tiny", *_SHORT), ("generate", "run", "--prompt=Hi", "--max-new-tokens=2")],
    "bridge-inspect": [("train", "sft-tiny", *_SHORT, "tensor_inspect.enabled=true"), ("inspect", "run")],
    "bridge-omni": [("train", "omni-tiny", *_SHORT)],
    "bridge-diffusion": [("train", "wan-tiny", *_SHORT), ("generate", "run", "--prompt=Hi", "--out=a.mp4", "steps=2")],
    "bridge-bagel": [("train", "bagel-tiny", *_SHORT)],
    "bridge-builders": [("train", "oumi.yaml")],
}


class Environment:
    """An empty environment, which replaces the one before it.

    All have one path, so they can share bytecode. Compiling the libraries would take most of each job's time.
    """

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / "environment"
        self.bytecode = scratch / "bytecode"
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir()
        uv("venv", "--python", sys.executable, self.folder / "venv", cwd=self.folder)

    def pip(self, *arguments: object) -> None:
        uv("pip", *arguments, "--python", self.folder / "venv", cwd=self.folder)

    def install(self, *requirements: object) -> None:
        cutoff = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["exclude-newer"]
        self.pip("install", "--exclude-newer", cutoff, *requirements)

    def siblings(self) -> set[str]:
        found = self.folder.glob("venv/lib/*/site-packages/bridge_*.dist-info")
        return {path.name.partition("-")[0].replace("_", "-") for path in found}

    def run_job(self, name: str) -> subprocess.CompletedProcess[str]:
        """The result of its first command to fail, or of its last."""
        variables = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
        variables |= {"BRIDGE_CACHE": str(self.folder / "cache"), "HF_HUB_OFFLINE": "1"}
        variables |= {"PYTHONPYCACHEPREFIX": str(self.bytecode), "PYTHONDONTWRITEBYTECODE": ""}
        with tempfile.TemporaryDirectory() as work:
            if name == "bridge-builders":
                write_oumi_config(Path(work))
            for job in JOBS[name]:
                command = [self.folder / "venv/bin/bridge", *job]
                result = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True)
                if result.returncode:
                    break
        return result

    def require_working(self, name: str) -> None:
        result = self.run_job(name)
        if result.returncode:
            raise SystemExit(f"{name} fails in its own environment:\n{result.stdout}{result.stderr}")

    def require_named(self, name: str) -> None:
        result = self.run_job(name)
        if result.returncode != 2 or name not in result.stderr:
            raise SystemExit(f"Without {name}, its job should ask for it:\n{result.stdout}{result.stderr}")


def _require_all_files(package: Package, wheel: Path) -> None:
    source = package.folder / "src"
    tracked = subprocess.check_output(["git", "ls-files"], cwd=source, text=True).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    missing = set(tracked) - held
    if missing or not any(name.endswith("/py.typed") for name in held):
        raise SystemExit(f"{wheel.name} lacks {sorted(missing) or 'py.typed'}.")


def _check_alone(name: str, way: str, wheels: dict[str, Path], packages: dict[str, Package], scratch: Path) -> None:
    needed = with_siblings(name, packages)
    environment = Environment(scratch)
    if way == "wheel":
        environment.install(*(wheels[sibling] for sibling in needed))
    else:
        environment.install(f"{name} @ git+{ROOT.as_uri()}#subdirectory=packages/{name}")
    found = environment.siblings()
    if found != set(needed):
        raise SystemExit(f"{name} should bring {needed}, and brought {sorted(found)}.")
    environment.require_working(name)


def _check_removals(wheels: dict[str, Path], packages: dict[str, Package], scratch: Path) -> None:
    """Dependants go first. Each job runs once others have gone, just before its own package does."""
    environment = Environment(scratch)
    environment.install(*wheels.values())
    dependants_first = sorted(packages, key=lambda name: -len(with_siblings(name, packages)))
    for name, following in pairwise(dependants_first):
        environment.pip("uninstall", name)
        environment.require_named(name)
        environment.require_working(following)
        print(f"without {name}: it is asked for by name, and {following} works", flush=True)


def main(arguments: list[str] | None = None) -> None:
    silence_libraries()
    packages = read_packages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", choices=packages, help="default: all")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        wheels = {}
        for name, package in packages.items():
            build(name, scratch / "dist" / name)
            (wheels[name],) = scratch.glob(f"dist/{name}/*.whl")
            _require_all_files(package, wheels[name])
        for way in options.ways:
            if way == "removal":
                _check_removals(wheels, packages, scratch)
                continue
            for name in options.packages or packages:
                _check_alone(name, way, wheels, packages, scratch)
                print(f"{name} works alone, from {way}", flush=True)


if __name__ == "__main__":
    main()
