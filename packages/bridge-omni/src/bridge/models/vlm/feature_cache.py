"""Keeps what a frozen tower makes of each image or clip, for later epochs, for validation and for both sides of a pair.

A small model spends most of a step in its tower: about two thirds, for SmolVLM-256M at 256 pixels.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten


class _ItemOutput(NamedTuple):
    """A tower's output for one item."""

    leaves: list[Tensor | None]
    nesting: TreeSpec

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves if leaf is not None)


def _is_batch(value: object, size: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) == size


def _batch_size(arguments: list[Any]) -> int:
    """How many items the tower is given, or 0 if they are not stacked. Qwen-VL's gets all patches in one run."""
    tensors = [value for value in arguments if not isinstance(value, bool | int | float | str | None)]
    if not tensors or not isinstance(tensors[0], Tensor) or tensors[0].ndim < 3:
        return 0
    size = len(tensors[0])
    return size if all(_is_batch(value, size) for value in tensors) else 0


def _key(tower: str, arguments: dict[int | str, Any], item: int) -> bytes:
    """A hash of one item's share of the tower's arguments."""
    digest = xxhash.xxh3_128(tower.encode())
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            digest.update(repr((name, value.shape[1:], value.dtype)).encode())
            digest.update(value[item].cpu().contiguous().view(-1).view(torch.uint8).numpy())
        else:
            digest.update(repr((name, value)).encode())
    return digest.digest()


def _stacked(entries: list[_ItemOutput], device: torch.device) -> Any:
    """The output that the tower would give for these items together."""
    leaves = []
    for of_each_item in zip(*(entry.leaves for entry in entries), strict=True):
        leaves.append(None if of_each_item[0] is None else torch.stack(of_each_item).to(device))
    return tree_unflatten(leaves, entries[0].nesting)


class FeatureCache:
    """A least-recently-used cache of towers' outputs in host memory, keyed by the content of their input."""

    def __init__(self, most_bytes: float) -> None:
        self._room = most_bytes
        self._entries: OrderedDict[bytes, _ItemOutput] = OrderedDict()
        self._keeps_items_apart: dict[str, bool] = {}
        """Whether each tower's outputs are stacked like its inputs. Only a batch of several items can show that."""

    def watch(self, name: str, tower: nn.Module) -> None:
        """Sends the tower's calls through the cache. Copies of one tower share a `name`, and so their entries."""
        encode = tower.forward
        tower.forward = lambda *args, **kwargs: self._forward(name, encode, args, kwargs)

    def _store(self, key: bytes, entry: _ItemOutput) -> None:
        self._entries[key] = entry
        self._room -= entry.nbytes
        while self._room < 0:
            _, oldest = self._entries.popitem(last=False)
            self._room += oldest.nbytes

    def _forward(self, name: str, encode: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        size = _batch_size(list(arguments.values()))
        if not size or self._keeps_items_apart.get(name) is False:
            return encode(*args, **kwargs)
        device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
        keys = [_key(name, arguments, item) for item in range(size)]
        # The first batch of several items is encoded whole, to learn whether the tower keeps them apart.
        is_trial = size > 1 and name not in self._keeps_items_apart
        entries = {key: self._entries[key] for key in keys if key in self._entries}
        for key in entries:
            self._entries.move_to_end(key)

        new = {key: item for item, key in enumerate(keys) if key not in entries}
        items = list(range(size)) if is_trial else list(new.values())
        if items:
            chosen = {key: value[items] if isinstance(value, Tensor) else value for key, value in arguments.items()}
            chosen_args = [chosen[place] for place in range(len(args))]
            chosen_kwargs = {key: chosen[key] for key in kwargs}
            output = encode(*chosen_args, **chosen_kwargs)
            leaves, nesting = tree_flatten(output)
            if not all(leaf is None or _is_batch(leaf, len(items)) for leaf in leaves):
                self._keeps_items_apart[name] = False
                return output if len(items) == size else encode(*args, **kwargs)
            if is_trial:
                self._keeps_items_apart[name] = True
            for key, item in new.items():
                place = items.index(item)
                own = [None if leaf is None else leaf[place].detach().to("cpu", copy=True) for leaf in leaves]
                entries[key] = _ItemOutput(own, nesting)
                self._store(key, entries[key])
        return _stacked([entries[key] for key in keys], device)
