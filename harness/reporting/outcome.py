"""The outcome of each case and of the run, shared by all reports."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from harness.reporting import formatting
from harness.reporting.formatting import format_count, format_percent, get_metric_or_default
from harness.results.progress import RunProgress
from harness.results.result import Finding, Result, Status, Verdict

FAILED_OUTCOMES = ("regressed", "invalid", "error", "failed")
"""`failed` is a failure for any other reason, such as a missed SLO."""
OUTCOMES = (*FAILED_OUTCOMES, "improved", "inconclusive", "unchanged", "not_compared", "skipped")
"""In order of decreasing severity."""
_STATE_LABELS = {
    "running": "Still running",
    "killed": "Killed",
    "stopped": "Stopped",
    "out_of_time": "Stopped by the time budget",
}


def get_outcome(result: Result) -> str:
    outcome = result.verdict if result.status == "ok" else result.status
    return "failed" if result.failed and outcome not in FAILED_OUTCOMES else outcome


def is_failed(result: Result) -> bool:
    return get_outcome(result) in FAILED_OUTCOMES and not result.waived


def sort_by_severity(results: Iterable[Result]) -> list[Result]:
    """Sort failures first and skipped cases last; keep the other cases in execution order."""
    ranks = {outcome: OUTCOMES.index(outcome) for outcome in (*FAILED_OUTCOMES, "skipped")}
    return sorted(results, key=lambda result: ranks.get(get_outcome(result), len(FAILED_OUTCOMES)))


def get_primary_finding(result: Result) -> Finding | None:
    """Return the finding that determined the verdict, or else the first one with a change."""
    findings = [finding for finding in result.findings if finding.change is not None]
    return min(findings, key=lambda finding: finding.verdict != result.verdict, default=None)


def format_change(result: Result) -> str:
    if not (finding := get_primary_finding(result)):
        return ""
    return f"{format_percent(finding.change)} {get_metric_or_default(finding.metric).title}"


def get_reason_lines(result: Result) -> list[str]:
    """Return the lines of `result.reason`, except the reproduce command, which is shown apart."""
    lines = formatting.split_printable_lines(result.reason)
    return [line for line in lines if line != f"Reproduce: {result.reproduce}"]


def has_run_passed(results: Sequence[Result]) -> bool:
    return any(result.status == "ok" for result in results) and not any(map(is_failed, results))


def is_headline_positive(progress: RunProgress) -> bool:
    has_passed = progress.state == "finished" and has_run_passed(progress.results)
    return has_passed or progress.is_empty_shard


def format_headline(progress: RunProgress) -> str:
    results, failed_count = progress.results, sum(map(is_failed, progress.results))
    if label := _STATE_LABELS.get(progress.state):
        counts = f"{format_count(len(results), 'case')} completed"
        if unmeasured_count := len(progress.unmeasured_results):
            counts = f"{unmeasured_count} of {format_count(len(results), 'case')} not measured"
        return f"{label}: {counts}" + (f", {failed_count} failed" if failed_count else "")
    if progress.is_empty_shard:
        return "This shard has no cases"
    if failed_count:
        return f"{failed_count} of {format_count(len(results), 'case')} failed"
    if not any(result.status == "ok" for result in results):
        return "Nothing was measured"
    if all(result.experiment and not result.metrics for result in results):
        return "Profiled, not measured"
    passed_count = sum(result.status == "ok" and not result.waived for result in results)
    other_count = len(results) - passed_count
    suffix = f", {other_count} skipped or waived" if other_count else ""
    return f"{format_count(passed_count, 'case')} passed{suffix}"


def format_outcome_counts(results: Sequence[Result]) -> str:
    """Count the statuses and the valid cases' verdicts. Always show `ok` and `not_compared`."""
    statuses = Counter(result.status for result in results)
    verdicts = Counter(result.verdict for result in results if result.status == "ok")
    status_text = _format_counts(statuses, get_args(Status), always_shown="ok")
    verdict_text = _format_counts(verdicts, get_args(Verdict), always_shown="not_compared")
    return f"Status: {status_text}. Verdicts: {verdict_text}."


def _format_counts(counts: Counter[Any], names: Iterable[str], always_shown: str) -> str:
    return ", ".join(f"{counts[n]} {n}" for n in names if counts[n] or n == always_shown)
