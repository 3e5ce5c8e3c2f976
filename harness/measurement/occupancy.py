"""Detect from the engine's metrics that it queued half or more of the in-flight requests."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.load.records import GENERATION_COLUMNS, IN_FLIGHT_COLUMNS, Records

_MIN_QUEUED_COUNT = 2
"""A single request may be in transit to or from the engine."""


def describe_low_occupancy(
    rounds: Sequence[Records], running_by_time: Mapping[float, float]
) -> list[str]:
    """Return a note for the worst round in which at most half of the in-flight requests ran."""
    peaks = (_find_peak_counts(records, running_by_time) for records in rounds)
    low_peaks = [
        (running_count, in_flight_count)
        for running_count, in_flight_count in peaks
        if in_flight_count - running_count >= max(running_count, _MIN_QUEUED_COUNT)
    ]
    if not low_peaks:
        return []
    running_count, in_flight_count = min(low_peaks)
    return [
        f"The engine's metrics show at most {running_count} running of {in_flight_count} "
        "concurrent requests, so the latencies include its queue. Check max_batch_size, "
        "max_num_tokens and the size of the KV cache."
    ]


def _find_peak_counts(records: Records, running_by_time: Mapping[float, float]) -> tuple[int, int]:
    """Return the peak running and in-flight request counts among the round's gauge samples."""
    times_s = np.array(list(running_by_time)) - records.start_s
    running_counts = np.array(list(running_by_time.values()))
    in_flight_counts = records.count_requests_at(times_s, *IN_FLIGHT_COLUMNS)
    # A short round may be sampled only while its batch fills or drains, which shows no limit.
    generating_counts = records.count_requests_at(times_s, *GENERATION_COLUMNS)
    is_full = generating_counts >= records.count_peak_requests(*GENERATION_COLUMNS) // 2
    # A gauge is updated between steps, so it stays 0 if every request ends in its first step.
    is_counted = is_full & (in_flight_counts > 0) & (running_counts > 0)
    return (
        int(running_counts[is_counted].max(initial=0)),
        int(in_flight_counts[is_counted].max(initial=0)),
    )
