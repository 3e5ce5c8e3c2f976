"""The time that a case's arrival schedule takes, however fast the server is."""

import numpy as np

from harness.errors import InputError
from harness.spec.benchmark import Benchmark
from harness.spec.recipe import Recipe
from harness.workload.datasets import read_dataset
from harness.workload.traces import read_trace
from harness.workload.workload import compute_configured_count, compute_synthetic_count

_SUGGESTED_FACTOR, _SUGGESTED_MARGIN_S = 1.1, 600
"""The suggested timeout leaves time for the warm-up and for each round's last responses."""


def has_configured_schedule(benchmark: Benchmark) -> bool:
    """Return whether `check_schedule` can do without reading the dataset or trace."""
    return bool(benchmark.duration_s or (benchmark.rate and benchmark.num_requests))


def check_schedule(recipe: Recipe) -> None:
    """Raise InputError if the rounds leave none of `timeouts.case_s` for the warm-up."""
    benchmark = recipe.benchmark
    round_s, key, description = _compute_round_duration(recipe)
    total_s, timeout_s = benchmark.repeats * round_s, benchmark.timeouts.case_s
    if total_s < timeout_s:
        return
    repeats = f" x benchmark.repeats={benchmark.repeats}" if benchmark.repeats > 1 else ""
    suggested_s = np.ceil(round(_SUGGESTED_FACTOR * total_s + _SUGGESTED_MARGIN_S, 3))
    raise InputError(
        f"The schedule takes {total_s:.10g} s plus the warm-up ({description}{repeats}), but "
        f"benchmark.timeouts.case_s={timeout_s:.10g} would end the case first. Shorten the "
        f"schedule, or set benchmark.timeouts.case_s={suggested_s:.10g}.",
        f"benchmark.{key}",
    )


def _compute_round_duration(recipe: Recipe) -> tuple[float, str, str]:
    """Return the time to a round's last arrival, the field that sets it, and a description."""
    benchmark = recipe.benchmark
    configured_count = compute_configured_count(benchmark)
    if duration_s := benchmark.duration_s:
        return duration_s, "duration_s", f"benchmark.duration_s={duration_s:.10g}"
    if path := benchmark.trace:
        description = f"{path} at benchmark.trace_speed={benchmark.trace_speed:g}"
        return read_trace(path, recipe)[-1].due_s, "trace", description
    if not (rate := benchmark.rate):
        return 0, "", ""
    if benchmark.dataset and not configured_count:
        request_count = len(read_dataset(benchmark.dataset, recipe).records)
    else:
        request_count = compute_synthetic_count(recipe) or 0
    description = f"{request_count:,} requests at benchmark.rate={rate:g}"
    return (request_count - 1) / rate, "rate", description
