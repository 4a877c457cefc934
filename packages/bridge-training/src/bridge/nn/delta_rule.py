"""The gated delta rule of Qwen3-Next and Qwen3.5, starting afresh at each segment.

For each head, a token lets the state decay, corrects what the state holds under its key, and reads it with its query:

    state = exp(log_decay) * state
    state = state + key ⊗ strength * (value - key · state)
    output = query · state
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.chunks import chunk_decay, entering_states, from_chunks, in_chunks
from bridge.nn.kernel_checks import small_inputs
from bridge.nn.recurrence import Recurrence, forgetting_at_starts


def _plain(value: Tensor, log_decay: Tensor, query: Tensor, key: Tensor, strength: Tensor, ids: Tensor) -> Tensor:
    tokens, heads, value_size = value.shape
    key_size = key.shape[-1]
    decay = chunk_decay(log_decay, ids)
    query = in_chunks(query).repeat_interleave(heads // query.shape[1], dim=1)
    key = in_chunks(key).repeat_interleave(heads // key.shape[1], dim=1)
    strength = in_chunks(strength)[..., None]

    # A token's correction depends on the earlier ones in its chunk, which makes a triangular system. Its solution
    # is `fresh - recalled @ state`, for the state that enters the chunk.
    overlaps = strength * (key @ key.mT) * decay.between
    wanted = strength * torch.cat([in_chunks(value), key * decay.since_entering], dim=-1)
    solution = torch.linalg.solve_triangular(overlaps.tril(-1), wanted, upper=False, unitriangular=True)
    fresh, recalled = solution.split([value_size, key_size], dim=-1)

    lasting_keys = (key * decay.until_leaving).mT
    transitions = decay.throughout * torch.eye(key_size, device=key.device) - lasting_keys @ recalled
    states = entering_states(transitions, lasting_keys @ fresh, torch.matmul)
    corrections = fresh - recalled @ states
    output = (query * decay.since_entering) @ states + ((query @ key.mT) * decay.between) @ corrections
    return from_chunks(output, tokens)


def _with_fla(value: Tensor, log_decay: Tensor, query: Tensor, key: Tensor, strength: Tensor, ids: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    log_decay = forgetting_at_starts(log_decay, ids)
    output, _ = chunk_gated_delta_rule(query[None], key[None], value[None], log_decay[None], strength[None], scale=1.0)
    return output[0]


def _trial(tokens: int, device: torch.device) -> list[Tensor]:
    shapes = [(tokens, 4, 128), (tokens, 4), (tokens, 2, 128), (tokens, 2, 128), (tokens, 4)]
    value, rate, query, key, strength = small_inputs(device, torch.bfloat16, *shapes)
    return [value, -0.02 * rate.float().exp(), F.normalize(query, dim=-1), F.normalize(key, dim=-1), strength.sigmoid()]


DELTA_RULE = Recurrence("gated_delta_rule", _plain, _with_fla, _trial)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, segment_ids: Tensor
) -> Tensor:
    """`value` is [tokens, heads, size], and `log_decay` and `strength` are [tokens, heads].

    `query` and `key` are [tokens, key heads, key size], and each of their heads serves consecutive heads of `value`.
    """
    return DELTA_RULE(value, log_decay, query, key, strength, segment_ids=segment_ids)
