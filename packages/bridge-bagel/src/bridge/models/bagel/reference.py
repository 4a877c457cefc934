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

from bridge.models.bagel.architecture import DECODER, GENERATION, LATENT_TABLE, VIT, VIT_TABLE, Architecture


def _attend(query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor]) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    results = []
    for q, k, v, mask in zip(*(x.split([len(m) for m in masks]) for x in (query, key, value)), masks, strict=True):
        queries, keys, values = (x.transpose(0, 1)[None] for x in (q, k, v))
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        results.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


@dataclass(frozen=True)
class Reference:
    shape: Architecture
    weight: Callable[[str], Tensor]

    def _linear(self, name: str, x: Tensor, bias: bool = True) -> Tensor:
        return F.linear(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias") if bias else None)

    def _gelu_mlp(self, name: str, x: Tensor) -> Tensor:
        return self._linear(f"{name}.fc2", F.gelu(self._linear(f"{name}.fc1", x), approximate="tanh"))

    def _layer_norm(self, name: str, x: Tensor) -> Tensor:
        scale, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return F.layer_norm(x, scale.shape, scale, bias, self.shape.vit.layer_norm_eps)

    def _rms_norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weight(f"{name}.weight"), self.shape.decoder.rms_norm_eps)

    def patches(self, batch: Mapping[str, Any]) -> Tensor:
        cells, heads = batch["packed_vit_position_ids"], self.shape.vit.num_attention_heads
        masks = [torch.zeros(count, count) for count in batch["vit_token_seqlens"].tolist()]
        x = self._linear(f"{VIT}.embeddings.patch_embedding", batch["packed_vit_tokens"])
        x = x + self.weight(f"{VIT}.embeddings.position_embedding.weight")[cells]
        for layer in (f"{VIT}.encoder.layers.{n}" for n in range(self.shape.vit.num_hidden_layers)):
            normed = self._layer_norm(f"{layer}.layer_norm1", x)
            q, k, v = (self._linear(f"{layer}.self_attn.{r}_proj", normed).unflatten(1, (heads, -1)) for r in "qkv")
            x = x + self._linear(f"{layer}.self_attn.out_proj", _attend(q, k, v, masks))
            x = x + self._gelu_mlp(f"{layer}.mlp", self._layer_norm(f"{layer}.layer_norm2", x))
        return self._gelu_mlp("connector", self._layer_norm(f"{VIT}.post_layernorm", x)) + self.weight(VIT_TABLE)[cells]

    def _slots(self, latents: Tensor, levels: Tensor, cells: Tensor) -> Tensor:
        angles = levels * 10_000 ** (-torch.arange(128) / 128)
        time = self._linear("time_embedder.mlp.0", torch.cat([angles.cos(), angles.sin()], dim=1))
        time = self._linear("time_embedder.mlp.2", F.silu(time))
        return self._linear("vae2llm", latents) + time + self.weight(LATENT_TABLE)[cells]

    def _heads(self, layer: str, ending: str, x: Tensor, role: str, angles: Tensor) -> Tensor:
        normed = self._rms_norm(f"{layer}.input_layernorm{ending}", x)
        heads = self._linear(f"{layer}.self_attn.{role}_proj{ending}", normed)
        heads = heads.unflatten(1, (-1, self.shape.decoder.head_size))
        if role == "v":
            return heads
        if self.shape.decoder.qk_norm:
            heads = self._rms_norm(f"{layer}.self_attn.{role}_norm{ending}", heads)
        turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _rest_of_layer(self, layer: str, ending: str, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._linear(f"{layer}.self_attn.o_proj{ending}", attended, bias=False)
        normed = self._rms_norm(f"{layer}.post_attention_layernorm{ending}", x)
        gate, up = (self._linear(f"{layer}.mlp{ending}.{role}_proj", normed, bias=False) for role in ("gate", "up"))
        return x + self._linear(f"{layer}.mlp{ending}.down_proj", F.silu(gate) * up, bias=False)

    def hidden_states(self, batch: Mapping[str, Any], latents: Tensor, levels: Tensor) -> Tensor:
        """After the final norms, for noised `latents` [slots, size] at `levels` [slots, 1]."""
        shape, length = self.shape.decoder, batch["sequence_length"]
        x, expert = torch.zeros(length, shape.hidden_size), torch.zeros(length, dtype=torch.int64)
        x[batch["packed_text_indexes"]] = self.weight(f"{DECODER}.embed_tokens.weight")[batch["packed_text_ids"]]
        if "packed_vit_tokens" in batch:
            x[batch["packed_vit_token_indexes"]] = self.patches(batch)
        if len(latents):
            x[batch["packed_vae_token_indexes"]] = self._slots(latents, levels, batch["packed_latent_position_ids"])
            expert[batch["packed_vae_token_indexes"]] = 1

        def routed(step: Callable[..., Tensor], layer: str, *inputs: Any) -> Tensor:
            return torch.stack([step(layer, ending, *inputs) for ending in ("", GENERATION)])[expert, range(length)]

        frequencies = shape.rope_theta ** (-torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = batch["packed_position_ids"][:, None] * frequencies
        for layer in (f"{DECODER}.layers.{n}" for n in range(shape.num_hidden_layers)):
            q, k, v = (routed(self._heads, layer, x, role, angles) for role in "qkv")
            x = routed(self._rest_of_layer, layer, x, _attend(q, k, v, batch["nested_attention_masks"]))
        return routed(lambda name, ending: self._rms_norm(name + ending, x), f"{DECODER}.norm")

    def logits(self, hidden: Tensor) -> Tensor:
        return self._linear("language_model.lm_head", hidden, bias=False)

    def velocity(self, hidden: Tensor) -> Tensor:
        return self._linear("llm2vae", hidden)

    def losses(self, batch: Mapping[str, Any], clean: Tensor, noise: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        """Each label's cross entropy, and the squared errors [noised slots, size]."""
        none = torch.zeros(0, dtype=torch.int64)
        drawn = batch.get("packed_timesteps", none).sigmoid()[:, None]
        levels = shift * drawn / (1 + (shift - 1) * drawn)
        hidden = self.hidden_states(batch, (1 - levels) * clean + levels * noise, levels)
        logits, labels = self.logits(hidden[batch.get("ce_loss_indexes", none)]), batch.get("packed_label_ids", none)
        noised = batch.get("mse_loss_indexes", none).long()
        targets = (noise - clean)[torch.isin(batch.get("packed_vae_token_indexes", none), noised)]
        return F.cross_entropy(logits, labels, reduction="none"), (self.velocity(hidden[noised]) - targets).square()
