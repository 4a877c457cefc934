"""A pipeline's transformers. Most have one; Wan 2.2 has an expert for high noise and another for low."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.diffusion.flow import TIMESTEPS
from bridge.errors import ModelError


@dataclass(frozen=True)
class NoiseExpert:
    """One of a pipeline's transformers, and the timesteps that it denoises."""

    folder: str = "transformer"
    label: str = ""
    """Empty for a pipeline's only transformer."""
    timesteps: tuple[float, float] = (-math.inf, math.inf)
    """A half-open range."""

    @property
    def prefix(self) -> str:
        """What the names of its tensors start with in a run."""
        return f"{self.label}." if self.label else ""

    def takes(self, timestep: float) -> bool:
        lowest, beyond = self.timesteps
        return lowest <= timestep < beyond


def experts_of(index: Mapping[str, Any], place: str) -> list[NoiseExpert]:
    """The experts that a pipeline's `model_index.json` describes. `place` names the pipeline in errors."""
    ratio = index.get("boundary_ratio")
    if ratio is None:
        return [NoiseExpert()]
    if not isinstance(ratio, float) or not 0 < ratio < 1:
        raise ModelError(f"{place}: boundary_ratio must be between 0 and 1, and is {str(ratio)[:40]}.")
    boundary = ratio * TIMESTEPS
    return [
        NoiseExpert("transformer", "high_noise", (boundary, math.inf)),
        NoiseExpert("transformer_2", "low_noise", (-math.inf, boundary)),
    ]


def expert_at(experts: Sequence[NoiseExpert], timestep: float) -> NoiseExpert:
    """The expert that denoises a timestep."""
    return next(expert for expert in experts if expert.takes(timestep))


def holder_of(experts: Sequence[NoiseExpert], name: str) -> NoiseExpert:
    """The expert that a tensor of a run belongs to."""
    return next(expert for expert in experts if name.startswith(expert.prefix))
