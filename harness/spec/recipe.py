"""A recipe: what is served, on which engine, and how it is measured."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from harness.redaction.text import Redactor
from harness.redaction.values import AllowList
from harness.spec.benchmark import DEFAULT_REQUEST_COUNT, Benchmark
from harness.spec.options import EngineOptions
from harness.spec.request_options import read_header_variables
from harness.spec.section import Concurrency, Count, FieldError, PositiveFloat, Section, TokenCount

BUILTIN_ENGINES = ("embedded", "vllm", "trtllm", "sglang", "llamacpp", "transformers")
EngineName = Annotated[str, Field(examples=list(BUILTIN_ENGINES))]
"""Settings and plugins can add engines, so `harness.input_validation` validates the name."""
SETUP_SECTIONS = ("llm_api_options", "engine_options", "env", "buckets")
"""The sections that configure the engine. Changing them does not start a new series."""
INFINITE_RATE_PATTERN = r"^\+?\.?([Ii]nf(inity)?|INF)$"
_ARRIVAL_FIELDS = ("rate", "arrivals", "burstiness")
_MIN_P90_REQUESTS, _MIN_P99_REQUESTS = 20, 50
BucketRange = tuple[TokenCount, TokenCount, TokenCount]
"""[min, step, max]"""


class Scenario(Section):
    """The model, hardware and workload: the key of the recipe database."""

    model: Annotated[str, StringConstraints(min_length=1, strip_whitespace=True)]
    """A hub id, a local directory or an alias."""
    gpu: str | None = None
    """Run only on this GPU."""
    num_gpus: Count | None = None
    target_isl: TokenCount | None = None
    target_osl: TokenCount | None = None
    target_concurrency: Concurrency | None = None


class BucketGrid(Section):
    batch: BucketRange | None = None
    seq: BucketRange | None = None


class BucketConfig(Section):
    """Static shapes, for Gaudi and the embedded engine."""

    strategy: Literal["fitted", "linear"] = "fitted"
    max_count: Count = Field(16, le=256)
    """The maximum number of buckets that `fitted` selects for each phase."""
    prompt: BucketGrid = BucketGrid()
    decode: BucketGrid = BucketGrid()

    @model_validator(mode="after")
    def _validate_strategy(self) -> Self:
        for phase in ("prompt", "decode"):
            if self.strategy != "linear" and getattr(self, phase) != BucketGrid():
                raise FieldError(phase, "has no effect without strategy: linear.")
        return self


class GateConfig(Section):
    metrics: tuple[str, ...] = Field(("output_tok_s", "tpot_ms_p50", "ttft_ms_p50"), min_length=1)
    tolerances: dict[str, Annotated[PositiveFloat, Field(lt=1)]] = {}
    """For each metric, the change that the gate ignores, as a fraction: 0.05 is 5%."""

    def select_tail_metrics(self, request_count: float) -> tuple[str, ...]:
        """Return the tail latencies that are gated in addition, unless `metrics` is configured."""
        if "metrics" in self.model_fields_set or request_count < _MIN_P90_REQUESTS:
            return ()
        percentile = "p90" if request_count < _MIN_P99_REQUESTS else "p99"
        return f"ttft_ms_{percentile}", f"tpot_ms_{percentile}"

    def list_possible_metrics(self) -> tuple[str, ...]:
        """Return the metrics that are gated at some request count."""
        p90_metrics, p99_metrics = map(
            self.select_tail_metrics, (_MIN_P90_REQUESTS, _MIN_P99_REQUESTS)
        )
        return *self.metrics, *p90_metrics, *p99_metrics


class OutputCheckConfig(Section):
    """Compares the engine's output with a reference, after the timed rounds."""

    enabled: bool = True
    max_divergence: PositiveFloat | None = None
    """The limit on a response's mean difference of log-probabilities, in nats."""
    prompts: tuple[Annotated[str, Field(min_length=1, max_length=2**18)], ...] = Field(
        (), max_length=64
    )
    """Additional prompts. They are stored in results, with their outputs."""
    reference_name: str | None = None
    """Separates cases of one model whose outputs are meant to differ."""


class MemoryOverride(Section):
    """Overrides the predicted memory use of the server on each device."""

    size_gib: PositiveFloat | None = None
    multiplier: PositiveFloat | None = None


class Recipe(Section):
    description: str = ""
    scenario: Scenario
    benchmark: Benchmark = Benchmark()
    engine: EngineName = "embedded"
    env: dict[str, str] = {}
    """Environment variables for the engine's process only."""
    llm_api_options: EngineOptions = EngineOptions()
    engine_options: dict[EngineName, dict[str, Any]] = {}
    """Engine-specific options, passed through unchanged."""
    public_names: tuple[str, ...] = ()
    """Variables and options whose values are not secret, and may be stored and printed."""
    buckets: BucketConfig | None = None
    gate: GateConfig = GateConfig()
    output_check: OutputCheckConfig = OutputCheckConfig()
    memory: MemoryOverride = MemoryOverride()
    evidence: dict[str, Any] | None = None
    """Where this recipe was measured, and its results; null if it was never measured."""

    @property
    def concurrency(self) -> int | None:
        """Maximum requests in flight; None for an open loop without a limit."""
        benchmark = self.benchmark
        if benchmark.concurrency or benchmark.is_open_loop:
            return benchmark.concurrency
        return 1 if benchmark.mode == "latency" else self.scenario.target_concurrency

    @property
    def tensor_parallel_size(self) -> int:
        default_size = max(1, (self.scenario.num_gpus or 1) // self._non_tp_size)
        return self.llm_api_options.tensor_parallel_size or default_size

    @property
    def num_gpus(self) -> int:
        return self.tensor_parallel_size * self._non_tp_size

    @property
    def _non_tp_size(self) -> int:
        options = self.llm_api_options
        context_parallel_size: int = getattr(options, "context_parallel_size", 1)
        return options.pipeline_parallel_size * context_parallel_size

    def dump_resolved(self) -> dict[str, Any]:
        """Return the recipe with its defaults, as data that validates to an equal recipe."""
        options = self.llm_api_options.dump_configured()
        return self.model_dump(mode="json") | {"llm_api_options": options}

    def build_allow_list(self) -> AllowList:
        """Return an allow-list that already holds this recipe's hidden values."""
        allow_list = AllowList(self.public_names)
        allow_list.redact((), self.dump_resolved())
        key_variable = self.benchmark.api_key_env
        allow_list.hidden_values.add(self.env.get(key_variable, os.environ.get(key_variable, "")))
        allow_list.hidden_values.update(read_header_variables(self.benchmark.headers).values())
        return allow_list

    def build_redactor(self) -> Redactor:
        return Redactor(self.build_allow_list().hidden_values, self.env)

    @model_validator(mode="before")
    @classmethod
    def _replace_infinite_rate(cls, data: Any) -> Any:
        """`rate: inf` is a closed loop. Without a concurrency, it sends all requests at once."""
        benchmark = data.get("benchmark") if isinstance(data, dict) else None
        if not isinstance(benchmark, dict) or benchmark.get("trace"):
            return data
        if not re.fullmatch(INFINITE_RATE_PATTERN, str(benchmark.get("rate"))):
            return data
        benchmark = {key: value for key, value in benchmark.items() if key not in _ARRIVAL_FIELDS}
        scenario = data.get("scenario")
        if isinstance(scenario, dict) and not scenario.get("target_concurrency"):
            request_count = benchmark.get("num_requests") or DEFAULT_REQUEST_COUNT
            concurrency = benchmark.get("concurrency") or request_count
            scenario = scenario | {"target_concurrency": concurrency}
        return data | {"scenario": scenario, "benchmark": benchmark}

    @model_validator(mode="after")
    def _require_workload(self) -> Self:
        scenario, benchmark = self.scenario, self.benchmark
        has_lengths = benchmark.mix or benchmark.dataset or benchmark.trace
        for key, flag, is_set in (
            ("target_isl", "--isl", scenario.target_isl or benchmark.isl_range or has_lengths),
            ("target_osl", "--osl", scenario.target_osl or benchmark.osl_range or has_lengths),
            ("target_concurrency", "--concurrency", self.concurrency or benchmark.is_open_loop),
        ):
            if not is_set:
                raise FieldError(f"scenario.{key}", f"is required. Set it, or pass {flag}.")
        return self

    @model_validator(mode="after")
    def _validate_env_names(self) -> Self:
        if not all(re.fullmatch(r"[\w.-]+", name) for name in self.env):
            raise FieldError("env", "has an invalid variable name. Write 'NAME: value'.")
        return self

    @model_validator(mode="after")
    def _validate_gpu_count(self) -> Self:
        if self.scenario.num_gpus not in (None, self.num_gpus):
            raise FieldError(
                "scenario.num_gpus",
                f"contradicts llm_api_options, which need {self.num_gpus}: tensor parallelism "
                f"{self.tensor_parallel_size} times {self._non_tp_size} pipeline or context ranks. "
                "Change or remove one of them.",
            )
        return self
