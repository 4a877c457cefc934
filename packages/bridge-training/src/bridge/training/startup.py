"""Shortens the start and the end of the `bridge` command, most of which is importing and unloading libraries.

Each of these measures affects the whole process. So they apply only after `own_process`, which the command calls, and
never to a program that imports Bridge.
"""

import atexit
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

_is_owned = False
_skips_teardown = False


def own_process() -> None:
    """Call it before any large library is imported."""
    global _is_owned
    _is_owned = True
    atexit.register(_at_exit)  # handlers run in reverse order, so the libraries' own come before this one


@contextmanager
def importing() -> Iterator[None]:
    """Surrounds the import of large libraries, and keeps the garbage collector away from their objects.

    They make over a million objects that live until the process ends. Searching those again and again for garbage
    would take a fifth of the time.
    """
    if not _is_owned or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def deferring_megatron_compiles(is_run_compiled: bool) -> Iterator[None]:
    """Spares a run that compiles nothing the import of Inductor, torch's compiler.

    megatron-core's modules decorate many functions with `torch.compile`, which imports it. The functions that are
    decorated inside this block are handed to `torch.compile` on their first call instead.
    """
    if not _is_owned or is_run_compiled:
        yield
        return
    import torch

    compile_now = torch.compile
    torch.compile = functools.partial(_compile_megatron_later, compile_now)
    try:
        yield
    finally:
        torch.compile = compile_now


def _compile_megatron_later(compile_now: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    if model is None:  # as in @torch.compile(fullgraph=True)
        return functools.partial(_compile_megatron_later, compile_now, **options)
    if not (isinstance(model, FunctionType) and model.__module__.startswith("megatron.")):
        return compile_now(model, **options)
    compiled = functools.cache(lambda: compile_now(model, **options))

    @functools.wraps(model)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled()(*args, **kwargs)

    return call


def skip_teardown() -> None:
    """For a command that has succeeded and left no file open: exit without freeing the libraries object by object."""
    global _skips_teardown
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    _skips_teardown = True


def _at_exit() -> None:
    if _skips_teardown:
        os._exit(0)
    gc.unfreeze()  # or Triton reports its frozen objects as leaks
