"""Describes a decoder with its towers and projectors. A tensor's name begins with its part's prefix."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.memory import value_bytes
from bridge.assembly.spec import ModelSpec, Network, Stack, repeated_blocks
from bridge.models.language.spec import DecoderSpec, linear_layers_of
from bridge.models.nemotron_omni.config import OmniConfig, Part
from bridge.models.nemotron_omni.names import PREFIXES, UNUSED
from bridge.models.nemotron_omni.towers import PARAKEET, Sense, Tower
from bridge.nn.pieces import Piece, Shape, Weights
from bridge.nn.weights import StoredWeights
from bridge.training.config import ConfigContainer, ParallelConfig

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime


def _split(name: str) -> tuple[Part, str]:
    """The part that a tensor belongs to, and its name within that part."""
    part = next(part for part, prefix in PREFIXES.items() if name.startswith(prefix))
    return part, name.removeprefix(PREFIXES[part])


def _joined(by_part: Mapping[Part, Mapping[str, Shape]]) -> dict[str, Shape]:
    """The tensors of several parts, each under its part's prefix."""
    return {PREFIXES[part] + name: shape for part, shapes in by_part.items() for name, shape in shapes.items()}


@dataclass(frozen=True)
class _PartWeights:
    parts: Mapping[Part, Weights | None]

    def read(self, piece: Piece) -> Tensor | None:
        part, name = _split(piece.name)
        weights = self.parts[part]
        return None if weights is None else weights.read(replace(piece, name=name))


class OmniSpec(ModelSpec):
    """Adds towers and projectors to the description of a decoder."""

    overlap_problem = "a rank's rows may leave a tower unused"
    whole_parts = ("vision_projector", "audio_projector")

    def __init__(
        self,
        decoder: DecoderSpec,
        towers: Mapping[Sense, Tower],
        adapters: AdapterPlan | None,
        freeze: Collection[str],
        token_multiple: int,
    ) -> None:
        super().__init__(adapters)
        self._decoder = decoder
        self._towers = towers
        self._freeze = freeze
        self._token_multiple = token_multiple

    @property
    def is_packed(self) -> bool:  # type: ignore[override]
        return self._decoder.is_packed

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        by_part: dict[Part, Mapping[str, Shape]] = {"language": self._decoder.shapes}
        for tower in self._towers.values():
            encoder, projector = tower.parts
            by_part[encoder] = {name: tuple(weight.shape) for name, weight in tower.skeleton.named_parameters()}
            by_part[projector] = tower.projector_shapes
        return _joined(by_part)

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        by_part: dict[Part, Mapping[str, Shape]] = {"language": self._decoder.linear_layers}
        for sense, tower in self._towers.items():
            # Parakeet runs as it is. Of the other towers, only the repeated layers are linear layers here.
            within = "" if tower.model_type == PARAKEET else f"{tower.kind.names['layers']}."
            layers = linear_layers_of(tower.skeleton).items()
            by_part[sense] = {name: shape for name, shape in layers if name.startswith(within)}
        return _joined(by_part)

    @cached_property
    def expert_stacks(self) -> dict[str, Shape]:
        return _joined({"language": self._decoder.expert_stacks})

    def part_of(self, name: str) -> str:
        part, _ = _split(name)
        return part

    def is_frozen(self, name: str) -> bool:
        part, own = _split(name)
        if part in self._freeze:
            return True
        if part == "language":
            return self._decoder.is_frozen(own)
        if part == "vision" or part == "audio":
            return not self._towers[part].can_learn(own)
        return False

    def is_saved(self, name: str) -> bool:
        part = self.part_of(name)
        return part in self.whole_parts or (self.adapters is None and part not in self._freeze)

    def is_expert(self, name: str) -> bool:
        return self._decoder.is_expert(name)

    def stages_of(self, name: str, parallel: ParallelConfig) -> Collection[int]:
        part, own = _split(name)
        return self._decoder.stages_of(own, parallel) if part == "language" else (0,)

    def check(self, config: ConfigContainer) -> list[str]:
        return super().check(config) + self._decoder.without_adapters().check(config)

    def construct(self, config: ConfigContainer, runtime: Runtime) -> Network:
        from bridge.models.nemotron_omni.building import build_encoder, build_projector
        from bridge.models.nemotron_omni.layers import EncoderLayer
        from bridge.models.nemotron_omni.model import OmniModel
        from bridge.nn.layers import Layers

        decoder = self._decoder.construct(config, runtime)
        model = OmniModel(decoder.module, runtime.groups, self._token_multiple)
        network = Network(model, {}, list(decoder.blocks), list(decoder.compiled_blocks))

        def include(part: Part, place: str, pieces: Mapping[str, list[Piece]]) -> None:
            for path, own in pieces.items():
                network.pieces[f"{place}.{path}"] = [replace(piece, name=PREFIXES[part] + piece.name) for piece in own]

        include("language", "language_model", decoder.pieces)
        if not model.pre_process:  # only the first pipeline stage has towers
            return network
        layers = Layers(model.config, runtime.groups)
        for sense, tower in self._towers.items():
            _, projector_part = tower.parts
            model.towers[sense], pieces = build_encoder(tower, layers, runtime.device)
            include(sense, f"towers.{sense}", pieces)
            model.projectors[sense], pieces = build_projector(tower, layers)
            include(projector_part, f"projectors.{sense}", pieces)
            blocks = repeated_blocks(model.towers[sense])
            network.blocks += blocks
            network.compiled_blocks += [block for block in blocks if isinstance(block, EncoderLayer)]
        return network

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights:
        needed_by_part: dict[Part, dict[str, Shape]] = {part: {} for part in PREFIXES}
        for name, shape in needed.items():
            part, own = _split(name)
            needed_by_part[part][own] = shape

        parts: dict[Part, Weights | None] = {"language": self._decoder.open_weights(config, needed_by_part["language"])}
        for tower in self._towers.values():
            sources = (tower.weights, tower.projector_weights(config.train.seed))
            for part, weights in zip(tower.parts, sources, strict=True):
                if isinstance(weights, StoredWeights):
                    unused = [name for name in weights.shapes if UNUSED.search(name)]
                    weights.require_exactly(needed_by_part[part], unused)
                parts[part] = weights
        return _PartWeights(parts)

    def finish(self, network: Network, config: ConfigContainer) -> None:
        from bridge.models.nemotron_omni.sound import ParakeetEncoder
        from bridge.nn.layers import mark

        assert isinstance(config, OmniConfig)
        model: Any = network.module
        self._decoder.finish(replace(network, module=model.language_model), config)
        modules = {"language": model.language_model, **model.towers}
        modules |= {f"{sense}_projector": projector for sense, projector in model.projectors.items()}
        model.frozen = tuple(module for part, module in modules.items() if part in self._freeze)
        for part, module in modules.items():
            for parameter in module.parameters():
                mark(parameter, lr_scale=getattr(config.optimizer.lr_scales, part))
                if isinstance(module, ParakeetEncoder):  # each rank's copy feeds other tokens, so gradients are summed
                    mark(parameter, sequence_parallel=model.config.sequence_parallel)
        model.train()

    def _learns(self, part: Part) -> bool:
        return part in self._trained_parts

    @cached_property
    def _trained_parts(self) -> set[str]:
        return set(self.trainable_parameters)

    def _tower_stack(self, config: ConfigContainer, pack_tokens: int, sense: Sense) -> Stack:
        tower = self._towers[sense]
        shape = tower.shape
        features = pack_tokens * tower.features_per_token / (config.parallel.tensor * config.parallel.context)
        per_channel = features * value_bytes(config)
        kept = [(8 * shape.width + 2 * shape.mlp_width) * per_channel] * shape.layers
        return Stack(kept, shape.width * per_channel, has_backward=self._learns(sense))

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        """Estimates as if all of the pack's tokens were features of the costliest tower."""
        decoder = self._decoder.stacks(config, pack_tokens, stage)
        if stage > 0:
            return decoder
        towers = [self._tower_stack(config, pack_tokens, sense) for sense in self._towers]
        towers.sort(key=lambda stack: (stack.has_backward, sum(stack.kept)))
        return decoder + towers[-1:]

    def other_memory(self, config: ConfigContainer, pack_tokens: int, stage: int, device: str) -> dict[str, float]:
        return self._decoder.other_memory(config, pack_tokens, stage, device)

    def tower_flops(self, tower: Tower, runs: Iterable[int]) -> float:
        """The FLOPs of a tower and its projector in training. `runs` has the tokens of each picture or clip."""
        learns, projector_learns = map(self._learns, tower.parts)
        # A weight costs 2 for each feature in the forward pass, and 2 more for each gradient that is needed.
        per_weight = 2
        if learns:
            per_weight = 4 if self.adapters else 6
        per_projector_weight = 2 + 2 * projector_learns + 2 * (projector_learns or learns)
        projector_weights = sum(map(math.prod, tower.projector_shapes.values()))
        per_token = per_weight * tower.layer_weights * tower.features_per_token
        per_token += per_projector_weight * projector_weights
        per_pair = (12 if learns else 4) * tower.shape.width * tower.shape.layers
        flops = 0
        for tokens in runs:
            features = tokens * tower.features_per_token
            flops += tokens * per_token + features**2 * per_pair
        return float(flops)
