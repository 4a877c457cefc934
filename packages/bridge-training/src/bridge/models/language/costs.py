"""What a model costs in arithmetic and memory, from its shapes alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge.models.language.architecture import ATTENTION, MAMBA, MLP, MOE, Architecture, Attention, Mlp
from bridge.models.language.peft_files import AdapterPlan
from bridge.models.language.source import ModelSource
from bridge.nn.loss import LOGITS_PER_CHUNK
from bridge.nn.state_space import CHUNK
from bridge.training.config import ConfigContainer, ParallelConfig
from bridge.training.runtime import hardware

# On a CPU: the libraries and the heap's slack, fitted to the memory benchmark. On a GPU: a typical context.
RUNTIME_BYTES = {"cpu": 1300 << 20, "cuda": 1500 << 20}
# Freed blocks that the allocator cannot reuse, as a share of the activations.
_FRAGMENTATION = 0.15


def optimizer_bytes(config: ConfigContainer) -> int:
    """For each trained value, in fp32: Adam's two moments, a master copy below fp32, and any moving average."""
    return 4 * (2 + (hardware.precision(config) != "fp32") + bool(config.ema.decay))


def _as_if_llama(config: Any, vocab_size: int) -> Architecture:
    """A stand-in for a model that has no family."""
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", None) or 1
    attention = Attention(heads, getattr(config, "num_key_value_heads", None) or heads, hidden // heads, None)
    width = getattr(config, "intermediate_size", None)
    mlp = Mlp(width if isinstance(width, int) else 4 * hidden)
    return Architecture((ATTENTION + MLP,) * config.num_hidden_layers, hidden, vocab_size, True, 0.0, attention, mlp)


@dataclass(frozen=True)
class Costs:
    shape: Architecture
    is_mapped: bool
    head: int
    """Parameters of the output layer, and as many again in the embedding unless tied."""
    dense: int
    experts: int
    adapters: int | None

    @classmethod
    def of(cls, source: ModelSource, plan: AdapterPlan | None) -> "Costs":
        model = source.skeleton
        vocabulary = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        body = {name: p for name, p in model.named_parameters() if all(p is not v for v in vocabulary)}
        experts = sum(p.numel() for name, p in body.items() if ".experts." in name)
        matrices = {name.removesuffix(".weight"): p for name, p in body.items() if p.ndim == 2}
        adapters = plan.rank * sum(sum(p.shape) for name, p in matrices.items() if plan.adapts(name)) if plan else None
        shape = source.architecture or _as_if_llama(source.config.get_text_config(), len(vocabulary[1]))
        dense = sum(p.numel() for p in body.values()) - experts
        return cls(shape, source.architecture is not None, vocabulary[1].numel(), dense, experts, adapters)

    def flops(self, lengths: NDArray[Any], labels: int) -> float:
        """Of the matrix products that training needs: no padding, no recomputation, logits at labels only.

        A weight costs 6 per token, or 4 if frozen. Attention costs 12 per channel for each pair of tokens in view.
        """
        shape, moe = self.shape, self.shape.moe
        active = self.dense + self.experts * (moe.active / moe.experts if moe else 1)
        per_weight = 6 if self.adapters is None else 4
        tokens, pairs = lengths.astype(np.float64), 0.0
        for block in (number for number, kinds in enumerate(shape.blocks) if ATTENTION in kinds):
            seen = np.minimum(tokens, shape.attention.windows.get(block, np.inf))
            pairs += (seen * (seen + 1) / 2 + (tokens - seen) * seen).sum()
        products = (per_weight * active + 6 * (self.adapters or 0)) * tokens.sum() + per_weight * self.head * labels
        return float(products + 12 * shape.attention.heads * shape.attention.head_size * pairs)

    def _kept_per_token(self, kind: str, width: int, is_fused: bool) -> float:
        """Bytes that one layer keeps for the backward pass. `width` is that of one value."""
        shape, hidden = self.shape, self.shape.hidden_size
        # Unfused, each step keeps its own fp32 inputs. A frozen product keeps none; its adapter may.
        norm = 2 * hidden * width + (0 if is_fused else hidden * (4 if width == 4 else 6))

        def mlp(part: Mlp) -> float:
            return (sum(part.inputs) + part.width) * width + (0 if is_fused else part.width * (4 if width == 4 else 8))

        if kind == ATTENTION:
            return norm + 2 * (shape.attention.heads + shape.attention.key_heads) * shape.attention.head_size * width
        if kind == MOE and (moe := shape.moe):
            return norm + moe.active * (mlp(moe.expert) + 2 * hidden * width) + (mlp(moe.shared) if moe.shared else 0)
        if kind == MAMBA and (mamba := shape.mamba):
            inner = mamba.heads * mamba.head_size
            return norm + 4 * (16 * inner + 3 * CHUNK * mamba.heads + 3 * inner * mamba.state_size / CHUNK)
        return norm + mlp(shape.mlp)

    def held(self, parallel: ParallelConfig, stage: int) -> tuple[float, float]:
        """The parameters on one rank of a pipeline stage: the dense ones, and those of routed experts."""
        shape, ends = self.shape, [stage == 0, stage == parallel.pipeline - 1]
        share = len(shape.stages(parallel.pipeline, parallel.stage_layers)[stage]) / len(shape.pattern)
        vocabularies = max(ends) if shape.tied_embeddings else sum(ends)
        return (share * self.dense + vocabularies * self.head) / parallel.tensor, share * self.experts / parallel.expert

    def memory(
        self, config: ConfigContainer, ranks: int, pack_tokens: int, model_copies: int, device: str | None = None
    ) -> dict[str, int]:
        """Bytes by use, on the fullest pipeline stage. `config` has been resolved for the hardware."""
        parallel, shape, device = config.parallel, self.shape, device or hardware.device_type()
        width = hardware.dtype_of(hardware.precision(config)).itemsize
        tokens = pack_tokens / parallel.context
        is_fused = self.is_mapped and config.model.compile is True
        head = self.head / parallel.tensor

        def stage_memory(number: int, pattern: str) -> dict[str, int]:
            is_last, share = number == parallel.pipeline - 1, len(pattern) / len(shape.pattern)
            dense, experts = self.held(parallel, number)
            weights = (dense + experts) * width * model_copies
            if self.adapters is not None:
                dense, experts = share * self.adapters / parallel.tensor, 0
            stage_ranks = ranks / parallel.pipeline
            owned = (dense * parallel.tensor + experts * parallel.expert) / stage_ranks

            layers = [self._kept_per_token(kind, width, is_fused) for kind in pattern]
            kept = len(layers) * shape.hidden_size * width if config.model.recompute else sum(layers)
            activations = (kept * (parallel.pipeline - number) + 2 * max(layers)) * tokens / parallel.tensor
            logits = min(tokens * head / shape.hidden_size, LOGITS_PER_CHUNK[device]) * (2 * width if is_fused else 16)
            head_gradient = 4 * head if self.adapters is None else 0
            uses = {
                "weights": weights,
                "gradients": 4 * (dense + experts),
                "optimizer": owned * optimizer_bytes(config),
                "activations": activations * (1 + _FRAGMENTATION),
                "head": is_last * (logits + head_gradient),
                "runtime": RUNTIME_BYTES[device],
            }
            return {use: round(size) for use, size in uses.items()}

        stages = enumerate(shape.stages(parallel.pipeline, parallel.stage_layers))
        return max((stage_memory(*stage) for stage in stages), key=lambda uses: sum(uses.values()))
