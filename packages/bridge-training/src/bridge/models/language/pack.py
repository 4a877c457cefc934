"""One micro-batch: sequences laid end to end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from bridge.data.index import Sample
from bridge.data.sequence import Sequence, shared_prompt_length
from bridge.nn import balance
from bridge.nn.head import Head
from bridge.nn.segments import Segments, send
from bridge.nn.token_mixing import SharedPrompts, TokenMixing


@dataclass(kw_only=True)
class Pack(PackedSeqParams):
    """Reaches every layer as Megatron's `packed_seq_params`.

    `segments` describes the whole pack. Tokens and labels are this context-parallel rank's share.
    """

    segments: Segments
    sequences: int
    """The real segments. One more may follow, of padding."""
    tokens: Tensor
    label_places: Tensor
    """The tokens whose successor is trained."""
    labels: Tensor
    label_segments: Tensor
    segment_weights: Tensor
    """What each segment adds to the count that the step's loss is divided by."""
    rotation: tuple[Tensor, Tensor] | None = None
    balance_losses: dict[int, Tensor] = field(default_factory=dict)
    """Read when the forward pass ends, and so before a layer that is recomputed adds its own again."""
    balance_weights: Tensor | None = None
    """What each token counts for in those losses."""
    mixing: TokenMixing = field(default_factory=TokenMixing)
    shared_prompts: int = 0
    """How many of the real segments, the last ones, are prompts that others continue."""
    head: Head | None = None
    """What the model makes of its predictions; unset, their loss."""
    continuation: Callable[[Any, list[int], dict[str, Any]], None] | None = None
    """Gets the transformers model, some rows' numbers and their inputs for `generate`, in place of a forward pass."""
    sample_values: list[Any] = field(default_factory=list)
    """What the objective knows about each of the pack's samples."""
    earlier: dict[str, Tensor] = field(default_factory=dict)
    """What earlier passes found, such as a reference's. Copies of the pack share it."""

    def start_balancing(self) -> None:
        """Before the first layer. Layers of experts then read and write the same things, and can share a graph."""
        self.balance_weights = balance.token_weights(self.segments, self.segment_weights)
        self.balance_losses[0] = self.segment_weights.new_zeros(())

    def to(self, device: torch.device) -> Self:
        tensors: dict[str, Any] = {name: send(t, device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        moved: dict[str, Any] = {"segments": self.segments.to(device), "mixing": self.mixing.to(device)}
        return replace(self, balance_losses={}, **tensors | moved)


type Packer = Callable[[list[Sample]], Pack]


def collate(
    sequences: list[Sequence], weights: list[float], multiple: int = 1, context_rank: int = 0, context_ranks: int = 1
) -> Pack:
    """Pads only as far as the next `multiple`, for layouts that divide the tokens. An empty pack is all padding."""
    lengths = [len(sequence) for sequence in sequences]
    padding = -sum(lengths) % multiple if sequences else 2 * multiple
    if padding:
        lengths = [*lengths, padding]
        weights = [*weights, 0.0]
    segments = Segments.of(lengths)
    tokens = torch.from_numpy(np.concatenate([*(s.tokens for s in sequences), np.zeros(padding, np.int64)]))
    trained = torch.from_numpy(np.concatenate([*(s.trained for s in sequences), np.zeros(padding, bool)]))

    size = len(tokens) // context_ranks
    start = context_rank * size
    # No sequence's first token is trained, so no label reaches across a boundary.
    places = trained[start + 1 : start + size + 1].nonzero()[:, 0]
    return Pack(
        segments=segments,
        sequences=len(sequences),
        tokens=tokens[start : start + size],
        label_places=places,
        labels=tokens[start + 1 + places],
        label_segments=segments.ids[start + places],
        segment_weights=torch.tensor(weights, dtype=torch.float32),
    )


def collate_sharing_prompts(
    groups: list[list[Sequence]], weights: list[float], multiple: int, context_rank: int, context_ranks: int
) -> Pack:
    """What the sequences of a group have in common stands once, after all of them, so they keep their numbers."""
    continuations: list[Sequence] = []
    prompts: list[Sequence] = []
    continued: dict[int, int] = {}
    for group in groups:
        shared = shared_prompt_length(group)
        if shared:
            members = range(len(continuations), len(continuations) + len(group))
            continued |= dict.fromkeys(members, len(weights) + len(prompts))
            prompts.append(group[0].window(0, shared))
        continuations += [sequence.window(shared, len(sequence)) for sequence in group]
    pack = collate(continuations + prompts, weights + [0.0] * len(prompts), multiple, context_rank, context_ranks)
    if not prompts:
        return pack

    segments = pack.segments
    starts = [
        segments.lengths[continued[number]] if number in continued else 0 for number in range(len(segments.lengths))
    ]
    positions = segments.positions + torch.tensor(starts)[segments.ids]
    mixing = SharedPrompts.of(segments, continued)
    return replace(pack, segments=replace(segments, positions=positions), mixing=mixing, shared_prompts=len(prompts))
