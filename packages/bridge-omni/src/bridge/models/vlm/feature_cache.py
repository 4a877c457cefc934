"""Keeps what a frozen tower makes of each image or clip, for later epochs, for validation and for both sides of a pair.

A small model spends most of a step in its tower: about two thirds, for SmolVLM-256M at 256 pixels.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

type _Entry = tuple[list[Any], TreeSpec]
"""The leaves of a tower's output for one item, and how they are nested."""


def _is_batch(value: object, size: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) == size


def _batch_size(arguments: list[Any]) -> int:
    """0 unless the tower gets its items stacked. Qwen-VL's gets all their patches in one run, for example."""
    tensors = [value for value in arguments if not isinstance(value, bool | int | float | str | None)]
    if not tensors or not isinstance(tensors[0], Tensor) or tensors[0].ndim < 3:
        return 0
    size = len(tensors[0])
    return size if all(_is_batch(value, size) for value in tensors) else 0


def _key(tower: str, arguments: dict[int | str, Any], item: int) -> bytes:
    digest = xxhash.xxh3_128(tower.encode())
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            digest.update(repr((name, value.shape[1:], value.dtype)).encode())
            digest.update(value[item].cpu().contiguous().view(-1).view(torch.uint8).numpy())
        else:
            digest.update(repr((name, value)).encode())
    return digest.digest()


def _bytes_of(entry: _Entry) -> int:
    return sum(leaf.nbytes for leaf in entry[0] if isinstance(leaf, Tensor))


class FeatureCache:
    """In host memory, by the content of the tower's input. What was used longest ago makes room."""

    def __init__(self, most_bytes: float) -> None:
        self._room = most_bytes
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._keeps_items_apart: dict[str, bool] = {}
        """Whether each tower's outputs are stacked like its inputs. Only a batch of several items can show that."""

    def watch(self, name: str, tower: nn.Module) -> None:
        """Copies of one tower go by one `name`."""
        encode = tower.forward
        tower.forward = lambda *args, **kwargs: self._forward(name, encode, args, kwargs)

    def _store(self, key: bytes, entry: _Entry) -> None:
        self._entries[key] = entry
        self._room -= _bytes_of(entry)
        while self._room < 0:
            self._room += _bytes_of(self._entries.popitem(last=False)[1])

    def _forward(self, name: str, encode: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        size = _batch_size(list(arguments.values()))
        if not size or self._keeps_items_apart.get(name) is False:
            return encode(*args, **kwargs)
        device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
        keys = [_key(name, arguments, item) for item in range(size)]
        is_trial = size > 1 and name not in self._keeps_items_apart
        entries = {key: self._entries[key] for key in keys if key in self._entries}
        for key in entries:
            self._entries.move_to_end(key)

        new = {key: item for item, key in enumerate(keys) if key not in entries}
        items = list(range(size)) if is_trial else list(new.values())
        if items:
            chosen = {key: value[items] if isinstance(value, Tensor) else value for key, value in arguments.items()}
            output = encode(*(chosen[place] for place in range(len(args))), **{key: chosen[key] for key in kwargs})
            leaves, nesting = tree_flatten(output)
            if not all(leaf is None or _is_batch(leaf, len(items)) for leaf in leaves):
                self._keeps_items_apart[name] = False
                return output if len(items) == size else encode(*args, **kwargs)
            if is_trial:
                self._keeps_items_apart[name] = True
            for key, item in new.items():
                place = items.index(item)
                own = [None if leaf is None else leaf[place].detach().to("cpu", copy=True) for leaf in leaves]
                entries[key] = own, nesting
                self._store(key, entries[key])

        by_leaf = zip(*(entries[key][0] for key in keys), strict=True)
        stacked = [None if parts[0] is None else torch.stack(parts).to(device) for parts in by_leaf]
        return tree_unflatten(stacked, entries[keys[0]][1])
