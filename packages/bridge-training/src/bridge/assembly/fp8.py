"""`model.fp8=rowwise`: the linear layers of the repeated blocks multiply in FP8."""

from collections import Counter
from collections.abc import Container

import torch
from torch import Tensor, nn

from bridge.assembly.hosts import Hosts
from bridge.assembly.spec import Network
from bridge.errors import ConfigError
from bridge.nn import fp8
from bridge.nn.kernel_checks import require_agreement, small_inputs, trying
from bridge.nn.linear import hold_in_fp8, multiply_in_fp8
from bridge.nn.lora import Host
from bridge.training.console import say

_FIRST_CAPABILITY = (8, 9)
# A router chooses experts by small differences in its output.
_ROUTERS = ("gate", "router")


def _require_working_kernel(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        raise ConfigError(f"model.fp8: {torch.cuda.get_device_name(device)} has no FP8 instructions. Leave it unset.")
    left, right = map(fp8.quantise_rows, small_inputs(device, torch.bfloat16, (37, 128), (64, 128)))
    with trying("the FP8 product", "model.fp8=null"):
        fast = fp8.native_product(left, right)
    require_agreement("the FP8 product", [fast], [fp8.emulated_product(left, right)], "model.fp8=null")


def _is_suitable(path: str, host: Host, dtype: torch.dtype) -> bool:
    is_router = any(name in _ROUTERS for name in path.split(".")[-3:])
    is_aligned = all(size % fp8.ALIGNMENT == 0 for size in host.weight.shape)
    return is_aligned and not is_router and host.weight.dtype == dtype


def use_fp8(network: Network, hosts: Hosts, device: torch.device, dtype: torch.dtype) -> list[Host]:
    """Returns the layers that it changed."""
    _require_working_kernel(device)
    in_blocks: set[nn.Module] = {module for block in network.blocks for module in block.modules()}
    candidates = {path: host for path, host in hosts.linear.items() if host.module in in_blocks}
    chosen = [host for path, host in candidates.items() if _is_suitable(path, host, dtype)]
    for host in chosen:
        multiply_in_fp8(host)
    if len(chosen) < len(candidates) or not chosen:
        say(f"Note: {len(chosen):,} of the blocks' {len(candidates):,} linear layers multiply in FP8")
    return chosen


def quantise_frozen_weights(network: Network, layers: list[Host], saved: Container[Tensor]) -> None:
    """Once they are loaded. The products stay the same, and no longer quantise these weights in every pass."""
    uses = Counter(parameter for _, parameter in network.module.named_parameters(remove_duplicate=False))
    for host in layers:
        weight = host.module.get_parameter("weight")
        if not weight.requires_grad and weight not in saved and uses[weight] == 1:
            hold_in_fp8(host)
            weight.data = weight.new_empty(0)
