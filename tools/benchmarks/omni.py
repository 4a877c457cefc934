"""Nemotron Omni in Bridge and in a plain transformers loop, on the same rows of mixed size and kind.

The towers are frozen, as the recipe has them. Both sides decode and preprocess their media while timed.
"""

import argparse
import random
import re
import string
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from benchmarks.measuring import (
    StepMeter,
    Timing,
    best_micro_batch,
    compile_layers,
    isolated,
    print_comparison,
    time_bridge,
)

LEARNING_RATE = 5e-5
_MIXTURES = ("", "image", "audio", "image audio", "image", "video", "image image", "audio")


@dataclass(frozen=True)
class Job:
    shape: dict[str, Any]
    """Changes to the toy model's config."""
    steps: int
    rows: int
    scale: float
    """Of the rows: at 1, images are up to 256 pixels a side, clips up to 6 seconds and replies up to 160 tokens."""
    precision: str = "fp32"
    compile: bool = False


def shape_of(text: dict[str, Any], vision: tuple[int, ...], audio: tuple[int, ...]) -> dict[str, Any]:
    """`vision` and `audio` are width, layers and heads. The rest of each tower has the released proportions."""
    keys = "hidden_size", "num_hidden_layers", "num_attention_heads"
    sound = {"intermediate_size": 4 * audio[0], "projection_hidden_size": 4 * audio[0]}
    return {
        "text_config": text,
        "vision_config": dict(zip(keys, vision, strict=True)) | {"max_img_size": vision[0] * 8 // 5},
        "audio_config": dict(zip(keys, audio, strict=True)) | sound | {"subsampling_conv_channels": audio[0] // 4},
        "projector_hidden_size": 16 * vision[0],
    }


def decoder_of(pattern: str, divisor: int) -> dict[str, Any]:
    """The released 30B decoder, with its widths and its vocabulary divided."""
    widths = {"vocab_size": 131_072, "hidden_size": 2688, "moe_intermediate_size": 1856, "mamba_num_heads": 64}
    widths |= {"moe_shared_expert_intermediate_size": 3712, "num_attention_heads": 32, "n_groups": 8}
    kept = {"mamba_head_dim": 64, "ssm_state_size": 128, "head_dim": 128, "num_experts_per_tok": 6, "chunk_size": 128}
    divided = {key: width // divisor for key, width in widths.items()}
    return divided | kept | {"hybrid_override_pattern": pattern, "n_routed_experts": 128}


def write(job: Job, folder: Path) -> None:
    import torch
    from transformers import AutoModelForImageTextToText

    from bridge.models.language.tiny import write_rows
    from bridge.models.nemotron_omni import tiny
    from bridge.training.runtime import hardware

    config, processor = tiny.describe_nemotron((round(32 * job.scale**2), round(256 * job.scale**2)), **job.shape)
    torch.manual_seed(0)
    with torch.device(hardware.device_type()):
        model = AutoModelForImageTextToText.from_config(config, dtype=hardware.dtype_of(job.precision))
    model.save_pretrained(folder / "model", max_shard_size="4GB")
    processor.save_pretrained(folder / "model")
    generator = random.Random(0)

    def size(least: float, most: float) -> float:
        return generator.uniform(least, most) * job.scale

    def words(least: int, most: int) -> str:
        return "".join(generator.choices(string.ascii_letters, k=round(size(least, most))))

    def item(kind: str, name: str) -> dict[str, str]:
        file = folder / (name + {"image": ".jpg", "video": ".mp4", "audio": ".wav"}[kind])
        if kind == "image":
            tiny.picture("red", round(size(64, 256)), round(size(64, 256))).save(file)
        elif kind == "video":
            tiny.write_video(file, "blue", generator.randint(4, 12), (160, 120))
        else:
            tiny.write_tone(file, "low", size(0.5, 6))
        return {"type": kind, "path": file.name}

    def chat(row: int) -> dict[str, Any]:
        media = [item(kind, f"{row}-{n}") for n, kind in enumerate(_MIXTURES[row % len(_MIXTURES)].split())]
        question = {"role": "user", "content": [*media, {"type": "text", "text": words(10, 60)}]}
        return {"messages": [question, {"role": "assistant", "content": words(10, 160)}]}

    write_rows(folder / "rows.jsonl", [chat(row) for row in range(job.steps * job.rows)])


def run_bridge(job: Job, folder: Path) -> Timing:
    from bridge.training.recipes import load_config

    settings = {
        "output": folder / "bridge",
        "model": {"source": folder / "model", "precision": job.precision, "compile": job.compile},
        "data": {"train": folder / "rows.jsonl", "shuffle": False},
        "train": {"steps": job.steps, "epochs": None, "batch_size": job.rows},
        "optimizer.lr": LEARNING_RATE,
    }
    return time_bridge(load_config("omni", settings))


def run_transformers(job: Job, folder: Path, rows_per_pass: int, fastest: bool = False) -> Timing:
    """fp32 weights, under autocast for bf16. A row with a video goes alone, as the processor requires.

    At its `fastest` it meets every row before the clock starts, so that no compiling is timed.
    """
    import torch

    from harness.omni import load_image_text, processed, read_chats

    model, processor = load_image_text(folder / "model")
    model.train()
    for tower in (model.vision_model, model.audio_tower):
        tower.requires_grad_(False).eval()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, LEARNING_RATE, weight_decay=0.0, fused=True)
    meter = StepMeter(job.steps)

    def compute_gradients(chats: tuple[Any, ...]) -> tuple[Any, int]:
        """The loss, and the real tokens."""
        alone = [chat for chat in chats if chat[0]["content"][0]["type"] == "video"]
        groups = [*batched(alone, 1), *batched((chat for chat in chats if chat not in alone), rows_per_pass)]
        batches = [processed(processor, list(group), folder) for group in groups]
        labels = sum((batch["labels"] >= 0).sum() for batch in batches)
        loss = 0.0
        for batch in batches:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=job.precision == "bf16"):
                share = model(**batch, use_cache=False).loss * (batch["labels"] >= 0).sum() / labels
            share.backward()
            loss += share.detach()
        return loss, int(sum(batch["attention_mask"].sum() for batch in batches))

    steps = list(batched(read_chats(folder / "rows.jsonl"), job.rows))
    if fastest:
        # Whole decoder layers had not compiled after eight minutes on two cores.
        compile_layers(part for part in model.modules() if re.search("RMSNorm|MLP$", type(part).__name__))
        for chats in steps:
            compute_gradients(chats)
        optimizer.zero_grad()
    for chats in steps:
        meter.start_step()
        loss, tokens = compute_gradients(chats)
        grad_norm = torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step()
        meter.note(tokens, float(loss), float(grad_norm))
    return meter.finish()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rows", type=int, default=8, help="per step")
    parser.add_argument("--pattern", default="MEMEM*E", help="the decoder's layers; the released one begins so")
    parser.add_argument("--eager", action="store_true", help="turn off Bridge's default, compiled kernels")
    options = parser.parse_args(arguments)
    shape = shape_of(decoder_of(options.pattern, divisor=8), vision=(160, 4, 2), audio=(128, 3, 1))
    job = Job(shape, options.steps, options.rows, scale=1, compile=not options.eager)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(job, folder)
        results = {"Bridge": isolated(run_bridge, job, folder)}
        run_peer = partial(isolated, run_transformers, job, folder)
        rows = best_micro_batch("transformers", job.rows, run_peer)
        name = f"transformers, micro-batch {rows}"
        results[name] = run_peer(rows)
        results[f"{name}, at its fastest"] = run_peer(rows, True)
    tokens = sum(results["Bridge"].tokens)
    print(f"\nNemotron Omni at 1/8 of its widths: {job.steps} steps of {job.rows} rows, {tokens:,} tokens")
    print_comparison(results)


if __name__ == "__main__":
    main()
