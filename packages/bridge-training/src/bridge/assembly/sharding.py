"""`parallel.shard`: torch's `fully_shard` divides matrices over the data-parallel ranks.

A block gathers its weights when it is called, so all ranks must call the same blocks. What a rank's rows may leave
out, such as a tower, is gathered with the embedding and the head for the whole pass.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_flatten, tree_unflatten

from bridge.assembly.spec import ModelSpec
from bridge.errors import ConfigError
from bridge.nn.layers import mark
from bridge.nn.nf4 import Nf4Weight
from bridge.nn.pieces import Layout, Piece
from bridge.nn.sharded import held_part, is_shard
from bridge.training.config import Precision
from bridge.training.runtime.distributed import Runtime


class _Zero(torch.autograd.Function):
    """Zero, with a gradient of zero for each parameter."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.shapes = [parameter.shape for parameter in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        zero = torch.zeros_like(grad)
        return tuple(zero.expand(shape) for shape in ctx.shapes)


def _with_first_float(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Takes a tensor, or a tuple or a mapping of values."""
    leaves, structure = tree_flatten(values, is_leaf=lambda value: value is not values)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            leaves[place] = change(leaf)
            return tree_unflatten(leaves, structure)
    return values


def _use_every_parameter(module: nn.Module, paths: list[str]) -> None:
    """Ranks reduce the gradients that they have, and so must all have the same ones."""

    def add_zero(_: nn.Module, inputs: Any, output: Any) -> Any:
        trained = [parameter for parameter in map(module.get_parameter, paths) if parameter.requires_grad]
        if not trained or not torch.is_grad_enabled():
            return output
        return _with_first_float(output, lambda tensor: tensor + _Zero.apply(*trained))

    module.register_forward_hook(add_zero)


def _require_input_gradient(block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The backward pass gathers too, so it must reach a block even on a rank whose rows used nothing trained before."""

    def with_gradient(x: Tensor) -> Tensor:
        return x.detach().requires_grad_() if torch.is_grad_enabled() and not x.requires_grad else x

    if args:
        return _with_first_float(args, with_gradient), kwargs
    return args, _with_first_float(kwargs, with_gradient)


def _drop_gathered(model: Any, inputs: Any, output: Any) -> None:
    """torch keeps the outer weights for a backward pass, even where none will come."""
    if not torch.is_grad_enabled():
        model.reshard()


def _own_pieces(shard: Any, pieces: list[Piece]) -> list[Piece]:
    """Rows are dealt out in equal runs, and the last ranks may get fewer or none."""
    mesh = shard.device_mesh
    rows_per_rank = math.ceil(len(shard) / mesh.size())
    start = mesh.get_local_rank() * rows_per_rank * shard.shape[1:].numel()
    stop = start + held_part(shard).numel()
    return [replace(box, start=box.start - start) for piece in pieces for box in piece.within(start, stop)]


class Sharder:
    """Takes a model's blocks one by one as they are loaded, and the model itself last."""

    def __init__(self, spec: ModelSpec, layout: Layout, runtime: Runtime, state: Precision) -> None:
        """`layout` is kept up to date: a shard takes the place of its parameter."""
        self._spec = spec
        self._layout = layout
        self._runtime = runtime
        self._mesh = cache(lambda group: DeviceMesh.from_group(group, runtime.device.type))
        # A trained shard is the optimizer's own weight. An fp32 one is rounded when it is gathered.
        self._trained_dtype = torch.float32 if state == "fp32" else runtime.dtype
        self._policy = MixedPrecisionPolicy(runtime.dtype, torch.float32, cast_forward_inputs=False)

    def shard_block(self, block: nn.Module) -> None:
        groups = self._runtime.groups
        chosen = set(self._dividable(block))
        if groups.expt_dp.size() != groups.dp_cp.size():  # other ranks than these hold the same experts
            for module in [module for module in block.modules() if getattr(module, "is_expert_parallel", False)]:
                own = chosen & set(module.parameters())
                chosen -= own
                self._shard(module, own, groups.expt_dp)
        if self._shard(block, chosen, groups.dp_cp) and self._spec.overlap_problem is not None:
            block.register_forward_pre_hook(_require_input_gradient, prepend=True, with_kwargs=True)

    def shard_rest(self, model: Any) -> None:
        groups = self._runtime.groups
        if not any(map(is_shard, model.parameters())) and groups.dp_cp.size() == 1:
            return
        # Megatron adds up the gradients of an embedding that two pipeline stages hold.
        chosen = {p for p in self._dividable(model) if not getattr(p, "shared_embedding", False)}
        experts = [module for module in model.modules() if getattr(module, "is_expert_parallel", False)]
        chosen -= {parameter for module in experts for parameter in module.parameters()}
        self._wrap(model, chosen if groups.dp_cp.size() > 1 else set(), groups.dp_cp)
        model.register_forward_hook(_drop_gathered)
        model.shard_group = groups.dp_cp
        model.run_in_forward = lambda function: function()
        register_fsdp_forward_method(model, "run_in_forward")

        def run_gathered(function: Callable[[], Any]) -> Any:
            result = model.run_in_forward(function)
            _drop_gathered(model, (), result)
            return result

        model.run_gathered = run_gathered
        with torch.no_grad():
            run_gathered(lambda: None)  # torch settles its shards in the first pass, and the optimizer needs them

    def _dividable(self, module: nn.Module) -> Iterator[nn.Parameter]:
        """Vectors, adapters and the few matrices that compute in fp32 stay whole, as without sharding."""
        dtype = self._runtime.dtype
        for inner in module.modules():
            for parameter in inner.parameters(recurse=False):
                pieces = self._layout.get(parameter)
                if is_shard(parameter):
                    continue
                if isinstance(inner, Nf4Weight):
                    yield parameter  # codes stay bytes: as bf16, a GPU's copies would rewrite those that spell a NaN
                elif pieces and parameter.dtype == dtype and self._spec.is_sharded(pieces[0].name, parameter.shape):
                    yield parameter

    def _shard(self, module: nn.Module, chosen: set[nn.Parameter], group: dist.ProcessGroup) -> bool:
        is_worthwhile = bool(chosen) and group.size() > 1
        if is_worthwhile:
            self._wrap(module, chosen, group)
        return is_worthwhile

    def _wrap(self, module: Any, chosen: set[nn.Parameter], group: dist.ProcessGroup) -> None:
        before = {path: parameter for path, parameter in module.named_parameters() if parameter in chosen}
        ignored = {p for p in module.parameters() if p not in chosen and not is_shard(p)}
        for parameter in chosen:
            dtype = self._trained_dtype if parameter.requires_grad else parameter.dtype
            parameter.data = parameter.data.to(dtype).contiguous()
        if self._spec.overlap_problem is not None:
            _use_every_parameter(module, list(before))
        try:
            fully_shard(module, mesh=self._mesh(group), mp_policy=self._policy, ignored_params=ignored)
        except RuntimeError as error:
            if "can require gradients" not in str(error):
                raise
            raise ConfigError(
                f"torch {torch.__version__} cannot shard 4-bit weights. Upgrade it, or unset parallel.shard."
            ) from None
        # Gradients are summed here, and divided by the step's count of labels later.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        for path, parameter in before.items():
            shard = module.get_parameter(path)
            mark(shard, **vars(parameter))  # Megatron's notes on how the parameter is divided already
            if parameter in self._layout:
                self._layout[shard] = _own_pieces(shard, self._layout.pop(parameter))
            parameter.data = parameter.new_empty(0)  # whoever still refers to it must not keep its memory
