"""`benchmark`: how a scenario is measured."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from harness.spec.data_files import DataFile
from harness.spec.request_options import validate_extra_body, validate_headers
from harness.spec.section import (
    MAX_REQUESTS,
    MAX_TOKENS,
    Concurrency,
    Count,
    FieldError,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    Section,
    TokenCount,
    TokenStdev,
)

Mode = Literal["throughput", "latency"]
DEFAULT_REQUEST_COUNT = 128
MAX_RESTARTS = 2
"""The additional samples, each on a new server start, that may confirm a regression."""
MIN_PAIRS, DEFAULT_MAX_PAIRS, MAX_PAIRS = 3, 12, 96
"""The pairs of server starts in a paired comparison."""

LENGTH_SOURCES = ("mix", "dataset", "trace")
EXCLUSIVE_KEYS = (
    ("num_requests", "duration_s"),
    ("isl_stdev", "isl_range", *LENGTH_SOURCES),
    ("osl_stdev", "osl_range", *LENGTH_SOURCES),
    ("shared_prefix", "dataset", "trace"),
    ("rate", "trace"),
)


class MixComponent(Section):
    """One pair of lengths in a weighted mix."""

    isl: TokenCount
    osl: TokenCount
    weight: PositiveFloat = 1


class Slo(Section):
    """Per-request latency limits. The case fails if too few requests meet all of them."""

    ttft_ms: PositiveFloat | None = None
    tpot_ms: PositiveFloat | None = None
    e2e_ms: PositiveFloat | None = None
    attainment: PositiveFraction = 0.99
    """The fraction of requests that must meet every limit."""

    @property
    def limits(self) -> dict[str, float]:
        return self.model_dump(exclude={"attainment"}, exclude_none=True)

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if not self.limits:
            raise ValueError("sets no limit. Set ttft_ms, tpot_ms or e2e_ms.")
        return self


class Timeouts(Section):
    startup_s: PositiveFloat = 1800
    """For the server to become healthy."""
    connect_s: PositiveFloat = 30
    stall_s: PositiveFloat = 600
    """For the next token of a request, including the first."""
    request_s: PositiveFloat = 3600
    """For a whole request."""
    case_s: PositiveFloat = 4 * 3600


class Benchmark(Section):
    mode: Mode = "throughput"
    num_requests: Count | None = Field(None, le=MAX_REQUESTS)
    """Default: max(128, 4 x concurrency), or every record of a dataset or trace."""
    duration_s: PositiveFloat | None = None
    """Send requests for this duration, instead of `num_requests`."""
    warmup: NonNegativeInt | None = Field(None, le=MAX_REQUESTS)
    """Initial requests that are excluded from all metrics. Default: the concurrency, or 8."""
    repeats: Count = Field(1, le=1000)
    seed: NonNegativeInt = 0
    prompt_seed: NonNegativeInt | None = None
    """Seeds only the prompts' tokens. Default: random for an external server, otherwise 0."""

    isl_stdev: TokenStdev = 0
    osl_stdev: TokenStdev = 0
    isl_range: tuple[TokenCount, TokenCount] | None = None
    """Uniformly distributed lengths between two inclusive bounds."""
    osl_range: tuple[TokenCount, TokenCount] | None = None
    mix: tuple[MixComponent, ...] = ()
    shared_prefix: NonNegativeInt = Field(0, le=MAX_TOKENS)
    """The number of leading tokens common to all prompts. They count towards the ISL."""
    dataset: DataFile | None = None
    """Prompts from a JSON Lines, JSON or Parquet file: a path or an hf:// URL."""
    trace: DataFile | None = None
    """Arrival times and lengths from an Azure, BurstGPT, Bailian or Mooncake trace."""
    trace_speed: PositiveFloat = 1

    rate: PositiveFloat | None = None
    """Requests per second, sent whether or not earlier requests have completed.

    `inf` means a closed loop.
    """
    arrivals: Literal["poisson", "constant", "gamma"] = "poisson"
    burstiness: PositiveFloat = 1
    """The shape parameter of gamma arrivals: below 1 is burstier than Poisson."""
    concurrency: Concurrency | None = None
    """Maximum requests in flight in latency mode (default 1) or an open loop (default no limit)."""

    endpoint: Literal["completions", "chat"] = "completions"
    prompts: Literal["auto", "ids", "text"] = "auto"
    """`auto` sends token ids where the engine and endpoint accept them."""
    tokenizer: str | None = None
    """A hub id or directory. Default: the model's."""
    api_key_env: str = "RECIPEBENCH_API_KEY"
    """The environment variable that holds the server's API key."""
    headers: dict[str, str] = {}
    """HTTP headers. A value is an environment variable's name, or text with `${VARIABLE}`."""
    extra_body: dict[str, Any] = {}
    """Fields that are added to every request. A null value removes a field."""
    server_name: str | None = Field(None, pattern=r"^[\w.-]+$")
    """Identifies an external server in the history, instead of its address."""
    timeouts: Timeouts = Timeouts()
    slo: Slo | None = None

    @property
    def is_open_loop(self) -> bool:
        return self.rate is not None or self.trace is not None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        validate_headers(self.headers)
        validate_extra_body(self.extra_body)
        for group in EXCLUSIVE_KEYS:
            first, *others = [key for key in group if getattr(self, key)] or [""]
            if others:
                raise FieldError(others[0], f"cannot be used with {first}. Keep one of them.")
        for key in ("isl_range", "osl_range"):
            if (bounds := getattr(self, key)) and bounds[0] > bounds[1]:
                raise FieldError(key, "should be [min, max].")
        for key, is_unused, requirement in (
            ("arrivals", self.arrivals != "poisson" and self.rate is None, "a rate"),
            ("burstiness", self.burstiness != 1 and self.arrivals != "gamma", "arrivals: gamma"),
            ("trace_speed", self.trace_speed != 1 and self.trace is None, "a trace"),
        ):
            if is_unused:
                raise FieldError(key, f"has no effect without {requirement}.")
        return self
