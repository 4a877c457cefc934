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
    """A tensor's part, and its name there."""
    part = next(part for part, prefix in PREFIXES.items() if name.startswith(prefix))
    return part, name.removeprefix(PREFIXES[part])


def _joined(by_part: Mapping[Part, Mapping[str, Shape]]) -> dict[str, Shape]:
    return {PREFIXES[part] + name: shape for part, shapes in by_part.items() for name, shape in shapes.items()}


@dataclass(frozen=True)
class _PartWeights:
    parts: Mapping[Part, Weights | None]

    def read(self, piece: Piece) -> Tensor | None:
        part, name = _split(piece.name)
        weights = self.parts[part]
        return None if weights is None else weights.read(replace(piece, name=name))


class OmniSpec(ModelSpec):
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
            by_part[encoder] = {name: tuple(each.shape) for name, each in tower.skeleton.named_parameters()}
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
        return _split(name)[0]

    def is_frozen(self, name: str) -> bool:
        part, own = _split(name)
        if part in self._freeze:
            return True
        if part == "language":
            return self._decoder.is_frozen(own)
        return (part == "vision" or part == "audio") and not self._towers[part].can_learn(own)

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
        from bridge.models.nemotron_omni.model import OmniModel
        from bridge.nn.layers import Layers

        decoder = self._decoder.construct(config, runtime)
        model = OmniModel(decoder.module, runtime.groups, self._token_multiple)
        network = Network(model, {}, list(decoder.blocks), decoder.compiled_blocks)

        def include(part: Part, place: str, pieces: Mapping[str, list[Piece]]) -> None:
            for path, own in pieces.items():
                network.pieces[f"{place}.{path}"] = [replace(piece, name=PREFIXES[part] + piece.name) for piece in own]

        include("language", "language_model", decoder.pieces)
        layers = Layers(model.config, runtime.groups)
        for sense, tower in self._towers.items() if model.pre_process else ():
            model.towers[sense], pieces = build_encoder(tower, layers, runtime.device)
            include(sense, f"towers.{sense}", pieces)
            model.projectors[sense], pieces = build_projector(tower, layers)
            include(tower.parts[1], f"projectors.{sense}", pieces)
            network.blocks += repeated_blocks(model.towers[sense])
        return network

    def open_weights(self, config: ConfigContainer, needed: dict[str, Shape]) -> Weights:
        def needed_of(part: Part) -> dict[str, Shape]:
            return {_split(name)[1]: shape for name, shape in needed.items() if self.part_of(name) == part}

        parts: dict[Part, Weights | None] = {"language": self._decoder.open_weights(config, needed_of("language"))}
        for tower in self._towers.values():
            for part, weights in zip(
                tower.parts, (tower.weights, tower.projector_weights(config.train.seed)), strict=True
            ):
                if isinstance(weights, StoredWeights):
                    weights.require_exactly(needed_of(part), filter(UNUSED.search, weights.shapes))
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

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        """As if all of the pack's tokens were features of the costliest tower."""
        towers = []
        for sense, tower in self._towers.items() if stage == 0 else ():
            shape, parallel = tower.shape, config.parallel
            features = pack_tokens * tower.features_per_token / (parallel.tensor * parallel.context)
            per_channel = features * value_bytes(config)
            kept = [(8 * shape.width + 2 * shape.mlp_width) * per_channel] * shape.layers
            towers.append(Stack(kept, shape.width * per_channel, has_backward=self._learns(sense)))
        costliest = sorted(towers, key=lambda stack: (stack.has_backward, sum(stack.kept)))[-1:]
        return self._decoder.stacks(config, pack_tokens, stage) + costliest

    def other_memory(self, config: ConfigContainer, pack_tokens: int, stage: int, device: str) -> dict[str, float]:
        return self._decoder.other_memory(config, pack_tokens, stage, device)

    def tower_flops(self, tower: Tower, runs: Iterable[int]) -> float:
        """For pictures or clips of so many tokens each. A weight costs 2 per feature, 4 under LoRA and 6 if trained."""
        learns, projector_learns = map(self._learns, tower.parts)
        per_weight = 2 if not learns else 4 if self.adapters else 6
        per_pair = (12 if learns else 4) * tower.shape.width * tower.shape.layers
        per_projector_weight = 2 + 2 * projector_learns + 2 * (projector_learns or learns)
        per_token = per_weight * tower.layer_weights * tower.features_per_token
        per_token += per_projector_weight * sum(map(math.prod, tower.projector_shapes.values()))
        return float(sum(n * per_token + per_pair * (n * tower.features_per_token) ** 2 for n in runs))
