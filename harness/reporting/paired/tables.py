"""The tables of paired comparisons, with plain text cells."""

from collections.abc import Iterable, Sequence

from harness.reporting.formatting import (
    EMPTY_CELL,
    format_number,
    format_percent,
    get_metric_or_default,
)
from harness.reporting.outcome import OUTCOMES, get_outcome, get_primary_finding, is_failed
from harness.reporting.tables import ReportTable
from harness.results.result import Finding, Result, VariantSamples

_MAX_ENGINE_COUNT = 4


def is_paired(results: Iterable[Result]) -> bool:
    return any(result.comparison for result in results)


def is_bisect_result(result: Result) -> bool:
    """`result.bisection` is None unless the bad end is slower."""
    return bool(result.bisection) or result.reproduce.startswith("recipebench bisect ")


def get_pair_count(result: Result) -> int:
    return len(result.comparison.candidate.samples) if result.comparison else 0


def sort_by_verdict(results: Iterable[Result]) -> list[Result]:
    """Sort failures first and undecided cases before decided ones, then by the size of change."""

    def get_sort_key(result: Result) -> tuple[bool, float, float]:
        kind, finding = get_outcome(result), get_primary_finding(result)
        rank = OUTCOMES.index("improved") - 0.5 if kind == "inconclusive" else OUTCOMES.index(kind)
        return not is_failed(result), rank, -abs(finding.change or 0) if finding else 0

    return sorted(results, key=get_sort_key)


def format_change(finding: Finding) -> str:
    return f"{get_metric_or_default(finding.metric).title} {format_percent(finding.change)}"


def format_interval(finding: Finding | None) -> str:
    bounds = finding.interval if finding else None
    return " to ".join(map(format_percent, bounds)) if bounds else EMPTY_CELL


def format_pair_count(result: Result) -> str:
    if not result.comparison:
        return EMPTY_CELL
    required_count = result.comparison.required_pair_count
    return f"{get_pair_count(result)}{f' of about {required_count:,}' if required_count else ''}"


def describe_variants(results: Sequence[Result]) -> dict[str, list[str]]:
    """Map each side to its distinct labels and engines, and "Device" to the distinct devices."""
    comparisons = [result.comparison for result in results if result.comparison]
    baseline_title, candidate_title = "Baseline", "Candidate"
    if any(map(is_bisect_result, results)):
        baseline_title, candidate_title = "Baseline (good)", "Candidate (bad)"
    fields = {
        baseline_title: _describe_side([comparison.baseline for comparison in comparisons]),
        candidate_title: _describe_side([comparison.candidate for comparison in comparisons]),
        "Device": [result.device for result in results if result.comparison],
        "Case": [result.case for result in results if len(results) == 1],
    }
    return {title: list(dict.fromkeys(values)) for title, values in fields.items() if values}


def _describe_side(sides: Sequence[VariantSamples]) -> list[str]:
    def describe_engine(side: VariantSamples) -> str:
        commit = (side.engine_info.commit or "")[:12]
        suffix = "" if commit in side.label else f", commit {commit}"
        return f"{side.engine} {side.engine_info.version}{suffix}"

    engines = dict.fromkeys(describe_engine(side) for side in sides if side.engine_info.version)
    return [*(side.label for side in sides), *list(engines)[:_MAX_ENGINE_COUNT]]


def build_summary_table(results: Sequence[Result]) -> ReportTable:
    """Return a row for each metric of a single case, or else a row for each case."""
    return build_findings_table(results[0]) if len(results) == 1 else build_case_table(results)


def build_case_table(results: Iterable[Result]) -> ReportTable:
    """Show the metric that determined each case's verdict."""
    rows = []
    for result in results:
        finding = get_primary_finding(result)
        row = {
            "Case": result.case,
            "Verdict": get_outcome(result) + " (waived)" * result.waived,
            "Metric": get_metric_or_default(finding.metric).title if finding else EMPTY_CELL,
            "Change": format_percent(finding.change) if finding else EMPTY_CELL,
            "95% interval": format_interval(finding),
            "Pairs": format_pair_count(result),
        }
        if result.status != "skipped":
            rows.append(row)
    return ReportTable("Cases", rows, text_column_count=3)


def build_findings_table(result: Result) -> ReportTable:
    tolerances = result.comparison.tolerances if result.comparison else {}
    rows = []
    for finding in result.findings:
        metric = get_metric_or_default(finding.metric)
        values = f"{format_number(finding.baseline)} → {format_number(finding.value)}"
        row = {
            "Metric": metric.title,
            "Verdict": finding.verdict,
            "Change": format_percent(finding.change),
            "95% interval": format_interval(finding),
            "Baseline → candidate": f"{values} {metric.unit}",
            "Tolerance": format_percent(tolerances.get(finding.metric), sign=""),
            "Pairs": str(get_pair_count(result)),
        }
        if finding.change is not None:
            rows.append(row)
    return ReportTable("Gated metrics", rows, text_column_count=2)


def describe_verdicts(results: Sequence[Result]) -> str:
    """Explain the verdicts of `build_summary_table` that a reviewer could misread."""
    if any(result.bisection for result in results):
        return "The verdicts of the gated metrics compare the bad end with the good end."
    if any(result.verdict == "inconclusive" for result in results):
        return "An inconclusive case is not a pass: its pairs do not rule out a slowdown."
    verdicts = {finding.verdict for result in results for finding in result.findings}
    if len(results) == 1 and results[0].verdict == "unchanged" and verdicts != {"unchanged"}:
        return "A tail latency that is not in gate.metrics counts only if it regressed."
    return ""
