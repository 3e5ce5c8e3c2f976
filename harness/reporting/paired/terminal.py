"""The parts of the terminal summary that are specific to a paired run."""

from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len

from harness.reporting.formatting import split_printable_lines, to_single_line, wrap_message
from harness.reporting.paired import bisection, tables
from harness.reporting.tables import ReportTable
from harness.results.result import Bisection, Result

_MAX_REVISION_LINES = 10
_MIN_COLUMN_COUNT = 3


def render_comparison(
    results: Sequence[Result], width: int, style_outcome: Callable[[str], str]
) -> Iterator[str]:
    variants = tables.describe_variants(results)
    for title, values in variants.items():
        yield f"{title}:".ljust(2 + max(map(len, variants))) + to_single_line("; ".join(values))
    yield ""
    if (table := tables.build_summary_table(tables.sort_by_verdict(results))).rows:
        yield from _render_table(table, width, style_outcome)
        yield from wrap_message(tables.describe_verdicts(results), width)
        yield ""


def render_bisection(search: Bisection, width: int) -> Iterator[str]:
    """The case's reason has already given the probability and the change."""
    for summary in bisection.list_skipped_revisions(search):
        yield f"skipped {to_single_line(bisection.format_revision(summary))}"
        first_line = "".join(split_printable_lines(summary.skip_reason)[:1])
        yield from (f"  {line}" for line in wrap_message(first_line, width - 2))
    noun = bisection.get_revision_noun(search)
    yield f"First slow {noun}:" if search.first_bad else "Remaining range:"
    revisions = bisection.list_remaining_revisions(search)
    yield from (f"  {to_single_line(line)}" for line in revisions[:_MAX_REVISION_LINES])
    if len(revisions) > _MAX_REVISION_LINES:
        yield f"  and {len(revisions) - _MAX_REVISION_LINES:,} more"


def _render_table(
    table: ReportTable, width: int, style_outcome: Callable[[str], str]
) -> Iterator[str]:
    """If the table is too wide, put the case ids above their rows, then drop trailing columns."""
    rows = [{name: to_single_line(text) for name, text in row.items()} for row in table.rows]
    rows.insert(0, {name: name for name in rows[0]})
    widths = {name: max(cell_len(row[name]) for row in rows) for name in rows[0]}
    text_columns = list(widths)[: table.text_column_count]

    def is_too_wide() -> bool:
        return sum(widths.values()) + 2 * (len(widths) - 1) > width

    def render_cell(name: str, text: str) -> str:
        padding = " " * (widths[name] - cell_len(text))
        text = style_outcome(text) if name == "Verdict" else text
        return text + padding if name in text_columns else padding + text

    if has_id_lines := "Case" in widths and is_too_wide():
        widths["Case"] = 0
    while is_too_wide() and len(widths) > _MIN_COLUMN_COUNT + ("Case" in widths):
        widths.popitem()
    for index, row in enumerate(rows):
        if has_id_lines:
            yield from [row["Case"]] if index else []
            row["Case"] = ""
        yield "  ".join(render_cell(name, row[name]) for name in widths).rstrip()
