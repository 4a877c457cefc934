"""BAGEL at the 7B widths with three decoder layers, the whole ViT and FLUX's autoencoder, against dense masks."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.bagel import Job, narrow_job
from benchmarks.measuring import Timing

# With Adam's state a layer takes 8.4 GB, and the vocabulary and the ViT 27 GB.
DECODER = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 3}
DECODER |= {"num_attention_heads": 28, "num_key_value_heads": 4}
VIT = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
VAE = {"latent_channels": 16, "layers_per_block": 2, "norm_num_groups": 32, "mid_block_add_attention": True}


def _job(small: bool) -> Job:
    real = Job(DECODER, VIT | {"patch_size": 14}, (128, 256, 512, 512), VAE, 10, precision="bf16", recompute=True)
    return replace(narrow_job(steps=3, shrink=8), compile=False) if small else real


def write(folder: Path, small: bool) -> None:
    _job(small).write(folder)


SIDES: dict[str, Callable[[Path, bool], Timing]] = {
    "Bridge": lambda folder, small: _job(small).time(folder, dense_masks=False),
    "dense masks": lambda folder, small: _job(small).time(folder, dense_masks=True),
}
