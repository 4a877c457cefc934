"""One rank's share of a packed sample, in the form that the networks read."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from bridge.diffusion.data.common.diffusion_sample import DiffusionSample
from bridge.diffusion.data.packing import NoisedSample
from bridge.nn.segments import Segments, send


def _boundaries(lengths: Tensor | None) -> Tensor:
    assert lengths is not None
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=torch.int32)


def packed_seq_params(sample: DiffusionSample) -> dict[str, PackedSeqParams]:
    """Where a pack's queries and keys begin, without and with padding, for `self_attention` and `cross_attention`."""

    def attending_to(key_lengths: Tensor | None, padded_key_lengths: Tensor | None) -> PackedSeqParams:
        return PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=_boundaries(sample.seq_len_q),
            cu_seqlens_q_padded=_boundaries(sample.seq_len_q_padded),
            cu_seqlens_kv=_boundaries(key_lengths),
            cu_seqlens_kv_padded=_boundaries(padded_key_lengths),
        )

    return {
        "self_attention": attending_to(sample.seq_len_q, sample.seq_len_q_padded),
        "cross_attention": attending_to(sample.seq_len_kv, sample.seq_len_kv_padded),
    }


@dataclass(frozen=True)
class ClipPack:
    """Several clips, end to end. A context-parallel rank holds a run of the tokens, and those clips' whole captions."""

    segments: Segments
    """The clips of the whole pack. A clip's padding is a segment of its own, so no real token sees it."""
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
    """How many rows each row of `text` stands for."""
    captions: Segments
    target: Tensor
    is_real: Tensor
    loss_weights: Tensor
    loss_count: Tensor

    @classmethod
    def of(cls, sample: NoisedSample, guidance: float, context_rank: int = 0, context_ranks: int = 1) -> Self:
        """Cuts one context-parallel rank's share out of a packed sample."""
        assert sample.pos_ids is not None
        assert sample.loss_mask is not None
        bounds = packed_seq_params(sample)["cross_attention"]
        lengths = bounds.cu_seqlens_q.diff().tolist()
        padded_lengths = bounds.cu_seqlens_q_padded.diff().tolist()
        runs = []
        for length, padded_length in zip(lengths, padded_lengths, strict=True):
            runs += [run for run in (length, padded_length - length) if run]
        share = sum(padded_lengths) // context_ranks
        own = slice(context_rank * share, (context_rank + 1) * share)
        owners = Segments.of(padded_lengths).ids[own]
        clips, counts = owners.unique_consecutive(return_counts=True)
        captions = [_distinct_text(sample, bounds, clip) for clip in clips.tolist()]
        texts, repeats = zip(*captions, strict=True)
        return cls(
            segments=Segments.of(runs),
            timesteps=sample.timesteps,
            pooled=sample.pooled,
            guidance=guidance,
            tokens=sample.video[own],
            owners=owners,
            positions=sample.pos_ids[own],
            queries=Segments.of(counts.tolist()),
            text=torch.cat(texts),
            text_repeats=torch.cat(repeats),
            captions=Segments.of(list(map(len, texts))),
            target=sample.target[own],
            is_real=sample.loss_mask[own],
            loss_weights=sample.loss_weights[own],
            loss_count=sample.loss_counts[own].sum(dtype=torch.int32),
        )

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                moved[name] = send(value, device)
            elif isinstance(value, Segments):
                moved[name] = value.to(device)
        return replace(self, **moved)


def _distinct_text(sample: NoisedSample, bounds: PackedSeqParams, clip: int) -> tuple[Tensor, Tensor]:
    """A clip's caption with only one row of its padding, and how many rows each row stands for."""
    assert sample.context_mask is not None
    start = int(bounds.cu_seqlens_kv_padded[clip])
    length = int(bounds.cu_seqlens_kv.diff()[clip])
    real_rows = int(sample.context_mask[start : start + length].sum())
    kept = min(real_rows + 1, length)
    repeats = torch.ones(kept)
    repeats[-1] += length - kept
    return sample.context_embeddings[start : start + kept], repeats
