"""The dashboard's detail view of one case: plan, metrics and provenance."""

from collections.abc import Mapping
from typing import Any

from harness.devices.machine import GIB
from harness.reporting.formatting import format_metric, format_number, get_metric_or_default
from harness.reporting.outputs import describe_output_check
from harness.reporting.tables import ReportTable
from harness.results.metrics import METRICS
from harness.results.result import Result

_LIMIT_TITLES = {
    "max_batch_size": "Max batch size",
    "max_num_tokens": "Max tokens per step",
    "max_seq_len": "Max sequence length",
}
_PHASE_TITLES = {"prompt": "Prompt", "decode": "Decode", "graphs": "Graph"}


def get_planned_shapes(result: Result) -> dict[str, Any]:
    plan = result.plan
    return {
        "graph_sizes": plan.get("cuda_graph_batch_sizes"),
        "is_padded": plan.get("cuda_graph_padding"),
        "prompt_buckets": plan.get("prompt_buckets") or [],
        "decode_buckets": plan.get("decode_buckets") or [],
    }


def describe_plan(result: Result) -> dict[str, str]:
    shapes = get_planned_shapes(result)
    graph_sizes, padding = shapes["graph_sizes"], "padded" if shapes["is_padded"] else "not padded"
    fields = {
        **{title: result.plan.get(key) for key, title in _LIMIT_TITLES.items()},
        "CUDA graphs": f"{len(graph_sizes)} sizes, {padding}" if graph_sizes else "off",
        "Prompt buckets": len(shapes["prompt_buckets"]) or None,
        "Decode buckets": len(shapes["decode_buckets"]) or None,
        "Shape misses": format_metric(result.metrics, "shape_misses"),
    }
    return _format_nonempty_fields(fields)


def get_padding_fractions(result: Result) -> dict[str, float]:
    expected = result.plan.get("expected_padding") or {}
    fractions = {
        **{f"{title} padding, expected": expected.get(key) for key, title in _PHASE_TITLES.items()},
        "Padding, measured": result.metrics.get("padding_share"),
        "Graph hit rate": result.metrics.get("graph_hit_rate"),
    }
    return {title: fraction for title, fraction in fractions.items() if fraction is not None}


def describe_provenance(result: Result) -> dict[str, str]:
    machine = result.machine
    capacity = f"{machine.cpu_count} cores, {format_number(machine.memory_bytes / GIB)} GiB"
    fields = {
        "Started": f"{result.started:%Y-%m-%d %H:%M:%S %Z}",
        "Engine": result.engine,
        "Engine version": result.engine_info.version,
        "Device": result.device,
        "Driver": machine.driver,
        "Host": f"{machine.hostname}: {machine.cpu}, {capacity}",
        "Node": "shared with other jobs" if result.shared_node else None,
        "Seed": result.recipe.get("benchmark", {}).get("seed"),
        "Output check": describe_output_check(result),
        "Series": result.series,
        "Changed since the last good run": "; ".join(result.changes),
        "Experiment": "excluded from baselines" if result.experiment else None,
        **{f"Reported {name}": value for name, value in result.engine_info.facts.items()},
    }
    return _format_nonempty_fields(fields)


def build_metrics_table(result: Result) -> ReportTable:
    rows = []
    for name in dict.fromkeys((*METRICS, *result.metrics)):
        if value := format_metric(result.metrics, name):
            metric = get_metric_or_default(name)
            unit = "" if metric.unit == "share" else metric.unit
            rows.append({"Metric": metric.title, "Name": name, "Value": f"{value} {unit}"})
    return ReportTable("Metrics", rows, text_column_count=2)


def _format_nonempty_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in fields.items() if value not in (None, "")}
