"""Collects one step's statistics on this rank, and reduces them over all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bridge.inspect.features import EXPERT_LOAD, UPDATE_RATIO, StatisticsRequest
from bridge.inspect.hooks import Observer, is_recomputing, watch
from bridge.inspect.moments import NEUTRAL, STATISTICS, SUMMED, Moments, accumulate
from bridge.inspect.shares import Shares

type Results = dict[str, dict[str, dict[str, Any]]]
"""By layer, role and statistic."""

_UPDATE = "update"
_PER_TOKEN_ROLES = {"activation", "output", "gradient", "dgrad"}


@dataclass
class WatchedLayer:
    """A selected layer and what is asked of it. Every rank has one for each, so that all reduce one table."""

    name: str
    requests: list[StatisticsRequest]
    experts: int = 0
    module: nn.Module | None = None
    """None if it is on another pipeline stage."""
    real_values: Callable[[Tensor], Callable[[Tensor], Tensor]] | None = None
    """From the model: given one of this layer's tensors, how to leave out its padding."""
    plug_ins: list[Callable[..., Any]] = field(default_factory=list)

    @property
    def parameters(self) -> list[nn.Parameter]:
        own = dict(self.module.named_parameters(recurse=False)) if self.module is not None else {}
        return [own["weight"]] if "weight" in own else list(own.values())


class Collector:
    """Hooks the layers for one step, and sums their statistics. Steps with nothing due have none, and no hooks."""

    def __init__(
        self, layers: list[WatchedLayer], step: int, shares: Shares, device: torch.device, everything: bool = False
    ) -> None:
        """`everything` ignores the frequencies and windows."""
        self._seen_forward: set[str] = set()
        self._layers = layers
        self._step = step
        self._shares = shares
        self._due: dict[tuple[str, str], list[str]] = {}
        for layer in layers:
            for request in filter(lambda request: everything or request.is_due(step), layer.requests):
                self._due.setdefault((layer.name, request.tensor), []).extend(request.stats)
                if UPDATE_RATIO in request.stats:
                    self._due[layer.name, _UPDATE] = ["l2_norm"]
        self._table = torch.tensor(NEUTRAL, dtype=torch.float64, device=device).repeat(len(self._due), 1)
        self._rows = dict(zip(self._due, self._table, strict=True))
        routers = [
            layer for layer in layers if layer.experts and EXPERT_LOAD in self._due.get((layer.name, "output"), ())
        ]
        self._loads = {layer.name: torch.zeros(layer.experts, dtype=torch.int64, device=device) for layer in routers}
        self._weights_before: dict[nn.Parameter, Tensor] | None = None
        self._hooks = [hook for layer in layers if layer.module is not None for hook in self._hook(layer, layer.module)]

    def _hook(self, layer: WatchedLayer, module: nn.Module) -> list[Any]:
        roles = {role for role in _PER_TOKEN_ROLES if layer.plug_ins or (layer.name, role) in self._due}
        hooks: list[Any] = list(watch(module, partial(self._observer, layer), "dgrad" in roles)) if roles else []
        if layer.name in self._loads:
            hooks.append(module.register_forward_hook(partial(self._count_choices, layer)))
        return hooks

    def _counts_this_pass(self, layer: WatchedLayer) -> bool:
        if not torch.is_grad_enabled():  # validation, DPO's reference, or the first pass of a reentrant checkpoint
            return False
        if is_recomputing():
            return layer.name not in self._seen_forward
        self._seen_forward.add(layer.name)
        return True

    @property
    def roles(self) -> set[str]:
        return {role for _, role in self._due} - {_UPDATE}

    def _observer(self, layer: WatchedLayer, tensor: Tensor) -> Observer | None:
        if not self._counts_this_pass(layer):
            return None
        real = layer.real_values(tensor) if layer.real_values else lambda values: values
        return lambda role, values: self._add(layer, role, real(values))

    def _add(self, layer: WatchedLayer, role: str, values: Tensor) -> None:
        statistics = self._due.get((layer.name, role))
        if statistics is not None:
            needed = ["l2_norm" if name == UPDATE_RATIO else name for name in statistics]
            accumulate(self._rows[layer.name, role], values, needed)
        if role == _UPDATE:
            return
        for plug_in in layer.plug_ins:
            plug_in(layer.name, tensor=values, tensor_name=role, iteration=self._step)

    def _count_choices(self, layer: WatchedLayer, module: nn.Module, inputs: Any, output: tuple[Tensor, ...]) -> None:
        if self._counts_this_pass(layer):
            chosen = output[1]
            if layer.real_values:
                without_padding = layer.real_values(chosen)
                chosen = without_padding(chosen)
            chosen = chosen.flatten()
            self._loads[layer.name].scatter_add_(0, chosen, torch.ones_like(chosen))

    def before_update(self) -> None:
        """Reads the weights, and the gradients as reduced and not yet clipped."""
        self.unhook()
        self._weights_before = {}
        for layer in self._layers:
            for parameter in layer.parameters:
                weight = self._shares.weight(parameter)
                self._add(layer, "weight", weight)
                gradient = self._shares.gradient(parameter)
                if gradient is not None:
                    self._add(layer, "wgrad", gradient)
                if parameter.requires_grad and (layer.name, _UPDATE) in self._due:
                    self._weights_before[parameter] = weight.clone()

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def finish(self) -> Results:
        """Reduces the statistics over all ranks, and gives each rank the results. Call it after the update."""
        if self._weights_before is None:  # a loop that never told us: the weights have moved, and by how much is lost
            self.before_update()
        else:
            for layer in self._layers:
                for parameter in filter(self._weights_before.__contains__, layer.parameters):
                    self._add(layer, _UPDATE, self._shares.weight(parameter) - self._weights_before[parameter])
        moments = self._reduced()
        results: Results = {}
        for (name, role), statistics in self._due.items():
            found = moments[name, role]
            if role == _UPDATE or not found.size:
                continue
            values: dict[str, Any] = {key: STATISTICS[key][1](found) for key in statistics if key in STATISTICS}
            if UPDATE_RATIO in statistics and moments[name, _UPDATE].size and found.squares:
                values[UPDATE_RATIO] = math.sqrt(moments[name, _UPDATE].squares / found.squares)
            if EXPERT_LOAD in statistics and name in self._loads:
                values[EXPERT_LOAD] = (self._loads[name].double() / self._loads[name].sum()).tolist()
            if values:
                results.setdefault(name, {})[role] = values
        return results

    def _reduced(self) -> dict[tuple[str, str], Moments]:
        sums = self._table[:, :SUMMED].contiguous()
        extremes = self._table[:, SUMMED:].contiguous()
        if dist.is_initialized() and self._due:
            # Backends differ on the maximum of a NaN, so whether there was one is summed.
            nans = extremes.isnan().double()
            for totals in (sums, nans, *self._loads.values()):
                dist.all_reduce(totals)
            dist.all_reduce(extremes, dist.ReduceOp.MAX)
            extremes.masked_fill_(nans > 0, math.nan)
        rows = torch.cat([sums, extremes], dim=1).tolist()
        return {key: Moments(*row) for key, row in zip(self._due, rows, strict=True)}
