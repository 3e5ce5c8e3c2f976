"""Compute metrics from request records. docs/metrics.md defines each metric."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.load.records import IN_FLIGHT_COLUMNS, FloatArray, Records, compute_latencies_ms
from harness.results.metrics import CI95_METRICS, PERCENTILES, STATISTICS
from harness.results.noise import compute_t_quantile
from harness.results.result import MetricValues
from harness.spec.benchmark import Slo
from harness.spec.recipe import Recipe

RowArray = NDArray[np.void]


def summarize_round(records: Records, recipe: Recipe, num_gpus: int | None) -> MetricValues:
    return summarize_rounds([records], recipe, num_gpus)


def summarize_rounds(
    rounds: Sequence[Records], recipe: Recipe, num_gpus: int | None
) -> MetricValues:
    """Return the metrics of the pooled requests, with confidence intervals for several rounds."""
    rows = np.concatenate([records.rows for records in rounds])
    ok_rows = rows[rows["ok"] == 1]
    duration_s = sum(records.duration_s for records in rounds)
    ok_count = len(ok_rows)
    metrics: MetricValues = {"requests_ok": ok_count, "requests_failed": len(rows) - ok_count}
    if len(rows):
        metrics["duration_s"] = duration_s
        metrics |= _summarize_load(rounds, rows, duration_s) | _summarize_client(rounds, rows)
        if recipe.benchmark.slo:
            within_slo_count = _count_within_slo(recipe.benchmark.slo, ok_rows)
            metrics["goodput_request_s"] = within_slo_count / duration_s
            metrics["slo_attainment"] = within_slo_count / len(rows)
    if ok_count:
        metrics |= _summarize_tokens(ok_rows) | _summarize_latencies(rounds, ok_rows)
        metrics |= _summarize_throughput(rounds, metrics, num_gpus)
    if len(rounds) > 1:
        round_metrics = [summarize_round(records, recipe, num_gpus) for records in rounds]
        metrics |= _compute_confidence_intervals(round_metrics)
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def summarize_distribution(name: str, values: FloatArray) -> MetricValues:
    """Return the mean and the percentiles of `values`, ignoring NaN."""
    values = values[~np.isnan(values)]
    if not len(values):
        return {}
    mean = values.mean(dtype=np.float64)
    percentiles = np.percentile(values, PERCENTILES, overwrite_input=True)
    return {f"{name}_{s}": float(v) for s, v in zip(STATISTICS, [mean, *percentiles], strict=True)}


def _summarize_tokens(ok_rows: RowArray) -> MetricValues:
    metrics: MetricValues = {"requests_estimated": int(ok_rows["output_estimated"].sum())}
    for name, column in (("isl", "input_tokens"), ("osl", "output_tokens")):
        if not np.isnan(tokens := ok_rows[column]).any():
            metrics[column] = int(tokens.sum())
            metrics[f"{name}_min"], metrics[f"{name}_max"] = int(tokens.min()), int(tokens.max())
            metrics[f"{name}_mean"] = float(tokens.mean())
    metrics["isl_asked_mean"] = float(ok_rows["asked_input_tokens"].mean())
    if not np.isnan(cached_tokens := ok_rows["cached_tokens"]).all():
        metrics["cache_hit_rate"] = float(np.nansum(cached_tokens) / ok_rows["input_tokens"].sum())
    return metrics


def _summarize_latencies(rounds: Sequence[Records], ok_rows: RowArray) -> MetricValues:
    latencies_ms = compute_latencies_ms(ok_rows)
    del latencies_ms["send_delay_ms"]
    latencies_ms["chunk_gap_ms"] = np.concatenate([r.compute_chunk_gaps_ms() for r in rounds])
    summaries = (summarize_distribution(name, values) for name, values in latencies_ms.items())
    return {name: value for summary in summaries for name, value in summary.items()}


def _summarize_throughput(
    rounds: Sequence[Records], metrics: MetricValues, num_gpus: int | None
) -> MetricValues:
    duration_s, output_tokens = metrics["duration_s"], metrics.get("output_tokens", math.nan)
    steady_tokens, steady_s = np.sum([_measure_steady_state(records) for records in rounds], axis=0)
    return {
        "request_s": metrics["requests_ok"] / duration_s,
        "output_tok_s": output_tokens / duration_s,
        "total_tok_s": (metrics["input_tokens"] + output_tokens) / duration_s,
        "steady_tok_s": float(steady_tokens) / (float(steady_s) or math.nan),
        "user_tok_s": 1e3 / (metrics.get("tpot_ms_mean") or math.nan),
        "gpu_tok_s": output_tokens / duration_s / (num_gpus or math.nan),
    }


def _measure_steady_state(records: Records) -> tuple[float, float]:
    """Return the output tokens and seconds from the first completion to the last send."""
    ok_rows = records.successful_rows
    if not len(ok_rows):
        return 0, 0
    start_s, end_s = ok_rows["ended_s"].min(), records.rows["sent_s"].max()
    if end_s - start_s < np.mean(ok_rows["ended_s"] - ok_rows["sent_s"]) / 2:
        return 0, 0  # A shorter window is only the spread between two batches of requests.
    chunk_counts = ok_rows["chunks"].astype(np.int64)
    is_in_window = (records.chunk_times_s > start_s) & (records.chunk_times_s <= end_s)
    offsets = np.cumsum(chunk_counts) - chunk_counts
    window_chunks = np.add.reduceat(is_in_window, offsets, dtype=np.int32)
    return float(window_chunks @ (ok_rows["output_tokens"] / chunk_counts)), float(end_s - start_s)


def _count_within_slo(slo: Slo, ok_rows: RowArray) -> int:
    """Count the requests that met every limit, from their scheduled time in an open loop."""
    latencies = compute_latencies_ms(ok_rows)
    is_over = np.zeros(len(ok_rows), bool)
    for name, limit in slo.limits.items():
        is_over |= np.fmax(latencies[name], latencies.get(f"scheduled_{name}", np.nan)) > limit
    return int((~is_over).sum())


def _summarize_load(rounds: Sequence[Records], rows: RowArray, duration_s: float) -> MetricValues:
    metrics: MetricValues = {
        "concurrency_mean": float((rows["ended_s"] - rows["sent_s"]).sum() / duration_s),
        "concurrency_max": max(r.count_peak_requests(*IN_FLIGHT_COLUMNS) for r in rounds),
    }
    if not np.isnan(rows["due_s"]).all():
        rows_by_round = [records.rows for records in rounds if len(records.rows)]
        for name, column in (("offered_request_s", "due_s"), ("sent_request_s", "sent_s")):
            span_s = sum(float(np.ptp(round_rows[column])) for round_rows in rows_by_round)
            metrics[name] = (len(rows) - len(rows_by_round)) / (span_s or math.nan)
    return metrics


def _summarize_client(rounds: Sequence[Records], rows: RowArray) -> MetricValues:
    wall_s = sum(float(records.heartbeat_times_s[-1]) for records in rounds)
    metrics = {"client_cpu_share": sum(records.cpu_s for records in rounds) / wall_s}
    for name, values_ms in (
        ("loop_lag_ms", 1e3 * np.concatenate([records.loop_lag_s for records in rounds])),
        ("send_delay_ms", compute_latencies_ms(rows)["send_delay_ms"]),
    ):
        metrics[f"{name}_mean"] = float(values_ms.mean())
        metrics[f"{name}_p99"] = float(np.percentile(values_ms, 99))
        metrics[f"{name}_max"] = float(values_ms.max())
    return metrics


def _compute_confidence_intervals(round_metrics: Sequence[MetricValues]) -> MetricValues:
    """Return the half-widths of Student's 95% intervals, from the variance between rounds."""
    half_widths = {}
    for name in CI95_METRICS:
        values = [metrics[name] for metrics in round_metrics if name in metrics]
        if len(values) > 1:
            error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
            half_widths[f"{name}_ci95"] = compute_t_quantile(len(values) - 1, 0.975) * error
    return half_widths
