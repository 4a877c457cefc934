"""BAGEL's forward pass as it is defined, sharing no layer with the real one: for `bridge verify` and for tests.

It works in fp32 on a batch with dense masks, runs both experts on every token, and reads weights by
their official names as it needs them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.models.bagel.architecture import DECODER, GENERATION, LATENT_TABLE, VIT, VIT_TABLE, BagelArchitecture


def _attend(query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor]) -> Tensor:
    """Attention on [tokens, heads, size], one sample at a time. `masks` has a square mask for each sample."""
    group_size = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(group_size, dim=1)
    value = value.repeat_interleave(group_size, dim=1)
    lengths = [len(mask) for mask in masks]
    results = []
    for mask, *sample in zip(masks, query.split(lengths), key.split(lengths), value.split(lengths), strict=True):
        queries, keys, values = (part.transpose(0, 1)[None] for part in sample)
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        results.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


@dataclass(frozen=True)
class PlainBagel:
    """The plain BAGEL. `weight` returns the fp32 tensor that has an official name."""

    shape: BagelArchitecture
    weight: Callable[[str], Tensor]

    def _linear(self, name: str, x: Tensor, bias: bool = True) -> Tensor:
        return F.linear(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias") if bias else None)

    def _gelu_mlp(self, name: str, x: Tensor) -> Tensor:
        hidden = F.gelu(self._linear(f"{name}.fc1", x), approximate="tanh")
        return self._linear(f"{name}.fc2", hidden)

    def _layer_norm(self, name: str, x: Tensor) -> Tensor:
        scale = self.weight(f"{name}.weight")
        bias = self.weight(f"{name}.bias")
        return F.layer_norm(x, scale.shape, scale, bias, self.shape.vit.layer_norm_eps)

    def _rms_norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weight(f"{name}.weight"), self.shape.decoder.rms_norm_eps)

    def _vit_layer(self, layer: str, x: Tensor, masks: list[Tensor]) -> Tensor:
        normed = self._layer_norm(f"{layer}.layer_norm1", x)

        def heads(role: str) -> Tensor:
            projected = self._linear(f"{layer}.self_attn.{role}_proj", normed)
            return projected.unflatten(1, (self.shape.vit.num_attention_heads, -1))

        attended = _attend(heads("q"), heads("k"), heads("v"), masks)
        x = x + self._linear(f"{layer}.self_attn.out_proj", attended)
        normed = self._layer_norm(f"{layer}.layer_norm2", x)
        return x + self._gelu_mlp(f"{layer}.mlp", normed)

    def patches(self, batch: Mapping[str, Any]) -> Tensor:
        """The decoder's input for the batch's ViT patches."""
        cells = batch["packed_vit_position_ids"]
        masks = [torch.zeros(count, count) for count in batch["vit_token_seqlens"].tolist()]
        x = self._linear(f"{VIT}.embeddings.patch_embedding", batch["packed_vit_tokens"])
        x = x + self.weight(f"{VIT}.embeddings.position_embedding.weight")[cells]
        for number in range(self.shape.vit.num_hidden_layers):
            x = self._vit_layer(f"{VIT}.encoder.layers.{number}", x, masks)
        x = self._layer_norm(f"{VIT}.post_layernorm", x)
        return self._gelu_mlp("connector", x) + self.weight(VIT_TABLE)[cells]

    def _slots(self, latents: Tensor, levels: Tensor, cells: Tensor) -> Tensor:
        """The decoder's input for latent tokens at these noise levels."""
        angles = levels * 10_000 ** (-torch.arange(128) / 128)
        time = self._linear("time_embedder.mlp.0", torch.cat([angles.cos(), angles.sin()], dim=1))
        time = self._linear("time_embedder.mlp.2", F.silu(time))
        return self._linear("vae2llm", latents) + time + self.weight(LATENT_TABLE)[cells]

    def _heads(self, layer: str, ending: str, x: Tensor, role: str, angles: Tensor) -> Tensor:
        """The queries, keys or values (`role` is q, k or v) of the expert whose modules' names have this `ending`."""
        normed = self._rms_norm(f"{layer}.input_layernorm{ending}", x)
        heads = self._linear(f"{layer}.self_attn.{role}_proj{ending}", normed)
        heads = heads.unflatten(1, (-1, self.shape.decoder.head_size))
        if role == "v":
            return heads
        if self.shape.decoder.qk_norm:
            heads = self._rms_norm(f"{layer}.self_attn.{role}_norm{ending}", heads)
        rotation = torch.polar(torch.ones_like(angles), angles)[:, None]
        turned = torch.complex(*heads.chunk(2, dim=-1)) * rotation
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _rest_of_layer(self, layer: str, ending: str, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._linear(f"{layer}.self_attn.o_proj{ending}", attended, bias=False)
        normed = self._rms_norm(f"{layer}.post_attention_layernorm{ending}", x)
        gate = self._linear(f"{layer}.mlp{ending}.gate_proj", normed, bias=False)
        up = self._linear(f"{layer}.mlp{ending}.up_proj", normed, bias=False)
        return x + self._linear(f"{layer}.mlp{ending}.down_proj", F.silu(gate) * up, bias=False)

    def _final_norm(self, name: str, ending: str, x: Tensor) -> Tensor:
        return self._rms_norm(name + ending, x)

    def hidden_states(self, batch: Mapping[str, Any], latents: Tensor, levels: Tensor) -> Tensor:
        """The decoder's output after the final norms, for noised `latents` [slots, size] at `levels` [slots, 1]."""
        shape = self.shape.decoder
        length = batch["sequence_length"]
        x = torch.zeros(length, shape.hidden_size)
        expert = torch.zeros(length, dtype=torch.int64)  # for each token: 0 understands, and 1 generates
        x[batch["packed_text_indexes"]] = self.weight(f"{DECODER}.embed_tokens.weight")[batch["packed_text_ids"]]
        if "packed_vit_tokens" in batch:
            x[batch["packed_vit_token_indexes"]] = self.patches(batch)
        if len(latents):
            x[batch["packed_vae_token_indexes"]] = self._slots(latents, levels, batch["packed_latent_position_ids"])
            expert[batch["packed_vae_token_indexes"]] = 1

        def routed(step: Callable[..., Tensor], layer: str, *inputs: Any) -> Tensor:
            """Runs a step with both experts, and keeps each token's result from its own."""
            both = torch.stack([step(layer, ending, *inputs) for ending in ("", GENERATION)])
            return both[expert, range(length)]

        frequencies = shape.rope_theta ** (-torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = batch["packed_position_ids"][:, None] * frequencies
        for number in range(shape.num_hidden_layers):
            layer = f"{DECODER}.layers.{number}"
            query, key, value = (routed(self._heads, layer, x, role, angles) for role in "qkv")
            attended = _attend(query, key, value, batch["nested_attention_masks"])
            x = routed(self._rest_of_layer, layer, x, attended)
        return routed(self._final_norm, f"{DECODER}.norm", x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._linear("language_model.lm_head", hidden, bias=False)

    def velocity(self, hidden: Tensor) -> Tensor:
        return self._linear("llm2vae", hidden)

    def losses(self, batch: Mapping[str, Any], clean: Tensor, noise: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        """Each label's cross entropy, and the squared errors [noised slots, size]."""
        empty = torch.zeros(0, dtype=torch.int64)
        drawn = batch.get("packed_timesteps", empty).sigmoid()[:, None]
        levels = shift * drawn / (1 + (shift - 1) * drawn)
        latents = (1 - levels) * clean + levels * noise
        hidden = self.hidden_states(batch, latents, levels)

        logits = self.logits(hidden[batch.get("ce_loss_indexes", empty)])
        cross_entropies = F.cross_entropy(logits, batch.get("packed_label_ids", empty), reduction="none")

        noised_indexes = batch.get("mse_loss_indexes", empty).long()
        is_noised = torch.isin(batch.get("packed_vae_token_indexes", empty), noised_indexes)
        targets = (noise - clean)[is_noised]
        squared_errors = (self.velocity(hidden[noised_indexes]) - targets).square()
        return cross_entropies, squared_errors
