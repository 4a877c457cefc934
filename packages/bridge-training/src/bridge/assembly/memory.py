"""The memory that a run needs on its fullest device, from a model's description."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bridge.assembly.spec import ModelSpec
from bridge.nn.loss import LOGITS_PER_CHUNK
from bridge.training.config import ConfigContainer, ParallelConfig
from bridge.training.runtime import hardware

# On a CPU: the libraries and the heap's slack, fitted to the memory benchmark. On a GPU: a typical context.
_RUNTIME_BYTES = {"cpu": 1300 << 20, "cuda": 1500 << 20}


class Held(NamedTuple):
    """The values of one pipeline stage, over all of its ranks."""

    dense: int
    experts: int

    def on_one_rank(self, parallel: ParallelConfig) -> float:
        return self.dense / parallel.tensor + self.experts / parallel.expert


def value_bytes(config: ConfigContainer) -> int:
    return hardware.dtype_of(hardware.precision(config)).itemsize


def held_by_stage(spec: ModelSpec, sizes: Mapping[str, int], parallel: ParallelConfig, stage: int) -> Held:
    own = {name: size for name, size in sizes.items() if stage in spec.stages_of(name, parallel)}
    experts = sum(size for name, size in own.items() if spec.is_expert(name))
    return Held(sum(own.values()) - experts, experts)


def logit_bytes(config: ConfigContainer, device: str, logits: float, is_capped: bool = False) -> float:
    """What the fused head and loss holds at once of so many logits."""
    chunk = min(logits, LOGITS_PER_CHUNK[device])
    if config.model.compile is True:
        return chunk * 2 * value_bytes(config)
    fp32_copies = 6 if is_capped else 4
    return chunk * 4 * fp32_copies


def estimate_memory(
    spec: ModelSpec, config: ConfigContainer, ranks: int, pack_tokens: int, copies: int = 1, device: str | None = None
) -> dict[str, int]:
    """Bytes by use. `config` has been resolved for the hardware, and `copies` of the weights are held."""
    parallel = config.parallel
    device = device or hardware.device_type()
    sizes = {name: math.prod(shape) for name, shape in spec.shapes.items()}
    trained_sizes = spec.trained_sizes
    # Adam's two moments, a master copy below fp32, and any moving average.
    fp32_states = 2 + (hardware.precision(config) != "fp32") + bool(config.ema.decay)

    def stage_memory(stage: int) -> dict[str, int]:
        weights = held_by_stage(spec, sizes, parallel, stage)
        trained = held_by_stage(spec, trained_sizes, parallel, stage)
        uses = {
            "weights": copies * value_bytes(config) * weights.on_one_rank(parallel),
            "gradients": 4 * trained.on_one_rank(parallel),
            "optimizer": 4 * fp32_states * sum(trained) / (ranks / parallel.pipeline),
            "activations": _activation_bytes(spec, config, pack_tokens, stage),
            **spec.other_memory(config, pack_tokens, stage, device),
            "runtime": _RUNTIME_BYTES[device],
        }
        return {use: round(size) for use, size in uses.items()}

    return max(map(stage_memory, range(parallel.pipeline)), key=lambda uses: sum(uses.values()))


def _activation_bytes(spec: ModelSpec, config: ConfigContainer, pack_tokens: int, stage: int) -> float:
    stacks = spec.stacks(config, pack_tokens, stage)
    kept = 0.0
    for stack in stacks:
        if stack.has_backward:
            kept += stack.inputs * len(stack.kept) if config.model.recompute else sum(stack.kept)
    packs_in_flight = config.parallel.pipeline - stage
    # The block at work holds its activations and their gradients.
    at_work = 2 * max(block for stack in stacks for block in stack.kept)
    return kept * packs_in_flight + at_work
