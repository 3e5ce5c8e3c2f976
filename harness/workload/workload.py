"""Requests and rounds, with their request counts and arrival times."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.spec.benchmark import DEFAULT_REQUEST_COUNT, Benchmark
from harness.spec.recipe import Recipe
from harness.spec.section import MAX_REQUESTS

Prompt = list[int] | str
REQUESTS_PER_STREAM = 4
_INTERVAL_BATCH_SIZE = 4096
_ARRIVAL_RNG_STREAM = 1


class Request(NamedTuple):
    prompt: Prompt
    input_tokens: int
    output_tokens: int
    due_s: float | None = None
    """The send time relative to the round's start, or None in a closed loop."""
    shared_tokens: int = 0
    """The intended length of the prefix shared with other requests."""


@dataclass(frozen=True)
class RequestRound:
    """One round of requests: the warm-up, a repeat or a re-measurement."""

    generate_requests: Callable[[], Iterator[Request]]
    """Yields the same requests on every call, lazily, so that memory use is constant."""
    request_count: int | None
    """None for an unbounded closed loop, which `duration_s` stops."""
    concurrency: int | None
    duration_s: float | None = None


def compute_configured_count(benchmark: Benchmark) -> int | None:
    """Return `num_requests`, or `rate` * `duration_s` if both are set."""
    if benchmark.rate is None or benchmark.duration_s is None:
        return benchmark.num_requests
    count = round(benchmark.rate * benchmark.duration_s, 9)
    if count > MAX_REQUESTS:
        raise InputError(
            f"benchmark.duration_s: {benchmark.duration_s:g} s at {benchmark.rate:g} requests per "
            f"second exceeds the limit of {MAX_REQUESTS:,} requests. Lower one of them.",
            "benchmark.duration_s",
        )
    return max(1, math.ceil(count))


def compute_synthetic_count(recipe: Recipe) -> int | None:
    """Return the request count of a round, or None for a closed loop with `duration_s`."""
    configured_count = compute_configured_count(recipe.benchmark)
    if configured_count or recipe.benchmark.duration_s:
        return configured_count
    return compute_default_count(recipe.concurrency or 1)


def compute_default_count(concurrency: int) -> int:
    return max(DEFAULT_REQUEST_COUNT, REQUESTS_PER_STREAM * concurrency)


def generate_arrival_times(
    benchmark: Benchmark, rate: float, request_count: int
) -> Iterator[float]:
    """Yield arrival times in seconds, from 0 to (`request_count` - 1) / `rate`.

    Unscaled, 128 Poisson arrivals deviate from `rate` by 9% on average, and latency under load is
    very sensitive to the rate. Scaling the intervals to an exact sum preserves their distribution.
    """
    count = request_count - 1
    total = sum(float(batch.sum()) for batch in _generate_intervals(benchmark, count))
    scale = count / rate / total if total else 0.0
    intervals = (gap for batch in _generate_intervals(benchmark, count) for gap in batch.tolist())
    return (elapsed * scale for elapsed in accumulate(intervals, initial=0.0))


def _generate_intervals(benchmark: Benchmark, count: int) -> Iterator[NDArray[np.float64]]:
    rng = np.random.default_rng([_ARRIVAL_RNG_STREAM, benchmark.seed])
    for start in range(0, count, _INTERVAL_BATCH_SIZE):
        size = min(_INTERVAL_BATCH_SIZE, count - start)
        # Poisson arrivals are gamma arrivals of shape 1, the default burstiness.
        is_constant = benchmark.arrivals == "constant"
        yield np.ones(size) if is_constant else rng.standard_gamma(benchmark.burstiness, size)
