"""FLUX on packs. Each image attends together with its own caption."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bridge.diffusion.flow import TIMESTEPS, sinusoids
from bridge.diffusion.models.functional import add_gated, gelu, modulate, normalise_and_rotate, per_clip, rotations
from bridge.diffusion.models.pack import ClipPack
from bridge.diffusion.models.parts import Denoiser, DenoiserMlp, DenoiserParts
from bridge.nn.attention import attend
from bridge.nn.segments import Segments

_EPS = 1e-6


@dataclass(frozen=True)
class TokenPlaces:
    """For each token, the clip that it belongs to and its rotary embedding."""

    owners: Tensor
    rotation: Tensor


@dataclass(frozen=True)
class Joint:
    """How the pack's text and image tokens interleave: the first caption, the first image, and so on."""

    text: TokenPlaces
    image: TokenPlaces
    segments: Segments
    order: Tensor
    inverse: Tensor

    def join(self, text: Tensor, image: Tensor) -> Tensor:
        """Interleaves the text's rows and the image's."""
        return torch.cat([text, image]).index_select(0, self.order)

    def part(self, joined: Tensor) -> tuple[Tensor, ...]:
        """The inverse of `join`."""
        return joined.index_select(0, self.inverse).split([len(self.text.owners), len(self.image.owners)])


class Projection(nn.Module):
    """Projects tokens to queries, keys and values, with QK-norm and the rotary embedding."""

    def __init__(self, parts: DenoiserParts, linears: tuple[str, str, str], norms: tuple[str, str]) -> None:
        super().__init__()
        self.heads = parts.family.heads
        self.linear_qkv = parts.column(*linears)
        query_norm, key_norm = norms
        self.query_norm = parts.parameter(f"{query_norm}.weight")
        self.key_norm = parts.parameter(f"{key_norm}.weight")

    def forward(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fused, _ = self.linear_qkv(x)
        query, key, value = fused.unflatten(1, (3, self.heads, -1)).unbind(1)
        query = normalise_and_rotate(query, rotation, self.query_norm, _EPS)
        key = normalise_and_rotate(key, rotation, self.key_norm, _EPS)
        return query, key, value


def _image_projection(parts: DenoiserParts) -> Projection:
    return Projection(parts.within("attn"), ("to_q", "to_k", "to_v"), ("norm_q", "norm_k"))


def _text_projection(parts: DenoiserParts) -> Projection:
    linears = ("add_q_proj", "add_k_proj", "add_v_proj")
    return Projection(parts.within("attn"), linears, ("norm_added_q", "norm_added_k"))


class FluxStream(nn.Module):
    """The text's or the image's half of a two-stream block."""

    def __init__(self, parts: DenoiserParts, projection: Projection, output: str, suffix: str) -> None:
        super().__init__()
        self.modulation = parts.column(f"norm1{suffix}.linear")
        self.projection = projection
        self.linear_proj = parts.row(f"attn.{output}")
        self.mlp = DenoiserMlp(parts.within(f"ff{suffix}.net"), "0.proj", "2", gelu)

    def begin(self, x: Tensor, condition: Tensor, places: TokenPlaces) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The inputs of attention, and the modulation that `finish` needs."""
        modulation, _ = self.modulation(condition)
        shift, scale, *later = per_clip(modulation, 6)
        normed = modulate(x, places.owners, shift, scale, _EPS)
        return self.projection(normed, places.rotation), later

    def finish(self, x: Tensor, attended: Tensor, modulation: list[Tensor], owners: Tensor) -> Tensor:
        """Adds attention's output and then the MLP's to the residual stream."""
        gate, shift, scale, mlp_gate = modulation
        projected, _ = self.linear_proj(attended)
        x = add_gated(x, projected, owners, gate)
        normed = modulate(x, owners, shift, scale, _EPS)
        return add_gated(x, self.mlp(normed), owners, mlp_gate)


class TwoStreamBlock(nn.Module):
    """Text and image have weights of their own, and attend together."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__()
        self.text = FluxStream(parts, _text_projection(parts), "to_add_out", "_context")
        self.image = FluxStream(parts, _image_projection(parts), "to_out.0", "")

    def forward(self, text: Tensor, image: Tensor, condition: Tensor, joint: Joint) -> tuple[Tensor, Tensor]:
        text_inputs, text_modulation = self.text.begin(text, condition, joint.text)
        image_inputs, image_modulation = self.image.begin(image, condition, joint.image)
        query, key, value = map(joint.join, text_inputs, image_inputs)
        attended = attend(query, key, value, joint.segments, causal=False)
        for_text, for_image = joint.part(attended.flatten(1))
        text = self.text.finish(text, for_text, text_modulation, joint.text.owners)
        image = self.image.finish(image, for_image, image_modulation, joint.image.owners)
        return text, image


class OneStreamBlock(nn.Module):
    """Text and image share the weights. Attention and the MLP run side by side, into one output projection."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__()
        self.modulation = parts.column("norm.linear")
        self.projection = _image_projection(parts)
        self.linear_fc1 = parts.column("proj_mlp")
        self.linear_proj = parts.row("proj_out")

    def forward(self, x: Tensor, condition: Tensor, segments: Segments, rotation: Tensor) -> Tensor:
        modulation, _ = self.modulation(condition)
        shift, scale, gate = per_clip(modulation, 3)
        normed = modulate(x, segments.ids, shift, scale, _EPS)
        query, key, value = self.projection(normed, rotation)
        attended = attend(query, key, value, segments, causal=False).flatten(1)
        hidden, _ = self.linear_fc1(normed)
        projected, _ = self.linear_proj(torch.cat([attended, gelu(hidden)], dim=1))
        return add_gated(x, projected, segments.ids, gate)


class FluxNetwork(Denoiser):
    """FLUX.1's transformer: two-stream blocks, then one-stream blocks."""

    def __init__(self, parts: DenoiserParts) -> None:
        super().__init__(parts)
        settings = parts.family.settings

        def embedder(name: str) -> DenoiserMlp:
            return DenoiserMlp(parts.within(f"time_text_embed.{name}_embedder"), "linear_1", "linear_2", F.silu)

        self.axes = settings["axes_dims_rope"]
        self.time_embedder = embedder("timestep")
        self.pooled_embedder = embedder("text")
        self.guidance_embedder = embedder("guidance") if parts.family.takes_guidance else None
        self.text_embedder = parts.column("context_embedder")
        self.patch_embedding = parts.column("x_embedder")
        self.blocks = nn.ModuleList(
            TwoStreamBlock(parts.within(f"transformer_blocks.{n}")) for n in range(settings["num_layers"])
        )
        self.single_blocks = nn.ModuleList(
            OneStreamBlock(parts.within(f"single_transformer_blocks.{n}")) for n in range(settings["num_single_layers"])
        )
        self.modulation = parts.column("norm_out.linear")
        self.proj_out = parts.row("proj_out")

    def _condition(self, pack: ClipPack) -> Tensor:
        """One vector for each image, from its timestep, the embedded guidance and its pooled caption."""
        assert pack.pooled is not None
        condition = self.time_embedder(sinusoids(pack.timesteps).to(self.dtype))
        if self.guidance_embedder is not None:
            guidance = torch.full_like(pack.timesteps, pack.guidance * TIMESTEPS)
            condition = condition + self.guidance_embedder(sinusoids(guidance).to(self.dtype))
        return F.silu(condition + self.pooled_embedder(pack.pooled.to(self.dtype)))

    def _joint(self, pack: ClipPack) -> Joint:
        # Every text token is at position 0, as it is when diffusers samples.
        text_positions = pack.positions.new_zeros(len(pack.text), 3)
        text = TokenPlaces(pack.captions.ids, rotations(text_positions, self.axes))
        image = TokenPlaces(pack.owners, rotations(pack.positions, self.axes))
        lengths = [sum(pair) for pair in zip(pack.captions.lengths, pack.queries.lengths, strict=True)]
        order = torch.cat([text.owners, image.owners]).argsort(stable=True)
        return Joint(text, image, Segments.of(lengths).to(order.device), order, order.argsort())

    def velocity(self, pack: ClipPack) -> Tensor:
        condition = self._condition(pack)
        joint = self._joint(pack)
        text, _ = self.text_embedder(pack.text.to(self.dtype))
        image, _ = self.patch_embedding(pack.tokens.to(self.dtype))
        for block in self.blocks:
            text, image = block(text, image, condition, joint)
        x = joint.join(text, image)
        rotation = joint.join(joint.text.rotation, joint.image.rotation)
        for block in self.single_blocks:
            x = block(x, condition, joint.segments, rotation)
        modulation, _ = self.modulation(condition)
        scale, shift = per_clip(modulation, 2)
        _, image = joint.part(x)
        velocity, _ = self.proj_out(modulate(image, pack.owners, shift, scale, _EPS))
        return velocity
