"""report.md of a paired run, which also serves as a pull-request comment.

GitHub links `@name` and `#1` even after a backslash, so untrusted text is always rendered as code.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from harness.printable import truncate_text
from harness.reporting.content import ReportContent
from harness.reporting.formatting import format_count, to_single_line, wrap_message
from harness.reporting.markdown import escape_markdown, render_code_block, render_table_lines
from harness.reporting.outcome import get_outcome, is_failed
from harness.reporting.outputs import format_output_counts
from harness.reporting.paired import bisection, tables
from harness.reporting.paired.headline import build_headline, format_case_counts
from harness.reporting.tables import ReportTable, group_cases_by_note
from harness.results.result import Bisection, Result, RunInfo

MAX_COMMENT_BYTES = 64_000
"""GitHub rejects a comment of more than 65,536 characters. The rest is for a workflow's footer."""
_MAX_VISIBLE_ROWS = 20
_MAX_VISIBLE_REASONS = 3
_MAX_SPAN_LENGTH = 300
_MAX_BLOCK_LENGTH = 4_000
_BLOCK_WIDTH = 100
_UNTRUSTED_COLUMNS = ("Case", "Revision", "Subject")
_TRUNCATION_NOTICE = "Truncated to fit a comment. See report.html or summary.csv."


class _Section(NamedTuple):
    """Truncation drops trailing `items`. A section without items is omitted."""

    items: Sequence[str]
    prefix: str = ""
    suffix: str = ""

    def collapse(self, summary: str, *, is_open: bool = False) -> "_Section":
        """`summary` must be trusted: it is HTML."""
        prefix = f"<details{' open' * is_open}><summary>{summary}</summary>\n\n{self.prefix}"
        return _Section(self.items, prefix, "\n\n</details>")

    def render_items(self, item_count: int) -> str:
        text = "\n".join(self.items[:item_count]).rstrip()
        return f"{self.prefix}{text}{self.suffix}\n\n" if text else ""


def render_comment(content: ReportContent) -> str:
    text, limit = "", MAX_COMMENT_BYTES - len(_TRUNCATION_NOTICE) - 1
    for section in _build_sections(content):
        size_bytes = len(f"{text}{section.prefix}{section.suffix}\n".encode())
        for index, item in enumerate(section.items):
            size_bytes += len(item.encode()) + 1
            if size_bytes > limit:
                return f"{text}{section.render_items(index)}{_TRUNCATION_NOTICE}\n"
        text += section.render_items(len(section.items))
    return text.rstrip() + "\n"


def _build_sections(content: ReportContent) -> Iterator[_Section]:
    """Yield the sections in order of importance."""
    results, headline = content.results, build_headline(content.progress)
    bisections = [result.bisection for result in results if result.bisection]
    yield _Section([f"## {escape_markdown(headline.text)} {_render_span(headline.revision)}"])
    yield _Section([format_case_counts(results)])
    for search in bisections:
        revisions = list(map(_render_span, bisection.list_remaining_revisions(search)))
        yield _build_list(_limit_items(revisions))
        yield _Section([escape_markdown(bisection.describe_bisection(search))])
    yield _build_list(
        f"**{title}:** {', '.join(_limit_items(list(map(_render_span, values))))}"
        for title, values in tables.describe_variants(results).items()
    )
    summary = tables.build_summary_table(results)
    yield _build_table(summary._replace(rows=summary.rows[:_MAX_VISIBLE_ROWS]))
    yield _Section([escape_markdown(tables.describe_verdicts(results))])
    yield _Section([_render_span(format_output_counts(results))])
    yield from _build_case_sections(results)
    for search in bisections:
        yield from _build_revision_sections(search)
    yield from _build_detail_sections(results)
    yield _build_run_section(content.run.info)


def _build_case_sections(results: Sequence[Result]) -> Iterator[_Section]:
    """Yield the failures' reasons, and the cases that the summary table has no rows for."""
    reasons = list(_render_reasons(results))
    remaining = [result for result in results if result.status != "skipped"][_MAX_VISIBLE_ROWS:]
    failures = tables.build_case_table(filter(is_failed, remaining))
    others = tables.build_case_table(result for result in remaining if not is_failed(result))
    yield _Section(reasons[:_MAX_VISIBLE_REASONS])
    yield _build_table(failures).collapse(format_count(len(failures.rows), "more failed case"))
    yield _Section(reasons[_MAX_VISIBLE_REASONS:]).collapse("More reasons")
    yield _build_table(others).collapse(format_count(len(others.rows), "more case"))


def _render_reasons(results: Sequence[Result]) -> Iterator[str]:
    """Render a reason once if several cases have it, as after a failed start."""
    cases_by_reason = defaultdict(list)
    for result in results:
        if result.reason and get_outcome(result) != "skipped":
            cases_by_reason[get_outcome(result), result.reason].append(result.case)
    for (kind, reason), case_ids in cases_by_reason.items():
        yield f"**{kind}:** {_render_case_ids(case_ids)}\n\n{_render_block(reason)}\n"


def _build_revision_sections(search: Bisection) -> Iterator[_Section]:
    skipped = [
        f"{_render_span(bisection.format_revision(item))}\n\n{_render_block(item.skip_reason)}\n"
        for item in bisection.list_skipped_revisions(search)
    ]
    table = bisection.build_revisions_table(search)
    yield _build_table(table).collapse(f"Measured revisions ({html.escape(table.title)})")
    yield _Section(skipped).collapse(format_count(len(skipped), "skipped revision"))


def _build_detail_sections(results: Sequence[Result]) -> Iterator[_Section]:
    skipped = [result for result in results if get_outcome(result) == "skipped"]
    section = _build_list(f"{_render_span(r.case)}: {_render_span(r.reason)}" for r in skipped)
    is_all_skipped = len(skipped) == len(results)
    yield section.collapse(format_count(len(skipped), "skipped case"), is_open=is_all_skipped)
    notes = group_cases_by_note(results)
    if len(results) == 1:
        yield _Section([_render_block("\n".join(notes))] if notes else []).collapse("Notes")
        return
    items = [f"{_render_case_ids(ids)}\n\n{_render_block(note)}\n" for note, ids in notes.items()]
    yield _Section(items).collapse("Notes")
    rows = [{"Case": r.case} | row for r in results for row in tables.build_findings_table(r).rows]
    yield _build_table(ReportTable("", rows, text_column_count=3)).collapse("All gated metrics")


def _build_run_section(info: RunInfo) -> _Section:
    commit = f", commit {_render_span(info.commit[:12])}" if info.commit else ""
    text = f"{_render_span(info.id)}, started {info.started:%Y-%m-%d %H:%M %Z}{commit}"
    return _Section([f"{text}\n\n{_render_block(info.command)}"]).collapse("recipebench run")


def _build_table(table: ReportTable) -> _Section:
    def render_cell(column: str, text: str) -> str:
        is_untrusted = column in _UNTRUSTED_COLUMNS
        return _render_span(text).replace("|", r"\|") if is_untrusted else escape_markdown(text)

    if not table.rows:
        return _Section([])
    headings, alignments, *rows = render_table_lines(table, render_cell)
    return _Section(rows, f"{headings}\n{alignments}\n")


def _build_list(items: Iterable[str]) -> _Section:
    return _Section([f"- {item}" for item in items])


def _limit_items(items: Sequence[str], limit: int = 8) -> Sequence[str]:
    return [*items[:limit], f"and {len(items) - limit:,} more"] if len(items) > limit else items


def _render_case_ids(case_ids: Sequence[str]) -> str:
    return ", ".join(_limit_items(list(map(_render_span, case_ids)), limit=3))


def _render_span(text: str) -> str:
    """Use a delimiter longer than any backtick sequence in `text`, so none can close it."""
    line = truncate_text(to_single_line(text), _MAX_SPAN_LENGTH)
    delimiter = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " * ("`" in line)
    return line and f"{delimiter}{padding}{line}{padding}{delimiter}"


def _render_block(text: str) -> str:
    lines = wrap_message(truncate_text(text, _MAX_BLOCK_LENGTH), _BLOCK_WIDTH)
    return render_code_block("\n".join(lines), "text")
