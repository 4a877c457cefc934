"""Lets megatron-core, which names CUDA throughout, run on CPU ranks.

While `adapted()` is active, megatron-core's modules see a stand-in for their global `torch` in which
"cuda" means the CPU. No other library sees it, and on a GPU none of this is used.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

_PACKAGE = "megatron.core"
_CPU = torch.device("cpu")


class _StandIn:
    def __init__(self, real: ModuleType, **replaced: Any) -> None:
        self.__dict__.update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _DeviceType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, kind: Any, *index: Any) -> torch.device:
        return _CPU if str(kind).startswith("cuda") else torch.device(kind, *index)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device=_CPU if str(device).startswith("cuda") else device, **kwargs)

    return create


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _stand_in() -> _StandIn:
    stream = SimpleNamespace(wait_stream=_nothing, wait_event=_nothing, synchronize=_nothing)
    cuda = _StandIn(
        torch.cuda,
        current_device=lambda: _CPU,
        current_stream=lambda *_: stream,
        Stream=lambda *_, **__: stream,
        stream=lambda _: nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
        **dict.fromkeys(("synchronize", "empty_cache", "set_device"), _nothing),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("zeros", "ones", "empty", "tensor", "full", "arange")}
    return _StandIn(torch, cuda=cuda, device=_DeviceType("device", (), {}), **factories)


def _rebind(old: object, new: object) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE) and vars(module).get("torch") is old:
            vars(module)["torch"] = new


class _LateImports:
    """Adapts the modules that megatron-core imports inside functions, once each has loaded."""

    def __init__(self, stand_in: _StandIn) -> None:
        self._stand_in = stand_in

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE) else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if vars(module).get("torch") is torch:
                    vars(module)["torch"] = self._stand_in

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


@contextmanager
def adapted() -> Iterator[None]:
    from megatron.core.tensor_parallel import random

    stand_in = _stand_in()
    finder = _LateImports(stand_in)
    with ExitStack() as undo:
        _rebind(torch, stand_in)
        undo.callback(_rebind, stand_in, torch)
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        undo.enter_context(patch.object(random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()))
        undo.enter_context(
            patch.object(random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state))
        )
        yield


@contextmanager
def tensors_posing_as_cuda() -> Iterator[None]:
    """While it builds a model or an optimizer, Megatron calls `.cuda()` and expects CUDA's names from `.type()`."""
    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        is_megatron = sys._getframe(1).f_globals["__name__"].startswith(_PACKAGE)
        return result.replace("torch.", "torch.cuda.") if is_megatron and isinstance(result, str) else result

    with (
        patch.object(torch.Tensor, "type", cuda_type),
        patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
    ):
        yield
