"""The transformer layers and the projector that the towers share, on Megatron's tensor-parallel linear layers.

Pictures or clips lie end to end, and none is padded. Inputs and outputs are whole on every tensor-parallel
rank; in between, each rank holds a share of the tokens or of the channels.
"""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn
from transformers.activations import ACT2FN

from bridge.models.nemotron_omni.towers import PROJECTOR_EPS, EncoderShape, Tower
from bridge.nn.attention import attend
from bridge.nn.context import own_part
from bridge.nn.functional import squared_relu
from bridge.nn.layers import Layers, RMSNorm, replicated
from bridge.nn.segments import Segments


def _own_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[tokens, size] to Megatron's [this rank's tokens, 1, size], padded until they divide."""
    padding = -len(x) % group.size()
    if padding:
        x = F.pad(x, (0, 0, 0, padding))
    return own_part(x, group)[:, None]


def _all_tokens(x: Tensor, count: int, group: dist.ProcessGroup) -> Tensor:
    """The inverse of `_own_tokens`, for `count` real tokens."""
    return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)[:count, 0]


class LayerNorm(nn.Module):
    """Layer norm, whole on every tensor-parallel rank."""

    def __init__(self, layers: Layers, shape: EncoderShape) -> None:
        super().__init__()
        self.eps = shape.eps
        self.weight = replicated(layers.config, shape.width)
        self.bias = replicated(layers.config, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class EncoderLayer(nn.Module):
    """A pre-norm transformer layer with bidirectional attention. `scaled` adds LayerScale to both branches."""

    def __init__(self, layers: Layers, shape: EncoderShape, scaled: bool) -> None:
        super().__init__()
        width = shape.width
        self.head_size = width // shape.heads
        self.attention_norm = LayerNorm(layers, shape)
        self.linear_qkv = layers.column_linear(width, (width,) * 3, shape.biases == "qkv")
        has_own_biases = shape.biases == "qv"  # Whisper's keys have none, so the fused layer cannot hold them
        self.query_bias = layers.sharded((width,)) if has_own_biases else None
        self.value_bias = layers.sharded((width,)) if has_own_biases else None
        self.linear_proj = layers.row_linear(width, width, bias=True)
        self.mlp_norm = LayerNorm(layers, shape)
        self.linear_fc1 = layers.column_linear(width, (shape.mlp_width,), bias=True)
        self.activation = ACT2FN[shape.activation]
        self.linear_fc2 = layers.row_linear(shape.mlp_width, width, bias=True)
        self.attention_scale = replicated(layers.config, width) if scaled else None
        self.mlp_scale = replicated(layers.config, width) if scaled else None

    def forward(self, hidden: Tensor, segments: Segments) -> Tensor:
        hidden = _add(hidden, self._attention(hidden, segments), self.attention_scale)
        return _add(hidden, self._mlp(hidden), self.mlp_scale)

    def _attention(self, hidden: Tensor, segments: Segments) -> Tensor:
        fused, _ = self.linear_qkv(self.attention_norm(hidden))
        query, key, value = fused[:, 0].chunk(3, dim=1)
        if self.query_bias is not None and self.value_bias is not None:
            query = query + self.query_bias
            value = value + self.value_bias
        query, key, value = (part.unflatten(1, (-1, self.head_size)) for part in (query, key, value))
        attended = attend(query, key, value, segments, causal=False)
        output, _ = self.linear_proj(attended.flatten(1)[:, None])
        return output

    def _mlp(self, hidden: Tensor) -> Tensor:
        inner, _ = self.linear_fc1(self.mlp_norm(hidden))
        output, _ = self.linear_fc2(self.activation(inner))
        return output


def _add(hidden: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return hidden + branch if scale is None else torch.addcmul(hidden, branch, scale)


class PackedEncoder(nn.Module):
    """The base of every tower but Parakeet. It has the optional parts that the tower's table of names lists."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__()
        names = tower.kind.names
        shape = tower.shape
        stored = tower.weights.shapes
        self.tower = tower
        self._group = layers.groups.tp
        scaled = f"{names['layers']}.0.{names.get('mlp_scale')}" in stored
        self.layers = nn.ModuleList(EncoderLayer(layers, shape, scaled) for _ in range(shape.layers))

        def optional_norm(role: str) -> nn.Module:
            return LayerNorm(layers, shape) if f"{names.get(role)}.weight" in stored else nn.Identity()

        self.first_norm = optional_norm("first_norm")
        self.final_norm = optional_norm("final_norm")

    def encode(self, items: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Runs the layers on all items at once. An item is some runs of [tokens, width], and attends to itself."""
        lengths = [sum(map(len, runs)) for runs in items]
        hidden = torch.cat(list(chain(*items)))
        padding = -sum(lengths) % self._group.size()
        segments = Segments.of([*lengths, padding] if padding else lengths).to(hidden.device)
        hidden = self.first_norm(_own_tokens(hidden, self._group))
        for layer in self.layers:
            hidden = layer(hidden, segments)
        return _all_tokens(self.final_norm(hidden), sum(lengths), self._group).split(lengths)


class Projector(nn.Module):
    """The MLP from a tower's features to the decoder's embeddings."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__()
        width, inputs = tower.projector_shapes["linear_1.weight"]
        self._group = layers.groups.tp
        self.layer_norm = RMSNorm(layers.config, inputs, PROJECTOR_EPS)
        self.linear_1 = layers.column_linear(inputs, (width,), tower.projector_bias)
        self.linear_2 = layers.row_linear(width, tower.output_width, tower.projector_bias)

    def forward(self, features: Tensor) -> Tensor:
        normed = self.layer_norm(_own_tokens(features, self._group))
        hidden, _ = self.linear_1(normed)
        output, _ = self.linear_2(squared_relu(hidden))
        return _all_tokens(output, len(features), self._group)
