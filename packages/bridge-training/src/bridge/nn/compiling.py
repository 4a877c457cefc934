"""`torch.compile` for small elementwise functions, once for all pack lengths."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# The compiler tunes for this token count instead of the first it meets, so a resumed run gets the same kernels.
_TYPICAL_TOKENS = 2048
_enabled = False


@contextmanager
def compiled_kernels(enabled: bool) -> Iterator[None]:
    global _enabled
    previous, _enabled = _enabled, enabled
    try:
        yield
    finally:
        _enabled = previous


def fused[**P, R](token_arguments: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function whose first `token_arguments` tensors have tokens as their first axis."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            per_token: tuple[Any, ...] = args[:token_arguments]
            # Sizes 0 and 1 would each get kernels of their own.
            if not _enabled or len(per_token[0]) < 2:
                return function(*args, **kwargs)
            for tensor in per_token:
                torch._dynamo.mark_dynamic(tensor, 0, hint_override=_TYPICAL_TOKENS)
            return compiled()(*args, **kwargs)

        return run

    return decorate
