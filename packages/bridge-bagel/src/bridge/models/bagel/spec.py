"""Describes BAGEL to the assembly line. Tensors have their official names."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.memory import logit_bytes, value_bytes
from bridge.assembly.spec import ModelSpec, Network, Stack
from bridge.models.bagel.adapters import adaptable
from bridge.models.bagel.architecture import GENERATION, VIT
from bridge.models.bagel.config import BagelConfig, Part
from bridge.models.bagel.data.images import sizing
from bridge.models.bagel.nn.model import Bagel
from bridge.models.bagel.source import BagelSource
from bridge.nn.pieces import Shape, Weights
from bridge.training.config import ConfigContainer

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

_HEAD = "language_model.lm_head.weight"
_VAE_BYTES_PER_PIXEL = 3000  # of FLUX's, which holds about six fp32 maps of 128 channels at full size


class BagelSpec(ModelSpec):
    """BAGEL's tensors, their parts, and what they cost in memory and FLOPs."""

    def __init__(self, source: BagelSource, adapters: AdapterPlan | None, freeze: Collection[Part]) -> None:
        super().__init__(adapters)
        self._source = source
        self._freeze = freeze

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._source.parameter_shapes

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        return {layer: self.shapes[f"{layer}.weight"] for layer in adaptable(self.shapes)}

    def part_of(self, name: str) -> Part:
        if name.startswith(VIT):
            return "vit"
        if name.startswith("connector"):
            return "connector"
        if name.startswith("language_model") and GENERATION not in name:
            return "understanding"
        return "generation"

    def is_frozen(self, name: str) -> bool:
        return self.adapters is None and self.part_of(name) in self._freeze

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from megatron.core.enums import ModelType

        from bridge.models.bagel.nn.sharded_parts import ShardedParts
        from bridge.nn.layers import Layers
        from bridge.training.building import megatron_config

        settings = megatron_config(config, runtime)
        parts = ShardedParts(Layers(settings, runtime.groups), runtime)
        model = Bagel(parts, self._source.architecture)
        # What Megatron's schedule asks of a model that is a whole pipeline.
        vars(model).update(config=settings, model_type=ModelType.encoder_or_decoder, set_input_tensor=lambda _: None)
        return Network.of(model, parts.layout, [*model.vit.layers, *model.backbone.layers])

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights:
        return self._source.weights

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        """Estimates for a micro-batch of ViT patches alone, which cost the most."""
        decoder = self._source.architecture.decoder
        vit = self._source.architecture.vit
        per_channel = value_bytes(config) * pack_tokens / config.parallel.tensor
        kept = per_channel * (1 if config.model.compile is True else 2)  # eager norms and activations keep fp32 copies
        decoder_layer = kept * (9 * decoder.hidden_size + 3 * decoder.intermediate_size)
        vit_layer = kept * (10 * vit.hidden_size + 2 * vit.intermediate_size)
        return [
            Stack([decoder_layer] * decoder.num_hidden_layers, per_channel * decoder.hidden_size),
            Stack([vit_layer] * vit.num_hidden_layers, per_channel * vit.hidden_size),
        ]

    def other_memory(self, config: ConfigContainer, pack_tokens: int, stage: int, device: str) -> dict[str, float]:
        assert isinstance(config, BagelConfig)
        shape = self._source.architecture
        ranks = config.parallel.tensor
        head_gradient = 4 * math.prod(self.shapes[_HEAD]) / ranks if self.is_trained(_HEAD) else 0
        longest_side = sizing(config.data, "latent_sides", shape).longest
        largest_image = min(longest_side**2, config.data.max_pixels)
        return {
            "head": logit_bytes(config, device, pack_tokens * shape.decoder.vocab_size / ranks) + head_gradient,
            "autoencoder": _VAE_BYTES_PER_PIXEL * largest_image,
        }

    def _flop_unit(self, name: str) -> str:
        """The tokens that a matrix is applied to, as `costs.step_flops` names them."""
        if name == _HEAD:
            return "labels"
        if "llm2vae" in name:
            return "noised"
        return self.part_of(name)

    def flop_rates(self) -> Counter[str]:
        """The FLOPs of training for each token of a kind, and for each attended pair of tokens."""
        vit_learns = "vit" in self.trainable_parameters
        rates = Counter[str]()
        for name, shape in (self.shapes | self.adapter_shapes).items():
            is_lookup = "embed_tokens" in name or "position_embedding" in name
            if len(shape) != 2 or is_lookup:
                continue
            products = 1  # the forward pass
            if self.part_of(name) != "vit" or vit_learns:
                products += 1  # the input's gradient
            if self.is_trained(name):
                products += 1  # the weight's gradient
            rates[self._flop_unit(name)] += 2 * products * math.prod(shape)
        decoder = self._source.architecture.decoder
        vit = self._source.architecture.vit
        rates["pairs"] = 12 * decoder.num_hidden_layers * decoder.num_attention_heads * decoder.head_size
        rates["vit pairs"] = (12 if vit_learns else 4) * vit.num_hidden_layers * vit.hidden_size
        return rates
