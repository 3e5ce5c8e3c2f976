"""SGLang's flags, default limits, graph sizes and memory model, as planning and sizing use them."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from harness.devices.machine import GIB
from harness.files import MIB
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.engine_flags import (
    DRAFT_TOKENS,
    FlagValue,
    FlagValues,
    PlanInputs,
    make_graph_disable_reader,
    make_identity_readers,
    make_reader,
    to_list,
    validate_option,
)
from harness.planning.plan import Plan
from harness.sizing.gpus import GpuSpec
from harness.sizing.memory import RankMemory
from harness.sizing.memory_fractions import (
    MemoryModel,
    compute_pool_bytes,
    convert_to_engine_fraction,
)
from harness.spec.synonyms import (
    GRAPH_CONFIG,
    GRAPH_SIZES,
    MAX_GRAPH_SIZE,
    PREFIX_CACHING,
    convert_graphs_disabled,
    negate_value,
    parse_size,
)

_SPECULATION_METHOD = "speculative_config.decoding_type"
_PREFILL_GRAPHS_MIB = 512
_DEFAULTS_BY_MEMORY = {20: (2048, 8), 60: (4096, 160), 160: (8192, 512), math.inf: (16384, 512)}
"""The default chunk size and largest graph size of a GPU with less memory than the key, in GiB."""
_parse_size = partial(parse_size, suffixes={"k": 10**3, "Ki": 2**10, "M": 10**6, "Mi": 2**20})


def _read_chunk_size(value: Any) -> dict[str, Any]:
    if value in ("-1", -1):
        return {"enable_chunked_prefill": False}
    return {"enable_chunked_prefill": True, "max_num_tokens": value}


_FLAG_ALIASES = {
    "tp": "tp-size",
    "tensor-parallel-size": "tp-size",
    "pipeline-parallel-size": "pp-size",
    "ep": "ep-size",
    "expert-parallel-size": "ep-size",
    "dp": "dp-size",
    "data-parallel-size": "dp-size",
    "attention-data-parallel-size": "attn-dp-size",
}
_FLAG_READERS = make_identity_readers("dtype", "quantization", "load_format") | {
    "max-running-requests": make_reader("max_batch_size"),
    "chunked-prefill-size": _read_chunk_size,
    "max-prefill-tokens": make_reader("max_num_tokens", _parse_size),
    "context-length": make_reader("max_seq_len", _parse_size),
    "disable-radix-cache": make_reader(PREFIX_CACHING, lambda off: negate_value(off or False)),
    "kv-cache-dtype": make_reader("kv_cache_config.dtype"),
    "page-size": make_reader("kv_cache_config.tokens_per_block"),
    "max-total-tokens": make_reader("kv_cache_config.max_tokens", _parse_size),
    "mem-fraction-static": make_reader("gpu_memory_utilization"),
    "disable-cuda-graph": make_reader(GRAPH_CONFIG, convert_graphs_disabled),
    "disable-decode-cuda-graph": make_reader(GRAPH_CONFIG, convert_graphs_disabled),
    "cuda-graph-backend-decode": make_graph_disable_reader("disabled"),
    "cuda-graph-config.decode.backend": make_graph_disable_reader("disabled"),
    "cuda-graph-bs": make_reader(GRAPH_SIZES, to_list),
    "cuda-graph-bs-decode": make_reader(GRAPH_SIZES, to_list),
    "cuda-graph-config.decode.bs": make_reader(GRAPH_SIZES),
    "cuda-graph-max-bs": make_reader(MAX_GRAPH_SIZE),
    "cuda-graph-max-bs-decode": make_reader(MAX_GRAPH_SIZE),
    "cuda-graph-config.decode.max-bs": make_reader(MAX_GRAPH_SIZE),
    "disable-cuda-graph-padding": make_reader(f"{GRAPH_CONFIG}.enable_padding", negate_value),
    "ep-size": make_reader("moe_expert_parallel_size"),
    "speculative-algorithm": make_reader(_SPECULATION_METHOD),
    # This count includes the token that the target model adds.
    "speculative-num-draft-tokens": make_reader(
        DRAFT_TOKENS, lambda count: count - 1 if type(count) is int else count
    ),
}


def count_replicas(inputs: PlanInputs) -> int:
    """Return the attention DP size. Planned limits are per rank; SGLang's flags are totals."""
    return inputs.recipe.tensor_parallel_size if inputs.options.enable_attention_dp else 1


def _adjust_flag_values(inputs: PlanInputs, flag_values: FlagValues) -> None:
    """Select the flag that sets the token budget, and divide the totals among the ranks."""
    chunking, total_names = flag_values.get("enable_chunked_prefill"), ["max_batch_size"]
    # The budget is chunked-prefill-size with chunking, and max-prefill-tokens without.
    if chunking and chunking.value:
        budget = validate_option("max_num_tokens", inputs.native_flags["chunked-prefill-size"])
        flag_values["max_num_tokens"] = FlagValue(chunking.field, "max_num_tokens", budget)
        total_names.append("max_num_tokens")
    elif not chunking and inputs.uses_chunked_prefill:
        flag_values.pop("max_num_tokens", None)
    for name in total_names:
        if (flag := flag_values.get(name)) and flag.value:
            flag_values[name] = flag._replace(value=max(1, flag.value // count_replicas(inputs)))


def _get_default_limits(inputs: PlanInputs, _accelerator: str | None) -> EngineLimits:
    is_speculative = inputs.options.speculative_config or _SPECULATION_METHOD in inputs.flag_values
    return EngineLimits(batch_size=48 if is_speculative else 2048, token_budget=2048)


def _compute_graph_sizes(max_size: int, uses_padding: bool) -> Iterable[int]:
    if uses_padding:
        return chain((1, 2, 4, 8, 12), range(16, 256, 8), range(256, max_size, 16))
    return range(1, max_size)


class _SglangMemoryModel(MemoryModel):
    """The flag is the fraction of the device for the weights and the KV cache."""

    def convert_fraction(self, plan: Plan, gpu: GpuSpec, rank: RankMemory | None) -> float | None:
        fraction = plan.utilization or plan.free_memory_fraction or 0
        maximum = _compute_max_fraction(plan, gpu)
        if rank and plan.utilization:
            pool_bytes = compute_pool_bytes(plan.utilization, gpu, rank)
            fraction = (rank.weight_bytes + pool_bytes) / gpu.memory_bytes
        elif rank:
            weights = rank.weight_bytes / gpu.memory_bytes
            fraction = weights + fraction * (maximum - weights)
        return round(min(fraction, maximum), 3) if rank or fraction > maximum else None

    def predict_utilization(
        self, plan: Plan, gpu: GpuSpec, rank: RankMemory, version: str | None
    ) -> float:
        fraction = convert_to_engine_fraction(plan, gpu, rank)
        fraction = fraction or plan.utilization or _compute_max_fraction(plan, gpu)
        return min(
            1, round(fraction + (rank.fixed_bytes - rank.weight_bytes) / gpu.memory_bytes, 3)
        )


def _compute_max_fraction(plan: Plan, gpu: GpuSpec) -> float:
    """Return SGLang's default: the device, less its reserve for activations and graphs."""
    limits, replica_count = plan.explicit_limits, count_replicas(plan)
    chunk_size, max_graph_size = next(
        row for limit_gib, row in _DEFAULTS_BY_MEMORY.items() if gpu.memory_bytes < limit_gib * GIB
    )
    tokens = limits.get("max_num_tokens", 0) * replica_count or chunk_size
    reserve_mib = 512 + 1.5 * max(tokens, 2048) + 128 * plan.recipe.num_gpus
    if plan.graphs:
        default_size = limits.get("max_batch_size", max_graph_size)
        size = plan.graphs.sizes[-1] if plan.graphs.is_explicit else default_size
        reserve_mib += 2 * size + _PREFILL_GRAPHS_MIB
        if replica_count > 1:
            reserve_mib += size * replica_count * (4.5 if size > 300 else 3)
    if gpu.memory_bytes > 60 * GIB:
        reserve_mib = max(reserve_mib, 10 * 1024)
    return max(0.001, 1 - reserve_mib * MIB / gpu.memory_bytes)


CAPABILITIES = EngineCapabilities(
    targets_gpus=True,
    memory_model=_SglangMemoryModel(),
    flag_aliases=_FLAG_ALIASES,
    flag_readers=_FLAG_READERS,
    adjust_flag_values=_adjust_flag_values,
    get_default_limits=_get_default_limits,
    # It rejects or truncates a request that nearly fills its context.
    compute_required_context=lambda lengths: max(
        lengths.max_sequence_length + 2, lengths.isl.max_length + 7
    ),
    max_graph_batch_size=512,  # Lower on a small GPU.
    compute_graph_sizes=_compute_graph_sizes,
)
