"""Wan in Bridge and diffusers' model in a plain loop, from the same weights, on the same clips with the same noise."""

import argparse
import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.measuring import StepMeter, Timing, compile_layers, isolated, print_comparison, time_bridge

LEARNING_RATE = 2e-5
CAPTION_TOKENS = 10, 60
_MIXED = (
    (128, 128, 17), (192, 112, 9), (112, 192, 5), (256, 144, 1),
    (160, 96, 13), (128, 128, 5), (192, 192, 1), (96, 128, 9),
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    """The default has a quarter of each of Wan 1.3B's widths, and clips small enough for a CPU."""

    heads: int = 3
    head_size: int = 128
    mlp_width: int = 2240
    text_width: int = 1024
    layers: int = 4
    clips: tuple[tuple[int, int, int], ...] = _MIXED
    """Width, height and frames."""
    rows: int = 8
    steps: int = 25
    precision: str = "fp32"
    compile: bool = True
    recompute: bool = False


def write_case(case: Case, folder: Path) -> None:
    """A pipeline with random weights, and a shard of random latents."""
    import diffusers
    import torch

    from bridge.diffusion.data.examples import Caption, Clip
    from bridge.diffusion.data.shards import write_members
    from bridge.diffusion.tiny import t5_parts, wan_pipeline
    from harness.diffusion import write_tar

    torch.manual_seed(0)
    shape = {"num_attention_heads": case.heads, "attention_head_dim": case.head_size, "ffn_dim": case.mlp_width}
    transformer = diffusers.WanTransformer3DModel(**shape, text_dim=case.text_width, num_layers=case.layers)
    text_encoder, tokenizer = t5_parts(case.text_width)
    parts = {"text_encoder": text_encoder, "tokenizer": tokenizer, "transformer": transformer}
    diffusers.WanPipeline(**wan_pipeline().components | parts).save_pretrained(folder / "model")
    generator = random.Random(0)
    samples = []
    for width, height, frames in generator.choices(case.clips, k=case.rows * case.steps):
        text = torch.randn(generator.randint(*CAPTION_TOKENS), case.text_width)
        latents = torch.randn(16, (frames + 3) // 4, height // 8, width // 8)
        samples.append(write_members(Clip(latents, Caption(text))))
    write_tar(folder / "clips.tar", samples)


def _config(case: Case, folder: Path) -> Any:
    from bridge.training.recipes import load_config

    model = {"source": folder / "model", "precision": case.precision, "compile": case.compile}
    settings = {
        "output": tempfile.mkdtemp(dir=folder),
        "model": model | {"recompute": case.recompute, "keep_attention": case.recompute},
        "data.train": folder / "clips.tar",
        "train": {"steps": case.steps, "epochs": None, "batch_size": case.rows},
        "optimizer.lr": LEARNING_RATE,
    }
    return load_config("wan", settings)


def run_bridge(case: Case, folder: Path) -> Timing:
    return time_bridge(_config(case, folder))


def run_diffusers(case: Case, folder: Path, fastest: bool = False) -> Timing:
    """Clips of one size share a batch; the model has no mask to pad others with. Data are ready before the clock.

    At its `fastest` it has also met every shape by then, so that no compiling is timed.
    """
    import diffusers
    import torch
    import torch.nn.functional as F

    from bridge.training.runtime import hardware
    from bridge.training.task import create_task

    task: Any = create_task(_config(case, folder))
    device = hardware.device_type()
    meter = StepMeter(case.steps)
    model = diffusers.WanTransformer3DModel.from_pretrained(folder / "model/transformer").to(device).train()
    if case.recompute:
        model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)

    def batches_of(step: int) -> list[list[torch.Tensor]]:
        by_size = defaultdict(list)
        for example in task.examples(step):
            caption = example.clip.caption.text
            text = F.pad(caption, (0, 0, 0, task.source.text_length - len(caption)))
            row = example.clip.latents, example.timestep, text, example.target, torch.tensor(example.weight)
            by_size[example.target.shape].append(row)
        return [[torch.stack(part).to(device) for part in zip(*rows, strict=True)] for rows in by_size.values()]

    def compute_gradients(batches: list[list[torch.Tensor]]) -> torch.Tensor:
        values = sum(batch[0].numel() for batch in batches)
        total = torch.zeros((), device=device)
        for latents, timesteps, text, targets, weights in batches:
            with torch.autocast(device, torch.bfloat16, enabled=case.precision == "bf16"):
                output = model(latents, timesteps, text).sample
            loss = ((output.float() - targets).square().flatten(1).sum(1) * weights).sum() / values
            loss.backward()
            total += loss.detach()
        return total

    steps = range(1, case.steps + 1)
    if fastest:
        compile_layers(model.blocks)
        one_of_each_shape = {batch[0].shape: batch for step in steps for batch in batches_of(step)}
        compute_gradients(list(one_of_each_shape.values()))
        optimizer.zero_grad()
    for batches in map(batches_of, steps):
        meter.start_step()
        total = compute_gradients(batches)
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step()
        meter.note(sum(batch[0].numel() for batch in batches) // 64, total.item(), grad_norm.item())
    return meter.finish()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Case()
    parser.add_argument("--steps", type=int, default=default.steps)
    parser.add_argument("--rows", type=int, default=default.rows, help="per step")
    parser.add_argument("--layers", type=int, default=default.layers)
    parser.add_argument("--scale", type=int, default=1, help="multiplies each clip's width and height")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default=default.precision)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="Bridge's kernels")
    options = vars(parser.parse_args(arguments))
    scale = options.pop("scale")
    clips = tuple((width * scale, height * scale, frames) for width, height, frames in default.clips)
    case = replace(default, clips=clips, **options)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        isolated(write_case, case, folder)
        results = {"Bridge": isolated(run_bridge, case, folder), "diffusers": isolated(run_diffusers, case, folder)}
        results["diffusers at its fastest"] = isolated(run_diffusers, case, folder, True)

    per_clip = sum(results["Bridge"].tokens) / case.steps / case.rows
    print(f"\nWan of width {case.heads * case.head_size}, {case.layers} layers, in {case.precision}: ", end="")
    print(f"{case.steps} steps of {case.rows} clips, {per_clip:,.0f} tokens a clip")
    print_comparison(results)


if __name__ == "__main__":
    main()
