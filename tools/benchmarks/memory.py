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
    "full, on transformers' layers": {"model.backend": "transformers"},
}


def measure(settings: dict[str, Any]) -> tuple[int, int]:
    from bridge.training.check import check
    from bridge.training.recipes import load_config
    from bridge.training.train import train

    config = load_config("sft", settings)
    train(config)
    peak = peak_memory()
    return sum(check(config).memory.values()), peak


def soft_capped_case(folder: Path) -> dict[str, Any]:
    """A toy Gemma with its release's vocabulary, so that nearly all of the memory is for one long row's logits."""
    from bridge.models.language.tiny import write_model, write_rows

    source = write_model(folder / "gemma", "gemma2", head_dim=16, vocab_size=262_144, max_position_embeddings=1024)
    rows = write_rows(folder / "long.jsonl", [{"prompt": "Go", "completion": "la " * 256}] * 2)
    return {"model.source": source, "data.train": rows, "train.batch_size": 1}


def main(arguments: list[str] | None = None) -> None:
    from bridge.models.language.tiny import write_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    options = parser.parse_args(arguments)

    generator = random.Random(0)
    print(f"{'':<32}{'estimate GiB':>13}{'measured':>10}{'error':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        cases = CASES | {"soft cap, 262,144 tokens": soft_capped_case(Path(scratch))}
        for number, (name, changes) in enumerate(cases.items()):
            rows = write_rows(Path(scratch, "rows.jsonl"), [word_problem(generator) for _ in range(16)])
            run = {"model.source": options.model, "data.train": rows, "train.batch_size": 8}
            estimate, peak = isolated(measure, run | changes | {"output": f"{scratch}/{number}"})
            print(f"{name:<32}{estimate / 2**30:>13.2f}{peak / 2**30:>10.2f}{estimate / peak - 1:>+8.0%}", flush=True)


if __name__ == "__main__":
    main()
