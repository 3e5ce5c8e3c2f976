"""Choose the bucket sizes that minimize the expected padding."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.workload.distributions import Distribution

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
IntOrArray = TypeVar("IntOrArray", int, IntArray)

MAX_EXACT_LENGTH_COUNT = 400
"""The fit is exact up to this many distinct lengths. More are downsampled first."""


def round_up(value: IntOrArray, multiple: int) -> IntOrArray:
    return -(-value // multiple) * multiple


def align_lengths(distribution: Distribution, multiple: int, max_length: int) -> Distribution:
    """Round each length up to a multiple of `multiple`, capped at `max_length`."""
    rounded = round_up(distribution.lengths, multiple)
    return Distribution.from_weighted_lengths(np.minimum(rounded, max_length), distribution.weights)


def downsample_lengths(distribution: Distribution, max_count: int) -> Distribution:
    """Round the lengths up to at most `max_count`, evenly spaced in probability or in length."""
    lengths = distribution.lengths
    if len(lengths) <= max_count:
        return distribution
    steps = np.linspace(0, 1, max_count // 2)
    by_weight = np.searchsorted(distribution.weights.cumsum()[:-1], steps)
    by_length = np.searchsorted(lengths[:-1], lengths[0] + steps * (lengths[-1] - lengths[0]))
    retained = lengths[np.union1d(by_weight, by_length)]
    rounded = retained[np.searchsorted(retained, lengths)]
    return Distribution.from_weighted_lengths(rounded, distribution.weights)


def fit_bucket_sizes(distribution: Distribution, max_count: int) -> tuple[int, ...]:
    """Return at most `max_count` sizes with minimal padding. The last is the longest length."""
    distribution = downsample_lengths(distribution, MAX_EXACT_LENGTH_COUNT)
    optimizer = BucketOptimizer(distribution.lengths, distribution.weights[None, :], max_count)
    return optimizer.get_sizes(0, optimizer.costs.shape[1])


class BucketOptimizer:
    """The optimal sets of 1 to `max_count` sizes over `lengths`, for each row of `weights`.

    With W(j) the weight of the first j lengths, the minimum cost of padding them to k sizes is
    cost(k, j) = min over i <= j of cost(k - 1, i) + (W(j) - W(i)) x length j.
    """

    def __init__(self, lengths: IntArray, weights: FloatArray, max_count: int) -> None:
        self._lengths = lengths
        cumulative = weights.cumsum(axis=1)
        # span_costs[row, j, i] is the cost of padding the lengths in (i, j] to length j.
        span_costs = (cumulative[:, :, None] - cumulative[:, None, :]) * lengths[:, None]
        span_costs[:, ~np.tri(len(lengths), dtype=bool)] = np.inf
        min_costs = cumulative * lengths
        costs, self._backpointers = [min_costs[:, -1]], []
        for _ in range(min(max_count, len(lengths)) - 1):
            candidates = span_costs + min_costs[:, None, :]
            previous = candidates.argmin(axis=2)
            min_costs = np.take_along_axis(candidates, previous[:, :, None], axis=2)[:, :, 0]
            costs.append(min_costs[:, -1])
            self._backpointers.append(previous)
        self.costs: FloatArray = np.stack(costs, axis=1)
        """costs[row, k - 1] is the expected padded length with at most k sizes."""

    def get_sizes(self, row_index: int, size_count: int) -> tuple[int, ...]:
        indices = [len(self._lengths) - 1]
        for previous in reversed(self._backpointers[: size_count - 1]):
            indices.append(previous[row_index, indices[-1]])
        return tuple(np.unique(self._lengths[indices]).tolist())


def compute_padding_fraction(distribution: Distribution, sizes: tuple[int, ...]) -> float:
    """Return the padding's fraction of the padded total. A length above all sizes is unpadded."""
    padded = np.array(sizes)[np.searchsorted(sizes[:-1], distribution.lengths)]
    padded_mean = np.maximum(padded, distribution.lengths) @ distribution.weights
    return 1 - distribution.mean / float(padded_mean)
