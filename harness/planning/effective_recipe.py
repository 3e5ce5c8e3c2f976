"""The effective recipe: `llm_api_options` as the engine will apply them."""

import math
from dataclasses import replace
from typing import Any

from harness.planning.engine_flags import FlagValues, PlanInputs, resolve_synonym
from harness.planning.gaudi_buckets import compute_model_length
from harness.spec.options import EngineOptions
from harness.spec.section import MAX_CONCURRENCY
from harness.spec.synonyms import (
    FREE_FRACTION,
    GRAPH_CONFIG,
    SYNONYMS,
    flatten_options,
    nest_options,
)

FlatOptions = dict[str, Any]
"""Values of `llm_api_options`, by dotted name."""


def get_block_size(configured_size: int | None, accelerator: str | None) -> int:
    """Return the tokens in each of the blocks that `num_gpu_blocks_override` counts."""
    return configured_size or (16 if accelerator == "cuda" else 128)


def get_overriding_flags(inputs: PlanInputs) -> FlagValues:
    """Return the flag values that replace an option, and with it that option's translation.

    The flags for speculation and expert parallelism are read where they are needed, because
    their options also trigger checks and DeepEP's graph sizes.
    """
    excluded = ("speculative_config", "moe_")
    return {name: f for name, f in inputs.flag_values.items() if not name.startswith(excluded)}


def resolve_recipe(inputs: PlanInputs, accelerator: str | None) -> tuple[PlanInputs, list[str]]:
    """Return the effective recipe, and a note for each configured value that it changes.

    Synonyms are converted, `engine_options` override `llm_api_options`, and `max_batch_size` is
    the value of the engine's limit. Results store the original recipe, never this one.
    """
    options = flatten_options(inputs.options.dump_configured())
    inputs = _move_passthrough_options(inputs, options)
    notes = _scale_batch_to_pipeline(inputs, options)
    for name in [name for name in SYNONYMS if name in options]:
        if (value := options.pop(name)) is not None:
            options |= _convert_synonym(name, value, inputs, options, accelerator)
    notes += _apply_flags(inputs, options, accelerator)
    notes += _clamp_limits(inputs, options, accelerator)
    if inputs.capabilities.adjust_options:
        inputs.capabilities.adjust_options(inputs, options)
    update = {"llm_api_options": EngineOptions.model_validate(nest_options(options))}
    return replace(inputs, recipe=inputs.recipe.model_copy(update=update)), notes


def _move_passthrough_options(inputs: PlanInputs, options: FlatOptions) -> PlanInputs:
    recipe, select_options = inputs.recipe, inputs.capabilities.select_passthrough_options
    names = select_options(inputs) if select_options else ()
    if not (flags := {name: options.pop(name) for name in names if options.get(name)}):
        return inputs
    flags |= recipe.engine_options.get(recipe.engine, {})
    update = {"engine_options": recipe.engine_options | {recipe.engine: flags}}
    return replace(inputs, recipe=recipe.model_copy(update=update))


def _scale_batch_to_pipeline(inputs: PlanInputs, options: FlatOptions) -> list[str]:
    """Convert the per-stage `max_batch_size` for an engine that limits the total."""
    stage_count, size = inputs.options.pipeline_parallel_size, options.get("max_batch_size")
    if inputs.capabilities.limits_each_pipeline_stage or stage_count == 1 or not size:
        return []
    options["max_batch_size"] = total = min(size * stage_count, MAX_CONCURRENCY)
    return [
        f"max_batch_size {size} applies to each of {stage_count} pipeline stages, so "
        f"{inputs.recipe.engine}'s limit on all running requests is {total}."
    ]


def _convert_synonym(
    name: str, value: Any, inputs: PlanInputs, options: FlatOptions, accelerator: str | None
) -> FlatOptions:
    """Convert a synonym that validation left in place. Any other name keeps its value."""
    match name:
        case "max_num_seqs" if inputs.capabilities.limits_each_pipeline_stage:
            value = math.ceil(value / inputs.options.pipeline_parallel_size)
        case "enable_expert_parallel":
            value = inputs.recipe.tensor_parallel_size if value else 1
        case "num_gpu_blocks_override":
            block_size = options.get("kv_cache_config.tokens_per_block")
            value = (value - 1) * get_block_size(block_size, accelerator)
        case "cudagraph_capture_sizes":
            value = sorted({_count_requests(tokens, inputs) for tokens in value})
        case "max_cudagraph_capture_size":
            value = _count_requests(value, inputs)
        case "gpu_memory_utilization":  # Its conversion needs the model's size.
            return {name: value}
    return {resolve_synonym(name): value}


def _count_requests(token_count: int, inputs: PlanInputs) -> int:
    return min(math.ceil(token_count / inputs.tokens_per_request), MAX_CONCURRENCY)


def _apply_flags(inputs: PlanInputs, options: FlatOptions, accelerator: str | None) -> list[str]:
    notes = []
    # Sections come last: a flag that disables graphs overrides one that sets their sizes.
    for option, (field, name, value) in sorted(get_overriding_flags(inputs).items(), reverse=True):
        if value is None:
            updates: FlatOptions = {GRAPH_CONFIG: None} if option == GRAPH_CONFIG else {}
        else:
            updates = _convert_synonym(name, value, inputs, options, accelerator)
        for replaced in _find_replaced_options(option, value, options):
            if options.pop(replaced) != updates.get(replaced, ...):
                notes.append(f"{field} overrides {replaced}.")
        options |= {key: item for key, item in updates.items() if item != {}}
    return notes


def _find_replaced_options(option: str, value: Any, options: FlatOptions) -> list[str]:
    names = {option}
    if option == FREE_FRACTION:
        names.add("gpu_memory_utilization")
    elif option == GRAPH_CONFIG and value is None:
        names |= {name for name in options if name.startswith(GRAPH_CONFIG)}
    elif option.startswith(f"{GRAPH_CONFIG}.") and not option.endswith("enable_padding"):
        keys = ("batch_sizes", "max_batch_size", "strategy")
        names |= {GRAPH_CONFIG, *(f"{GRAPH_CONFIG}.{key}" for key in keys)}
    elif option.startswith(f"{GRAPH_CONFIG}."):
        names.add(GRAPH_CONFIG)
    return [name for name in options if name in names]


def _clamp_limits(inputs: PlanInputs, options: FlatOptions, accelerator: str | None) -> list[str]:
    """Change the limits to values that the engine accepts, except those that a flag sets."""
    budget, context = options.get("max_num_tokens") or 0, options.get("max_seq_len")
    if accelerator == "hpu" and context and "max_seq_len" not in inputs.flag_values:
        options["max_seq_len"] = compute_model_length(context, budget)
    size, maximum = options.get("max_batch_size") or 0, inputs.capabilities.max_batch_size
    reason = f"{inputs.recipe.engine} supports no larger batch"
    if inputs.capabilities.budget_bounds_limits and 0 < budget < (maximum or size):
        maximum, reason = budget, f"{inputs.recipe.engine} rejects a value above max_num_tokens"
    if not maximum or size <= maximum or "max_batch_size" in inputs.flag_values:
        return []
    options["max_batch_size"] = maximum
    return [f"max_batch_size is lowered from {size} to {maximum}: {reason}."]
