"""The loss that the cost model is trained with: which of two schedules is the faster."""

import numpy as np

_CLEAR = 0.08  # a difference in relative speed at which the faster one wins about 3 timings in 4
_PARTNERS = 8  # of each row, drawn again in each round
_LEAST_CURVATURE = 0.05  # so that a pair that is ranked far wrong takes a bounded step


class RankingLoss:
    """RankNet's cross-entropy, over random pairs of rows from one group.

    A pair's label is the chance that its first row is the faster. So a near tie, which is mostly
    noise, teaches that the two are alike, and a very slow row teaches no more than a slow one.
    """

    def __init__(self, speeds: np.ndarray, groups: np.ndarray, seed: int) -> None:
        self._speeds, self._rng = speeds, np.random.default_rng(seed)
        _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self._by_group = np.argsort(group, kind="stable")
        self._first = np.repeat(np.arange(len(speeds)), _PARTNERS)
        self._starts = (np.cumsum(sizes) - sizes)[group[self._first]]
        self._sizes = sizes[group[self._first]]

    def __call__(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the curvature at each row."""
        first, speeds = self._first, self._speeds
        second = self._by_group[self._starts + self._rng.integers(self._sizes)]
        predicted = _chance(scores[first] - scores[second])
        # Telling the fast schedules apart matters more than telling the slow ones.
        weight = (0.25 + np.maximum(speeds[first], speeds[second])) * 2 / _PARTNERS
        slope = weight * _CLEAR * (predicted - _chance(speeds[first] - speeds[second]))
        curvature = weight * np.maximum(predicted * (1 - predicted), _LEAST_CURVATURE)

        def per_row(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
            return np.bincount(rows, values, len(speeds))

        gradient = per_row(first, slope) - per_row(second, slope)
        return gradient, per_row(first, curvature) + per_row(second, curvature)


def _chance(lead: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(lead / (2 * _CLEAR)))
