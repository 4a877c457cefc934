"""How a kind of model describes itself. Only `construct` and `open_weights` need more than its config."""

from __future__ import annotations

import copy
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from bridge.assembly.adapters import ALL_LINEAR, AdapterPlan
from bridge.assembly.stacked_adapters import PARTS, StackedAdapters, StackPlaces
from bridge.nn.nf4 import BLOCK
from bridge.nn.pieces import MAGNITUDE, A, B, Piece, Shape, Weights
from bridge.training.config import ConfigContainer, ParallelConfig

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime

_BLOCK = re.compile(r".*?\.\d+\.")
_MEDIA_PARTS = ("vision", "audio", "projector", "vision_projector", "audio_projector")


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
    """What `model.compile` compiles whole."""

    @classmethod
    def of(cls, module: nn.Module, layout: Mapping[Any, list[Piece]], blocks: list[nn.Module]) -> Self:
        """For Bridge's own layers, from pieces that were noted by tensor."""
        pieces = {name: layout[tensor] for name, tensor in named_tensors(module) if tensor in layout}
        return cls(module, pieces, blocks, compiled_blocks=list(blocks))


@dataclass(frozen=True)
class Stack:
    """The activations of a run of blocks, in bytes on one rank for one pack."""

    kept: Sequence[float]
    """What each block keeps for the backward pass."""
    inputs: float
    """What a block keeps when it is recomputed."""
    has_backward: bool = True
    attended: float | None = None
    """The outputs of attention in all of the blocks. Unset, as large as their inputs."""
    recomputed: float | None = None
    """The most that a block keeps while it is recomputed, where tiles make that less than `kept`."""


class ModelSpec(ABC):
    """Tensors and layers are named as in the source, whatever the network fuses or divides."""

    is_packed = True
    """False when rows go through the model padded."""
    overlap_problem: str | None = None
    """Why gradients cannot be reduced during the backward pass, if they cannot."""
    whole_parts: Collection[str] = ()
    """The parts that are trained in full beside adapters."""
    can_recompute = True
    may_take_own_gradients = False
    """Its code is the user's, and may call `autograd.grad` or `autocast`. So it keeps torch's own linear layers."""
    is_reference = False
    """Nothing in it is trained."""
    resumed_layers: Collection[str] = ()
    """Those that have an adapter in the checkpoint that the run goes on from."""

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

    @property
    def expert_stacks(self) -> Mapping[str, Shape]:
        """The experts, outputs and inputs of each weight of routed experts, named as transformers stacks them."""
        return {}

    @property
    def tied_names(self) -> Collection[str]:
        """Those of the one tensor that is both embedding and head, in the model's own library."""
        return ()

    def block_of(self, name: str) -> str:
        """The same for all tensors of one repeated block, and empty for those outside the blocks."""
        block = _BLOCK.match(name)
        return block[0] if block else ""

    def may_go_unused(self, name: str) -> bool:
        """Whether a pass skips or repeats the block that holds a tensor, depending on its rows."""
        return self.part_of(name) in _MEDIA_PARTS

    def is_default_target(self, layer: str) -> bool:
        """Whether `all-linear` means one of the `linear_layers`."""
        return True

    def offloaded_tables(self, config: ConfigContainer) -> Collection[str]:
        """Frozen embeddings that `model.offload` keeps in host memory."""
        return ()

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
        if self.is_reference or self.is_frozen(name):
            return False
        if self.adapters is None or name in self.adapter_shapes:
            return True
        return self.part_of(name) in self.whole_parts or self.adapters.holds_whole(name)

    def is_saved(self, name: str) -> bool:
        """Whether checkpoints hold one of the source's tensors. An export takes the others from the source."""
        return self.adapters is None or self.is_trained(name)

    def is_sharded(self, name: str, shape: Sequence[int]) -> bool:
        """Whether `parallel.shard` divides a tensor. What is trained beside a frozen base is small, and stays whole."""
        return len(shape) > 1 and (self.adapters is None or not self.is_trained(name))

    @cached_property
    def quantisable(self) -> set[str]:
        """The tensors that `model.quantize` applies to: the weights of linear layers and of experts, if frozen."""
        places = StackPlaces(self.expert_stacks)
        names = {f"{layer}.weight" for layer in self.linear_layers} | self.expert_stacks.keys()
        names |= set(filter(places.find, self.shapes))
        in_blocks = {name for name in names & self.shapes.keys() if math.prod(self.shapes[name]) % BLOCK == 0}
        return {name for name in in_blocks if self.adapters is None or not self.is_trained(name)}

    @cached_property
    def plan(self) -> AdapterPlan | None:
        """`adapters`, with what a stored one holds for routed experts in the form that a run has."""
        plan = self.adapters
        if plan is None or plan.stored is None:
            return plan
        stacks = {plan.peft_name(stack): shape for stack, shape in self.expert_stacks.items()}
        return replace(plan, stored=StackedAdapters(plan.stored, stacks, plan.stored_stacks))

    def is_adapted(self, layer: str) -> bool:
        """A frozen layer gets no new adapter. It keeps one that `lora.adapter` brings, frozen too."""
        plan = self.adapters
        if plan is None or layer not in self.linear_layers or not plan.adapts(layer):
            return False
        if plan.stored is not None or layer in self.resumed_layers:
            return True
        is_named = any(plan.matches(target, layer) for target in plan.targets or () if target != ALL_LINEAR)
        weight = f"{layer}.weight"
        return (is_named or self.is_default_target(layer)) and not (self.is_frozen(weight) or plan.holds_whole(weight))

    def stacks_named_by(self, target: str) -> dict[str, set[int]]:
        """Which parts of which stacks one of `lora.targets` means, such as the gate or the up projection.

        A name that ordinary layers have too means only those, unless it says `experts`.
        """
        plan = self.adapters
        assert plan is not None
        if "experts" not in target.split(".") and any(plan.matches(target, layer) for layer in self.linear_layers):
            return {}
        named: dict[str, set[int]] = {}
        for stack in self.expert_stacks:
            module, _, kind = stack.rpartition(".")
            for part, aliases in enumerate(PARTS[kind]):
                names = (module, stack, *(f"{module}.{alias}" for alias in aliases))
                if target != ALL_LINEAR and any(plan.matches(target, name) for name in names):
                    named.setdefault(stack, set()).add(part)
        return named

    @cached_property
    def adapted_stacks(self) -> dict[str, set[int]]:
        """With the parts of each that were named."""
        plan = self.plan
        if plan is None:
            return {}
        if plan.stored is not None:
            return {stack: set() for stack in self.expert_stacks if plan.adapts(stack)}
        adapted: dict[str, set[int]] = {}
        for target in plan.targets or ():
            for stack, parts in self.stacks_named_by(target).items():
                if not (self.is_frozen(stack) or plan.holds_whole(stack)):
                    adapted.setdefault(stack, set()).update(parts)
        return adapted

    @cached_property
    def adapter_shapes(self) -> dict[str, Shape]:
        plan = self.adapters
        shapes: dict[str, Shape] = {}
        if plan is None:
            return shapes
        for layer in filter(self.is_adapted, self.linear_layers):
            outputs, inputs = self.linear_layers[layer]
            shapes[f"{layer}.{A}"] = (plan.rank, inputs)
            shapes[f"{layer}.{B}"] = (outputs, plan.rank)
            if plan.dora:
                shapes[f"{layer}.{MAGNITUDE}"] = (outputs,)
        for stack in self.adapted_stacks:
            experts, outputs, inputs = self.expert_stacks[stack]
            shapes[f"{stack}.{A}"] = (experts, plan.rank_of(stack), inputs)
            shapes[f"{stack}.{B}"] = (experts, outputs, plan.rank_of(stack))
        return shapes

    def resume_with(self, saved: Collection[str]) -> None:
        """Takes the names in a checkpoint. An earlier release's default targets may have been more."""
        self.resumed_layers = {name.removesuffix(f".{A}") for name in saved if name.endswith(A)}
        vars(self).pop("adapter_shapes", None)

    def without_adapters(self) -> Self:
        """The model as it starts, frozen and in the same precision: a reference or a teacher."""
        base = copy.copy(self)
        base.quantisable = self.quantisable
        base.is_reference = True
        base.adapters = None
        base.plan = None
        base.adapted_stacks = {}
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
        from bridge.assembly.checks import check_adapters, check_quantisation

        if self.is_reference:
            return []
        check_quantisation(self, config)
        return check_adapters(self, config)
