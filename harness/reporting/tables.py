"""The tables shared by report.md and report.html, with plain text cells."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from harness.reporting import formatting
from harness.reporting.formatting import EMPTY_CELL, format_metric, format_number, format_percent
from harness.reporting.outcome import format_change, get_outcome
from harness.reporting.scenario import summarize_workload
from harness.results.result import Result
from harness.results.store import POOL_EVENTS_FILE, Run

PRIMARY_METRICS = {
    "output_tok_s": "Output tok/s",
    "user_tok_s": "User tok/s",
    "ttft_ms_p50": "TTFT p50 ms",
    "ttft_ms_p99": "TTFT p99 ms",
    "tpot_ms_p50": "TPOT p50 ms",
    "tpot_ms_p99": "TPOT p99 ms",
}


class ReportTable(NamedTuple):
    title: str
    rows: list[dict[str, str]]
    text_column_count: int
    """The number of leading columns that contain text; the others contain numbers."""


def format_engine(result: Result) -> str:
    return " ".join(filter(None, (result.engine, result.engine_info.version)))


def _format_primary_metrics(result: Result) -> dict[str, str]:
    return {title: format_metric(result.metrics, name) for name, title in PRIMARY_METRICS.items()}


def build_case_tables(results: Iterable[Result]) -> list[ReportTable]:
    """Return one table per engine and device."""
    tables = []
    for title, group in group_by_engine_and_device(results).items():
        rows = [
            {"Case": result.case, "Outcome": get_outcome(result), "Change": format_change(result)}
            | _format_primary_metrics(result)
            for result in group
        ]
        tables.append(ReportTable(title, rows, text_column_count=3))
    return tables


def build_findings_table(result: Result) -> ReportTable:
    rows = []
    for finding in result.findings:
        metric = formatting.get_metric_or_default(finding.metric)
        row = {
            "Metric": f"{metric.title}, {metric.unit}",
            "Verdict": f"{finding.verdict} by drift" if finding.drift else finding.verdict,
            "Value": format_number(finding.value),
            "Baseline": format_number(finding.baseline),
            "Change": format_percent(finding.change),
            "Noise": format_percent(finding.noise, sign=""),
            "Threshold": format_percent(finding.threshold, sign=""),
        }
        if finding.baseline is not None:
            rows.append(row)
    return ReportTable("Baseline comparison", rows, text_column_count=2)


def build_comparison_tables(
    results: Sequence[Result], other_results: Sequence[Result]
) -> list[ReportTable]:
    """Return a table per workload of `results` that several engines served on the same hardware."""
    results_by_workload = defaultdict(list)
    for result in (*results, *other_results):
        if result.status == "ok" and _get_throughput(result):
            results_by_workload[result.workload].append(result)
    run_series = {result.series for result in results}
    tables = []
    for workload_key in dict.fromkeys(result.workload for result in results if result.workload):
        group = sorted(results_by_workload[workload_key], key=_get_throughput, reverse=True)
        if len({result.engine for result in group}) < 2:
            continue
        fastest, workload = group[0], summarize_workload(group[0])
        rows = [
            {
                "Engine": format_engine(r),
                "Case": r.case,
                "Measured": "this run" if r.series in run_series else f"{r.started:%Y-%m-%d}",
                "Relative throughput": f"{_get_throughput(r) / _get_throughput(fastest):.0%}",
                **_format_primary_metrics(r),
            }
            for r in group
        ]
        title = f"{workload.label}, {workload.load_label}, on {fastest.device}"
        tables.append(ReportTable(title, rows, text_column_count=3))
    return tables


def _get_throughput(result: Result) -> float:
    return result.metrics.get("output_tok_s", 0)


def build_engine_tables(run: Run, results: Iterable[Result]) -> list[ReportTable]:
    tables = _build_memory_table(results), _build_pool_events_table(run)
    return [table for table in tables if table.rows]


def _build_memory_table(results: Iterable[Result]) -> ReportTable:
    rows = []
    for result in results:
        predicted_gib = result.metrics.get("memory_predicted_gib")
        measured_gib = result.metrics.get("memory_measured_gib")
        error = predicted_gib / measured_gib - 1 if predicted_gib and measured_gib else None
        row = {
            "Case": result.case,
            "Engine": result.engine,
            "Predicted GiB": format_number(predicted_gib),
            "Measured GiB": format_number(measured_gib),
            "Prediction error": format_percent(error),
            "GPU peak GiB": format_metric(result.metrics, "gpu_memory_peak_gib"),
            "Start-up s": format_metric(result.metrics, "startup_s"),
        }
        if predicted_gib or measured_gib:
            rows.append(row)
    return ReportTable("Memory", rows, text_column_count=2)


def _build_pool_events_table(run: Run) -> ReportTable:
    path = run.directory / POOL_EVENTS_FILE
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = [_parse_pool_event(line) for line in lines if line.strip()]
    return ReportTable("Server pool events", rows, text_column_count=6)


def _parse_pool_event(line: bytes) -> dict[str, str]:
    try:
        event: dict[str, Any] = json.loads(line)
    except ValueError:  # A killed run can leave a truncated line.
        event = {"event": "unreadable", "reason": f"A line of {POOL_EVENTS_FILE} is invalid JSON."}

    def format_size(name: str) -> str:
        size, source = format_number(event.get(f"{name}_gib")), event.get(f"{name}_source")
        return f"{size} ({source})" if size and source else size

    return {
        "Time": str(event.get("time", EMPTY_CELL))[11:19],
        **{key.title(): event.get(key) or EMPTY_CELL for key in ("event", "engine", "model")},
        "Devices": ", ".join(map(str, event.get("devices") or ())),
        "Reason": event.get("reason") or EMPTY_CELL,
        **{f"{key.title()} GiB": format_size(key) for key in ("predicted", "measured", "capacity")},
    }


def group_by_engine_and_device(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Group `results`, omitting skipped cases."""
    groups = defaultdict(list)
    for result in results:
        if result.status != "skipped":
            groups[f"{format_engine(result)} on {result.device}"].append(result)
    return groups


def group_cases_by_note(results: Sequence[Result]) -> dict[str, list[str]]:
    cases_by_note = defaultdict(list)
    for result in results:
        for note in result.notes:
            cases_by_note[note].append(result.case)
    return cases_by_note
