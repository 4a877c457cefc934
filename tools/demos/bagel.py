"""Teaches one small BAGEL, from random weights, to name scikit-learn's handwritten digits and to draw them.

    python -m demos.bagel runs/digits

A fifth of the digits is held out from the autoencoder, the model and the classifier that judges the drawings.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from bridge.models.bagel.tiny import new_autoencoder, write_configs
from bridge.models.language.tiny import write_rows
from bridge.training.export import generate
from bridge.training.recipes import load_config
from bridge.training.sampling import Request
from bridge.training.train import train

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
QUESTION = "Digit?"
SIDE = 8
INK = 16  # the value of a wholly dark pixel
DECODER = {"vocab_size": 264, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2}
VIT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": SIDE, "patch_size": 4}

type Digits = NDArray[np.float64]


def save_digits(folder: Path, digits: Digits) -> list[Path]:
    folder.mkdir(parents=True)
    paths = [folder / f"{number}.png" for number in range(len(digits))]
    for path, digit in zip(paths, digits, strict=True):
        Image.fromarray(np.rint(digit * 255 / INK).astype(np.uint8)).save(path)
    return paths


def train_autoencoder(folder: Path, digits: Digits, steps: int) -> None:
    """Trains and saves an autoencoder from 8 x 8 pixels to 4 x 4 latents, which BAGEL cuts into 4 tokens."""
    torch.manual_seed(0)
    images = (torch.tensor(digits, dtype=torch.float32) * 2 / INK - 1)[:, None].expand(-1, 3, -1, -1)
    model = new_autoencoder((16, 16))
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        batch = images[torch.randint(len(images), (32,))]
        posterior = model.encode(batch).latent_dist
        error = (model.decode(posterior.sample()).sample - batch).square().mean()
        optimizer.zero_grad()
        (error + 1e-4 * posterior.kl().mean()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        latents = model.encode(images).latent_dist.sample()
    model.register_to_config(shift_factor=float(latents.mean()), scaling_factor=1 / float(latents.std()))
    model.save_pretrained(folder)


def learn(folder: Path, digits: Digits, labels: NDArray[np.int64], steps: int) -> None:
    """Trains an autoencoder, and then BAGEL to draw and to name the digits."""
    write_configs(folder / "shape", DECODER | {"initializer_range": 0.06}, VIT)
    train_autoencoder(folder / "shape" / "vae", digits, steps // 3)
    paths = save_digits(folder / "train", digits)
    asked = {"from": "human", "value": f"<image>{QUESTION}"}
    captions = []
    conversations = []
    for path, label in zip(paths, labels, strict=True):
        image = f"train/{path.name}"
        captions.append({"image": image, "caption": NAMES[label]})
        conversations.append({"image": image, "conversations": [asked, {"from": "gpt", "value": NAMES[label]}]})
    drawing = write_rows(folder / "draw.jsonl", captions)
    naming = write_rows(folder / "name.jsonl", conversations)
    settings = {
        "output": folder / "run",
        "model": {"source": folder / "shape", "init": "random", "max_latent_size": 2, "recompute": False},
        "data.train": [{"path": drawing, "weight": 2}, {"path": naming, "weight": 1}],
        "data": {key: [SIDE, SIDE] for key in ("latent_sides", "vit_sides", "edit_vit_sides")},
        "packing.expected_tokens": 768,
        "train": {"steps": steps, "epochs": None, "batch_size": 1},
        "optimizer": {"lr": 2e-3, "schedule": "cosine", "warmup_steps": steps // 20, "eps": 1e-8},
        "ema": {"decay": 0.99, "warmup": True},
        "checkpoint.every": 500,
    }
    train(load_config("bagel", settings))


def draw(folder: Path, each: int) -> NDArray[np.uint8]:
    """Has the model draw `each` of every digit. Returns [digit, drawing, row, column]."""
    requests = []
    for digit, name in enumerate(NAMES):
        for number in range(each):
            path = folder / "drawn" / f"{name}-{number}.png"
            requests.append(Request(name, out=path, seed=digit * each + number, options={"steps": 20}))
    drawings = [np.asarray(Image.open(path).convert("L")) for path in generate(folder / "run", requests)]
    return np.stack(drawings).reshape(len(NAMES), each, SIDE, SIDE)


def save_grid(drawings: NDArray[np.uint8], path: Path) -> None:
    """A row for each digit, dark on white."""
    framed = np.pad(drawings, ((0, 0), (0, 0), (1, 1), (1, 1)))
    grid = 255 - np.concatenate(np.concatenate(framed, axis=1), axis=1)
    Image.fromarray(grid.repeat(4, 0).repeat(4, 1)).save(path)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--drawings", type=int, default=20, help="of each digit")
    options = parser.parse_args(arguments)
    folder = options.folder
    data = load_digits()
    if folder.exists():
        parser.error(f"{folder} already exists")
    seen, unseen, labels, answers = train_test_split(
        data.images, data.target, test_size=0.2, stratify=data.target, random_state=0
    )
    started = time.process_time()
    learn(folder, seen, labels, options.steps)
    minutes = (time.process_time() - started) / 60

    questions = [Request(QUESTION, (path,), max_new_tokens=8) for path in save_digits(folder / "unseen", unseen)]
    replies = generate(folder / "run", questions)
    judge = SVC().fit(seen.reshape(len(seen), -1), labels)
    drawings = draw(folder, options.drawings)
    save_grid(drawings, folder / "grid.png")
    judged = judge.predict(drawings.reshape(-1, SIDE * SIDE) / 255 * INK).reshape(len(NAMES), -1)
    is_named = [reply == NAMES[answer] for reply, answer in zip(replies, answers, strict=True)]
    scores = {
        "training CPU minutes": minutes,
        "unseen digits named": float(np.mean(is_named)),
        "drawings recognised": float(np.mean(judged == np.arange(len(NAMES))[:, None])),
        "classifier on unseen digits": float(judge.score(unseen.reshape(len(unseen), -1), answers)),
    }
    print(json.dumps(scores, indent=2))
    return scores


if __name__ == "__main__":
    main()
