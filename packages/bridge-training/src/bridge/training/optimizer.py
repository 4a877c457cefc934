"""AdamW whose state is divided among the data-parallel ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bridge.nn.adam import AdamState, AdamStep, NoiseGrid, noise_grids, update_exactly, update_rounding
from bridge.nn.layers import mark
from bridge.nn.pieces import Layout, Piece
from bridge.nn.sharded import held_part
from bridge.training.config import OptimizerConfig
from bridge.training.data_parallel import DataParallelModel, OwnShare
from bridge.training.runtime.distributed import Runtime

# torch's CPU norm adds naively, and is off in the third digit for an embedding's worth of values.
_CPU_NORM_CHUNK = 1 << 16
_AVERAGING_CHUNK = 1 << 24


@dataclass
class StatePiece:
    """Views into the optimizer's own tensors: writing to them changes its state."""

    piece: Piece
    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    ema: Tensor | None = None


class _Treatment(NamedTuple):
    """How a parameter is updated."""

    weight_decay: float
    lr_scale: float
    is_rounded: bool
    is_copy: bool
    """Another tensor- or pipeline-parallel rank counts its gradient in the norm."""


@dataclass
class _Span:
    """Neighbouring parameters, or parts of them, that are treated alike and so updated together."""

    treatment: _Treatment
    state: AdamState
    model_weight: Tensor | None
    """Set where the state has an fp32 master of its own."""
    ema: Tensor | None
    pieces: list[tuple[Piece, int]] = field(default_factory=list)
    """Each with the place in its parameter at which the span begins."""
    grids: list[NoiseGrid] = field(default_factory=list)


def _with_padding(pieces: list[Piece], size: int) -> list[Piece]:
    """A parameter may be longer than its pieces, as a padded vocabulary is."""
    covered = max((piece.stop for piece in pieces), default=0)
    padding = (size - covered,)
    return [*pieces, Piece("padding", padding, (0,), padding, start=covered)]


class Optimizer:
    """Each data-parallel rank holds the weights and moments of its share of the parameters.

    A parameter with an `lr_scale` attribute learns at that multiple of the learning rate. Under
    `optimizer.state=bf16`, the few parameters that a bf16 model keeps in fp32 keep an fp32 state too.
    """

    def __init__(
        self, model: DataParallelModel, layout: Layout, config: OptimizerConfig, runtime: Runtime, ema: bool
    ) -> None:
        self._model = model
        self._layout = layout
        self._config = config
        self._runtime = runtime
        self._has_ema = ema
        self._step = 0
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._spans: list[_Span] = []
        for share in model.own_shares():
            for treatment, alike in groupby(share.starts, key=lambda p: self._treatment(p, names[p])):
                self._spans.append(self._new_span(share, list(alike), treatment))

    def _treatment(self, parameter: nn.Parameter, name: str) -> _Treatment:
        is_spared = parameter.ndim == 1 or name.endswith(".bias")
        return _Treatment(
            weight_decay=0.0 if is_spared else self._config.weight_decay,
            lr_scale=getattr(parameter, "lr_scale", 1.0),
            is_rounded=self._config.state == "bf16" and parameter.dtype == self._runtime.dtype,
            is_copy=any(piece.is_copy for piece in self._layout[parameter]),
        )

    def _new_span(self, share: OwnShare, parameters: list[nn.Parameter], treatment: _Treatment) -> _Span:
        first = max(share.starts[parameters[0]], 0)
        stop = share.starts[parameters[-1]] + held_part(parameters[-1]).numel()
        model_weight = share.weights[first:stop]
        has_master = model_weight.dtype != torch.float32 and not treatment.is_rounded
        weight = model_weight.float() if has_master else model_weight
        exp_avg = torch.zeros_like(weight, dtype=torch.bfloat16 if treatment.is_rounded else torch.float32)
        state = AdamState(weight, share.gradients[first:stop], exp_avg, torch.zeros_like(exp_avg))
        # The average stays in fp32, since it moves by far less than the weights do.
        ema = weight.to(torch.float32, copy=True) if self._has_ema else None
        span = _Span(treatment, state, model_weight if has_master else None, ema)

        for parameter in parameters:
            origin = first - share.starts[parameter]
            end = origin + len(weight)
            size = held_part(parameter).numel()
            pieces = self._layout[parameter]
            span.pieces += [(box, origin) for piece in pieces for box in piece.within(origin, end)]
            if treatment.is_rounded:
                boxes = [box for piece in _with_padding(pieces, size) for box in piece.within(origin, end)]
                span.grids += noise_grids(boxes, origin, weight.device)
            if has_master:
                mark(parameter, main_param=weight[max(-origin, 0) : size - origin])  # as Megatron's optimizers do
        return span

    def zero_grad(self) -> None:
        self._model.zero_grad_buffer()

    def grad_norm(self) -> Tensor:
        """Of the whole model's reduced gradient."""
        gradients = [span.state.gradient for span in self._spans if not span.treatment.is_copy]
        if self._runtime.device.type == "cpu":
            gradients = [chunk for gradient in gradients for chunk in gradient.split(_CPU_NORM_CHUNK)]
        norms = torch._foreach_norm(gradients or [torch.zeros(1, device=self._runtime.device)])
        total = torch.stack(norms).double().square().sum()
        dist.all_reduce(total)
        return total.sqrt()

    def update(self, lr: float, grad_norm: float) -> None:
        """Clips the gradient, takes a step, and zeroes the gradient."""
        config = self._config
        gradient_scale = min(config.clip / (grad_norm + 1e-6), 1.0) if config.clip else 1.0
        self._step += 1
        self._model.wait_for_weights()  # of any block that this rank's rows left out
        for span in self._spans:
            own_lr = lr * span.treatment.lr_scale
            step = AdamStep(self._step, own_lr, span.treatment.weight_decay, config.betas, config.eps, gradient_scale)
            if span.treatment.is_rounded:
                update_rounding(span.state, span.grids, step)
            else:
                update_exactly(span.state, span.model_weight, step)
        self._model.note_zeroed_shares()
        self._model.gather_weights()

    def update_average(self, decay: float) -> None:
        """Moves this rank's moving averages towards the weights."""
        for span in self._spans:
            assert span.ema is not None
            weights = span.state.weight.split(_AVERAGING_CHUNK)
            for average, weight in zip(span.ema.split(_AVERAGING_CHUNK), weights, strict=True):
                average.lerp_(weight.float(), 1 - decay)

    def state_pieces(self) -> Iterator[StatePiece]:
        for span in self._spans:
            tensors = [span.state.weight, span.state.exp_avg, span.state.exp_avg_sq]
            if span.ema is not None:
                tensors.append(span.ema)
            for box, origin in span.pieces:
                yield StatePiece(box, *(box.view(tensor, origin) for tensor in tensors))

    def continue_from(self, step: int) -> None:
        """After `state_pieces` have been overwritten: sets Adam's clock and hands the weights to the model."""
        self._step = step
        for span in self._spans:
            if span.model_weight is not None:
                span.model_weight.copy_(span.state.weight)
        self._model.gather_weights()
        self._model.wait_for_weights()
