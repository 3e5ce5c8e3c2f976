"""Select the earlier results that a result is compared with."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from statistics import median
from typing import NamedTuple

from harness.results.acceptance import Acceptance, format_variant_key
from harness.results.confirmation import MetricHistory
from harness.results.gate import MIN_HISTORY_RUNS, CostScale
from harness.results.history import History, HistoryRecord
from harness.results.relations import differs_only_in_sampling, has_same_target
from harness.results.result import Finding, Result
from harness.results.series import get_setup_key
from harness.spec.recipe import GateConfig

_MAX_DEFAULT_BRANCH_AGE = timedelta(days=14)


class Baseline(NamedTuple):
    """The results of one variant on one branch."""

    records: Sequence[HistoryRecord]
    acceptance: Acceptance | None
    run_count: int
    """The number of `records` that did not regress, up to MIN_HISTORY_RUNS."""
    regressions: Sequence[Finding] = ()
    """The open regressions."""
    is_approximate: bool = False
    has_exclusions: bool = False

    @property
    def is_established(self) -> bool:
        return self.run_count >= MIN_HISTORY_RUNS or self.acceptance is not None


def get_variant_key(result: Result) -> str:
    return format_variant_key(result.series, get_setup_key(result) if result.experiment else None)


def select_baselines(result: Result, history: History) -> list[Baseline]:
    """Return one or more baselines, the most informative first. `result` must pass each of them.

    Until its own baseline is established, a result is also compared with other variants.
    """
    key = get_variant_key(result)
    primary = _load_baseline(key, history)
    baselines = [primary]
    if not primary.is_established:
        others = [*_find_same_workload(primary, result, history)]
        if not any(baseline.is_established for baseline in others):
            others += _find_related_workloads(primary, result, history)
        baselines = [*others, primary] if primary.run_count or not others else others
    # A branch or a new variant has its own open regression, so that a re-run does not clear it.
    label = history.git_state.label
    branch_records = [r for r in history.variants.get(key, ()) if r.run.git_label == label]
    return [_add_regressions(baseline, branch_records, history) for baseline in baselines]


def _load_baseline(key: str, history: History) -> Baseline:
    """Use the default branch, unless only the current branch is measured regularly."""
    variant_records = history.variants.get(key, ())

    def load_branch(label: str) -> Baseline:
        records = [record for record in variant_records if record.run.git_label == label]
        run_count = sum(record.entry.verdict != "regressed" for record in records)
        return Baseline(records, history.acceptances.get(key), min(run_count, MIN_HISTORY_RUNS))

    baseline, *fallbacks = map(load_branch, history.git_state.baseline_labels)
    for fallback in fallbacks:
        if not baseline.run_count:
            baseline = fallback if fallback.records else baseline
        elif fallback.run_count >= MIN_HISTORY_RUNS:
            age = fallback.records[-1].entry.started - baseline.records[-1].entry.started
            if baseline.run_count < MIN_HISTORY_RUNS or age > _MAX_DEFAULT_BRANCH_AGE:
                baseline = fallback
    return baseline


def _find_same_workload(primary: Baseline, result: Result, history: History) -> Iterator[Baseline]:
    """Yield a renamed case with the same options and, for an experiment, one with other options."""
    setup = get_setup_key(result)
    keys = (key for key, r in history.variants.items() if r[-1].entry.workload == result.workload)
    candidates = [
        baseline
        for baseline in _load_other_baselines(keys, result, history)
        if baseline.run_count > primary.run_count
    ]
    same_setup = [item for item in candidates if _has_setup(item, setup)]
    if result.experiment:
        older = [baseline for baseline in candidates if _is_older(baseline, primary)]
        unflagged = [item for item in older if not item.records[-1].entry.experiment]
        same_series = [item for item in unflagged if item.records[-1].entry.series == result.series]
        # A commit that edits the recipe's options also changes the setup key of a flagged nightly.
        established = [baseline for baseline in older if baseline.is_established]
        candidate_groups = [same_setup, same_series, unflagged, established]
    else:
        candidate_groups = [same_setup]
    run_count = 0
    for group in candidate_groups:
        if group and group[0].run_count > run_count:
            run_count = group[0].run_count
            yield group[0]


def _find_related_workloads(primary: Baseline, result: Result, history: History) -> list[Baseline]:
    """Return the latest and the latest established variant that differ only in sampling."""
    setup, keys = get_setup_key(result), []
    for key, records in history.variants.items():
        entry = records[-1].entry
        is_same_case = entry.setup == setup or (entry.case == result.case and not entry.experiment)
        if is_same_case and entry.device == result.device and entry.workload != result.workload:
            earlier = history.find_readable_result(records)
            keys += [key] if earlier and differs_only_in_sampling(earlier, result) else []
    related = [
        baseline._replace(is_approximate=True)
        for baseline in _load_other_baselines(keys, result, history)
        if _is_older(baseline, primary)
    ]
    related = [item for item in related if item.records[-1].entry.case == result.case] or related
    established = [baseline for baseline in related if baseline.is_established]
    return related[:1] if established[:1] == related[:1] else established[:1] + related[:1]


def _load_other_baselines(keys: Iterable[str], result: Result, history: History) -> list[Baseline]:
    """Return the non-empty baselines of the same engine and model, latest first."""
    baselines = []
    for key in keys:
        entry = history.variants[key][-1].entry
        is_eligible = entry.engine == result.engine and (result.experiment or not entry.experiment)
        if is_eligible and key != get_variant_key(result):
            baseline = _load_baseline(key, history)
            earlier = history.find_readable_result(baseline.records)
            if earlier and has_same_target(earlier, result):
                baselines += [baseline] if baseline.run_count or baseline.acceptance else []
    return sorted(baselines, key=lambda item: item.records[-1].entry.started, reverse=True)


def _has_setup(baseline: Baseline, setup: str) -> bool:
    """Check the last record and the last good one, because an option may cause a regression."""
    last_good = next(r for r in reversed(baseline.records) if r.entry.verdict != "regressed")
    return setup in (last_good.entry.setup, baseline.records[-1].entry.setup)


def _is_older(other: Baseline, primary: Baseline) -> bool:
    """Variants that began in the same run are separate cases, and neither replaces the other."""
    return (
        not primary.run_count
        or other.records[0].run.info.started < primary.records[0].run.info.started
    )


def _add_regressions(
    baseline: Baseline, branch_records: Sequence[HistoryRecord], history: History
) -> Baseline:
    accepted_run = baseline.acceptance.run if baseline.acceptance else None
    current = [record for record in baseline.records if record.entry.acceptance == accepted_run]
    if branch_records:
        # Another variant's later results say nothing about this variant's regression.
        key = branch_records[-1].variant_key
        current = [record for record in current[-1:] if record.variant_key == key]
        acceptance = history.acceptances.get(key)
        if branch_records[-1].entry.acceptance == (acceptance.run if acceptance else None):
            current.append(branch_records[-1])
    latest = max(current, key=lambda record: record.entry.started, default=None)
    if not latest or latest.entry.verdict != "regressed":
        return baseline
    result = history.find_readable_result([latest])
    findings = result.findings if result else ()
    series_keys = {record.entry.series for record in (latest, *baseline.records[-1:])}
    return baseline._replace(
        regressions=[finding for finding in findings if finding.verdict == "regressed"],
        has_exclusions=any(r.is_excluded for key in series_keys for r in history.series[key]),
    )


def build_metric_histories(
    metrics: Iterable[str], gate: GateConfig, baseline: Baseline
) -> list[MetricHistory]:
    records, acceptance = baseline.records, baseline.acceptance
    # Timestamps cannot assign runs to an acceptance, because its file may be merged late.
    accepted_run = acceptance.run if acceptance else None
    current = [record for record in records if record.entry.acceptance == accepted_run]
    earlier = [
        record for record in records if acceptance and record.entry.acceptance != accepted_run
    ]
    regressions = {finding.metric: finding for finding in baseline.regressions}

    def build_history(metric: str) -> MetricHistory:
        earlier_values = _collect_baseline_values(earlier, metric)
        accepted = acceptance.levels.get(metric) if acceptance else None
        values = earlier_values + ([accepted.value] if accepted else [])
        values += _collect_baseline_values(current, metric)
        tolerance, regression = gate.tolerances.get(metric), regressions.get(metric)
        if regression and baseline.has_exclusions and _is_obsolete(regression, values, tolerance):
            regression = None
        return MetricHistory(
            metric, values, len(earlier_values), tolerance, regression, baseline.is_approximate
        )

    return [build_history(metric) for metric in metrics]


def _is_obsolete(regression: Finding, values: Sequence[float], tolerance: float | None) -> bool:
    """Return whether `regression` has a baseline that is better than the remaining `values`."""
    scale = CostScale.from_metric(regression.metric, tolerance)
    costs = scale.to_costs(values)[-MIN_HISTORY_RUNS:]
    if not costs or not regression.baseline:
        return True
    return median(costs) - scale.to_cost(regression.baseline) > scale.tolerance / 2


def _collect_baseline_values(records: Iterable[HistoryRecord], metric: str) -> list[float]:
    values = (r.get_metric(metric) for r in records if r.entry.verdict != "regressed")
    return [value for value in values if value is not None]
