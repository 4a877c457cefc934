"""Adapters on routed experts, between a run's form and PEFT's.

A run holds A as [experts, rank, in] and B as [experts, out, rank], under the name of their stack. PEFT flattens
both, and names them by how deep in its wrappers they lie. Before transformers 5 it had a pair for each expert.
"""

import functools
import re
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.errors import ModelError
from bridge.nn.pieces import A, B, Piece, Shape
from bridge.nn.weights import StoredWeights

PARTS = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj", "w2"),),
}
"""For each kind of stack, what files call the matrices of one expert in it."""
_OF_ONE_EXPERT = re.compile(r"(?P<layer>.*\.\d+\.)[\w.]*experts\.(?P<expert>\d+)\.(?P<matrix>\w+)")
_LAYER = re.compile(r".*\.\d+\.")


class Place(NamedTuple):
    """Of one expert's matrix."""

    stack: str
    expert: int
    part: int
    parts: int


class StackPlaces:
    def __init__(self, stacks: Collection[str]) -> None:
        self._parts: dict[tuple[str, str], tuple[str, int, int]] = {}
        for stack in stacks:
            layer = _LAYER.match(stack)
            parts = PARTS.get(stack.rpartition(".")[2], ())
            for part, names in enumerate(parts if layer else ()):
                assert layer is not None
                self._parts |= {(layer[0], name): (stack, part, len(parts)) for name in names}

    def find(self, name: str) -> Place | None:
        """Takes a name such as `model.layers.0.mlp.experts.3.up_proj.weight`."""
        match = _OF_ONE_EXPERT.match(name)
        found = match and self._parts.get((match["layer"], match["matrix"]))
        if not match or not found:
            return None
        stack, part, parts = found
        return Place(stack, int(match["expert"]), part, parts)


def peft_wrappers(stacks: Collection[str]) -> dict[str, str]:
    """The path of the wrapper that holds each stack's adapter. A module's last stack has the outermost."""

    def module_of(stack: str) -> str:
        return stack.rpartition(".")[0]

    wrappers: dict[str, str] = {}
    last_first = sorted(stacks, key=lambda stack: (module_of(stack), not stack.endswith(".down_proj")))
    for module, own in groupby(last_first, key=module_of):
        wrappers |= {stack: module + ".base_layer" * depth for depth, stack in enumerate(own)}
    return wrappers


def flattened(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """A stack's A and B as PEFT stores them."""
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1).contiguous()


class StackedAdapters(StoredWeights):
    """A stored adapter, with those of its tensors that adapt `stacks` in a run's form."""

    def __init__(self, stored: StoredWeights, stacks: Mapping[str, Shape], targets: Collection[str]) -> None:
        """`targets` are its `target_parameters`."""
        self.name = stored.name
        self.shapes = dict(stored.shapes)
        self._stored = stored
        self._flat: dict[str, str] = {}
        self._by_expert: dict[str, dict[tuple[int, int], str]] = {}
        self._take_flat(stacks, targets)
        self._take_by_expert(stacks)

    def _take_flat(self, stacks: Mapping[str, Shape], targets: Collection[str]) -> None:
        for target in targets:
            if not any(stack.endswith(f".{target}") for stack in stacks):
                raise ModelError(
                    f"lora.adapter: {self.name} adapts the parameter {target}. Of parameters outside linear layers, "
                    "Bridge adapts only routed experts."
                )
        targeted = [stack for stack in stacks if any(stack.endswith(f".{target}") for target in targets)]
        for stack, wrapper in peft_wrappers(targeted).items():
            down = self.shapes.pop(f"{wrapper}.{A}", ())
            up = self.shapes.pop(f"{wrapper}.{B}", ())
            experts = stacks[stack][0]
            if len(down) != 2 or len(up) != 2 or down[0] % experts or up[1] != down[0]:
                raise ModelError(f"lora.adapter: {self.name} has no adapter for {experts} experts at {wrapper}.")
            self.shapes[f"{stack}.{A}"] = (experts, down[0] // experts, down[1])
            self.shapes[f"{stack}.{B}"] = (experts, up[0], down[0] // experts)
            self._flat |= {f"{stack}.{kind}": f"{wrapper}.{kind}" for kind in (A, B)}

    def _take_by_expert(self, stacks: Mapping[str, Shape]) -> None:
        places = StackPlaces(stacks)
        for name in self._stored.shapes:
            place = places.find(name)
            if place is not None and name.endswith((A, B)):
                kind = A if name.endswith(A) else B
                self._by_expert.setdefault(f"{place.stack}.{kind}", {})[place.expert, place.part] = name
                del self.shapes[name]
        for name, members in self._by_expert.items():
            stack = name.removesuffix(f".{A}").removesuffix(f".{B}")
            experts = stacks[stack][0]
            parts = len(PARTS[stack.rpartition(".")[2]])
            shapes = {self._stored.shapes[member] for member in members.values()}
            if members.keys() != {(e, part) for e in range(experts) for part in range(parts)} or len(shapes) > 1:
                raise ModelError(f"lora.adapter: {self.name} adapts only some of the matrices in {stack}.")
            rows, *rest = shapes.pop()
            columns = rest if name.endswith(A) else [parts * size for size in rest]
            self.shapes[name] = (experts, parts * rows, *columns)

    def read(self, piece: Piece) -> Tensor:
        if piece.name in self._flat:
            flat = self._stored.tensor(self._flat[piece.name])
            experts = piece.full_shape[0]
            if piece.name.endswith(A):
                return flat.unflatten(0, (experts, -1))[piece.box]
            return flat.unflatten(1, (-1, experts)).permute(2, 0, 1)[piece.box]
        if piece.name in self._by_expert:
            members = sorted(self._by_expert[piece.name].items())
            joined = []
            for _, own in groupby(members, key=lambda member: member[0][0]):
                matrices = [self._stored.tensor(name) for _, name in own]
                # Two adapters side by side are one of twice the rank.
                joined.append(torch.cat(matrices) if piece.name.endswith(A) else torch.block_diag(*matrices))
            return torch.stack(joined)[piece.box]
        return self._stored.read(piece)

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._stored.fingerprint
