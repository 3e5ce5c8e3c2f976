"""Detect when client-side delays have significantly distorted the latency metrics.

Each metric is computed twice: as measured, and with the client's recorded delays subtracted. High
CPU use alone, or a stall during which no data arrived, causes no difference.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.load.records import FloatArray, Records, compute_latencies_ms
from harness.measurement.aggregation import summarize_distribution
from harness.results.metrics import METRICS
from harness.results.result import MetricValues

_TOLERANCES = {"mean": (0.05, 10.0), "p50": (0.05, 10.0), "p99": (0.25, 50.0)}
"""The tolerated error per statistic: a fraction of the value, and a floor in milliseconds.

An error must exceed both. The floor is the scheduling delay of any process on a busy machine.
"""
_SATURATED_CPU_FRACTION = 0.8
_SATURATED_FLOOR_FACTOR = 0.25
"""The floor is lower for a client that saturates its core, since it causes most delays itself."""


def describe_timing_error(rounds: Sequence[Records], metrics: MetricValues) -> str | None:
    is_saturated = metrics.get("client_cpu_share", 0) > _SATURATED_CPU_FRACTION
    floor_factor = _SATURATED_FLOOR_FACTOR if is_saturated else 1
    for title, measured_ms, corrected_ms, statistic in _iterate_corrections(rounds, metrics):
        fraction, floor_ms = _TOLERANCES[statistic]
        error_ms = measured_ms - corrected_ms
        if error_ms > max(fraction * measured_ms, floor_factor * floor_ms):
            return (
                f"The client was the limit: it shifted {title} ({measured_ms:.1f} ms) by about "
                f"{error_ms:.1f} ms. Maximum loop lag: {metrics['loop_lag_ms_max']:.0f} ms, "
                f"maximum send delay: {metrics['send_delay_ms_max']:.0f} ms, CPU use: "
                f"{metrics['client_cpu_share']:.0%}. Give it a dedicated core, or lower the load."
            )
    return None


def _iterate_corrections(
    rounds: Sequence[Records], metrics: MetricValues
) -> Iterator[tuple[str, float, float, str]]:
    """Yield (title, measured_ms, corrected_ms, statistic) for each quantity to check."""
    latencies_by_round = [_compute_corrected_ms(records) for records in rounds]
    for name in list(latencies_by_round[0]):
        corrected = summarize_distribution(
            name, np.concatenate([latencies.pop(name) for latencies in latencies_by_round])
        )
        for statistic in _TOLERANCES:
            # A late read lengthens one gap and shortens the next, so only their tail can grow.
            can_grow = name != "chunk_gap_ms" or statistic == "p99"
            if can_grow and (key := f"{name}_{statistic}") in corrected:
                yield METRICS[key].title, metrics[key], corrected[key], statistic
    if "e2e_ms_mean" in metrics:
        # A late send leaves a slot idle or misses the schedule, which lowers the offered load.
        e2e_ms = metrics["e2e_ms_mean"]
        title = "the mean request latency including the send delay"
        yield title, e2e_ms + metrics["send_delay_ms_mean"], e2e_ms, "mean"
    if "tpot_ms_mean" in metrics:
        # A late first token shortens TPOT and a late last token lengthens it. The two must not
        # cancel, because tokens that are read together after one stall get the same timestamp.
        errors_ms = [1e3 * np.maximum(*_compute_token_delays_s(records)) for records in rounds]
        error_ms = float(np.concatenate(errors_ms).mean())
        decode_ms = metrics["e2e_ms_mean"] - metrics["ttft_ms_mean"]
        yield "the mean time from first to last token", decode_ms, decode_ms - error_ms, "mean"


def _compute_token_delays_s(records: Records) -> tuple[FloatArray, FloatArray]:
    """Return the timestamp delays of each successful request's first and last token."""
    estimate_delay_s = records.build_delay_estimator()
    chunk_counts = records.successful_rows["chunks"].astype(np.int64)
    end_indices = np.cumsum(chunk_counts)
    return estimate_delay_s(end_indices - chunk_counts), estimate_delay_s(end_indices - 1)


def _compute_corrected_ms(records: Records) -> dict[str, FloatArray]:
    rows, delays_s = records.successful_rows, _compute_token_delays_s(records)
    for column, delay_s in zip(("first_token_s", "last_token_s"), delays_s, strict=True):
        rows[column] = np.maximum(rows[column] - delay_s, rows["sent_s"])
    rows["due_s"] += rows["sent_s"] - rows["ready_s"]
    latencies_ms = compute_latencies_ms(rows)
    corrected = {name: latencies_ms[name] for name in ("ttft_ms", "e2e_ms", "scheduled_ttft_ms")}
    gaps_ms = records.compute_chunk_gaps_ms(estimate_delay_s=records.build_delay_estimator())
    return corrected | {"chunk_gap_ms": gaps_ms}
