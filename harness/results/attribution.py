"""Attribute a slowdown to a request phase, and list the engine metrics that moved with it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from harness.results.metrics import METRICS, format_metric_value
from harness.results.noise import compute_t_quantile
from harness.results.result import MetricValues

_QUANTILE = 0.99
_TRIMMED_FRACTION = 0.2
"""Of the values at each end, so that an outlier among 5 or more starts has no effect."""
_PRIOR_DEGREES_OF_FREEDOM = 2
_PRIOR_STDEV_PER_FLOOR = 0.2
"""With one start on each side, this prior makes the threshold twice the floor."""


class _Indicator(NamedTuple):
    label: str
    metrics: tuple[str, ...]
    """The first one that both sides have is compared."""
    relative_floor: float
    absolute_floor: float = 0


_QUEUE = _Indicator("queue", ("queue_ms_mean",), 0.05)
_PREFILL = _Indicator("prefill", ("prefill_ms_mean",), 0.05)
_DECODE = _Indicator("decode", ("decode_ms_mean", "tpot_ms_mean", "tpot_ms_p50"), 0.03)
_TTFT = _Indicator("queue and prefill", ("ttft_ms_mean", "ttft_ms_p50"), 0.05)
_FRONTEND = _Indicator("API server and network", ("frontend_ms_mean",), 0.25)
_MIN_TTFT_FRACTION = 0.03
"""A part of TTFT must change by this fraction of TTFT: an empty queue's time can double."""

_BATCH_SIZE = _Indicator("batch size", ("batch_size_mean",), 0.05)
_RUNNING_REQUESTS = _Indicator("running requests", ("running_requests_mean",), 0.1, 0.5)
_ENGINE_INDICATORS = (
    _Indicator("preemptions", ("preemptions",), 0.1, 0.5),
    _Indicator("KV cache use", ("kv_cache_usage_mean",), 0.1, 0.02),
    _Indicator("graph hits", ("graph_hit_rate",), 0, 0.02),
    _Indicator("prefix cache hits", ("cache_hit_rate",), 0, 0.02),
    _Indicator("padding", ("padding_share",), 0, 0.02),
)
_CLOCK_INDICATORS = (
    _Indicator("SM clock", ("gpu_sm_clock_mhz",), 0.01),
    _Indicator("memory clock", ("gpu_memory_clock_mhz",), 0.01),
    _Indicator("time throttled", ("gpu_throttled_share",), 0, 0.025),
)


class _Change(NamedTuple):
    label: str
    metric: str
    before: float
    after: float
    has_moved: bool

    @property
    def delta(self) -> float:
        return self.after - self.before

    @property
    def ratio(self) -> float:
        return self.after / self.before if self.before else math.inf if self.after else 1


class _Samples(NamedTuple):
    before: Sequence[MetricValues]
    after: Sequence[MetricValues]
    is_paired: bool = False

    def compare_indicator(self, indicator: _Indicator, min_delta: float = 0) -> _Change | None:
        """Return None if no metric of `indicator` has a value on both sides."""
        for metric in indicator.metrics:
            before, after = (
                np.array([sample.get(metric, math.nan) for sample in side], float)
                for side in (self.before, self.after)
            )
            groups = [values[np.isfinite(values)] for values in (before, after)]
            if not all(map(len, groups)):
                continue
            old, new = (float(_trim_values(values).mean()) for values in groups)
            if self.is_paired and np.isfinite(after - before).all():
                groups = [after - before]
            floor = max(indicator.relative_floor * old, indicator.absolute_floor, min_delta)
            has_moved = abs(new - old) > max(floor, _compute_margin(groups, floor))
            return _Change(indicator.label, metric, old, new, has_moved)
        return None


def describe_causes(
    before: Sequence[MetricValues],
    after: Sequence[MetricValues],
    *,
    is_paired: bool = False,
    include_clocks: bool = True,
) -> list[str]:
    """Return a line on the phases and a line on the engine metrics, for a regression's reason.

    Each item of `before` and `after` has the metrics of one server start. Set `is_paired` if items
    of equal index were measured consecutively, so that drift between pairs is not counted as noise.
    """
    samples = _Samples([*map(_add_frontend_time, before)], [*map(_add_frontend_time, after)])
    samples = samples._replace(is_paired=is_paired and len(before) == len(after))
    batch_size = samples.compare_indicator(_BATCH_SIZE)
    batch_size = batch_size or samples.compare_indicator(_RUNNING_REQUESTS)
    indicators = _ENGINE_INDICATORS + (_CLOCK_INDICATORS if include_clocks else ())
    changes = list(filter(None, (batch_size, *map(samples.compare_indicator, indicators))))
    has_smaller_batch = bool(batch_size and batch_size.has_moved and batch_size.delta < 0)
    return [
        f"Phase: {' '.join(_describe_phases(samples, has_smaller_batch))}",
        f"Engine metrics: {_describe_engine_metrics(changes)}.",
    ]


def describe_clock_changes(before: MetricValues, after: MetricValues) -> list[str]:
    """Return the clock and throttling metrics that moved, formatted as `name: before -> after`."""
    changes = filter(None, map(_Samples([before], [after]).compare_indicator, _CLOCK_INDICATORS))
    return [f"{c.metric}: {c.before:.4g} -> {c.after:.4g}" for c in changes if c.has_moved]


def _trim_values(values: np.ndarray) -> np.ndarray:
    count = int(_TRIMMED_FRACTION * len(values))
    return np.sort(values)[count : len(values) - count]


def _compute_margin(groups: Sequence[np.ndarray], floor: float) -> float:
    """Return the margin of Yuen's t test, with the variance pooled over `groups` and a prior."""
    degrees_of_freedom, variance_factor = _PRIOR_DEGREES_OF_FREEDOM, 0.0
    sum_of_squares = degrees_of_freedom * (_PRIOR_STDEV_PER_FLOOR * floor) ** 2
    for values in groups:
        trimmed = _trim_values(values)
        sum_of_squares += len(values) * float(values.clip(trimmed[0], trimmed[-1]).var())
        degrees_of_freedom += len(trimmed) - 1
        variance_factor += 1 / len(trimmed)
    standard_error = math.sqrt(sum_of_squares / degrees_of_freedom * variance_factor)
    return compute_t_quantile(degrees_of_freedom, _QUANTILE) * standard_error


def _add_frontend_time(metrics: MetricValues) -> MetricValues:
    """Add the part of the client's request latency that is in none of the engine's phases."""
    names = "e2e_ms_mean", "queue_ms_mean", "prefill_ms_mean", "decode_ms_mean"
    if not all(name in metrics for name in names):
        return metrics
    total_ms, *phases_ms = (metrics[name] for name in names)
    return metrics | {"frontend_ms_mean": max(0, total_ms - sum(phases_ms))}


def _describe_phases(samples: _Samples, has_smaller_batch: bool) -> Iterator[str]:
    ttft, decode = samples.compare_indicator(_TTFT), samples.compare_indicator(_DECODE)
    min_delta = _MIN_TTFT_FRACTION * ttft.before if ttft else 0
    queue, prefill, frontend = (
        samples.compare_indicator(phase, min_delta) for phase in (_QUEUE, _PREFILL, _FRONTEND)
    )
    is_separated = bool(queue and prefill)
    phases = list(filter(None, (queue, prefill, decode) if is_separated else (ttft, decode)))
    if not phases:
        yield "unknown, because no phase time, TTFT or TPOT was recorded on both sides."
        return
    moved = [phase for phase in (*phases, frontend) if phase and phase.has_moved]
    if moved:
        yield f"{'; '.join(map(_format_phase, _rank_phases(moved, has_smaller_batch)))}."
        if labels := [phase.label for phase in phases if not phase.has_moved]:
            yield f"{' and '.join(labels).capitalize()} did not move."
    else:
        yield f"none moved beyond the noise ({', '.join(map(_format_percent, phases))})."
    if ttft and not is_separated:
        yield "Queue and prefill cannot be separated without the engine's times on both sides."


def _rank_phases(phases: Sequence[_Change], has_smaller_batch: bool) -> list[_Change]:
    """Sort by relative increase, with the exceptions that put a cause before its effects.

    A step that mixes prefill and decode delays both, but its own phase by the larger fraction.
    Either one lengthens the queue, which is therefore the cause only if the batch became smaller.
    """
    total_increase = sum(max(0, phase.delta) for phase in phases)

    def get_priority(phase: _Change) -> tuple[bool, int, float]:
        is_primary = {
            _QUEUE.label: has_smaller_batch,
            _FRONTEND.label: phase.delta > total_increase / 2,
        }
        return (
            phase.delta > 0,
            {True: 1, None: 0, False: -1}[is_primary.get(phase.label)],
            phase.ratio,
        )

    return sorted(phases, key=get_priority, reverse=True)


def _format_percent(phase: _Change) -> str:
    return f"{phase.label} {phase.ratio - 1:+,.0%}" if phase.before else phase.label


def _format_phase(phase: _Change) -> str:
    unit = "token" if phase.metric.startswith("tpot") else "request"
    before, after = format_metric_value(phase.before), format_metric_value(phase.after)
    return f"{_format_percent(phase)} ({before} -> {after} ms per {unit})"


def _describe_engine_metrics(changes: Sequence[_Change]) -> str:
    if not changes:
        return "none was recorded on both sides"
    moved = [_format_engine_metric(change) for change in changes if change.has_moved]
    return "; ".join(moved) or f"none moved ({', '.join(change.label for change in changes)})"


def _format_engine_metric(change: _Change) -> str:
    unit = METRICS[change.metric].unit
    if unit == "share":
        return f"{change.label} {change.before:.0%} -> {change.after:.0%}"
    before, after = format_metric_value(change.before), format_metric_value(change.after)
    return f"{change.label} {before} -> {after}{' MHz' * (unit == 'MHz')}"
