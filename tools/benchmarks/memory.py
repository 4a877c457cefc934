"""`bridge check`'s memory estimate beside the measured peak of a short run."""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import SMOLLM, isolated, peak_memory, word_problem

CASES: dict[str, dict[str, Any]] = {
    "4 layers, eager": {"model.layers": 4, "model.compile": False},
    "full, eager, 512-token packs": {"model.compile": False, "train.micro_batch_tokens": 512},
    "full, compiled": {},
    "full, recomputed": {"model.recompute": True},
    "LoRA rank 16": {"lora.rank": 16},
}


def measure(settings: dict[str, Any]) -> tuple[int, int]:
    from bridge.training.check import check
    from bridge.training.recipes import load_config
    from bridge.training.train import train

    config = load_config("sft", settings)
    train(config)
    peak = peak_memory()
    return sum(check(config).memory.values()), peak


def main(arguments: list[str] | None = None) -> None:
    from bridge.models.language.tiny import write_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    options = parser.parse_args(arguments)

    generator = random.Random(0)
    print(f"{'':<32}{'estimate GiB':>13}{'measured':>10}{'error':>8}")
    for name, changes in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            rows = write_rows(Path(scratch, "rows.jsonl"), [word_problem(generator) for _ in range(16)])
            run = {"output": f"{scratch}/run", "model.source": options.model, "data.train": rows, "train.batch_size": 8}
            estimate, peak = isolated(measure, run | changes)
        print(f"{name:<32}{estimate / 2**30:>13.2f}{peak / 2**30:>10.2f}{estimate / peak - 1:>+8.0%}", flush=True)


if __name__ == "__main__":
    main()
