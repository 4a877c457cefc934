"""Hands a module's input, output and their gradients to a function.

Nothing is added to the autograd graph: even a view would change the order in which gradients are summed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

type Observer = Callable[[str, Tensor], None]
"""Takes a role (`activation`, `output`, `gradient` or `dgrad`) and the detached tensor."""


def _members(values: Any) -> list[Any]:
    """Megatron's layers return (output, bias), and transformers' return tuples or mappings."""
    if isinstance(values, dict):
        return list(values.values())
    return list(values) if isinstance(values, tuple) else [values]


def _first_float(values: Any) -> Tensor | None:
    first = next(iter(_members(values)), None)
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def is_recomputing() -> bool:
    """Whether this forward pass is running inside the backward pass, as under activation checkpointing."""
    return bool(torch._C._current_graph_task_id() != -1)


def _uses(source: GradientEdge, outputs: Any, first_node: int) -> Iterator[tuple[Node, int]]:
    """The operations inside a module that take its input, and as which argument."""
    pending = [output.grad_fn for output in _members(outputs) if isinstance(output, Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        for place, (earlier, output_number) in enumerate(node.next_functions):
            if earlier is source.node and output_number == source.output_nr:
                yield node, place
            pending.append(earlier)


def _observe_dgrad(uses: list[tuple[Node, int]], observer: Observer) -> None:
    """The input's own gradient would also hold what other modules contribute, such as the residual's."""
    parts: list[Tensor | None] = []
    expected = len(uses)

    def collect(place: int, gradients: tuple[Tensor | None, ...], _: Any) -> None:
        gradient = gradients[place]
        # Autograd may add into this tensor in place before the other parts arrive.
        parts.append(gradient.clone() if gradient is not None and expected > 1 else gradient)
        present = [part for part in parts if part is not None]
        if len(parts) == expected and present:
            parts.clear()
            observer("dgrad", sum(present[1:], present[0]))

    for node, place in uses:
        node.register_hook(partial(collect, place))


def watch(
    module: nn.Module, observer_for: Callable[[Tensor], Observer | None], dgrad: bool
) -> Iterator[RemovableHandle]:
    """Hooks a module so that an observer sees its tensors, and yields the hooks. `dgrad` adds its input's gradient.

    `observer_for` is asked in the forward pass, so its answer suits that micro-batch's backward pass too.
    """
    entered: list[tuple[GradientEdge, int, Observer]] = []

    def before(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        x = _first_float(inputs)
        observer = None if x is None else observer_for(x)
        if x is not None and observer:
            observer("activation", x.detach())
            if dgrad and x.requires_grad and torch.is_grad_enabled():
                entered.append((get_gradient_edge(x), torch.autograd._get_sequence_nr(), observer))

    def after(_: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        if entered:
            source, first_node, input_observer = entered.pop()
            _observe_dgrad(list(_uses(source, outputs, first_node)), input_observer)
        y = _first_float(outputs)
        observer = None if y is None else observer_for(y)
        if y is not None and observer:
            observer("output", y.detach())
            if y.requires_grad:
                y.register_hook(lambda grad: None if grad is None else observer("gradient", grad))

    yield module.register_forward_pre_hook(before)
    yield module.register_forward_hook(after)
