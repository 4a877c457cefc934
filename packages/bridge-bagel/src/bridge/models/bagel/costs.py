"""Counts a step's FLOPs, from its samples and from the rates that the model's shapes give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from bridge.models.bagel.data.batches import PlacedSample
from bridge.models.bagel.data.report import Counts

_KERNEL = 9  # the weights of a 3 x 3 convolution, for each pair of channels
_DELIMITERS = 2  # the tokens that start and end an image


def _visible_pairs(sample: PlacedSample) -> int:
    """How many pairs of a query and a key the sample's attention mask allows."""
    pairs = 0
    earlier_keys = 0
    for length, mode in zip(sample["split_lens"], sample["attn_modes"], strict=True):
        within_split = length * (length + 1) // 2 if mode == "causal" else length**2
        pairs += length * earlier_keys + within_split
        if mode != "noise":  # later splits do not see a noised image
            earlier_keys += length
    return pairs


def encoder_rates(config: dict[str, Any], slot_pixels: int) -> dict[str, float]:
    """The FLOPs of an `AutoencoderKL`'s encoder for each latent token, and for each pair of an image's tokens."""
    widths = config["block_out_channels"]
    convolutions = 2 * config.get("layers_per_block", 1)  # at each level
    pixels = [slot_pixels**2 / 4**level for level in range(len(widths))]  # of one latent token, at each level

    products = _KERNEL * 3 * widths[0] * pixels[0]  # the input convolution, from RGB
    for level, (inputs, width) in enumerate(pairwise([widths[0], *widths])):
        weights = _KERNEL * (inputs * width + (convolutions - 1) * width**2)
        if inputs != width:
            weights += inputs * width  # the shortcut
        if level > 0:
            weights += _KERNEL * inputs**2  # the downsampling that leads to this level
        products += weights * pixels[level]

    last_width = widths[-1]
    middle_weights = 4 * _KERNEL * last_width**2
    output_weights = _KERNEL * last_width * 2 * config.get("latent_channels", 4)  # to a mean and a variance
    pair_rate = 0.0
    if config.get("mid_block_add_attention", True):
        middle_weights += 4 * last_width**2
        pair_rate = 4 * last_width * pixels[-1] ** 2
    products += (middle_weights + output_weights) * pixels[-1]
    return {"vae": 2 * products, "vae pairs": pair_rate}


def step_flops(rates: Mapping[str, float], samples: Sequence[PlacedSample], counts: Counts) -> float:
    """Multiplies each rate by how many of its unit, such as tokens or attended pairs, the step has."""
    pairs = Counter[str]()
    for sample in samples:
        for block in sample["blocks"]:
            pairs[block["type"]] += (block["length"] - _DELIMITERS) ** 2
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
