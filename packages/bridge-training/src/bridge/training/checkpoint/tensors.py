"""The optimizer's state as sharded tensors, named and shaped as in the source model.

These are views of the live state: saving and loading gather nothing and copy nothing.
"""

from collections.abc import Iterable

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from bridge.nn.pieces import Layout, Piece
from bridge.nn.sharded import held_part, is_shard
from bridge.training.checkpoint import MAX_PART_BYTES
from bridge.training.optimizer import StatePiece

WEIGHT = "weight"
EMA = "ema"
KINDS = (WEIGHT, "exp_avg", "exp_avg_sq", EMA)


def sharded(kind: str, piece: Piece, data: Tensor) -> ShardedTensor:
    return ShardedTensor(
        key=f"{kind}/{piece.name}",
        # A view of a larger storage would have to be copied. DLPack gives the same memory a storage of its own.
        data=torch.from_dlpack(data) if data.is_cpu else data,
        dtype=data.dtype,
        local_shape=piece.shape,
        global_shape=piece.full_shape,
        global_offset=piece.offset,
        axis_fragmentations=None,  # the optimizer's shares ignore tensor boundaries
    )


def _in_parts(kind: str, piece: Piece, data: Tensor) -> list[ShardedTensor]:
    if data.nbytes <= MAX_PART_BYTES:
        return [sharded(kind, piece, data)]
    part_size = MAX_PART_BYTES // data.element_size()
    starts = range(piece.start, piece.stop, part_size)
    boxes = [box for start in starts for box in piece.within(start, start + part_size)]
    return [sharded(kind, box, box.view(data.view(-1), piece.start)) for box in boxes]


def sharded_frozen(layout: Layout, is_first_replica: bool) -> list[ShardedTensor]:
    """Weights that no optimizer holds. A resumed run loads them from the source again; an export needs them."""
    shards = []
    for parameter, pieces in layout.items():
        if parameter.requires_grad or not (is_first_replica or is_shard(parameter)):
            continue
        for piece in pieces:
            if not piece.is_copy:
                shards += _in_parts(WEIGHT, piece, piece.view(held_part(parameter).view(-1)))
    return shards


def sharded_state(pieces: Iterable[StatePiece]) -> list[ShardedTensor]:
    shards = []
    for state in pieces:
        for kind in KINDS:
            data = getattr(state, kind)
            if data is not None:
                shards += _in_parts(kind, state.piece, data)
    return shards
