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
from bridge.diffusion.models.pack import ClipPack
from bridge.diffusion.models.parts import Denoiser, DenoiserMlp, DenoiserParts
from bridge.nn.attention import attend
from bridge.nn.context import own_part, to_all_heads, to_all_tokens

_EXTRA_CHANNELS = 8  # flash attention needs a multiple of this


class WidthNorm(nn.Module):
    """RMSNorm over all heads together, even when they are split over tensor-parallel ranks."""

    def __init__(self, parts: DenoiserParts, name: str) -> None:
        super().__init__()
        self.weight = parts.sharded(f"{name}.weight")
        self.eps = parts.family.settings["eps"]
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


class WanSelfAttention(nn.Module):
    """The projections before and after self-attention. They are apart so that a block can recompute around it."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__()
        self.context = parts.layers.groups.cp
        self.linear_qkv = parts.column("to_q", "to_k", "to_v")
        self.norm_q = WidthNorm(parts, "norm_q")
        self.norm_k = WidthNorm(parts, "norm_k")
        self.linear_proj = parts.row("to_out.0")

    def project(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, for all of the pack's tokens and this rank's heads."""
        fused, _ = self.linear_qkv(x)
        query, key, value = fused.chunk(3, dim=1)
        query = self.norm_q(query, rotation)
        key = self.norm_k(key, rotation)
        value = value.view(key.shape).contiguous()  # a copy, so that the fused product can be freed
        return tuple(to_all_tokens(part, self.context) for part in (query, key, value))

    def combine(self, attended: Tensor) -> Tensor:
        """Projects attention's output, for this rank's tokens."""
        own_tokens = to_all_heads(attended, self.context)
        output, _ = self.linear_proj(own_tokens.flatten(1))
        return output


class CrossAttention(nn.Module):
    """Attention from the video to its caption, and to the caption's padding: hundreds of rows that are all the same.

    n equal keys weigh as much as one whose score is raised by log n. That term rides in a few extra
    channels of each head, so the padding is computed once and any attention kernel gives the same result.
    """

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__()
        self.head_size = parts.family.head_size
        self.linear_q = parts.column("to_q")
        self.linear_kv = parts.column("to_k", "to_v")
        self.norm_q = WidthNorm(parts, "norm_q")
        self.norm_k = WidthNorm(parts, "norm_k")
        self.linear_proj = parts.row("to_out.0")

    def forward(self, x: Tensor, text: Tensor, pack: ClipPack) -> Tensor:
        size = self.head_size
        wider = size + _EXTRA_CHANNELS
        fused, _ = self.linear_kv(text)
        key, value = fused[: len(pack.text)].chunk(2, dim=1)
        query, _ = self.linear_q(x)
        query = self.norm_q(query).unflatten(1, (-1, size))  # [tokens, heads, size]
        key = self.norm_k(key).unflatten(1, (-1, size))
        value = value.unflatten(1, (-1, size))

        # The kernel divides scores by the root of the wider size, which both the term and the keys make up for.
        term = pack.text_repeats.log()[:, None, None] * wider**0.5
        # Two channels keep the term exact in bf16: its rounded value, and what rounding lost.
        rounded = term.to(key.dtype)
        remainder = (term - rounded).to(key.dtype)
        extra = F.pad(torch.cat([rounded, remainder], dim=2), (0, _EXTRA_CHANNELS - 2))
        heads = key.shape[1]
        key = torch.cat([key * (wider / size) ** 0.5, extra.expand(-1, heads, -1)], dim=2)
        query = F.pad(query, (0, _EXTRA_CHANNELS), value=1)
        value = F.pad(value, (0, _EXTRA_CHANNELS))

        attended = attend(query, key, value, pack.queries, causal=False, key_segments=pack.captions)
        output, _ = self.linear_proj(attended[..., :size].flatten(1))
        return output


class WanBlock(nn.Module):
    """Self-attention, cross-attention to the caption, and an MLP."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__()
        self.eps = parts.family.settings["eps"]
        if parts.keep_attention:
            self.recomputed_methods = "before_attention", "after_attention"
        self.scale_shift_table = parts.parameter("scale_shift_table")
        self.self_attention = WanSelfAttention(parts.within("attn1"))
        self.cross_norm = parts.replicated("norm2")
        self.cross_attention = CrossAttention(parts.within("attn2"))
        self.mlp = DenoiserMlp(parts, "ffn.net.0.proj", "ffn.net.2", gelu)

    def forward(
        self, x: Tensor, text: Tensor, time: Tensor, owners: Tensor, rotation: Tensor, pack: ClipPack
    ) -> Tensor:
        shift, scale, *later = per_clip(self.scale_shift_table.flatten(1) + time, 6)
        query, key, value = self.before_attention(x, owners, shift, scale, rotation)
        attended = attend(query, key, value, pack.segments, causal=False)
        return self.after_attention(x, attended, text, owners, later, pack)

    def before_attention(
        self, x: Tensor, owners: Tensor, shift: Tensor, scale: Tensor, rotation: Tensor
    ) -> tuple[Tensor, ...]:
        return self.self_attention.project(modulate(x, owners, shift, scale, self.eps), rotation)

    def after_attention(
        self, x: Tensor, attended: Tensor, text: Tensor, owners: Tensor, modulation: list[Tensor], pack: ClipPack
    ) -> Tensor:
        gate, mlp_shift, mlp_scale, mlp_gate = modulation
        x = add_gated(x, self.self_attention.combine(attended), owners, gate)
        normed = layer_norm(x, self.cross_norm.weight, self.cross_norm.bias, self.eps)
        x = x + self.cross_attention(normed, text, pack)
        normed = modulate(x, owners, mlp_shift, mlp_scale, self.eps)
        return add_gated(x, self.mlp(normed), owners, mlp_gate)


class WanNetwork(Denoiser):
    """Wan 2.1's transformer, from text to video."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__(parts)
        family = parts.family
        conditions = parts.within("condition_embedder")
        self.eps = family.settings["eps"]
        self.frequencies = family.settings["freq_dim"]
        spatial = 2 * (family.head_size // 6)
        self.axes = (family.head_size - 2 * spatial, spatial, spatial)  # a head's channels for frame, row and column
        self.patch_embedding = parts.replicated("patch_embedding")
        self.time_embedder = nn.Sequential(
            conditions.replicated("time_embedder.linear_1"), nn.SiLU(), conditions.replicated("time_embedder.linear_2")
        )
        self.time_proj = conditions.replicated("time_proj")
        self.text_embedder = DenoiserMlp(conditions.within("text_embedder"), "linear_1", "linear_2", gelu)
        self.blocks = nn.ModuleList(WanBlock(parts.within(f"blocks.{n}")) for n in range(family.blocks))
        self.scale_shift_table = parts.parameter("scale_shift_table")
        self.proj_out = parts.replicated("proj_out")

    def velocity(self, pack: ClipPack) -> Tensor:
        tokens = own_part(pack.tokens, self.group)
        owners = own_part(pack.owners, self.group)
        kernel = self.patch_embedding.weight.movedim(1, -1).flatten(1)  # stored as a convolution's
        x = F.linear(tokens.to(self.dtype), kernel, self.patch_embedding.bias)
        padding = -len(pack.text) % self.group.size()  # so that the rows divide over the ranks
        text = F.pad(pack.text.to(self.dtype), (0, 0, 0, padding))
        text = self.text_embedder(own_part(text, self.group))
        time = self.time_embedder(sinusoids(pack.timesteps, self.frequencies))
        block_time = self.time_proj(F.silu(time))
        rotation = functional.rotations(pack.positions, self.axes)
        for block in self.blocks:
            x = block(x, text, block_time, owners, rotation, pack)
        modulation = self.scale_shift_table + time[:, None]
        shift, scale = per_clip(modulation.flatten(1), 2)
        output = self.proj_out(modulate(x, owners, shift, scale, self.eps))
        # Every tensor-parallel rank then computes the same loss, and takes back its own tokens' gradient.
        return tensor_parallel.gather_from_sequence_parallel_region(output, False, self.group)
