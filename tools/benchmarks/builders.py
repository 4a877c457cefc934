"""Full fine-tuning from an Oumi script and from the `sft` recipe, on the same rows, order and loss mask."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.measuring import SMOLLM, Timing, isolated, peak_memory, print_comparison, time_bridge, word_problem

LEARNING_RATE = 5e-5


def run_recipe(options: argparse.Namespace, folder: Path) -> Timing:
    from bridge.training.recipes import load_config

    settings = {
        "output": folder / "recipe",
        "model": {"source": options.model, "precision": options.precision, "compile": options.compile},
        "data": {"train": folder / "rows.jsonl", "shuffle": False},
        "train": {"steps": options.steps, "epochs": None, "batch_size": options.rows},
        "optimizer.lr": LEARNING_RATE,
    }
    return time_bridge(load_config("sft", settings))


def run_script(options: argparse.Namespace, folder: Path) -> Timing:
    from bridge.builders import build_training_callbacks
    from bridge.builders.configs import TrainingConfig
    from harness.builders import build_all, write_config
    from harness.runs import column, read_metrics

    changes = {
        "model.torch_dtype_str": options.precision,
        "data.train.collator_name": "text_completions_only_with_padding",
        "training": {
            "max_steps": options.steps,
            "per_device_train_batch_size": options.rows,
            "gradient_accumulation_steps": 1,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "enable_tensorboard": True,
        },
        "training.trainer_kwargs.bridge": {"model.compile": options.compile},
    }
    config = TrainingConfig.from_yaml(write_config(folder, options.model, folder / "rows.jsonl", changes))
    trainer = build_all(config)
    trainer.callbacks = build_training_callbacks(config, trainer.model, None)
    trainer.train()
    steps = read_metrics(config.training.output_dir)
    return Timing(column(steps, "seconds"), list(map(int, column(steps, "tokens"))), column(steps), peak_memory())


def main(arguments: list[str] | None = None) -> None:
    from bridge.training.runtime.hardware import is_fast_at_bf16

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rows", type=int, default=4, help="per step")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if is_fast_at_bf16() else "fp32")
    parser.add_argument("--compile", choices=["auto", "true", "false"], default="auto", help="for both sides")
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generator = random.Random(0)
        rows = (word_problem(generator) for _ in range(options.steps * options.rows))
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe = isolated(run_recipe, options, folder)
        script = isolated(run_script, options, folder)

    print(f"\n{options.model} in {options.precision}: {options.steps} steps, {sum(recipe.tokens):,} tokens")
    print_comparison({"sft recipe": recipe, "Oumi script": script})


if __name__ == "__main__":
    main()
