"""The size of a rank's KV cache while it generates."""

from bridge.models.language.architecture import ATTENTION, Architecture
from bridge.training.config import ConfigContainer
from bridge.training.runtime import hardware

_PACKS_IN_THE_CACHE = 8


def cache_tokens(config: ConfigContainer) -> int:
    """How many tokens the cache may hold."""
    return config.train.cache_tokens or _PACKS_IN_THE_CACHE * hardware.micro_batch_tokens(config)


def cache_bytes(shape: Architecture, config: ConfigContainer) -> int:
    """The bytes of attention's keys and values on one rank, when the cache is full."""
    parallel = config.parallel
    key_heads = max(shape.attention.key_heads // (parallel.tensor * parallel.context), 1)
    layers = shape.pattern.count(ATTENTION) / parallel.pipeline
    per_token = 2 * layers * key_heads * shape.attention.head_size
    value_size = hardware.dtype_of(hardware.precision(config)).itemsize
    return int(cache_tokens(config) * per_token * value_size)
