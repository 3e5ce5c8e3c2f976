"""Read a Chrome trace of the torch profiler, and sum the self time of its operators and kernels."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from harness.errors import EngineError
from harness.files import MIB

MAX_TRACE_MIB = 1024
"""Of uncompressed JSON. Perfetto runs in a browser tab, which has about 2 GiB."""

# The categories are those of Kineto's ActivityType.
_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_HOST_CATEGORIES = ("cpu_op", "cuda_runtime", "cuda_driver", "overhead")
"""The host waits for the GPU in the last three. They are subtracted from operators, not ranked."""


class TraceEvent(msgspec.Struct, gc=False):
    phase: str = msgspec.field(name="ph", default="")
    category: str = msgspec.field(name="cat", default="")
    name: str = ""
    process_id: int | str = msgspec.field(name="pid", default=0)
    thread_id: int | str = msgspec.field(name="tid", default=0)
    start_us: float = msgspec.field(name="ts", default=0)
    duration_us: float = msgspec.field(name="dur", default=0)

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


class _TraceFile(msgspec.Struct):
    events: list[TraceEvent] = msgspec.field(name="traceEvents")


class OperatorKey(NamedTuple):
    name: str
    kind: Literal["operator", "kernel"]
    """An operator runs on the host. GPU copies and fills count as kernels."""


class OperatorUsage(NamedTuple):
    self_ms: float
    call_count: int


@dataclass(frozen=True)
class TraceSummary:
    """Totals from the start of the first step to the end of the last."""

    step_count: int
    decode_step_count: int
    duration_ms: float
    idle_ms: float
    """The time without a running kernel or, if the trace has no kernels, without an operator."""
    operators: dict[OperatorKey, OperatorUsage]

    @property
    def has_kernels(self) -> bool:
        return any(key.kind == "kernel" for key in self.operators)


def read_trace_events(path: Path) -> list[TraceEvent]:
    """Return the events with a duration, of a gzip-compressed trace."""
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_TRACE_MIB * MIB + 1)
        if len(data) > MAX_TRACE_MIB * MIB:
            raise EngineError(
                f"{path}: the trace exceeds {MAX_TRACE_MIB} MiB uncompressed. Lower --steps."
            )
        events = msgspec.json.decode(data, type=_TraceFile).events
    except (EOFError, gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeError) as error:
        raise EngineError(
            f"{path}: the trace is truncated or invalid ({error}). Check the engine's log and the "
            "free space in the temporary directory."
        ) from None
    return [event for event in events if event.phase == "X"]


def summarize_trace(events: Sequence[TraceEvent], step_pattern: str) -> TraceSummary | None:
    """Return None if no annotation matches `step_pattern`, which is as in `ProfilerConfig`."""
    pattern = re.compile(step_pattern)
    steps = [e for e in events if e.category == "user_annotation" and pattern.fullmatch(e.name)]
    if not steps:
        return None
    steps.sort(key=lambda step: step.start_us)
    start_us = steps[0].start_us
    kernels = [e for e in events if e.category in _DEVICE_CATEGORIES and e.start_us >= start_us]
    end_us = max(event.end_us for event in (*steps, *kernels))
    host_events = [
        e for e in events if e.category in _HOST_CATEGORIES and start_us <= e.start_us < end_us
    ]
    matches = filter(None, (pattern.fullmatch(step.name) for step in steps))
    return TraceSummary(
        step_count=len(steps),
        decode_step_count=sum(match.groupdict().get("decode") is not None for match in matches),
        duration_ms=(end_us - start_us) / 1000,
        idle_ms=_compute_idle_us(kernels or host_events, start_us, end_us) / 1000,
        operators=_sum_operators(host_events, steps) | _sum_kernels(kernels),
    )


def merge_summaries(summaries: Sequence[TraceSummary]) -> TraceSummary:
    """Add up the traces of several ranks, so that a value per step is their mean."""
    operators: dict[OperatorKey, OperatorUsage] = {}
    for summary in summaries:
        for key, usage in summary.operators.items():
            self_ms, call_count = operators.get(key, (0, 0))
            operators[key] = OperatorUsage(self_ms + usage.self_ms, call_count + usage.call_count)
    return TraceSummary(
        sum(summary.step_count for summary in summaries),
        sum(summary.decode_step_count for summary in summaries),
        sum(summary.duration_ms for summary in summaries),
        sum(summary.idle_ms for summary in summaries),
        operators,
    )


def _compute_idle_us(events: Sequence[TraceEvent], start_us: float, end_us: float) -> float:
    starts = np.sort([event.start_us for event in events])
    ends = np.sort([event.end_us for event in events])
    return float(np.maximum(np.append(starts, end_us) - np.append(start_us, ends), 0).sum())


def _sum_kernels(kernels: Sequence[TraceEvent]) -> dict[OperatorKey, OperatorUsage]:
    durations_us = defaultdict(list)
    for kernel in kernels:
        durations_us[kernel.name].append(kernel.duration_us)
    return {
        OperatorKey(name, "kernel"): OperatorUsage(sum(values) / 1000, len(values))
        for name, values in durations_us.items()
    }


def _sum_operators(
    events: Sequence[TraceEvent], steps: Sequence[TraceEvent]
) -> dict[OperatorKey, OperatorUsage]:
    """Count each call with the median time of the same call in all steps of the same name.

    Otherwise a call during which the thread was preempted would add a whole time slice.
    """
    step_starts_us = np.array([step.start_us for step in steps])
    step_names = np.unique([step.name for step in steps], return_inverse=True)[1]
    calls = defaultdict[str, list[float]](list)
    for event, self_us in _iter_self_times(events):
        if event.category == "cpu_op":
            calls[event.name] += event.start_us, self_us
    operators = {}
    for name, values in calls.items():
        pairs = np.reshape(values, (-1, 2))
        starts_us, times_us = pairs[np.argsort(pairs[:, 0], kind="stable")].T
        step_indices = np.searchsorted(step_starts_us, starts_us, side="right") - 1
        call_indices = np.arange(len(pairs)) - np.searchsorted(step_indices, step_indices)
        group_ids = call_indices * len(steps) + step_names[step_indices]
        self_ms = _sum_group_medians(times_us, group_ids) / 1000
        operators[OperatorKey(name, "operator")] = OperatorUsage(self_ms, len(pairs))
    return operators


def _sum_group_medians(values: NDArray[np.float64], group_ids: NDArray[np.int64]) -> float:
    """Return the sum of `values`, each replaced by the median of its group."""
    order = np.lexsort((values, group_ids))
    _, offsets, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    medians = (values[order[offsets + (sizes - 1) // 2]] + values[order[offsets + sizes // 2]]) / 2
    return float(medians @ sizes)


def _iter_self_times(events: Sequence[TraceEvent]) -> Iterator[tuple[TraceEvent, float]]:
    """Yield each event with its duration minus that of the events nested in it."""
    threads = defaultdict(list)
    for event in events:
        threads[event.process_id, event.thread_id].append(event)
    for thread_events in threads.values():
        thread_events.sort(key=attrgetter("duration_us"), reverse=True)  # Parents come first.
        thread_events.sort(key=attrgetter("start_us"))
        self_times_us = [event.duration_us for event in thread_events]
        stack: list[tuple[int, float]] = []
        for index, event in enumerate(thread_events):
            # The midpoint, because a rounded start can precede the end of the previous sibling.
            midpoint_us = event.start_us + event.duration_us / 2
            while stack and stack[-1][1] <= midpoint_us:
                stack.pop()
            if stack:
                self_times_us[stack[-1][0]] -= event.duration_us
            stack.append((index, event.start_us + event.duration_us))
        yield from zip(thread_events, (max(0, time) for time in self_times_us), strict=True)
