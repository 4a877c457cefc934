"""Wan 2.1 on packs, with tensor and context parallelism.

Between blocks each tensor-parallel rank holds a share of the tokens; within them, a share of the heads.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from bridge.diffusion.flow import sinusoids
from bridge.diffusion.models import functional
from bridge.diffusion.models.functional import add_gated, gelu, layer_norm, modulate, per_clip
from bridge.diffusion.models.pack import Pack
from bridge.diffusion.models.parts import Denoiser, Mlp, Parts
from bridge.nn.attention import attend
from bridge.nn.context import own_part, to_all_heads, to_all_tokens

_EXTRA_CHANNELS = 8  # flash attention needs a multiple of this


class WidthNorm(nn.Module):
    """RMSNorm over all heads together, wherever they are held."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.weight, self.eps = parts.sharded(f"{name}.weight"), parts.family.settings["eps"]
        self.group: dist.ProcessGroup = parts.layers.groups.tp

    def forward(self, x: Tensor, rotation: Tensor | None = None) -> Tensor:
        squares = functional.mean_square(x)
        if self.group.size() > 1:  # every rank's heads depend on the sum, so its gradient is summed too
            squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares / self.group.size(), self.group)
            squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, self.group)
        factor = (squares + self.eps).rsqrt()
        if rotation is None:
            return functional.rescale(x, factor, self.weight)
        return functional.rescale_and_rotate(x, factor, rotation, self.weight)


class SelfAttention(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.context = parts.layers.groups.cp
        self.linear_qkv = parts.column("to_q", "to_k", "to_v")
        self.norm_q, self.norm_k = WidthNorm(parts, "norm_q"), WidthNorm(parts, "norm_k")
        self.linear_proj = parts.row("to_out.0")

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, for all of the pack's tokens and this rank's heads."""
        query, key, value = self.linear_qkv(x)[0].chunk(3, dim=1)
        query, key = self.norm_q(query, rotation), self.norm_k(key, rotation)
        value = value.view(key.shape).contiguous()  # a copy, so that the fused product can be freed
        return tuple(to_all_tokens(part, self.context) for part in (query, key, value))

    def combine(self, attended: Tensor) -> Tensor:
        return self.linear_proj(to_all_heads(attended, self.context).flatten(1))[0]


class CrossAttention(nn.Module):
    """Wan attends to its caption's padding too: hundreds of rows that are all the same.

    n equal keys weigh as much as one whose score is raised by log n. That term rides in a few extra
    channels of each head, so the padding is computed once and any attention kernel gives the same result.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.head_size = parts.family.head_size
        self.linear_q, self.linear_kv = parts.column("to_q"), parts.column("to_k", "to_v")
        self.norm_q, self.norm_k = WidthNorm(parts, "norm_q"), WidthNorm(parts, "norm_k")
        self.linear_proj = parts.row("to_out.0")

    def forward(self, x: Tensor, text: Tensor, pack: Pack) -> Tensor:
        size, wider = self.head_size, self.head_size + _EXTRA_CHANNELS
        key, value = self.linear_kv(text)[0][: len(pack.text)].chunk(2, dim=1)
        query, key, value = (
            part.unflatten(1, (-1, size)) for part in (self.norm_q(self.linear_q(x)[0]), self.norm_k(key), value)
        )
        # The kernel divides by the root of the wider size. Two channels keep the term exact in bf16.
        raised = pack.text_repeats.log()[:, None, None] * wider**0.5
        rounded = raised.to(key.dtype)
        extra = F.pad(torch.cat([rounded, (raised - rounded).to(key.dtype)], dim=2), (0, _EXTRA_CHANNELS - 2))
        key = torch.cat([key * (wider / size) ** 0.5, extra.expand(-1, key.shape[1], -1)], dim=2)
        query, value = F.pad(query, (0, _EXTRA_CHANNELS), value=1), F.pad(value, (0, _EXTRA_CHANNELS))
        attended = attend(query, key, value, pack.queries, causal=False, key_segments=pack.captions)
        return self.linear_proj(attended[..., :size].flatten(1))[0]


class WanBlock(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.eps = parts.family.settings["eps"]
        if parts.keep_attention:
            self.recomputed_methods = "before_attention", "after_attention"
        self.scale_shift_table = parts.parameter("scale_shift_table")
        self.self_attention = SelfAttention(parts.within("attn1"))
        self.cross_norm = parts.replicated("norm2")
        self.cross_attention = CrossAttention(parts.within("attn2"))
        self.mlp = Mlp(parts, "ffn.net.0.proj", "ffn.net.2", gelu)

    def forward(self, x: Tensor, text: Tensor, time: Tensor, owners: Tensor, rotation: Tensor, pack: Pack) -> Tensor:
        shift, scale, *later = per_clip(self.scale_shift_table.flatten(1) + time, 6)
        query, key, value = self.before_attention(x, owners, shift, scale, rotation)
        attended = attend(query, key, value, pack.segments, causal=False)
        return self.after_attention(x, attended, text, owners, later, pack)

    def before_attention(
        self, x: Tensor, owners: Tensor, shift: Tensor, scale: Tensor, rotation: Tensor
    ) -> tuple[Tensor, ...]:
        return self.self_attention.project(modulate(x, owners, shift, scale, self.eps), rotation)

    def after_attention(
        self, x: Tensor, attended: Tensor, text: Tensor, owners: Tensor, modulation: list[Tensor], pack: Pack
    ) -> Tensor:
        gate, mlp_shift, mlp_scale, mlp_gate = modulation
        x = add_gated(x, self.self_attention.combine(attended), owners, gate)
        normed = layer_norm(x, self.cross_norm.weight, self.cross_norm.bias, self.eps)
        x = x + self.cross_attention(normed, text, pack)
        return add_gated(x, self.mlp(modulate(x, owners, mlp_shift, mlp_scale, self.eps)), owners, mlp_gate)


class WanNetwork(Denoiser):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        family, conditions = parts.family, parts.within("condition_embedder")
        self.eps, self.frequencies = family.settings["eps"], family.settings["freq_dim"]
        spatial = 2 * (family.head_size // 6)
        self.axes = family.head_size - 2 * spatial, spatial, spatial
        self.patch_embedding = parts.replicated("patch_embedding")
        self.time_embedder = nn.Sequential(
            conditions.replicated("time_embedder.linear_1"), nn.SiLU(), conditions.replicated("time_embedder.linear_2")
        )
        self.time_proj = conditions.replicated("time_proj")
        self.text_embedder = Mlp(conditions.within("text_embedder"), "linear_1", "linear_2", gelu)
        self.blocks = nn.ModuleList(WanBlock(parts.within(f"blocks.{n}")) for n in range(family.blocks))
        self.scale_shift_table = parts.parameter("scale_shift_table")
        self.proj_out = parts.replicated("proj_out")

    def velocity(self, pack: Pack) -> Tensor:
        tokens, owners = own_part(pack.tokens, self.group), own_part(pack.owners, self.group)
        kernel = self.patch_embedding.weight.movedim(1, -1).flatten(1)  # stored as a convolution's
        x = F.linear(tokens.to(self.dtype), kernel, self.patch_embedding.bias)
        text = F.pad(pack.text.to(self.dtype), (0, 0, 0, -len(pack.text) % self.group.size()))
        text = self.text_embedder(own_part(text, self.group))
        time = self.time_embedder(sinusoids(pack.timesteps, self.frequencies))
        block_time, rotation = self.time_proj(F.silu(time)), functional.rotations(pack.positions, self.axes)
        for block in self.blocks:
            x = block(x, text, block_time, owners, rotation, pack)
        shift, scale = per_clip((self.scale_shift_table + time[:, None]).flatten(1), 2)
        output = self.proj_out(modulate(x, owners, shift, scale, self.eps))
        # Every tensor-parallel rank then computes the same loss, and takes back its own tokens' gradient.
        return tensor_parallel.gather_from_sequence_parallel_region(output, False, self.group)
