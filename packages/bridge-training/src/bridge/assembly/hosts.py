"""Finds the layers of a network that can take adapters and 4-bit weights, and adapts them."""

from dataclasses import dataclass
from types import MethodType
from typing import Self

from torch import nn
from transformers.pytorch_utils import Conv1D

from bridge.assembly.spec import ModelSpec, Network
from bridge.assembly.stacked_adapters import StackPlaces
from bridge.nn.kernel_checks import is_allowed
from bridge.nn.layers import mark
from bridge.nn.linear import take_over
from bridge.nn.lora import Host, LoraSettings, add_adapters, add_adapters_to_output
from bridge.nn.pieces import A, B, Layout, Piece
from bridge.nn.stacks import StackHost, library_experts_forward, library_stacks
from bridge.training.config import ModelConfig
from bridge.training.runtime.distributed import Runtime


@dataclass(frozen=True)
class Hosts:
    """By the path of each one's weight. A tied head has no weight of its own, and is not among them."""

    linear: dict[str, Host]
    stacks: dict[str, StackHost]

    @classmethod
    def of(cls, network: Network, runtime: Runtime) -> Self:
        linear: dict[str, Host] = {}
        stacks: dict[str, StackHost] = {}
        for path, module in network.module.named_modules():
            kind = type(module).__name__
            if kind.endswith(("ColumnParallelLinear", "RowParallelLinear")):
                linear[f"{path}.weight"] = Host(module, "output" if "Column" in kind else "input", runtime.groups.tp)
            elif type(module) in (nn.Linear, Conv1D):
                linear[f"{path}.weight"] = Host(module, transposed=isinstance(module, Conv1D))
            for name in getattr(module, "stack_names", None) or library_stacks(module):
                stacks[f"{path}.{name}"] = StackHost(module, name)
        return cls(
            {path: host for path, host in linear.items() if network.pieces.get(path)},
            {path: host for path, host in stacks.items() if network.pieces.get(path)},
        )

    def take_over_linear_layers(self, spec: ModelSpec, settings: ModelConfig) -> None:
        """Gives each Bridge's own product, unless its library's is called for. Adapters are then added to that."""
        accumulates = is_allowed("linear") and not spec.may_take_own_gradients
        is_needed = accumulates or settings.fp8 == "rowwise" or settings.quantize is not None
        for host in self.linear.values():
            if is_needed and settings.backend != "te":
                take_over(host, accumulates)
            elif hasattr(host.module, "adapters"):
                host.module.register_forward_hook(add_adapters_to_output)

    def take_over_experts(self) -> None:
        """From transformers, whose code for experts knows neither adapters nor 4-bit stacks."""
        for host in self.stacks.values():
            if library_stacks(host.module):
                host.module.forward = MethodType(library_experts_forward, host.module)


def adapt(spec: ModelSpec, network: Network, hosts: Hosts) -> Layout:
    """Adds the adapters that the spec calls for. The caller fills them."""
    plan = spec.adapters
    if plan is None:
        return {}
    settings = LoraSettings(plan.rank, plan.scale, plan.dropout, plan.dora)
    layout: Layout = {}
    for path, host in hosts.linear.items():
        layout |= add_adapters(host, network.pieces[path], spec.is_adapted, settings)

    places = StackPlaces(spec.expert_stacks)
    for path, stack_host in hosts.stacks.items():
        first_name = network.pieces[path][0].name
        place = places.find(first_name)  # on Megatron's layers, each expert's matrices have names of their own
        stack = first_name if place is None else place.stack
        if stack not in spec.adapted_stacks:
            continue
        adapter = stack_host.adapt(plan.rank_of(stack), plan.scale_of(stack))
        is_reduced_with_all = getattr(stack_host.weight, "allreduce", True)
        corner = (0 if place is None else place.expert, 0, 0)
        for kind, parameter in ((A, adapter.lora_a), (B, adapter.lora_b)):
            name = f"{stack}.{kind}"
            mark(parameter, allreduce=is_reduced_with_all)
            layout[parameter] = [Piece(name, spec.adapter_shapes[name], corner, tuple(parameter.shape))]
    return layout
