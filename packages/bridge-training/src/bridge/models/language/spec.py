"""What a decoder's two descriptions share: `MappedSpec` for Megatron's layers, and `AsIsSpec` for transformers'."""

import math
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import Trained
from bridge.assembly.memory import logit_bytes, value_bytes
from bridge.assembly.spec import ModelSpec, Stack
from bridge.assembly.tiling import TILE_TOKENS
from bridge.errors import ModelError
from bridge.models.language.architecture import ATTENTION, MAMBA, MLP, MOE, Architecture, Mlp
from bridge.models.language.source import ModelSource
from bridge.models.language.vocabulary import GrownWeights, vocabulary_tensors
from bridge.nn.pieces import Piece, Shape
from bridge.nn.stacks import StackHost, library_stacks
from bridge.nn.state_space import CHUNK
from bridge.nn.weights import StoredWeights
from bridge.training.config import ConfigContainer, ParallelConfig
from bridge.training.runtime import hardware

LANGUAGE = "language"
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")
_TIE_CHECK_ROWS = 64
# Their fused kernels read the weight of `out_proj` and would miss its adapter, so PEFT refuses one.
_FUSED_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# Freed blocks that the allocator cannot reuse, as a share of the activations.
_FRAGMENTATION = 0.15


def linear_layers_of(model: Any) -> dict[str, Shape]:
    """Of a transformers model, all but the head. Routers and routed experts are modules of other classes."""
    head = model.get_output_embeddings()
    layers: dict[str, Shape] = {}
    for name, module in model.named_modules():
        if type(module) is Conv1D:
            layers[name] = tuple(module.weight.T.shape)
        elif type(module) is nn.Linear and module is not head:
            layers[name] = tuple(module.weight.shape)
    return layers


def require_equal_copies(weights: StoredWeights, first: str, second: str) -> None:
    """For a tied weight that was stored under both of its names."""
    shape = weights.shapes[first]
    corner = (min(shape[0], _TIE_CHECK_ROWS), *shape[1:])
    pieces = (Piece(name, shape, (0,) * len(shape), corner) for name in (first, second))
    if weights.shapes[second] != shape or not torch.equal(*map(weights.read, pieces)):
        raise ModelError(
            f"{weights.name} sets tie_word_embeddings, but {second} differs from {first}. Correct its config.json."
        )


class DecoderSpec(ModelSpec):
    has_soft_cap = False
    """On its logits."""

    def __init__(self, source: ModelSource, adapters: AdapterPlan | None) -> None:
        super().__init__(adapters)
        self.source = source
        source.untie_for(adapters)

    @property
    @abstractmethod
    def architecture(self) -> Architecture:
        """What the counts of arithmetic and activations take the model for."""

    @property
    @abstractmethod
    def balances_experts(self) -> bool:
        """Whether the model gets a load-balancing loss."""

    @abstractmethod
    def exported_tensors(
        self, checkpoint: Trained, plan: AdapterPlan | None, dtype: torch.dtype, seed: int
    ) -> Iterator[tuple[str, Tensor]]:
        """The trained model, under the names that transformers stores."""

    def run_name(self, loaded_name: str) -> str:
        """What runs call a tensor of the transformers model."""
        return loaded_name

    def with_new_tokens(self, weights: StoredWeights) -> StoredWeights:
        """`weights` are the source's, under the run's names."""
        if self.source.growth is None:
            return weights
        names = [self.run_name(name) for name in vocabulary_tensors(self.source.skeleton)]
        return GrownWeights(weights, names, self.source.growth)

    @cached_property
    def expert_stacks(self) -> dict[str, Shape]:
        stacks = {}
        for path, module in self.source.skeleton.named_modules():
            for name in library_stacks(module):
                stacks[self.run_name(f"{path}.{name}")] = tuple(StackHost(module, name).weight.shape)
        return stacks

    @property
    def tied_names(self) -> tuple[str, ...]:
        return self.source.tied_names

    def is_default_target(self, layer: str) -> bool:
        return not (layer.endswith(".out_proj") and self.source.config.model_type in _FUSED_MAMBA_TYPES)

    def offloaded_tables(self, config: ConfigContainer) -> Collection[str]:
        """A rank's share of a divided table is small already."""
        if config.model.offload is not True or config.parallel.shard or config.parallel.tensor > 1:
            return ()
        model = self.source.skeleton
        table = model.get_input_embeddings()
        if type(table) is not nn.Embedding or self.tied_names:
            return ()
        name = next(self.run_name(name) for name, each in model.named_parameters() if each is table.weight)
        return () if self.is_trained(name) or (self.is_saved(name) and not self.is_reference) else (name,)

    def check(self, config: ConfigContainer) -> list[str]:
        notices = super().check(config)
        quantisation = self.source.quantisation
        if quantisation is not None and config.model.quantize is None:
            notices.append(
                f"{self.source.name} was published in {quantisation['quant_method']}, and is trained and exported "
                "unquantised; with LoRA, model.quantize=nf4 holds it in 4 bits"
            )
        return notices

    def part_of(self, name: str) -> str:
        return LANGUAGE

    def is_expert(self, name: str) -> bool:
        return ".experts." in name

    @cached_property
    def _tables(self) -> set[str]:
        """The embeddings, in which a token looks up one row."""
        modules = self.source.skeleton.named_modules()
        return {self.run_name(f"{name}.weight") for name, module in modules if isinstance(module, nn.Embedding)}

    @cached_property
    def head_name(self) -> str | None:
        """Of the output layer's weight. A tied one is the embedding."""
        model = self.source.skeleton
        weight = getattr(model.get_output_embeddings(), "weight", None)
        return next((self.run_name(name) for name, each in model.named_parameters() if each is weight), None)

    @property
    def head_size(self) -> int:
        return self.architecture.vocab_size * self.architecture.hidden_size

    def stages_of(self, name: str, parallel: ParallelConfig) -> Collection[int]:
        last = parallel.pipeline - 1
        if last == 0:
            return (0,)
        number = _LAYER_NUMBER.search(name)
        if number:
            sizes = self.architecture.stage_sizes(parallel.pipeline, parallel.stage_layers)
            return (int(np.searchsorted(np.cumsum(sizes), int(number[1]), side="right")),)
        if name in self._tables:
            return (0, last) if name == self.head_name else (0,)
        return (last,)

    @cached_property
    def _flops_per_token(self) -> float:
        """A weight costs 6, or 4 if it is frozen."""
        moe = self.architecture.moe
        total = 0.0
        for name, shape in {**self.shapes, **self.adapter_shapes}.items():
            if name not in self._tables and name != self.head_name and self.part_of(name) == LANGUAGE:
                share = moe.active / moe.experts if moe and self.is_expert(name) else 1
                total += (6 if self.is_trained(name) else 4) * share * math.prod(shape)
        return total

    @property
    def _trains_head(self) -> bool:
        return self.head_name is not None and self.is_trained(self.head_name)

    def flops(self, lengths: NDArray[Any], labels: int) -> float:
        """Of the matrix products that training needs: no padding, no recomputation, logits at labels only.

        Attention costs 12 per channel for each pair of tokens in view.
        """
        attention = self.architecture.attention
        tokens = lengths.astype(np.float64)
        pairs = 0.0
        for block, kinds in enumerate(self.architecture.blocks):
            if ATTENTION in kinds:
                seen = np.minimum(tokens, attention.windows.get(block, np.inf))
                pairs += (seen * (seen + 1) / 2 + (tokens - seen) * seen).sum()
        head = (6 if self._trains_head else 4) * self.head_size * labels
        return float(self._flops_per_token * tokens.sum() + head + 12 * attention.heads * attention.head_size * pairs)

    def _kept_by_norm(self, width: int, is_fused: bool) -> int:
        """Unfused, each step keeps its own fp32 inputs. A frozen product keeps none; its adapter may."""
        hidden = self.architecture.hidden_size
        return 2 * hidden * width + (0 if is_fused else hidden * (4 if width == 4 else 6))

    def _kept_per_token(self, kind: str, width: int, is_fused: bool) -> float:
        """Bytes that one layer keeps for the backward pass. `width` is that of one value."""
        shape = self.architecture
        hidden = shape.hidden_size
        norm = self._kept_by_norm(width, is_fused)

        def mlp(part: Mlp) -> float:
            return (sum(part.inputs) + part.width) * width + (0 if is_fused else part.width * (4 if width == 4 else 8))

        if kind == ATTENTION:
            return norm + 2 * (shape.attention.heads + shape.attention.key_heads) * shape.attention.head_size * width
        moe = shape.moe
        if kind == MOE and moe:
            return norm + moe.active * (mlp(moe.expert) + 2 * hidden * width) + (mlp(moe.shared) if moe.shared else 0)
        mamba = shape.mamba
        if kind == MAMBA and mamba:
            inner = mamba.heads * mamba.head_size
            return norm + 4 * (16 * inner + 3 * CHUNK * mamba.heads + 3 * inner * mamba.state_size / CHUNK)
        return norm + mlp(shape.mlp)

    def stacks(self, config: ConfigContainer, pack_tokens: int, stage: int) -> list[Stack]:
        parallel = config.parallel
        width = value_bytes(config)
        is_fused = self.is_packed and config.model.compile is True
        tokens = (1 + _FRAGMENTATION) * pack_tokens / (parallel.context * parallel.tensor)
        shape = self.architecture
        pattern = shape.stages(parallel.pipeline, parallel.stage_layers)[stage]
        # Megatron's attention and MLP are a block each.
        blocks = shape.blocks if self.source.family is None else pattern
        inputs = tokens * shape.hidden_size * width
        tile_tokens = min(tokens, (1 + _FRAGMENTATION) * TILE_TOKENS[hardware.device_type()])

        def kept(kind: str) -> float:
            return tokens * self._kept_per_token(kind, width, is_fused)

        def recomputed(kind: str) -> float:
            if kind != MLP:
                return kept(kind)
            outside_tiles = tokens * self._kept_by_norm(width, is_fused)
            return outside_tiles + (kept(kind) - outside_tiles) * tile_tokens / tokens

        attended = pattern.count(ATTENTION) * tokens * shape.attention.heads * shape.attention.head_size * width
        most_recomputed = max(sum(map(recomputed, block)) for block in blocks)
        return [Stack([sum(map(kept, block)) for block in blocks], inputs, True, attended, most_recomputed)]

    def other_memory(self, config: ConfigContainer, pack_tokens: int, stage: int, device: str) -> dict[str, float]:
        parallel = config.parallel
        if stage < parallel.pipeline - 1:
            return {"head": 0}
        logits = pack_tokens * self.architecture.vocab_size / (parallel.context * parallel.tensor)
        gradient = 4 * self.head_size / parallel.tensor if self._trains_head else 0
        return {"head": self._logit_bytes(config, device, logits) + gradient}

    def _logit_bytes(self, config: ConfigContainer, device: str, logits: float) -> float:
        return logit_bytes(config, device, logits, self.has_soft_cap, self._trains_head)
