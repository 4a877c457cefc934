"""Proof that compiled code ran. Without a compiler a run is eager, and would trivially equal an eager one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import pytest
import torch

from bridge.nn import cpu_attention
from bridge.training.callbacks import Callback
from bridge.training.config import ConfigContainer
from bridge.training.train import train


@contextmanager
def _must_call(owner: Any, name: str, complaint: str) -> Iterator[None]:
    function = getattr(owner, name)
    was_called = False

    def watched(*arguments: Any, **options: Any) -> Any:
        nonlocal was_called
        was_called = True
        return function(*arguments, **options)

    with patch.object(owner, name, watched):
        yield
    assert was_called, complaint


@contextmanager
def really_compiled() -> Iterator[None]:
    """Fails unless the block runs a graph that `torch.compile` built, now or earlier."""
    from torch._inductor.output_code import CompiledFxGraph

    with _must_call(CompiledFxGraph, "__call__", "nothing compiled has run; is there a C++ compiler?"):
        yield


def need_cpu_attention() -> None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the C++ attention kernel needs a processor with AVX2")


@contextmanager
def really_cpu_attention() -> Iterator[None]:
    """Fails unless the block runs the C++ attention kernel."""
    need_cpu_attention()
    with _must_call(cpu_attention, "_library", "the C++ attention kernel has not run"):
        yield


def train_as_configured(config: ConfigContainer, callbacks: Sequence[Callback] = ()) -> None:
    """`train`, which fails if `model.compile=true` was not honoured."""
    with really_compiled() if config.model.compile is True else nullcontext():
        train(config, callbacks)
