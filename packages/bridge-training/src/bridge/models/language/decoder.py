"""Megatron's `HybridModel` on packs, ending in the fused head and loss."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn

from bridge.models.language.architecture import ATTENTION, MAMBA, MLP, MOE
from bridge.models.language.blocks import Blocks
from bridge.models.language.dense import FeedForward, SelfAttention
from bridge.models.language.mamba import MambaMixer
from bridge.models.language.moe import MixtureOfExperts
from bridge.models.language.pack import Pack
from bridge.nn.compiling import eager_blocks
from bridge.nn.context import own_part
from bridge.nn.head import Head, Predictions
from bridge.nn.layers import RMSNorm
from bridge.nn.loss import Vocabulary

# For each kind of layer: Megatron's names for its norm and its mixer, and how to build the mixer.
_LAYERS: dict[str, tuple[str, str, Callable[[Blocks, int], nn.Module]]] = {
    ATTENTION: ("input_layernorm", "self_attention", SelfAttention),
    MLP: ("pre_mlp_layernorm", "mlp", lambda blocks, _: FeedForward(blocks, blocks.architecture.mlp)),
    MOE: ("pre_mlp_layernorm", "mlp", MixtureOfExperts),
    MAMBA: ("norm", "mixer", MambaMixer),
}


class ResidualLayer(nn.Module):
    def __init__(self, blocks: Blocks, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.config = blocks.config
        self.layer_number = layer_number
        norm_name, mixer_name, mixer = _LAYERS[blocks.architecture.pattern[layer_number - 1]]
        self.add_module(norm_name, blocks.norm())
        self.add_module(mixer_name, mixer(blocks, layer_number - 1))

    def forward(self, hidden_states: Tensor, packed_seq_params: Pack, **_: Any) -> Tensor:
        norm, mixer = self.children()
        return hidden_states + mixer(norm(hidden_states), packed_seq_params)


class Decoder(HybridModel):
    def __init__(self, blocks: Blocks, stages: list[str], padding_token: int | None) -> None:
        shape = blocks.architecture
        groups = blocks.groups
        layer = ModuleSpec(ResidualLayer, params={"blocks": blocks})
        stack = HybridStackSubmodules(
            attention_layer=layer, mlp_layer=layer, moe_layer=layer, mamba_layer=layer, final_norm=RMSNorm
        )
        super().__init__(
            blocks.config,
            ModuleSpec(HybridStack, submodules=stack),
            vocab_size=math.ceil(shape.vocab_size / groups.tp.size()) * groups.tp.size(),
            max_sequence_length=0,  # sizes learned positions, of which there are none
            hybrid_layer_pattern="|".join(stages),
            pre_process=groups.pp.rank() == 0,
            post_process=groups.pp.rank() == groups.pp.size() - 1,
            share_embeddings_and_output_weights=shape.tied_embeddings,
            pg_collection=groups,
        )
        self.architecture = shape
        self.padding_token = padding_token
        self.vocabulary = Vocabulary(shape.vocab_size, groups.tp)
        rope = shape.attention.rope
        if rope:
            self.frequencies = rope.frequencies.to(next(self.parameters()).device)

    def forward(self, pack: Pack, per_token: bool = False, embedded: Tensor | None = None) -> Tensor:
        """What `pack.head` gives, or else the summed loss or each label's. Earlier stages give hidden states.

        `embedded` takes the place of `embed(pack)`.
        """
        usual = Predictions.token_losses if per_token else Predictions.summed_loss
        return self._run(pack, embedded, pack.head or usual)

    def logits(self, pack: Pack, embedded: Tensor | None = None) -> Tensor:
        """[labels, vocabulary]. Training never forms these."""
        return self._run(pack, embedded, Predictions.logits).to(self.config.params_dtype)

    def _run(self, pack: Pack, embedded: Tensor | None, head: Head) -> Tensor:
        self._lengths = pack.segments.lengths, pack.sequences
        rope = self.architecture.attention.rope
        if rope:
            angles = own_part(pack.segments.positions, self.cp_group)[:, None] * self.frequencies
            pack.rotation = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        if self.architecture.moe and self.architecture.moe.balance_weight:
            pack.start_balancing()
        finish = partial(self._apply_head, pack, head)
        if self.pre_process and embedded is None:
            embedded = self.embed(pack)
        if embedded is not None:  # with the strides of every later layer's input, or it would get a graph of its own
            embedded = embedded.squeeze(1).unsqueeze(1)
        with eager_blocks() if pack.mixing.keeps_cache else nullcontext():
            return super().forward(
                None, None, None, decoder_input=embedded, packed_seq_params=pack, output_processor=finish
            )

    def real_values(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """For inspection: how to cut the padding from one of the current pack's per-token tensors."""
        lengths, sequences = self._lengths
        per_context_rank = sum(lengths) // self.cp_group.size()
        held = math.prod(like.shape[:-1])
        first = self.cp_group.rank() * per_context_rank
        if held < per_context_rank:  # tensor-parallel ranks divide this tensor's tokens further
            first += self.tp_group.rank() * held
        real_tokens = max(sum(lengths[:sequences]) - first, 0)
        return lambda values: values.flatten(0, -2)[:real_tokens]

    def embed(self, pack: Pack) -> Tensor:
        """[this tensor-parallel rank's tokens, 1, hidden size]."""
        self._lengths = pack.segments.lengths, pack.sequences
        embedded = self.embedding(pack.tokens[None], position_ids=None)
        if self.padding_token is None:
            return embedded
        # As in transformers, looking up the pad token teaches its embedding nothing, even when it doubles as EOS.
        is_padding = own_part(pack.tokens, self.tp_group)[:, None, None] == self.padding_token
        return torch.where(is_padding, embedded.detach(), embedded)

    def _apply_head(
        self, pack: Pack, head: Head, hidden_states: Tensor, output_weight: Tensor | None, **_: Any
    ) -> Tensor:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, group=self.tp_group)
        weight = self.output_layer.weight if output_weight is None else output_weight
        at_labels = hidden[:, 0].index_select(0, pack.label_places)
        return head(Predictions(at_labels, weight, pack.labels, self.vocabulary))
