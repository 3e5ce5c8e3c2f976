"""A case's Parquet files as chart data whose size does not depend on the number of requests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from harness.results.store import REQUESTS_FILE, TELEMETRY_FILE

LATENCY_TITLES = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per output token",
    "e2e_ms": "Request latency",
}
TELEMETRY_TITLES = {
    "utilization": "GPU utilization, fraction of time",
    "memory_gib": "GPU memory, GiB",
    "power_w": "Power, W",
    "sm_clock_mhz": "SM clock, MHz",
    "temperature_c": "Temperature, °C",
    "throttle": "Throttled, fraction of time",
}
MAX_PLOTTED_REQUESTS = 160
MAX_PLOTTED_FAILURES = 40
_HISTOGRAM_BINS = 40
_TIME_BINS = 120
_MAX_GPU_POINTS = 400
"""Per telemetry column, summed over all devices."""
_TIME_COLUMNS = ("sent_s", "first_token_s", "ended_s")

FloatArray = NDArray[np.float64]


def build_timelines(case_directory: Path, metrics: Mapping[str, float]) -> dict[str, Any]:
    """Return the chart data. An unreadable file has no charts and is listed in `read_errors`."""
    read_errors = []

    def read_columns(file_name: str, *columns: str) -> pd.DataFrame | None:
        try:
            # pandas.read_parquet imports pyarrow.dataset, which measurably slows down a short run.
            with pq.ParquetFile(case_directory / file_name) as file:
                frame: pd.DataFrame = file.read(columns, use_threads=False).to_pandas()
            return frame[list(columns)]
        except FileNotFoundError:
            return None
        except (OSError, KeyError, pa.ArrowException) as error:
            read_errors.append(f"{file_name} cannot be read: {error}")
            return None

    records = read_columns(REQUESTS_FILE, "round", "ok", *_TIME_COLUMNS, *LATENCY_TITLES)
    telemetry = read_columns(TELEMETRY_FILE, "time_s", "device", *TELEMETRY_TITLES)
    return {
        "requests": None if records is None else _build_request_data(records, metrics),
        "gpus": {} if telemetry is None else _build_gpu_data(telemetry),
        "read_errors": tuple(read_errors),
    }


def round_significant(values: Any, digits: int = 5) -> list[float]:
    """Round to `digits` significant digits, to keep the page small. NaN is preserved."""
    values = np.asarray(values, dtype=float)
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.fmax(np.abs(values), 1e-9))))
    rounded_values: list[float] = (np.round(values * scale) / scale).tolist()
    return rounded_values


def _build_request_data(
    records: pd.DataFrame, metrics: Mapping[str, float]
) -> dict[str, Any] | None:
    records = records.dropna(subset=["sent_s", "ended_s"])
    if records.empty:
        return None
    ok = records["ok"].to_numpy(bool)
    times = _concatenate_round_times(records)
    sent_s, first_token_s, ended_s = times
    # A request that failed before its first token counts as waiting until it ended.
    np.fmin(first_token_s, ended_s, out=first_token_s)
    send_order = np.argsort(sent_s, kind="stable")
    indices = np.union1d(
        _sample_evenly(np.arange(len(send_order)), MAX_PLOTTED_REQUESTS),
        _sample_evenly(np.flatnonzero(~ok[send_order]), MAX_PLOTTED_FAILURES),
    )
    rows = send_order[indices]
    latencies = {name: records[name].to_numpy(float)[ok] for name in LATENCY_TITLES}
    return {
        "count": len(records),
        "sample": {
            "number": (indices + 1).tolist(),
            "ok": ok[rows].tolist(),
            **dict(zip(_TIME_COLUMNS, round_significant(times[:, rows], 6), strict=True)),
        },
        "in_flight": _compute_in_flight(times),
        "histograms": {
            name: _build_histogram(values[np.isfinite(values)], name, metrics)
            for name, values in latencies.items()
            if np.isfinite(values).any()
        },
    }


def _concatenate_round_times(records: pd.DataFrame) -> FloatArray:
    """Return a row per `_TIME_COLUMNS` item, shifting each round to the end of the previous one."""
    times = np.array([records[name].to_numpy(float) for name in _TIME_COLUMNS])
    round_indices = records["round"].to_numpy(int)
    durations_s = np.zeros(round_indices.max() + 1)
    np.maximum.at(durations_s, round_indices, np.fmax.reduce(times))
    return np.asarray(times + (np.cumsum(durations_s) - durations_s)[round_indices])


def _sample_evenly(indices: NDArray[np.intp], max_count: int) -> NDArray[np.intp]:
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices)))
    return np.asarray(indices[positions.round().astype(int)])


def _build_histogram(values: FloatArray, name: str, metrics: Mapping[str, float]) -> dict[str, Any]:
    low, high = float(values.min()), float(values.max())
    margin = high / 1000 or 1e-3  # Keeps the bin width positive if all values are equal.
    is_log_scale = low > margin / 1e3 and high > 20 * low
    bin_count = int(np.clip(2 * np.sqrt(len(values)), 1, _HISTOGRAM_BINS))
    edges = (np.geomspace if is_log_scale else np.linspace)(low, high + margin, bin_count + 1)
    percentiles = {p: metrics[f"{name}_{p}"] for p in ("p50", "p99") if f"{name}_{p}" in metrics}
    return {
        "edges": round_significant(edges),
        "counts": np.histogram(values, edges)[0].tolist(),
        "is_log_scale": is_log_scale,
        "percentiles": percentiles,
    }


def _compute_in_flight(times: FloatArray) -> dict[str, list[float]]:
    """Return the mean number of waiting and decoding requests in each of `_TIME_BINS` bins."""
    edges = np.linspace(0, times[-1].max() or 1, _TIME_BINS + 1)

    def compute_mean_cumulative_count(event_times: FloatArray) -> FloatArray:
        # The integral of the event count up to t is the sum of (t - time) over the events before t.
        event_times = np.sort(event_times)
        counts = np.searchsorted(event_times, edges)
        integral = counts * edges - np.append(0, np.cumsum(event_times))[counts]
        return np.asarray(np.diff(integral) / np.diff(edges))

    sent_counts, first_token_counts, ended_counts = map(compute_mean_cumulative_count, times)
    return {
        "time_s": round_significant((edges[:-1] + edges[1:]) / 2, 4),
        "waiting": np.abs(sent_counts - first_token_counts).round(2).tolist(),
        "decoding": np.abs(first_token_counts - ended_counts).round(2).tolist(),
    }


def _build_gpu_data(telemetry: pd.DataFrame) -> dict[str, Any]:
    """Return one line of time-binned means per device, for each column that has values."""
    is_throttled = telemetry["throttle"].astype("string").str.len() > 0
    columns = telemetry.assign(throttle=is_throttled)[["time_s", *TELEMETRY_TITLES]].astype(float)
    device_indices, devices = pd.factorize(telemetry["device"])
    bin_count = _MAX_GPU_POINTS // max(len(devices), 4)
    bin_indices = np.ceil(telemetry["time_s"].rank(pct=True).to_numpy() * bin_count)
    means = columns.groupby(device_indices * (bin_count + 1) + bin_indices).mean()
    row_devices, table = means.index.to_numpy() // (bin_count + 1), means.to_numpy()
    lines = [round_significant(table[row_devices == index].T, 4) for index in range(len(devices))]
    return {
        name: [
            {"device": str(device), "time_s": line[0], "values": line[column]}
            for device, line in zip(devices, lines, strict=True)
        ]
        for column, name in enumerate(TELEMETRY_TITLES, start=1)
        if np.isfinite(table[:, column]).any()
    }
