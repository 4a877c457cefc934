"""Makes an operator of a recurrence, so that a compiled block can hold it whatever the pack's length.

On a GPU it runs the kernel of `fla-core`, where that is installed. Otherwise it runs its plain form. Either way only
the inputs are kept, and the backward pass computes the rest again: a chunk's intermediate values are far larger.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from bridge.nn.kernel_checks import is_allowed, require_agreement, small_inputs, trying
from bridge.nn.segments import Segments

type Form = Callable[..., Tensor]
"""Takes values [tokens, heads, size], the log of the decay [tokens, heads], any more inputs, and segment ids."""
type Trial = Callable[[int, torch.device], list[Tensor]]
"""Makes small bf16 inputs for so many tokens."""

# From Hopper on, fla-core refuses older versions of Triton, or they build it wrongly.
_OLDEST_TRITON = "3.7.1"
# Leaves 4e-18 of a state, and is small enough that a chunk's running sum keeps its precision.
_FORGETTING = -40.0
_REMEDY = "model.plain_kernels=scan"
_TRIAL_LENGTHS = (70, 1, 150, 35)


@functools.cache
def has_fla(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("fla") is None:
        return False
    import triton

    generation, _ = torch.cuda.get_device_capability(device)
    return generation == 8 or (generation > 8 and TorchVersion(triton.__version__) >= _OLDEST_TRITON)


def forgetting_at_starts(log_decay: Tensor, segment_ids: Tensor) -> Tensor:
    """Lets fla-core take a pack as one sequence. Given the segments' boundaries, it would make the host wait."""
    is_start = segment_ids != segment_ids.roll(1)
    return log_decay.float().masked_fill(is_start[:, None], _FORGETTING)


@contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's own code runs beneath autograd, which `enable_grad` alone does not undo."""
    keys: Any = torch._C.DispatchKey
    exclude: Any = torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def _output_and_gradients(form: Form, inputs: Sequence[Tensor], segment_ids: Tensor, grad: Tensor) -> list[Tensor]:
    # These hooks hide the graph from those of a recomputed block, in whose forward pass the start-up check runs.
    with _with_autograd(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = form(*leaves, segment_ids)
        gradients = torch.autograd.grad(output, leaves, grad.to(output.dtype))
    return [output.detach(), *gradients]


class Recurrence:
    """Call it as its forms. The output is like the values."""

    def __init__(self, name: str, plain: Form, with_fla: Form, trial: Trial) -> None:
        self.name = name
        self.plain = plain
        self.with_fla = with_fla
        self._trial = trial
        self._checked_devices: set[torch.device] = set()

        forward = torch.library.custom_op(f"bridge::{name}", self._forward, mutates_args=())
        backward = torch.library.custom_op(f"bridge::{name}_backward", self._backward, mutates_args=())
        forward.register_fake(lambda inputs, _: inputs[0].new_empty(inputs[0].shape))
        backward.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in inputs])

        def keep_inputs(ctx: Any, inputs: tuple[list[Tensor], Tensor], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[0], inputs[1])

        def gradients(ctx: Any, grad: Tensor) -> tuple[list[Tensor], None]:
            *inputs, segment_ids = ctx.saved_tensors
            return backward(inputs, segment_ids, grad), None

        forward.register_autograd(gradients, setup_context=keep_inputs)
        self._operator = forward

    def __call__(self, *inputs: Tensor, segment_ids: Tensor) -> Tensor:
        output: Tensor = self._operator(list(inputs), segment_ids)
        return output

    def _forward(self, inputs: list[Tensor], segment_ids: Tensor) -> Tensor:
        values = inputs[0]
        return self._form_for(values)(*inputs, segment_ids).to(values.dtype).contiguous()

    def _backward(self, inputs: list[Tensor], segment_ids: Tensor, grad: Tensor) -> list[Tensor]:
        _, *gradients = _output_and_gradients(self._form_for(inputs[0]), inputs, segment_ids, grad)
        return [gradient.contiguous() for gradient in gradients]

    def _form_for(self, values: Tensor) -> Form:
        if not (values.dtype == torch.bfloat16 and is_allowed("scan") and has_fla(values.device)):
            return self.plain
        if values.device not in self._checked_devices:
            self.check(values.device)
            self._checked_devices.add(values.device)
        return self.with_fla

    def check(self, device: torch.device) -> None:
        """Compares fla-core's output and gradients with those of the plain form."""
        segment_ids = Segments.of(_TRIAL_LENGTHS).ids.to(device)
        inputs = self._trial(len(segment_ids), device)
        (grad,) = small_inputs(device, torch.bfloat16, inputs[0].shape)
        kernel = f"fla-core's {self.name.replace('_', ' ')}"
        with trying(kernel, _REMEDY):
            fast = _output_and_gradients(self.with_fla, inputs, segment_ids, grad.flip(0))
        plain = _output_and_gradients(self.plain, inputs, segment_ids, grad.flip(0))
        require_agreement(kernel, fast, plain, _REMEDY)
