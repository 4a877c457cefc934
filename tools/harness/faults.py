"""Faults to plant in a run. They live here so that worker ranks can import them."""

from dataclasses import dataclass
from typing import Any

import torch

from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


@dataclass
class NanInBackward(Callback):
    """From step 2, one MLP's first layer computes the same output, with a gradient that is NaN."""

    layer: int
    rank: int

    def on_step_end(self, state: GlobalState) -> None:
        def spoil(module: Any, inputs: Any, output: Any) -> Any:
            return output[0] + (output[0] * 0).sqrt(), None

        for layer in state.model[0].module.decoder.layers:
            if (layer.layer_number - 1, state.runtime.rank, state.step) == (self.layer, self.rank, 1):
                layer.mlp.linear_fc1.register_forward_hook(spoil)


def with_nan(tensor: torch.Tensor) -> torch.Tensor:
    """In its last value, which the last tensor-parallel rank holds."""
    spoiled = tensor.clone()
    spoiled.view(-1)[-1] = torch.nan
    return spoiled
