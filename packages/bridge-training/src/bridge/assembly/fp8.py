"""`model.fp8=rowwise`: the linear layers of the repeated blocks multiply in FP8. Their weights stay as they are."""

import torch
from torch import nn

from bridge.assembly.hosts import Hosts
from bridge.assembly.spec import Network
from bridge.errors import ConfigError
from bridge.nn import fp8
from bridge.nn.lora import Host
from bridge.nn.product_layers import multiply_in_fp8
from bridge.training.console import say

_FIRST_CAPABILITY = (8, 9)
# Of the largest value. Rounding the result to bf16 gives a tenth of this.
_TOLERANCE = 0.04
# A router chooses experts by small differences in its output.
_ROUTERS = ("gate", "router")


def _require_working_kernel(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        raise ConfigError(f"model.fp8: {torch.cuda.get_device_name(device)} has no FP8 instructions. Leave it unset.")
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(rows, 128, generator=generator).to(device) for rows in (37, 64))
    expected = fp8.emulated_product(left, right)
    if not (fp8.native_product(left, right) - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise ConfigError("model.fp8: this GPU's FP8 product differs from its definition. Leave model.fp8 unset.")


def _is_suitable(path: str, host: Host, dtype: torch.dtype) -> bool:
    is_router = any(name in _ROUTERS for name in path.split(".")[-3:])
    is_aligned = all(size % fp8.ALIGNMENT == 0 for size in host.weight.shape)
    return is_aligned and not is_router and host.weight.dtype == dtype


def use_fp8(network: Network, hosts: Hosts, device: torch.device, dtype: torch.dtype) -> None:
    _require_working_kernel(device)
    in_blocks: set[nn.Module] = {module for block in network.blocks for module in block.modules()}
    candidates = {path: host for path, host in hosts.linear.items() if host.module in in_blocks}
    chosen = [host for path, host in candidates.items() if _is_suitable(path, host, dtype)]
    for host in chosen:
        multiply_in_fp8(host)
    if len(chosen) < len(candidates) or not chosen:
        say(f"Note: {len(chosen):,} of the blocks' {len(candidates):,} linear layers multiply in FP8")
