"""The engine behaviour that planning and sizing depend on. Each adapter declares its own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from harness.workload.distributions import LengthDistributions

if TYPE_CHECKING:
    from harness.planning.engine_flags import FlagReader, FlagValues, PlanInputs


class EngineLimits(NamedTuple):
    """The lowest limits that an engine applies by default; 0 if the planner must choose one."""

    batch_size: int = 0
    token_budget: int = 0


@dataclass(frozen=True)
class EngineCapabilities:
    """The defaults describe an engine about which nothing is known."""

    accepts_token_ids: bool = True
    """Whether a completion's prompt may be a list of token ids."""
    applies_plan: bool = True
    """False if no limit or shape is passed to the engine, so a plan predicts nothing about it."""
    targets_gpus: bool = False
    """Whether `plan` assumes CUDA for this engine on a machine without accelerators."""
    supports_gaudi: bool = False
    """Whether the engine runs on Gaudi."""
    memory_model: object | None = None
    """A `harness.sizing.memory_fractions.MemoryModel`. None disables memory prediction."""

    flag_aliases: Mapping[str, str] = field(default_factory=dict)
    """Long flag names by alias, without leading dashes."""
    flag_readers: Mapping[str, "FlagReader"] = field(default_factory=dict)
    """The readers of the flags that override `llm_api_options`, by long name."""
    supports_negated_flags: bool = False
    """Whether `false` is written as `--no-flag`. Otherwise the flag is omitted."""
    select_passthrough_options: Callable[["PlanInputs"], Iterable[str]] | None = None
    """Return the `llm_api_options` to pass unconverted, as flags of the same name."""
    adjust_flag_values: Callable[["PlanInputs", "FlagValues"], None] | None = None
    """Correct, in place, the values read from flags whose meaning depends on other settings."""
    adjust_options: Callable[["PlanInputs", dict[str, Any]], None] | None = None
    """Correct, in place, the effective `llm_api_options`, which are keyed by dotted name."""

    get_default_limits: Callable[["PlanInputs", str | None], EngineLimits] | None = None
    """Return its default limits on an accelerator. If None, only configured limits are passed."""
    compute_required_context: Callable[[LengthDistributions], int] | None = None
    """Return the `max_seq_len` that a workload needs. None means its longest sequence."""
    min_batch_size: int = 32
    """The smallest `max_batch_size` that the planner chooses, so that cases share a launch."""
    max_batch_size: int | None = None
    """The largest `max_batch_size` that the engine accepts."""
    chunks_prompts_by_default: bool = True
    """The default of `enable_chunked_prefill`."""
    mixes_prefill_and_decode: bool = False
    """Whether an unchunked prompt shares its step's token budget with the running requests."""
    limits_each_pipeline_stage: bool = False
    """Whether the limits apply to each pipeline stage's batch instead of to the total."""
    budget_bounds_limits: bool = False
    """Whether `max_num_tokens` must cover the batch limit, and `max_seq_len` without chunking."""

    pads_to_planned_shapes: bool = False
    """Whether it applies `buckets`, and needs explicit graph sizes, on CUDA and on the CPU."""
    graph_padding: Literal["always", "default_on", "default_off"] = "default_on"
    """Whether a batch is padded to the next graph size."""
    max_graph_batch_size: int | None = None
    """The largest default graph size. None means the batch limit."""
    compute_graph_sizes: Callable[[int, bool], Iterable[int]] | None = None
    """Return the default graph sizes for (maximum size, padding). None means powers of two."""
    reports_prefill_graph_sizes: bool = False
    """Whether the reported decode graph sizes may be followed by those of prefill graphs."""
