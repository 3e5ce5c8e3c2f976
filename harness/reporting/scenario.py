"""Short labels for the workload of a stored result."""

from typing import NamedTuple

from pydantic import ValidationError

from harness.results.result import Result
from harness.spec.benchmark import Benchmark
from harness.spec.recipe import Recipe


class WorkloadSummary(NamedTuple):
    model: str = ""
    request_label: str = ""
    """The request settings other than the load: `ISL 1024±64, OSL 256`."""
    concurrency: int | None = None
    rate: float | None = None
    """Requests per second, in an open loop."""

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.model, self.request_label)))

    @property
    def load_label(self) -> str:
        rate = self.rate and f"{self.rate:g} req/s"
        concurrency = self.concurrency and f"concurrency {self.concurrency}"
        return ", ".join(part for part in (rate, concurrency) if part)


def summarize_workload(result: Result) -> WorkloadSummary:
    """Return an empty summary if `result.recipe` is missing or invalid in this version."""
    sections = {key: result.recipe.get(key, {}) for key in ("scenario", "benchmark")}
    try:
        recipe = Recipe.model_validate(sections)
    except ValidationError:
        return WorkloadSummary()
    label = ", ".join([*_describe_lengths(recipe), *_describe_overrides(recipe.benchmark)])
    return WorkloadSummary(recipe.scenario.model, label, recipe.concurrency, recipe.benchmark.rate)


def _describe_lengths(recipe: Recipe) -> list[str]:
    scenario, benchmark = recipe.scenario, recipe.benchmark
    if path := benchmark.dataset or benchmark.trace:
        return [path.name]
    if benchmark.mix:
        return ["mix " + " + ".join(f"{p.weight:g} x {p.isl}/{p.osl}" for p in benchmark.mix)]
    return [
        f"{axis} {bounds[0]} to {bounds[1]}"
        if bounds
        else f"{axis} {target}{f'±{stdev:g}' if stdev else ''}"
        for axis, target, stdev, bounds in (
            ("ISL", scenario.target_isl, benchmark.isl_stdev, benchmark.isl_range),
            ("OSL", scenario.target_osl, benchmark.osl_stdev, benchmark.osl_range),
        )
    ]


def _describe_overrides(benchmark: Benchmark) -> list[str]:
    request_fields = {"shared_prefix", "endpoint", "arrivals", "burstiness", "trace_speed"}
    overrides = benchmark.model_dump(include=request_fields, exclude_defaults=True)
    return [f"{key} {value}" for key, value in overrides.items()]
