"""Rank operators and kernels by their self time per step, or by its change between two sides."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.profiling.trace import OperatorKey, OperatorUsage, TraceSummary

_MIN_REFERENCE_OPERATORS = 5
_CALL_COUNT_TOLERANCE = 0.1
_UNUSED = OperatorUsage(0, 0)


@dataclass(frozen=True)
class OperatorCost:
    """Per step."""

    name: str
    kind: str
    self_ms: float
    calls: float


@dataclass(frozen=True)
class TimeChange:
    """Per step. The times of the sides are medians over their server starts."""

    baseline_ms: float | None
    candidate_ms: float | None
    change_ms: float
    """The difference without the host's speed change, reduced by the noise."""
    noise_ms: float | None
    """Two standard errors of the difference. None with one start of each side."""


@dataclass(frozen=True)
class OperatorChange(TimeChange):
    """The time is None on a side that never ran the operator."""

    name: str
    kind: str
    status: Literal["new", "removed", "common"]
    baseline_calls: float
    candidate_calls: float


@dataclass(frozen=True)
class ProfileComparison:
    operators: list[OperatorChange]
    """Largest `change_ms` first."""
    idle: TimeChange
    host_time_ratio: float
    """Candidate over baseline, for the typical host operator. It is not part of any `change_ms`."""


def rank_operators(summary: TraceSummary) -> list[OperatorCost]:
    costs = (
        OperatorCost(*key, self_ms / summary.step_count, call_count / summary.step_count)
        for key, (self_ms, call_count) in summary.operators.items()
    )
    return sorted(costs, key=lambda cost: (-cost.self_ms, cost.name))


def compare_profiles(
    baseline: Sequence[TraceSummary], candidate: Sequence[TraceSummary]
) -> ProfileComparison:
    """Each side has one summary for each of its server starts."""
    summaries, split = [*baseline, *candidate], len(baseline)
    keys = sorted({key for summary in summaries for key in summary.operators})
    step_counts = np.array([summary.step_count for summary in summaries])
    usage = np.array([[s.operators.get(key, _UNUSED) for s in summaries] for key in keys], float)
    times_ms, calls = usage.reshape(len(keys), len(summaries), 2).transpose(2, 0, 1) / step_counts
    host_factors = _estimate_host_factors(keys, times_ms, calls)
    no_factors = np.ones(len(summaries))

    operators = []
    for key, key_times_ms, key_calls in zip(keys, times_ms, calls, strict=True):
        factors = host_factors if key.kind == "operator" else no_factors
        baseline_calls, candidate_calls = map(statistics.median, _split_sides(key_calls, split))
        call_ratio = candidate_calls / baseline_calls if baseline_calls else 1
        change = _estimate_change(key_times_ms, factors, split, call_ratio)
        is_new, is_removed = not key_calls[:split].any(), not key_calls[split:].any()
        operators.append(
            OperatorChange(
                name=key.name,
                kind=key.kind,
                status="new" if is_new else "removed" if is_removed else "common",
                baseline_ms=None if is_new else change.baseline_ms,
                candidate_ms=None if is_removed else change.candidate_ms,
                change_ms=change.change_ms,
                noise_ms=change.noise_ms,
                baseline_calls=baseline_calls,
                candidate_calls=candidate_calls,
            )
        )
    idle_ms = np.array([summary.idle_ms for summary in summaries]) / step_counts
    has_kernels = any(summary.has_kernels for summary in summaries)
    return ProfileComparison(
        sorted(operators, key=lambda operator: -operator.change_ms),
        _estimate_change(idle_ms, no_factors if has_kernels else host_factors, split),
        float(np.median(host_factors[split:]) / np.median(host_factors[:split])),
    )


def _estimate_host_factors(
    keys: Sequence[OperatorKey], times_ms: np.ndarray, calls: np.ndarray
) -> np.ndarray:
    """Return the host's slowness in each start, from arrays of operators by starts.

    It is the median over the operators with a constant call count. They are not weighted by time,
    or a slowdown of the dominant operator would be taken for a slower host.
    """
    is_reference = (
        np.array([key.kind == "operator" for key in keys], bool)
        & (times_ms.min(axis=1) > 0)
        & (np.ptp(calls, axis=1) <= _CALL_COUNT_TOLERANCE * calls.max(axis=1))
    )
    if is_reference.sum() < _MIN_REFERENCE_OPERATORS:
        return np.ones(times_ms.shape[1])
    reference_ms = times_ms[is_reference]
    ratios = reference_ms / np.median(reference_ms, axis=1, keepdims=True)
    return np.asarray(np.median(ratios, axis=0))


def _estimate_change(
    times_ms: np.ndarray, factors: np.ndarray, split: int, call_ratio: float = 1
) -> TimeChange:
    """The first `split` values are the baseline's. `call_ratio` is candidate over baseline.

    What the call count explains is kept. The rest is halved if it equals the noise, and loses a
    tenth if it is three times the noise, so that a large operator's noise does not rank first.
    """
    baseline_ms, candidate_ms = (statistics.median(s) for s in _split_sides(times_ms, split))
    sides = _split_sides(times_ms / factors, split)
    scaled_baseline_ms, scaled_candidate_ms = map(statistics.median, sides)
    change_ms, noise_ms = scaled_candidate_ms - scaled_baseline_ms, None
    if min(map(len, sides)) > 1:
        noise_ms = 2 * math.sqrt(sum(statistics.variance(side) / len(side) for side in sides))
    if noise_ms and scaled_baseline_ms and scaled_candidate_ms:
        explained_ms = statistics.median([0, scaled_baseline_ms * (call_ratio - 1), change_ms])
        rest_ms = change_ms - explained_ms
        change_ms = explained_ms + rest_ms**3 / (rest_ms**2 + noise_ms**2)
    return TimeChange(baseline_ms, candidate_ms, change_ms, noise_ms)


def _split_sides(values: np.ndarray, split: int) -> tuple[list[float], list[float]]:
    return values[:split].tolist(), values[split:].tolist()
