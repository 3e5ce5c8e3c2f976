"""The result of `bisect`, as plain text."""

from statistics import median

from harness.reporting.formatting import (
    EMPTY_CELL,
    format_count,
    format_percent,
    get_metric_or_default,
)
from harness.reporting.paired.tables import format_change, format_interval
from harness.reporting.tables import ReportTable
from harness.results.git import abbreviate_revision, is_commit_hash
from harness.results.result import Bisection, RevisionSummary


def get_revision_noun(bisection: Bisection) -> str:
    return "commit" if all(map(is_commit_hash, bisection.remaining_range)) else "version"


def get_median_change(summary: RevisionSummary) -> float | None:
    return median(summary.changes) if summary.changes else None


def format_revision(summary: RevisionSummary) -> str:
    return f"{abbreviate_revision(summary.revision)} {summary.subject}".rstrip()


def list_remaining_revisions(bisection: Bisection) -> list[str]:
    """Return the revisions that may be the first slow one, with their subjects."""
    revisions = set(bisection.remaining_range)
    return [format_revision(item) for item in bisection.revisions if item.revision in revisions]


def list_skipped_revisions(bisection: Bisection) -> list[RevisionSummary]:
    return [summary for summary in bisection.revisions if summary.skip_reason]


def describe_bisection(bisection: Bisection) -> str:
    """Describe `list_remaining_revisions`. The text has no revision or subject."""
    noun, finding = get_revision_noun(bisection), bisection.parent_finding
    probability = f"probability {_format_probability(bisection.probability)}"
    scope = (
        f"Searched {format_count(bisection.revision_count, noun)} "
        f"in {format_count(bisection.start_count, 'start')}."
    )
    if finding is None:
        count = len(bisection.remaining_range)
        return (
            f"The search stopped before it confirmed a {noun}. The remaining range has "
            f"{format_count(count, noun)} ({probability}). {scope}"
        )
    change = format_change(finding)
    interval = f" (95% interval {format_interval(finding)})" if finding.interval else ""
    if bisection.first_bad:
        reference = "its parent" if noun == "commit" else "the previous version"
        return f"{change} against {reference}{interval}; first slow with {probability}. {scope}"
    return (
        f"Skipped {noun}s hide the first slow one, which is in this range with {probability}. "
        f"{change} across the range{interval}. {scope}"
    )


def build_revisions_table(bisection: Bisection) -> ReportTable:
    rows = [
        {
            "Revision": abbreviate_revision(summary.revision),
            "Subject": summary.subject,
            "Result": _classify_revision(summary, bisection),
            "Position": str(summary.position),
            "Change": format_percent(get_median_change(summary)),
            "Pairs": str(len(summary.changes) or EMPTY_CELL),
            "Probability": _format_probability(summary.probability) if summary.position else "",
        }
        for summary in bisection.revisions
    ]
    title = f"{get_metric_or_default(bisection.metric).title}: median change from the good end"
    return ReportTable(title, rows, text_column_count=3)


def _classify_revision(summary: RevisionSummary, bisection: Bisection) -> str:
    is_remaining = summary.revision in bisection.remaining_range
    labels = {
        "good end": summary.position == 0,
        "bad end": summary.position == bisection.revision_count - 1,
        "first slow": summary.revision == bisection.first_bad,
        "in range": is_remaining and not bisection.first_bad,
        "skipped": bool(summary.skip_reason),
    }
    return ", ".join(label for label, applies in labels.items() if applies)


def _format_probability(probability: float) -> str:
    """Never round an estimate to 0% or 100%."""
    if probability < 0.001:
        return "<0.1%"
    return ">99.9%" if probability > 0.999 else f"{probability:.1%}"
