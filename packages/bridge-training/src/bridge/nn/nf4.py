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
