"""From typing `bridge train` to the end of a first step of one row. The first start warms the caches."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import SMOLLM, word_problem


def seconds_to_first_step(*arguments: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "bridge.training.cli", "train", "sft", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("step 1/"):
                process.kill()
                return time.perf_counter() - started
    raise SystemExit(f"The run ended with status {process.returncode} before its first step.")


def main(arguments: list[str] | None = None) -> None:
    from bridge.models.language.tiny import write_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        rows = write_rows(Path(scratch, "rows.jsonl"), [word_problem(random.Random(0))])
        for number, name in enumerate(("first start", "again", "and again")):
            settings = f"model.source={options.model}", f"data.train={rows}", "train.batch_size=1", "train.steps=2"
            print(f"{name:<12}{seconds_to_first_step(*settings, f'output={scratch}/{number}'):6.1f} s", flush=True)


if __name__ == "__main__":
    main()
