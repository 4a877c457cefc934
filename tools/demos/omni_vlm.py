"""SmolVLM-256M learns to read handwritten digits with LoRA, in Bridge and then in TRL.

    python -m demos.omni_vlm OUT [--rows N] [--held-out N] [--epochs N] [--side PIXELS]

Both trainers get one thread, fp32, eager layers and the same rows in the same order, and are timed in CPU seconds.
transformers alone scores the held-out pictures, before and after. The pictures are scikit-learn's copy of the UCI
Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak).
"""

import argparse
import json
import os
import re
import time
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from benchmarks.measuring import isolated
from demos.omni_digits import WORDS

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which digit is this?"}]}
BATCH_SIZE = 8
RANK = 8
LEARNING_RATE = 1e-3
_PIXELS_PER_TOKEN = 64  # along each side


@dataclass
class Clock:
    """CPU seconds of the process when training began, and after each step."""

    times: list[float] = field(default_factory=list)
    tokens: int = 0

    def tick(self, *_: Any, **__: Any) -> None:
        self.times.append(time.process_time())

    def seconds(self, steps: int | None = None) -> float:
        return self.times[steps or -1] - self.times[0]


def write_digits(file: Path, numbers: range) -> None:
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    from bridge.toys import write_rows

    digits = load_digits()
    rows = []
    for number in numbers:
        picture = Image.fromarray((255 - digits.images[number] * 255 / 16).astype(np.uint8))
        picture.resize((64, 64), Image.Resampling.BICUBIC).convert("RGB").save(file.with_name(f"{number}.png"))
        reply = {"role": "assistant", "content": [{"type": "text", "text": str(digits.target[number])}]}
        rows.append({"image": f"{number}.png", "prompt": [QUESTION], "completion": [reply]})
    write_rows(file, rows)


def read_digits(file: Path) -> list[dict[str, Any]]:
    from PIL import Image

    rows = map(json.loads, file.read_text().splitlines())
    return [row | {"image": Image.open(file.with_name(row["image"])).copy()} for row in rows]


def run_bridge(options: argparse.Namespace) -> Clock:
    import torch

    from bridge.training.callbacks import Callback
    from bridge.training.export import export
    from bridge.training.recipes import load_config
    from bridge.training.task import create_task
    from bridge.training.train import train
    from harness.runs import read_metrics

    clock = Clock()

    class Ticking(Callback):
        on_train_start = clock.tick

        def on_step_end(self, state: Any) -> None:
            assert state.task.spec.is_packed
            assert torch.get_num_threads() == 1
            clock.tokens += state.batch.tokens
            clock.tick()

    size = {"longest_edge": options.side}
    tokens = (options.side // _PIXELS_PER_TOKEN) ** 2
    processing = {"do_image_splitting": False, "size": size, "max_image_size": size, "image_seq_len": tokens}
    settings = {
        "output": options.out / "run",
        "model": {"source": SMOLVLM, "precision": "fp32", "compile": False, "processor_options": processing},
        "data": {"train": options.out / "train.jsonl", "shuffle": False},
        "train": {"epochs": options.epochs, "batch_size": BATCH_SIZE},
        "lora.rank": RANK,
        "optimizer": {"lr": LEARNING_RATE, "schedule": "linear"},
    }
    config = load_config("vlm", settings)
    train(config, [Ticking()])
    first = read_metrics(options.out / "run")[0]["loss"]
    print(f"First loss: {first:.6f} in Bridge, {create_task(config).reference_loss(None, 1):.6f} in transformers")
    export(options.out / "run", options.out / "model")
    return clock


def run_trl(options: argparse.Namespace) -> Clock:
    """Adapts the same layers, and recomputes none. Its loss also covers the line break after a reply."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from bridge.training.runtime import hardware

    hardware.keep_freed_memory()  # as Bridge does
    clock = Clock()

    class Ticking(TrainerCallback):
        on_train_begin = on_step_end = clock.tick

    arguments = SFTConfig(
        output_dir=str(options.out / "trl"),
        num_train_epochs=options.epochs,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        max_length=None,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32),
        arguments,
        train_dataset=Dataset.from_list(read_digits(options.out / "train.jsonl")),
        processing_class=AutoProcessor.from_pretrained(options.out / "model"),
        callbacks=[Ticking()],
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*(text_model|connector).*[._]proj"),
    )
    trainer.train()
    clock.tokens = round(max(entry.get("num_tokens", 0) for entry in trainer.state.log_history))
    return clock


def _digit_in(reply: str) -> str | None:
    """A reply's first digit, as a figure or a word, so the model is not marked down for a form it has not learnt."""
    found = re.search(rf"\d|\b({'|'.join(WORDS)})\b", reply.lower())
    if found is None:
        return None
    word = found[1]
    return str(WORDS.index(word)) if word else found[0]


def count_right(folder: Path, *sources: str | Path) -> list[int]:
    """How many of the held-out digits each model reads correctly."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder / "model")
    prompt = processor.apply_chat_template([QUESTION], add_generation_prompt=True)
    counts = []
    for source in sources:
        model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        counts.append(0)
        for rows in batched(read_digits(folder / "held-out.jsonl"), 20):
            inputs = processor(text=[prompt] * len(rows), images=[[row["image"]] for row in rows], return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
            written = output[:, inputs["input_ids"].shape[1] :]
            replies = processor.batch_decode(written, skip_special_tokens=True)
            print(replies)
            answers = [row["completion"][0]["content"][0]["text"] for row in rows]
            counts[-1] += sum(_digit_in(reply) == answer for reply, answer in zip(replies, answers, strict=True))
    return counts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--held-out", type=int, default=80)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--side", type=int, default=256, help="of a picture, for the model; it was released with 512")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    write_digits(options.out / "train.jsonl", range(options.rows))
    write_digits(options.out / "held-out.jsonl", range(1797 - options.held_out, 1797))

    bridge = isolated(run_bridge, options)
    before, after = isolated(count_right, options.out, SMOLVLM, options.out / "model")
    print(f"Right, of {options.held_out} held-out digits: {before} before, {after} after", flush=True)
    trl = isolated(run_trl, options)
    if trl.tokens != bridge.tokens:
        raise SystemExit(f"The trainers saw different tokens: {bridge.tokens:,} and {trl.tokens:,}.")
    for name, steps in (("The first epoch", options.rows // BATCH_SIZE), ("All steps", None)):
        ours = bridge.seconds(steps)
        theirs = trl.seconds(steps)
        print(f"{name}: Bridge {ours:.0f} s, TRL {theirs:.0f} s; Bridge is {theirs / ours:.2f} times as fast")
    print(f"With starting up: Bridge {bridge.times[-1]:.0f} s, TRL {trl.times[-1]:.0f} s")


if __name__ == "__main__":
    main()
