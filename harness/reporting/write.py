"""Write every report of a run."""

import json
from pathlib import Path
from typing import Any

from harness.files import write_text
from harness.reporting.content import ReportContent
from harness.reporting.dashboard import render_html_report
from harness.reporting.exports import build_github_export, build_vllm_export, render_summary_csv
from harness.reporting.markdown import render_markdown_report
from harness.reporting.paired.comment import render_comment
from harness.results.history import History
from harness.results.progress import read_progress
from harness.results.store import Run, format_file_name

_GITHUB_EXPORT_FILES = {"higher": "bigger-is-better.json", "lower": "smaller-is-better.json"}


def write_reports(run: Run, history: History, *, all_series: bool = False) -> None:
    """`history` must not include `run`. `all_series` adds the trends of series not in `run`."""
    progress = read_progress(run)
    results = progress.results
    write_text(run.directory / "summary.csv", render_summary_csv(run.info, results))
    content = ReportContent.from_run(run, progress, history, all_series)
    render_markdown = render_comment if content.is_paired else render_markdown_report
    write_text(run.directory / "report.md", render_markdown(content))
    export_directory = run.directory / "exports"
    for direction, name in _GITHUB_EXPORT_FILES.items():
        _write_json(export_directory / name, build_github_export(results, direction))
    for result in results:
        path = export_directory / "vllm" / f"{format_file_name(result.case)}.json"
        if result.status == "ok" and result.metrics:
            _write_json(path, build_vllm_export(result))
        else:
            path.unlink(missing_ok=True)  # A resumed run may have measured the case before.
    write_text(run.directory / "report.html", render_html_report(content, history, all_series))


def _write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=1) + "\n")
