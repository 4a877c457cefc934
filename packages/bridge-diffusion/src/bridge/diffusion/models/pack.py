"""One rank's share of a packed sample, in the form that the networks read."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from bridge.diffusion.data.common.diffusion_sample import DiffusionSample
from bridge.diffusion.data.packing import NoisedSample
from bridge.nn.segments import Segments, send


def packed_seq_params(sample: DiffusionSample) -> dict[str, PackedSeqParams]:
    """Where a pack's queries and keys begin, without and with padding, for `self_attention` and `cross_attention`."""

    def boundaries(side: str, of: str) -> dict[str, Tensor]:
        lengths = {suffix: getattr(sample, f"seq_len_{of}{suffix}") for suffix in ("", "_padded")}
        return {
            f"cu_seqlens_{side}{suffix}": torch.cat([n.new_zeros(1), n]).cumsum(0, dtype=torch.int32)
            for suffix, n in lengths.items()
        }

    return {
        name: PackedSeqParams(qkv_format="thd", **boundaries("q", "q"), **boundaries("kv", keys))
        for name, keys in (("self_attention", "q"), ("cross_attention", "kv"))
    }


@dataclass(frozen=True)
class Pack:
    """Context-parallel ranks each hold a run of the tokens, and the whole captions of the clips in that run."""

    segments: Segments
    """Of the whole pack. A clip's padding is a segment of its own, so no real token sees it."""
    timesteps: Tensor
    pooled: Tensor | None
    guidance: float
    tokens: Tensor
    owners: Tensor
    """Each token's clip."""
    positions: Tensor
    queries: Segments
    """This rank's tokens, by clip."""
    text: Tensor
    """For each of those clips its caption's rows, then one row that stands for all its zero padding."""
    text_repeats: Tensor
    """How many rows each stands for."""
    captions: Segments
    target: Tensor
    is_real: Tensor
    loss_weights: Tensor
    loss_count: Tensor

    @classmethod
    def of(cls, sample: NoisedSample, guidance: float, context_rank: int = 0, context_ranks: int = 1) -> Self:
        assert sample.pos_ids is not None
        assert sample.loss_mask is not None
        bounds = packed_seq_params(sample)["cross_attention"]
        real, whole = bounds.cu_seqlens_q.diff().tolist(), bounds.cu_seqlens_q_padded.diff().tolist()
        runs = [run for length, total in zip(real, whole, strict=True) for run in (length, total - length) if run]
        size = sum(whole) // context_ranks
        own = slice(context_rank * size, (context_rank + 1) * size)
        owners = Segments.of(whole).ids[own]
        clips, counts = (values.tolist() for values in owners.unique_consecutive(return_counts=True))
        texts, repeats = zip(*(_distinct_text(sample, bounds, clip) for clip in clips), strict=True)
        return cls(
            segments=Segments.of(runs),
            timesteps=sample.timesteps,
            pooled=sample.pooled,
            guidance=guidance,
            tokens=sample.video[own],
            owners=owners,
            positions=sample.pos_ids[own],
            queries=Segments.of(counts),
            text=torch.cat(texts),
            text_repeats=torch.cat(repeats),
            captions=Segments.of(list(map(len, texts))),
            target=sample.target[own],
            is_real=sample.loss_mask[own],
            loss_weights=sample.loss_weights[own],
            loss_count=sample.loss_counts[own].sum(dtype=torch.int32),
        )

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: send(t, device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        moved |= {name: s.to(device) for name, s in vars(self).items() if isinstance(s, Segments)}
        return replace(self, **moved)


def _distinct_text(sample: NoisedSample, bounds: PackedSeqParams, clip: int) -> tuple[Tensor, Tensor]:
    assert sample.context_mask is not None
    start, length = int(bounds.cu_seqlens_kv_padded[clip]), int(bounds.cu_seqlens_kv.diff()[clip])
    kept = min(int(sample.context_mask[start : start + length].sum()) + 1, length)
    repeats = torch.ones(kept)
    repeats[-1] += length - kept
    return sample.context_embeddings[start : start + kept], repeats
