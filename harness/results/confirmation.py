"""The gate's stopping rule: restart the server until a regression is cleared or confirmed.

A run tests hundreds of metrics, so a failure needs more evidence than one call of `judge` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from harness.results.gate import (
    MIN_HISTORY_RUNS,
    CostScale,
    judge,
    judge_coarsely,
)
from harness.results.result import Finding, MetricValues
from harness.results.significance import CostHistory, confirm_regression
from harness.spec.benchmark import MAX_RESTARTS


@dataclass(frozen=True)
class MetricHistory:
    metric: str
    values: Sequence[float]
    baseline_start: int = 0
    """The index of the first value since the last acceptance."""
    tolerance: float | None = None
    open_regression: Finding | None = None
    """The previous run's regression, unless it has been accepted."""
    is_approximate: bool = False
    """Whether `values` are from a related series, so that only a large change is significant."""

    @property
    def scale(self) -> CostScale:
        return CostScale.from_metric(self.metric, self.tolerance)


@dataclass(frozen=True)
class GateDecision:
    findings: tuple[Finding, ...]
    """The findings if sampling stops now."""
    needs_more_samples: bool


def evaluate_samples(
    histories: Sequence[MetricHistory], samples: Sequence[MetricValues]
) -> GateDecision:
    """A pure function, which requests at most MAX_RESTARTS samples after the first.

    Each of `samples` must be from another server start.
    """
    outcomes = [_evaluate_metric(history, samples) for history in histories]
    is_undecided = not all(is_final for _, is_final in outcomes)
    findings = tuple(finding for finding, _ in outcomes)
    return GateDecision(findings, is_undecided and len(samples) <= MAX_RESTARTS)


def _evaluate_metric(
    history: MetricHistory, samples: Sequence[MetricValues]
) -> tuple[Finding, bool]:
    """Return the finding if sampling stops now, and whether this metric needs no more samples."""
    values = [sample[history.metric] for sample in samples if history.metric in sample]
    remaining_count = max(0, 1 + MAX_RESTARTS - len(samples))
    if outcome := _recheck_regression(history, values, remaining_count):
        return outcome
    scale, start = history.scale, history.baseline_start
    earlier_values, current_values = history.values[:start], history.values[start:]
    cost_history = CostHistory(scale.to_costs(earlier_values), scale.to_costs(current_values))
    sample_costs = scale.to_sample_costs(values)
    if history.is_approximate or len(cost_history.costs) < MIN_HISTORY_RUNS:
        threshold = scale.compute_coarse_threshold(cost_history.current, sample_costs)
        finding = judge_coarsely(scale, cost_history.current, sample_costs, threshold)
        return finding, finding.verdict != "regressed"

    tolerance = history.tolerance
    finding = judge(history.metric, history.values, values, tolerance=tolerance, level_from=start)
    if finding.verdict == "not_compared":
        return finding, True
    if regression := confirm_regression(scale, cost_history, sample_costs, finding):
        return regression, False
    # A restart is slow, so request one only if more samples like these would fail the case.
    projected_costs = [*sample_costs, *[median(sample_costs)] * remaining_count]
    is_final = confirm_regression(scale, cost_history, projected_costs, finding) is None
    if finding.verdict == "regressed":
        finding = finding.replace(verdict="inconclusive")
    return finding, is_final


def _recheck_regression(
    history: MetricHistory, values: Sequence[float], remaining_count: int
) -> tuple[Finding, bool] | None:
    """Return the updated open regression and whether it is final, or None if it is fixed.

    It is fixed if a majority of `values` and the `remaining_count` samples not yet taken have
    recovered at least half of it.
    """
    regression, scale = history.open_regression, history.scale
    if not (regression and regression.baseline and regression.change and regression.threshold):
        return None
    threshold = scale.to_cost(1 + scale.sign * regression.threshold)
    max_delta = min(threshold, max(scale.to_cost(1 + regression.change), threshold) / 2)
    baseline = scale.to_cost(regression.baseline)
    deltas = [cost - baseline for cost in scale.to_sample_costs(values)]
    slow_count = sum(delta > max_delta for delta in deltas)
    majority = (len(deltas) + remaining_count) // 2 + 1
    if not deltas or len(deltas) - slow_count >= majority:
        return None
    if (delta := median(deltas)) > max_delta:
        value, change = scale.to_value(baseline + delta), scale.to_value(delta) - 1
        regression = regression.replace(value=value, change=change)
    return regression, slow_count >= majority
