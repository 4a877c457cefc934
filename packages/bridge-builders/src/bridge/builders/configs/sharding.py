"""The `fsdp` and `deepspeed` sections."""

from dataclasses import dataclass
from enum import auto

from pydantic import BaseModel, ConfigDict

from bridge.builders.configs.base import Choice, Params


class ShardingStrategy(Choice):
    FULL_SHARD = auto()
    SHARD_GRAD_OP = auto()
    HYBRID_SHARD = auto()
    HYBRID_SHARD_ZERO2 = auto()
    NO_SHARD = auto()


class AutoWrapPolicy(Choice):
    NO_WRAP = auto()
    TRANSFORMER_BASED_WRAP = auto()
    SIZE_BASED_WRAP = auto()


class StateDictType(Choice):
    FULL_STATE_DICT = auto()
    SHARDED_STATE_DICT = auto()
    LOCAL_STATE_DICT = auto()


class BackwardPrefetch(Choice):
    BACKWARD_PRE = auto()
    BACKWARD_POST = auto()
    NO_PREFETCH = auto()


@dataclass
class FSDPParams(Params):
    enable_fsdp: bool = False
    sharding_strategy: ShardingStrategy = ShardingStrategy.FULL_SHARD
    cpu_offload: bool = False
    mixed_precision: str | None = None
    backward_prefetch: BackwardPrefetch = BackwardPrefetch.BACKWARD_PRE
    forward_prefetch: bool = False
    use_orig_params: bool | None = None
    state_dict_type: StateDictType = StateDictType.FULL_STATE_DICT
    auto_wrap_policy: AutoWrapPolicy = AutoWrapPolicy.NO_WRAP
    min_num_params: int = 100_000
    transformer_layer_cls: str | None = None
    sync_module_states: bool = True


class DeepSpeedParams(BaseModel):
    """Takes any of DeepSpeed's many settings. Training names each one that it does not use."""

    model_config = ConfigDict(extra="allow")

    enable_deepspeed: bool = False
