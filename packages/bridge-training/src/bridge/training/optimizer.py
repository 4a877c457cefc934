"""Megatron's data parallelism and distributed optimizer around torch's fused AdamW."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor, nn

from bridge.nn.pieces import Layout, Piece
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


def distribute(module: nn.Module, runtime: Runtime, overlap: bool) -> DistributedDataParallel:
    """Gives each trainable parameter an fp32 gradient buffer that is summed over data-parallel ranks."""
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
    model = DistributedDataParallel(config, settings, module, pg_collection=groups, full_param_layout=buffers)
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
            part.optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
            for weight in part.get_parameters():
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                average = {"ema": weight.detach().clone()} if ema else {}
                part.optimizer.state[weight] = {"step": weight.new_zeros(()), **moments, **average}

    def zero_grad(self) -> None:
        self._model.zero_grad_buffer()
        self.megatron.zero_grad()

    def grad_norm(self) -> Tensor:
        """Of the whole model's reduced gradient. Call once per step, before `update`."""
        self.megatron.prepare_grads()
        grads = [grad for part in self._parts for grad in part.get_grads_for_grad_norm()]
        if self._runtime.device.type == "cpu":
            grads = [chunk for grad in grads for chunk in grad.split(_CPU_NORM_CHUNK)]
        norms = torch._foreach_norm(grads or [torch.zeros(1, device=self._runtime.device)])
        total = torch.stack(norms).double().square().sum()
        dist.all_reduce(total)
        return total.sqrt()

    def update(self, lr: float, grad_norm: float) -> None:
        scale = min(self._config.clip / (grad_norm + 1e-6), 1.0) if self._config.clip else 1.0
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
            if scale < 1 and (grads := [weight.grad for weight in part.get_parameters()]):
                torch._foreach_mul_(grads, scale)
        self.megatron.step_with_ready_grads()
        self._gather_weights()

    def _gather_weights(self) -> None:
        if not _has_no_replica(self._runtime):
            with self._runtime.timer.phase(COMMUNICATION):
                self._model.start_param_sync(force_sync=True)

    def averages(self) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's moving averages, and the weights that they follow."""
        states = [item for part in self._parts for item in part.optimizer.state.items()]
        return [state["ema"] for _, state in states], [weight for weight, _ in states]

    def state_pieces(self) -> Iterator[StatePiece]:
        for part in self._parts:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                weight = part.optimizer.param_groups[group]["params"][place]
                state, owned = part.optimizer.state[weight], part._get_model_param_range_map(parameter)["param"]
                flats = [weight.detach(), *(state[name] for name in ("exp_avg", "exp_avg_sq", "ema") if name in state)]
                for piece in self._layout[parameter]:
                    for box in piece.within(owned.start, owned.end):
                        yield StatePiece(box, *(box.view(flat, owned.start) for flat in flats))

    @torch.no_grad()
    def continue_from(self, step: int) -> None:
        """After `state_pieces` have been overwritten: sets Adam's clock and hands the weights to the model."""
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(step)
            part._copy_main_params_to_model_params()
        self._gather_weights()
