"""A step's arithmetic, from its samples and the rates that the model's shapes give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from bridge.models.bagel.data.batches import PlacedSample
from bridge.models.bagel.data.report import Counts


def _visible_pairs(sample: PlacedSample) -> int:
    pairs = seen = 0
    for length, mode in zip(sample["split_lens"], sample["attn_modes"], strict=True):
        pairs += length * seen + (length * (length + 1) // 2 if mode == "causal" else length**2)
        seen += length * (mode != "noise")
    return pairs


def encoder_rates(config: dict[str, Any], slot_pixels: int) -> dict[str, float]:
    """The FLOPs of an `AutoencoderKL`'s encoder for each latent token, and for each pair of an image's tokens."""
    widths, blocks = config["block_out_channels"], config.get("layers_per_block", 1)
    last, has_attention = widths[-1], config.get("mid_block_add_attention", True)
    pixels = [slot_pixels**2 / 4**level for level in range(len(widths))]
    products = 27 * widths[0] * pixels[0]
    for level, (inputs, width) in enumerate(pairwise([widths[0], *widths])):
        weights = (9 + (inputs != width)) * inputs * width + (18 * blocks - 9) * width**2
        products += (weights + 9 * inputs**2 * (level > 0)) * pixels[level]
    products += ((36 + 4 * has_attention) * last**2 + 18 * last * config.get("latent_channels", 4)) * pixels[-1]
    return {"vae": 2 * products, "vae pairs": 4 * last * pixels[-1] ** 2 * has_attention}


def step_flops(rates: Mapping[str, float], samples: Sequence[PlacedSample], counts: Counts) -> float:
    pairs = Counter[str]()
    for block in (block for sample in samples for block in sample["blocks"]):
        pairs[block["type"]] += (block["length"] - 2) ** 2
    amounts = {
        "understanding": counts.tokens - counts.slots,
        "generation": counts.slots,
        "vit": counts.patches,
        "connector": counts.patches,
        "labels": counts.labels,
        "noised": counts.noised_slots,
        "pairs": sum(map(_visible_pairs, samples)),
        "vit pairs": pairs["vit_image"],
        "vae": counts.slots,
        "vae pairs": pairs["vae_image"],
    }
    return float(sum(rates.get(unit, 0) * amount for unit, amount in amounts.items()))
