"""torch optimizers, for a loop of one's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from bridge.builders.configs import TrainingParams
from bridge.builders.errors import OumiConfigError, require_package

ADAMW_NAMES = ("adamw", "adamw_torch", "adamw_torch_fused")
BITSANDBYTES_NAMES = ("adamw_8bit", "paged_adamw_8bit", "paged_adamw", "paged_adamw_32bit")

type Groups = list[dict[str, Any]]


def _adam(kind: Callable[..., Any], groups: Groups, config: TrainingParams, **options: Any) -> torch.optim.Optimizer:
    betas = config.adam_beta1, config.adam_beta2
    return kind(groups, config.learning_rate, betas, config.adam_epsilon, config.weight_decay, **options)


def _torch_adam(kind: Callable[..., Any], groups: Groups, config: TrainingParams) -> torch.optim.Optimizer:
    on_gpu = all(parameter.is_cuda for group in groups for parameter in group["params"])
    return _adam(kind, groups, config, fused=on_gpu or None)


def _sgd(groups: Groups, config: TrainingParams) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, config.learning_rate, config.sgd_momentum)


def _adafactor(groups: Groups, config: TrainingParams) -> torch.optim.Optimizer:
    from transformers.optimization import Adafactor

    return Adafactor(groups, config.learning_rate, relative_step=False, scale_parameter=False)


def _bitsandbytes(name: str, groups: Groups, config: TrainingParams) -> torch.optim.Optimizer:
    require_package("bitsandbytes", "bitsandbytes", f"training.optimizer={name}", "use adamw_torch")
    import bitsandbytes

    bits = 8 if name.endswith("8bit") else 32
    return _adam(bitsandbytes.optim.AdamW, groups, config, optim_bits=bits, is_paged=name.startswith("paged"))


_BUILDERS: dict[str, Callable[[Groups, TrainingParams], torch.optim.Optimizer]] = {
    "adam": partial(_torch_adam, torch.optim.Adam),
    **dict.fromkeys(ADAMW_NAMES, partial(_torch_adam, torch.optim.AdamW)),
    "sgd": _sgd,
    "adafactor": _adafactor,
    **{name: partial(_bitsandbytes, name) for name in BITSANDBYTES_NAMES},
}


def optimizer_name(config: TrainingParams) -> str:
    name = config.optimizer.lower()
    if name not in _BUILDERS:
        raise OumiConfigError(f"training.optimizer is {config.optimizer!r}. Choose from: {', '.join(_BUILDERS)}.")
    return name


def build_optimizer(model: nn.Module, config: TrainingParams) -> torch.optim.Optimizer:
    """Over the trainable parameters. Biases and norms of every kind form a second group, without decay."""
    build = _BUILDERS[optimizer_name(config)]
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.LayerNorm)
            (spared if parameter.ndim < 2 or is_norm or "bias" in name else decayed).append(parameter)
    if not decayed + spared:
        raise OumiConfigError("The model has no trainable parameter. Freeze less of it, or add an adapter.")
    groups = [{"params": decayed, "weight_decay": config.weight_decay}, {"params": spared, "weight_decay": 0.0}]
    return build(groups, config)
