"""LoRA's settings, from the run's config or from an adapter that PEFT wrote."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator
from torch import Tensor

from bridge.errors import ConfigError, ModelError
from bridge.nn.pieces import A, Piece, Shape
from bridge.nn.weights import Renamed, StoredWeights
from bridge.settings import user_path
from bridge.training.config import MAX_LORA_RANK, LoraConfig

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_UNSUPPORTED = ("layer_replication", "lora_bias", "trainable_token_indices")
ALL_LINEAR = "all-linear"
_EVERY_STACK = r"experts\.\w+_proj"
_GATE_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.(gate_proj|w1)\.lora_A")


type Renaming = tuple[str, str]
"""A prefix of a run's names, and what the model's own library calls it."""


def peft_name(name: str, renaming: Renaming | None = None) -> str:
    stored, loaded = renaming or ("", "")
    return _PREFIX + (loaded + name.removeprefix(stored) if name.startswith(stored) else name)


def _by_pattern[T](values: Mapping[str, T], path: str, default: T) -> T:
    return next((value for pattern, value in values.items() if re.fullmatch(rf"(.*\.)?({pattern})", path)), default)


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
    """The paths of modules that the task needs trained in full beside the adapters."""
    train_whole: tuple[str, ...] = ()
    """Further ones, by the ends of their paths: PEFT's `modules_to_save`."""
    keeps_ties: bool | None = None
    """What a stored adapter says of a tied embedding and head that are trained in full."""
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    """As in PEFT, for routed experts: by a regular expression for the end of their path."""
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    stored_stacks: tuple[str, ...] = ()
    """A stored adapter's `target_parameters`."""

    @classmethod
    def from_identity(
        cls, identity: dict[str, Any], dropout: float, renaming: Renaming | None = None
    ) -> "AdapterPlan | None":
        rank = identity["lora.rank"]
        if rank is None:
            return None
        plan = cls(rank, identity["lora.alpha"], dropout, identity["lora.dora"], identity["lora.targets"], renaming)
        ranks, alphas = identity.get("lora.expert_rank") or ({}, {})
        whole = tuple(identity.get("lora.train_whole", ()))
        keeps_ties = identity.get("lora.keeps_ties")
        return replace(plan, train_whole=whole, keeps_ties=keeps_ties, rank_pattern=ranks, alpha_pattern=alphas)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def rank_of(self, layer: str) -> int:
        return _by_pattern(self.rank_pattern, self.loaded_name(layer), self.rank)

    def scale_of(self, layer: str) -> float:
        return _by_pattern(self.alpha_pattern, self.loaded_name(layer), self.alpha) / self.rank_of(layer)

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
        return any(self.matches(target, module) for target in self.targets or [ALL_LINEAR])

    def matches(self, target: str, module: str) -> bool:
        return target == ALL_LINEAR or any(
            f".{name}".endswith(f".{target}") for name in (module, self.peft_name(module))
        )

    def holds_whole(self, name: str) -> bool:
        """Takes a tensor's name in the run, or in a stored adapter."""
        loaded = name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else self.loaded_name(name)
        if loaded.startswith(tuple(f"{module}." for module in self.whole_modules)):
            return True
        return any(self.lies_in(loaded, module) for module in self.train_whole)

    @staticmethod
    def lies_in(loaded_name: str, module: str) -> bool:
        return f".{module}." in f".{loaded_name}"

    def unties(self, tied: Collection[str]) -> bool:
        """Whether the names of one tensor become two tensors. As in PEFT, training just one of them parts them."""
        is_trained = [self.holds_whole(name) for name in tied]
        if not self.train_whole or not any(is_trained) or self.keeps_ties:
            return False
        return self.keeps_ties is False or not all(is_trained)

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
            "lora.expert_rank": [self.rank_pattern, self.alpha_pattern]
            if self.rank_pattern or self.alpha_pattern
            else None,
            "lora.train_whole": sorted(self.train_whole),
            "lora.keeps_ties": self.keeps_ties,
        }


def plan_adapters(
    config: LoraConfig, renaming: Renaming | None = None, whole_modules: tuple[str, ...] = ()
) -> AdapterPlan | None:
    """`whole_modules` are those that the task trains in full, which a stored adapter may hold."""
    if config.adapter is not None:
        return _stored_plan(config, user_path(config.adapter), renaming, whole_modules)
    if config.rank is None:
        return None
    targets = None if config.targets == [ALL_LINEAR] else config.targets
    plan = AdapterPlan(config.rank, config.alpha or 2.0 * config.rank, config.dropout, config.dora, targets, renaming)
    plan = replace(plan, train_whole=tuple(config.train_whole))
    if config.expert_rank in (None, config.rank):
        return plan
    assert config.expert_rank is not None
    ranks = {_EVERY_STACK: config.expert_rank}
    return replace(plan, rank_pattern=ranks, alpha_pattern={_EVERY_STACK: plan.scale * config.expert_rank})


class _PeftConfig(BaseModel):
    """The keys that Bridge implements. Others are kept as extras."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str
    r: int = Field(ge=1, le=MAX_LORA_RANK)
    lora_alpha: float
    use_dora: bool | None = None
    use_rslora: bool | None = None
    init_lora_weights: bool | str | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = None
    target_parameters: list[str] | None = None
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _fit_inside_a_pattern(cls, values: dict[re.Pattern[str], Any] | None) -> dict[re.Pattern[str], Any] | None:
        if any(key.flags != re.UNICODE for key in values or ()):
            raise ValueError("a pattern cannot set flags")
        return values

    def unsupported(self) -> str | None:
        if self.peft_type != "LORA":
            return self.peft_type
        if re.match("pissa|olora|corda|loftq", str(self.init_lora_weights)):  # these start from a changed base
            return "init_lora_weights"
        return next((key for key in _UNSUPPORTED if (self.model_extra or {}).get(key)), None)


def _read_peft_config(path: Path) -> _PeftConfig:
    try:
        return _PeftConfig.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        reason = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
    except (OSError, ValueError) as error:
        reason = str(error)
    raise ConfigError(f"lora.adapter: {path} does not describe a LoRA adapter ({reason}).")


def _stored_plan(
    config: LoraConfig, folder: Path, renaming: Renaming | None, whole_modules: tuple[str, ...]
) -> AdapterPlan:
    stored = _read_peft_config(folder / CONFIG_FILE)
    unsupported = stored.unsupported()
    if unsupported is not None:
        raise ModelError(f"lora.adapter: {folder} uses {unsupported}, which Bridge does not implement.")
    if stored.use_dora and config.dropout:
        raise ConfigError(f"lora.dropout is not supported with DoRA, which {folder} uses.")
    weights = StoredWeights(str(folder), [folder / WEIGHTS_FILE])

    alpha = stored.lora_alpha
    ranks = {key.pattern: rank for key, rank in (stored.rank_pattern or {}).items()}
    alphas = {key.pattern: value for key, value in (stored.alpha_pattern or {}).items()}
    if stored.use_rslora:
        alphas = {key: alphas.get(key, alpha) * math.sqrt(ranks.get(key, stored.r)) for key in ranks | alphas}
        alpha *= math.sqrt(stored.r)
    if any(map(_GATE_OF_ONE_EXPERT.search, weights.shapes)):  # it joins the adapter of the up projection
        ranks[r"experts\.gate_up_proj"] = 2 * stored.r
        alphas[r"experts\.gate_up_proj"] = 2 * alpha

    saved = stored.modules_to_save or []
    if stored.ensure_weight_tying and peft_name("lm_head.weight") in weights.shapes:
        saved = list(dict.fromkeys([*saved, "lm_head"]))  # PEFT lists only the embedding
    return AdapterPlan(
        stored.r,
        alpha,
        config.dropout,
        bool(stored.use_dora),
        targets=None,
        renaming=renaming,
        stored=weights,
        whole_modules=tuple(module for module in saved if module in whole_modules),
        train_whole=tuple(module for module in saved if module not in whole_modules),
        keeps_ties=bool(stored.ensure_weight_tying),
        rank_pattern=ranks,
        alpha_pattern=alphas,
        stored_stacks=tuple(stored.target_parameters or ()),
    )
