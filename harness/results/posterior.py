"""The posterior of a bisection, and its next pair. docs/bisect.md gives the method.

Revisions are numbered from 0, the good end. Each observation is the cost difference between two
revisions in consecutive server starts, so drift cancels out.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from harness.results.paired import PairedEstimate
from harness.spec.benchmark import MIN_PAIRS

FloatArray = NDArray[np.float64]

_CONFIRMATION_PROBABILITY = 0.8
"""From this probability, a revision is compared with its parent instead of the good end."""
_FINAL_PROBABILITY = 0.99
_CREDIBLE_TAIL = 0.025
_PARTIAL_STEP_PRIOR = 0.15
"""The prior probability that a slow revision has only part of the total slowdown."""
_T_DEGREES_OF_FREEDOM = 5
"""Heavy tails, so that one slow start cannot mislead the search."""
_T_DENSITY_AT_ZERO = 8 / (3 * np.pi * np.sqrt(5))
# The unknown total slowdown and noise, as multiples of the difference between the ends.
_TOTAL_GRID = np.linspace(0.6, 1.4, 33)[:, None, None]
_NOISE_GRID = np.geomspace(0.02, 2, 14)[None, :, None]


class RevisionRange(NamedTuple):
    """The revisions after `low`, up to and including `high`."""

    low: int
    high: int


class Observation(NamedTuple):
    revisions: RevisionRange
    difference: float
    """The cost of `high` minus that of `low`."""


class BisectionDecision(NamedTuple):
    posterior: FloatArray
    """For each revision, the probability that it is the first slow one."""
    answer: RevisionRange
    """If the search stops now."""
    next_pair: RevisionRange | None
    """None once `answer` is confirmed."""

    @property
    def probability(self) -> float:
        return min(1, float(self.posterior[self.answer.low + 1 : self.answer.high + 1].sum()))


def evaluate_observations(
    observations: Sequence[Observation],
    revision_count: int,
    skipped: Collection[int],
    tolerance: float,
) -> BisectionDecision:
    """A pure function. `observations` must show that the last revision is slower than the first."""
    posterior = _compute_posterior(observations, revision_count, tolerance)
    cumulative = np.cumsum(posterior)
    testable = [index for index in range(revision_count) if index not in skipped]
    ranges = (RevisionRange(*neighbours) for neighbours in pairwise(testable))
    best = max(ranges, key=lambda item: cumulative[item.high] - cumulative[item.low])
    probability = cumulative[best.high] - cumulative[best.low]
    if probability >= _FINAL_PROBABILITY and _is_confirmed(observations, best):
        return BisectionDecision(posterior, best, None)
    next_pair = best
    if probability < _CONFIRMATION_PROBABILITY:
        median = min(testable[1:-1], key=lambda index: abs(cumulative[index] - 0.5))
        next_pair = RevisionRange(0, median)
    first, last = np.searchsorted(cumulative, [_CREDIBLE_TAIL, 1 - _CREDIBLE_TAIL])
    return BisectionDecision(posterior, RevisionRange(int(first) - 1, int(last)), next_pair)


def _is_confirmed(observations: Sequence[Observation], revisions: RevisionRange) -> bool:
    """Use only the direct pairs, so that the answer does not depend on the posterior's model."""
    differences = [item.difference for item in observations if item.revisions == revisions]
    if len(differences) < MIN_PAIRS:
        return False
    # The latest pairs alone also count, so that one slow start costs few more.
    estimates = map(PairedEstimate.from_differences, (differences, differences[-MIN_PAIRS:]))
    return any(estimate.mean > estimate.compute_margin() for estimate in estimates)


def _compute_posterior(
    observations: Sequence[Observation], revision_count: int, tolerance: float
) -> FloatArray:
    lows, highs = np.array([item.revisions for item in observations]).T
    differences = np.array([item.difference for item in observations])
    spans_all = highs - lows == revision_count - 1
    unit = PairedEstimate.from_differences(differences[spans_all].tolist()).mean
    total, noise = unit * _TOTAL_GRID, unit * _NOISE_GRID

    # Densities by total, noise and observation.
    no_step = _compute_density(differences, noise)
    full_step = _compute_density(differences - total, noise)
    min_step = np.minimum(tolerance, total / 2)
    upper, lower = (
        stdtr(_T_DEGREES_OF_FREEDOM, (differences - step) / noise) for step in (min_step, total)
    )
    partial_step = (upper - lower) / (total - min_step)
    partial_weight = np.where(spans_all, 0, _PARTIAL_STEP_PRIOR)
    any_step = (1 - partial_weight) * full_step + partial_weight * partial_step

    candidates = np.arange(1, revision_count)
    is_between = (lows[:, None] < candidates) & (candidates <= highs[:, None])
    log_likelihood = (
        np.log(no_step).sum(-1, keepdims=True) + np.log(any_step / no_step) @ is_between
    )
    weights = np.exp(log_likelihood - log_likelihood.max()).sum(axis=(0, 1))
    return np.concatenate([[0], weights / weights.sum()])


def _compute_density(residuals: FloatArray, scale: FloatArray) -> FloatArray:
    kernel = 1 + (residuals / scale) ** 2 / _T_DEGREES_OF_FREEDOM
    return np.asarray(_T_DENSITY_AT_ZERO * kernel ** (-(_T_DEGREES_OF_FREEDOM + 1) / 2) / scale)
