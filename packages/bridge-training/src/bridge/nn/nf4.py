"""Frozen weights in bitsandbytes' NF4: a 4-bit code for each value, and a scale for each block of 64.

A weight is restored for one product and then dropped, in the backward pass too.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bridge.errors import ConfigError
from bridge.nn.pieces import Shape

BLOCK = 64


def bitsandbytes_functions() -> Any:
    try:
        from bitsandbytes import functional
    except ModuleNotFoundError:
        raise ConfigError("4-bit weights need bitsandbytes: pip install 'bridge-training[quantize]'") from None
    return functional


def bytes_per_value(scale_bytes: int) -> float:
    return 0.5 + scale_bytes / BLOCK


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The flattened codes, two to a byte, and the scales.

    A scale is its block's largest magnitude, so the weight's own type holds it exactly.
    """
    codes, state = bitsandbytes_functions().quantize_4bit(weight.reshape(-1, BLOCK), blocksize=BLOCK, quant_type="nf4")
    return codes.view(-1), state.absmax.to(weight.dtype)


def restore(codes: Tensor, scales: Tensor, shape: Shape) -> Tensor:
    blocks = (len(scales), BLOCK)
    as_bytes = codes.to(torch.uint8)[:, None]  # older versions of torch gather shards in the type of the others
    values: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        as_bytes, scales.float(), BLOCK, "nf4", blocks, scales.dtype
    )
    return values.view(shape)


def rounded(weight: Tensor) -> Tensor:
    """What a model computes with in place of `weight`."""
    return restore(*quantise(weight), tuple(weight.shape))


# An operator, since the compiler would otherwise keep the restored weight for the backward pass.
@torch.library.custom_op("bridge::nf4_product", mutates_args=())
def _product(x: Tensor, codes: Tensor, scales: Tensor, is_backward: bool) -> Tensor:
    width = x.shape[-1]
    weight = restore(codes, scales, (width, -1)) if is_backward else restore(codes, scales, (-1, width)).T
    return (x @ weight).contiguous()


@_product.register_fake
def _product_shape(x: Tensor, codes: Tensor, scales: Tensor, is_backward: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], scales.numel() * BLOCK // x.shape[-1])


def _keep_weight(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    _, codes, scales, ctx.is_backward = inputs
    ctx.save_for_backward(codes, scales)


def _product_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    return _product(grad, codes, scales, not ctx.is_backward), None, None, None


_product.register_autograd(_product_gradient, setup_context=_keep_weight)


class Nf4Weight(nn.Module):
    def __init__(self, weight: Tensor, names: Iterable[str]) -> None:
        """`names` are those of the source's tensors that `weight` holds."""
        super().__init__()
        assert math.prod(weight.shape) % BLOCK == 0
        self.shape = tuple(weight.shape)
        self.names = set(names)
        codes, scales = quantise(weight.detach())
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)

    def restored(self) -> Tensor:
        return restore(self.codes, self.scales, self.shape)

    def product(self, x: Tensor) -> Tensor:
        """As `F.linear` with the weight."""
        return _product(x, self.codes, self.scales, False)
