"""`model.compile`: each repeated block becomes one graph, with its sizes left open. Blocks of one kind share it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.compiler import config as compiler_config
from torch.fx.experimental import _config

from bridge.checksums import checksum
from bridge.nn.accumulation import is_watched
from bridge.nn.compiling import INDUCTOR_OPTIONS, are_blocks_eager, compiled_kernels
from bridge.nn.functional import rms_norm, swiglu
from bridge.nn.kernel_checks import require_agreement, small_inputs, trying
from bridge.training.console import say

_DYNAMO_SETTINGS = {
    # Layers differ in kind and in their adapters, and each runs with and without gradients.
    "recompile_limit": 64,
    "specialize_float": True,
    # Otherwise a layer with an adapter could be given the code of a layer without one.
    "skip_nnmodule_hook_guards": False,
}
_shape_settings: Any = _config  # torch turns the module into an object that can be patched
_autograd_settings: Any = functorch_config
_compiler_settings: Any = compiler_config

_compiled_for: dict[str, tuple[str, int, int]] = {}
"""The name, size and own rank of each process group that the latest blocks were compiled with."""


@functools.cache
def _cache_tag() -> str:
    """torch's cache key covers a graph, and not the backward formulas that are registered for the operators in it."""
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for path in sorted(package.rglob("*.py"))]
    # The formulas call into nn/, where most are registered too.
    helpers = [path.read_bytes() for path in sorted(package.glob("nn/*.py"))]
    with_operators = [source for source in sources if b"torch.library." in source]
    return f"bridge-{checksum(b''.join(helpers + with_operators)):x}"


@contextmanager
def _block_settings() -> Iterator[None]:
    with (
        torch._dynamo.config.patch(_DYNAMO_SETTINGS),
        # Otherwise a pack as long as the model is wide would tie the two sizes together.
        _shape_settings.patch(use_duck_shape=False),
        # Otherwise every run would trace the backward pass of each block again, however warm the cache.
        _autograd_settings.patch(autograd_cache_allow_custom_autograd_functions=True),
        _compiler_settings.patch(cache_key_tag=_compiler_settings.cache_key_tag + _cache_tag()),
    ):
        yield


class _Compiler:
    def __init__(self) -> None:
        self.has_failed = False

    def compiled(self, block: nn.Module, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, dynamic=True, options=INDUCTOR_OPTIONS)
        inner = [module for module in block.modules() if module is not block]
        own_hooks = _count_hooks(inner)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Inspection and the NaN tracer add hooks later, which must see each module's own tensors.
            if self.has_failed or are_blocks_eager() or _count_hooks(inner) != own_hooks:
                return eager(*args, **kwargs)
            try:
                with _block_settings():
                    return compiled(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.has_failed = True
                reason = str(error).strip().partition("\n")[0][:200]
                say(f"Note: torch cannot compile {type(block).__name__} ({reason}), so the layers run eagerly")
                return eager(*args, **kwargs)

        return forward


def _count_hooks(modules: list[nn.Module]) -> int:
    hooks = (
        hook for module in modules for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
    # transformers adds hooks of its own on a first call, which do nothing unless outputs are asked for.
    on_modules = sum(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
    weights = (module._parameters.get("weight") for module in modules)
    return on_modules + sum(weight is not None and is_watched(weight) for weight in weights)


def compare_compiler_with_eager(device: torch.device, dtype: torch.dtype) -> None:
    """Both passes of a norm and an activation, which shows whether the compiler works on this device at all."""
    x, weight, upstream = small_inputs(device, dtype, (37, 128), (128,), (37, 64))
    inputs = x.requires_grad_(), weight.requires_grad_()

    def both_passes(is_compiled: bool) -> list[Tensor]:
        with compiled_kernels(is_compiled), torch.enable_grad():
            output = swiglu(rms_norm(x, weight, 1e-6))
        return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]

    with trying("compiled code", "model.compile=false"):
        compiled = both_passes(True)
    require_agreement("compiled code", compiled, both_passes(False), "model.compile=false")


def forget_other_layouts(groups: Mapping[str, object]) -> None:
    """torch builds a group's size and rank into a graph, and would use that graph in this process's next run too."""
    named = {kind: group for kind, group in groups.items() if isinstance(group, dist.ProcessGroup)}
    layout = {kind: (group.group_name, group.size(), group.rank()) for kind, group in named.items() if group.size() > 1}
    if layout != _compiled_for:
        torch.compiler.reset()
        _compiled_for.clear()
        _compiled_for.update(layout)


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    compiler = _Compiler()
    for block in blocks:
        for name in getattr(block, "recomputed_methods", ("forward",)):
            setattr(block, name, compiler.compiled(block, getattr(block, name)))
