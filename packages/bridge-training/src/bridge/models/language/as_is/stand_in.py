"""A model with the real one's code and shapes, but with random weights that take no memory and little time.

The probe runs on it. So `bridge check` needs no weights, and the verdict does not depend on their values.
"""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from bridge.assembly.spec import repeated_blocks

_BLOCKS_OF_EACH_KIND = 2
_LARGEST_REAL_TENSOR = 1 << 18
_SAMPLED_INPUTS = 128
_SAMPLED_OUTPUTS = 251
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


def _random_like(name: str, parameter: Tensor, generator: torch.Generator) -> Tensor:
    """Spread so that every layer has a clear effect on the output."""
    shape = parameter.shape
    if not parameter.is_floating_point():
        return torch.zeros(shape, dtype=parameter.dtype)
    if sum(size > 1 for size in shape) < 2:
        centre = 0.0 if name.endswith("bias") else 1.0  # a large bias would drown what the tokens contribute
        return centre + 0.1 * torch.randn(shape, generator=generator)
    spread = min(shape[-2:], key=lambda size: (size == 1, size)) ** -0.5 / 2
    if parameter.numel() <= _LARGEST_REAL_TENSOR:
        return spread * torch.randn(shape, generator=generator)
    # Overlapping windows on one short vector: no two rows are alike.
    return (spread * torch.randn(sum(shape), generator=generator)).as_strided(shape, (1,) * len(shape))


def stand_in_for(model: Any, seed: int) -> Any:
    """`model` may have no values at all."""
    generator = torch.Generator().manual_seed(seed)
    has_values = not next(model.parameters()).is_meta
    replaced: dict[int, Any] = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in model.parameters()
    }
    for buffer in model.buffers():
        values = buffer.to("cpu", copy=True) if has_values else torch.zeros_like(buffer, device="cpu")
        replaced[id(buffer)] = values.float() if values.is_floating_point() else values
    twin = copy.deepcopy(model, replaced)
    if not has_values:
        twin.initialize_weights()  # computes buffers such as rotary frequencies, while the parameters cost nothing

    values_of = {p: nn.Parameter(_random_like(name, p, generator), False) for name, p in twin.named_parameters()}
    for module in twin.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            module._parameters[name] = values_of[parameter]
        if hasattr(getattr(module, "config", None), "_experts_implementation_internal"):
            module.config._experts_implementation_internal = "eager"  # the grouped product would copy the weights
    return twin.eval()


def _kind_of(block: nn.Module) -> Hashable:
    """Blocks of one kind have the same classes and switches, and so run the same code."""
    kind = []
    for module in block.modules():
        switches = [(key, value) for key, value in vars(module).items() if isinstance(value, bool | str | None)]
        kind.append((type(module), *switches))
    return tuple(kind)


def _skip(block: nn.Module, latest_outputs: deque[Any]) -> None:
    """The block hands on its input, in the form that an earlier one of its kind gave its output."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        output = latest_outputs[0] if latest_outputs else None
        first = output[0] if type(output) is tuple else output
        if not (isinstance(first, Tensor) and isinstance(hidden, Tensor) and first.shape == hidden.shape):
            return type(block).forward(block, *args, **kwargs)
        return (hidden, *output[1:]) if type(output) is tuple else hidden

    block.forward = forward


def shorten(model: nn.Module) -> None:
    """Skips all but the first blocks of each kind. Through dozens of routers, rounding would always tip one."""
    alike = defaultdict(list)
    for block in repeated_blocks(model):
        alike[_kind_of(block)].append(block)
    for blocks in alike.values():
        latest_outputs: deque[Any] = deque(maxlen=1)
        blocks[0].register_forward_hook(partial(_remember, latest_outputs))
        for block in blocks[_BLOCKS_OF_EACH_KIND:]:
            _skip(block, latest_outputs)


def _remember(outputs: deque[Any], module: nn.Module, inputs: Any, output: Any) -> None:
    outputs.append(output)


class SampledProducts(TorchDispatchMode):
    """Replaces each product with a large stand-in weight by a small one, whose outputs are repeated."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _PRODUCTS or not _is_overlapping(args[-1]):
            return function(*args, **(kwargs or {}))
        *bias, x, weight = args
        inputs, outputs = weight.shape[-2:]
        step = math.ceil(inputs / _SAMPLED_INPUTS)
        sampled = x[..., ::step] @ weight[..., ::step, :_SAMPLED_OUTPUTS].contiguous()
        # In the real product, the sum is over more inputs or has smaller weights.
        sampled *= math.sqrt(min(inputs, outputs) / math.ceil(inputs / step))
        product = sampled[..., torch.arange(outputs) % sampled.shape[-1]]
        return product + bias[0] if bias else product


def _is_overlapping(tensor: Tensor) -> bool:
    return tensor.stride()[-2:] == (1, 1) and min(tensor.shape[-2:]) > 1
