"""Trains every tiny recipe with an earlier commit, then resumes and exports those runs with today's code.

Each recipe runs in full on its files, and with LoRA and a moving average on shards. A resumed run must give the losses
and the weights of the earlier code's unbroken run. This needs a clone that has the commit.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from bridge.errors import UserError
from bridge.training.config import ConfigContainer
from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.train import train
from harness.runs import column, read_metrics
from release.packages import ROOT, uv

FIRST_RELEASE = "436d40cf63bfe2d549b51aece21ea9cb204e1a40"
LOSS_TOLERANCE = 1e-4
WEIGHT_TOLERANCE = 2e-4
MERGE_TOLERANCE = 1e-6
"""Two exports of one checkpoint differ only by the rounding of a merged adapter."""


class Mismatch(Exception):
    """Today's code gives another result than the earlier code did."""


def install(commit: str, scratch: Path) -> Path:
    """Installs the commit's packages without their dependencies, and returns the folder."""
    archive = subprocess.run(["git", "archive", commit, "packages"], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        raise SystemExit(f"This clone lacks {commit}. `git fetch --unshallow` brings it.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch / "source", filter="data")
    installed = scratch / "installed"
    packages = sorted(scratch.glob("source/packages/*"))
    uv("pip", "install", "--no-deps", "--python", sys.executable, "--target", installed, *packages, cwd=scratch)
    return installed


def write_earlier_runs(installed: Path, cases: Path, recipes: list[str]) -> None:
    """The earlier code uses this environment's libraries. `-S` keeps today's editable packages off its path."""
    libraries = [entry for entry in sys.path if Path(entry).name == "site-packages"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed), *libraries])}
    command = [sys.executable, "-S", "-P", Path(__file__).with_name("earlier_runs.py"), installed, *recipes]
    result = subprocess.run(command, cwd=cases, env=variables, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"The earlier code failed:\n{result.stdout[-2000:]}{result.stderr}")


def _tensors(folder: str) -> dict[str, Tensor]:
    tensors = {}
    for file in Path(folder).rglob("*.safetensors"):
        part = file.parent.relative_to(folder)
        tensors |= {f"{part}/{name}": tensor for name, tensor in load_file(file).items()}
    return tensors


def require_same_export(earlier: str, tolerance: float) -> float:
    """Exports `run`, and returns its largest difference from the earlier export."""
    shutil.rmtree("export", ignore_errors=True)
    export("run", "export")
    found = _tensors("export")
    expected = _tensors(earlier)
    if not expected or found.keys() != expected.keys():
        raise Mismatch(f"its export and {earlier} hold other tensors: {sorted(found.keys() ^ expected.keys())[:5]}")
    gaps = [(found[name].double() - expected[name].double()).abs().max().item() for name in expected]
    if not all(gap <= tolerance for gap in gaps):
        raise Mismatch(f"its export differs from {earlier} by {max(gaps):.1e}")
    return max(gaps)


def require_same_losses(config: ConfigContainer) -> float:
    """Resumes a new copy of the stopped run, and returns its largest difference from the unbroken run's losses."""
    shutil.rmtree("run")
    shutil.copytree("stopped", "run")
    done = len(read_metrics("run"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(config)
    found = column(read_metrics("run"))
    expected = column(read_metrics("unbroken"))
    if done >= len(expected) or f"from step {done}" not in printed.getvalue():
        raise Mismatch(f"it did not resume from step {done}:\n{printed.getvalue()}")
    gaps = [abs(now - then) for now, then in zip(found, expected, strict=True)]
    if not all(gap <= LOSS_TOLERANCE for gap in gaps):
        raise Mismatch(f"its losses are {found}, and were {expected}")
    return max(gaps)


def check_case() -> str:
    """Checks the case in the working directory, and describes the result."""
    case = json.loads(Path("case.json").read_text())
    shutil.copytree("run", "stopped")
    require_same_export("halfway-export", MERGE_TOLERANCE)
    by_stored_config = require_same_losses(load_config("stopped/config.yaml"))
    weight_gap = require_same_export("unbroken-export", WEIGHT_TOLERANCE)
    by_same_command = require_same_losses(load_config(case["recipe"], case["overrides"] | {"output": "run"}))
    return f"losses within {max(by_stored_config, by_same_command):.0e}, weights within {weight_gap:.0e}"


def check_cases(cases: Path) -> list[str]:
    """Prints each case's result, and returns the names of those that failed."""
    failed = []
    for folder in sorted(cases.iterdir()):
        try:
            with contextlib.chdir(folder):
                result = check_case()
        except (Mismatch, UserError) as error:
            failed.append(folder.name)
            result = f"FAILED: {error}"
        print(f"{folder.name}: {result}", flush=True)
    return failed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="default: every tiny one of that commit")
    parser.add_argument("--commit", default=FIRST_RELEASE, help="default: that of version 0.1.0")
    options = parser.parse_args(arguments)

    silence_libraries()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["BRIDGE_CACHE"] = str(scratch / "cache")  # both versions share it, as they do after an upgrade
        cases = scratch / "cases"
        cases.mkdir()
        write_earlier_runs(install(options.commit, scratch), cases, options.recipes)
        failed = check_cases(cases)
    if failed:
        raise SystemExit(f"These runs of {options.commit[:7]} do not carry over: {', '.join(failed)}")


if __name__ == "__main__":
    main()
