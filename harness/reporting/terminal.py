"""The summary printed to the terminal at the end of a run."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.style import Style

from harness.reporting import formatting, outcome
from harness.reporting.formatting import format_metric, to_single_line
from harness.reporting.outcome import FAILED_OUTCOMES, format_change, get_outcome
from harness.reporting.outputs import format_output_counts
from harness.reporting.paired.headline import build_headline, format_case_counts
from harness.reporting.paired.tables import is_paired
from harness.reporting.paired.terminal import render_bisection, render_comparison
from harness.reporting.tables import group_by_engine_and_device, group_cases_by_note
from harness.results.metrics import METRICS
from harness.results.progress import RunProgress, is_unmeasured
from harness.results.result import Result

# A narrow terminal drops columns from the end of this list.
_COLUMNS = {
    "output_tok_s": ("output", "tok/s"),
    "ttft_ms_p50": ("TTFT", "p50 ms"),
    "tpot_ms_p50": ("TPOT", "p50 ms"),
    "request_s": ("", "req/s"),
    "ttft_ms_p99": ("TTFT", "p99 ms"),
    "tpot_ms_p99": ("TPOT", "p99 ms"),
    "e2e_ms_p50": ("e2e", "p50 ms"),
}
_STYLES = dict.fromkeys(FAILED_OUTCOMES, "bold red")
_STYLES |= {"improved": "green", "inconclusive": "yellow"}
_OUTCOME_WIDTH = len("not_compared")
_MIN_METRIC_COLUMNS = 3

_StyleFunction = Callable[[str, str], str]


class _TableLayout(NamedTuple):
    case_width: int
    metric_widths: dict[str, int]


def render_terminal_summary(
    progress: RunProgress, *, width: int, use_color: bool, history_errors: Sequence[str] = ()
) -> str:
    """Render one table per engine and device, then reasons, notes, `history_errors` and counts."""

    def apply_style(text: str, style: str) -> str:
        return Style.parse(style).render(text) if use_color else text

    results, width = progress.results, max(width, 40)
    if is_paired(results):
        return "\n".join(_render_paired_summary(progress, width, apply_style))
    layout = _compute_layout([result for result in results if result.status != "skipped"], width)
    lines = []
    for title, group in group_by_engine_and_device(results).items():
        lines += [apply_style(line, "bold") for line in textwrap.wrap(to_single_line(title), width)]
        lines += [*_render_table(group, layout, apply_style), ""]
    lines += _render_messages(results, history_errors, width, apply_style)
    lines += textwrap.wrap(format_output_counts(results), width)
    headline_style = "bold green" if outcome.is_headline_positive(progress) else "bold red"
    lines.append(apply_style(f"{outcome.format_headline(progress)}.", headline_style))
    return "\n".join([*lines, *textwrap.wrap(outcome.format_outcome_counts(results), width)])


def _render_paired_summary(
    progress: RunProgress, width: int, apply_style: _StyleFunction
) -> Iterator[str]:
    results, headline = progress.results, build_headline(progress)
    yield from render_comparison(results, width, lambda k: apply_style(k, _STYLES.get(k, "none")))
    yield from _render_messages(results, (), width, apply_style)
    for search in filter(None, (result.bisection for result in results)):
        yield from render_bisection(search, width)
    yield from textwrap.wrap(format_output_counts(results), width)
    yield from textwrap.wrap(format_case_counts(results), width)
    style = f"bold {_STYLES.get(headline.outcome, 'green')}"
    yield apply_style(f"{to_single_line(str(headline))}.", style)


def _compute_layout(results: Sequence[Result], width: int) -> _TableLayout:
    """Fit the case ids, then as many metrics as possible. If too few fit, put ids above rows."""
    widths = {
        name: 2 + max(map(len, (*heading, *(format_metric(r.metrics, name) for r in results))))
        for name, heading in _COLUMNS.items()
    }
    available_width = width - 2 - _OUTCOME_WIDTH
    case_width = max(map(cell_len, ["case", *(to_single_line(result.case) for result in results)]))
    if case_width + sum(list(widths.values())[:_MIN_METRIC_COLUMNS]) > available_width:
        case_width = len("case")
    while case_width + sum(widths.values()) > available_width and len(widths) > 1:
        widths.popitem()
    return _TableLayout(case_width, {name: widths[name] for name in METRICS if name in widths})


def _render_table(
    results: Sequence[Result], layout: _TableLayout, apply_style: _StyleFunction
) -> Iterator[str]:
    def render_row(case_id: str, kind: str, cells: Iterable[str]) -> str:
        padding = " " * (layout.case_width - cell_len(case_id) + 2)
        outcome_cell = apply_style(kind.ljust(_OUTCOME_WIDTH), _STYLES.get(kind, "none"))
        metric_cells = "".join(map(str.rjust, cells, layout.metric_widths.values()))
        return f"{case_id}{padding}{outcome_cell}{metric_cells}".rstrip()

    titles, units = zip(*(_COLUMNS[name] for name in layout.metric_widths), strict=True)
    yield apply_style(render_row("", "", titles), "dim")
    yield apply_style(render_row("case", "outcome", units), "dim")
    for result in results:
        case_id = to_single_line(result.case)
        if cell_len(case_id) > layout.case_width:  # Never truncate an id, so that it can be copied.
            yield case_id
            case_id = ""
        cells = (format_metric(result.metrics, name) for name in layout.metric_widths)
        yield render_row(case_id, get_outcome(result), cells)


def _render_messages(
    results: Sequence[Result], errors: Sequence[str], width: int, apply_style: _StyleFunction
) -> Iterator[str]:
    def wrap_and_indent(text: str) -> Iterator[str]:
        return (f"  {line}" for line in formatting.wrap_message(text, width - 2))

    # Print a message once if several cases have it, as is common in a sweep.
    cases_by_message: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in outcome.sort_by_severity(results):
        kind = get_outcome(result)
        if result.reason or kind in (*FAILED_OUTCOMES, "improved", "skipped"):
            cases_by_message[kind, result.reason or format_change(result)].append(result.case)
    notes_by_cases = defaultdict(list)
    for note, cases in group_cases_by_note(results).items():
        notes_by_cases[tuple(cases)].append(note)
    for case_ids, notes in notes_by_cases.items():
        cases_by_message["note", "\n".join(notes)] = list(case_ids)
    unmeasured_ids = {result.case for result in results if is_unmeasured(result)}
    for (kind, text), cases in cases_by_message.items():
        lists_each = kind in FAILED_OUTCOMES or (kind == "skipped" and cases[0] in unmeasured_ids)
        for label in cases if lists_each else [formatting.abbreviate_names(cases)]:
            yield f"{apply_style(kind, _STYLES.get(kind, 'dim'))} {to_single_line(label)}"
        yield from wrap_and_indent(text)
    if errors:
        yield apply_style("Excluded from the history:", "yellow")
        yield from wrap_and_indent("\n".join(errors))
    if cases_by_message or errors:
        yield ""
