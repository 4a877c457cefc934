"""Full fine-tuning in Bridge and in TRL's SFTTrainer, on the same rows in the same order."""

import argparse
import json
import random
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.measuring import SMOLLM, isolated, peak_memory, product_rate, word_problem

LEARNING_RATE = 5e-5


@dataclass
class Timing:
    seconds: list[float]
    tokens: list[int]
    losses: list[float]
    peak_bytes: int
    flops_per_token: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        """Without the first step, in which kernels are compiled and memory is first touched."""
        return sum(self.tokens[1:]) / sum(self.seconds[1:])


def run_bridge(options: argparse.Namespace, folder: Path) -> Timing:
    from bridge.training.recipes import load_config
    from bridge.training.task import create_task
    from bridge.training.train import train

    settings = {
        "output": folder / "bridge",
        "model": {"source": options.model, "precision": options.precision},
        "data": {"train": folder / "rows.jsonl", "shuffle": False},
        "train": {"steps": options.steps, "epochs": None, "batch_size": options.rows},
        "optimizer.lr": LEARNING_RATE,
    }
    task: Any = create_task(load_config("sft", settings))
    train(task)
    steps = [json.loads(line) for line in (folder / "bridge/metrics.jsonl").read_text().splitlines()]
    timed = task.dataset.train.take(options.rows, options.rows * (options.steps - 1))
    flops = task.costs.flops(timed.column("length"), timed.column("labels").sum()) / timed.column("length").sum()
    seconds, tokens, losses = ([step[name] for step in steps] for name in ("seconds", "tokens", "loss"))
    return Timing(seconds, tokens, losses, peak_memory(), flops)


def run_trl(options: argparse.Namespace, folder: Path, keep_freed_memory: bool) -> Timing:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from bridge.training.runtime import hardware

    if keep_freed_memory:
        hardware.keep_freed_memory()
    chats = [json.loads(line)["messages"] for line in (folder / "rows.jsonl").read_text().splitlines()]
    arguments = SFTConfig(
        output_dir=str(folder / "trl"),
        max_steps=options.steps,
        per_device_train_batch_size=options.rows,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        padding_free=True,
        max_length=None,
        bf16=(options.trl_precision or options.precision) == "bf16",
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        arguments,
        train_dataset=Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        callbacks=[Clock()],
    )
    ends.append(time.perf_counter())
    trainer.train()
    log = trainer.state.log_history[: options.steps]
    seen = [0, *(round(entry["num_tokens"]) for entry in log)]
    seconds, tokens = ([b - a for a, b in zip(totals, totals[1:], strict=False)] for totals in (ends, seen))  # noqa: RUF007
    return Timing(seconds, tokens, [entry["loss"] for entry in log], peak_memory())  # type: ignore[arg-type]


def write_rows(options: argparse.Namespace, path: Path) -> None:
    from bridge.data.config import ColumnsConfig
    from bridge.data.formats import read_file
    from bridge.data.records import as_row, recognise
    from bridge.data.rows import ReadOptions

    count, generator = options.steps * options.rows, random.Random(0)
    if options.data:
        rows = [row.value for row in islice(read_file(options.data, ReadOptions()), count)]
    else:
        rows = [word_problem(generator) for _ in range(count)]
    if len(rows) < count:
        raise SystemExit(f"{options.data} has {len(rows)} rows; {options.steps} steps of {options.rows} need {count}.")
    path.write_text("".join(json.dumps(as_row(recognise(row, ColumnsConfig())[0])) + "\n" for row in rows))


def main(arguments: list[str] | None = None) -> None:
    from bridge.training.runtime.hardware import is_fast_at_bf16

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="chats in any recognised shape; default: generated word problems")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rows", type=int, default=16, help="per step")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if is_fast_at_bf16() else "fp32")
    parser.add_argument("--trl-precision", choices=["fp32", "bf16"], help="default: the same as Bridge's")
    parser.add_argument("--tuned-trl", action="store_true", help="also run TRL with Bridge's allocator setting")
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(options, folder / "rows.jsonl")
        rate = isolated(product_rate, options.precision)
        results = {"Bridge": isolated(run_bridge, options, folder), "TRL": isolated(run_trl, options, folder, False)}
        if options.tuned_trl:
            results["TRL, allocator tuned"] = isolated(run_trl, options, folder, True)

    bridge, baseline = results["Bridge"], results["TRL"]
    if bridge.tokens != baseline.tokens:
        raise SystemExit(f"The trainers saw different tokens: {bridge.tokens} and {baseline.tokens}.")
    limit = rate / bridge.flops_per_token
    print(
        f"\n{options.model} on {options.data or 'generated rows'}: {options.steps} steps, {sum(bridge.tokens):,} tokens"
    )
    print(f"Bridge in {options.precision}, TRL in {options.trl_precision or options.precision}")
    print(f"Matrix products reach {rate / 1e9:,.0f} GFLOP/s, which would allow {limit:,.0f} tokens/s\n")
    print(f"{'':<22}{'tokens/s':>10}{'vs TRL':>8}{'of limit':>10}{'peak GiB':>10}{'first loss':>12}{'last loss':>11}")
    for name, timing in results.items():
        speed = timing.tokens_per_second
        print(
            f"{name:<22}{speed:>10,.1f}{speed / baseline.tokens_per_second:>7.2f}x{speed / limit:>10.0%}"
            f"{timing.peak_bytes / 2**30:>10.2f}{timing.losses[0]:>12.4f}{timing.losses[-1]:>11.4f}"
        )


if __name__ == "__main__":
    main()
