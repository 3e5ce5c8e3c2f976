"""vLLM's flags, default limits, graph sizes and memory model, as planning and sizing need them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from harness.devices.inventory import infer_device_kind
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.engine_flags import (
    DRAFT_TOKENS,
    PlanInputs,
    make_graph_disable_reader,
    make_identity_readers,
    make_reader,
    parse_default_true,
    resolve_synonym,
    to_list,
)
from harness.planning.graphs import truncate_sizes
from harness.planning.plan import Plan
from harness.sizing.gpus import GpuSpec
from harness.sizing.memory import (
    MAX_SAFE_UTILIZATION,
    RankMemory,
    get_vllm_utilization,
    is_vllm_budgeting_graphs,
)
from harness.sizing.memory_fractions import (
    MemoryModel,
    compute_utilization,
    convert_to_engine_fraction,
)
from harness.spec.synonyms import GRAPH_SIZES, MAX_GRAPH_SIZE, PREFIX_CACHING, SYNONYMS, parse_size
from harness.spec.vllm_names import FLAG_ALIASES

_GAUDI_GRAPH_FRACTION = 0.1
_GRAPH_READERS = {
    "cudagraph-capture-sizes": make_reader("cudagraph_capture_sizes", to_list),
    "max-cudagraph-capture-size": make_reader("max_cudagraph_capture_size"),
}
_FLAG_READERS = {
    **{
        name.replace("_", "-"): make_reader(option, convert) if convert else make_reader(name)
        for name, (option, convert) in SYNONYMS.items()
        if name != "data_parallel_size"  # check_world_size() validates the parallel sizes.
    },
    **make_identity_readers("dtype", "quantization", "load_format", "enable_chunked_prefill"),
    **_GRAPH_READERS,
    **{f"compilation-config.{flag}": reader for flag, reader in _GRAPH_READERS.items()},
    "max-model-len": make_reader(
        "max_seq_len", lambda size: None if size in ("auto", "-1", -1) else parse_size(size)
    ),
    "enable-prefix-caching": make_reader(PREFIX_CACHING, parse_default_true),
    "compilation-config.decode-cudagraph-capture-request-sizes": make_reader(GRAPH_SIZES),
    "compilation-config.max-decode-cudagraph-capture-requests": make_reader(MAX_GRAPH_SIZE),
    "compilation-config.cudagraph-mode": make_graph_disable_reader("NONE", "none", 0),
    "optimization-level": make_graph_disable_reader(0, "0"),
    "speculative-config.num-speculative-tokens": make_reader(DRAFT_TOKENS),
    "spec-tokens": make_reader(DRAFT_TOKENS),
}


def is_vllm_speculation(config: Mapping[str, Any] | None) -> bool:
    """Return whether a `speculative_config` has vLLM's keys instead of TensorRT-LLM's."""
    return any(key in (config or {}) for key in ("method", "num_speculative_tokens"))


def _select_passthrough_options(inputs: PlanInputs) -> list[str]:
    """Return the options whose conversion would lose information, unless a flag sets them."""
    synonyms = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "num_gpu_blocks_override")
    names = [name for name in synonyms if resolve_synonym(name) not in inputs.flag_values]
    has_speculation_flag = any(flag.startswith("spec") for flag in inputs.native_flags)
    if is_vllm_speculation(inputs.options.speculative_config) and not has_speculation_flag:
        names.append("speculative_config")
    return names


def generate_graph_sizes(max_size: int) -> tuple[int, ...]:
    return truncate_sizes(chain((1, 2, 4), range(8, 256, 8), range(256, max_size, 16)), max_size)


class _VllmMemoryModel(MemoryModel):
    """The flag is a fraction of the device; on Gaudi, of the free memory, graphs included."""

    def convert_fraction(self, plan: Plan, gpu: GpuSpec, rank: RankMemory | None) -> float | None:
        fraction = plan.free_memory_fraction
        if plan.utilization or not (fraction and rank) or infer_device_kind(gpu.name) == "hpu":
            return None
        weights = rank.weight_bytes / gpu.memory_bytes
        return _limit_utilization(round(weights + fraction * (1 - weights), 2), fraction)

    def predict_utilization(
        self, plan: Plan, gpu: GpuSpec, rank: RankMemory, version: str | None
    ) -> float:
        if infer_device_kind(gpu.name) != "hpu":
            fraction = convert_to_engine_fraction(plan, gpu, rank)
            return plan.utilization or fraction or get_vllm_utilization(version)
        fraction = plan.utilization or convert_gaudi_fraction(plan)
        fraction = fraction or get_vllm_utilization(version, on_gaudi=True)
        return compute_utilization(fraction * (1 - get_gaudi_graph_fraction(plan)), gpu, rank)

    def is_budgeting_graphs(self, gpu: GpuSpec, version: str | None) -> bool:
        return infer_device_kind(gpu.name) != "hpu" and is_vllm_budgeting_graphs(version)


def convert_gaudi_fraction(plan: Plan) -> float | None:
    """Return the flag value that leaves `plan.free_memory_fraction` after the graph reserve."""
    if not (fraction := plan.free_memory_fraction):
        return None
    return _limit_utilization(round(fraction / (1 - get_gaudi_graph_fraction(plan)), 3), fraction)


def get_gaudi_graph_fraction(plan: Plan) -> float:
    if plan.options.cuda_graph_config is None:
        return 0
    try:
        fraction = float(plan.recipe.env.get("VLLM_GRAPH_RESERVED_MEM", _GAUDI_GRAPH_FRACTION))
    except ValueError:
        return _GAUDI_GRAPH_FRACTION
    return fraction if 0 <= fraction < 1 else _GAUDI_GRAPH_FRACTION


def _limit_utilization(required: float, configured: float) -> float:
    """Graphs and warm-up need memory beyond the fraction, so only the user may exceed the limit."""
    return max(configured, min(required, MAX_SAFE_UTILIZATION))


CAPABILITIES = EngineCapabilities(
    targets_gpus=True,
    supports_gaudi=True,
    memory_model=_VllmMemoryModel(requires_full_context_cache=True),
    flag_aliases=FLAG_ALIASES,
    flag_readers=_FLAG_READERS,
    supports_negated_flags=True,
    select_passthrough_options=_select_passthrough_options,
    get_default_limits=lambda _, accelerator: EngineLimits(256 if accelerator else 128, 2048),
    mixes_prefill_and_decode=True,
    budget_bounds_limits=True,
    graph_padding="always",
    max_graph_batch_size=512,
    compute_graph_sizes=lambda max_size, _: generate_graph_sizes(max_size),
    reports_prefill_graph_sizes=True,  # Before version 0.34.
)
