"""One micro-batch: sequences laid end to end."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from bridge.data.encoder import Sequence
from bridge.nn.segments import Segments, send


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
    """By layer, so that recomputing a layer does not count it twice."""
    reference_log_probs: Tensor | None = None

    def to(self, device: torch.device) -> Self:
        tensors: dict[str, Any] = {name: send(t, device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, segments=self.segments.to(device), balance_losses={}, **tensors)


def collate(
    sequences: list[Sequence], weights: list[float], multiple: int = 1, context_rank: int = 0, context_ranks: int = 1
) -> Pack:
    """Pads only as far as the next `multiple`, for layouts that divide the tokens. An empty pack is all padding."""
    lengths = [len(sequence) for sequence in sequences]
    padding = -sum(lengths) % multiple if sequences else 2 * multiple
    segments = Segments.of(lengths + [padding] * bool(padding))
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
        segment_weights=torch.tensor(weights + [0.0] * bool(padding), dtype=torch.float32),
    )
