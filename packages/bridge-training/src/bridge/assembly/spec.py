"""How a kind of model describes itself. Only `construct` and `open_weights` need more than its config."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from bridge.assembly.adapters import AdapterPlan
from bridge.errors import ConfigError, did_you_mean
from bridge.nn.pieces import MAGNITUDE, A, B, Piece, Shape, Weights
from bridge.training.config import ConfigContainer, ParallelConfig

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Parameters and buffers. A tied one comes once under each of its names."""
    return chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, which is where libraries keep a model's layers."""
    if isinstance(module, nn.ModuleList):
        return [block for block in module if any(True for _ in block.children())]
    return list(dict.fromkeys(block for child in module.children() for block in repeated_blocks(child)))


@dataclass
class Network:
    """One rank's model, before it has weights."""

    module: nn.Module
    pieces: dict[str, list[Piece]]
    """What each parameter or stored buffer holds of the source's tensors, by its name in `module`."""
    blocks: list[nn.Module]
    """What `model.recompute` computes again."""
    compiled_blocks: list[nn.Module] = field(default_factory=list)
    """What `model.compile` compiles whole. Bridge's own layers call compiled kernels instead."""

    @classmethod
    def of(cls, module: nn.Module, layout: Mapping[Any, list[Piece]], blocks: list[nn.Module]) -> Self:
        """From pieces that were noted by tensor."""
        return cls(module, {name: layout[tensor] for name, tensor in named_tensors(module) if tensor in layout}, blocks)


@dataclass(frozen=True)
class Stack:
    """The activations of a run of blocks, in bytes on one rank for one pack."""

    kept: Sequence[float]
    """What each block keeps for the backward pass."""
    inputs: float
    """What a block keeps when it is recomputed."""
    has_backward: bool = True


class ModelSpec(ABC):
    """Tensors and layers are named as in the source, whatever the network fuses or divides."""

    is_packed = True
    """False when rows go through the model padded."""
    overlap_problem: str | None = None
    """Why gradients cannot be reduced during the backward pass, if they cannot."""
    whole_parts: Collection[str] = ()
    """The parts that are trained in full beside adapters."""

    def __init__(self, adapters: AdapterPlan | None) -> None:
        self.adapters = adapters

    @property
    @abstractmethod
    def shapes(self) -> Mapping[str, Shape]:
        """Of every parameter."""

    @property
    @abstractmethod
    def linear_layers(self) -> Mapping[str, Shape]:
        """The outputs and inputs of each layer that can take an adapter."""

    @abstractmethod
    def part_of(self, name: str) -> str:
        """Such as `language` or `vision`."""

    @abstractmethod
    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network: ...

    @abstractmethod
    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights | None:
        """The starting values of the tensors that the ranks hold. None if `construct` has set them."""

    @abstractmethod
    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        """Those of one pipeline stage."""

    def other_memory(self, config: ConfigContainer, pack_tokens: int, stage: int, device: str) -> dict[str, float]:
        """Bytes by use, beside weights, their training state and the stacks."""
        return {}

    def finish(self, network: Network, config: ConfigContainer) -> None:  # noqa: B027
        """Runs last, on the loaded model."""

    def is_frozen(self, name: str) -> bool:
        return False

    def is_expert(self, name: str) -> bool:
        """Expert parallelism divides these tensors, and tensor parallelism the others."""
        return False

    def stages_of(self, name: str, parallel: ParallelConfig) -> Collection[int]:
        """The pipeline stages that hold a tensor."""
        return (0,)

    def is_trained(self, name: str) -> bool:
        if self.is_frozen(name):
            return False
        if self.adapters is None or name in self.adapter_shapes:
            return True
        return self.part_of(name) in self.whole_parts or self.adapters.holds_whole(name)

    def is_saved(self, name: str) -> bool:
        """Whether checkpoints hold one of the source's tensors. An export takes the others from the source."""
        return self.adapters is None or self.is_trained(name)

    def is_adapted(self, layer: str) -> bool:
        """A frozen layer gets no new adapter. It keeps one that `lora.adapter` brings, frozen too."""
        if self.adapters is None or layer not in self.linear_layers or not self.adapters.adapts(layer):
            return False
        return self.adapters.stored is not None or not self.is_frozen(f"{layer}.weight")

    @cached_property
    def adapter_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for layer in filter(self.is_adapted, self.linear_layers):
            assert self.adapters is not None
            outputs, inputs = self.linear_layers[layer]
            shapes[f"{layer}.{A}"] = (self.adapters.rank, inputs)
            shapes[f"{layer}.{B}"] = (outputs, self.adapters.rank)
            if self.adapters.dora:
                shapes[f"{layer}.{MAGNITUDE}"] = (outputs,)
        return shapes

    def without_adapters(self) -> Self:
        base = copy.copy(self)
        base.adapters = None
        base.adapter_shapes = {}
        return base

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def trained_sizes(self) -> dict[str, int]:
        """The number of values in each tensor that is trained, adapters included."""
        shapes = {**self.shapes, **self.adapter_shapes}
        return {name: math.prod(shape) for name, shape in shapes.items() if self.is_trained(name)}

    @property
    def trainable_parameters(self) -> dict[str, int]:
        """By part."""
        counts = Counter[str]()
        for name, size in self.trained_sizes.items():
            counts[self.part_of(name)] += size
        return dict(counts)

    def check(self, config: ConfigContainer) -> list[str]:
        """Refuses settings that cannot work. Returns what the user should know about the model."""
        plan = self.adapters
        if plan is None:
            return []
        if config.model.init == "random":
            raise ConfigError("LoRA would leave the random weights of model.init=random frozen. Unset one of them.")
        layers = [layer for layer in self.linear_layers if not self.is_frozen(f"{layer}.weight")]
        for target in plan.targets or ():
            if not any(plan.matches(target, layer) for layer in layers):
                advice = did_you_mean(target, {layer.rpartition(".")[2] for layer in layers})
                raise ConfigError(f"lora.targets: {target} is no layer that takes an adapter. {advice}")
        plan.require_stored(self.adapter_shapes)
        for name, shape in self.shapes.items():
            stored = plan.stored_whole_shape(name)
            if stored not in (None, shape):
                raise ConfigError(
                    f"lora.adapter has {name} in the shape {stored}, but the model's is {shape}. "
                    "Give the model.source and model.add_tokens that it was trained with."
                )
        return []
