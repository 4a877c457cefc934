"""Makes a module that carries something from token to token start afresh at each row of a pack.

Such a module gets the rows as padded batches, and the rest of the model stays packed.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from bridge.models.language.as_is.rows import RowBatch, current_rows, passing
from bridge.nn.compiling import uncompiled
from bridge.nn.segments import similar_lengths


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
    weights = None if pack.weights is None else pack.weights[numbers]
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


def restart_at_each_row(model: nn.Module, shares: Mapping[str, float]) -> None:
    """Takes, by module, how short a row may be against the longest that it is batched with."""
    for name, share in shares.items():
        module: Any = model.get_submodule(name)
        module.shortest_share_of_batch = share
        module.forward = MethodType(_row_by_row, module)
