"""Distributions of the lengths that a recipe can produce, independent of its seed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Distribution:
    lengths: NDArray[np.int64]
    """Distinct and ascending. Sampled lengths never fall outside this range."""
    weights: NDArray[np.float64]
    """The probability of each length."""

    @classmethod
    def from_weighted_lengths(
        cls, lengths: NDArray[np.int64], weights: NDArray[np.float64]
    ) -> Self:
        """Build a distribution, summing the weights of duplicate `lengths`."""
        unique_lengths, indices = np.unique(lengths, return_inverse=True)
        return cls(unique_lengths, np.bincount(indices, weights) / weights.sum())

    @property
    def min_length(self) -> int:
        return int(self.lengths[0])

    @property
    def max_length(self) -> int:
        return int(self.lengths[-1])

    @property
    def mean(self) -> float:
        return float(self.lengths @ self.weights)


@dataclass(frozen=True)
class LengthDistributions:
    isl: Distribution
    osl: Distribution
    max_sequence_length: int
    """The maximum of ISL + OSL over all requests."""
    longest_row_location: str | None = None
    """The source location of that request, for a dataset or trace."""
