"""Choose `max_batch_size`, `max_num_tokens` and `max_seq_len` for a recipe and its workload."""

from dataclasses import dataclass

from harness.errors import InputError
from harness.planning.bucket_optimizer import round_up
from harness.planning.capabilities import EngineLimits
from harness.planning.engine_flags import PlanInputs
from harness.planning.step_model import get_rank_concurrency
from harness.workload.distributions import LengthDistributions

# Defaults are coarse so that the cases of a sweep share a launch.
OPEN_LOOP_BATCH_SIZE = 64
MIN_TOKEN_BUDGET = 2048
MIN_CONTEXT_LENGTH = 1024
MIN_OVERRIDE_BUDGET = 8192
"""A budget that replaces an engine's lowest default must not be below its typical default."""
# Models' contexts are powers of two up to here, and multiples of the step beyond (40960, 163840).
MAX_POWER_OF_TWO_CONTEXT = 32768
CONTEXT_STEP = 8192


@dataclass(frozen=True)
class PlanLimits:
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    explicit_names: frozenset[str]
    tokens_per_request: int

    @property
    def budget_batch_size(self) -> int:
        """The largest decode batch that fits in `max_num_tokens`."""
        return self.max_num_tokens // self.tokens_per_request

    @property
    def max_decode_batch(self) -> int:
        return min(self.max_batch_size, self.budget_batch_size)


def needs_decode_reserve(inputs: PlanInputs) -> bool:
    """Return whether a whole prompt must fit in the budget that the running requests leave."""
    capabilities = inputs.capabilities
    has_separate_phases = capabilities.pads_to_planned_shapes and inputs.recipe.buckets
    has_mixed_steps = capabilities.mixes_prefill_and_decode and not has_separate_phases
    return has_mixed_steps and not inputs.uses_chunked_prefill


def compute_unchunked_budget(inputs: PlanInputs, prompt_tokens: int, batch_size: int) -> int:
    """Return the budget that admits a whole prompt as the last request of a full batch."""
    if not needs_decode_reserve(inputs):
        return prompt_tokens
    return prompt_tokens + count_running(inputs, batch_size) * inputs.tokens_per_request - 1


def count_running(inputs: PlanInputs, batch_size: int) -> int:
    """Return the maximum number of running requests on one rank, under a `batch_size` limit."""
    return min(batch_size, get_rank_concurrency(inputs.recipe) or batch_size)


def compute_required_context(inputs: PlanInputs, lengths: LengthDistributions) -> int:
    compute_context = inputs.capabilities.compute_required_context
    return compute_context(lengths) if compute_context else lengths.max_sequence_length


def choose_limits(
    inputs: PlanInputs,
    lengths: LengthDistributions,
    defaults: EngineLimits,
    context_limit: int | None,
) -> PlanLimits:
    """Use each configured limit, else the engine's default if it suffices, else a computed one."""
    options, per_request = inputs.options, inputs.tokens_per_request
    # An engine's default context may be too short for the workload, or too long for the memory.
    required_context = compute_required_context(inputs, lengths)
    context = options.max_seq_len or _choose_default_context(required_context, context_limit)
    is_bounded = inputs.capabilities.budget_bounds_limits and not inputs.uses_chunked_prefill
    if is_bounded and not options.max_seq_len:
        # The engine rejects a context above the budget, so the rounding must not exceed it.
        context = min(context, max(options.max_num_tokens or context, required_context))

    required_batch = options.max_batch_size or _compute_required_batch(inputs)
    required_budget = _compute_required_budget(inputs, lengths, required_batch)
    budget = options.max_num_tokens or _choose_default_budget(
        max(required_budget, context if is_bounded else 0), defaults.token_budget
    )
    if budget < per_request:
        field = inputs.get_field_path("max_num_tokens")
        raise InputError(
            f"{field}: {budget} is less than one request's speculative step. Raise it to at least "
            f"{per_request}.",
            field,
        )
    is_sufficient = defaults.batch_size >= required_batch
    batch = defaults.batch_size if is_sufficient else choose_default_batch_size(inputs)
    batch = options.max_batch_size or min(batch, budget // per_request)
    is_explicit = {
        "max_batch_size": options.max_batch_size or batch != defaults.batch_size,
        "max_num_tokens": options.max_num_tokens or budget != defaults.token_budget,
        "max_seq_len": True,
    }
    if inputs.capabilities.get_default_limits is None:
        is_explicit = {name: getattr(options, name) for name in is_explicit}
    omitted_names = {name for name, flag in inputs.flag_values.items() if flag.value is None}
    explicit_names = frozenset(name for name in is_explicit if is_explicit[name]) - omitted_names
    return PlanLimits(batch, budget, context, explicit_names, per_request)


def _compute_required_batch(inputs: PlanInputs) -> int:
    graphs = inputs.options.cuda_graph_config
    graph_sizes = (*(graphs.batch_sizes or ()), graphs.max_batch_size) if graphs else ()
    return max((get_rank_concurrency(inputs.recipe) or OPEN_LOOP_BATCH_SIZE, *graph_sizes))


def choose_default_batch_size(inputs: PlanInputs) -> int:
    size = _round_up_to_power_of_two(_compute_required_batch(inputs))
    size = max(size, inputs.capabilities.min_batch_size)
    return min(size, inputs.capabilities.max_batch_size or size)


def _compute_required_budget(inputs: PlanInputs, lengths: LengthDistributions, batch: int) -> int:
    budgets = [batch * inputs.tokens_per_request]
    if not inputs.uses_chunked_prefill:
        budgets.append(compute_unchunked_budget(inputs, lengths.isl.max_length, batch))
    if inputs.recipe.buckets and inputs.recipe.buckets.strategy == "linear":
        # This strategy counts a decode step's whole context against the budget.
        padded_batch = _round_up_to_power_of_two(count_running(inputs, batch))
        budgets.append(padded_batch * _round_up_to_power_of_two(lengths.max_sequence_length))
    return max(budgets)


def _choose_default_budget(required_budget: int, engine_default: int) -> int:
    if engine_default >= required_budget:
        return engine_default
    minimum = MIN_OVERRIDE_BUDGET if engine_default else MIN_TOKEN_BUDGET
    return max(_round_up_to_power_of_two(required_budget), minimum)


def _choose_default_context(longest_sequence: int, context_limit: int | None) -> int:
    if longest_sequence > MAX_POWER_OF_TWO_CONTEXT:
        context = round_up(longest_sequence, CONTEXT_STEP)
    else:
        context = max(MIN_CONTEXT_LENGTH, _round_up_to_power_of_two(longest_sequence))
    return min(context, context_limit or context)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
