"""Calls any module on a collator's batch, and finds the loss and the logits in what it returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from bridge.builders.engine.held import inner_model
from bridge.builders.errors import OumiConfigError

type ComputeLoss = Callable[..., Tensor]
"""transformers' `compute_loss_func(outputs, labels, num_items_in_batch)`."""


class Output(NamedTuple):
    loss: Tensor | None
    logits: Tensor | None
    labels: Tensor | None


def _placed(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    weight = max(model.parameters(), key=torch.numel)  # adapters and norms may be wider
    placed = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            follows_weights = value.is_floating_point() and weight.is_floating_point()
            placed[name] = value.to(weight.device, weight.dtype if follows_weights else value.dtype)
    return placed


def _is_one_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _loss_and_logits(output: Any, was_given_labels: bool) -> tuple[Any, Any]:
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits")
    members = output if isinstance(output, tuple) else (output,)
    if was_given_labels or members[0].ndim == 0:
        return members[0], members[1] if len(members) > 1 else None
    return None, members[0]


def call_model(
    model: nn.Module, inputs: Mapping[str, Any], compute_loss: ComputeLoss | None = None, label_count: int = 0
) -> Output:
    """`compute_loss` replaces the model's own loss, and gets `label_count` to divide by."""
    inputs = _placed(model, inputs)
    labels = inputs.pop("labels", None) if compute_loss else inputs.get("labels")
    inner = inner_model(model)
    if isinstance(inner, GenerationMixin) and getattr(inner.config, "use_cache", False):  # type: ignore[attr-defined]
        inputs.setdefault("use_cache", False)  # a cache would join packed samples
    output = model(**inputs)
    loss, logits = _loss_and_logits(output, "labels" in inputs)
    if compute_loss and (labels is not None or model.training):
        device = next(model.parameters()).device
        loss = compute_loss(output, labels, num_items_in_batch=torch.tensor(label_count, device=device))
        if not _is_one_number(loss):
            given = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise OumiConfigError(f"compute_loss_func should return a tensor of one number, and returned {given}.")
    return Output(loss.reshape(()) if _is_one_number(loss) else None, logits, labels)
