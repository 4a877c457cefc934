"""The Mamba-2 mixer. Tensor parallelism divides its groups of heads, and context parallelism their heads."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.models.language.blocks import Blocks
from bridge.models.language.pack import Pack
from bridge.nn.context import own_part, to_all_heads, to_all_tokens
from bridge.nn.functional import normalise


class MambaMixer(nn.Module):
    def __init__(self, blocks: Blocks, layer: int) -> None:
        super().__init__()
        assert blocks.architecture.mamba is not None
        shape = blocks.architecture.mamba
        ranks = blocks.groups.tp.size()
        self.shape = shape
        self.context = blocks.groups.cp
        self.eps = blocks.architecture.norm_eps
        self.heads = shape.heads // ranks
        self.groups = shape.groups // ranks
        inner = shape.heads * shape.head_size
        state = shape.groups * shape.state_size
        sizes = (inner, inner, state, state, shape.heads)  # gate, x, B, C, step
        self.sizes = [size // ranks for size in sizes]

        self.in_proj = blocks.column(sizes, shape.bias)
        self.conv1d = nn.ParameterDict({"weight": blocks.sharded(sizes[1:4], 1, shape.convolution_width)})
        if shape.convolution_bias:
            self.conv1d["bias"] = blocks.sharded(sizes[1:4])
        self.A_log, self.D, self.dt_bias = (blocks.sharded((shape.heads,), dtype=torch.float32) for _ in range(3))
        self.norm = nn.ParameterDict({"weight": blocks.sharded((inner,))})
        self.out_proj = blocks.row(inner, shape.bias)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        gate, *streams, step = self.in_proj(hidden)[0][:, 0].split(self.sizes, dim=-1)
        weights = self.conv1d["weight"][:, 0].split(self.sizes[1:4])
        biases = self.conv1d["bias"].split(self.sizes[1:4]) if "bias" in self.conv1d else (None,) * 3
        counts = self.heads, self.groups, self.groups
        x, b, c = (
            self._convolve(*inputs, pack) for inputs in zip("xbc", streams, weights, biases, counts, strict=True)
        )

        step = to_all_tokens(F.softplus(step.float() + self.dt_bias).clamp(*self.shape.step_limits), self.context)
        rate = own_part(self.A_log, self.context).exp()
        skip = own_part(self.D, self.context)
        y = pack.mixing.scan(self, x * step[..., None], -step * rate, b, c, pack.segments) + x * skip[:, None]

        gated = to_all_heads(y, self.context).flatten(1) * F.silu(gate.float())
        normed = normalise(gated.unflatten(1, (self.groups, -1)), self.norm["weight"].view(self.groups, -1), self.eps)
        return self.out_proj(normed.flatten(1).to(hidden.dtype)[:, None])[0]

    def _convolve(
        self, name: str, stream: Tensor, weight: Tensor, bias: Tensor | None, count: int, pack: Pack
    ) -> Tensor:
        """[my tokens, count * size] to [all tokens, my heads or groups, size]."""
        repeats = self.context.size() // math.gcd(count, self.context.size())

        def mine(per_channel: Tensor) -> Tensor:
            return own_part(per_channel.unflatten(0, (count, -1)).repeat_interleave(repeats, dim=0), self.context)

        stream = to_all_tokens(stream.unflatten(1, (count, -1)), self.context).contiguous()
        own_bias = None if bias is None else mine(bias)
        return pack.mixing.convolve((self, name), stream, pack.segments, mine(weight), own_bias)
