"""The output check in reports."""

from collections import Counter
from collections.abc import Iterable

from harness.correctness.messages import format_outputs, quote_text
from harness.reporting.formatting import format_number, to_single_line
from harness.reporting.tables import ReportTable
from harness.results.result import Result


def get_output_reason(result: Result) -> str:
    check = result.output_check
    if check.reason or check.status != "not_checked":
        return check.reason
    return "the result has no output check" if result.status == "ok" else "no valid measurement"


def describe_output_check(result: Result) -> str:
    check, reason = result.output_check, get_output_reason(result)
    return f"{check.status} ({reason})" if reason and check.status != "mismatch" else check.status


def format_output_counts(results: Iterable[Result]) -> str:
    """Count the cases that reached the check, by status and reason."""
    checked = (r for r in results if r.output_check.reason or r.output_check.status == "match")
    counts = Counter(map(describe_output_check, checked))
    text = ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
    return text and to_single_line(f"Output check: {text}.")


def build_differences_table(result: Result) -> ReportTable:
    rows = []
    for difference in result.output_check.differences:
        expected, actual = format_outputs(difference)
        row = {"Prompt": quote_text(difference.prompt), "Expected": expected, "Actual": actual}
        rows.append(row | {"Divergence": format_number(difference.divergence)})
    return ReportTable("Wrong output", rows, text_column_count=3)
