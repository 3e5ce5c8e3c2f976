"""Compare two stored runs, with a confidence interval for each change."""

import math
from collections.abc import Sequence
from statistics import variance
from typing import Literal, NamedTuple

from harness.results import gate
from harness.results.attribution import describe_causes, list_start_metrics
from harness.results.baselines import get_variant_key
from harness.results.history import History
from harness.results.noise import NoiseEstimate, estimate_noise
from harness.results.result import Result, Verdict
from harness.spec.recipe import GateConfig

_TAIL_PROBABILITY = 0.025
_DEFAULT_DEGREES_OF_FREEDOM = 4

NoiseSource = Literal["history", "repeats", "assumed"]


class MetricDifference(NamedTuple):
    metric: str
    verdict: Verdict
    first_value: float
    second_value: float
    change: float
    """second_value / first_value - 1, with a 95% confidence interval from `ci_low` to `ci_high`."""
    ci_low: float
    ci_high: float
    noise_source: NoiseSource


class CaseComparison(NamedTuple):
    case: str
    differences: tuple[MetricDifference, ...] = ()
    reason: str = ""
    """Why `differences` is empty."""
    causes: tuple[str, ...] = ()
    """If it regressed: the phases and the engine metrics that moved."""

    @property
    def verdict(self) -> Verdict:
        return gate.combine_verdicts(difference.verdict for difference in self.differences)


def compare_runs(
    first_results: Sequence[Result], second_results: Sequence[Result], history: History
) -> list[CaseComparison]:
    """Return a comparison for each case of the second run, then for those only in the first."""
    comparisons, covered_ids = [], {result.case for result in second_results}
    for second in second_results:
        if first := _find_matching_result(second, first_results):
            covered_ids.add(first.case)
            comparisons.append(_compare_case(first, second, history))
        else:
            comparisons.append(CaseComparison(second.case, reason="only in the second run"))
    missing = [result.case for result in first_results if result.case not in covered_ids]
    return comparisons + [CaseComparison(case, reason="only in the first run") for case in missing]


def has_comparison_failed(
    comparisons: Sequence[CaseComparison], first: Sequence[Result], second: Sequence[Result]
) -> bool:
    """Return whether nothing was compared, or a case regressed, failed or was newly skipped."""
    verdicts = {comparison.verdict for comparison in comparisons} - {"not_compared"}
    measured_ids = {result.case for result in first if result.status == "ok"}
    has_failed_case = any(
        result.case in measured_ids if result.status == "skipped" else result.status != "ok"
        for result in second
        if not result.waived
    )
    return has_failed_case or not verdicts or "regressed" in verdicts


def _find_matching_result(target: Result, results: Sequence[Result]) -> Result | None:
    """Match by case id, or else by a unique workload key, because flags can change an id."""
    same_id = [result for result in results if result.case == target.case]
    same_workload = [r for r in results if r.workload and r.workload == target.workload]
    same_engine = [result for result in same_workload if result.engine == target.engine]
    candidates = same_id, same_workload, same_engine
    return next((matches[0] for matches in candidates if len(matches) == 1), None)


def _compare_case(first: Result, second: Result, history: History) -> CaseComparison:
    case = second.case
    for ordinal, result in (("second", second), ("first", first)):
        if result.status != "ok":
            return CaseComparison(case, reason=f"{result.status} in the {ordinal} run")
    if first.device != second.device:
        return CaseComparison(case, reason=f"{first.device} against {second.device}")
    if first.workload != second.workload:
        return CaseComparison(case, reason="the workload differs, or one run shared its node")
    config = GateConfig.model_validate(second.recipe.get("gate", {}))
    differences = tuple(
        _compare_metric(metric, config.tolerances.get(metric), first, second, history)
        for metric in config.metrics
        if first.metrics.get(metric, 0) > 0 and second.metrics.get(metric, 0) > 0
    )
    comparison = CaseComparison(case, differences, "" if differences else "no gated metric in both")
    if comparison.verdict != "regressed":
        return comparison
    causes = describe_causes(list_start_metrics(first), list_start_metrics(second))
    return comparison._replace(causes=tuple(causes))


def _compare_metric(
    metric: str, tolerance: float | None, first: Result, second: Result, history: History
) -> MetricDifference:
    scale = gate.CostScale.from_metric(metric, tolerance)
    old, new = first.metrics[metric], second.metrics[metric]
    cost_delta = scale.to_cost(new) - scale.to_cost(old)
    standard_error, noise_source = _estimate_standard_error(scale, first, second, history)
    margin = standard_error.compute_margin(_TAIL_PROBABILITY)
    verdict: Verdict = "inconclusive"
    if abs(cost_delta) > max(scale.tolerance, margin):
        verdict = "regressed" if cost_delta > 0 else "improved"
    elif abs(cost_delta) <= scale.tolerance and cost_delta + margin <= 2 * scale.tolerance:
        verdict = "unchanged"
    ci_low, ci_high = (new / old * math.exp(offset) - 1 for offset in (-margin, margin))
    return MetricDifference(metric, verdict, old, new, new / old - 1, ci_low, ci_high, noise_source)


def _estimate_standard_error(
    scale: gate.CostScale, first: Result, second: Result, history: History
) -> tuple[NoiseEstimate, NoiseSource]:
    """Prefer `history` to repeats, which share a server start and so vary less than runs do."""
    baselines = [record for record in history.series.get(first.series, ()) if record.is_baseline]
    if len(baselines) < gate.MIN_HISTORY_RUNS:  # The nightly may use another branch, or flags.
        records = history.variants.get(get_variant_key(first), ())
        baselines = [record for record in records if record.entry.verdict != "regressed"]
    history_costs = scale.to_costs(record.get_metric(scale.metric) or 0 for record in baselines)
    if len(history_costs) >= gate.MIN_HISTORY_RUNS:
        noise = estimate_noise(history_costs[-gate.NOISE_WINDOW_RUNS :])
        return NoiseEstimate(math.sqrt(2) * noise.stdev, noise.degrees_of_freedom), "history"

    round_costs = [
        scale.to_costs(metrics.get(scale.metric, 0) for metrics in result.rounds)
        for result in (first, second)
    ]
    if all(len(set(costs)) > 1 for costs in round_costs):
        # Welch's standard error and degrees of freedom.
        terms = [(variance(costs) / len(costs), len(costs) - 1) for costs in round_costs]
        total_variance = sum(term for term, _ in terms)
        degrees_of_freedom = total_variance**2 / sum(term**2 / df for term, df in terms)
        return NoiseEstimate(math.sqrt(total_variance), degrees_of_freedom), "repeats"
    assumed_error = math.sqrt(2) * gate.get_default_tolerance(scale.metric)
    return NoiseEstimate(assumed_error, _DEFAULT_DEGREES_OF_FREEDOM), "assumed"
