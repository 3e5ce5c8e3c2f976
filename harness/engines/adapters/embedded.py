"""The embedded engine: recipebench's small torch server, in `harness.embedded`."""

import json
import sys
from collections.abc import Mapping

from harness.devices.machine import GIB
from harness.engines.adapter import (
    DIRECTORY_PLACEHOLDER,
    PORT_PLACEHOLDER,
    TRACE_DIRECTORY,
    BodyFetcher,
    EngineAdapter,
    LaunchConfig,
    LaunchTarget,
    ProfilerConfig,
    ProfileWindow,
    ReportedConfig,
    fetch_json,
)
from harness.engines.translation import (
    Flags,
    OptionRule,
    apply_rules,
    build_choice_rule,
    build_memory_rules,
    build_unsupported_rule,
    describe_memory_conversion,
)
from harness.errors import InputError, format_suggestions
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.plan import LIMIT_NAMES, Plan
from harness.sizing.memory_fractions import MemoryModel

_DTYPES = {name: name for name in ("bfloat16", "float16", "float32")}
_MAX_THREADS = 1024
# Huge pages, because every step reads all the weights. Fixed thresholds, because glibc otherwise
# adapts them to earlier allocations, and a case's page faults would depend on earlier cases.
_CPU_ENV = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


def _build_rules(target: LaunchTarget) -> Mapping[str, OptionRule]:
    reject_fraction = build_unsupported_rule("there is no GPU")
    memory_rules = build_memory_rules("kv_memory_fraction", target, uses_total_memory=False)
    return {
        **{limit: limit for limit in LIMIT_NAMES},
        **(memory_rules if target.accelerator else dict.fromkeys(memory_rules, reject_fraction)),
        "dtype": build_choice_rule("dtype", _DTYPES | {"half": "float16", "float": "float32"}),
        "load_format": build_choice_rule("load_format", {"dummy": "dummy", "safetensors": "auto"}),
        "enable_chunked_prefill": "chunked_prefill",
        "stream_interval": "stream_interval",
        "kv_cache_config.max_tokens": "kv_max_tokens",
        "cuda_graph_config": lambda _: {},
        "cuda_graph_config.batch_sizes": "graph_sizes",
        "cuda_graph_config.enable_padding": "graph_padding",
    }


class EmbeddedAdapter(EngineAdapter):
    name = "embedded"
    model_owner = "recipebench"
    default_command = (sys.executable, "-m", "harness.embedded")
    capabilities = EngineCapabilities(
        memory_model=MemoryModel(
            requires_full_context_cache=True,
            limits_cache_to_batch=True,
            cpu_process_bytes=round(0.37 * GIB),  # Python, torch and the server.
        ),
        get_default_limits=lambda *_: EngineLimits(),  # It has none, so all are planned.
        mixes_prefill_and_decode=True,
        pads_to_planned_shapes=True,
    )
    install_hint = "It is part of recipebench: install the package again."

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        if target.accelerator == "hpu":
            raise InputError("The embedded engine does not run on Gaudi. Pass --engine vllm.")
        on_gpu = target.accelerator == "cuda"
        config = {limit: getattr(plan, limit) for limit in LIMIT_NAMES} | {
            "model": plan.recipe.scenario.model,
            "device": "cuda" if on_gpu else "cpu",
            "prompt_buckets": plan.buckets.prompt if plan.buckets else (),
            "decode_buckets": plan.buckets.decode if plan.buckets else (),
        }
        rules, native_flags = _build_rules(target), _validate_engine_options(plan)
        default_rule = build_unsupported_rule("it has no such setting")
        options, notes = apply_rules(plan, target.accelerator, rules, native_flags, default_rule)
        notes += describe_memory_conversion(plan, target, "kv_memory_fraction")
        if plan.buckets and plan.options.dump_configured().get("cuda_graph_config"):
            notes.append("cuda_graph_config's sizes are not applied: decode buckets replace them.")
        config_path = f"{DIRECTORY_PLACEHOLDER}/engine.json"
        return LaunchConfig(
            self.name,
            (*target.command_prefix, "--port", PORT_PLACEHOLDER, "--config", config_path),
            plan.recipe.num_gpus,
            env={} if on_gpu else _CPU_ENV,
            files={"engine.json": json.dumps(config | options, sort_keys=True)},
            notes=tuple(notes),
        )

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        properties = fetch_json(fetch, "/facts")
        metrics = {name: properties.pop(name) for name in ["shape_warmup_s"] if name in properties}
        return ReportedConfig(fetch_json(fetch, "/version").get("version"), properties, metrics)

    def configure_profiler(self, window: ProfileWindow) -> ProfilerConfig:
        body = {"start_step": window.skipped_step_count, "num_steps": window.step_count}
        return ProfilerConfig(arguments=("--trace-directory", TRACE_DIRECTORY), start_body=body)


def _validate_engine_options(plan: Plan) -> Flags:
    options = plan.recipe.engine_options.get("embedded", {})
    for name, value in options.items():
        field = f"engine_options.embedded.{name}"
        if name != "threads":
            hint = format_suggestions(name, ["threads"]) or " The only one is threads."
            raise InputError(f"{field}: unknown key.{hint}", field)
        if type(value) is not int or not 1 <= value <= _MAX_THREADS:
            raise InputError(
                f"{field}: {value!r} should be an integer, 1 to {_MAX_THREADS}.", field
            )
    return options
