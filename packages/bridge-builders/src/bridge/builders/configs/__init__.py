"""Oumi's config classes. They load every field; what training does with each is in `docs/oumi.md`."""

from bridge.builders.configs.data import (
    DataParams,
    DatasetParams,
    DatasetSplit,
    DatasetSplitParams,
    MixtureStrategy,
    TrainTarget,
)
from bridge.builders.configs.model import LoraWeightInitialization, ModelParams, PeftParams, PeftSaveMode
from bridge.builders.configs.sharding import (
    AutoWrapPolicy,
    BackwardPrefetch,
    DeepSpeedParams,
    FSDPParams,
    ShardingStrategy,
    StateDictType,
)
from bridge.builders.configs.training import MixedPrecisionDtype, SchedulerType, TrainerType, TrainingParams
from bridge.builders.configs.whole import TrainingConfig
from bridge.builders.errors import OumiConfigError

__all__ = [
    "AutoWrapPolicy",
    "BackwardPrefetch",
    "DataParams",
    "DatasetParams",
    "DatasetSplit",
    "DatasetSplitParams",
    "DeepSpeedParams",
    "FSDPParams",
    "LoraWeightInitialization",
    "MixedPrecisionDtype",
    "MixtureStrategy",
    "ModelParams",
    "OumiConfigError",
    "PeftParams",
    "PeftSaveMode",
    "SchedulerType",
    "ShardingStrategy",
    "StateDictType",
    "TrainTarget",
    "TrainerType",
    "TrainingConfig",
    "TrainingParams",
]
