"""A decoder whose placeholders are replaced by the features of its towers, one for one.

The towers are on the first pipeline stage. A context-parallel rank encodes only the items that reach
into its own run of tokens, so that features never travel between those ranks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from bridge.models.language.pack import Pack
from bridge.nn.segments import Segments, send


def _boundaries(shape: torch.Size | None, packing: PackedSeqParams | None, mask: Tensor | None) -> list[int]:
    """Of the sequences, among the batch's tokens laid end to end. Padding is a sequence of its own."""
    if packing is not None:
        edges = (packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded).tolist()
    elif shape is not None:
        edges = list(range(0, shape.numel() + 1, shape[1]))
    else:
        raise ValueError("a stage without token ids needs packed_seq_params, to know where sequences end")
    if mask is not None and mask.ndim == 2:
        changes = (mask.flatten().long().diff().nonzero()[:, 0] + 1).tolist()
        edges += [edge for edge in changes if edge < edges[-1]]
    return sorted(set(edges))


class OmniModel(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, language_model: Any, groups: ProcessGroupCollection, token_multiple: int) -> None:
        super().__init__(language_model.config)
        self.language_model, self.pg_collection, self._token_multiple = language_model, groups, token_multiple
        self.pre_process, self.post_process = language_model.pre_process, language_model.post_process
        self.share_embeddings_and_output_weights = language_model.share_embeddings_and_output_weights
        self.towers, self.projectors = nn.ModuleDict(), nn.ModuleDict()
        self.frozen: tuple[nn.Module, ...] = ()
        self.latest_pack: Pack | None = None
        self._is_encoding = False

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        return self.language_model.shared_embedding_or_output_weight()

    def set_input_tensor(self, input_tensor: Any) -> None:
        self.language_model.set_input_tensor(input_tensor)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen:
            module.eval()
        return self

    def real_values(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """For inspection. A tower's tensors are taken whole."""
        return (lambda values: values) if self._is_encoding else self.language_model.real_values(like)

    def forward(
        self,
        *,
        images: Tensor | None = None,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        sound_clips: Tensor | None = None,
        sound_length: Tensor | None = None,
        imgs_sizes: Tensor | None = None,
        num_frames: Tensor | None = None,
        num_image_tiles: Tensor | None = None,
        vision_packed_seq_params: PackedSeqParams | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        row_weights: list[float] | None = None,
        per_token: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Each token's loss, [rows, length]; without `labels`, logits; before the last stage, hidden states.

        Under context parallelism the losses come with a mask of this rank's labels. `position_ids`,
        `num_image_tiles` and `vision_packed_seq_params` follow from the other arguments, and are not read.
        `row_weights` weigh each sequence's load-balancing loss; the default is its length. Without `per_token`,
        each label gets their mean loss. That has the same sum, and saves computing the logits twice.
        """
        edges = _boundaries(None if input_ids is None else input_ids.shape, packed_seq_params, attention_mask)
        is_scored = None if labels is None else (labels >= 0) & (True if loss_mask is None else loss_mask != 0)
        pack, ids, start = self._pack(edges, input_ids, labels, is_scored, row_weights)
        self.latest_pack, embedded = pack, None
        if self.pre_process:
            media = {"vision": (images, imgs_sizes, num_frames), "audio": (sound_clips, sound_length)}
            embedded = self._embed(pack, ids, start, media)
        if not self.post_process:
            return self.language_model(pack, embedded=embedded)
        assert input_ids is not None
        if labels is None or is_scored is None:
            values = self.language_model.logits(pack, embedded)
        else:
            values, count = self.language_model(pack, per_token, embedded), len(pack.labels)
            values = values if per_token else (values / max(count, 1)).expand(count)

        def spread(own: Tensor) -> Tensor:
            whole = own.new_zeros(input_ids.numel(), *own.shape[1:]).index_copy(0, start + pack.label_places, own)
            return whole.unflatten(0, input_ids.shape)

        if self.pg_collection.cp.size() == 1 or is_scored is None:
            return spread(values)
        return spread(values), spread(torch.ones_like(values)) * (is_scored if loss_mask is None else loss_mask)

    def _pack(
        self,
        edges: list[int],
        input_ids: Tensor | None,
        labels: Tensor | None,
        is_scored: Tensor | None,
        row_weights: list[float] | None,
    ) -> tuple[Pack, Tensor, int]:
        """The decoder's pack, all of its tokens, and the place of the first that this context-parallel rank holds."""
        device, context, total = next(self.parameters()).device, self.pg_collection.cp, edges[-1]
        lengths, padding = [b - a for a, b in pairwise(edges)], -total % self._token_multiple
        segments = Segments.of(lengths + [padding] * bool(padding)).to(device)
        size = (total + padding) // context.size()
        own = slice(start := context.rank() * size, start + size)

        def fitted(values: Tensor | None, default: int) -> Tensor:
            flat = segments.ids.new_full((total,), default) if values is None else values.flatten()[:total].long()
            return F.pad(flat, (0, padding))

        if is_scored is not None and is_scored.numel() > total and is_scored.flatten()[total:].any():
            raise ValueError(f"there are labels past the last of cu_seqlens, {total}")
        ids, places = fitted(input_ids, 0), fitted(is_scored, self.post_process)[own].nonzero()[:, 0]
        weights = torch.tensor((row_weights or lengths) + [0.0] * bool(padding), dtype=torch.float32)
        pack = Pack(
            segments=segments,
            sequences=len(lengths) if any(row_weights or lengths) else 0,
            tokens=ids[own],
            label_places=places,
            labels=fitted(labels, 0)[own][places],
            label_segments=segments.ids[own][places],
            segment_weights=send(weights, device),
        )
        return pack, ids, start

    def _embed(self, pack: Pack, ids: Tensor, start: int, media: dict[str, tuple[Tensor | None, ...]]) -> Tensor:
        for sense, (values, *_) in media.items():
            if sense not in self.towers and values is not None and values.numel():
                raise ValueError(f"the batch has input for a {sense} tower, which this model lacks")
        encoders: dict[str, Any] = dict(self.towers.items())
        for encoder in encoders.values():  # a placeholder's id need not have an embedding
            pack.tokens = pack.tokens.masked_fill(pack.tokens == encoder.tower.token, 0)
        embedded = self.language_model.embed(pack)
        if self.training and not embedded.requires_grad:
            # A rank whose rows use no trainable part must still run the decoder's backward pass, for its collectives.
            embedded = embedded.detach().requires_grad_()
        self._is_encoding = True
        try:
            for sense, encoder in encoders.items():
                places = (ids == encoder.tower.token).nonzero()[:, 0] - start
                embedded = self._insert(embedded, places, sense, encoder.items(*media[sense]), len(pack.tokens))
        finally:
            self._is_encoding = False
        return embedded

    def _insert(self, embedded: Tensor, places: Tensor, sense: str, items: list[Any], held: int) -> Tensor:
        """`places` count from this context-parallel rank's first token, of which it has `held`."""
        encoder: Any = self.towers[sense]
        ends, listed = [0, *accumulate(map(encoder.tokens, items))], places.tolist()
        if ends[-1] != len(listed):
            raise ValueError(f"the batch has {len(listed)} {sense} placeholders for {ends[-1]} features")
        first, stop = bisect_left(listed, 0), bisect_left(listed, held)
        if first == stop:
            return embedded
        chosen = slice(bisect_right(ends, first) - 1, bisect_left(ends, stop))
        features, origin = self.projectors[sense](encoder(items[chosen])), ends[chosen.start]
        # Tensor parallelism divides those tokens again.
        offset = self.pg_collection.tp.rank() * len(embedded)
        first, stop = bisect_left(listed, offset), bisect_left(listed, offset + len(embedded))
        return embedded.index_copy(0, places[first:stop] - offset, features[first - origin : stop - origin, None])
