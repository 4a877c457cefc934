"""Kills `bridge train` at random moments, runs the same command again, and compares with an unbroken run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from bridge.training.checkpoint.folder import RunFolder
from bridge.training.recipes import summaries
from harness.runs import column, read_metrics


def _start(recipe: str, output: Path, steps: int) -> subprocess.Popen[bytes]:
    """Returns once the run has begun to write its folder: until then a kill has nothing to damage."""
    settings = f"output={output}", f"train.steps={steps}", "checkpoint.every=2", "ema.decay=0.9"
    command = [sys.executable, "-m", "bridge.training.cli", "train", recipe, *settings]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout is not None
    next((line for line in process.stdout if line.startswith(b"Training")), None)
    return process


def _finish(recipe: str, output: Path, steps: int) -> float:
    """Returns the seconds from the first write to the last."""
    process, started = _start(recipe, output, steps), time.monotonic()
    next((line for line in process.stdout or () if line.startswith(b"Saved")), None)
    seconds = time.monotonic() - started
    process.communicate()
    if process.returncode:
        raise SystemExit(f"{recipe} ended with status {process.returncode}.")
    return seconds


def _kill_after(step: int, seconds: float, recipe: str, output: Path, steps: int) -> str:
    folder = RunFolder(output)
    with _start(recipe, output, steps) as process:
        while step and not (folder.metrics.exists() and folder.metrics.read_bytes().count(b"\n") >= step):
            if process.poll() is not None:
                raise SystemExit(f"{recipe} ended with status {process.returncode} before step {step}.")
            time.sleep(0.005)
        time.sleep(seconds)
        process.kill()
    saving = any(folder.unfinished(step).exists() for step in range(steps + 1))
    return f"checkpoint {max(folder.saved_steps(), default=0)}{', saving another' * saving}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="default: every tiny one")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    generator, recipes = random.Random(options.seed), options.recipes or [n for n in summaries() if n.endswith("-tiny")]
    for recipe, kills in Counter(islice(cycle(recipes), options.kills)).items():
        with tempfile.TemporaryDirectory() as scratch:
            unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
            seconds = _finish(recipe, unbroken, options.steps)
            # After a random step, and up to an average step's time later.
            moments = sorted(generator.choices(range(options.steps - 2), k=kills))
            waits = [generator.uniform(0, seconds / options.steps) for _ in moments]
            places = [_kill_after(*when, recipe, broken, options.steps) for when in zip(moments, waits, strict=True)]
            _finish(recipe, broken, options.steps)
            if column(read_metrics(broken)) != column(read_metrics(unbroken)):
                raise SystemExit(f"{recipe} has other losses after kills at {places}.")
            print(f"{recipe}: the same losses after kills at {'; '.join(places)}", flush=True)


if __name__ == "__main__":
    main()
