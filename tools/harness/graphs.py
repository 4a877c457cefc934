"""Counts what would slow a GPU and can be seen on a CPU: graphs that are compiled, and waits for the device."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState

_aten = torch.ops.aten
_INDEXING = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)
_READING = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)


class CountGraphs(Callback):
    """`by_step` has the names of the functions that each step compiled. `breaks` has why any left its graph."""

    def __init__(self) -> None:
        self.by_step: list[list[str]] = []
        self.breaks: list[str] = []

    def on_step_start(self, state: GlobalState) -> None:
        self.by_step.append([])

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Graphs go through autograd's compiler and then run as they are, which spares building their kernels."""
        from torch._dynamo.utils import counters

        real_compile = torch.compile
        aot_eager = torch._dynamo.lookup_backend("aot_eager")

        def backend(graph: Any, inputs: list[Any]) -> Any:
            self.by_step[-1].append(torch._guards.TracingContext.get_traced_code()[0].co_qualname)
            return aot_eager(graph, inputs)

        def compile_blocks_only(function: Any, dynamic: bool | None = None, **_: Any) -> Any:
            return real_compile(function, dynamic=True, backend=backend) if dynamic else function

        torch._dynamo.reset()
        counters.clear()
        with patch.object(torch, "compile", compile_blocks_only):
            yield
        self.breaks = list(counters["graph_break"])
        torch._dynamo.reset()


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """All but those whose attribute's name starts with `host_`."""
    if id(value) in seen or (callable(value) and isinstance(value, type)):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        for name, member in value.items():
            if not str(name).lstrip("_").startswith("host_"):
                yield from _tensors_in(member, seen)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member, seen)
    elif type(value).__module__.startswith("bridge.") and hasattr(value, "__dict__"):
        yield from _tensors_in(vars(value), seen)


class CountWaits(Callback):
    """`by_step` has the lines at which each step would make the host wait for a GPU.

    The weights count as being on the device, as does what the model is called with, and whatever is computed from
    either. The host waits when it reads such a value, or needs a shape that depends on one.
    """

    def __init__(self) -> None:
        self.by_step: list[list[str]] = []
        self._on_device = WeakIdKeyDictionary()
        self._modes: list[Any] = []

    def _put_on_device(self, values: Any) -> None:
        for tensor in _tensors_in(values, set()):
            self._on_device[tensor.untyped_storage()] = True

    def _is_on_device(self, values: Any) -> bool:
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        return any(tensor.untyped_storage() in self._on_device for tensor in tensors)

    def _note_wait(self) -> None:
        callers = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
        caller = [frame for frame in callers if frame.filename != __file__][-1]
        self.by_step[-1].append(f"{caller.name}: {caller.line}")

    def _waits(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if operation in _INDEXING:
            masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
            return self._is_on_device(masks)
        if kwargs.get("output_size") is not None:
            return False
        is_data_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        return bool(is_data_dependent) and self._is_on_device(args)

    def on_train_start(self, state: GlobalState) -> None:
        model = state.model[0]
        parameters = list(model.parameters())
        self._put_on_device([parameters, [getattr(parameter, "main_grad", None) for parameter in parameters]])
        model.register_forward_pre_hook(lambda _, args, kwargs: self._put_on_device([args, kwargs]), with_kwargs=True)

    def on_step_start(self, state: GlobalState) -> None:
        counter = self

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if counter._waits(operation, args, kwargs or {}):
                    counter._note_wait()
                with torch._C.DisableTorchFunction():  # what an operator's CPU kernel reads, its GPU kernel need not
                    results = operation(*args, **(kwargs or {}))
                if counter._is_on_device([args, kwargs]):
                    counter._put_on_device(results)
                return results

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if function in _READING and counter._is_on_device(args[0]):
                    counter._note_wait()
                return function(*args, **(kwargs or {}))

        self.by_step.append([])
        self._modes = [Reads().__enter__(), Operations().__enter__()]

    def on_step_end(self, state: GlobalState) -> None:
        self.close(state)

    def close(self, state: GlobalState) -> None:
        while self._modes:
            self._modes.pop().__exit__(None, None, None)
