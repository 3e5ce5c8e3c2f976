"""TensorRT-LLM. `llm_api_options` use its names, so they are all written to its options file."""

from collections.abc import Mapping
from typing import Any

import yaml

from harness.engines.adapter import (
    DIRECTORY_PLACEHOLDER,
    TRACE_DIRECTORY,
    BodyFetcher,
    EngineAdapter,
    LaunchConfig,
    LaunchTarget,
    ProfilerConfig,
    ProfileWindow,
    ReportedConfig,
    drop_none_values,
    fetch_json,
    parse_last_match,
)
from harness.engines.adapters.vllm.capabilities import is_vllm_speculation
from harness.engines.endpoint import ApiDialect
from harness.engines.translation import (
    UNCONVERTED_UTILIZATION_REASON,
    check_world_size,
    describe_memory_conversion,
    format_server_arguments,
    parse_native_flags,
)
from harness.errors import InputError
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.engine_flags import (
    DRAFT_TOKENS,
    make_graph_disable_reader,
    make_identity_readers,
    make_reader,
)
from harness.planning.graphs import generate_standard_sizes
from harness.planning.plan import Plan
from harness.sizing.memory_fractions import MemoryModel
from harness.spec.options import EngineOptions
from harness.spec.synonyms import FREE_FRACTION, GRAPH_SIZES, MAX_GRAPH_SIZE, PREFIX_CACHING

_OPTIONS_FILE = "llm_api_options.yaml"
_RESERVED_FLAGS = ("grpc", "model", "config", "extra-llm-api-options")
# Keys of the options file, and flags of trtllm-serve.
_FLAG_READERS = {
    **make_identity_readers("max_batch_size", "max_num_tokens", "max_seq_len", "dtype"),
    **make_identity_readers("enable_chunked_prefill", "load_format", "moe_expert_parallel_size"),
    **make_identity_readers(PREFIX_CACHING, FREE_FRACTION, DRAFT_TOKENS),
    **make_identity_readers("kv_cache_config.dtype", "kv_cache_config.max_tokens"),
    **make_identity_readers(GRAPH_SIZES, MAX_GRAPH_SIZE, "cuda_graph_config.enable_padding"),
    "cuda-graph-config": make_graph_disable_reader(None),
    "free-gpu-memory-fraction": make_reader(FREE_FRACTION),
    "kv-cache-free-gpu-memory-fraction": make_reader(FREE_FRACTION),
    "kv-cache-dtype": make_reader("kv_cache_config.dtype"),
    "ep-size": make_reader("moe_expert_parallel_size"),
    "speculative-config.num-nextn-predict-layers": make_reader(DRAFT_TOKENS),
}
_PARALLEL_OPTIONS = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cp_size": "context_parallel_size",
}


def _merge_options(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return dict(base) | {
        key: _merge_options(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in overrides.items()
    }


def _build_options(plan: Plan, target: LaunchTarget) -> dict[str, Any]:
    recipe = plan.recipe
    options = {
        key: value
        for key, value in plan.options.dump_configured().items()
        # In EngineOptions' fields, null selects the engine's default. TensorRT-LLM rejects null.
        if value is not None or key not in EngineOptions.model_fields
    }
    if "quantization" in options:
        raise InputError(
            f"llm_api_options.quantization is {options['quantization']}, but trtllm takes the "
            "precision from the checkpoint. Remove it, and name a quantized scenario.model.",
            "llm_api_options.quantization",
        )
    if is_vllm_speculation(options.get("speculative_config")):
        raise InputError(
            "llm_api_options.speculative_config has vLLM's keys, which trtllm rejects. Move it "
            "under engine_options.vllm, and set decoding_type and max_draft_len here.",
            "llm_api_options.speculative_config",
        )
    options["tensor_parallel_size"] = recipe.tensor_parallel_size
    options |= plan.explicit_limits

    options.pop("gpu_memory_utilization", None)
    cache = {"enable_block_reuse": False} | options.get("kv_cache_config", {})
    if cache.get("dtype") == "fp8_e4m3":  # vLLM's name for the same format.
        cache["dtype"] = "fp8"
    cache |= drop_none_values(free_gpu_memory_fraction=target.memory_fraction)
    options["kv_cache_config"] = cache

    graphs = options.pop("cuda_graph_config", {})
    graphs = {key: value for key, value in graphs.items() if key not in ("strategy", "max_count")}
    if plan.graphs is None:
        options["cuda_graph_config"] = None
    elif plan.graphs.is_explicit:
        # Older versions reject max_batch_size with batch_sizes other than the ones they generate.
        graphs.pop("max_batch_size", None)
        sizes = {"batch_sizes": list(plan.graphs.sizes), "enable_padding": plan.graphs.uses_padding}
        options["cuda_graph_config"] = graphs | sizes
    elif graphs:
        options["cuda_graph_config"] = graphs
    return options


class TrtllmAdapter(EngineAdapter):
    name = "trtllm"
    model_owner = "tensorrt_llm"
    default_command = ("trtllm-serve",)
    capabilities = EngineCapabilities(
        targets_gpus=True,
        memory_model=MemoryModel(limits_cache_to_batch=True),
        flag_readers=_FLAG_READERS,
        get_default_limits=lambda *_: EngineLimits(batch_size=2048, token_budget=8192),
        chunks_prompts_by_default=False,
        mixes_prefill_and_decode=True,
        limits_each_pipeline_stage=True,
        graph_padding="default_off",
        max_graph_batch_size=128,
        compute_graph_sizes=generate_standard_sizes,
    )
    install_hint = "Use NVIDIA's TensorRT-LLM container, or `pip install tensorrt_llm`."
    # This route needs return_perf_metrics, and its gauges enable_iter_perf_stats. Both add host
    # work to every step, so they stay off unless the recipe sets them.
    dialect = ApiDialect(metrics_path="/prometheus/metrics")

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        # A key with leading dashes is a flag of trtllm-serve; any other belongs in the file.
        entries = plan.recipe.engine_options.get("trtllm", {}).items()
        parse_native_flags(plan, _RESERVED_FLAGS)  # Only for validation.
        file_options = {key: value for key, value in entries if not key.startswith("-")}
        options = _merge_options(_build_options(plan, target), file_options)
        flags = {key.lstrip("-"): value for key, value in entries if key.startswith("-")}
        sizes = {_PARALLEL_OPTIONS.get(name, name): value for name, value in flags.items()}
        check_world_size(plan, options | sizes, list(_PARALLEL_OPTIONS.values()))
        flags = {
            "backend": options.pop("backend", None),
            **flags,
            "extra_llm_api_options": f"{DIRECTORY_PLACEHOLDER}/{_OPTIONS_FILE}",
        }
        notes = describe_memory_conversion(plan, target, "free_gpu_memory_fraction")
        if plan.utilization and not target.memory_fraction:
            reason = UNCONVERTED_UTILIZATION_REASON
            notes.append(f"gpu_memory_utilization is not applied on trtllm: {reason}.")
        arguments = (plan.recipe.scenario.model, *format_server_arguments(plan, flags))
        return LaunchConfig(
            self.name,
            (*target.command_prefix, *arguments),
            plan.recipe.num_gpus,
            {"TRTLLM_NO_USAGE_STATS": "1"},
            {_OPTIONS_FILE: yaml.safe_dump(options)},
            tuple(notes),
        )

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        # The cache is allocated twice: once to measure the free memory, then at its final size.
        properties = drop_none_values(
            kv_cache_tokens=parse_last_match(r"for max tokens in paged KV cache \((\d+)\)", log),
            max_seq_len=parse_last_match(r"max_seq_len=(\d+), max_num_requests=", log),
            max_num_tokens=parse_last_match(r"max_num_requests=\d+, max_num_tokens=(\d+)", log),
        )
        return ReportedConfig(fetch_json(fetch, "/version").get("version"), properties)

    def configure_profiler(self, window: ProfileWindow) -> ProfilerConfig:
        steps = {"start_step": window.skipped_step_count, "num_steps": window.step_count}
        return ProfilerConfig(start_body={"output_dir": TRACE_DIRECTORY, **steps})
