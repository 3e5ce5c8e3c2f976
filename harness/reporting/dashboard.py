"""report.html: a self-contained page that needs no server or network.

The templates render all text, so it is escaped once and the tables work without JavaScript.
The scripts only filter, sort and draw charts.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from harness.errors import RecipeBenchError
from harness.reporting import detail, formatting, outcome, outputs, tables
from harness.reporting.content import ReportContent
from harness.reporting.paired import bisection
from harness.reporting.paired import tables as paired_tables
from harness.reporting.paired.charts import build_chart_data
from harness.reporting.paired.headline import build_headline
from harness.reporting.scenario import summarize_workload
from harness.reporting.timelines import LATENCY_TITLES, TELEMETRY_TITLES, build_timelines
from harness.reporting.trends import build_trends
from harness.results.history import History
from harness.results.result import Result

_ASSETS_DIRECTORY = Path(__file__).with_name("assets")


def render_html_report(content: ReportContent, history: History, all_series: bool) -> str:
    """Render the page, in which elements refer to a case by its index in `cases`."""
    run, results = content.run, content.results
    cases = [*results, *content.other_results]
    counts = Counter(map(outcome.get_outcome, results))
    trend_cases = [] if content.is_paired else cases if all_series else results
    if not content.is_paired:
        counts.setdefault("not_compared", 0)
    return _load_template().render(
        **content._asdict(),
        failures=content.failures,
        outcome_counts={o: counts[o] for o in outcome.OUTCOMES if o in counts},
        paired_headline=build_headline(content.progress) if content.is_paired else None,
        frontiers=_group_frontier_indices(cases),
        comparison_tables=tables.build_comparison_tables(results, content.other_results),
        engine_tables=tables.build_engine_tables(run, results),
        timelines=[
            build_timelines(run.get_case_directory(result.case), result.metrics)
            | {"shapes": detail.get_planned_shapes(result)}
            for result in results
        ],
        data={
            "cases": [_build_case_data(case, i >= len(results)) for i, case in enumerate(cases)],
            **build_trends(run, trend_cases, history),
        },
        plotly_js=_read_plotly_js(),
    )


def _build_case_data(result: Result, is_from_history: bool) -> dict[str, Any]:
    """Return the fields that the filters and the frontier chart read."""
    workload = summarize_workload(result)
    point = {
        "user_tok_s": result.metrics.get("user_tok_s"),
        "output_tok_s": result.metrics.get("output_tok_s"),
        "is_open_loop": workload.rate is not None,
        "load": workload.rate or workload.concurrency or 0,
        "label": f"{workload.rate:g}/s" if workload.rate else str(workload.concurrency or ""),
        "load_label": workload.load_label,
    }
    return {
        "name": result.case,
        "series": result.series,
        "outcome": "" if is_from_history else outcome.get_outcome(result),
        "engine": result.engine,
        "device": result.device,
        "model": workload.model,
        "setup": f"{result.engine} on {result.device}",
        "is_from_history": is_from_history,
        "frontier_point": point if _has_frontier_metrics(result) else None,
        **build_chart_data(result),
    }


def _has_frontier_metrics(result: Result) -> bool:
    return result.status == "ok" and result.metrics.keys() >= {"user_tok_s", "output_tok_s"}


def _group_frontier_indices(cases: Sequence[Result]) -> dict[str, list[int]]:
    """Map each workload label to the indices of its cases."""
    indices = defaultdict(list)
    for index, result in enumerate(cases):
        if _has_frontier_metrics(result):
            indices[summarize_workload(result).label or result.case].append(index)
    return indices


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        detail=detail,
        outcome=outcome,
        outputs=outputs,
        tables=tables,
        paired_tables=paired_tables,
        bisection=bisection,
        formatting=formatting,
        summarize_workload=summarize_workload,
        latency_titles=LATENCY_TITLES,
        telemetry_titles=TELEMETRY_TITLES,
        encode_json=_encode_script_json,
        format_json=partial(json.dumps, indent=2, ensure_ascii=False),
        read_asset=lambda name: Markup((_ASSETS_DIRECTORY / name).read_text(encoding="utf-8")),
    )
    return environment.get_template("report.html.j2")


def _encode_script_json(data: Any) -> Markup:
    """Escape `<`, so that no value can close the script element. msgspec writes NaN as null."""
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))


def _read_plotly_js() -> Markup:
    """Read the copy of plotly.js in the plotly package, without importing the package."""
    package = find_spec("plotly")
    if package is None or package.origin is None:
        raise RecipeBenchError("report.html needs plotly. Run: pip install plotly")
    script = Path(package.origin).with_name("package_data") / "plotly.min.js"
    return Markup(script.read_text(encoding="utf-8"))
