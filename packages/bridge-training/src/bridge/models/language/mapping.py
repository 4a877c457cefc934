"""Applies a family's table of names to one rank's decoder."""

from dataclasses import replace

from torch import nn

from bridge.models.language.decoder import Decoder
from bridge.models.language.families import Family
from bridge.nn.layers import fused_parts, mark, pieces_of
from bridge.nn.pieces import Layout, Piece, in_sequence

_LAYERS = "decoder.layers."
_VOCABULARY_WEIGHTS = ("embedding.word_embeddings.weight", "output_layer.weight")


def _source_names(decoder: Decoder, family: Family, path: str) -> list[str]:
    prefix = ""
    if path.startswith(_LAYERS):
        place, _, path = path.removeprefix(_LAYERS).partition(".")
        prefix = (
            f"{family.layers}.{decoder.architecture.block_of(decoder.decoder.layers[int(place)].layer_number - 1)}."
        )
    module, _, kind = path.rpartition(".")
    names, suffix = (family.names[path], "") if path in family.names else (family.names[module], f".{kind}")
    return [prefix + name + suffix for name in ([names] if isinstance(names, str) else names)]


def _pieces(decoder: Decoder, parameter: nn.Parameter, names: list[str]) -> list[Piece]:
    if "{expert}" not in names[0]:
        return pieces_of(parameter, names, decoder.pg_collection.tp)
    (count, _, *rest), rank = parameter.shape, decoder.pg_collection.ep.rank()
    own = ([name.format(expert=number) for name in names] for number in range(rank * count, (rank + 1) * count))
    return in_sequence(part for expert in own for part in fused_parts(expert, vars(parameter)["fused_sizes"], (*rest,)))


def _vocabulary_piece(decoder: Decoder, parameter: nn.Parameter, name: str) -> Piece:
    """Leaves out the padding that makes the vocabulary divide."""
    (rows, width), size = parameter.shape, decoder.architecture.vocab_size
    first = decoder.pg_collection.tp.rank() * rows
    return Piece(name, (size, width), (first, 0), (min(rows, size - first), width))


def map_decoder(decoder: Decoder, family: Family) -> Layout:
    layout: Layout = {}
    for path, parameter in decoder.named_parameters():
        if path not in _VOCABULARY_WEIGHTS:
            layout[parameter] = _pieces(decoder, parameter, _source_names(decoder, family, path))
            continue
        # With tied embeddings, only a last pipeline stage has an output weight: its copy of the first stage's.
        is_copy = decoder.architecture.tied_embeddings and path == _VOCABULARY_WEIGHTS[1]
        (name,) = _source_names(decoder, family, _VOCABULARY_WEIGHTS[0] if is_copy else path)
        layout[parameter] = [replace(_vocabulary_piece(decoder, parameter, name), is_copy=is_copy)]
        mark(parameter, unpadded_size=layout[parameter][0].stop)
    return layout
