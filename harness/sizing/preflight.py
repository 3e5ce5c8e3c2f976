"""Predict an engine's memory on each device before a launch, and skip a case that cannot fit."""

from dataclasses import replace

from harness.devices.machine import GIB, Machine
from harness.errors import CaseSkippedError, InputError
from harness.planning.capabilities import EngineCapabilities
from harness.planning.engine_flags import PlanInputs
from harness.planning.plan import Plan
from harness.sizing.gpus import DRIVER_RESERVED_BYTES, GpuSpec, find_gpu
from harness.sizing.memory import (
    CUDA_GRAPH_BYTES,
    DEFAULT_UTILIZATION,
    Deployment,
    RankMemory,
    estimate_rank_memory,
    format_gib,
)
from harness.sizing.memory_fractions import MemoryModel, get_memory_model
from harness.sizing.model_size import ModelSize
from harness.sizing.shapes import find_smallest_shape
from harness.spec.recipe import MemoryOverride, Recipe

CAPACITY_TOLERANCE_FACTOR = 1.02
"""A case is still launched if it requires at most this multiple of the capacity."""
# Options that change what is loaded, or where it is stored.
_UNSIZABLE_OPTIONS = ("offload", "override_args", "_overrides", "model_kwargs")


def can_estimate_memory(recipe: Recipe) -> bool:
    """Return whether the recipe's options load the whole checkpoint, unchanged."""
    flags = PlanInputs(recipe, EngineCapabilities(supports_negated_flags=True)).native_flags
    options = recipe.llm_api_options.dump_configured()
    options |= {name.replace("-", "_"): value for name, value in flags.items()}
    is_modified = any(options[key] for key in options for part in _UNSIZABLE_OPTIONS if part in key)
    return options.get("load_format") != "gguf" and not is_modified


def _require_memory_model(plan: Plan) -> MemoryModel:
    if model := get_memory_model(plan):
        return model
    raise InputError(
        f"The memory of engine {plan.recipe.engine} cannot be estimated: it may load a converted "
        "checkpoint (a GGUF file), or offload it. Pass the model instead of the recipe.",
        "engine",
    )


def predict_deployment(
    plan: Plan, size: ModelSize, gpu: GpuSpec | None, version: str | None = None
) -> Deployment:
    """`version` is the engine's, or None if it is unknown."""
    model, deployment = _require_memory_model(plan), build_deployment(plan)
    if gpu is None:
        return deployment
    return replace(
        deployment,
        utilization=model.predict_utilization(
            plan, gpu, find_largest_rank(plan, size, gpu), version
        ),
        graphs_in_budget=bool(plan.graphs and model.is_budgeting_graphs(gpu, version)),
    )


def find_largest_rank(plan: Plan, size: ModelSize, gpu: GpuSpec) -> RankMemory:
    ranks = estimate_rank_memory(size, build_deployment(plan), gpu)
    return max(ranks, key=lambda rank: rank.weight_bytes)


def build_deployment(plan: Plan) -> Deployment:
    recipe, options, limits = plan.recipe, plan.options, plan.explicit_limits
    expert_ranks = options.moe_expert_parallel_size
    if flag := plan.flag_values.get("moe_expert_parallel_size"):
        expert_ranks = recipe.tensor_parallel_size if flag.value is True else flag.value or 1
    return Deployment(
        max_model_len=plan.max_seq_len,
        tp=recipe.tensor_parallel_size,
        pp=options.pipeline_parallel_size,
        ep=expert_ranks,
        attention_dp=options.enable_attention_dp,
        utilization=plan.utilization or DEFAULT_UTILIZATION,
        dtype=options.dtype,
        quantization=options.quantization,
        kv_dtype=options.kv_cache_config.dtype,
        max_batch_size=limits.get("max_batch_size", 0),
        max_num_tokens=limits.get("max_num_tokens", 0),
    )


def find_smallest_gpu(machine: Machine) -> GpuSpec | None:
    """Return the device with the least memory. One without a size is looked up by name."""
    gpus = []
    for device in machine.devices:
        usable_bytes = device.memory_bytes and max(1, device.memory_bytes - DRIVER_RESERVED_BYTES)
        gpus.append(
            GpuSpec(device.name, 0, usable_bytes) if usable_bytes else find_gpu(device.name)
        )
    return min(filter(None, gpus), key=lambda gpu: gpu.memory_bytes, default=None)


def check_device_memory(
    plan: Plan,
    machine: Machine,
    size: ModelSize,
    override: MemoryOverride,
    cpu_dtype: str,
    version: str | None = None,
) -> int | None:
    """Return the bytes used on each device, or None. Raise CaseSkippedError if they cannot fit.

    `cpu_dtype` replaces the dtype `auto` for an engine whose CPU memory is predicted.
    """
    model, gpu = _require_memory_model(plan), find_smallest_gpu(machine)
    if machine.devices and not gpu:
        return None
    served = deployment = predict_deployment(plan, size, gpu, version)
    if not gpu and model.cpu_process_bytes and deployment.dtype == "auto":
        served = replace(deployment, dtype=cpu_dtype)
    scenario = plan.recipe.scenario
    if not model.requires_full_context_cache:
        # The engine starts with a KV cache below max_seq_len, and serves the requests that fit.
        shortest = (scenario.target_isl or 1) + (scenario.target_osl or 1)
        served = replace(served, max_model_len=min(served.max_model_len, shortest))
    ranks = estimate_rank_memory(size, served, gpu)
    rank = max(ranks, key=lambda rank: rank.weight_bytes + (rank.bytes_per_request or 0))

    capacity = gpu.memory_bytes if gpu else machine.memory_bytes
    request_bytes = rank.bytes_per_request or 0
    required_bytes = (rank.weight_bytes + request_bytes) * (override.multiplier or 1)
    required_bytes = override.size_gib * GIB if override.size_gib else required_bytes
    if required_bytes <= capacity * CAPACITY_TOLERANCE_FACTOR:
        return _estimate_startup_bytes(plan, deployment, rank, gpu)
    requirement = f"{format_gib(required_bytes)} by its memory setting"
    remedy = "`recipebench shapes` lists the shapes that fit"
    if override == MemoryOverride():
        weights, cache = format_gib(rank.weight_bytes), format_gib(request_bytes)
        requirement = f"{weights} of weights and {cache} for one request"
        if choice := find_smallest_shape(size, build_deployment(plan)):
            remedy = f"The smallest shape that fits is {choice.shape.name}"
    subject, hardware = ("a device", f"each {gpu.name}") if gpu else ("it", "the machine")
    raise CaseSkippedError(
        f"It does not fit: {subject} needs {requirement}, and {hardware} has "
        f"{format_gib(capacity)}. {remedy}. To launch anyway, set a lower memory.size_gib."
    )


def _estimate_startup_bytes(
    plan: Plan, deployment: Deployment, rank: RankMemory, gpu: GpuSpec | None
) -> int | None:
    """Estimate the memory in use right after startup, which is when it is measured."""
    model = _require_memory_model(plan)
    if gpu is None:
        # The pages of its KV cache become resident only as requests fill them.
        return model.cpu_process_bytes + rank.weight_bytes if model.cpu_process_bytes else None
    cache = gpu.memory_bytes * deployment.utilization - rank.fixed_bytes
    if rank.bytes_per_token and (tokens := plan.options.kv_cache_config.max_tokens):
        cache = min(cache, tokens * rank.bytes_per_token)
    if rank.bytes_per_token and model.limits_cache_to_batch:
        cache = min(cache, plan.max_batch_size * plan.max_seq_len * rank.bytes_per_token)
    graphs = CUDA_GRAPH_BYTES if plan.graphs and not deployment.graphs_in_budget else 0
    return min(gpu.memory_bytes, round(rank.fixed_bytes + max(0, cache) + graphs))
