"""Which row stands at each position of an endless stream.

Both answers are computed from the position alone, so there is no loader state to save, and any
rank can find any step's rows. They are part of the checkpoint format: a change would reorder resumed runs.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Integers = NDArray[np.int64]

MIXTURE_PERIOD = 100_000
_ROUNDS = 8


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants
        values = (values ^ (values >> np.uint64(29))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(32))


def permute(places: Integers, size: int, key: str) -> Integers:
    """Where a shuffle of `range(size)` sends `places`, without building the shuffle.

    A Feistel network permutes the next power of four; results past `size` go through it again.
    """
    if size == 1:  # the loop below would go round many times to find this
        return np.zeros_like(places)
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")
    result = places.astype(np.uint64)
    pending = np.ones(len(result), bool)
    while pending.any():
        left = result[pending] >> half
        right = result[pending] & mask
        for round_key in round_keys:
            mixed = left ^ (_scramble(right + round_key) & mask)
            left = right
            right = mixed
        result[pending] = left << half | right
        pending = result >= size
    return result.astype(np.int64)


def cycle(draws: Integers, size: int, key: str | None) -> Integers:
    """The row of each draw. Every pass over the rows has its own shuffle; no key means file order."""
    passes, rows = np.divmod(draws, size)
    if key is not None:
        for number in np.unique(passes):
            rows[passes == number] = permute(rows[passes == number], size, f"{key}/{number}")
    return rows


class Mixture:
    """Interleaves sources evenly, so that every stretch of the stream follows the weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights) / sum(weights)
        self._counts = np.maximum(np.rint(shares * MIXTURE_PERIOD), 1).astype(np.int64)
        turns = np.concatenate([np.arange(count) for count in self._counts])
        sources = np.repeat(np.arange(len(weights)), self._counts)
        by_time = np.argsort((turns + 0.5) / self._counts[sources], kind="stable")
        self._sources = sources[by_time]
        self._turns = turns[by_time]

    def locate(self, positions: Integers) -> tuple[Integers, Integers]:
        """Each position's source, and how many draws from that source came before it."""
        periods, slots = np.divmod(positions, len(self._sources))
        sources = self._sources[slots]
        return sources, periods * self._counts[sources] + self._turns[slots]
