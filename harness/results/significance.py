"""The tests that confirm a regression, strict enough for a run with hundreds of metrics.

Each sample and each earlier run has its own server start, so all are independent replicates.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from harness.results.gate import (
    COARSE_THRESHOLD,
    MIN_HISTORY_RUNS,
    NOISE_WINDOW_RUNS,
    CostScale,
    build_finding,
)
from harness.results.noise import estimate_inlier_noise
from harness.results.result import Finding
from harness.spec.benchmark import MAX_RESTARTS

_SHIFT_ALPHA = 5e-5
_OUTLIER_ALPHA = 1e-5
_MAX_POOLED_RUNS = 10
_LEVEL_WINDOW_RUNS = 20
_SHIFT_WINDOW_RUNS = _MAX_POOLED_RUNS + _LEVEL_WINDOW_RUNS
_OUTLIER_WINDOW_RUNS = 120
_MAX_OUTLIER_FRACTION = 1 / 8
"""The largest fraction of earlier runs that pooled runs can outweigh as outliers."""
_STEP_RUNS = 3
_STEP_STDEVS = 2.5
_CLIP_STDEVS = 1.5


class CostHistory(NamedTuple):
    earlier: Sequence[float]
    """The costs before the last acceptance, which show only noise and outliers."""
    current: Sequence[float]

    @property
    def costs(self) -> list[float]:
        return [*self.earlier, *self.current]

    def drop_latest(self, run_count: int) -> "CostHistory":
        return self._replace(current=self.current[: len(self.current) - run_count])


def confirm_regression(
    scale: CostScale, history: CostHistory, sample_costs: Sequence[float], finding: Finding
) -> Finding | None:
    """Return a significant shift, or else `finding` from `judge` if it is a significant drift."""
    if shift := _detect_shift(scale, history, sample_costs):
        return shift
    if finding.verdict != "regressed" or not finding.drift or finding.baseline is None:
        return None
    # A drift has moved the median of the last three runs, so two of them are evidence.
    reference, evidence_count = history.drop_latest(3), len(sample_costs) + 2
    min_delta, stdev = min(sample_costs) - scale.to_cost(finding.baseline), finding.noise or 0
    return finding if _exceeds_outliers(reference, stdev, min_delta, evidence_count) else None


def _detect_shift(
    scale: CostScale, history: CostHistory, sample_costs: Sequence[float]
) -> Finding | None:
    """Return a regression that began in this run, or in one of the last runs that passed.

    Those runs then leave the baseline and are pooled with the samples. The evidence for a small
    shift thus accumulates, and repeating a slow run cannot make it the baseline.
    """
    run_count = len(history.current)
    if min(sample_costs) - min(history.current[-_SHIFT_WINDOW_RUNS:]) <= scale.tolerance:
        return None
    max_pooled_count = min(_MAX_POOLED_RUNS, run_count - 1, len(history.costs) - MIN_HISTORY_RUNS)
    for pooled_count in range(max_pooled_count + 1):
        pooled_costs = history.current[run_count - pooled_count :]
        reference = history.drop_latest(pooled_count)
        if finding := _test_shift(scale, reference, pooled_costs, sample_costs):
            return finding
    return None


def _exceeds_outliers(
    history: CostHistory, stdev: float, min_delta: float, evidence_count: int
) -> bool:
    """Return whether `evidence_count` costs of at least `min_delta` are too many to be outliers.

    If m of n earlier runs were similar outliers, and nothing has changed, k more in a row have the
    probability C(m + k, k) / C(n + k, k), for any distribution. A short history cannot reach
    _OUTLIER_ALPHA, so it also suffices that each of its outliers is matched by a pooled run.
    """
    run_count = min(len(history.costs), _OUTLIER_WINDOW_RUNS)
    # Smaller outliers predict larger ones, but must not delay a shift beyond COARSE_THRESHOLD.
    coarse_bound = COARSE_THRESHOLD if min_delta > COARSE_THRESHOLD else 0
    min_residual = min(0.9 * min_delta, max(min_delta / 2, 3 * stdev, coarse_bound))
    residuals = [value for segment in history for value in _compute_residuals(segment)]
    outlier_count = sum(residual >= min_residual for residual in residuals[-run_count:])
    pooled_count = max(0, evidence_count - 1 - MAX_RESTARTS)
    if outlier_count <= min(pooled_count, _MAX_OUTLIER_FRACTION * run_count):
        return True
    extreme_orders = math.comb(outlier_count + evidence_count, evidence_count)
    return extreme_orders / math.comb(run_count + evidence_count, evidence_count) <= _OUTLIER_ALPHA


def _test_shift(
    scale: CostScale,
    reference: CostHistory,
    pooled_costs: Sequence[float],
    sample_costs: Sequence[float],
) -> Finding | None:
    """Apply a two-sample t-test to `pooled_costs` and `sample_costs` against `reference`."""
    level = reference.current[-_LEVEL_WINDOW_RUNS:]
    # Most candidates end here, before the slower noise estimate.
    if min(sample_costs) - min(median(level), median(level[-_STEP_RUNS:])) <= scale.tolerance:
        return None
    if pooled_costs and pooled_costs[0] - median(level) <= scale.tolerance / 2:
        return None

    noise = estimate_inlier_noise(reference.costs[-NOISE_WINDOW_RUNS:])
    level = _slice_from_last_improvement(level, _STEP_STDEVS * noise.stdev)
    baseline, evidence = _compute_clipped_mean(level, noise.stdev), [*pooled_costs, *sample_costs]
    margin = noise.compute_margin(_SHIFT_ALPHA) * math.sqrt(1 / len(evidence) + 1 / len(level))
    min_sample_delta = min(sample_costs) - baseline
    if min_sample_delta > scale.compute_coarse_threshold(level, sample_costs):
        margin = min(margin, COARSE_THRESHOLD)
    threshold = max(scale.tolerance, scale.tail_factor * margin)
    if (
        min_sample_delta > scale.tolerance
        and _compute_clipped_mean(evidence, noise.stdev) - baseline > threshold
        and _exceeds_outliers(reference, noise.stdev, min(evidence) - baseline, len(evidence))
    ):
        finding = build_finding(scale, "regressed", sample_costs, baseline, threshold)
        recent_delta = median(level[-_STEP_RUNS:]) - baseline
        is_drift = bool(pooled_costs) or recent_delta > max(scale.tolerance / 2, 2 * noise.stdev)
        return finding.replace(noise=noise.stdev, drift=is_drift)
    return None


def _compute_residuals(costs: Sequence[float]) -> list[float]:
    """Subtract a running median from the latest `costs`, so that a step is not an outlier."""
    costs, radius = costs[-_OUTLIER_WINDOW_RUNS:], _LEVEL_WINDOW_RUNS // 2
    return [
        cost - median(costs[max(0, index - radius) : index + radius + 1])
        for index, cost in enumerate(costs)
    ]


def _slice_from_last_improvement(costs: Sequence[float], min_gap: float) -> Sequence[float]:
    for start in range(len(costs) - _STEP_RUNS, _STEP_RUNS - 1, -1):
        before, after = costs[start - _STEP_RUNS : start], costs[start : start + _STEP_RUNS]
        if min(before) - max(after) > min_gap:
            return costs[start:]
    return costs


def _compute_clipped_mean(costs: Sequence[float], stdev: float) -> float:
    """Return a location that is robust like the median, and almost as precise as the mean."""
    center, limit = median(costs), _CLIP_STDEVS * stdev
    return fmean(min(max(cost, center - limit), center + limit) for cost in costs)
