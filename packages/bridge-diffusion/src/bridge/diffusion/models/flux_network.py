"""FLUX on packs. Each image attends together with its own caption."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.diffusion.flow import TIMESTEPS, sinusoids
from bridge.diffusion.models.functional import add_gated, gelu, modulate, normalise_and_rotate, per_clip, rotations
from bridge.diffusion.models.pack import Pack
from bridge.diffusion.models.parts import Denoiser, Mlp, Parts
from bridge.nn.attention import attend
from bridge.nn.segments import Segments

_EPS = 1e-6


@dataclass(frozen=True)
class Places:
    """Of some tokens."""

    owners: Tensor
    rotation: Tensor


@dataclass(frozen=True)
class Joint:
    """How the pack's text and image tokens interleave: the first caption, the first image, and so on."""

    text: Places
    image: Places
    segments: Segments
    order: Tensor
    inverse: Tensor

    def join(self, text: Tensor, image: Tensor) -> Tensor:
        return torch.cat([text, image]).index_select(0, self.order)

    def part(self, joined: Tensor) -> tuple[Tensor, ...]:
        return joined.index_select(0, self.inverse).split([len(self.text.owners), len(self.image.owners)])


class Projection(nn.Module):
    """To queries, keys and values."""

    def __init__(self, parts: Parts, linears: tuple[str, str, str], norms: tuple[str, str]) -> None:
        super().__init__()
        self.heads = parts.family.heads
        self.linear_qkv = parts.column(*linears)
        self.query_norm, self.key_norm = (parts.parameter(f"{name}.weight") for name in norms)

    def forward(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.linear_qkv(x)[0].unflatten(1, (3, self.heads, -1)).unbind(1)
        query = normalise_and_rotate(query, rotation, self.query_norm, _EPS)
        return query, normalise_and_rotate(key, rotation, self.key_norm, _EPS), value


def _image_projection(parts: Parts) -> Projection:
    return Projection(parts.within("attn"), ("to_q", "to_k", "to_v"), ("norm_q", "norm_k"))


class Stream(nn.Module):
    """The text's or the image's half of a two-stream block."""

    def __init__(self, parts: Parts, projection: Projection, output: str, suffix: str) -> None:
        super().__init__()
        self.modulation = parts.column(f"norm1{suffix}.linear")
        self.projection, self.linear_proj = projection, parts.row(f"attn.{output}")
        self.mlp = Mlp(parts.within(f"ff{suffix}.net"), "0.proj", "2", gelu)

    def begin(self, x: Tensor, condition: Tensor, places: Places) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The inputs of attention, and the modulation that `finish` needs."""
        shift, scale, *later = per_clip(self.modulation(condition)[0], 6)
        return self.projection(modulate(x, places.owners, shift, scale, _EPS), places.rotation), later

    def finish(self, x: Tensor, attended: Tensor, modulation: list[Tensor], owners: Tensor) -> Tensor:
        gate, shift, scale, mlp_gate = modulation
        x = add_gated(x, self.linear_proj(attended)[0], owners, gate)
        return add_gated(x, self.mlp(modulate(x, owners, shift, scale, _EPS)), owners, mlp_gate)


class TwoStreamBlock(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        added = ("add_q_proj", "add_k_proj", "add_v_proj"), ("norm_added_q", "norm_added_k")
        self.text = Stream(parts, Projection(parts.within("attn"), *added), "to_add_out", "_context")
        self.image = Stream(parts, _image_projection(parts), "to_out.0", "")

    def forward(self, text: Tensor, image: Tensor, condition: Tensor, joint: Joint) -> tuple[Tensor, Tensor]:
        text_inputs, text_modulation = self.text.begin(text, condition, joint.text)
        image_inputs, image_modulation = self.image.begin(image, condition, joint.image)
        query, key, value = map(joint.join, text_inputs, image_inputs)
        for_text, for_image = joint.part(attend(query, key, value, joint.segments, causal=False).flatten(1))
        return (
            self.text.finish(text, for_text, text_modulation, joint.text.owners),
            self.image.finish(image, for_image, image_modulation, joint.image.owners),
        )


class OneStreamBlock(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.modulation, self.projection = parts.column("norm.linear"), _image_projection(parts)
        self.linear_fc1, self.linear_proj = parts.column("proj_mlp"), parts.row("proj_out")

    def forward(self, x: Tensor, condition: Tensor, segments: Segments, rotation: Tensor) -> Tensor:
        shift, scale, gate = per_clip(self.modulation(condition)[0], 3)
        normed = modulate(x, segments.ids, shift, scale, _EPS)
        query, key, value = self.projection(normed, rotation)
        branches = attend(query, key, value, segments, causal=False).flatten(1), gelu(self.linear_fc1(normed)[0])
        return add_gated(x, self.linear_proj(torch.cat(branches, dim=1))[0], segments.ids, gate)


class FluxNetwork(Denoiser):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        settings = parts.family.settings

        def embedder(name: str) -> Mlp:
            return Mlp(parts.within(f"time_text_embed.{name}_embedder"), "linear_1", "linear_2", F.silu)

        self.axes = settings["axes_dims_rope"]
        self.time_embedder, self.pooled_embedder = embedder("timestep"), embedder("text")
        self.guidance_embedder = embedder("guidance") if parts.family.takes_guidance else None
        self.text_embedder, self.patch_embedding = parts.column("context_embedder"), parts.column("x_embedder")
        self.blocks = nn.ModuleList(
            TwoStreamBlock(parts.within(f"transformer_blocks.{n}")) for n in range(settings["num_layers"])
        )
        self.single_blocks = nn.ModuleList(
            OneStreamBlock(parts.within(f"single_transformer_blocks.{n}")) for n in range(settings["num_single_layers"])
        )
        self.modulation, self.proj_out = parts.column("norm_out.linear"), parts.row("proj_out")

    def _condition(self, pack: Pack) -> Tensor:
        assert pack.pooled is not None
        condition = self.time_embedder(sinusoids(pack.timesteps).to(self.dtype))
        if self.guidance_embedder is not None:
            guidance = torch.full_like(pack.timesteps, pack.guidance * TIMESTEPS)
            condition = condition + self.guidance_embedder(sinusoids(guidance).to(self.dtype))
        return F.silu(condition + self.pooled_embedder(pack.pooled.to(self.dtype)))

    def _joint(self, pack: Pack) -> Joint:
        # Every text token is at position 0, as it is when diffusers samples.
        text = Places(pack.captions.ids, rotations(pack.positions.new_zeros(len(pack.text), 3), self.axes))
        image = Places(pack.owners, rotations(pack.positions, self.axes))
        lengths = [a + b for a, b in zip(pack.captions.lengths, pack.queries.lengths, strict=True)]
        order = torch.cat([text.owners, image.owners]).argsort(stable=True)
        return Joint(text, image, Segments.of(lengths).to(order.device), order, order.argsort())

    def velocity(self, pack: Pack) -> Tensor:
        condition, joint = self._condition(pack), self._joint(pack)
        text, image = (
            self.text_embedder(pack.text.to(self.dtype))[0],
            self.patch_embedding(pack.tokens.to(self.dtype))[0],
        )
        for block in self.blocks:
            text, image = block(text, image, condition, joint)
        x, rotation = joint.join(text, image), joint.join(joint.text.rotation, joint.image.rotation)
        for block in self.single_blocks:
            x = block(x, condition, joint.segments, rotation)
        scale, shift = per_clip(self.modulation(condition)[0], 2)
        return self.proj_out(modulate(joint.part(x)[1], pack.owners, shift, scale, _EPS))[0]
