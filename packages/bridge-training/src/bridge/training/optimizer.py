"""Megatron's data parallelism and distributed optimizer around torch's fused AdamW.

Under `parallel.shard` they take the parameters that stay whole. A shard is its own fp32 master.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor, nn

from bridge.nn.layers import mark
from bridge.nn.pieces import Layout, Piece
from bridge.nn.sharded import held_part, is_shard
from bridge.training.config import OptimizerConfig
from bridge.training.runtime.distributed import Runtime
from bridge.training.timing import COMMUNICATION

_BUCKET_SIZE = 40_000_000
# torch's CPU norm adds naively, and is off in the third digit for an embedding's worth of values.
_CPU_NORM_CHUNK = 1 << 16


@dataclass
class StatePiece:
    """Views into the optimizer's own tensors: writing to them changes its state."""

    piece: Piece
    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    ema: Tensor | None = None


def _has_no_replica(runtime: Runtime) -> bool:
    """Then there is nothing to reduce or gather, though a collective over one rank would still copy every buffer."""
    return bool(runtime.groups.dp_cp.size() == runtime.groups.expt_dp.size() == 1)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _trained_shards(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad and is_shard(parameter)]


@contextmanager
def _hiding_shards(module: nn.Module) -> Iterator[None]:
    """Megatron takes every parameter that requires a gradient."""
    shards = _trained_shards(module)
    for shard in shards:
        shard.requires_grad_(False)
    try:
        yield
    finally:
        for shard in shards:
            shard.requires_grad_(True)


class _DataParallel(DistributedDataParallel):
    shards: list[nn.Parameter]
    summed_over: dict[nn.Parameter, dist.ProcessGroup]
    """Shards of which each tensor-parallel rank has a copy that sees other tokens."""

    def scale_gradients(self, scaling_factor: Tensor) -> None:
        """Megatron calls this last in a step's passes. It gives each shard a `main_grad`, as the others have."""
        super().scale_gradients(scaling_factor)
        for shard in self.shards:
            gradient = torch.zeros_like(held_part(shard)) if shard.grad is None else held_part(shard.grad)
            if shard in self.summed_over:
                dist.all_reduce(gradient, group=self.summed_over[shard])
            mark(shard, main_grad=gradient.mul_(scaling_factor))


def distribute(module: nn.Module, runtime: Runtime, overlap: bool) -> DistributedDataParallel:
    """Gives each trainable parameter an fp32 gradient that is summed over data-parallel ranks."""
    with _hiding_shards(module):
        model = _with_buffers(module, runtime, overlap)
    model.shards = _trained_shards(module)
    # With the mark left on, Megatron would gather each of them to sum it.
    model.summed_over = {shard: runtime.groups.tp for shard in model.shards if vars(shard).pop("sequence_parallel", 0)}
    return model


def _with_buffers(module: nn.Module, runtime: Runtime, overlap: bool) -> _DataParallel:
    overlap = overlap and not _has_no_replica(runtime)
    bucket_size = _BUCKET_SIZE if overlap else None
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=overlap, bucket_size=bucket_size
    )
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = runtime.groups
    buffers = DistributedOptimizer.compute_full_param_layout(
        trainable, bucket_size, groups.dp_cp.size(), settings, groups.expt_dp.size()
    )
    config: Any = module.config
    model = _DataParallel(config, settings, module, pg_collection=groups, full_param_layout=buffers)
    config.finalize_model_grads_func = runtime.timer.phase(COMMUNICATION)(finalize_model_grads)
    config.no_sync_func = model.no_sync
    if _has_no_replica(runtime):
        model.finish_grad_sync = _nothing
    return model


def _group_settings(settings: megatron_optimizer.OptimizerConfig, model: nn.Module) -> dict[ParamKey, Any]:
    """Megatron's own rules for weight decay, and a group for each scale of the learning rate."""
    overrides: dict[ParamKey, Any] = megatron_optimizer.get_standard_config_overrides(settings)
    for scale in sorted({getattr(parameter, "lr_scale", 1.0) for parameter in model.parameters()} - {1.0}):
        has_scale = ParamPredicate(f"lr_scale={scale}", lambda p, scale=scale: getattr(p, "lr_scale", 1.0) == scale)
        overrides[ParamKey(predicate=has_scale)] = {"max_lr": scale}
    return overrides


def _adam(groups: list[dict[str, Any]], config: OptimizerConfig, ema: bool) -> torch.optim.AdamW:
    """With its state in place from the start, for a checkpoint to fill."""
    adam = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
    for group in adam.param_groups:
        for weight in group["params"]:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            average = {"ema": weight.detach().clone()} if ema else {}
            adam.state[weight] = {"step": weight.new_zeros(()), **moments, **average}
    return adam


def _state_pieces(pieces: list[Piece], weight: Tensor, state: dict[str, Tensor], start: int) -> Iterator[StatePiece]:
    """`weight` holds a parameter's flattened values from `start` on."""
    tensors = [weight.detach(), *(state[name] for name in ("exp_avg", "exp_avg_sq", "ema") if name in state)]
    for piece in pieces:
        for box in piece.within(start, start + weight.numel()):
            yield StatePiece(box, *(box.view(tensor.view(-1), start) for tensor in tensors))


class Optimizer:
    """Each data-parallel rank holds the fp32 weights and moments of its share of the parameters.

    A parameter with an `lr_scale` attribute learns at that multiple of the learning rate.
    """

    def __init__(
        self, model: DistributedDataParallel, layout: Layout, config: OptimizerConfig, runtime: Runtime, ema: bool
    ) -> None:
        self._model, self._layout, self._config, self._runtime = model, layout, config, runtime
        settings = megatron_optimizer.OptimizerConfig(
            lr=1.0,  # so that each group's `max_lr` is its scale
            weight_decay=config.weight_decay,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            clip_grad=0.0,
            bf16=runtime.dtype == torch.bfloat16,
            params_dtype=runtime.dtype,
            use_distributed_optimizer=True,
        )
        with _hiding_shards(model):
            self.megatron = megatron_optimizer.get_megatron_optimizer(
                settings, [model], _group_settings(settings, model), pg_collection=runtime.groups
            )
        self._parts = [part for part in self.megatron.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            # With experts there are two parts, and each would gather the weights of both. `update` does so once.
            part.start_param_sync_for_bucket_group_subset = _nothing
            # Whichever Adam Megatron found installed, every host gets the same arithmetic and the same state.
            groups = [
                {"params": g["params"], "weight_decay": config.weight_decay * g["wd_mult"], "lr_scale": g["max_lr"]}
                for g in part.optimizer.param_groups
            ]
            part.optimizer = _adam(groups, config, ema)
        self._adams = [part.optimizer for part in self._parts]

        self._shards = {shard: held_part(shard) for shard in _trained_shards(model) if layout[shard]}
        """What this rank holds of each, where it holds any."""
        by_scale: dict[float, list[Tensor]] = {}
        for shard, weight in self._shards.items():
            by_scale.setdefault(getattr(shard, "lr_scale", 1.0), []).append(weight)
        groups = [{"params": own, "weight_decay": config.weight_decay, "lr_scale": s} for s, own in by_scale.items()]
        self._adam_of_shards = _adam(groups, config, ema) if groups else None
        self._adams += filter(None, [self._adam_of_shards])

    def zero_grad(self) -> None:
        for shard in self._model.shards:
            shard.grad = None
            mark(shard, main_grad=None)
        for weight in self._shards.values():
            weight.grad = None
        self._model.zero_grad_buffer()
        self.megatron.zero_grad()

    def grad_norm(self) -> Tensor:
        """Of the whole model's reduced gradient. Call once per step, before `update`."""
        self.megatron.prepare_grads()
        grads = [grad for part in self._parts for grad in part.get_grads_for_grad_norm()]
        for shard, weight in self._shards.items():
            weight.grad = vars(shard)["main_grad"]
            if not self._layout[shard][0].is_copy:
                grads.append(vars(shard)["main_grad"].view(-1))
        if self._runtime.device.type == "cpu":
            grads = [chunk for grad in grads for chunk in grad.split(_CPU_NORM_CHUNK)]
        norms = torch._foreach_norm(grads or [torch.zeros(1, device=self._runtime.device)])
        total = torch.stack(norms).double().square().sum()
        dist.all_reduce(total)
        return total.sqrt()

    def update(self, lr: float, grad_norm: float) -> None:
        scale = min(self._config.clip / (grad_norm + 1e-6), 1.0) if self._config.clip else 1.0
        for adam in self._adams:
            for group in adam.param_groups:
                group["lr"] = lr * group["lr_scale"]
            if scale < 1 and adam.state:
                torch._foreach_mul_([weight.grad for weight in adam.state], scale)
        self.megatron.step_with_ready_grads()
        if self._adam_of_shards is not None:
            self._adam_of_shards.step()
        self._gather_weights()

    def _gather_weights(self) -> None:
        if not _has_no_replica(self._runtime):
            with self._runtime.timer.phase(COMMUNICATION):
                self._model.start_param_sync(force_sync=True)

    def averages(self) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's moving averages, and the weights that they follow."""
        states = [item for adam in self._adams for item in adam.state.items()]
        return [state["ema"] for _, state in states], [weight for weight, _ in states]

    def state_pieces(self) -> Iterator[StatePiece]:
        for part in self._parts:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                weight = part.optimizer.param_groups[group]["params"][place]
                owned = part._get_model_param_range_map(parameter)["param"]
                yield from _state_pieces(self._layout[parameter], weight, part.optimizer.state[weight], owned.start)
        for shard, weight in self._shards.items():
            assert self._adam_of_shards is not None
            yield from _state_pieces(self._layout[shard], weight, self._adam_of_shards.state[weight], 0)

    @torch.no_grad()
    def continue_from(self, step: int) -> None:
        """After `state_pieces` have been overwritten: sets Adam's clock and hands the weights to the model."""
        for adam in self._adams:
            for state in adam.state.values():
                state["step"].fill_(step)
        for part in self._parts:
            part._copy_main_params_to_model_params()
        self._gather_weights()
