"""Keeps a script's model up to date for its callbacks, while the run trains a copy of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bridge.nn.pieces import Shape

if TYPE_CHECKING:
    from bridge.training.checkpoint.reader import Checkpoint
    from bridge.training.optimizer import StatePiece
    from bridge.training.state import GlobalState


class LiveWeights:
    """The optimizer's fp32 weights, read as a checkpoint's are. All ranks must ask for the same ones in turn."""

    def __init__(self, state: GlobalState) -> None:
        self._runtime = state.runtime
        self.data_state = state.task.data_state(state.step)
        self._held: dict[str, list[StatePiece]] = defaultdict(list)
        for held in state.optimizer.state_pieces():
            if not held.piece.is_copy:
                self._held[held.piece.name].append(held)
        own = {name: pieces[0].piece.full_shape for name, pieces in self._held.items()}
        self.weights: dict[str, Shape] = {}
        for shapes in state.runtime.gather(own):
            self.weights |= shapes

    def weight(self, name: str) -> Tensor:
        tensor = torch.zeros(self.weights[name], device=self._runtime.device)
        for held in self._held[name]:
            tensor[held.piece.box] = held.weight
        dist.all_reduce(tensor)  # one rank holds each value, and the others add zero
        return tensor.cpu()


class LiveModel:
    def __init__(self, model: nn.Module, take: Callable[[Checkpoint | LiveWeights], None]) -> None:
        """`take` puts weights into `model`."""
        self._model = model
        self._take = take
        self._step = 0
        self._starting_values: list[tuple[Tensor, Tensor]] = []

    def update(self, state: GlobalState, step: int, is_needed: bool) -> None:
        """Every rank calls this at once. If any needs it, all get the weights of `step`: this one, or a saved one."""
        from bridge.training.checkpoint.reader import Checkpoint  # it imports Megatron

        if self._step == step or not state.runtime.any(is_needed):
            return
        if not self._starting_values:
            trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
            self._starting_values = [(tensor, tensor.detach().clone()) for tensor in [*trained, *self._model.buffers()]]
        self._take(LiveWeights(state) if step == state.step else Checkpoint(state.folder.checkpoint(step)))
        self._step = step

    @contextmanager
    def rewinding_on_error(self) -> Iterator[None]:
        """A run resumes only with the model that it started from."""
        try:
            yield
        except BaseException:
            for tensor, values in self._starting_values:
                tensor.data = values.to(tensor.device)
            raise
        finally:
            self._starting_values = []
