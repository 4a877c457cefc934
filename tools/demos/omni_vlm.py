"""LoRA on SmolVLM-256M with real handwritten digits, checked against transformers before and after.

    python -m demos.omni_vlm OUT [--rows N] [--epochs N]

The pictures are scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak).
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

from bridge.models.language.tiny import write_rows
from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.train import train
from demos.omni_digits import WORDS
from harness.omni import load_image_text, mean_loss
from harness.runs import read_metrics

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BATCH_SIZE, HELD_OUT = 2, 4


def write_digits(file: Path, numbers: range) -> Path:
    digits, rows = load_digits(), []
    for number in numbers:
        picture = Image.fromarray((255 - digits.images[number] * 255 / 16).astype(np.uint8))
        picture.resize((64, 64), Image.Resampling.BICUBIC).save(file.with_name(f"{number}.png"))
        question = [{"type": "image", "path": f"{number}.png"}, {"type": "text", "text": "Which digit?"}]
        reply = f"A handwritten {WORDS[digits.target[number]]}."
        rows.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]})
    return write_rows(file, rows)


@torch.no_grad()
def loss_in_transformers(folder: str | Path, *selections: tuple[Path, slice]) -> list[float]:
    model, processor = load_image_text(folder)
    if folder == SMOLVLM:  # an export carries this setting itself
        processor.image_processor.do_image_splitting = False
    return [float(mean_loss(model, processor, file, rows)) for file, rows in selections]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = write_digits(options.out / "train.jsonl", range(options.rows))
    held = write_digits(options.out / "held-out.jsonl", range(1797 - HELD_OUT, 1797))
    first, before = loss_in_transformers(SMOLVLM, (rows, slice(BATCH_SIZE)), (held, slice(None)))

    model = {"source": SMOLVLM, "precision": "fp32", "compile": False}
    settings = {
        "output": options.out / "run",
        "model": model | {"processor_options": {"do_image_splitting": False}},
        "data": {"train": rows, "validation": held, "shuffle": False},
        "train": {"epochs": options.epochs, "batch_size": BATCH_SIZE},
        "lora.rank": 8,
        "optimizer.lr": 5e-4,
    }
    train(load_config("vlm", settings))
    export(options.out / "run", options.out / "model")
    steps, (after,) = (
        read_metrics(options.out / "run"),
        loss_in_transformers(options.out / "model", (held, slice(None))),
    )
    print(f"First loss: {steps[0]['loss']:.6f} in Bridge, {first:.6f} in transformers")
    print(f"Validation loss: {before:.4f} before, {steps[-1]['val_loss']:.6f} after, {after:.6f} from the export")


if __name__ == "__main__":
    main()
