"""The batch sizes that CUDA graphs are captured for."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from harness.planning.bucket_optimizer import align_lengths, fit_bucket_sizes, round_up
from harness.planning.engine_flags import PlanInputs
from harness.planning.limits import PlanLimits
from harness.planning.plan import BucketPlan, GraphPlan
from harness.planning.step_model import DecodeStepModel
from harness.spec.options import CudaGraphConfig
from harness.spec.synonyms import GRAPH_SIZES, MAX_GRAPH_SIZE

DEEPEP_RULE = "DeepEP needs (expert parallel size x batch size) to be a multiple of 4"


def _get_deepep_multiple(inputs: PlanInputs) -> int:
    """Return the number that must divide every batch size."""
    rank_count = inputs.options.moe_expert_parallel_size
    return 4 // math.gcd(rank_count, 4) if rank_count > 1 else 1


def needs_deepep_sizes(inputs: PlanInputs) -> bool:
    """Return whether the planner must choose the graph sizes to satisfy `DEEPEP_RULE`."""
    config = inputs.options.cuda_graph_config
    if config is None or config.batch_sizes or _has_size_flag(inputs):
        return False
    return _get_deepep_multiple(inputs) > 1


def _has_size_flag(inputs: PlanInputs) -> bool:
    """Return whether `engine_options` set the graph sizes, which the plan then cannot change."""
    return not inputs.flag_values.keys().isdisjoint((GRAPH_SIZES, MAX_GRAPH_SIZE))


def align_limits_for_deepep(inputs: PlanInputs, limits: PlanLimits) -> tuple[PlanLimits, list[str]]:
    """Round the batch limit to a valid size: engines capture no graph above their limit.

    It is unchanged if `engine_options` set it, or if the budget is too small for any valid size.
    """
    multiple, max_batch = _get_deepep_multiple(inputs), limits.max_decode_batch
    is_fixed = "max_batch_size" in inputs.flag_values or limits.budget_batch_size < multiple
    if is_fixed or not _has_unaligned_limit(inputs, limits):
        return limits, []
    aligned_size = round_up(max_batch, multiple)
    if aligned_size > limits.budget_batch_size:
        aligned_size -= multiple
    verb = "raised" if aligned_size > limits.max_batch_size else "lowered"
    note = (
        f"max_batch_size is {verb} from {limits.max_batch_size} to {aligned_size}, because no "
        f"valid graph size within the limits holds a batch of {max_batch}: {DEEPEP_RULE}."
    )
    return replace(limits, max_batch_size=aligned_size), [note]


def _has_unaligned_limit(inputs: PlanInputs, limits: PlanLimits) -> bool:
    config, max_batch = inputs.options.cuda_graph_config, limits.max_decode_batch
    if config is None or max_batch % _get_deepep_multiple(inputs) == 0 or _has_size_flag(inputs):
        return False
    if config.batch_sizes:
        return max(config.batch_sizes) > max_batch
    return round_up(config.max_batch_size or max_batch, _get_deepep_multiple(inputs)) > max_batch


def plan_graphs(
    inputs: PlanInputs, limits: PlanLimits, step_model: DecodeStepModel, buckets: BucketPlan | None
) -> tuple[GraphPlan | None, list[str]]:
    """Return the graph plan, or None if graphs are off, and notes for the user."""
    config = inputs.options.cuda_graph_config
    if config is None:
        return None, []
    has_sizes = config.batch_sizes or config.max_batch_size or config.strategy
    if buckets:
        sizes = tuple(sorted({bucket.batch_size for bucket in buckets.decode}))
        note = "The sizes in cuda_graph_config are not applied: each decode bucket gets a graph."
        return GraphPlan(sizes, uses_padding=True, is_explicit=True), [note] if has_sizes else []
    if _has_size_flag(inputs):
        graphs = _predict_engine_graphs(inputs, config, limits)
        return graphs, _describe_deepep_risk(inputs, graphs.sizes)
    if _has_unaligned_limit(inputs, limits):
        multiple, max_batch = _get_deepep_multiple(inputs), limits.max_decode_batch
        prefix = f"CUDA graphs are off: {DEEPEP_RULE}"
        if limits.budget_batch_size < multiple:
            return None, [
                f"{prefix}, and no such batch fits max_num_tokens {limits.max_num_tokens}. "
                f"{multiple * limits.tokens_per_request} would admit one."
            ]
        if max_batch < multiple:
            return None, [f"{prefix}, and the batch limit is {max_batch}."]
        # engine_options fix the batch limit, so the graphs end at the last valid size below it.
        limits = replace(limits, max_batch_size=max_batch - max_batch % multiple)
    if config.batch_sizes:
        return _plan_configured_sizes(inputs, config, limits)
    if has_sizes or inputs.capabilities.pads_to_planned_shapes or needs_deepep_sizes(inputs):
        return _plan_generated_sizes(inputs, config, limits, step_model)
    return _predict_engine_graphs(inputs, config, limits), []


def _predict_engine_graphs(
    inputs: PlanInputs, config: CudaGraphConfig, limits: PlanLimits
) -> GraphPlan:
    """Return the decode sizes that the engine derives from its native flags or its defaults."""
    uses_padding, max_size = _uses_padding(inputs, config), limits.max_decode_batch
    if config.batch_sizes:
        sizes = tuple(sorted({min(size, max_size) for size in config.batch_sizes}))
    else:
        default_size = inputs.capabilities.max_graph_batch_size or max_size
        max_size = min(max_size, config.max_batch_size or default_size)
        compute_sizes = inputs.capabilities.compute_graph_sizes
        series = compute_sizes(max_size, uses_padding) if compute_sizes else _list_powers(max_size)
        sizes = truncate_sizes(series, max_size)
    return GraphPlan(sizes, uses_padding, is_explicit=False)


def _describe_deepep_risk(inputs: PlanInputs, sizes: Iterable[int]) -> list[str]:
    if invalid_sizes := [size for size in sizes if size % _get_deepep_multiple(inputs)]:
        return [f"Graph sizes {invalid_sizes} are kept, but may crash the engine: {DEEPEP_RULE}."]
    return []


def _plan_generated_sizes(
    inputs: PlanInputs, config: CudaGraphConfig, limits: PlanLimits, step_model: DecodeStepModel
) -> tuple[GraphPlan, list[str]]:
    multiple, uses_padding, notes = _get_deepep_multiple(inputs), _uses_padding(inputs, config), []
    max_size = limits.max_decode_batch
    if config.max_batch_size > max_size:
        limit_text = _describe_batch_limit(limits)
        notes.append(f"Graph sizes end at {limit_text}, not at {config.max_batch_size}.")
    if not uses_padding and (config.strategy or inputs.options.moe_expert_parallel_size > 1):
        uses_padding = True
        notes.append("Graph padding is turned on, so that every batch runs at a planned size.")

    max_size = min(round_up(config.max_batch_size or max_size, multiple), max_size)
    if config.strategy:
        batch_sizes = align_lengths(step_model.estimate_batch_sizes(), multiple, max_size)
        sizes = fit_bucket_sizes(batch_sizes, config.max_count)
    else:
        sizes = truncate_sizes(generate_standard_sizes(max_size, uses_padding), max_size)
    if invalid_sizes := [size for size in sizes if size % multiple]:
        notes.append(f"Graph sizes {invalid_sizes} are dropped: {DEEPEP_RULE}.")
    valid_sizes = tuple(size for size in sizes if size % multiple == 0)
    return GraphPlan(valid_sizes, uses_padding, is_explicit=True), notes


def _plan_configured_sizes(
    inputs: PlanInputs, config: CudaGraphConfig, limits: PlanLimits
) -> tuple[GraphPlan, list[str]]:
    """Return `config.batch_sizes` without the sizes above the batch limit."""
    uses_padding, max_size, notes = _uses_padding(inputs, config), limits.max_decode_batch, []
    configured_sizes = sorted(set(config.batch_sizes or ()))
    sizes = [size for size in configured_sizes if size <= max_size]
    if dropped_sizes := configured_sizes[len(sizes) :]:
        limit_text = _describe_batch_limit(limits)
        notes.append(f"Graph sizes {dropped_sizes} are dropped: they exceed {limit_text}.")
        if not sizes or (uses_padding and sizes[-1] < max_size):
            sizes.append(max_size)
            notes.append(f"Graph size {max_size} replaces them.")
    notes += _describe_deepep_risk(inputs, sizes)
    if config.strategy or config.max_batch_size not in (0, configured_sizes[-1]):
        notes.append("cuda_graph_config.batch_sizes overrides its strategy and max_batch_size.")
    return GraphPlan(tuple(sizes), uses_padding, is_explicit=True), notes


def _uses_padding(inputs: PlanInputs, config: CudaGraphConfig) -> bool:
    mode = inputs.capabilities.graph_padding
    if mode != "always" and "enable_padding" in config.model_fields_set:
        return config.enable_padding
    return mode != "default_off"


def _describe_batch_limit(limits: PlanLimits) -> str:
    budget, request_count = limits.max_num_tokens, limits.budget_batch_size
    if limits.max_batch_size <= request_count:
        return f"the batch limit of {limits.max_batch_size}"
    return f"the {request_count} requests that max_num_tokens {budget} allows"


def generate_standard_sizes(max_size: int, uses_padding: bool) -> Iterable[int]:
    """Return the series that `cuda_graph_config.max_batch_size` selects, before truncation."""
    if uses_padding:
        return chain((1, 2, 4), range(8, 128, 8), range(128, max_size, 64))
    return chain(range(1, 32), _list_powers(max_size))


def _list_powers(max_size: int) -> list[int]:
    return [2**exponent for exponent in range(max_size.bit_length())]


def truncate_sizes(series: Iterable[int], max_size: int) -> tuple[int, ...]:
    return tuple(sorted({size for size in series if size < max_size} | {max_size}))
