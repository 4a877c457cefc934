"""How far a score could move with other rows of the same kind: 95% intervals, by resampling the rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bridge.scores.scorer import Score

type Interval = tuple[float, float]

_RESAMPLES = 2000


def _resampled_means(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """From [rows, models, total and weight] to [resamples, models]. Every model gets the same rows."""
    generator = np.random.default_rng(0)
    resamples = (generator.integers(len(scores), size=len(scores)) for _ in range(_RESAMPLES))
    sums = np.stack([scores[rows].sum(0) for rows in resamples])
    totals, weights = np.moveaxis(sums, -1, 0)
    return totals / np.where(weights == 0, 1, weights)


def _middle(values: NDArray[np.float64]) -> Interval:
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high


def interval_of_mean(scores: Sequence[Score]) -> Interval:
    """The 95% bootstrap interval of one model's mean score."""
    of_one_model = np.array(scores, np.float64)[:, None]
    return _middle(_resampled_means(of_one_model)[:, 0])


def interval_of_difference(before_and_after: Sequence[tuple[Score, Score]]) -> Interval:
    """The 95% paired bootstrap interval of the second model's mean score less the first's."""
    means = _resampled_means(np.array(before_and_after, np.float64))
    return _middle(means[:, 1] - means[:, 0])
