"""Applies a family's table of names to one rank's decoder."""

from dataclasses import replace
from itertools import accumulate

from torch import nn

from bridge.models.language.blocks import mark
from bridge.models.language.decoder import Decoder
from bridge.models.language.families import Family
from bridge.nn.pieces import Layout, Piece, in_sequence, share, whole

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


def _parts(names: list[str], sizes: tuple[int, ...], rest: tuple[int, ...]) -> list[Piece]:
    """The matrices fused in a parameter: a source tensor each, or consecutive rows of one."""
    if len(names) == len(sizes):
        return [whole(name, (size, *rest)) for name, size in zip(names, sizes, strict=True)]
    (name,) = names
    starts = accumulate(sizes, initial=0)
    return [
        Piece(name, (sum(sizes), *rest), (start, *[0] * len(rest)), (size, *rest))
        for start, size in zip(starts, sizes, strict=False)
    ]


def _pieces(decoder: Decoder, parameter: nn.Parameter, names: list[str]) -> list[Piece]:
    tensor, expert = decoder.pg_collection.tp, decoder.pg_collection.ep
    sizes: tuple[int, ...] | None = getattr(parameter, "fused_sizes", None)
    shape = tuple(parameter.shape)
    if "{expert}" in names[0]:
        assert sizes is not None
        own = range(expert.rank() * shape[0], (expert.rank() + 1) * shape[0])
        return [part for number in own for part in _parts([n.format(expert=number) for n in names], sizes, shape[2:])]
    if sizes is not None:
        return [share(part, 0, tensor.rank(), tensor.size()) for part in _parts(names, sizes, shape[1:])]
    if getattr(parameter, "partition_dim", None) == 1:
        return [share(whole(names[0], (shape[0], shape[1] * tensor.size())), 1, tensor.rank(), tensor.size())]
    return [whole(names[0], shape, is_copy=tensor.rank() > 0)]


def _vocabulary_piece(decoder: Decoder, parameter: nn.Parameter, name: str) -> Piece:
    """Leaves out the padding that makes the vocabulary divide."""
    (rows, width), size = parameter.shape, decoder.architecture.vocab_size
    first = decoder.pg_collection.tp.rank() * rows
    return Piece(name, (size, width), (first, 0), (min(rows, size - first), width))


def map_decoder(decoder: Decoder, family: Family) -> Layout:
    layout: Layout = {}
    for path, parameter in decoder.named_parameters():
        if path not in _VOCABULARY_WEIGHTS:
            layout[parameter] = in_sequence(_pieces(decoder, parameter, _source_names(decoder, family, path)))
            continue
        # With tied embeddings, only a last pipeline stage has an output weight: its copy of the first stage's.
        is_copy = decoder.architecture.tied_embeddings and path == _VOCABULARY_WEIGHTS[1]
        (name,) = _source_names(decoder, family, _VOCABULARY_WEIGHTS[0] if is_copy else path)
        layout[parameter] = [replace(_vocabulary_piece(decoder, parameter, name), is_copy=is_copy)]
        mark(parameter, unpadded_size=layout[parameter][0].stop)
    return layout
