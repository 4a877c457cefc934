"""BAGEL's packer and training step, against the same with the official dense masks.

The data mixes the three official groups at their example sizes. The step's model is narrow, and its
images are smaller with finer patches, so that a CPU sees samples and packs of the real lengths.
"""

import argparse
import itertools
import pickle
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measuring import Timing, isolated, print_comparison, time_bridge

_SHAPES = ((1, 1), (1, 0.75), (0.75, 1), (1, 0.5625))


def _official_groups() -> list[list[Any]]:
    """Decoded samples, so that only packing is timed."""
    import torch

    from bridge.models.bagel.data.energon import BagelSample
    from bridge.models.bagel.data.plans import entry

    def sample(shape: tuple[float, float], *items: tuple[dict[str, Any], int]) -> Any:
        """Each item is an entry, and its number of ids or its longest side."""
        images = []
        texts = []
        tokens = 0
        for item, size in items:
            if item["type"] == "text":
                texts.append(list(range(size)))
                tokens += size
                continue
            stride = 14 if item["type"] == "vit_image" else 16
            rows, columns = (round(size * share / stride) for share in shape)
            images.append(torch.rand(3, rows * stride, columns * stride))
            tokens += rows * columns
        plan = [item for item, _ in items]
        return BagelSample(
            image_tensor_list=images, text_ids_list=texts, sequence_plan=plan, num_tokens=tokens, metadata={}
        )

    prompt = (entry("text", droppable=True), 60)
    target = (entry("vae_image", loss=True), 1024)
    condition = (entry("vae_image", droppable=True), 1024), (entry("vit_image", droppable=True), 518)
    question = (entry("vit_image"), 980), (entry("text"), 30), (entry("text", loss=True), 200)
    plans = (prompt, target), (*condition, prompt, target), question
    return [[sample(shape, *plan) for shape in _SHAPES] for plan in plans]


def time_packing(dense_masks: bool, batches: int) -> tuple[float, float]:
    """The mean CPU seconds and bytes of mask data of a batch, at the default limits."""
    import torch

    from bridge.models.bagel.data.packing import BagelPacker

    torch.set_num_threads(1)  # as in a data loader's worker
    special = {"bos_token_id": 1, "eos_token_id": 2, "start_of_image": 3, "end_of_image": 4}
    groups = list(map(itertools.cycle, _official_groups()))
    packer = BagelPacker(
        groups, [1, 1, 1], [True, False, True], special, max_latent_size=64, dense_masks=dense_masks, seed=0
    )
    seconds = []
    sizes = []
    for _ in range(batches):
        started = time.process_time()
        batch: dict[str, Any] = next(packer)
        seconds.append(time.process_time() - started)
        masks = sum(mask.nbytes for mask in batch.get("nested_attention_masks", ()))
        sizes.append(masks if dense_masks else len(pickle.dumps([batch["split_lens"], batch["attn_modes"]])))
    return statistics.mean(seconds), statistics.mean(sizes)


@dataclass(frozen=True)
class Job:
    decoder: dict[str, Any]
    vit: dict[str, Any]
    vae_widths: tuple[int, ...]
    vae: dict[str, Any]
    steps: int
    shrink: int = 1
    """Divides the images' sides, and the pack's tokens by its square."""
    precision: str = "fp32"
    recompute: bool = False
    compile: bool = True

    def _sides(self) -> dict[str, list[int]]:
        slot = 2 ** len(self.vae_widths)
        patch = self.vit["patch_size"]
        longest = {"latent_sides": 64 * slot, "vit_sides": 70 * patch, "edit_vit_sides": 37 * patch}
        return {key: [side // self.shrink // 2, side // self.shrink] for key, side in longest.items()}

    def write(self, folder: Path) -> None:
        from bridge.models.bagel import tiny
        from bridge.models.language.tiny import write_rows

        tiny.write_configs(folder / "model", self.decoder, self.vit | {"image_size": 70 * self.vit["patch_size"]})
        tiny.new_autoencoder(self.vae_widths, **self.vae).save_pretrained(folder / "model" / "vae")
        draw = random.Random(0)
        side = max(longest for _, longest in self._sides().values())
        names = [f"{number}.png" for number in range(len(_SHAPES))]
        for name, (width, height) in zip(names, _SHAPES, strict=True):
            (folder / name).write_bytes(tiny.picture("red", "ellipse", (round(side * width), round(side * height))))

        def text(tokens: int) -> str:
            return "".join(draw.choices("abcdefgh", k=tokens // self.shrink))

        turns = [{"from": "human", "value": f"<image>{text(30)}"}, {"from": "gpt", "value": text(200)}]
        write_rows(folder / "draw.jsonl", [{"image": name, "caption": text(60)} for name in names])
        edits = [{"image_list": [name] * 2, "instruction_list": [text(60)]} for name in names]
        write_rows(folder / "edit.jsonl", edits)
        write_rows(folder / "talk.jsonl", [{"image": name, "conversations": turns} for name in names])

    def time(self, folder: Path, dense_masks: bool) -> Timing:
        from bridge.training.recipes import load_config

        groups = [
            {"path": folder / f"{name}.jsonl", "weight": 1, "mandatory": name != "edit"}
            for name in ("draw", "edit", "talk")
        ]
        settings = {
            "output": folder / f"run-{dense_masks}",
            "model": {
                "source": folder / "model",
                "init": "random",
                "precision": self.precision,
                "recompute": self.recompute,
                "compile": self.compile,
            },
            "data": {"train": groups, **self._sides()},
            "packing.expected_tokens": 32768 // self.shrink**2,
            "train": {"steps": self.steps, "epochs": None, "batch_size": 1},
            "logging.tensorboard": False,
        }
        from benchmarks.dense_masks import with_dense_masks

        with with_dense_masks() if dense_masks else nullcontext():
            return time_bridge(load_config("bagel", settings))


def narrow_job(steps: int, shrink: int) -> Job:
    decoder = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    vit = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "patch_size": 4,
    }
    return Job(decoder | {"num_attention_heads": 2, "num_key_value_heads": 1}, vit, (8, 8), {}, steps, shrink)


def _packing(batches: int) -> None:
    sides = {
        "split lengths": isolated(time_packing, False, batches),
        "dense masks": isolated(time_packing, True, batches),
    }
    print("| Packing 32,768 tokens | CPU ms a batch | Mask bytes a batch |\n|---|---|---|")
    for name, (seconds, size) in sides.items():
        print(f"| {name} | {seconds * 1000:.0f} | {size:,.0f} |")
    print(f"\nWithout dense masks it is {sides['dense masks'][0] / sides['split lengths'][0]:.1f} times as fast.\n")


def _step(job: Job) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        isolated(job.write, folder)
        sides = {"by splits": isolated(job.time, folder, False), "dense masks": isolated(job.time, folder, True)}
    print_comparison(sides)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["packing", "step"])
    parser.add_argument("--batches", type=int, default=12, help="to pack")
    parser.add_argument("--steps", type=int, default=3, help="to train; the first is not timed")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sides of the step's images")
    options = parser.parse_args(arguments)
    if options.only != "step":
        _packing(options.batches)
    if options.only != "packing":
        _step(narrow_job(options.steps, options.shrink))


if __name__ == "__main__":
    main()
