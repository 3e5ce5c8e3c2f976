"""Format the gate's findings as messages."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from harness.redaction.text import HIDDEN
from harness.redaction.values import AllowList, iterate_leaves
from harness.results.attribution import describe_causes, describe_clock_changes, list_start_metrics
from harness.results.baselines import get_variant_key
from harness.results.bisect_command import format_bisect_command
from harness.results.gate import MIN_HISTORY_RUNS, CostScale
from harness.results.history import History, HistoryRecord
from harness.results.metrics import format_metric_value, get_metric_definition
from harness.results.redacting import UNSET
from harness.results.result import Finding, MetricValues, Result
from harness.spec.case import Case
from harness.spec.recipe import SETUP_SECTIONS
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY


def describe_regression(
    result: Result,
    case: Case,
    good_metrics: Sequence[MetricValues],
    last_good: HistoryRecord | None,
    first_bad_record: HistoryRecord | None,
    history: History,
) -> str:
    sample_count = len(samples := list_start_metrics(result))
    unit = "server starts" if result.engine_info.command else "measurements"
    sampling = "measured once" if sample_count == 1 else f"median of {sample_count} {unit}"
    lines = [
        f"{format_finding(finding)} ({sampling}; "
        f"{'' if finding.noise is None else f'noise {finding.noise:.1%}, '}"
        f"threshold {finding.threshold:.1%}){', built up over earlier runs' * finding.drift}."
        for finding in result.findings
        if finding.verdict == "regressed"
    ]
    # The clocks are in `result.changes`.
    lines += describe_causes(good_metrics, samples, include_clocks=False)
    good_label = format_run_label(last_good) if last_good else "the accepted level"
    if first_bad_record:
        bad_label = format_run_label(first_bad_record)
    else:
        bad_label = f"this run{_format_commit_suffix(history.git_state.commit)}"
    lines.append(f"Last good: {good_label}. First bad: {bad_label}.")
    lines.append(f"Changed since: {'; '.join(result.changes) or 'no version, option or clock'}.")
    if result.reproduce:
        lines.append(f"Reproduce: {result.reproduce}")
    if command := format_bisect_command(result, case, last_good, first_bad_record, history):
        lines.append(f"Find the commit: {command}")
    if not result.experiment or get_variant_key(result) in history.variants:
        lines.append(f"If it is intended: {format_accept_command(result.case, history)}")
    return "\n".join(lines)


def format_accept_command(case_id: str, history: History) -> str:
    is_default = history.output_directory.absolute() == DEFAULT_OUTPUT_DIRECTORY.absolute()
    flags = [] if is_default else ["--out", str(history.output_directory)]
    return shlex.join(["recipebench", "history", "accept", case_id, *flags, "--reason", "WHY"])


def describe_inconclusive(findings: Sequence[Finding]) -> Iterator[str]:
    """Yield a note for each inconclusive finding that is worse than the default tolerance."""
    for finding in findings:
        if finding.verdict != "inconclusive" or finding.change is None:
            continue
        scale = CostScale.from_metric(finding.metric)
        if scale.sign * finding.change > scale.to_fraction(scale.tolerance):
            if finding.noise is None:
                reason = f"a change of this size needs {MIN_HISTORY_RUNS} earlier runs"
            else:
                reason = f"that is not statistically significant (noise {finding.noise:.1%})"
            yield f"{format_finding(finding)}, but {reason}."


def describe_setup_changes(
    last_good: HistoryRecord, result: Result, history: History
) -> tuple[str, ...]:
    """Return the possible causes of a difference, formatted as `name: before -> after`."""
    previous = history.find_readable_result([last_good])
    if not previous or not previous.recipe:  # An imported result does not record its setup.
        return ()
    allow_list = AllowList(result.recipe.get("public_names", ()))
    before, after = _flatten_setup(previous, allow_list), _flatten_setup(result, allow_list)
    changes = [
        f"{name}: {before.get(name, UNSET)} -> {after.get(name, UNSET)}"
        for name in before | after
        if not (name in before and name in after and _is_unchanged(name, before[name], after[name]))
    ]
    return (*changes, *describe_clock_changes(previous.metrics, result.metrics))


def format_run_label(record: HistoryRecord) -> str:
    return f"run {record.run.info.id}{_format_commit_suffix(record.run.info.commit)}"


def _format_commit_suffix(commit: str | None) -> str:
    return f" at commit {commit[:12]}" if commit else ""


def format_finding(finding: Finding) -> str:
    metric = get_metric_definition(finding.metric)
    assert finding.baseline is not None and finding.value is not None  # noqa: PT018
    baseline, value = format_metric_value(finding.baseline), format_metric_value(finding.value)
    return f"{metric.title} {finding.change:+.1%}: {baseline} -> {value} {metric.unit}"


def _flatten_setup(result: Result, allow_list: AllowList) -> dict[str, Any]:
    sections = {name: result.recipe.get(name) or {} for name in SETUP_SECTIONS}
    setup, commit = allow_list.redact((), sections), result.engine_info.commit
    return {
        f"{result.engine} version": result.engine_info.version,
        **({f"{result.engine} commit": commit} if commit else {}),
        "driver": result.machine.driver,
        "host": result.machine.hostname,
        **{".".join(path): value for path, value in iterate_leaves(setup) if value != {}},
    }


def _is_unchanged(name: str, before: Any, after: Any) -> bool:
    """Compare digests, because the earlier run may have hidden a value that is now public."""
    return before in (after, HIDDEN) or bool(AllowList().redact((name,), after) == before)
