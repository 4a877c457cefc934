"""Translates between a model's files and the tensors of its transformers class, a few tensors at a time.

transformers renames stored tensors and joins some, such as a layer's experts. Its own rules are applied here.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from bridge.assembly.files import loading
from bridge.models.language.source import ModelSource
from bridge.models.language.spec import require_equal_copies
from bridge.nn.pieces import Piece
from bridge.nn.weights import StoredWeights

_LAYER = re.compile(r".*?\.\d+\.")


def names_by_tensor(model: Any) -> dict[str, list[str]]:
    """The names of each tensor that a model's files hold, under the first of them. A tied one has several."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names[id(tensor)].append(name)
    return {aliases[0]: aliases for aliases in names.values()}


def stays_in_fp32(model: Any, name: str) -> bool:
    return _matches(model._keep_in_fp32_modules_strict, name)


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


@dataclass(eq=False)
class _Conversion:
    """Some stored tensors that become one or more of the model's."""

    converter: Any
    target: str
    sources: list[tuple[str, str]] = field(default_factory=list)
    """Each one's name, and the converter's pattern that it matched."""

    def run(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.target, name, pattern, read(name))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class LoadedWeights(StoredWeights):
    """A source's weights as its transformers class has them."""

    def __init__(self, source: ModelSource) -> None:
        self._stored = source.weights
        self._model = source.skeleton
        self.name = self._stored.name
        self.shapes = {}
        self.passed_on: list[str] = []
        """Stored tensors that the class ignores and other readers may need, such as a layer that drafts tokens."""
        self._origins: dict[str, str | _Conversion] = {}
        self._latest: dict[str, Tensor] = {}
        self._rules = get_model_conversion_mapping(self._model)
        with loading(source.key, "the weights", self.name):
            self._plan(source.is_left_out)
        self._choose_among_tied()
        self._repeat(source.untied)

    def _plan(self, is_left_out: Callable[[str], bool]) -> None:
        model = self._model
        stored = self._stored
        wanted = model.state_dict()
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        conversions: dict[str, _Conversion] = {}
        for name in sorted(stored.shapes, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
            if target not in wanted and name in wanted:
                target = name
                pattern = None
            if target not in wanted and (is_left_out(name) or name.endswith("position_ids")):
                continue
            if target not in wanted and _matches(model._keys_to_ignore_on_load_unexpected, target):
                self.passed_on.append(name)
            elif target in wanted and pattern is not None:
                conversions.setdefault(target, _Conversion(by_pattern[pattern], target)).sources.append((name, pattern))
            else:
                self._origins[target] = name
                self.shapes[target] = stored.shapes[name]
        for conversion in conversions.values():
            results = conversion.run(model, lambda name: torch.empty(stored.shapes[name], device="meta"))
            self._origins |= dict.fromkeys(results, conversion)
            self.shapes |= {name: tuple(result.shape) for name, result in results.items()}

    def _choose_among_tied(self) -> None:
        """A tied tensor may be stored under any of its names."""
        for first, names in names_by_tensor(self._model).items():
            present = [name for name in names if name in self.shapes]
            for other in present[1:]:
                require_equal_copies(self, present[0], other)
            if present:
                self._origins[first] = self._origins[present[0]]
                self.shapes[first] = self.shapes[present[0]]
            for name in names[1:]:
                self.shapes.pop(name, None)

    def _repeat(self, names: tuple[str, ...]) -> None:
        """The files have these tensors under one of their names."""
        for stored in [name for name in names if name in self.shapes][:1]:
            for name in names:
                self._origins.setdefault(name, self._origins[stored])
                self.shapes.setdefault(name, self.shapes[stored])

    def read(self, piece: Piece) -> Tensor:
        origin = self._origins[piece.name]
        if isinstance(origin, str):
            return self._stored.read(replace(piece, name=origin))
        if piece.name not in self._latest:
            self._latest = origin.run(self._model, self._stored.tensor)
        return self._latest[piece.name][piece.box]

    def as_loaded_model(self) -> Any:
        """For `in_stored_form`, which then undoes only the rules that these files needed."""
        model = copy.copy(self._model)
        model._weight_conversions = [rule for rule in self._rules if rule.was_used()]
        return model


def in_stored_form(model: Any, names: Iterable[str], tensor: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """As `save_pretrained` would write these tensors of the model, holding one layer's at a time."""

    def layer_of(name: str) -> str:
        layer = _LAYER.match(name)
        return layer[0] if layer else name.rpartition(".")[0]

    for _, together in groupby(sorted(names, key=layer_of), key=layer_of):
        yield from revert_weight_conversion(model, {name: tensor(name) for name in together}).items()
