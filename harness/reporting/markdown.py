"""report.md, which also serves as a CI step summary."""

import re
from collections.abc import Callable, Iterator, Sequence

from harness.reporting import outcome, outputs, tables
from harness.reporting.content import ReportContent
from harness.reporting.formatting import abbreviate_names, split_printable_lines, to_single_line
from harness.results.result import Result

MAX_REPORT_BYTES = 1_000_000
"""GitHub drops a step summary of more than 1 MiB."""
_MARKUP = re.compile(
    r"""[\\`*|~$#]
    | (?<![^\W_])_ | _(?![^\W_])         # An underscore inside a word is not emphasis.
    | ^\[ | (?<=\])\(                    # Other brackets, as in case ids, do not form a link.
    | :(?=//|[a-z]\w*:) | (?<=www)\.     # Bare links and emoji.
    | ^[-+=](?!\d) | ^>                  # Lists, rules, underlined headings and quotes.
    """,
    re.VERBOSE,
)
_ITEM_NUMBER = re.compile(r"^\d+(?=[.)](\s|$))")


def render_markdown_report(content: ReportContent) -> str:
    blocks, size_bytes = [], 0
    for block in filter(None, _render_blocks(content)):
        size_bytes += len(block.encode()) + 2
        if size_bytes > MAX_REPORT_BYTES:
            blocks.append("Truncated to fit a step summary. See report.html or summary.csv.")
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _render_blocks(content: ReportContent) -> Iterator[str]:
    info, results = content.run.info, content.results
    commit = f", commit {info.commit[:12]}" if info.commit else ""
    yield f"# recipebench: {outcome.format_headline(content.progress)}"
    yield outcome.format_outcome_counts(results)
    yield escape_markdown(outputs.format_output_counts(results))
    yield escape_markdown(f"Run {info.id}, started {info.started:%Y-%m-%d %H:%M %Z}{commit}")
    unmeasured = content.progress.unmeasured_results
    yield from _render_section("Not measured", _render_list([r.case for r in unmeasured]))
    failure_blocks = [block for result in content.failures for block in _render_failure(result)]
    yield from _render_section("Failures", *failure_blocks)
    yield from _render_section("Excluded from the history", _render_list(content.history_errors))
    case_tables = tables.build_case_tables(results)
    yield from _render_section("Results", *map(_render_subsection, case_tables))
    comparisons = tables.build_comparison_tables(results, content.other_results)
    yield from _render_section("Engine comparison", *map(_render_subsection, comparisons))
    for table in tables.build_engine_tables(content.run, results):
        yield from _render_section(table.title, _render_table(table))
    cases_by_note = tables.group_cases_by_note(results)
    notes = [f"{abbreviate_names(cases)}: {note}" for note, cases in cases_by_note.items()]
    yield from _render_section("Notes", _render_list(notes))
    skipped = [f"{r.case}: {r.reason}" for r in results if outcome.get_outcome(r) == "skipped"]
    yield from _render_section("Skipped", _render_list(skipped))
    yield from _render_section("Command", render_code_block(info.command, "sh"))


def _render_failure(result: Result) -> Iterator[str]:
    yield f"### {outcome.get_outcome(result)}: {escape_markdown(result.case)}"
    yield escape_markdown(f"{tables.format_engine(result)} on {result.device}")
    yield "\\\n".join(f"> {escape_markdown(line)}" for line in outcome.get_reason_lines(result))
    if (differences := outputs.build_differences_table(result)).rows:
        yield _render_table(differences)
    yield render_code_block(result.reproduce, "sh")


def _render_section(title: str, *blocks: str) -> list[str]:
    return [f"## {title}", *blocks] if any(blocks) else []


def _render_subsection(table: tables.ReportTable) -> str:
    return f"### {escape_markdown(table.title)}\n\n{_render_table(table)}"


def _render_table(table: tables.ReportTable) -> str:
    return "\n".join(render_table_lines(table, lambda _, text: escape_markdown(text)))


def render_table_lines(
    table: tables.ReportTable, render_cell: Callable[[str, str], str]
) -> list[str]:
    """`render_cell` receives the heading and the text of a cell."""
    headings = list(table.rows[0])
    alignments = ["---" if i < table.text_column_count else "--:" for i in range(len(headings))]
    rows = [map(render_cell, row, row.values()) for row in table.rows]
    return [f"| {' | '.join(row)} |" for row in (headings, alignments, *rows)]


def _render_list(items: Sequence[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def render_code_block(text: str, language: str) -> str:
    """Use a fence longer than any backtick sequence in `text`, so none can close it."""
    fence = "`" * max([3, *(len(match) + 1 for match in re.findall("`+", text))])
    return "\n".join([fence + language, *split_printable_lines(text), fence]) if text else ""


def escape_markdown(text: str) -> str:
    escaped = _ITEM_NUMBER.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", to_single_line(text)))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")
