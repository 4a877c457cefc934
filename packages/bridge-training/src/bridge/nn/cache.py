"""What generation keeps between tokens: attention's keys and values, and Mamba's states.

Each rank keeps what its own layers and heads computed, so one cache serves every layout. Prompts all end in the same
column, and each new token of every row goes into the next.
"""

from collections.abc import Hashable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.nn.segments import Segments
from bridge.nn.token_mixing import TokenMixing


class Cache:
    def __init__(self, prompt_lengths: list[int], most_new_tokens: int, device: torch.device) -> None:
        self.rows = len(prompt_lengths)
        self.filled = max(prompt_lengths, default=0)
        """The columns in use."""
        self.columns = self.filled + most_new_tokens
        self.starts = self.filled - torch.tensor(prompt_lengths, dtype=torch.long, device=device)
        """The column of each row's first token."""
        self._held: dict[Hashable, Tensor] = {}

    def held(self, name: Hashable, like: Tensor, *shape: int) -> Tensor:
        """[rows, *shape], which starts as zeros."""
        if name not in self._held:
            self._held[name] = like.new_zeros(self.rows, *shape)
        return self._held[name][: self.rows]

    def held_by_column(self, name: Hashable, like: Tensor) -> Tensor:
        """[rows, heads, columns, size], for the keys or values `like`."""
        _, heads, size = like.shape
        return self.held(name, like, heads, self.columns, size)

    def keep(self, rows: list[int]) -> list[int]:
        """Drops all other rows, by moving the last ones into their places. Returns the old number of each row."""
        staying = set(rows)
        holes = [row for row in range(len(rows)) if row not in staying]
        moved = [row for row in rows if row >= len(rows)]
        if holes:
            for tensor in (self.starts, *self._held.values()):
                tensor[holes] = tensor[moved]
        self.rows = len(rows)
        replacing = dict(zip(holes, moved, strict=True))
        return [replacing.get(row, row) for row in range(len(rows))]


class Filling(TokenMixing):
    """For a pack of prompts. `rows` gives, for each of them, the rows of the cache that continue it."""

    keeps_cache = True

    def __init__(self, cache: Cache, rows: list[slice]) -> None:
        self._cache = cache
        self._rows = rows

    def _by_prompt(self, segments: Segments, *tensors: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        parts = [tensor.split(segments.lengths) for tensor in tensors]
        for number, rows in enumerate(self._rows):
            yield rows, [part[number] for part in parts]

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int | None
    ) -> Tensor:
        end = self._cache.filled
        for name, tensor in (("keys", key), ("values", value)):
            held = self._cache.held_by_column((layer, name), tensor)
            for rows, (own,) in self._by_prompt(segments, tensor):
                held[rows, :, end - len(own) : end] = own.transpose(0, 1)
        return super().attend(layer, query, key, value, segments, window)

    def convolve(self, layer: Hashable, x: Tensor, segments: Segments, weight: Tensor, bias: Tensor | None) -> Tensor:
        width = weight.shape[-1]
        recent = self._cache.held(layer, x, width, *x.shape[1:])
        for rows, (own,) in self._by_prompt(segments, x):
            recent[rows, -len(own[-width:]) :] = own[-width:]
        return super().convolve(layer, x, segments, weight, bias)

    def scan(self, layer: Hashable, x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segments: Segments) -> Tensor:
        states = self._cache.held(layer, x.float(), *x.shape[1:], b.shape[-1])
        for rows, (own_x, own_log_decay, own_b) in self._by_prompt(segments, x.float(), log_decay.float(), b.float()):
            # Summed from the end, where the terms that matter are.
            later_log_decay = own_log_decay.flip(0).cumsum(0).flip(0) - own_log_decay
            remaining = (own_x * later_log_decay.exp()[..., None]).unflatten(1, (b.shape[1], -1))
            states[rows] = torch.einsum("tghp,tgs->ghps", remaining, own_b).flatten(0, 1)
        return super().scan(layer, x, log_decay, b, c, segments)


class Extending(TokenMixing):
    """For a pack of one new token for each row of the cache. Any further tokens are padding, and give zeros."""

    keeps_cache = True

    def __init__(self, cache: Cache) -> None:
        cache.filled += 1
        self._cache = cache
        columns = torch.arange(cache.filled, device=cache.starts.device)
        self._visible = (columns >= cache.starts[: cache.rows, None])[:, None, None]

    def _padded(self, result: Tensor, tokens: int) -> Tensor:
        padding = tokens - len(result)
        return torch.cat([result, result.new_zeros(padding, *result.shape[1:])]) if padding else result

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int | None
    ) -> Tensor:
        cache = self._cache
        if not cache.rows:
            return torch.zeros_like(query)
        keys = cache.held_by_column((layer, "keys"), key)
        values = cache.held_by_column((layer, "values"), value)
        keys[:, :, cache.filled - 1] = key[: cache.rows]
        values[:, :, cache.filled - 1] = value[: cache.rows]
        seen = slice(0 if window is None else max(cache.filled - window, 0), cache.filled)
        # The heads that share a key head stand in for a run of queries, so no key is repeated.
        queries = query[: cache.rows].unflatten(1, (key.shape[1], -1))
        attended = F.scaled_dot_product_attention(
            queries, keys[:, :, seen], values[:, :, seen], self._visible[..., seen]
        )
        return self._padded(attended.flatten(1, 2), len(query))

    def convolve(self, layer: Hashable, x: Tensor, segments: Segments, weight: Tensor, bias: Tensor | None) -> Tensor:
        recent = self._cache.held(layer, x, weight.shape[-1], *x.shape[1:])
        recent.copy_(torch.cat([recent[:, 1:], x[: self._cache.rows, None]], dim=1))
        total = (recent.float() * weight.movedim(-1, 0)).sum(1)
        return self._padded(F.silu(total if bias is None else total + bias).to(x.dtype), len(x))

    def scan(self, layer: Hashable, x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segments: Segments) -> Tensor:
        rows = self._cache.rows
        states = self._cache.held(layer, x.float(), *x.shape[1:], b.shape[-1])  # [rows, heads, size, state size]
        heads_per_group = x.shape[1] // b.shape[1]
        written = b[:rows].float().repeat_interleave(heads_per_group, dim=1)
        read = c[:rows].float().repeat_interleave(heads_per_group, dim=1)
        states.mul_(log_decay[:rows, :, None, None].float().exp())
        states.addcmul_(x[:rows, :, :, None].float(), written[:, :, None])
        return self._padded(torch.einsum("rhps,rhs->rhp", states, read), len(x))
