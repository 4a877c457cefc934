"""AdamW's update in one pass over memory: clip, moments, weights, the model's copy, and zeroing the gradient.

State in bf16 is rounded stochastically, so that an update smaller than bf16's spacing still counts on average. The
noise is a hash of the step and of each value's place in its source tensor. It is therefore the same after a
resumption, under every layout, and on ranks that hold copies of one tensor.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from bridge.nn.compiling import INDUCTOR_OPTIONS, are_kernels_compiled
from bridge.nn.kernel_checks import is_allowed, require_agreement, small_inputs, trying
from bridge.nn.pieces import Piece, whole
from bridge.nn.segments import send

_LOW_32_BITS = 0xFFFFFFFF
_LOW_16_BITS = 0xFFFF
# Without a compiler every intermediate value is a tensor, so the work is done in parts of this many values.
_EAGER_VALUES = {"cpu": 1 << 18, "cuda": 1 << 24}
# A longer part would need another kernel for its 64-bit indexes, and tuning a kernel copies all that it writes to.
_COMPILED_VALUES = 1 << 28
_KERNEL = "the compiled AdamW"
_REMEDY = "model.plain_kernels=optimizer"
# Both forms draw the same noise, so only the odd value is rounded the other way.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class AdamStep:
    number: int
    """From 1."""
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
    gradient_scale: float
    """Below 1 if the gradient is clipped."""


class AdamState(NamedTuple):
    """Tensors of one shape."""

    weight: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class NoiseGrid(NamedTuple):
    """Consecutive values of a flat state, as rows that are each consecutive in a source tensor too."""

    start: int
    width: int
    row_places: Tensor
    """[rows, 1]: where each row starts in its source tensor, plus a hash of that tensor's name."""


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


def _row_places(piece: Piece) -> Tensor:
    places = torch.tensor(_hash(piece.name))
    for axis, corner in enumerate(piece.offset):
        is_last = axis == len(piece.shape) - 1
        indexes = corner + torch.arange(1 if is_last else piece.shape[axis])
        places = places[..., None] + indexes * math.prod(piece.full_shape[axis + 1 :])
    return places.view(-1, 1)


def noise_grids(pieces: Sequence[Piece], origin: int, device: torch.device) -> list[NoiseGrid]:
    """For a state that holds these pieces end to end, from place `origin` of their parameter."""
    grids = []
    in_order = sorted(pieces, key=lambda piece: piece.start)
    for width, run in groupby(in_order, key=lambda piece: math.prod(piece.shape[-1:])):
        boxes = list(run)
        row_places = torch.cat([_row_places(box) for box in boxes])
        grids.append(NoiseGrid(boxes[0].start - origin, width, row_places.to(device)))
    return grids


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit integer hash. It computes in int64, where its products cannot overflow."""
    x = x & _LOW_32_BITS
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return x ^ (x >> 15)


def round_stochastically(x: Tensor, noise: Tensor) -> Tensor:
    """To one of the two nearest bf16 values, with a mean of `x`. bf16 is the upper half of fp32's bits."""
    bits = x.view(torch.int32) + (noise & _LOW_16_BITS).to(torch.int32)
    rounded = (bits & ~_LOW_16_BITS).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)  # noise could carry a NaN's bits over into zero


@functools.lru_cache(maxsize=16)
def _step_tensors(step: AdamStep, device: torch.device) -> tuple[Tensor, Tensor]:
    """The coefficients and the noise's key. They are tensors, so that no step needs kernels of its own."""
    beta1, beta2 = step.betas
    coefficients = [
        step.gradient_scale,
        1 - beta1,
        1 - beta2,
        1 - step.lr * step.weight_decay,
        step.lr / (1 - beta1**step.number),
        1 / math.sqrt(1 - beta2**step.number),
        step.eps,
    ]
    key = _hash(f"rounding/{step.number}")
    return send(torch.tensor(coefficients), device), send(torch.tensor([key]), device)


def _next_values(state: AdamState, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gradient_scale, first_rate, second_rate, decay, step_size, second_correction, eps = coefficients.unbind()
    gradient = state.gradient * gradient_scale
    exp_avg = state.exp_avg.float()
    exp_avg = exp_avg + first_rate * (gradient - exp_avg)
    exp_avg_sq = state.exp_avg_sq.float()
    exp_avg_sq = exp_avg_sq + second_rate * (gradient * gradient - exp_avg_sq)
    denominator = exp_avg_sq.sqrt() * second_correction + eps
    weight = state.weight.float() * decay - step_size * exp_avg / denominator
    return weight, exp_avg, exp_avg_sq


def _exact_pass(state: AdamState, model_weight: Tensor | None, coefficients: Tensor) -> None:
    weight, exp_avg, exp_avg_sq = _next_values(state, coefficients)
    state.weight.copy_(weight)
    state.exp_avg.copy_(exp_avg)
    state.exp_avg_sq.copy_(exp_avg_sq)
    if model_weight is not None:
        model_weight.copy_(weight)
    state.gradient.zero_()


def _rounding_pass(state: AdamState, row_places: Tensor, coefficients: Tensor, key: Tensor) -> None:
    weight, exp_avg, exp_avg_sq = _next_values(state, coefficients)
    columns = torch.arange(weight.shape[1], device=weight.device)
    noise = _scramble(row_places + columns + key)
    more_noise = _scramble(noise + key)
    state.weight.copy_(round_stochastically(weight, noise))
    state.exp_avg.copy_(round_stochastically(exp_avg, more_noise))
    state.exp_avg_sq.copy_(round_stochastically(exp_avg_sq, more_noise >> 16))
    state.gradient.zero_()


@functools.cache
def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    return torch.compile(function, dynamic=False, options=INDUCTOR_OPTIONS)


def _of_any_size(tensor: Tensor) -> Tensor:
    """The same memory, for which one kernel serves whatever its size."""
    alias = tensor.detach()
    torch._dynamo.maybe_mark_dynamic(alias, list(range(alias.ndim)))
    return alias


def _update_compiled(state: AdamState, model_weight: Tensor | None, step: AdamStep) -> None:
    coefficients, _ = _step_tensors(step, state.weight.device)
    for start in range(0, len(state.weight), _COMPILED_VALUES):
        part = slice(start, start + _COMPILED_VALUES)
        copy = None if model_weight is None else _of_any_size(model_weight[part])
        _compiled(_exact_pass)(AdamState(*(_of_any_size(tensor[part]) for tensor in state)), copy, coefficients)


def _update_plainly(state: AdamState, model_weight: Tensor | None, step: AdamStep) -> None:
    device = state.weight.device
    adamw(
        [state.weight],
        [state.gradient],
        [state.exp_avg],
        [state.exp_avg_sq],
        max_exp_avg_sqs=[],
        state_steps=[torch.full((), step.number - 1.0, device=device)],
        fused=True,
        grad_scale=torch.full((), 1 / step.gradient_scale, device=device) if step.gradient_scale < 1 else None,
        amsgrad=False,
        beta1=step.betas[0],
        beta2=step.betas[1],
        lr=step.lr,
        weight_decay=step.weight_decay,
        eps=step.eps,
        maximize=False,
    )
    if model_weight is not None:
        model_weight.copy_(state.weight)
    state.gradient.zero_()


def _rows_of(state: AdamState, grid: NoiseGrid) -> AdamState:
    stop = grid.start + len(grid.row_places) * grid.width
    return AdamState(*(tensor[grid.start : stop].view(-1, grid.width) for tensor in state))


def _in_parts(grid: NoiseGrid, values: int) -> Iterator[NoiseGrid]:
    rows = max(values // grid.width, 1)
    for first in range(0, len(grid.row_places), rows):
        yield NoiseGrid(grid.start + first * grid.width, grid.width, grid.row_places[first : first + rows])


def _round_compiled(state: AdamState, grid: NoiseGrid, step: AdamStep) -> None:
    for part in _in_parts(grid, _COMPILED_VALUES):
        rows = AdamState(*map(_of_any_size, _rows_of(state, part)))
        _compiled(_rounding_pass)(rows, _of_any_size(part.row_places), *_step_tensors(step, state.weight.device))


def _round_plainly(state: AdamState, grid: NoiseGrid, step: AdamStep) -> None:
    device = state.weight.device
    for part in _in_parts(grid, _EAGER_VALUES[device.type]):
        _rounding_pass(_rows_of(state, part), part.row_places, *_step_tensors(step, device))


def _trial(device: torch.device, dtype: torch.dtype, is_compiled: bool) -> list[Tensor]:
    """What one update makes of a small state. The weights are given as their change, which is what may be wrong."""
    shape = (48, 80)
    weight, gradient, exp_avg, root = small_inputs(device, dtype, *[[math.prod(shape)]] * 4)
    state = AdamState(weight.clone(), gradient.float().clone(), exp_avg, root.square() + 1)
    step = AdamStep(number=3, lr=0.5, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-8, gradient_scale=0.5)
    copy = weight.bfloat16()
    if dtype == torch.float32:
        update = _update_compiled if is_compiled else _update_plainly
        update(state, copy, step)
    else:
        (grid,) = noise_grids([whole("trial", shape)], 0, device)
        round_grid = _round_compiled if is_compiled else _round_plainly
        round_grid(state, grid, step)
    return [state.weight.float() - weight.float(), state.exp_avg, state.exp_avg_sq, copy, state.gradient + 1]


@functools.cache
def check_update(device: torch.device, dtype: torch.dtype) -> None:
    """Compares the compiled update of a state of this type with the plain one."""
    with trying(_KERNEL, _REMEDY):
        fast = _trial(device, dtype, is_compiled=True)
    plain = _trial(device, dtype, is_compiled=False)
    require_agreement(_KERNEL, fast, plain, _REMEDY, _TOLERANCE)


def _is_compiled(state: AdamState) -> bool:
    is_compiled = are_kernels_compiled() and is_allowed("optimizer")
    if is_compiled and state.weight.is_cuda:
        check_update(state.weight.device, state.exp_avg.dtype)
    return is_compiled


def update_exactly(state: AdamState, model_weight: Tensor | None, step: AdamStep) -> None:
    """Updates a flat fp32 state, copies its weights to `model_weight`, and zeroes its gradient."""
    update = _update_compiled if _is_compiled(state) else _update_plainly
    update(state, model_weight, step)


def update_rounding(state: AdamState, grids: Sequence[NoiseGrid], step: AdamStep) -> None:
    """Updates a flat state whose weights and moments are bf16 values, and zeroes its gradient."""
    round_grid = _round_compiled if _is_compiled(state) else _round_plainly
    for grid in grids:
        round_grid(state, grid, step)
