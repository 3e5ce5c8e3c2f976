"""Build a plan from a recipe and its length distributions, and check that it covers them."""

from dataclasses import replace

from harness.errors import InputError
from harness.planning.buckets import (
    build_bucket_grids,
    build_linear_buckets,
    estimate_padding,
    fit_decode_buckets,
    fit_prompt_buckets,
)
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.effective_recipe import resolve_recipe
from harness.planning.engine_flags import PlanInputs
from harness.planning.gaudi_buckets import build_gaudi_buckets, compute_longest_query
from harness.planning.graphs import align_limits_for_deepep, needs_deepep_sizes, plan_graphs
from harness.planning.limits import (
    PlanLimits,
    choose_limits,
    compute_required_context,
    compute_unchunked_budget,
    count_running,
    needs_decode_reserve,
)
from harness.planning.plan import (
    GAUDI_BLOCK_SIZE,
    Bucket,
    BucketPlan,
    GraphPlan,
    Plan,
    find_smallest_bucket,
)
from harness.planning.prefill import estimate_chunk_lengths
from harness.planning.step_model import (
    DecodeStepModel,
    add_prompt_tokens,
    compute_chunk_lengths,
    get_prompt_overhead,
    get_rank_concurrency,
)
from harness.spec.recipe import BucketConfig, Recipe
from harness.workload.distributions import LengthDistributions


def build_plan(
    recipe: Recipe,
    distributions: LengthDistributions,
    capabilities: EngineCapabilities,
    accelerator: str | None = "cuda",
    *,
    context_limit: int | None = None,
) -> Plan:
    """Return the plan. No default exceeds `context_limit`, the model's context length if known."""
    inputs, notes = resolve_recipe(PlanInputs(recipe, capabilities), accelerator)
    on_gaudi, pads_shapes = accelerator == "hpu", capabilities.pads_to_planned_shapes
    uses_buckets = on_gaudi or (pads_shapes and recipe.buckets is not None)
    uses_graphs = accelerator == "cuda" or (pads_shapes and not on_gaudi)
    served_lengths = add_prompt_tokens(distributions, get_prompt_overhead(inputs))

    # Planned shapes cover every step only if the engine receives the limits they were built for.
    defaults = EngineLimits()
    if capabilities.get_default_limits and not uses_buckets:
        defaults = capabilities.get_default_limits(inputs, accelerator)
    if uses_graphs and needs_deepep_sizes(inputs):
        defaults = defaults._replace(batch_size=0)
    limits = choose_limits(inputs, served_lengths, defaults, context_limit)
    if not capabilities.applies_plan:
        values = limits.max_batch_size, limits.max_num_tokens, limits.max_seq_len
        return Plan(inputs.recipe, capabilities, *values, frozenset(), graphs=None)
    limits, limit_notes = align_limits_for_deepep(inputs, limits) if uses_graphs else (limits, [])

    running_count = count_running(inputs, limits.max_decode_batch)
    step_model = DecodeStepModel(distributions, running_count, recipe.benchmark.is_open_loop)
    served_model = replace(step_model, distributions=served_lengths)
    buckets, bucket_notes = (
        _plan_buckets(inputs, served_model, limits, on_gaudi) if uses_buckets else (None, [])
    )
    graphs, graph_notes = (
        plan_graphs(inputs, limits, step_model, buckets) if uses_graphs else (None, [])
    )
    warnings = _collect_warnings(inputs, step_model, limits, graphs, buckets)
    return Plan(
        recipe=inputs.recipe,
        capabilities=capabilities,
        max_batch_size=limits.max_batch_size,
        max_num_tokens=limits.max_num_tokens,
        max_seq_len=limits.max_seq_len,
        explicit_limit_names=limits.explicit_names,
        graphs=graphs,
        buckets=buckets,
        notes=(*notes, *limit_notes, *graph_notes, *bucket_notes, *warnings),
        expected_padding=estimate_padding(inputs, step_model, limits, graphs, buckets),
        coverage_errors=tuple(_find_coverage_errors(inputs, step_model, limits, buckets)),
    )


def _plan_buckets(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits, on_gaudi: bool
) -> tuple[BucketPlan, list[str]]:
    config = inputs.recipe.buckets or BucketConfig()
    if config.strategy == "linear":
        buckets, notes = build_linear_buckets(config, limits)
    else:
        buckets, notes = _fit_buckets(inputs, step_model, limits, config.max_count, on_gaudi), []
    if not on_gaudi:
        return buckets, notes
    shapes = build_gaudi_buckets(inputs, step_model, limits, buckets.prompt)
    if (max_batch := shapes[-1][0]) < max(bucket.batch_size for bucket in buckets.prompt):
        notes.append(
            f"Prompt buckets with a batch above {max_batch} are not used on Gaudi, where a batch "
            f"must fit max_batch_size={limits.max_batch_size}, and at the longest prefill "
            f"max_num_tokens={limits.max_num_tokens}."
        )
    return replace(buckets, gaudi_prompt_buckets=shapes), notes


def _fit_buckets(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits, count: int, on_gaudi: bool
) -> BucketPlan:
    budget, max_batch = limits.max_num_tokens, step_model.max_batch_size
    if on_gaudi:
        block_size, chunks = GAUDI_BLOCK_SIZE, estimate_chunk_lengths(inputs, step_model, limits)
        max_batch = min(max_batch, budget // compute_longest_query(step_model, limits))
    else:
        chunk_size = min(budget, limits.max_seq_len)
        block_size, chunks = 1, compute_chunk_lengths(step_model.distributions.isl, chunk_size)
    return BucketPlan(
        prompt=fit_prompt_buckets(chunks, max_batch, limits, count, block_size),
        decode=fit_decode_buckets(step_model, limits, count, block_size),
    )


def _find_coverage_errors(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits, buckets: BucketPlan | None
) -> list[InputError]:
    """Return an error, with a remedy, for each maximal step shape that the plan does not cover."""
    lengths = step_model.distributions
    prompt_tokens, sequence_tokens = lengths.isl.max_length, lengths.max_sequence_length
    if (context := compute_required_context(inputs, lengths)) > limits.max_seq_len:
        field, extra_tokens = inputs.get_field_path("max_seq_len"), context - sequence_tokens
        extra = f", and {inputs.recipe.engine} needs {extra_tokens} more" if extra_tokens else ""
        row = f" ({lengths.longest_row_location})" if lengths.longest_row_location else ""
        message = (
            f"A request{row} can reach {sequence_tokens} tokens{extra}, but max_seq_len is "
            f"{limits.max_seq_len}. Raise {field} to {context}, or shorten the workload."
        )
        return [InputError(message, field)]
    if error := _find_budget_error(inputs, prompt_tokens, limits):
        return [error]
    if not buckets:
        return []
    max_shapes = {}
    # Chunked prompts are split at the longest bucket, but on Gaudi only at the token budget.
    if not inputs.uses_chunked_prefill or buckets.gaudi_prompt_buckets:
        max_shapes["prompt"] = Bucket(1, min(prompt_tokens, limits.max_num_tokens))
    if lengths.osl.max_length > 1:
        # The last token is returned, but is never an input.
        max_shapes["decode"] = Bucket(step_model.max_batch_size, sequence_tokens - 1)
    return [
        _build_bucket_error(inputs, limits, phase, shape)
        for phase, shape in max_shapes.items()
        if not find_smallest_bucket(getattr(buckets, phase), *shape)
    ]


def _find_budget_error(
    inputs: PlanInputs, prompt_tokens: int, limits: PlanLimits
) -> InputError | None:
    budget, field = limits.max_num_tokens, inputs.get_field_path("max_num_tokens")
    engine, is_bounded = inputs.recipe.engine, inputs.capabilities.budget_bounds_limits
    if is_bounded and limits.max_batch_size > budget:
        batch_field = inputs.get_field_path("max_batch_size")
        return InputError(
            f"{engine} rejects max_batch_size {limits.max_batch_size} with max_num_tokens "
            f"{budget}. Lower {batch_field} to {budget}, or raise {field}.",
            batch_field,
        )
    context = limits.max_seq_len if is_bounded else 0
    if inputs.uses_chunked_prefill or budget >= max(prompt_tokens, context):
        return None
    required = max(compute_unchunked_budget(inputs, prompt_tokens, limits.max_batch_size), context)
    cause = f"{engine} needs a budget of at least max_seq_len {context}"
    if prompt_tokens > budget:
        cause = f"A prompt can have {prompt_tokens} tokens"
    return InputError(
        f"{cause}, but max_num_tokens is {budget} and prompts are not chunked. Raise {field} to "
        f"{required}, or change {inputs.get_field_path('enable_chunked_prefill')} to chunk them.",
        field,
    )


def _build_bucket_error(
    inputs: PlanInputs, limits: PlanLimits, phase: str, shape: Bucket
) -> InputError:
    assert inputs.recipe.buckets, "only linear buckets can leave a shape uncovered"
    grid = build_bucket_grids(inputs.recipe.buckets, limits)[phase]
    if dropped_bucket := find_smallest_bucket(grid, *shape):
        field = inputs.get_field_path("max_num_tokens")
        remedy = f"Raise {field} to {dropped_bucket.token_count}, which admits {dropped_bucket}"
    else:
        field, remedy = f"buckets.{phase}", f"Extend the axes of buckets.{phase}"
    cause = f"No {phase} bucket holds {shape} (batch x seq)."
    return InputError(f"{cause} {remedy}, or use buckets.strategy: fitted.", field)


def _describe_waiting_requests(
    inputs: PlanInputs, step_model: DecodeStepModel, limits: PlanLimits
) -> list[str]:
    batch_size, prompt_tokens = step_model.max_batch_size, step_model.distributions.isl.max_length
    is_per_stage = inputs.capabilities.limits_each_pipeline_stage
    batch_count = inputs.options.pipeline_parallel_size if is_per_stage else 1
    stream_count = get_rank_concurrency(inputs.recipe) or batch_size * batch_count
    running_count, notes = min(batch_size * batch_count, stream_count), []
    if running_count < stream_count:
        notes.append(
            f"The limits let {running_count} of {stream_count} concurrent requests run; the rest "
            "wait."
        )
    spare_tokens = limits.max_num_tokens - prompt_tokens
    admitted_count = max(1, (spare_tokens + 1) // limits.tokens_per_request) * batch_count
    if needs_decode_reserve(inputs) and spare_tokens >= 0 and admitted_count < running_count:
        required = compute_unchunked_budget(inputs, prompt_tokens, batch_size)
        notes.append(
            f"With unchunked prompts of {prompt_tokens} tokens, max_num_tokens "
            f"{limits.max_num_tokens} lets {admitted_count} of {stream_count} concurrent requests "
            f"run. Raise {inputs.get_field_path('max_num_tokens')} to {required}."
        )
    return notes


def _collect_warnings(
    inputs: PlanInputs,
    step_model: DecodeStepModel,
    limits: PlanLimits,
    graphs: GraphPlan | None,
    buckets: BucketPlan | None,
) -> list[str]:
    """Return notes about valid settings that may change what is measured."""
    notes = _describe_waiting_requests(inputs, step_model, limits)
    recipe, lengths, max_batch = inputs.recipe, step_model.distributions, step_model.max_batch_size
    is_planned = "max_batch_size" in limits.explicit_names and not inputs.options.max_batch_size
    if recipe.concurrency is None and is_planned:
        notes.append(
            f"At most {max_batch} requests of the open loop run at once. To allow more, set "
            "llm_api_options.max_batch_size."
        )
    if graphs and not buckets and graphs.sizes[-1] < max_batch:
        notes.append(f"Batches above {graphs.sizes[-1]} run without a graph, up to {max_batch}.")
    spare_tokens = limits.max_seq_len - lengths.max_sequence_length
    if 0 <= spare_tokens < get_prompt_overhead(inputs):
        notes.append(f"max_seq_len leaves {spare_tokens} tokens for a chat template or BOS.")
    if buckets and inputs.uses_chunked_prefill and inputs.capabilities.pads_to_planned_shapes:
        size = max(bucket.seq_len for bucket in buckets.prompt)
        if size < min(lengths.isl.max_length, limits.max_num_tokens):
            notes.append(f"Prompts are split into chunks of {size} tokens (the longest bucket).")
    if recipe.buckets and not buckets:
        notes.append(f"buckets are not applied: {recipe.engine} does not use them on this device.")
    return notes
