"""The stopping rule and the verdicts of a paired comparison. docs/ab.md gives the method."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, geometric_mean, stdev
from typing import NamedTuple, Self

from harness.results.confirmation import GateDecision
from harness.results.gate import (
    CostScale,
    combine_verdicts,
    list_gated_metrics,
    select_decisive_findings,
)
from harness.results.noise import compute_t_quantile
from harness.results.result import Finding, MetricValues, Verdict
from harness.spec.benchmark import MAX_PAIRS, MIN_PAIRS
from harness.spec.recipe import GateConfig

PLANNED_PAIR_COUNTS = (MIN_PAIRS, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, MAX_PAIRS)
"""A test after every pair would multiply the false positives."""
_ALPHA = 0.001
"""The one-sided significance level of each planned test."""
_INTERVAL_ALPHA = 0.025
_MAX_REQUIRED_PAIRS = 10_000


class SamplePair(NamedTuple):
    baseline: MetricValues
    candidate: MetricValues


class PairedEstimate(NamedTuple):
    """The trimmed mean of cost differences, after Tukey and McLaughlin."""

    mean: float
    stdev: float
    """The standard error, multiplied by the square root of `pair_count`."""
    pair_count: int

    @classmethod
    def from_differences(cls, differences: Sequence[float]) -> Self:
        """Requires two `differences`. Trimming keeps one slow start from hiding a change."""
        count, trim_count = len(differences), _count_trimmed(len(differences))
        retained = sorted(differences)[trim_count : count - trim_count]
        winsorized = [*retained, *[retained[0], retained[-1]] * trim_count]
        return cls(fmean(retained), stdev(winsorized) * (count - 1) / (len(retained) - 1), count)

    def compute_margin(self, alpha: float = _INTERVAL_ALPHA) -> float:
        degrees_of_freedom = self.pair_count - 2 * _count_trimmed(self.pair_count) - 1
        quantile = compute_t_quantile(degrees_of_freedom, 1 - alpha)
        return quantile * self.stdev / math.sqrt(self.pair_count)

    def decide_verdict(self, tolerance: float, alpha: float = _ALPHA) -> Verdict:
        if self.pair_count < MIN_PAIRS:
            return "inconclusive"
        if abs(self.mean) > max(tolerance, self.compute_margin(alpha)):
            return "regressed" if self.mean > 0 else "improved"
        is_within_tolerance = abs(self.mean) + self.compute_margin() <= tolerance
        return "unchanged" if is_within_tolerance else "inconclusive"


def evaluate_pairs(
    pairs: Sequence[SamplePair], gate: GateConfig, max_pair_count: int
) -> GateDecision:
    """A pure function. Sampling stops at a regression, or when no gated metric is inconclusive."""
    metrics = list_gated_metrics(gate, pairs[0].candidate if pairs else {})
    scales = [CostScale.from_gate(gate, metric) for metric in metrics]
    findings = tuple(judge_pairs(scale, pairs) for scale in scales)
    if any(finding.verdict == "regressed" for finding in findings):
        # The case fails anyway, so its other metrics get the verdicts that their intervals show.
        findings = tuple(judge_pairs(scale, pairs, _INTERVAL_ALPHA) for scale in scales)
    verdicts = {finding.verdict for finding in select_decisive_findings(findings, gate)}
    is_decided = "regressed" in verdicts or "inconclusive" not in verdicts
    is_final = (is_decided and len(pairs) in PLANNED_PAIR_COUNTS) or len(pairs) >= max_pair_count
    return GateDecision(findings, needs_more_samples=not is_final)


def decide_case_verdict(findings: Sequence[Finding], gate: GateConfig) -> Verdict:
    """One improved metric does not outweigh an undecided one that appears to have regressed."""

    def is_estimate_worse(finding: Finding) -> bool:
        scale = CostScale.from_gate(gate, finding.metric)
        return scale.to_cost(1 + (finding.change or 0)) > scale.tolerance

    decisive = select_decisive_findings(findings, gate)
    verdict = combine_verdicts(finding.verdict for finding in decisive)
    return (
        "inconclusive"
        if verdict == "improved" and any(map(is_estimate_worse, decisive))
        else verdict
    )


def judge_pairs(scale: CostScale, pairs: Sequence[SamplePair], alpha: float = _ALPHA) -> Finding:
    if not (cost_pairs := _collect_costs(scale, pairs)):
        return Finding(metric=scale.metric, verdict="not_compared")
    differences = compute_differences(scale, pairs)
    estimate = PairedEstimate.from_differences(differences) if len(differences) > 1 else None
    mean = estimate.mean if estimate else differences[0]
    baseline_cost = fmean(baseline for baseline, _ in cost_pairs)
    finding = Finding(
        metric=scale.metric,
        verdict="inconclusive",
        baseline=scale.to_value(baseline_cost),
        value=scale.to_value(baseline_cost + mean),
        change=scale.to_value(mean) - 1,
    )
    if estimate is None:
        return finding
    # Two pairs of a rate that dropped to zero give a margin beyond the range of a float.
    margin = min(estimate.compute_margin(), 100)
    bounds = scale.to_value(mean - margin) - 1, scale.to_value(mean + margin) - 1
    return finding.replace(
        verdict=estimate.decide_verdict(scale.tolerance, alpha),
        noise=estimate.stdev,
        interval=tuple(sorted(bounds)),
    )


def compute_differences(scale: CostScale, pairs: Sequence[SamplePair]) -> list[float]:
    return [candidate - baseline for baseline, candidate in _collect_costs(scale, pairs)]


def estimate_required_pairs(gate: GateConfig, metric: str, pairs: Sequence[SamplePair]) -> int:
    """Return the total count that would decide, if the mean and the noise stayed as they are."""
    scale = CostScale.from_gate(gate, metric)
    if len(differences := compute_differences(scale, pairs)) < 2:
        return MIN_PAIRS
    estimate = PairedEstimate.from_differences(differences)

    def is_decisive(count: int) -> bool:
        return estimate._replace(pair_count=count).decide_verdict(scale.tolerance) != "inconclusive"

    counts = range(len(pairs) + 1, _MAX_REQUIRED_PAIRS)
    return counts.start + bisect_left(counts, True, key=is_decisive)


def average_samples(samples: Sequence[MetricValues]) -> MetricValues:
    """Return geometric means, on which the verdicts are based, unless a value is zero."""

    def compute_mean(values: Sequence[float]) -> float:
        if len(set(values)) == 1:
            return values[0]
        return geometric_mean(values) if min(values) > 0 else fmean(values)

    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: compute_mean([s[name] for s in samples if name in s]) for name in names}


def _count_trimmed(pair_count: int) -> int:
    """Return the differences to drop at each end: one from 7 pairs, two from 12, and so on."""
    return (pair_count - 2) // 5


def _collect_costs(scale: CostScale, pairs: Sequence[SamplePair]) -> list[list[float]]:
    """Return both costs of each pair in which both sides have the metric."""
    values = ([sample.get(scale.metric, math.nan) for sample in pair] for pair in pairs)
    return [costs for costs in map(scale.to_sample_costs, values) if len(costs) == 2]
