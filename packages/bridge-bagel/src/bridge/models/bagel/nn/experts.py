"""The Mixture of Transformers: every weight exists once for understanding and once for generation.

Hidden states are a list with a tensor for each expert. The two meet only in attention. A list of
one runs the understanding expert alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bridge.models.bagel.architecture import DECODER, GENERATION, DecoderShape
from bridge.models.bagel.nn.parts import BagelParts
from bridge.models.bagel.nn.vision import Attention
from bridge.nn.functional import split_and_rotate, swiglu

type Rotation = tuple[Tensor, Tensor]


class ExpertLayer(nn.Module):
    """One expert's half of a layer."""

    def __init__(self, parts: BagelParts, layer: str, ending: str, shape: DecoderShape) -> None:
        super().__init__()
        width = shape.hidden_size
        size = shape.head_size
        eps = shape.rms_norm_eps
        heads = {"q": shape.num_attention_heads, "k": shape.num_key_value_heads, "v": shape.num_key_value_heads}
        attention = f"{layer}.self_attn"
        mlp = f"{layer}.mlp{ending}"
        inner = shape.intermediate_size
        self.heads = [n // parts.ranks for n in heads.values()]
        self.head_size = size
        self.eps = eps
        self.input_layernorm = parts.norm(f"{layer}.input_layernorm{ending}", width, eps)
        self.qkv_proj = parts.column(width, {f"{attention}.{x}_proj{ending}": n * size for x, n in heads.items()})
        self.q_norm = parts.norm(f"{attention}.q_norm{ending}", size, eps) if shape.qk_norm else None
        self.k_norm = parts.norm(f"{attention}.k_norm{ending}", size, eps) if shape.qk_norm else None
        self.o_proj = parts.row(heads["q"] * size, {f"{attention}.o_proj{ending}": width}, bias=False)
        self.post_attention_layernorm = parts.norm(f"{layer}.post_attention_layernorm{ending}", width, eps)
        self.gate_up_proj = parts.column(width, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, bias=False)
        self.down_proj = parts.row(inner, {f"{mlp}.down_proj": width}, bias=False)

    def project(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv_proj(self.input_layernorm(x))[0].unflatten(1, (-1, self.head_size))
        norms = (self.q_norm.weight, self.k_norm.weight) if self.q_norm and self.k_norm else None
        queries, keys, values = self.heads
        return split_and_rotate(qkv, *rotation, (queries, keys, values), norms, self.eps)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.o_proj(attended.flatten(1))[0]
        return x + self.down_proj(swiglu(self.gate_up_proj(self.post_attention_layernorm(x))[0]))[0]


class Layer(nn.Module):
    def __init__(self, parts: BagelParts, name: str, shape: DecoderShape) -> None:
        super().__init__()
        self.understanding, self.generation = (ExpertLayer(parts, name, ending, shape) for ending in ("", GENERATION))

    def forward(self, hidden: list[Tensor], rotations: list[Rotation], attention: Attention) -> list[Tensor]:
        experts = [self.understanding, self.generation][: len(hidden)]
        projected = list(map(ExpertLayer.project, experts, hidden, rotations))
        attended = attention(*map(torch.cat, zip(*projected, strict=True)))
        return list(map(ExpertLayer.finish, experts, hidden, attended.split([len(cos) for cos, _ in rotations])))


class BagelDecoder(nn.Module):
    def __init__(self, parts: BagelParts, shape: DecoderShape) -> None:
        super().__init__()
        width = shape.hidden_size
        eps = shape.rms_norm_eps
        self.layers = nn.ModuleList(
            Layer(parts, f"{DECODER}.layers.{n}", shape) for n in range(shape.num_hidden_layers)
        )
        self.norms = nn.ModuleList(parts.norm(f"{DECODER}.norm{ending}", width, eps) for ending in ("", GENERATION))
        exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
        self.frequencies = (1 / shape.rope_theta**exponents).to(parts.device)

    def forward(self, hidden: list[Tensor], positions: list[Tensor], attentions: Sequence[Attention]) -> list[Tensor]:
        """Takes each expert's own tokens and the positions of all its tokens, and an attention for each layer."""
        rotations = [(angles.cos(), angles.sin()) for angles in (p[:, None] * self.frequencies for p in positions)]
        for layer, attention in zip(self.layers, attentions, strict=True):
            hidden = layer(hidden, rotations, attention)
        return [norm(x) for norm, x in zip(self.norms, hidden, strict=False)]
