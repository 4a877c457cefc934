"""Products in FP8 with torch alone.

Each token and each channel has a scale of its own, so a token's result does not depend on what it is packed with. The
weight's gradient sums over tokens and could have no such scale. It stays in the model's precision.
"""

import torch
from torch import Tensor, nn

from bridge.nn.compiling import fused

ALIGNMENT = 16
"""What both sizes of a weight must divide by on a GPU."""
_FORMAT = torch.float8_e4m3fn
_SMALLEST_SCALE = 1e-30

type Quantised = tuple[Tensor, Tensor]
"""Values [rows, columns] in FP8, and fp32 scales [rows, 1]."""


@fused(token_arguments=1)
def quantise_rows(x: Tensor) -> Quantised:
    largest = torch.finfo(_FORMAT).max
    wide = x.float()
    scales = (wide.abs().amax(-1, keepdim=True) / largest).clamp(min=_SMALLEST_SCALE)
    return (wide / scales).clamp(-largest, largest).to(_FORMAT), scales


def emulated_product(left: Quantised, right: Quantised) -> Tensor:
    """The definition of `left @ right.T` in FP8, for a processor that has no such instructions."""
    left_values, left_scales = left
    right_values, right_scales = right
    return left_values.float() @ right_values.float().T * left_scales * right_scales.T


def native_product(left: Quantised, right: Quantised) -> Tensor:
    left_values, left_scales = left
    right_values, right_scales = right
    # With a scale for each row, the kernel gives bf16 only.
    return torch._scaled_mm(left_values, right_values.T, left_scales, right_scales.T, out_dtype=torch.bfloat16)


def _held_side(codes: Tensor, scales: Tensor, is_backward: bool, width: int) -> Quantised:
    """The weight of an `Fp8Weight`, or for the backward pass its transpose."""
    values = codes.select(0, int(is_backward)).view(width, -1)
    first_scale = len(scales) - width if is_backward else 0
    return values, scales.narrow(0, first_scale, width)


def product_with(x: Tensor, weight: Tensor, scales: Tensor | None, is_backward: bool, width: int) -> Tensor:
    """[tokens, width]: `x @ weight.T`, or in the backward pass `x @ weight`. With `scales`, those of an `Fp8Weight`."""
    if scales is None:
        right = quantise_rows((weight.T if is_backward else weight).contiguous())
    else:
        right = _held_side(weight, scales, is_backward, width)
    multiply = native_product if x.is_cuda and len(x) else emulated_product
    return multiply(quantise_rows(x.contiguous()), right).to(x.dtype)


class Fp8Weight(nn.Module):
    """A frozen weight and its transpose, each quantised by rows. Together they take the room of the bf16 weight."""

    codes: Tensor
    """[2, outputs * inputs]."""
    scales: Tensor
    """[outputs + inputs, 1]."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.outputs = len(weight)
        self.dtype = weight.dtype
        sides = [quantise_rows(side.detach().contiguous()) for side in (weight, weight.T)]
        self.register_buffer("codes", torch.stack([values.flatten() for values, _ in sides]), persistent=False)
        self.register_buffer("scales", torch.cat([scales for _, scales in sides]), persistent=False)

    def restored(self) -> Tensor:
        values, scales = _held_side(self.codes, self.scales, False, self.outputs)
        return (values.float() * scales).to(self.dtype)
