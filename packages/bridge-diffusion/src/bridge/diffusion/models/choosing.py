"""Finds the family of a pipeline among those that installed packages describe."""

from collections.abc import Mapping
from typing import Any

from bridge.diffusion.models.family import DiffusionFamily
from bridge.training.plugins import offered

GROUP = "bridge.diffusion_models"


def families() -> list[type[DiffusionFamily]]:
    """The diffusion families of all installed packages."""
    return list(offered(GROUP))


def family_of(index: Mapping[str, Any]) -> type[DiffusionFamily] | None:
    """The family that a pipeline's `model_index.json` describes, if any does."""
    return next((family for family in families() if family.describes(index)), None)
