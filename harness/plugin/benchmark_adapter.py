"""Pass request latencies to pytest-benchmark, which accepts samples only by timing a function."""

from pathlib import Path
from typing import Any

import pytest

from harness.results.result import Result

_BENCHMARK_OUTPUT_OPTIONS = (
    "compare",
    "compare_fail",
    "json",
    "save",
    "autosave",
    "histogram",
    "columns",
    "only",
)


class VirtualClock:
    def __init__(self) -> None:
        self.now_s = 0.0

    def get_time(self) -> float:
        return self.now_s


CLOCK_KEY = pytest.StashKey[VirtualClock]()


def has_benchmark_options(config: pytest.Config) -> bool:
    return any(config.getoption(f"benchmark_{name}", None) for name in _BENCHMARK_OUTPUT_OPTIONS)


def install_virtual_clock(item: pytest.Item) -> None:
    item.stash[CLOCK_KEY] = VirtualClock()
    item.add_marker(pytest.mark.benchmark(timer=item.stash[CLOCK_KEY].get_time))
    item.add_marker(pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"))


def replay_latencies(
    benchmark: Any, clock: VirtualClock, result: Result, records_path: Path
) -> None:
    """Run one benchmark round per successful request, advancing `clock` by its latency."""
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(
        records_path, columns=["e2e_ms"], filters=[("ok", "=", True)]
    )
    latencies_ms = iter(table["e2e_ms"].to_pylist())

    def advance_clock() -> None:
        clock.now_s += next(latencies_ms, 0) / 1000  # A profiler calls it once more.

    benchmark.extra_info.update(engine=result.engine, device=result.device, **result.metrics)
    benchmark.pedantic(advance_clock, rounds=len(table))
