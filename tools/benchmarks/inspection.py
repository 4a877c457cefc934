"""What tensor inspection's default costs.

An inspected step is timed between two plain ones on the same rows, which cancels a machine's drift.
"""

import argparse
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measuring import SMOLLM, word_problem


def main(arguments: list[str] | None = None) -> None:
    from bridge.training.runtime.quiet import silence_libraries

    silence_libraries()
    from bridge.inspect.features import DEFAULT_EVERY, DEFAULT_FEATURES, LOG_STATS
    from bridge.models.language.tiny import write_rows
    from bridge.training.recipes import load_config
    from bridge.training.train import train
    from harness.runs import column, read_metrics

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--rows", type=int, default=8, help="per step")
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args(arguments)

    section = DEFAULT_FEATURES["default"]
    generator = random.Random(0)
    rows = [word_problem(generator) for _ in range(options.rows)]
    on_odd_steps = {"freq": 1, "start_end_list": [[3 + 2 * n, 4 + 2 * n] for n in range(options.repeats)]}
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output": f"{scratch}/run",
            "model": {"source": options.model, "layers": options.layers},
            "data.train": write_rows(Path(scratch, "rows.jsonl"), rows),
            "train": {"steps": 2 + 2 * options.repeats, "epochs": None, "batch_size": options.rows},
            "tensor_inspect.enabled": True,
            "tensor_inspect.features": {"default": section | {LOG_STATS: section[LOG_STATS] | on_odd_steps}},
        }
        clock = _clock()
        train(load_config("sft", settings), [clock])
        tokens = column(read_metrics(f"{scratch}/run"), "tokens")[0]

    seconds = [after - before for before, after in pairwise(clock.ends)]  # from step 2 on
    ratios = []
    for inspected in range(1, len(seconds), 2):
        plain = (seconds[inspected - 1] + seconds[inspected + 1]) / 2
        ratios.append(seconds[inspected] / plain)
    extra = median(ratios) - 1
    listed = ", ".join(f"{step_seconds:.2f}" for step_seconds in seconds)
    print(f"\nSteps of {tokens:,} tokens took {listed} s; every second one was inspected")
    print(f"An inspected step takes {extra:.1%} longer, which at one in {DEFAULT_EVERY} is {extra / DEFAULT_EVERY:.2%}")


def _clock() -> Any:
    """Unlike `seconds` in the metrics, this includes reducing and logging the statistics."""
    from bridge.training.callbacks import Callback

    class Clock(Callback):
        def __init__(self) -> None:
            self.ends: list[float] = []

        def on_step_end(self, state: object) -> None:
            self.ends.append(time.perf_counter())

    return Clock()


if __name__ == "__main__":
    main()
