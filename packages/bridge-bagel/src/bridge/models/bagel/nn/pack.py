"""A packer's batch, rearranged for one forward pass on one tensor-parallel rank.

The model holds each rank's text and ViT patches, rank after rank, and then all latent slots. Each of
the three kinds is padded to divide among the ranks, and to at least two tokens each: a compiled block would need
another graph for a size of 0 or 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from bridge.diffusion.flow import shifted
from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.nn.attention import ImageAttention, SplitAttention, runs_of
from bridge.nn.segments import send


@dataclass(frozen=True)
class TokenShare:
    """A tensor-parallel rank's part of a run of tokens."""

    rank: int = 0
    ranks: int = 1

    def padded(self, x: Tensor, filler: float = 0) -> Tensor:
        missing = max(-len(x) % self.ranks, 2 * self.ranks - len(x))
        return torch.cat([x, x.new_full((missing, *x.shape[1:]), filler)]) if missing else x

    def own(self, x: Tensor) -> Tensor:
        return self.padded(x).chunk(self.ranks)[self.rank]

    def own_places(self, tokens: int) -> range:
        size = len(self.padded(torch.empty(tokens, device="meta"))) // self.ranks
        return range(self.rank * size, (self.rank + 1) * size)


@dataclass(frozen=True)
class BagelPack:
    share: TokenShare
    # Of all tokens:
    text_ids: Tensor
    understanding_positions: Tensor
    generation_positions: Tensor
    attention: SplitAttention
    vit_attention: ImageAttention
    label_rows: Tensor
    labels: Tensor
    label_weights: Tensor
    is_real: dict[str, Tensor]
    """Which rows of the text, the patches and each expert's tokens are no padding. Stays on the host."""
    # Of this rank's own:
    patches: Tensor
    patch_cells: Tensor
    slot_cells: Tensor
    levels: Tensor
    noise: Tensor
    noised_rows: Tensor

    @classmethod
    def of(
        cls,
        batch: Mapping[str, Any],
        noise: Tensor,
        shape: BagelArchitecture,
        timestep_shift: float,
        share: TokenShare,
    ) -> Self:
        """Takes a batch with `split_lens`, and noise for each of its latent slots. Stays on the host until `to`."""
        length = batch["sequence_length"]

        def integers(key: str) -> Tensor:
            return batch.get(key, torch.zeros(0)).long()

        # The place in the batch of each row of the model. Padding is at `length`, just past the end.
        text, patches, slots = (
            share.padded(integers(f"packed_{kind}_indexes"), length) for kind in ("text", "vit_token", "vae_token")
        )
        understood = torch.cat([text.view(share.ranks, -1), patches.view(share.ranks, -1)], dim=1).flatten()
        places = torch.cat([understood, slots])
        rows = torch.empty(length + 1, dtype=torch.int64)
        rows[places] = torch.arange(len(places))
        positions = torch.cat([integers("packed_position_ids"), rows.new_zeros(1)])
        is_noised = torch.zeros(length + 1, dtype=torch.bool).index_fill_(0, integers("mse_loss_indexes"), True)

        splits = runs_of(batch["split_lens"], batch["attn_modes"], rows.numpy())
        kinds = {"text": text, "patches": patches, "understanding": understood, "generation": slots}
        return cls(
            share=share,
            text_ids=share.padded(integers("packed_text_ids")),
            understanding_positions=positions[understood],
            generation_positions=positions[slots],
            attention=SplitAttention(splits, len(places)),
            vit_attention=ImageAttention.of(integers("vit_token_seqlens").tolist(), len(patches)),
            label_rows=rows[integers("ce_loss_indexes")],
            labels=integers("packed_label_ids"),
            label_weights=batch.get("ce_loss_weights", torch.zeros(0)),
            is_real={kind: held < length for kind, held in kinds.items()},
            patches=share.own(batch.get("packed_vit_tokens", torch.zeros(0, 3 * shape.vit.patch_size**2))),
            patch_cells=share.own(integers("packed_vit_position_ids")),
            slot_cells=share.own(integers("packed_latent_position_ids")),
            levels=share.own(shifted(batch.get("packed_timesteps", torch.zeros(0)).sigmoid(), timestep_shift)),
            noise=share.own(noise),
            noised_rows=share.own(is_noised[slots]).nonzero()[:, 0],
        )

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: send(x, device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, attention=self.attention.to(device), vit_attention=self.vit_attention.to(device), **moved)
