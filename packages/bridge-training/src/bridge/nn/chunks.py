"""What Mamba's scan and the gated delta rule share: a state that decays from token to token, taken in chunks.

Within a chunk, what a token gets from earlier ones is a masked matrix product. Each chunk then changes the state by a
linear map. Such maps compose, so the states of all chunks take log2(chunks) rounds of products, and no loop over them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def in_chunks(x: Tensor) -> Tensor:
    """[tokens, heads, ...] to fp32 [chunks, heads, CHUNK, ...], with zeros at the end."""
    padding = x.new_zeros(-len(x) % CHUNK, *x.shape[1:])
    return torch.cat([x, padding]).unflatten(0, (-1, CHUNK)).transpose(1, 2).float()


def from_chunks(x: Tensor, tokens: int) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)[:tokens]


class ChunkDecay(NamedTuple):
    """How much of a state is left, which is nothing once another segment has begun."""

    between: Tensor
    """[chunks, heads, i, j]: at token i, of what token j wrote."""
    since_entering: Tensor
    """[chunks, heads, i, 1]: at token i, of the state that entered the chunk."""

    @property
    def until_leaving(self) -> Tensor:
        """[chunks, heads, j, 1]: at the chunk's end, of what token j wrote."""
        return self.between[:, :, -1, :, None]

    @property
    def throughout(self) -> Tensor:
        """[chunks, heads, 1, 1]: at the chunk's end, of the state that entered it."""
        return self.since_entering[:, :, -1:]


def chunk_decay(log_decay: Tensor, segment_ids: Tensor) -> ChunkDecay:
    """`log_decay` is [tokens, heads]."""
    ids = F.pad(segment_ids, (0, -len(segment_ids) % CHUNK), value=-1).view(-1, 1, CHUNK, 1)
    reaches = (ids == ids.mT).tril()
    # Summed within each segment, so that another's decay cannot even change the rounding.
    elapsed = (in_chunks(log_decay)[..., None, :] * reaches).sum(-1, keepdim=True)
    between = (elapsed - elapsed.mT).masked_fill(~reaches, -torch.inf).exp()
    entering_ids = torch.cat([ids[:1, :, :1], ids[:-1, :, -1:]])
    return ChunkDecay(between, elapsed.exp() * (ids == entering_ids))


def entering_states(transitions: Tensor, added: Tensor, apply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The state before each chunk, where a chunk does `state = apply(transition, state) + added`, from zero.

    Neighbouring chunks are joined in pairs, the pairs are solved, and each pair's second chunk is filled in.
    """
    chunks = len(added)
    if chunks == 1:
        return added * 0  # not new zeros, so that every input has a gradient
    if chunks % 2:  # the last chunk's own effect is never needed, so it may as well be there twice
        transitions = torch.cat([transitions, transitions[-1:]])
        added = torch.cat([added, added[-1:]])
    first_transitions, second_transitions = transitions.unflatten(0, (-1, 2)).unbind(1)
    first_added, second_added = added.unflatten(0, (-1, 2)).unbind(1)
    pair_transitions = apply(second_transitions, first_transitions)
    pair_added = apply(second_transitions, first_added) + second_added
    before_first = entering_states(pair_transitions, pair_added, apply)
    before_second = apply(first_transitions, before_first) + first_added
    return torch.stack([before_first, before_second], dim=1).flatten(0, 1)[:chunks]
