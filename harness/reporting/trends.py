"""Chart data for the history of each series: values, levels, noise and change points."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from harness.reporting.exports import list_tracked_metrics
from harness.reporting.formatting import get_metric_or_default
from harness.reporting.timelines import FloatArray, round_significant
from harness.results.history import History, HistoryRecord
from harness.results.result import Result
from harness.results.store import Run
from harness.results.trend import fit_trend


def build_trends(run: Run, results: Sequence[Result], history: History) -> dict[str, Any]:
    """Return the chart data for the series of `results`. `history` must not include `run`."""
    # `history.include_run` would sort the entire history again.
    run_series = History().include_run(run).series
    metric_names = {r.series: list_tracked_metrics(r) for r in results if r.series}
    run_infos, series_records = {run.info.id: run.info}, {}
    for key in metric_names:
        gated_records = (record for record in history.series.get(key, ()) if record.run.is_gated)
        records = (*gated_records, *run_series.get(key, ()))
        series_records[key] = sorted(records, key=lambda record: record.entry.started)
        run_infos |= {record.run.info.id: record.run.info for record in series_records[key]}
    run_indices = {run_id: index for index, run_id in enumerate(run_infos)}
    series = {
        key: _build_series_data(series_records[key], names, run_indices)
        for key, names in metric_names.items()
    }
    all_names = dict.fromkeys(name for names in metric_names.values() for name in names)
    return {
        "current_run_index": run_indices[run.info.id],
        "runs": [
            {"started": f"{info.started:%Y-%m-%d %H:%M %Z}", "commit": (info.commit or "")[:12]}
            for info in run_infos.values()
        ],
        "metrics": {name: get_metric_or_default(name)._asdict() for name in all_names},
        "series": {key: data for key, data in series.items() if data["metrics"]},
    }


def _build_series_data(
    records: Sequence[HistoryRecord], metric_names: Iterable[str], run_indices: Mapping[str, int]
) -> dict[str, Any]:
    is_comparable = np.array([record.is_comparable for record in records])
    versions = [record.entry.engine_version for record in records]
    metrics = {}
    for name in metric_names:
        values = np.array([record.get_metric(name) for record in records], float)
        if np.isfinite(values).any():
            metrics[name] = _build_metric_data(name, values, is_comparable)
    return {
        "run_indices": [run_indices[record.run.info.id] for record in records],
        "outcomes": [_get_record_outcome(record) for record in records],
        "versions": [(i, v) for i, v in enumerate(versions) if i == 0 or v != versions[i - 1]],
        "metrics": metrics,
    }


def _get_record_outcome(record: HistoryRecord) -> str:
    if record.entry.status != "ok":
        return record.entry.status
    return "experiment" if record.entry.experiment else record.entry.verdict


def _build_metric_data(name: str, values: FloatArray, is_comparable: ArrayLike) -> dict[str, Any]:
    """Plot all `values`, but exclude invalid runs and experiments from the levels and the noise."""
    levels, noise, change_points = fit_trend(name, np.where(is_comparable, values, np.nan))
    start_indices = [0, *change_points] if np.isfinite(levels[0]) else []
    return {
        "values": round_significant(values),
        "levels": list(zip(start_indices, round_significant(levels[start_indices]), strict=True)),
        "noise": None if noise is None else float(noise),
        "change_points": [(i, float(levels[i] / levels[i - 1] - 1)) for i in change_points],
    }
