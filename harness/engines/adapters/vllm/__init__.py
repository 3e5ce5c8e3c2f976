"""vLLM, on CUDA, on the CPU and on Gaudi."""

import json
import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from harness.devices.machine import GIB
from harness.engines import gaudi
from harness.engines.adapter import (
    LOOPBACK_HOST,
    TRACE_DIRECTORY,
    BodyFetcher,
    CommandRunner,
    EngineAdapter,
    LaunchConfig,
    LaunchTarget,
    ProfilerConfig,
    ProfileWindow,
    ReportedConfig,
    drop_none_values,
    fetch_json,
    fetch_model_cards,
    parse_last_match,
)
from harness.engines.adapters.vllm.capabilities import (
    CAPABILITIES,
    convert_gaudi_fraction,
    generate_graph_sizes,
    get_gaudi_graph_fraction,
)
from harness.engines.translation import (
    Flags,
    NativeFlagRule,
    OptionRule,
    UnsupportedOptionError,
    apply_rules,
    build_always_on_rule,
    build_memory_rules,
    check_moe_tensor_parallel,
    check_world_size,
    describe_memory_conversion,
    format_server_arguments,
    parse_native_flags,
)
from harness.planning.effective_recipe import get_block_size
from harness.planning.engine_flags import parse_json_value
from harness.planning.plan import Plan
from harness.planning.step_model import get_rank_concurrency
from harness.spec.recipe import Recipe
from harness.spec.synonyms import FREE_FRACTION
from harness.versions import is_older_version

# By default, the CPU build takes 92% of the machine's memory.
CPU_KV_CACHE_BYTES = 4 * GIB

_RESERVED_FLAGS = ("uds", "grpc", "model", "served-model-name")
_DECODE_SIZES_KEY = "decode_cudagraph_capture_request_sizes"
_LOGGED_LIST_PATTERN = r"""['"]: ?(\[[\d, ]*\])"""
_STEP_PATTERN = r"execute_context_(?:(?P<decode>0\(0\)_generation_)?[1-9]).*"
"""A step without requests only removes the finished ones, and is not counted."""
_MAX_DEFAULT_GRAPH_TOKENS = 512
_PARALLEL_FLAGS = [
    f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "data", "prefill-context")
]


def _build_rules(plan: Plan, target: LaunchTarget) -> Mapping[str, OptionRule]:
    accelerator, tp_size = target.accelerator, plan.recipe.tensor_parallel_size
    block_tokens = get_block_size(plan.options.kv_cache_config.tokens_per_block, accelerator)

    def translate_expert_size(size: int) -> Flags:
        if size != tp_size:
            raise UnsupportedOptionError(f"it spreads experts over all {tp_size} ranks or none")
        return {"enable-expert-parallel": True}

    def translate_graph_sizes(sizes: list[int]) -> Flags:
        if is_older_version(target.version, 0, 34):
            return {"cudagraph-capture-sizes": _list_shared_graph_sizes(plan, sizes)}
        return {f"compilation-config.{_DECODE_SIZES_KEY}": sizes}

    return {
        # With attention DP each rank is a replica of the attention layers.
        "tensor_parallel_size": (
            "data-parallel-size" if plan.options.enable_attention_dp else "tensor-parallel-size"
        ),
        "enable_attention_dp": lambda _: {},
        "pipeline_parallel_size": "pipeline-parallel-size",
        "context_parallel_size": NativeFlagRule("prefill-context-parallel-size"),
        "moe_expert_parallel_size": translate_expert_size,
        "moe_tensor_parallel_size": partial(check_moe_tensor_parallel, plan),
        "max_batch_size": "max-num-seqs",
        "max_num_tokens": "max-num-batched-tokens",
        "max_seq_len": "max-model-len",
        "enable_chunked_prefill": "enable-chunked-prefill",
        "dtype": "dtype",
        "quantization": "quantization",
        "load_format": "load-format",
        "revision": "revision",
        "tokenizer_revision": "tokenizer-revision",
        "trust_remote_code": "trust-remote-code",
        "stream_interval": "stream-interval",
        "disable_overlap_scheduler": lambda off: {"async-scheduling": not off},
        "speculative_config": NativeFlagRule("speculative-config", ("spec-method", "spec-model")),
        "kv_cache_config.enable_block_reuse": "enable-prefix-caching",
        "kv_cache_config.dtype": lambda dtype: {
            "kv-cache-dtype": "fp8_inc" if (dtype, accelerator) == ("fp8", "hpu") else dtype
        },
        **build_memory_rules("gpu-memory-utilization", target, uses_total_memory=True),
        "kv_cache_config.max_tokens": lambda tokens: {
            # vLLM reserves one block.
            "num-gpu-blocks-override": math.ceil(tokens / block_tokens) + 1
        },
        "kv_cache_config.tokens_per_block": "block-size",
        "cuda_graph_config": lambda _: {"enforce-eager": True},
        "cuda_graph_config.batch_sizes": translate_graph_sizes,
        "cuda_graph_config.enable_padding": build_always_on_rule(
            "it always pads to the next graph size"
        ),
    }


def _list_shared_graph_sizes(plan: Plan, decode_sizes: list[int]) -> list[int]:
    """Return token counts for versions before 0.34, where prefill and decode share one list.

    The default sizes above `decode_sizes` are kept for prefill, unless decode steps would use them.
    """
    sizes = [size * plan.tokens_per_request for size in decode_sizes]
    stream_count = get_rank_concurrency(plan.recipe) or plan.max_batch_size
    if decode_sizes[-1] < min(stream_count, plan.max_batch_size):
        return sizes
    batch_tokens = plan.max_batch_size * plan.tokens_per_request
    max_size = min(2 * batch_tokens, _MAX_DEFAULT_GRAPH_TOKENS, plan.max_num_tokens)
    # vLLM's series has no size between its multiples of 8.
    return sizes + [
        size for size in generate_graph_sizes(max_size - max_size % 8) if size > sizes[-1]
    ]


def _merge_compilation_config(flags: Flags) -> Flags:
    """vLLM drops a whole `compilation-config` object that a dotted flag accompanies."""
    dotted_flag = f"compilation-config.{_DECODE_SIZES_KEY}"
    config = parse_json_value(flags.get("compilation-config"))
    if not (isinstance(config, dict) and flags.get(dotted_flag)):
        return flags
    merged_config = config | {_DECODE_SIZES_KEY: flags[dotted_flag]}
    return flags | {"compilation-config": merged_config, dotted_flag: None}


def _describe_memory_flag(plan: Plan, target: LaunchTarget) -> list[str]:
    flag, free_fraction = "--gpu-memory-utilization", plan.free_memory_fraction
    if target.accelerator != "hpu":
        return describe_memory_conversion(plan, target, flag, has_other_base=bool(free_fraction))
    reserve, fraction = get_gaudi_graph_fraction(plan), target.memory_fraction
    if not (reserve and fraction) or FREE_FRACTION in plan.flag_values:
        return []
    return [
        f"{FREE_FRACTION} {free_fraction:g} is passed as {flag} {fraction:g}, of which vllm-gaudi "
        f"reserves {reserve:.0%} for graphs. The KV cache gets "
        f"{fraction * (1 - reserve):.2f} of the free memory."
    ]


class VllmAdapter(EngineAdapter):
    name = model_owner = package_name = "vllm"
    default_command = ("vllm",)
    capabilities = CAPABILITIES
    install_hint = "Install it with `pip install vllm`, preferably in a separate environment."

    def needs_version(self, plan: Plan, accelerator: str | None) -> bool:
        return bool(plan.graphs and plan.graphs.is_explicit)

    def query_version(self, run_command: CommandRunner) -> str | None:
        # If the version is unknown, use the flags that every version accepts.
        return parse_last_match(r"(?m)^(\d+\.\d+\S*)$", run_command("--version"), str) or "unknown"

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        if target.accelerator == "hpu" and plan.free_memory_fraction:
            target = replace(target, memory_fraction=convert_gaudi_fraction(plan))
        defaults: Flags = {
            "enable-prefix-caching": False,
            "enable-prompt-tokens-details": True,  # So that a cache hit shows in the usage.
        }
        native_flags = parse_native_flags(plan, _RESERVED_FLAGS)
        flags, notes = apply_rules(
            plan, target.accelerator, _build_rules(plan, target), native_flags
        )
        flags = _merge_compilation_config(defaults | flags)
        check_world_size(plan, flags, _PARALLEL_FLAGS)
        notes += _describe_memory_flag(plan, target)
        env = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": LOOPBACK_HOST,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        files: Mapping[str, str] = {}
        if target.accelerator is None and "gpu-memory-utilization" not in flags:
            flags.setdefault("kv-cache-memory-bytes", CPU_KV_CACHE_BYTES)
        if plan.buckets and target.accelerator == "hpu":
            overrides = gaudi.build_bucket_overrides(plan, plan.buckets)
            # The buckets are valid only for the planned limits, so null does not remove those.
            flags |= overrides.flags | drop_none_values(**native_flags)
            env, files = env | overrides.env, overrides.files
        arguments = ("serve", plan.recipe.scenario.model, *format_server_arguments(plan, flags))
        command = (*target.command_prefix, *arguments)
        return LaunchConfig(self.name, command, plan.recipe.num_gpus, env, files, tuple(notes))

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        metrics = fetch("/metrics") or ""
        tokens = parse_last_match(r'kv_cache_size_tokens="(\d+)"', metrics) or parse_last_match(
            r"KV cache size: ([\d,]+) tokens", log, lambda text: int(text.replace(",", ""))
        )
        sizes = parse_last_match(
            _DECODE_SIZES_KEY + _LOGGED_LIST_PATTERN, log, json.loads
        ) or parse_last_match("cudagraph_capture_sizes" + _LOGGED_LIST_PATTERN, log, json.loads)
        cards, cache_pattern = fetch_model_cards(fetch), r'enable_prefix_caching="(\w+)"'
        properties = drop_none_values(
            max_seq_len=cards[0].get("max_model_len") if cards else None,
            max_num_tokens=parse_last_match(r"is enabled with max_num_batched_tokens=(\d+)", log),
            kv_cache_tokens=tokens,
            prefix_caching=parse_last_match(cache_pattern, metrics, "True".__eq__),
            device=parse_last_match(r" device_config=(\w+)", log, str),
            dtype=parse_last_match(r" dtype=torch\.(\w+)", log, str),
            cuda_graph_batch_sizes=sizes if "device_config=cuda" in log else None,
        )
        warmup_pattern = r"(?:Graph capturing|Warmup) finished in (\d+) secs"
        return ReportedConfig(
            fetch_json(fetch, "/version").get("version"),
            properties | gaudi.parse_logged_buckets(log),
            drop_none_values(shape_warmup_s=parse_last_match(warmup_pattern, log, float)),
        )

    def build_cache_bypass_fields(self, recipe: Recipe) -> Mapping[str, Any]:
        return {"cache_salt": secrets.token_hex(16)}

    def find_log_errors(self, log: str) -> list[str]:
        return gaudi.find_bucket_misses(log)

    def configure_profiler(self, window: ProfileWindow) -> ProfilerConfig:
        options = {
            "profiler": "torch",
            "torch_profiler_dir": TRACE_DIRECTORY,
            "torch_profiler_with_stack": "false",
            "torch_profiler_dump_cuda_time_total": "false",
            "ignore_frontend": "true",
            "delay_iterations": window.skipped_step_count,
            "max_iterations": window.step_count,
        }
        arguments = tuple(f"--profiler-config.{name}={value}" for name, value in options.items())
        return ProfilerConfig(_STEP_PATTERN, arguments)
