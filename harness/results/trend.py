"""Offline change-point detection: the levels, steps and noise of a series."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.results.gate import MIN_HISTORY_RUNS, get_default_tolerance
from harness.results.noise import estimate_noise

_MIN_SEGMENT_RUNS = 3
_MIN_Z_SCORE = 6
"""High, because it applies to the best of many splits, and smoothed values are correlated."""

_Floats = NDArray[np.float64]


class Trend(NamedTuple):
    levels: _Floats
    """For each value, the median of its segment; NaN if no value is positive and finite."""
    noise: float | None
    """The relative run-to-run standard deviation; None if the series is too short."""
    change_points: list[int]
    """The index of the first value of each new level."""


def fit_trend(metric: str, values: Sequence[float] | _Floats) -> Trend:
    """Fit piecewise-constant levels. A missing or non-positive value gets its segment's level."""
    series = np.asarray(values, dtype=np.float64)
    valid_indices = np.flatnonzero((series > 0) & np.isfinite(series))
    logs = np.log(series[valid_indices])
    if len(logs) < MIN_HISTORY_RUNS:
        level = np.median(series[valid_indices]) if len(logs) else np.nan
        return Trend(np.full(len(series), level), None, [])

    noise = estimate_noise(logs.tolist()).stdev
    # A running median of three removes isolated outliers without shifting steps.
    padded = np.pad(logs, 1, mode="reflect")
    smoothed = np.median([padded[:-2], logs, padded[2:]], axis=0)
    min_step = max(noise, get_default_tolerance(metric) / 2)
    splits = _find_change_points(smoothed, 0, len(logs), noise, min_step)
    medians = [np.median(segment) for segment in np.split(series[valid_indices], splits)]
    change_points = [int(valid_indices[split]) for split in splits]
    levels = np.repeat(medians, np.diff([0, *change_points, len(series)]))
    return Trend(levels, noise, change_points)


def _find_change_points(
    logs: _Floats, start: int, end: int, noise: float, min_step: float
) -> list[int]:
    """Split where the means differ most significantly, and recurse (binary segmentation)."""
    count = end - start
    if count < 2 * _MIN_SEGMENT_RUNS:
        return []
    segment = logs[start:end]
    left_sizes = np.arange(_MIN_SEGMENT_RUNS, count - _MIN_SEGMENT_RUNS + 1)
    deviation_sums = np.cumsum(segment - segment.mean())[left_sizes - 1]
    scores = np.abs(deviation_sums) / np.sqrt(left_sizes * (1 - left_sizes / count))
    if scores.max() <= max(_MIN_Z_SCORE * noise, min_step):
        return []
    split = start + int(left_sizes[scores.argmax()])
    before = _find_change_points(logs, start, split, noise, min_step)
    after = _find_change_points(logs, split, end, noise, min_step)
    step = np.median(logs[split : [*after, end][0]]) - np.median(logs[[start, *before][-1] : split])
    return [*before, split, *after] if abs(step) > min_step else [*before, *after]
