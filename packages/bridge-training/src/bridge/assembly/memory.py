"""The memory that a run needs on its fullest device, from a model's description."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from bridge.assembly.spec import ModelSpec, Stack
from bridge.assembly.stacked_adapters import StackPlaces
from bridge.nn import nf4
from bridge.nn.loss import logits_per_chunk
from bridge.training.config import ConfigContainer, ParallelConfig
from bridge.training.runtime import hardware

# On a CPU: the libraries and the heap's slack, fitted to the memory benchmark. On a GPU: a typical context.
_RUNTIME_BYTES = {"cpu": 1300 << 20, "cuda": 1500 << 20}
_OUTSIDE_BLOCKS = ""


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


def logit_bytes(
    config: ConfigContainer, device: str, logits: float, is_capped: bool = False, is_trained: bool = True
) -> float:
    """What the fused head and loss holds at once of so many logits."""
    chunk = logits / max(math.ceil(logits / logits_per_chunk(device, is_trained)), 1)
    if config.model.compile is True:
        return chunk * 2 * value_bytes(config)
    fp32_copies = 7 if is_capped else 4
    return chunk * (4 * fp32_copies + 1)  # and a mask of the labels


class _Tensors:
    """What one rank of a pipeline stage holds of a model's tensors."""

    def __init__(self, spec: ModelSpec, config: ConfigContainer, ranks: int, stage: int) -> None:
        self._spec = spec
        self._config = config
        self._width = value_bytes(config)
        self._ranks_of_stage = ranks // config.parallel.pipeline
        self._places = StackPlaces(spec.expert_stacks)
        self._on_host = spec.offloaded_tables(config)
        self.state = dict.fromkeys(("weights", "gradients", "optimizer"), 0.0)
        self.host_bytes = 0.0
        self.head_gradient = 0.0
        """Of the largest shard outside the blocks. It is whole until the backward pass ends."""
        self.gathered: Counter[str] = Counter()
        """The bytes of each block's shards, once they are whole."""
        self.reduced: Counter[str] = Counter()
        """The number of values among those that are trained."""
        self.restored: Counter[str] = Counter()
        """The bytes of each 4-bit weight while it is in use."""
        for name, shape in {**spec.shapes, **spec.adapter_shapes}.items():
            if stage in spec.stages_of(name, config.parallel):
                self._add(name, shape)

    def _add(self, name: str, shape: tuple[int, ...]) -> None:
        spec = self._spec
        config = self._config
        parts = config.parallel.expert if spec.is_expert(name) else config.parallel.tensor
        values = math.prod(shape) / parts
        replicas = self._ranks_of_stage / parts
        if name in self._on_host:
            self.host_bytes += values * self._width
            return
        weight_bytes = values * self._width
        if config.model.quantize and name in spec.quantisable:
            place = self._places.find(name)
            # Megatron's layers join an MLP's gate and up projections, and all of a layer's experts.
            joined = name.replace("gate_proj", "up_proj") if place is None else place.stack
            self.restored[joined] += round(weight_bytes)
            weight_bytes = values * nf4.bytes_per_value(self._width)

        is_trained = spec.is_trained(name)
        is_rounded = config.optimizer.state == "bf16"
        is_sharded = config.parallel.shard and replicas > 1 and spec.is_sharded(name, shape)
        if is_sharded:
            unit = _OUTSIDE_BLOCKS if spec.may_go_unused(name) else spec.block_of(name)
            self.gathered[unit] += round(weight_bytes)
            self.reduced[unit] += round(values) if is_trained else 0
            if is_trained and unit == _OUTSIDE_BLOCKS:
                self.head_gradient = max(self.head_gradient, weight_bytes)
            is_own_master = is_trained and not is_rounded
            weight_bytes = (4 * values if is_own_master else weight_bytes) / replicas
        self.state["weights"] += weight_bytes
        if is_trained:
            moment_bytes = 2 if is_rounded else 4
            master_bytes = 4 if self._width < 4 and not (is_sharded or is_rounded) else 0
            average_bytes = 4 if config.ema.decay else 0
            self.state["gradients"] += 4 * values / (replicas if is_sharded else 1)
            self.state["optimizer"] += (2 * moment_bytes + master_bytes + average_bytes) * values / replicas


def _largest_block(sizes: Counter[str]) -> int:
    return max((size for unit, size in sizes.items() if unit != _OUTSIDE_BLOCKS), default=0)


def _is_recomputed(config: ConfigContainer) -> bool:
    return config.model.recompute not in (False, "auto")


def _kept_bytes(stack: Stack, config: ConfigContainer) -> float:
    if not stack.has_backward:
        return 0
    if not _is_recomputed(config):
        return sum(stack.kept)
    inputs = stack.inputs * len(stack.kept)
    if config.model.recompute != "keep_attention":
        return inputs
    return inputs + (inputs if stack.attended is None else stack.attended)


def _working_bytes(stack: Stack, config: ConfigContainer) -> float:
    """The block at work holds gradients beside its activations, which it makes anew if it is recomputed."""
    if _is_recomputed(config):
        return 2 * (stack.recomputed or max(stack.kept))
    return max(stack.kept) * (1 if stack.has_backward else 2)


def _stage_memory(
    spec: ModelSpec, config: ConfigContainer, ranks: int, pack_tokens: int, copies: int, device: str, stage: int
) -> tuple[dict[str, float], float]:
    """The uses of the device at a step's fullest moment, and the bytes that wait in host memory."""
    tensors = _Tensors(spec, config, ranks, stage)
    lasting = dict(tensors.state)
    on_host = tensors.host_bytes
    if copies > 1:
        reference = _Tensors(spec.without_adapters(), config, ranks, stage)
        lasting["weights"] += (copies - 1) * reference.state["weights"]
        on_host += (copies - 1) * reference.host_bytes

    stacks = spec.stacks(config, pack_tokens, stage)
    packs_in_flight = config.parallel.pipeline - stage
    kept = packs_in_flight * sum(_kept_bytes(stack, config) for stack in stacks)
    if config.model.offload is True:
        on_host += kept
        kept = min(kept, 2 * max(stack.inputs for stack in stacks))  # those on their way
    other = spec.other_memory(config, pack_tokens, stage, device)
    head = other.pop("head", 0)

    width = value_bytes(config)
    outer = tensors.gathered[_OUTSIDE_BLOCKS]
    block = _largest_block(tensors.gathered)
    # Gradients are copied to fp32 to be reduced, and gloo copies them once more.
    reducing = width + 4 + (4 if device == "cpu" else 0)
    # Forwards, a block is held with its own buffer and the last one. Backwards, with the next one's and gradients.
    in_blocks = max(3 * block, block + reducing * _largest_block(tensors.reduced))
    # The last block's output, its norm, the rows at labels, and their gradient.
    last_states = 4 * stacks[0].inputs
    at_head: dict[str, float] = {"activations": kept + last_states, "head": head, "gathered": outer}
    in_a_block: dict[str, float] = {
        "activations": kept + max(_working_bytes(stack, config) for stack in stacks),
        "restored": max(tensors.restored.values(), default=0),
        "gathered": outer + tensors.head_gradient + in_blocks,
    }
    at_the_end: dict[str, float] = {"gathered": max(2 * outer, reducing * tensors.reduced[_OUTSIDE_BLOCKS])}
    moment = max((at_head, in_a_block, at_the_end), key=lambda uses: sum(uses.values()))
    passing = {"activations": 0.0} | {use: size for use, size in moment.items() if size}
    return lasting | passing | other | {"runtime": _RUNTIME_BYTES[device]}, on_host


def estimate_memory(
    spec: ModelSpec, config: ConfigContainer, ranks: int, pack_tokens: int, copies: int = 1, device: str | None = None
) -> dict[str, int]:
    """Bytes by use. `config` has been resolved for the hardware, and `copies` of the weights are held."""
    device = device or hardware.device_type()
    stages = []
    for stage in range(config.parallel.pipeline):
        uses, on_host = _stage_memory(spec, config, ranks, pack_tokens, copies, device, stage)
        if on_host and device == "cpu":
            uses["offloaded"] = on_host
        stages.append({use: round(size) for use, size in uses.items()})
    return max(stages, key=lambda uses: sum(uses.values()))


def estimate_host_memory(spec: ModelSpec, config: ConfigContainer, ranks: int, pack_tokens: int, copies: int) -> int:
    """The bytes that `model.offload` moves from the fullest GPU to its host."""
    stages = range(config.parallel.pipeline)
    return round(max(_stage_memory(spec, config, ranks, pack_tokens, copies, "cuda", stage)[1] for stage in stages))
