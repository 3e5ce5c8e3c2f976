"""Apply the gate to a result: select its baseline, and add its series, verdict and reason."""

from collections.abc import Sequence

from harness.results.baselines import (
    Baseline,
    build_metric_histories,
    get_variant_key,
    select_baselines,
)
from harness.results.confirmation import GateDecision, evaluate_samples
from harness.results.coverage import evaluate_coverage
from harness.results.gate import (
    CostScale,
    combine_verdicts,
    list_gated_metrics,
    select_decisive_findings,
)
from harness.results.history import History, HistoryRecord
from harness.results.messages import (
    describe_inconclusive,
    describe_regression,
    describe_setup_changes,
)
from harness.results.result import Finding, MetricValues, Result
from harness.results.series_assignment import assign_series
from harness.spec.case import Case, ListEntry

_GOOD_RUN_COUNT = 5
"""The runs that a regression's phases are compared with. Older ones may have another level."""


def evaluate_gate(result: Result, case: Case, history: History) -> GateDecision:
    """Decide on a valid result, whose `rounds` after the first `repeats` are extra samples."""
    result = _label_result(result, case, history)
    decisions = (_decide_gate(result, case, item) for item in select_baselines(result, history))
    return max(decisions, key=lambda decision: decision.needs_more_samples)


def has_warm_baseline(result: Result, case: Case, history: History) -> bool | None:
    """Return whether other cases preceded the last baseline run on its server; None if unknown."""
    baseline, *_ = select_baselines(_label_result(result, case, history), history)
    for record in reversed(baseline.records):
        is_imported = record.get_metric("loop_lag_ms_max") is None
        if record.entry.verdict != "regressed" and not is_imported:
            return record.get_metric("startup_s") is None
    return None


def evaluate_result(
    result: Result, entry: ListEntry, history: History, *, is_strict: bool = False
) -> Result:
    """Return `result`, of any status, with its series keys, verdict and reason."""
    if result.status == "skipped" or not isinstance(entry, Case):
        return evaluate_coverage(result, entry, history)
    result = evaluate_coverage(_label_result(result, entry, history), entry, history)
    if result.status != "ok":
        return result
    baseline, findings = _find_decisive_baseline(result, entry, history)
    last_good, first_bad = _find_regression_range(baseline, findings)
    acceptance = history.acceptances.get(get_variant_key(result))
    decisive = select_decisive_findings(findings, entry.recipe.gate)
    result = result.replace(
        verdict=combine_verdicts(finding.verdict for finding in decisive),
        findings=findings,
        notes=(*result.notes, *describe_inconclusive(decisive)),
        acceptance=acceptance.run if acceptance else None,
        changes=describe_setup_changes(last_good, result, history) if last_good else (),
    )
    if baseline.is_approximate:
        note = "Compared with a series of another seed, request count, duration or warm-up."
        result = result.replace(notes=(*result.notes, note))
    if result.verdict == "regressed":
        good_metrics = _list_good_metrics(baseline, last_good)
        reason = describe_regression(result, entry, good_metrics, last_good, first_bad, history)
        return result.mark_failed(reason)
    if result.verdict != "not_compared":
        return result
    cause = _describe_not_compared(result, history)
    if is_strict:
        cause = cause or "the history has no valid result of this case"
        hint = " This result starts its series: keep it for the next run."
        return result.mark_failed(f"Not compared, which strict mode fails: {cause}.{hint}")
    return result.replace(notes=(*result.notes, f"Not compared: {cause}.")) if cause else result


def _label_result(result: Result, case: Case, history: History) -> Result:
    is_experiment = result.experiment or case.has_engine_flags
    return assign_series(result, case, history).replace(experiment=is_experiment)


def _decide_gate(result: Result, case: Case, baseline: Baseline) -> GateDecision:
    samples = [result.metrics, *result.rounds[case.recipe.benchmark.repeats :]]
    gate = case.recipe.gate
    metrics = list_gated_metrics(gate, result.metrics)
    return evaluate_samples(build_metric_histories(metrics, gate, baseline), samples)


def _find_decisive_baseline(
    result: Result, case: Case, history: History
) -> tuple[Baseline, tuple[Finding, ...]]:
    """Return the first baseline with a regression, or else the first one, and its findings."""
    baselines = select_baselines(result, history)
    outcomes = ((item, _decide_gate(result, case, item).findings) for item in baselines)
    return max(outcomes, key=lambda pair: any(item.verdict == "regressed" for item in pair[1]))


def _find_regression_range(
    baseline: Baseline, findings: Sequence[Finding]
) -> tuple[HistoryRecord | None, HistoryRecord | None]:
    """Return the last good run and the first bad one, which is None if it is the current run."""

    def is_good(record: HistoryRecord) -> bool:
        for finding in findings:
            if finding.verdict == "regressed" and finding.baseline and finding.change:
                # A slow run may have passed while the history was too short or too noisy.
                midpoint = finding.baseline * (1 + finding.change / 2)
                value = record.get_metric(finding.metric) or midpoint
                if CostScale.from_metric(finding.metric).sign * (value - midpoint) > 0:
                    return False
        acceptance = baseline.acceptance
        is_accepted = bool(acceptance and record.run.info.id == acceptance.run)
        return record.entry.verdict != "regressed" or is_accepted

    first_bad = None
    for record in reversed(baseline.records):
        if is_good(record):
            return record, first_bad
        first_bad = record
    return None, first_bad


def _list_good_metrics(baseline: Baseline, last_good: HistoryRecord | None) -> list[MetricValues]:
    """Return the metrics of `last_good` and the good runs before it, or else the accepted level."""
    acceptance = baseline.acceptance
    if not last_good:
        return [{k: level.value for k, level in acceptance.levels.items()}] if acceptance else []
    earlier = [
        record
        for record in baseline.records[: baseline.records.index(last_good)]
        if record.entry.verdict != "regressed"
        and not (acceptance and record.entry.started < acceptance.started)
    ]
    return [record.metrics for record in [*earlier, last_good][-_GOOD_RUN_COUNT:]]


def _describe_not_compared(result: Result, history: History) -> str | None:
    """Return why `result` was not compared, or None if `history` has no baseline for its case."""
    if not any(finding.value for finding in result.findings):
        return "it measured none of gate.metrics"
    if result.experiment:
        return "the history has no baseline with the same engine flags or without flags"
    if not (record := history.latest_baselines.get(result.case)):
        return None
    server = earlier.server if (earlier := history.find_readable_result([record])) else None
    if result.server and server not in (None, result.server):
        return (
            f"its latest result is from the server {server}, not {result.server}. If one server's "
            "address changes between starts, set benchmark.server_name"
        )
    return (
        "its earlier results have another workload, engine or hardware "
        f"(the latest: {record.entry.engine} on {record.entry.device})"
    )
