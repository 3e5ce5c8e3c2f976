"""`transformers serve`, with continuous batching."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from harness.engines.adapter import (
    BodyFetcher,
    CommandRunner,
    EngineAdapter,
    LaunchConfig,
    LaunchTarget,
    ReportedConfig,
    parse_last_match,
)
from harness.engines.endpoint import ApiDialect
from harness.engines.translation import (
    Flags,
    OptionRule,
    UnsupportedOptionError,
    apply_rules,
    build_always_on_rule,
    build_choice_rule,
    build_memory_rules,
    describe_memory_conversion,
    format_server_arguments,
    parse_native_flags,
)
from harness.errors import InputError
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.engine_flags import make_identity_readers, make_reader
from harness.planning.plan import Plan
from harness.sizing.memory_fractions import MemoryModel
from harness.spec.synonyms import FREE_FRACTION, GRAPH_CONFIG, convert_graphs_disabled
from harness.versions import is_older_version

_QUANTIZATIONS = {name: name for name in ("bnb-4bit", "bnb-8bit")}
_DEFAULT_BLOCK_TOKENS = 256
# The scheduler admits no new prompt once less than 15% of the blocks are free.
_BLOCK_COUNT_FACTOR = 1.25
_FLAG_READERS = make_identity_readers("dtype", "quantization") | {
    "cb-max-batch-tokens": make_reader("max_num_tokens"),
    "max-model-len": make_reader("max_seq_len"),
    "cb-block-size": make_reader("kv_cache_config.tokens_per_block"),
    "cb-max-memory-percent": make_reader(FREE_FRACTION),
    "cb-use-cuda-graph": make_reader(GRAPH_CONFIG, lambda on: convert_graphs_disabled(on is False)),
}


def _build_rules(block_tokens: int, target: LaunchTarget) -> Mapping[str, OptionRule]:
    def translate_context(tokens: int) -> Flags:
        if is_older_version(target.version, 5, 27):
            raise UnsupportedOptionError("it needs version 5.27 or later")
        return {"max-model-len": tokens}

    return {
        "max_num_tokens": "cb-max-batch-tokens",
        "max_seq_len": translate_context,
        "enable_chunked_prefill": build_always_on_rule("it always splits a prompt into batches"),
        "dtype": "dtype",
        "quantization": build_choice_rule("quantization", _QUANTIZATIONS),
        "trust_remote_code": "trust-remote-code",
        "kv_cache_config.enable_block_reuse": lambda _: {},
        **build_memory_rules("cb-max-memory-percent", target, uses_total_memory=False),
        "kv_cache_config.max_tokens": lambda tokens: {
            "cb-block-size": block_tokens,
            "cb-num-blocks": math.ceil(tokens / block_tokens),
        },
        "kv_cache_config.tokens_per_block": "cb-block-size",
        "cuda_graph_config": lambda _: {"cb-use-cuda-graph": False},
    }


class TransformersAdapter(EngineAdapter):
    name = package_name = "transformers"
    default_command = ("transformers",)
    capabilities = EngineCapabilities(
        accepts_token_ids=False,
        memory_model=MemoryModel(),
        flag_readers=_FLAG_READERS,
        supports_negated_flags=True,
        get_default_limits=lambda *_: EngineLimits(token_budget=2048),
    )
    install_hint = "Install it with `pip install 'transformers[serving]'`."
    # It rejects token ids and `ignore_eos`; no token has the id -1.
    dialect = ApiDialect(
        request_fields={"generation_config": '{"eos_token_id": -1}'},
        metrics_path=None,
    )

    def matches_server(self, model_cards: Sequence[Mapping[str, Any]], fetch: BodyFetcher) -> bool:
        # Its `owned_by` is the model's publisher, so identify it by a route that only it has.
        return '"/load_model"' in (fetch("/openapi.json") or "")

    def query_version(self, run_command: CommandRunner) -> str | None:
        version: str | None = parse_last_match(r"(?m)^(\d+\.\d+\S*)$", run_command("version"), str)
        return version

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        recipe, cache = plan.recipe, plan.options.kv_cache_config
        block_tokens = cache.tokens_per_block or _DEFAULT_BLOCK_TOKENS
        defaults = {"continuous-batching": True, "device": target.accelerator or "cpu"}
        native_flags, rules = parse_native_flags(plan), _build_rules(block_tokens, target)
        flags, notes = apply_rules(plan, target.accelerator, rules, native_flags)
        flags = defaults | flags
        notes += describe_memory_conversion(plan, target, "--cb-max-memory-percent")
        forces_caching = flags.get("continuous-batching") and not cache.enable_block_reuse
        if forces_caching and recipe.benchmark.shared_prefix:
            raise InputError(
                "benchmark.shared_prefix: transformers cannot turn its prefix cache off, so it "
                "would skip the shared tokens. Set kv_cache_config.enable_block_reuse: true.",
                "benchmark.shared_prefix",
            )
        if target.accelerator is None and "cb-max-memory-percent" not in flags:
            # By default, the cache takes 60% of the machine's memory.
            flags["cb-block-size"] = block_tokens
            # It has no batch limit, so every concurrent request needs blocks.
            request_count = max(recipe.concurrency or 0, plan.max_batch_size)
            block_count = request_count * math.ceil(plan.max_seq_len / block_tokens)
            flags.setdefault("cb-num-blocks", math.ceil(block_count * _BLOCK_COUNT_FACTOR) + 1)
        arguments = ("serve", recipe.scenario.model, *format_server_arguments(plan, flags))
        command = (*target.command_prefix, *arguments)
        return LaunchConfig(self.name, command, recipe.num_gpus, notes=tuple(notes))

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        return ReportedConfig(properties={"prefix_caching": True})
