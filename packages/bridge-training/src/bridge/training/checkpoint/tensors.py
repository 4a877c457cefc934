"""The optimizer's state as sharded tensors, named and shaped as in the source model.

These are views of the live state: saving and loading gather nothing and copy nothing.
"""

from collections.abc import Iterable

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from bridge.nn.pieces import Layout, Piece
from bridge.training.optimizer import StatePiece

WEIGHT, EMA = "weight", "ema"
KINDS = (WEIGHT, "exp_avg", "exp_avg_sq", EMA)


def sharded(kind: str, piece: Piece, data: Tensor) -> ShardedTensor:
    return ShardedTensor(
        key=f"{kind}/{piece.name}",
        # torch clones a view of a larger storage and keeps every clone until the file is closed.
        # DLPack gives the same memory a storage of its own.
        data=torch.from_dlpack(data) if data.is_cpu else data,
        dtype=data.dtype,
        local_shape=piece.shape,
        global_shape=piece.full_shape,
        global_offset=piece.offset,
        axis_fragmentations=None,  # the optimizer's shares ignore tensor boundaries
    )


def sharded_frozen(layout: Layout) -> list[ShardedTensor]:
    """Weights that no optimizer holds. A resumed run loads them from the source again; an export needs them."""
    frozen = (
        (parameter, piece) for parameter, pieces in layout.items() if not parameter.requires_grad for piece in pieces
    )
    return [
        sharded(WEIGHT, piece, piece.view(parameter.detach().view(-1)))
        for parameter, piece in frozen
        if not piece.is_copy
    ]


def sharded_state(pieces: Iterable[StatePiece]) -> list[ShardedTensor]:
    held = ((kind, state.piece, getattr(state, kind)) for state in pieces for kind in KINDS)
    return [sharded(kind, piece, data) for kind, piece, data in held if data is not None]
