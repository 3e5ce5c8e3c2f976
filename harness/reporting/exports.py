"""Exports: summary.csv, JUnit properties, `vllm bench serve` and github-action-benchmark."""

import math
from collections.abc import Sequence
from typing import Any

from harness.reporting import formatting
from harness.reporting.formatting import get_metric_or_default, is_count_metric, to_single_line
from harness.reporting.outputs import get_output_reason
from harness.reporting.scenario import summarize_workload
from harness.results.metrics import METRICS
from harness.results.result import Result, RunInfo
from harness.spec.recipe import GateConfig

_VLLM_LATENCIES = {"ttft": "ttft_ms", "tpot": "tpot_ms", "itl": "chunk_gap_ms", "e2el": "e2e_ms"}
_VLLM_STATISTICS = {"mean": "mean", "median": "p50", "p90": "p90", "p95": "p95", "p99": "p99"}
_VLLM_METRICS = {
    "duration": "duration_s",
    "completed": "requests_ok",
    "failed": "requests_failed",
    "total_input_tokens": "input_tokens",
    "total_output_tokens": "output_tokens",
    "request_throughput": "request_s",
    "request_goodput": "goodput_request_s",
    "output_throughput": "output_tok_s",
    "total_token_throughput": "total_tok_s",
    **{
        f"{vllm_statistic}_{vllm_name}_ms": f"{name}_{statistic}"
        for vllm_name, name in _VLLM_LATENCIES.items()
        for vllm_statistic, statistic in _VLLM_STATISTICS.items()
    },
}
_DEFAULT_TRACKED_METRICS = GateConfig().metrics
FIXED_COLUMNS = (
    *("case", "engine", "status", "reason", "verdict"),
    *("requests_ok", "requests_failed", "input_tokens", "output_tokens"),
    *("request_s", "output_tok_s", "total_tok_s"),
    *(f"{n}_{s}" for n in _VLLM_LATENCIES.values() for s in ("mean", "p50", "p90", "p99")),
)
_CONTEXT_COLUMNS = (
    *("failed", "device", "engine_version", "model", "isl", "osl", "concurrency", "rate"),
    *("series", "run", "commit", "notes"),
)
_OUTPUT_COLUMNS = ("output_check", "output_check_reason", "output_divergence")


def list_tracked_metrics(result: Result) -> list[str]:
    """Return the metrics to plot across runs: the default gated ones and any with a finding."""
    return list(dict.fromkeys((*_DEFAULT_TRACKED_METRICS, *(f.metric for f in result.findings))))


def round_metrics(result: Result) -> dict[str, float]:
    """Return the finite metrics, with counts as integers and the others rounded to six decimals."""
    metrics = ((name, value) for name, value in result.metrics.items() if math.isfinite(value))
    return {name: round(value, None if is_count_metric(name) else 6) for name, value in metrics}


def get_baseline_changes(result: Result) -> dict[str, float]:
    """Return each compared metric's change from its baseline, as a fraction."""
    changes = ((finding.metric, finding.change) for finding in result.findings)
    return {f"{name}_change": round(change, 6) for name, change in changes if change is not None}


def _build_paired_fields(result: Result) -> dict[str, Any]:
    """Return no field for an unpaired result, so that an ordinary run has no extra column."""
    if not (comparison := result.comparison):
        return {}
    fields: dict[str, Any] = {
        "baseline": comparison.baseline.label,
        "candidate": comparison.candidate.label,
        "pair_count": len(comparison.candidate.samples),
        "required_pair_count": comparison.required_pair_count,
    }
    for finding in result.findings:
        low, high = finding.interval or (None, None)
        values = {"baseline": finding.baseline, "change_low": low, "change_high": high}
        fields |= {f"{finding.metric}_{k}": v and round(v, 6) for k, v in values.items()}
    if bisection := result.bisection:
        fields["first_bad"] = bisection.first_bad
    return fields


def _build_output_fields(result: Result) -> dict[str, Any]:
    check = result.output_check
    divergence = check.divergence and round(check.divergence, 6)
    return dict(
        zip(_OUTPUT_COLUMNS, (check.status, get_output_reason(result), divergence), strict=True)
    )


def build_junit_properties(result: Result) -> list[tuple[str, str]]:
    properties = {
        "engine": result.engine,
        "engine_version": result.engine_info.version,
        "device": result.device,
        "status": result.status,
        "verdict": result.verdict,
        **_build_output_fields(result),
        "series": result.series,
        **round_metrics(result),
        **get_baseline_changes(result),
        **_build_paired_fields(result),
        "reproduce": result.reproduce,
    }
    return [(k, to_single_line(str(v))) for k, v in properties.items() if v not in (None, "")]


def build_vllm_export(result: Result) -> dict[str, Any]:
    """Return the format of `vllm bench serve --save-result`, omitting unmeasured keys."""
    workload, benchmark = summarize_workload(result), result.recipe.get("benchmark", {})
    metrics = round_metrics(result)
    backend = "openai-chat" if benchmark.get("endpoint") == "chat" else "openai"
    is_constant_rate = benchmark.get("arrivals") == "constant"
    return {
        "date": f"{result.started:%Y%m%d-%H%M%S}",
        "endpoint_type": backend,
        "backend": backend,
        "label": result.case,
        "model_id": workload.model,
        "tokenizer_id": benchmark.get("tokenizer") or workload.model,
        "num_prompts": metrics.get("requests_ok", 0) + metrics.get("requests_failed", 0),
        # vLLM writes its --metadata keys at this position.
        "engine": result.engine,
        "device": result.device,
        "request_rate": workload.rate or "inf",
        # vLLM represents constant arrivals as infinite burstiness, which is not a JSON number.
        "burstiness": "inf" if is_constant_rate else benchmark.get("burstiness", 1.0),
        "max_concurrency": workload.concurrency,
        "request_goodput": None,
        **{key: metrics[name] for key, name in _VLLM_METRICS.items() if name in metrics},
    }


def build_github_export(results: Sequence[Result], direction: str) -> list[dict[str, Any]]:
    """Export valid cases' metrics that improve in `direction`. The action matches by name."""
    return [
        _build_github_entry(result, name, metrics[name])
        for result in results
        if result.status == "ok" and (metrics := round_metrics(result))
        for name in list_tracked_metrics(result)
        if name in metrics and get_metric_or_default(name).better == direction
    ]


def _build_github_entry(result: Result, name: str, value: float) -> dict[str, Any]:
    setup = f"{result.engine} on {result.device}{', experiment' if result.experiment else ''}"
    entry = {
        "name": to_single_line(f"{result.case} ({setup}) {name}"),
        "unit": get_metric_or_default(name).unit,
        "value": value,
        "extra": to_single_line(f"{result.engine} {result.engine_info.version or ''}"),
    }
    if (half_width := result.metrics.get(f"{name}_ci95")) is not None:
        entry["range"] = f"± {formatting.format_number(half_width)}"
    return entry


def render_summary_csv(run_info: RunInfo, results: Sequence[Result]) -> str:
    import pandas as pd  # The plugin imports this module during collection.

    rows = [_build_summary_row(run_info, result) for result in results]
    row_keys = sorted({name for row in rows for name in row})
    columns = list(
        dict.fromkeys((*FIXED_COLUMNS, *_CONTEXT_COLUMNS, *METRICS, *_OUTPUT_COLUMNS, *row_keys))
    )
    # dtype=object prevents integer columns with missing values from becoming floats.
    return pd.DataFrame(rows, columns=columns, dtype=object).to_csv(index=False)


def _build_summary_row(run_info: RunInfo, result: Result) -> dict[str, Any]:
    workload, scenario = summarize_workload(result), result.recipe.get("scenario", {})
    result_fields = {"case", "engine", "status", "reason", "verdict", "failed", "device", "series"}
    row = {
        **round_metrics(result),
        **get_baseline_changes(result),
        **_build_paired_fields(result),
        **_build_output_fields(result),
        **result.model_dump(include=result_fields),
        "engine_version": result.engine_info.version,
        "model": workload.model,
        "isl": scenario.get("target_isl"),
        "osl": scenario.get("target_osl"),
        "concurrency": workload.concurrency,
        "rate": workload.rate,
        "run": run_info.id,
        "commit": run_info.commit,
        "notes": " ".join(result.notes),
    }
    return {name: _escape_csv_formula(v) if isinstance(v, str) else v for name, v in row.items()}


def _escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    line = to_single_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line
