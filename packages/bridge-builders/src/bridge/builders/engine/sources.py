"""A run's model, from the files that an Oumi config names."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from bridge.builders.configs import ModelParams
from bridge.builders.models import apply_model_kwargs, freeze
from bridge.builders.processing import load_tokenizer
from bridge.errors import ModelError
from bridge.models.language.families import Family
from bridge.models.language.source import ModelSource
from bridge.training.config import ModelConfig


def stored_names(skeleton: Any, names: Iterable[str]) -> dict[str, str]:
    """From each name in a file to the one in memory. transformers joins all experts of a layer in one tensor."""
    shapes = skeleton.state_dict()
    return {stored: name for name in names for stored in revert_weight_conversion(skeleton, {name: shapes[name]})}


def splits_a_fused_layer(family: Family, frozen: set[str]) -> bool:
    """Megatron holds the queries, keys and values in one parameter, which is trained or frozen as a whole."""
    groups = [names for names in family.names.values() if isinstance(names, tuple) and "{" not in names[0]]
    return any(
        name.replace(f".{member}.", f".{other}.") not in frozen
        for name in frozen
        for group in groups
        for member in group
        for other in group
    )


class AdaptableSource(ModelSource):
    """Trains the transformers model as it is where Megatron's layers would be another model."""

    reason_for_transformers: str | None = None

    def frozen_in(self, model: Any) -> set[str]:
        names = [name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]
        return set(stored_names(self.skeleton, names) if self.family else names)

    def obstacle(self, family: Family) -> str | None:
        raise NotImplementedError

    @cached_property
    def family(self) -> Family | None:
        family = super().family
        if family is None:
            return None
        try:
            self.family = family  # on trial: the architecture and the skeleton read it
            reason = self.architecture and self.obstacle(family)
        except ModelError as error:
            reason = str(error).partition(". ")[0]
        if not reason:
            return family
        vars(self).pop("architecture", None)
        del self.family
        if self.settings.backend is not None:
            raise ModelError(f"model.backend={self.settings.backend}: {reason}. Leave it unset.")
        self.reason_for_transformers = reason
        return None


class Configured(ModelSource):
    """A source with the config and the tokenizer that `params` describe."""

    key = "model.model_name"

    def __init__(self, settings: ModelConfig, params: ModelParams) -> None:
        super().__init__(settings)
        self.params = params
        self.notices: list[str] = []

    @cached_property
    def config(self) -> Any:
        return apply_model_kwargs(super().config, self.params)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.params, self.notices.append)


class StoredSource(Configured, AdaptableSource):
    has_adapters = False

    @cached_property
    def blueprint(self) -> Any:
        """Shapes alone, frozen as the config says."""
        model = copy.deepcopy(self.skeleton)
        freeze(model, self.params.freeze_layers)
        return model

    def check_frozen_paths(self) -> None:
        """Fails on a path that the model lacks."""
        freeze(copy.deepcopy(self.skeleton), self.params.freeze_layers)

    @property
    def frozen(self) -> set[str]:
        return set() if self.has_adapters else self.frozen_in(self.blueprint)

    def obstacle(self, family: Family) -> str | None:
        return "part of a fused layer is frozen" if splits_a_fused_layer(family, self.frozen) else None

    def load_in_transformers(self, dtype: torch.dtype, seed: int = 0) -> Any:
        model = super().load_in_transformers(dtype, seed)
        freeze(model, self.params.freeze_layers)
        return model
