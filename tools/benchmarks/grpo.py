"""A GRPO step in Bridge and in TRL without vLLM, on the same prompts.

Every reply runs to the same length, and every group has unequal rewards, so that Bridge can skip nothing.
"""

import argparse
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.measuring import SMOLLM, Timing, isolated, print_comparison, time_bridge, word_problem

LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Job:
    model: str
    steps: int
    prompts: int
    group_size: int
    tokens: int

    def rows(self) -> list[dict[str, Any]]:
        generator = random.Random(0)
        questions = [word_problem(generator)["question"] for _ in range(self.steps * self.prompts)]
        return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def place_in_batch(completions: list[Any], **_: Any) -> list[float]:
    """A reward that differs for every reply."""
    return [float(place) ** 2 for place in range(len(completions))]


def run_bridge(job: Job, compiled: bool) -> Timing:
    from bridge.models.language.generation.live import LiveGenerator
    from bridge.toys import write_rows
    from bridge.training.recipes import load_config

    with tempfile.TemporaryDirectory() as scratch, patch.object(LiveGenerator, "_stop_tokens", []):
        write_rows(Path(scratch, "prompts.jsonl"), job.rows())
        settings = {
            "output": Path(scratch, "run"),
            "model": {"source": job.model, "precision": "fp32", "compile": compiled},
            "data": {"train": Path(scratch, "prompts.jsonl"), "shuffle": False},
            "train": {"steps": job.steps, "epochs": None, "batch_size": job.prompts},
            "grpo": {
                "rewards": f"{__file__}:place_in_batch",
                "group_size": job.group_size,
                "max_new_tokens": job.tokens,
            },
            "optimizer.lr": LEARNING_RATE,
        }
        return time_bridge(load_config("grpo", settings))


def run_trl(job: Job, rows_per_pass: int) -> Timing:
    """Without recomputation, and with Bridge's allocator setting."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.trl_timing import common_arguments, time_trl
    from bridge.training.runtime import hardware

    hardware.keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            **common_arguments(scratch, job.steps, LEARNING_RATE),
            per_device_train_batch_size=rows_per_pass,
            gradient_accumulation_steps=job.prompts * job.group_size // rows_per_pass,
            num_generations=job.group_size,
            max_completion_length=job.tokens,
            generation_kwargs={"min_new_tokens": job.tokens},
            shuffle_dataset=False,
            bf16=False,
        )
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, device_map=hardware.device_type())
        return time_trl(GRPOTrainer(model, place_in_batch, arguments, Dataset.from_list(job.rows())))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--prompts", type=int, default=2, help="in a step")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--trl-rows", type=int, nargs="+", default=[4, 8, 16], help="micro-batches to try TRL with")
    parser.add_argument("--eager", action="store_true", help="do not compile Bridge's kernels")
    options = parser.parse_args(arguments)
    job = Job(options.model, options.steps, options.prompts, options.group_size, options.tokens)
    results = {"Bridge": isolated(run_bridge, job, not options.eager)}
    results |= {f"TRL, {rows} rows in a pass": isolated(run_trl, job, rows) for rows in options.trl_rows}
    print_comparison(results)


if __name__ == "__main__":
    main()
