"""What the towers add to a decoder's arithmetic and memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch import nn

from bridge.data.encoder import Sequence
from bridge.models.language.costs import optimizer_bytes
from bridge.models.language.peft_files import AdapterPlan
from bridge.models.nemotron_omni.config import OmniConfig
from bridge.models.nemotron_omni.towers import Tower
from bridge.training.runtime import hardware


@dataclass(frozen=True)
class TowerCosts:
    tower: Tower
    weights: int
    products: int
    """The weights of its layers, which every feature meets."""
    trained: int
    projector: int
    trains_projector: bool

    @classmethod
    def of(cls, tower: Tower, config: OmniConfig, adapters: AdapterPlan | None) -> Self:
        modules = {name: m for name, m in tower.skeleton.named_modules() if isinstance(m, nn.Linear | nn.Conv1d)}
        matrices = {name: m.weight.shape for name, m in modules.items() if "layer" in name}
        trained = weights = tower.skeleton.num_parameters()
        if adapters:
            trained = adapters.rank * sum(sum(shape) for name, shape in matrices.items() if adapters.adapts(name))
        is_trained, trains_projector = (part not in config.model.freeze for part in tower.parts)
        products, projector = (sum(map(math.prod, s.values())) for s in (matrices, tower.projector_shapes))
        return cls(tower, weights, products, trained * is_trained, projector, trains_projector)

    def flops(self, runs: Iterable[int]) -> float:
        """For pictures or clips of so many tokens each. A weight costs 2 per feature, 4 under LoRA and 6 if trained."""
        shape, per_token = self.tower.shape, self.tower.features_per_token
        per_weight = 6 if self.trained == self.weights else 4 if self.trained else 2
        per_pair = (12 if self.trained else 4) * shape.width * shape.layers
        projector = (2 + 2 * self.trains_projector + 2 * (self.trains_projector or self.trained > 0)) * self.projector
        return float(
            sum(
                n * (per_weight * self.products * per_token + projector) + per_pair * (n * per_token) ** 2 for n in runs
            )
        )

    def runs(self, sequence: Sequence) -> list[int]:
        """The lengths of the runs of this tower's placeholder."""
        is_feature = (sequence.tokens == self.tower.token).astype("i1")
        edges = (is_feature[1:] != is_feature[:-1]).nonzero()[0].tolist()
        edges = [-1] * int(is_feature[0]) + edges + [len(sequence) - 1] * int(is_feature[-1])
        return [stop - start for start, stop in zip(edges[::2], edges[1::2], strict=True)]

    def memory(self, config: OmniConfig, ranks: int, tokens: float) -> dict[str, float]:
        """Bytes by use, on the first pipeline stage, for a pack with so many of this tower's tokens."""
        parallel, shape = config.parallel, self.tower.shape
        width = hardware.dtype_of(hardware.precision(config)).itemsize
        trained = self.trained + self.projector * self.trains_projector
        layer = (8 * shape.width + 2 * shape.mlp_width) * width
        kept = shape.layers * (shape.width * width if config.model.recompute else layer) if self.trained else 0
        features = tokens * self.tower.features_per_token / (parallel.tensor * parallel.context)
        return {
            "weights": (self.weights + self.projector) * width / parallel.tensor,
            "gradients": 4 * trained / parallel.tensor,
            "optimizer": trained * optimizer_bytes(config) * parallel.pipeline / ranks,
            "activations": (kept * parallel.pipeline + layer) * features,
        }
