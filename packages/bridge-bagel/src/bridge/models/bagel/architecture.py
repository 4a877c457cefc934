"""The model's sizes. Field names are those of `llm_config.json` and `vit_config.json`."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

GENERATION = "_moe_gen"
"""Ends the name of each module of the generation expert."""
DECODER = "language_model.model"
VIT = "vit_model.vision_model"
LATENT_TABLE = "latent_pos_embed.pos_embed"
VIT_TABLE = "vit_pos_embed.pos_embed"


class DecoderShape(BaseModel):
    """The decoder's sizes, from `llm_config.json`."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    initializer_range: PositiveFloat = 0.02
    qk_norm: bool = True
    # BAGEL's decoder has no other choice of these.
    hidden_act: Literal["silu"] = "silu"
    rope_type: Literal["default"] = "default"
    use_sliding_window: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _with_rotary_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Flattens `rope_parameters` (transformers 5) or `rope_scaling` (earlier versions) into the config."""
        rope = {**(config.get("rope_parameters") or config.get("rope_scaling") or {})}
        return config | {"rope_type": rope.get("type", "default")} | rope

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.hidden_size % 4 or self.head_size % 2 or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("hidden_size must divide by 4, a head's size by 2, and the heads by the key-value heads")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class VitShape(BaseModel):
    """The ViT's sizes, from `vit_config.json`. The defaults are SigLIP's, which its configs leave out."""

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    layer_norm_eps: PositiveFloat = 1e-6
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope: Literal[False] = False

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must divide by num_attention_heads")
        return self


@dataclass(frozen=True)
class BagelArchitecture:
    """All sizes of one BAGEL. A slot is a latent token: one patch of the autoencoder's output."""

    decoder: DecoderShape
    vit: VitShape
    """Its `num_hidden_layers` counts only the layers that BAGEL uses."""
    vit_grid: int
    latent_grid: int
    """Patches along a side of the largest image."""
    latent_channels: int
    latent_patch_size: int
    vae_stride: int

    @property
    def slot_size(self) -> int:
        """The values in one latent token."""
        return self.latent_patch_size**2 * self.latent_channels

    @property
    def slot_pixels(self) -> int:
        """The pixels along a side of one latent token."""
        return self.latent_patch_size * self.vae_stride

    @property
    def tables(self) -> dict[str, int]:
        """The grid of each fixed position table. Checkpoints store them, and the model computes them."""
        return {LATENT_TABLE: self.latent_grid, VIT_TABLE: self.vit_grid}
