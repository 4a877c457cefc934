"""Replays a step that went non-finite with every module watched, to find where it began.

Nothing here is even imported until a step has failed.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from bridge.inspect import failure
from bridge.inspect.failure import NonFiniteOrigin
from bridge.inspect.hooks import Observer, is_recomputing, watch
from bridge.nn.sharded import held_part
from bridge.training.callbacks.logger import Outage
from bridge.training.loop import compute_gradients
from bridge.training.state import GlobalState
from bridge.training.tensor_inspect import current_session


@dataclass
class _Sighting:
    micro_batch: int
    is_backward: bool
    path: str
    module: nn.Module
    is_finite: Tensor


def _paths(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, with each layer at its index in the whole model rather than in its pipeline stage."""
    yield path, module
    for name, child in module.named_children():
        number = getattr(child, "layer_number", None) if isinstance(module, nn.ModuleList) else None
        yield from _paths(child, f"{path}.{name if number is None else number - 1}".lstrip("."))


class _Witness:
    def __init__(self, root: nn.Module, hooks: ExitStack) -> None:
        self.sightings: list[_Sighting] = []
        self._micro_batch = -1
        self._backward_micro_batch = -1
        self._last_output: tuple[Tensor, list[str]] | None = None
        self._modules = dict(_paths(root))
        hooks.enter_context(root.register_forward_pre_hook(self._next_micro_batch))
        for path, module in self._modules.items():
            if hasattr(module, "adapters"):  # they run in a hook of their own, on what the layer computed
                hooks.enter_context(module.register_forward_hook(partial(self._own_output, path), prepend=True))
            for hook in watch(module, partial(self._observer, path), dgrad=True):
                hooks.enter_context(hook)
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(partial(self._weight_gradient, path)))

    def _next_micro_batch(self, *_: object) -> None:
        self._micro_batch += 1

    def _observer(self, path: str, _: Tensor) -> Observer | None:
        # If what reaches a module is the first bad value, it came from the code around that module.
        around = [self._parent(path)]
        micro_batch = self._micro_batch

        def observe(role: str, tensor: Tensor) -> None:
            nonlocal around
            is_backward = role in ("gradient", "dgrad")
            if is_backward:
                self._backward_micro_batch = micro_batch
            elif role == "output":
                if self._last_output is not None and self._last_output[0].is_set_to(tensor):
                    # A module returned its child's output, so that gradient comes from outside both.
                    self._last_output[1][:] = around
                    around = self._last_output[1]
                self._last_output = tensor, around
            else:
                self._last_output = None
            self._record(micro_batch, is_backward, path if role in ("output", "dgrad") else around[0], tensor)

        return None if is_recomputing() else observe

    def _own_output(self, path: str, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        if not is_recomputing():
            self._record(self._micro_batch, False, path, (output[0] if isinstance(output, tuple) else output).detach())

    def _weight_gradient(self, path: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._record(self._backward_micro_batch, True, path, gradient)

    def _parent(self, path: str) -> str:
        parent = path.rpartition(".")[0]
        return self._parent(parent) if isinstance(self._modules[parent], nn.ModuleList) else parent

    def _record(self, micro_batch: int, is_backward: bool, path: str, tensor: Tensor) -> None:
        self.sightings.append(_Sighting(micro_batch, is_backward, path, self._modules[path], tensor.isfinite().all()))


def _bad_weights(state: GlobalState, module: nn.Module) -> list[str]:
    """By their names in the source where those are known. Children count, as some are fused into their parent."""
    names = []
    for name, parameter in module.named_parameters():
        if name.endswith("nf4.codes"):  # bit patterns, whatever type they are held in
            continue
        flat = held_part(parameter).view(-1)
        pieces = [(piece.name, piece.view(flat)) for piece in state.layout.get(parameter, ())] or [(name, flat)]
        names += [source for source, values in pieces if not values.isfinite().all()]
    return list(dict.fromkeys(names))


def _failure_in(state: GlobalState, path: str, module: nn.Module, **findings: Any) -> NonFiniteOrigin:
    # The inspection library gives each module a `name`.
    layer = getattr(module, "name", None) if state.cfg.tensor_inspect.enabled and path else None
    return NonFiniteOrigin(step=state.step + 1, rank=state.runtime.rank, module=path, layer=layer, **findings)


def _first_finding(state: GlobalState, sightings: list[_Sighting]) -> tuple[tuple[int, ...], NonFiniteOrigin] | None:
    """This rank's first bad value, with a key that is least on the rank where it began."""
    flags = torch.stack([sighting.is_finite for sighting in sightings]).tolist()
    if all(flags):
        return None
    first = sightings[flags.index(False)]
    same_pass = [
        (sighting.path, is_finite)
        for sighting, is_finite in zip(sightings, flags, strict=True)
        if (sighting.micro_batch, sighting.is_backward) == (first.micro_batch, first.is_backward)
    ]
    weights = _bad_weights(state, first.module)

    # Other ranks catch it on a later stage or later in the pass. A collective inside the module shows it to
    # several at once; then it began where the module's weights, or more of its tensors, are bad.
    stage = state.runtime.groups.pp.rank()
    place_of_stage = -stage if first.is_backward else stage
    place_in_pass = same_pass.index((first.path, False))
    bad_tensors = same_pass.count((first.path, False))
    order = (first.micro_batch, first.is_backward, place_of_stage, place_in_pass, not weights, -bad_tensors)

    assert state.batch is not None
    origins = state.batch.origins
    return order, _failure_in(
        state,
        first.path,
        first.module,
        direction="backward" if first.is_backward else "forward",
        rows=origins[first.micro_batch % len(origins)] if origins else [],
        weights=weights,
        has_rows_of_other_ranks=".experts" in first.path and state.runtime.groups.ep.size() > 1,
    )


def _largest_gradient(state: GlobalState) -> tuple[float, NonFiniteOrigin]:
    """For when every tensor is finite, and only their sum or norm is not."""
    assert state.batch is not None
    modules = dict(_paths(state.model[0].module))
    sizes = [
        (float(parameter.main_grad.abs().max().nan_to_num(torch.inf, torch.inf)), path)  # type: ignore[attr-defined]
        for path, module in modules.items()
        for parameter in module.parameters(recurse=False)
        if parameter.requires_grad and held_part(parameter).numel()
    ]
    size, path = max(sizes, default=(0.0, ""))
    rows = list(chain(*state.batch.origins))
    return size, _failure_in(state, path, modules[path], direction=None, rows=rows, largest_gradient=f"{size:.1e}")


def trace_non_finite(state: GlobalState) -> str:
    """Says where the step went wrong, and records that for `bridge inspect`. Every rank calls this."""
    assert state.batch is not None
    with ExitStack() as hooks:
        if state.cfg.tensor_inspect.enabled:
            hooks.enter_context(current_session().replaying())
        witness = _Witness(state.model[0].module, hooks)
        compute_gradients(state, state.batch)
        state.reports.clear()

    findings = [found for found in state.runtime.gather(_first_finding(state, witness.sightings)) if found]
    if findings:
        _, found = min(findings, key=itemgetter(0))
    else:
        _, found = max(state.runtime.gather(_largest_gradient(state)), key=itemgetter(0))
    if state.runtime.is_main:
        record = state.folder.inspection / failure.FILE
        with Outage(record).tolerated():
            found.write(record)
    return found.describe()
