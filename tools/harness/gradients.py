"""For comparing a kernel with its reference in both passes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`output`, then each input's gradient under a fixed random upstream one."""
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad(output, inputs, upstream.to(output))
