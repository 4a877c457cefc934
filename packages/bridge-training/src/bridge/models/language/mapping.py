"""Applies a family's table of names to one rank's decoder."""

from dataclasses import replace

from torch import nn

from bridge.models.language.decoder import Decoder
from bridge.models.language.families import Family
from bridge.nn.layers import fused_parts, mark, pieces_of
from bridge.nn.pieces import Layout, Piece, in_sequence

_LAYERS = "decoder.layers."
_EMBEDDING = "embedding.word_embeddings.weight"
_HEAD = "output_layer.weight"


def _source_names(decoder: Decoder, family: Family, path: str) -> list[str]:
    """What the source calls the parameter at `path`. A fused parameter has several names."""
    prefix = ""
    if path.startswith(_LAYERS):
        place, _, path = path.removeprefix(_LAYERS).partition(".")
        layer_number = decoder.decoder.layers[int(place)].layer_number  # from 1, over all pipeline stages
        block = decoder.architecture.block_of(layer_number - 1)
        prefix = f"{family.layers}.{block}."
    if path in family.names:
        names = family.names[path]
        suffix = ""
    else:
        module, _, kind = path.rpartition(".")
        names = family.names[module]
        suffix = f".{kind}"
    if isinstance(names, str):
        names = (names,)
    return [prefix + name + suffix for name in names]


def _pieces(decoder: Decoder, parameter: nn.Parameter, names: list[str]) -> list[Piece]:
    if "{expert}" not in names[0]:
        return pieces_of(parameter, names, decoder.pg_collection.tp)
    # This rank's experts are stacked in one parameter, and the source has a tensor for each.
    own_experts, _, *trailing_shape = parameter.shape
    first = decoder.pg_collection.ep.rank() * own_experts
    parts = []
    for expert in range(first, first + own_experts):
        expert_names = [name.format(expert=expert) for name in names]
        parts += fused_parts(expert_names, vars(parameter)["fused_sizes"], tuple(trailing_shape))
    return in_sequence(parts)


def _vocabulary_piece(decoder: Decoder, parameter: nn.Parameter, name: str) -> Piece:
    """This rank's rows of the embedding or the head, without the padding that makes the vocabulary divide."""
    rows, width = parameter.shape
    size = decoder.architecture.vocab_size
    first = decoder.pg_collection.tp.rank() * rows
    return Piece(name, (size, width), (first, 0), (min(rows, size - first), width))


def map_decoder(decoder: Decoder, family: Family) -> Layout:
    """The pieces of the source's tensors that each of the decoder's parameters holds."""
    layout: Layout = {}
    for path, parameter in decoder.named_parameters():
        if path not in (_EMBEDDING, _HEAD):
            layout[parameter] = _pieces(decoder, parameter, _source_names(decoder, family, path))
            continue
        # With tied embeddings, only a last pipeline stage has an output weight: its copy of the first stage's.
        is_copy = decoder.architecture.tied_embeddings and path == _HEAD
        (name,) = _source_names(decoder, family, _EMBEDDING if is_copy else path)
        piece = replace(_vocabulary_piece(decoder, parameter, name), is_copy=is_copy)
        layout[parameter] = [piece]
        mark(parameter, unpadded_size=piece.stop)
    return layout
