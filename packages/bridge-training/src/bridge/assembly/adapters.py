"""LoRA's settings, from the run's config or from an adapter that PEFT wrote."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from bridge.errors import ConfigError, ModelError
from bridge.nn.pieces import A, Piece, Shape
from bridge.nn.weights import Renamed, StoredWeights
from bridge.settings import user_path
from bridge.training.config import LoraConfig

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_UNSUPPORTED = (
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "target_parameters",
    "layer_replication",
    "lora_bias",
)


type Renaming = tuple[str, str]
"""A prefix of a run's names, and what the model's own library calls it."""


def peft_name(name: str, renaming: Renaming | None = None) -> str:
    stored, loaded = renaming or ("", "")
    return _PREFIX + (loaded + name.removeprefix(stored) if name.startswith(stored) else name)


@dataclass(frozen=True)
class AdapterPlan:
    rank: int
    alpha: float
    dropout: float
    dora: bool
    targets: list[str] | None
    """None means every linear layer but the head, or else those that `stored` adapts."""
    renaming: Renaming | None = None
    stored: StoredWeights | None = None
    whole_modules: tuple[str, ...] = ()
    """Trained in full beside the adapters: PEFT's `modules_to_save`."""

    @classmethod
    def from_identity(
        cls, identity: dict[str, Any], dropout: float, renaming: Renaming | None = None
    ) -> "AdapterPlan | None":
        if (rank := identity["lora.rank"]) is None:
            return None
        return cls(rank, identity["lora.alpha"], dropout, identity["lora.dora"], identity["lora.targets"], renaming)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def peft_name(self, name: str) -> str:
        return peft_name(name, self.renaming)

    def loaded_name(self, name: str) -> str:
        return self.peft_name(name).removeprefix(_PREFIX)

    def with_stored_names(self, rename: Callable[[str], str]) -> "AdapterPlan":
        """For a stored adapter that was made on another class of the same model."""
        if self.stored is None:
            return self

        def renamed(name: str) -> list[str]:
            return [_PREFIX + rename(name.removeprefix(_PREFIX)) if name.startswith(_PREFIX) else name]

        return replace(self, stored=Renamed(self.stored, renamed))

    def adapts(self, module: str) -> bool:
        if self.stored is not None:
            return self.peft_name(f"{module}.{A}") in self.stored.shapes
        return self.targets is None or any(self.matches(target, module) for target in self.targets)

    def matches(self, target: str, module: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for name in (module, self.peft_name(module)))

    def holds_whole(self, name: str) -> bool:
        """Takes a tensor's name in the run, or in a stored adapter."""
        loaded = name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else self.loaded_name(name)
        return loaded.startswith(tuple(f"{module}." for module in self.whole_modules))

    def stored_whole_shape(self, name: str) -> Shape | None:
        """Of a whole tensor that the stored adapter brings."""
        if self.stored is None or not self.holds_whole(name):
            return None
        return self.stored.shapes.get(self.peft_name(name))

    def require_stored(self, shapes: Mapping[str, Shape]) -> None:
        """A stored adapter must have just these tensors."""
        if self.stored is not None:
            expected = {self.peft_name(name): shape for name, shape in shapes.items()}
            self.stored.require_exactly(expected, filter(self.holds_whole, self.stored.shapes))

    def read(self, piece: Piece) -> Tensor:
        assert self.stored is not None
        return self.stored.read(replace(piece, name=self.peft_name(piece.name)))

    def identity(self) -> dict[str, Any]:
        start = self.stored and f"sha256:{self.stored.fingerprint}"
        targets = self.targets and sorted(self.targets)
        return {
            "lora.rank": self.rank,
            "lora.alpha": self.alpha,
            "lora.dora": self.dora,
            "lora.targets": targets,
            "lora.adapter": start,
        }


def plan_adapters(
    config: LoraConfig, renaming: Renaming | None = None, whole_modules: tuple[str, ...] = ()
) -> AdapterPlan | None:
    """`whole_modules` are those that a stored adapter may hold in full."""
    if config.rank is not None:
        targets = None if config.targets == ["all-linear"] else config.targets
        return AdapterPlan(
            config.rank, config.alpha or 2.0 * config.rank, config.dropout, config.dora, targets, renaming
        )
    if config.adapter is None:
        return None
    folder = user_path(config.adapter)
    try:
        stored = json.loads((folder / CONFIG_FILE).read_bytes())
        rank, alpha, kind = int(stored["r"]), float(stored["lora_alpha"]), stored["peft_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"lora.adapter: {folder / CONFIG_FILE} does not describe a LoRA adapter ({error}).") from None
    starts_from_changed_base = re.match("pissa|olora|corda|loftq", str(stored.get("init_lora_weights")))
    if all(module in whole_modules for module in stored.get("modules_to_save") or ()):
        whole_modules = tuple(stored.pop("modules_to_save", None) or ())
    unsupported = [key for key in _UNSUPPORTED if stored.get(key)] + ["init_lora_weights"] * bool(
        starts_from_changed_base
    )
    if kind != "LORA" or unsupported:
        raise ModelError(
            f"lora.adapter: {folder} uses {unsupported[0] if unsupported else kind}, which Bridge does not implement."
        )
    if stored.get("use_dora") and config.dropout:
        raise ConfigError(f"lora.dropout is not supported with DoRA, which {folder} uses.")
    alpha *= math.sqrt(rank) if stored.get("use_rslora") else 1
    weights = StoredWeights(str(folder), [folder / WEIGHTS_FILE])
    return AdapterPlan(
        rank, alpha, config.dropout, bool(stored.get("use_dora")), None, renaming, weights, whole_modules
    )
