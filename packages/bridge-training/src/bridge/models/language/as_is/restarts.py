"""Makes a module that carries something from token to token start afresh at each row of a pack.

The gated delta nets of Qwen3-Next and Qwen3.5 take the pack as it is. Any other such module gets the rows as padded
batches, and the rest of the model stays packed.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from bridge.models.language.as_is.rows import RowBatch, current_rows, passing
from bridge.nn.compiling import uncompiled
from bridge.nn.delta_rule import gated_delta_rule
from bridge.nn.segments import Segments, pick, similar_lengths
from bridge.nn.state_space import causal_convolution

_UNIT_LENGTH_EPS = 1e-6


@uncompiled
def _row_by_row(module: Any, *args: Any, **kwargs: Any) -> Any:
    pack = current_rows()
    if pack is None or pack.segments is None or len(pack.lengths) == 1:
        return type(module).forward(module, *args, **kwargs)

    outputs: dict[int, Any] = {}
    for numbers in similar_lengths(pack.lengths, module.shortest_share_of_batch):
        outputs |= zip(numbers, _run_rows(module, pack, numbers, args, kwargs), strict=True)

    def joined(*parts: Any) -> Any:
        return pack.join(parts) if isinstance(parts[0], Tensor) else parts[0]

    return tree_map(joined, *(outputs[number] for number in range(len(outputs))))


def _run_rows(module: Any, pack: RowBatch, numbers: list[int], args: Any, kwargs: Any) -> list[Any]:
    """The module's output for each of some of the pack's rows."""
    weights = None if pack.weights is None else pick(pack.weights, numbers)
    batch = RowBatch(tuple(pack.lengths[number] for number in numbers), None, weights, pack.imbalances)

    def batched(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(batched, value))
        if not pack.fits(value):
            return value
        rows = pack.split(value)
        return batch.join([rows[number] for number in numbers])

    with passing(batch):
        output = type(module).forward(module, *batched(args), **{name: batched(each) for name, each in kwargs.items()})

    def of_line(line: int) -> Any:
        # Anything else is a state or a cache, which the next pack must not get.
        return tree_map(lambda value: value[line, : batch.lengths[line]] if batch.fits(value) else None, output)

    return [of_line(line) for line in range(len(numbers))]


def _is_delta_net(module: Any) -> bool:
    """Of the form that `_packed_delta_net` computes. The probe compares the two."""
    has_projections = hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_qkv")
    return type(module).__name__.endswith("GatedDeltaNet") and has_projections and module.activation == "silu"


def _projections(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values side by side; the output's gate; and what becomes the strength and the decay."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(hidden), module.in_proj_z(hidden), module.in_proj_b(hidden), module.in_proj_a(hidden)
    # Qwen3-Next fuses them, head by head.
    *parts, gate, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(hidden), module.in_proj_ba(hidden))
    return torch.cat([part.flatten(2) for part in parts], dim=-1), gate, b, a


def _unit_length(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + _UNIT_LENGTH_EPS)


def _packed_delta_net(module: Any, hidden: Tensor, segments: Segments) -> Tensor:
    streams, gate, b, a = (projected.squeeze(0) for projected in _projections(module, hidden))
    streams = causal_convolution(streams, segments.positions, module.conv1d.weight.squeeze(1), module.conv1d.bias)
    query, key, value = streams.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    query = _unit_length(query.unflatten(1, (-1, module.head_k_dim))) * module.head_k_dim**-0.5
    key = _unit_length(key.unflatten(1, (-1, module.head_k_dim)))
    value = value.unflatten(1, (-1, module.head_v_dim))
    log_decay = -module.A_log.float().exp() * F.softplus(a.float() + module.dt_bias)
    output = gated_delta_rule(query.to(value.dtype), key.to(value.dtype), value, log_decay, b.sigmoid(), segments.ids)
    gated = module.norm(output.flatten(0, 1), gate.reshape(-1, module.head_v_dim))
    return module.out_proj(gated.view(1, -1, module.value_dim))


def _delta_net_forward(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    segments = kwargs.get("attention_mask")
    if isinstance(segments, Segments):
        return _packed_delta_net(module, hidden_states, segments)
    return _row_by_row(module, hidden_states, *args, **kwargs)


def _segments_as_mask(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A compiled block cannot ask for the current rows, but it hands its mask on to its delta net."""
    rows = current_rows()
    if rows is None or rows.segments is None or "attention_mask" not in kwargs:
        return args, kwargs
    return args, kwargs | {"attention_mask": rows.segments}


def restart_at_each_row(model: nn.Module, shares: Mapping[str, float]) -> None:
    """Takes, by module, how short a row may be against the longest that it is batched with."""
    for name, share in shares.items():
        module: Any = model.get_submodule(name)
        module.shortest_share_of_batch = share
        module.forward = MethodType(_delta_net_forward if _is_delta_net(module) else _row_by_row, module)
        if _is_delta_net(module):
            block = model.get_submodule(name.rpartition(".")[0])
            block.register_forward_pre_hook(_segments_as_mask, with_kwargs=True)
