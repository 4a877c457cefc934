"""A decoder whose placeholders are replaced by the features of its towers, one for one.

The towers are on the first pipeline stage. A context-parallel rank encodes only the items that reach
into its own run of tokens, so that features never travel between those ranks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from bridge.data.order import Integers
from bridge.models.nemotron_omni.pack import MediaInputs, OmniPack
from bridge.nn.segments import send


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
        self.language_model = language_model
        self.pg_collection = groups
        self._token_multiple = token_multiple
        self.pre_process = language_model.pre_process
        self.post_process = language_model.post_process
        self.share_embeddings_and_output_weights = language_model.share_embeddings_and_output_weights
        self.towers = nn.ModuleDict()
        self.projectors = nn.ModuleDict()
        self.frozen: tuple[nn.Module, ...] = ()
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

    def forward(self, pack: OmniPack | None = None, **arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
        """The summed loss of a pack or, before the last stage, hidden states. Without one, see `_from_arguments`."""
        if pack is None:
            return self._from_arguments(**arguments)
        return self.language_model(pack, embedded=self._embed(pack))

    def _from_arguments(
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
        """As `bridge.training.nemotron_omni_step` calls the model.

        Gives each token's loss, [rows, length]; without `labels`, logits; before the last stage, hidden states.
        Under context parallelism the losses come with a mask of this rank's labels. `position_ids`,
        `num_image_tiles` and `vision_packed_seq_params` follow from the other arguments, and are not read.
        `row_weights` weigh each sequence's load-balancing loss; the default is its length. Without `per_token`,
        each label gets their mean loss. That has the same sum, and saves computing the logits twice.
        """
        edges = _boundaries(None if input_ids is None else input_ids.shape, packed_seq_params, attention_mask)
        is_scored = None if labels is None else (labels >= 0) & (True if loss_mask is None else loss_mask != 0)
        media: MediaInputs = {"vision": (images, imgs_sizes, num_frames), "audio": (sound_clips, sound_length)}
        layout = self._token_multiple, self.pg_collection.cp, next(self.parameters()).device
        pack = OmniPack.of(
            edges, input_ids, labels, self.post_process if is_scored is None else is_scored, row_weights, media, *layout
        )
        embedded = self._embed(pack)
        start = self._first_own_token(pack)
        if not self.post_process:
            return self.language_model(pack, embedded=embedded)
        assert input_ids is not None
        if labels is None or is_scored is None:
            values = self.language_model.logits(pack, embedded)
        else:
            values = self.language_model(pack, per_token, embedded)
            count = len(pack.labels)
            values = values if per_token else (values / max(count, 1)).expand(count)

        def spread(own: Tensor) -> Tensor:
            whole = own.new_zeros(input_ids.numel(), *own.shape[1:]).index_copy(0, start + pack.label_places, own)
            return whole.unflatten(0, input_ids.shape)

        if self.pg_collection.cp.size() == 1 or is_scored is None:
            return spread(values)
        return spread(values), spread(torch.ones_like(values)) * (is_scored if loss_mask is None else loss_mask)

    def _first_own_token(self, pack: OmniPack) -> int:
        return self.pg_collection.cp.rank() * len(pack.tokens)

    def _embed(self, pack: OmniPack) -> Tensor | None:
        if not self.pre_process:
            return None
        for sense, values in pack.media.items():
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
                places = np.flatnonzero(pack.host_tokens == encoder.tower.token) - self._first_own_token(pack)
                items = encoder.items(pack.media[sense], *pack.host_sizes[sense])
                embedded = self._insert(embedded, places, sense, items, len(pack.tokens))
        finally:
            self._is_encoding = False
        return embedded

    def _insert(self, embedded: Tensor, places: Integers, sense: str, items: list[Any], held: int) -> Tensor:
        """`places` count from this context-parallel rank's first token, of which it has `held`."""
        encoder: Any = self.towers[sense]
        ends = [0, *accumulate(map(encoder.tokens, items))]
        if ends[-1] != len(places):
            raise ValueError(f"the batch has {len(places)} {sense} placeholders for {ends[-1]} features")
        first, stop = places.searchsorted([0, held]).tolist()
        if first == stop:
            return embedded
        chosen = slice(bisect_right(ends, first) - 1, bisect_left(ends, stop))
        features = self.projectors[sense](encoder(items[chosen]))
        origin = ends[chosen.start]
        # Tensor parallelism divides those tokens again.
        offset = self.pg_collection.tp.rank() * len(embedded)
        first, stop = places.searchsorted([offset, offset + len(embedded)]).tolist()
        rows = send(torch.from_numpy(places[first:stop] - offset), embedded.device)
        return embedded.index_copy(0, rows, features[first - origin : stop - origin, None])
