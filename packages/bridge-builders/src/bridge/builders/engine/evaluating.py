"""Runs a script's own model over rows without training it, for `Trainer.evaluate` and `Trainer.predict`.

No other rank is involved, so a script may do this on one rank, and a callback may do it in the middle of a run.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput

from bridge.builders.engine.calling import call_model
from bridge.builders.engine.events import joined, metrics_of
from bridge.builders.errors import OumiConfigError

if TYPE_CHECKING:
    from bridge.builders.engine.collated_task import CollatedTask
    from bridge.builders.engine.scripted import Script


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def evaluate(task: CollatedTask, script: Script, prefix: str, keep_logits: bool) -> PredictionOutput:
    """Over the task's training rows, in order. The loss is the mean over all their labels, as a validation's is."""
    started = time.perf_counter()
    keep_logits = keep_logits or script.compute_metrics is not None
    loss_sum = 0.0
    label_count = 0
    logits: list[Tensor] = []
    labels: list[Tensor] = []
    with _evaluating(script.model):
        for batch in task.batches_in_order(task.parts.train, script.args.per_device_eval_batch_size):
            output = call_model(script.model, batch.inputs, script.compute_loss, batch.labels)
            if output.loss is not None and batch.labels:
                loss_sum += output.loss.item() * batch.labels
                label_count += batch.labels
            if not keep_logits:
                continue
            if output.logits is None:
                raise OumiConfigError(f"{type(script.model).__name__} gave no logits. Return them under `logits`.")
            kept = output.logits.float()
            if script.reduce_logits:
                kept = script.reduce_logits(kept, output.labels)
            logits.append(kept.cpu())
            if output.labels is not None:
                labels.append(output.labels.cpu())

    predictions = joined(logits) if logits else None
    label_ids = joined(labels) if labels else None
    metrics: dict[str, Any] = {"loss": loss_sum / label_count} if label_count else {}
    if script.compute_metrics and predictions is not None and label_ids is not None:
        metrics |= metrics_of(script.compute_metrics, EvalPrediction(predictions, label_ids))
    seconds = time.perf_counter() - started
    metrics |= {"runtime": seconds, "samples_per_second": task.rows_per_epoch / seconds}
    named = {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in metrics.items()}
    return PredictionOutput(predictions, label_ids, named)  # type: ignore[arg-type]
