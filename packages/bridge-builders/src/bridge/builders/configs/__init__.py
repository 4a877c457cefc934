"""Oumi's config classes. They load every field, and `docs/oumi-reference.md` says what training does with each."""

from bridge.builders.configs.data import (
    DataParams,
    DatasetParams,
    DatasetSplit,
    DatasetSplitParams,
    MixtureStrategy,
    TrainTarget,
)
from bridge.builders.configs.model import LoraWeightInitialization, ModelParams, PeftParams, PeftSaveMode
from bridge.builders.configs.monitoring import ProfilerParams, ProfilerScheduleParams, TelemetryParams
from bridge.builders.configs.objectives import GkdParams, GoldParams, GrpoParams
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
    "GkdParams",
    "GoldParams",
    "GrpoParams",
    "LoraWeightInitialization",
    "MixedPrecisionDtype",
    "MixtureStrategy",
    "ModelParams",
    "OumiConfigError",
    "PeftParams",
    "PeftSaveMode",
    "ProfilerParams",
    "ProfilerScheduleParams",
    "SchedulerType",
    "ShardingStrategy",
    "StateDictType",
    "TelemetryParams",
    "TrainTarget",
    "TrainerType",
    "TrainingConfig",
    "TrainingParams",
]
