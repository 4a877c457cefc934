"""What the model costs in arithmetic and memory, from its shapes alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from bridge.models.bagel.architecture import GENERATION, VIT, Architecture
from bridge.models.bagel.config import BagelConfig, Part
from bridge.models.bagel.data.batches import PlacedSample
from bridge.models.bagel.data.report import Counts
from bridge.models.language.costs import optimizer_bytes
from bridge.models.language.peft_files import AdapterPlan
from bridge.nn.loss import LOGITS_PER_CHUNK
from bridge.nn.pieces import Shape
from bridge.training.runtime import hardware

_RUNTIME_BYTES = 1500 << 20
_VAE_BYTES_PER_PIXEL = 3000  # of FLUX's, which holds about six fp32 maps of 128 channels at full size


def part_of(name: str) -> Part:
    """Which of the parts that `model.freeze` names holds a tensor."""
    if name.startswith((VIT, "connector")):
        return "vit" if name.startswith(VIT) else "connector"
    return "understanding" if name.startswith("language_model") and GENERATION not in name else "generation"


def _visible_pairs(sample: PlacedSample) -> int:
    pairs = seen = 0
    for length, mode in zip(sample["split_lens"], sample["attn_modes"], strict=True):
        pairs += length * seen + (length * (length + 1) // 2 if mode == "causal" else length**2)
        seen += length * (mode != "noise")
    return pairs


@dataclass(frozen=True)
class Costs:
    shape: Architecture
    shapes: dict[str, Shape]
    frozen: Sequence[Part]
    adapters: AdapterPlan | None

    def _adapter_size(self, name: str) -> int:
        size, plan = self.shapes[name], self.adapters
        return plan.rank * sum(size) if plan and len(size) == 2 and plan.adapts(name.removesuffix(".weight")) else 0

    def _trained(self, name: str) -> int:
        if self.adapters:
            return self._adapter_size(name)
        return 0 if part_of(name) in self.frozen else math.prod(self.shapes[name])

    @property
    def trained_parts(self) -> set[Part]:
        return {part_of(name) for name in self.shapes if self._trained(name)}

    def flop_rates(self) -> Counter[str]:
        """By what they are counted over: 2 for each product forwards, and 2 for each gradient that is needed."""
        trained = {name: self._trained(name) for name in self.shapes}
        vit_learns = any(count for name, count in trained.items() if part_of(name) == "vit")
        rates = Counter[str]()
        for name, size in self.shapes.items():
            if len(size) == 2 and "embed_tokens" not in name and "position_embedding" not in name:
                part = part_of(name)
                unit = "labels" if "lm_head" in name else "noised" if "llm2vae" in name else part
                passes = 1 if part == "vit" and not vit_learns else 2
                rates[unit] += 2 * passes * math.prod(size) + (6 if self.adapters else 2) * trained[name]
        decoder, vit = self.shape.decoder, self.shape.vit
        rates["pairs"] = 12 * decoder.num_hidden_layers * decoder.num_attention_heads * decoder.head_size
        rates["vit pairs"] = (12 if vit_learns else 4) * vit.num_hidden_layers * vit.hidden_size
        return rates

    def memory(self, config: BagelConfig, ranks: int, tokens: int, largest_image: int) -> dict[str, int]:
        """Bytes by use, for a micro-batch of `tokens` that are all ViT patches, which cost the most."""
        decoder, vit, tensor = self.shape.decoder, self.shape.vit, config.parallel.tensor
        width = hardware.dtype_of(hardware.precision(config)).itemsize
        trained = sum(map(self._trained, self.shapes))
        wide = 1 if config.model.compile is True else 2  # eager norms and activations keep fp32 copies
        layers = [
            (decoder.num_hidden_layers, decoder.hidden_size, 9 * decoder.hidden_size + 3 * decoder.intermediate_size),
            (vit.num_hidden_layers, vit.hidden_size, 10 * vit.hidden_size + 2 * vit.intermediate_size),
        ]
        kept = sum(count * (inputs if config.model.recompute else wide * inner) for count, inputs, inner in layers)
        logits = min(tokens * decoder.vocab_size / tensor, LOGITS_PER_CHUNK[hardware.device_type()])
        uses = {
            "weights": width * sum(map(math.prod, self.shapes.values())) / tensor,
            "gradients": 4 * trained / tensor,
            "optimizer": trained / ranks * optimizer_bytes(config),
            "activations": (kept + 2 * wide * layers[0][2]) * width * tokens / tensor,
            "head": 8 * wide * logits + 4 * self._trained("language_model.lm_head.weight") / tensor,
            "autoencoder": _VAE_BYTES_PER_PIXEL * largest_image,
            "runtime": _RUNTIME_BYTES,
        }
        return {use: round(size) for use, size in uses.items()}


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
