"""`torch.compile` for small elementwise functions, with the pack's length left open."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

INDUCTOR_OPTIONS: dict[str, Any] = {
    # Otherwise a short first pack gets single-threaded kernels, and a resumed run may add in another order.
    "cpp.min_chunk_size": 1,
    # Otherwise a norm's backward pass is compiled again when a pack first has more or fewer than 4,096 tokens.
    "triton.mix_order_reduction": False,
}
_enabled = False
_are_blocks_eager = False


@contextmanager
def compiled_kernels(enabled: bool) -> Iterator[None]:
    global _enabled
    previous = _enabled
    _enabled = enabled
    try:
        yield
    finally:
        _enabled = previous


def are_kernels_compiled() -> bool:
    return _enabled


@contextmanager
def eager_blocks() -> Iterator[None]:
    """For generation, whose caches change with every token. Blocks then run as written, and call `fused` kernels."""
    global _are_blocks_eager
    previous = _are_blocks_eager
    _are_blocks_eager = True
    try:
        yield
    finally:
        _are_blocks_eager = previous


def are_blocks_eager() -> bool:
    return _are_blocks_eager


def uncompiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compiled blocks step out of their graph to call this function."""
    return cast(Callable[P, R], torch.compiler.disable(function))


def fused[**P, R](token_arguments: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function whose first `token_arguments` tensors have tokens as their first axis."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled = functools.cache(lambda: torch.compile(function, dynamic=False, options=INDUCTOR_OPTIONS))

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            per_token: tuple[Any, ...] = args[:token_arguments]
            # Inside a compiled block it joins that block's graph. Sizes 0 and 1 would each get kernels of their own.
            if torch.compiler.is_compiling() or not _enabled or len(per_token[0]) < 2:
                return function(*args, **kwargs)
            for tensor in per_token:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return compiled()(*args, **kwargs)

        return run

    return decorate
