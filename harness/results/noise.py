"""Estimate the run-to-run noise of a series."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean
from typing import NamedTuple

_MAX_LAG = 3
_OUTLIER_STDEVS = 5
_STANDARD_NORMAL = NormalDist()


class NoiseEstimate(NamedTuple):
    stdev: float
    """The standard deviation of the values' logarithms: 0.02 is about 2%."""
    degrees_of_freedom: float

    def compute_margin(self, alpha: float) -> float:
        """Return the one-sided Student's t margin that noise exceeds with probability `alpha`."""
        return compute_t_quantile(self.degrees_of_freedom, 1 - alpha) * self.stdev


def estimate_noise(log_values: Sequence[float], retained_fraction: float = 0.7) -> NoiseEstimate:
    """Estimate the noise of at least four `log_values`, which are in chronological order.

    Differences between nearby runs make it robust to level shifts. Using only the smallest
    `retained_fraction` of them makes it robust to outliers, but halves the degrees of freedom.
    """
    differences = sorted(_compute_differences(log_values))
    trimmed_mean = fmean(differences[: round(len(differences) * retained_fraction)])
    cutoff = _STANDARD_NORMAL.inv_cdf(0.5 + retained_fraction / 2)
    density_drop = _STANDARD_NORMAL.pdf(0) - _STANDARD_NORMAL.pdf(cutoff)
    standard_normal_trimmed_mean = math.sqrt(8) * density_drop / retained_fraction
    return NoiseEstimate(trimmed_mean / standard_normal_trimmed_mean, len(log_values) / 2)


def estimate_inlier_noise(log_values: Sequence[float]) -> NoiseEstimate:
    """Like `estimate_noise`, but more efficient: drop only the differences that are outliers."""
    cutoff = _OUTLIER_STDEVS * math.sqrt(2) * estimate_noise(log_values).stdev
    squares = [delta**2 for delta in _compute_differences(log_values) if delta <= cutoff]
    return NoiseEstimate(math.sqrt(fmean(squares) / 2), 0.8 * (len(log_values) - 1))


def _compute_differences(log_values: Sequence[float]) -> list[float]:
    # Longer lags are more efficient, but in a short series too many of them would span a step.
    lags = range(1, min(_MAX_LAG, (len(log_values) - 1) // 3) + 1)
    return [abs(a - b) for lag in lags for a, b in zip(log_values, log_values[lag:], strict=False)]


@cache
def compute_t_quantile(degrees_of_freedom: float, probability: float) -> float:
    from scipy.special import stdtrit  # The import is slow, and many runs do not need it.

    return float(stdtrit(degrees_of_freedom, probability))
