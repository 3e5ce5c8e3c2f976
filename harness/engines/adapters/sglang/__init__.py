"""SGLang. The flags for CUDA graphs and attention DP depend on its version."""

import json
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

from harness.engines.adapter import (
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
    parse_last_match,
)
from harness.engines.adapters.sglang.capabilities import CAPABILITIES, count_replicas
from harness.engines.translation import (
    Flags,
    NativeFlagRule,
    OptionRule,
    apply_rules,
    build_memory_rules,
    check_moe_tensor_parallel,
    check_world_size,
    describe_memory_conversion,
    format_server_arguments,
    parse_native_flags,
)
from harness.planning.plan import Plan
from harness.spec.recipe import Recipe
from harness.versions import is_older_version

_RESERVED_FLAGS = ("model", "model-path", "served-model-name", "grpc-mode")


def _build_rules(plan: Plan, target: LaunchTarget) -> Mapping[str, OptionRule]:
    is_before_1_0 = is_older_version(target.version, 1)
    sizes_flag = (
        "cuda-graph-bs" if is_older_version(target.version, 0, 5, 14) else "cuda-graph-bs-decode"
    )
    replica_count = count_replicas(plan)

    def translate_budget(tokens: int) -> Flags:
        chunk_size = -1 if plan.options.enable_chunked_prefill is False else tokens * replica_count
        return {"chunked-prefill-size": chunk_size, "max-prefill-tokens": tokens}

    return {
        "tensor_parallel_size": "tp-size",
        "pipeline_parallel_size": "pp-size",
        "moe_expert_parallel_size": "ep-size",
        "moe_tensor_parallel_size": partial(check_moe_tensor_parallel, plan),
        "enable_attention_dp": lambda _: (
            {"enable-dp-attention": True, "dp-size": replica_count}
            if is_before_1_0
            else {"attn-dp-size": replica_count}
        ),
        "max_batch_size": lambda size: {"max-running-requests": size * replica_count},
        "max_num_tokens": translate_budget,
        "max_seq_len": "context-length",
        "enable_chunked_prefill": lambda on: {} if on else {"chunked-prefill-size": -1},
        "dtype": "dtype",
        "quantization": "quantization",
        "load_format": "load-format",
        "revision": "revision",
        "trust_remote_code": "trust-remote-code",
        "stream_interval": "stream-interval",
        "disable_overlap_scheduler": "disable-overlap-schedule",
        "speculative_config": NativeFlagRule("speculative-algorithm"),
        "kv_cache_config.enable_block_reuse": lambda _: {"disable-radix-cache": False},
        "kv_cache_config.dtype": lambda dtype: {
            "kv-cache-dtype": "fp8_e4m3" if dtype == "fp8" else dtype
        },
        **build_memory_rules("mem-fraction-static", target, uses_total_memory=True),
        "kv_cache_config.max_tokens": "max-total-tokens",
        "kv_cache_config.tokens_per_block": "page-size",
        "cuda_graph_config": lambda _: (
            {"disable-cuda-graph": True}
            if is_before_1_0
            else {"disable-decode-cuda-graph": True, "disable-prefill-cuda-graph": True}
        ),
        "cuda_graph_config.batch_sizes": sizes_flag,
        "cuda_graph_config.enable_padding": lambda on: {"disable-cuda-graph-padding": not on},
    }


class SglangAdapter(EngineAdapter):
    name = model_owner = package_name = "sglang"
    default_command = ("sglang",)
    capabilities = CAPABILITIES
    install_hint = "Install it with `pip install sglang`, preferably in a separate environment."

    def query_version(self, run_command: CommandRunner) -> str | None:
        output = run_command("version")
        # The module, and early versions, have no such command and print their usage instead.
        first_versions = {"--attn-dp-size": "1.0", "--cuda-graph-bs-decode": "0.5.14"}
        inferred = next((first for flag, first in first_versions.items() if flag in output), "0.5")
        return parse_last_match(r"sglang version: (\S+)", output, str) or inferred

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        defaults = {
            "model-path": plan.recipe.scenario.model,
            "disable-radix-cache": True,
            "enable-cache-report": True,  # So that a cache hit shows in the usage.
            "enable-metrics": True,
        }
        native_flags = parse_native_flags(plan, _RESERVED_FLAGS)
        flags, notes = apply_rules(
            plan, target.accelerator, _build_rules(plan, target), native_flags
        )
        flags = defaults | flags
        # Under the old attention DP flag, dp-size divides the ranks instead of multiplying them.
        dp_flags = () if flags.get("enable-dp-attention") else ("dp-size",)
        check_world_size(plan, flags, ("tp-size", "pp-size", *dp_flags))
        if count_replicas(plan) > 1:
            notes.append(
                "The plan's limits are for each attention DP rank. --max-running-requests and "
                "--chunked-prefill-size are totals over all ranks."
            )
        notes += describe_memory_conversion(
            plan, target, "--mem-fraction-static", has_other_base=True
        )
        subcommand = () if target.command_prefix[-1] == "sglang.launch_server" else ("serve",)
        return LaunchConfig(
            self.name,
            (*target.command_prefix, *subcommand, *format_server_arguments(plan, flags)),
            plan.recipe.num_gpus,
            notes=tuple(notes),
        )

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        info = fetch_json(fetch, "/server_info") or fetch_json(fetch, "/get_server_info")
        is_cache_off = info.get("disable_radix_cache")
        pattern = r"Capture (?:cuda graph bs |target decode .* end\. bs=)(\[[\d, ]*\])"
        properties = drop_none_values(
            max_seq_len=info.get("context_length") or parse_last_match(r" context_len=(\d+)", log),
            max_batch_size=parse_last_match(r"max_running_requests=(\d+), context_len", log),
            kv_cache_tokens=info.get("max_total_num_tokens"),
            prefix_caching=None if is_cache_off is None else not is_cache_off,
            cuda_graph_batch_sizes=parse_last_match(pattern, log, json.loads),
        )
        return ReportedConfig(info.get("version"), properties)

    def build_cache_bypass_fields(self, recipe: Recipe) -> Mapping[str, Any]:
        return {"cache_salt": secrets.token_hex(16)}

    def configure_profiler(self, window: ProfileWindow) -> ProfilerConfig:
        body = {"output_dir": TRACE_DIRECTORY, "num_steps": window.step_count, "with_stack": False}
        if window.skipped_step_count:
            # Its start_step counts from the server's start. This records each phase separately.
            body |= {"profile_by_stage": True, "num_steps": window.step_count // 2}
        return ProfilerConfig(start_body=body)
