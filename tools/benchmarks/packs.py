"""The same short rows in small and in large packs, under a large vocabulary: a token should cost no more."""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import SMOLLM, Timing, isolated, process_memory, time_bridge, word_problem


def measure(settings: dict[str, Any]) -> tuple[Timing, int]:
    """A run's timing, and the memory in use before its first step, which no pack is to blame for."""
    from bridge.training.callbacks import Callback
    from bridge.training.recipes import load_config

    resting = []

    class Resting(Callback):
        def on_train_start(self, state: Any) -> None:
            resting.append(process_memory("VmRSS"))

    return time_bridge(load_config("sft", settings), [Resting()]), resting[0]


def main(arguments: list[str] | None = None) -> None:
    from transformers import AutoConfig, AutoTokenizer

    from bridge.models.language.tiny import write_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM, help="gives the shape; the weights are random")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=152_000)
    parser.add_argument("--packs", type=int, nargs="+", default=[1600, 16_384])
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    generator = random.Random(0)
    rows: list[dict[str, Any]] = []
    room = max(options.packs)
    while True:
        turns = zip(("user", "assistant"), word_problem(generator).values(), strict=True)
        chat = [{"role": role, "content": text} for role, text in turns]
        room -= len(tokenizer.apply_chat_template(chat, return_dict=False))
        if room < 0:
            break
        rows.append({"messages": chat})

    print(f"{'pack':>8}{'ms/token':>10}{'peak GiB':>10}{'KiB/token above resting':>25}")
    with tempfile.TemporaryDirectory() as scratch:
        AutoConfig.from_pretrained(options.model, vocab_size=options.vocabulary).save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        settings = {
            "model": {"source": scratch, "init": "random", "layers": options.layers},
            "data.train": write_rows(Path(scratch, "rows.jsonl"), rows),
            "train": {"steps": 2, "epochs": None, "batch_size": len(rows)},
        }
        for size in options.packs:
            run = {"output": f"{scratch}/{size}", "train.micro_batch_tokens": size}
            timing, resting = isolated(measure, settings | run)
            per_token = (timing.peak_bytes - resting) / size / 1024
            cells = f"{1000 / timing.tokens_per_second:>10.2f}{timing.peak_bytes / 2**30:>10.2f}{per_token:>25.0f}"
            print(f"{size:>8,}{cells}", flush=True)


if __name__ == "__main__":
    main()
