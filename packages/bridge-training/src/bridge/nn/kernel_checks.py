"""Guards against a fast kernel that is wrong on some GPU or in some version of a library.

Each is compared with its plain form once, on a small input, before it changes any weight. `model.plain_kernels` names
those that a run should do without.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from bridge.errors import ConfigError

type KernelName = Literal["attention", "cudnn", "linear", "experts", "scan", "optimizer"]

BF16_TOLERANCE = 0.03
"""Rounding to bf16 a few times gives about a fifth of this."""

_plain: tuple[str, ...] = ()


@contextmanager
def plain_kernels(names: Collection[KernelName]) -> Iterator[None]:
    """Inside, these kernels are replaced by their plain forms."""
    global _plain
    previous = _plain
    _plain = tuple(names)
    try:
        yield
    finally:
        _plain = previous


def is_allowed(name: KernelName) -> bool:
    """Whether the run may use the fast form of a kernel."""
    return name not in _plain


def small_inputs(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    """Normal random tensors, drawn without touching the run's generators."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


@contextmanager
def trying(kernel: str, remedy: str) -> Iterator[None]:
    """Surrounds a kernel's first call. If its library refuses it, the user learns which setting turns it off."""
    try:
        yield
    except (ConfigError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # torch, cuDNN and Triton each have their own kinds
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(f"On this device, {kernel} fails: {reason} Set {remedy} to run without it.") from None


def require_agreement(
    kernel: str, fast: Sequence[Tensor], plain: Sequence[Tensor], remedy: str, tolerance: float = BF16_TOLERANCE
) -> None:
    """Stops the run unless each fast result is within `tolerance` of its plain one, as a share of that one's norm.

    `remedy` is the setting that turns the kernel off, such as `model.plain_kernels=attention`.
    """
    for actual, expected in zip(fast, plain, strict=True):
        difference = (actual.float() - expected.float()).norm()
        error = float(difference / expected.float().norm())
        if not error <= tolerance:  # NaN fails too
            raise ConfigError(
                f"On this device, {kernel} differs from its plain form by {error:.1%}, so it would train the model "
                f"wrongly. Set {remedy} to run without it."
            )
