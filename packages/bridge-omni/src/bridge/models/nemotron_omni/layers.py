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
    return own_part(F.pad(x, (0, 0, 0, padding)) if padding else x, group)[:, None]


def _all_tokens(x: Tensor, count: int, group: dist.ProcessGroup) -> Tensor:
    return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)[:count, 0]


class LayerNorm(nn.Module):
    def __init__(self, layers: Layers, shape: EncoderShape) -> None:
        super().__init__()
        self.eps = shape.eps
        self.weight, self.bias = (replicated(layers.config, shape.width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class EncoderLayer(nn.Module):
    def __init__(self, layers: Layers, shape: EncoderShape, scaled: bool) -> None:
        super().__init__()
        width, self.head_size = shape.width, shape.width // shape.heads
        self.attention_norm = LayerNorm(layers, shape)
        self.linear_qkv = layers.column_linear(width, (width,) * 3, shape.biases == "qkv")
        self.query_bias, self.value_bias = (layers.sharded((width,)) if shape.biases == "qv" else None for _ in "qv")
        self.linear_proj = layers.row_linear(width, width, bias=True)
        self.mlp_norm = LayerNorm(layers, shape)
        self.linear_fc1 = layers.column_linear(width, (shape.mlp_width,), bias=True)
        self.activation = ACT2FN[shape.activation]
        self.linear_fc2 = layers.row_linear(shape.mlp_width, width, bias=True)
        self.attention_scale, self.mlp_scale = (replicated(layers.config, width) if scaled else None for _ in range(2))

    def forward(self, hidden: Tensor, segments: Segments) -> Tensor:
        query, key, value = self.linear_qkv(self.attention_norm(hidden))[0][:, 0].chunk(3, dim=1)
        if self.query_bias is not None and self.value_bias is not None:
            query, value = query + self.query_bias, value + self.value_bias
        query, key, value = (x.unflatten(1, (-1, self.head_size)) for x in (query, key, value))
        attended = self.linear_proj(attend(query, key, value, segments, causal=False).flatten(1)[:, None])[0]
        hidden = _add(hidden, attended, self.attention_scale)
        fed = self.linear_fc2(self.activation(self.linear_fc1(self.mlp_norm(hidden))[0]))[0]
        return _add(hidden, fed, self.mlp_scale)


def _add(hidden: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return hidden + branch if scale is None else torch.addcmul(hidden, branch, scale)


class PackedEncoder(nn.Module):
    """The base of every tower but Parakeet. It has the optional parts that the tower's table of names lists."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__()
        names, shape, stored = tower.kind.names, tower.shape, tower.weights.shapes
        self.tower, self._group = tower, layers.groups.tp
        scaled = f"{names['layers']}.0.{names.get('mlp_scale')}" in stored
        self.layers = nn.ModuleList(EncoderLayer(layers, shape, scaled) for _ in range(shape.layers))
        self.first_norm, self.final_norm = (
            LayerNorm(layers, shape) if f"{names.get(norm)}.weight" in stored else nn.Identity()
            for norm in ("first_norm", "final_norm")
        )

    def encode(self, items: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Each item is some runs of [tokens, width], and attends to itself alone."""
        lengths = [sum(map(len, runs)) for runs in items]
        padding, hidden = -sum(lengths) % self._group.size(), torch.cat(list(chain(*items)))
        segments = Segments.of(lengths + [padding] * bool(padding)).to(hidden.device)
        hidden = self.first_norm(_own_tokens(hidden, self._group))
        for layer in self.layers:
            hidden = layer(hidden, segments)
        return _all_tokens(self.final_norm(hidden), sum(lengths), self._group).split(lengths)


class Projector(nn.Module):
    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__()
        (width, inputs), self._group = tower.projector_shapes["linear_1.weight"], layers.groups.tp
        self.layer_norm = RMSNorm(layers.config, inputs, PROJECTOR_EPS)
        self.linear_1 = layers.column_linear(inputs, (width,), tower.projector_bias)
        self.linear_2 = layers.row_linear(width, tower.output_width, tower.projector_bias)

    def forward(self, features: Tensor) -> Tensor:
        hidden = squared_relu(self.linear_1(self.layer_norm(_own_tokens(features, self._group)))[0])
        return _all_tokens(self.linear_2(hidden)[0], len(features), self._group)
