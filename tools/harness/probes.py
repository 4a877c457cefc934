"""Looks inside a run."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from bridge.data.encoder import Sequence
from bridge.models.language.pack import collate
from bridge.training.callbacks import Callback
from bridge.training.config import ConfigContainer
from bridge.training.state import GlobalState
from bridge.training.train import train


class _SeenError(Exception):
    pass


class _Logits(Callback):
    def __init__(self, sequences: list[list[int]]) -> None:
        self.sequences = [Sequence(np.array(ids, np.int32), np.zeros(len(ids), bool)) for ids in sequences]

    @torch.no_grad()
    def on_train_start(self, state: GlobalState) -> None:
        decoder = state.model[0].module
        hidden = []
        decoder.decoder.final_norm.register_forward_hook(lambda module, inputs, output: hidden.append(output))
        decoder(collate(self.sequences, [0.0] * len(self.sequences)).to(state.runtime.device))
        head = decoder.output_layer.weight
        if head is None:
            head = decoder.shared_embedding_or_output_weight()
        self.logits = hidden[0][:, 0] @ head.T
        raise _SeenError


def logits_in_bridge(config: ConfigContainer, sequences: list[list[int]]) -> Tensor:
    """Of the packed sequences, from the model as `config` would start or resume it. Trains nothing."""
    probe = _Logits(sequences)
    with contextlib.suppress(_SeenError):
        train(config, [probe])
    return probe.logits


@torch.no_grad()
def logits_in_transformers(model: torch.nn.Module, sequences: list[list[int]]) -> Tensor:
    device = next(model.parameters()).device
    return torch.cat(
        [model(input_ids=torch.tensor([ids], device=device), use_cache=False).logits[0] for ids in sequences]
    )


class ScriptedScore(Callback):
    """Adds a validation metric with a given value at each step, on rank 0 alone."""

    def __init__(self, scores: list[float]) -> None:
        self._scores = scores

    def on_step_end(self, state: GlobalState) -> None:
        if "val_loss" in state.metrics and state.runtime.is_main:
            state.metrics["val_score"] = self._scores[state.step - 1]
