"""llama.cpp's server. A safetensors model is converted to GGUF once, at its original precision."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.engines.adapter import (
    BodyFetcher,
    EngineAdapter,
    LaunchConfig,
    LaunchTarget,
    ReportedConfig,
    drop_none_values,
    fetch_json,
    fetch_model_cards,
)
from harness.engines.endpoint import ApiDialect
from harness.engines.translation import (
    Flags,
    NativeFlagRule,
    OptionRule,
    UnsupportedOptionError,
    apply_rules,
    build_always_on_rule,
    build_choice_rule,
    format_server_arguments,
    parse_native_flags,
)
from harness.errors import InputError
from harness.models import gguf_cache
from harness.models.references import get_model_reference
from harness.planning.capabilities import EngineCapabilities, EngineLimits
from harness.planning.engine_flags import DRAFT_TOKENS, PlanInputs, make_reader, parse_default_true
from harness.planning.limits import choose_default_batch_size
from harness.planning.plan import Plan
from harness.spec.recipe import Recipe
from harness.spec.synonyms import PREFIX_CACHING

_MODEL_SOURCE_FLAGS = ("model", "hf-repo", "model-url", "docker-repo")
_FLOAT_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_KV_TYPES = _FLOAT_TYPES | {
    name: name for name in ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
}

_RESERVED_FLAGS = ("alias", "api-prefix", "reuse-port")
# YAML reads `on` and `off` as booleans, and these flags require the strings.
_ON_OFF_FLAGS = ("flash-attn", "fit", "reasoning", "log-colors")
_FLAG_ALIASES = {
    "m": "model",
    "hf": "hf-repo",
    "hfr": "hf-repo",
    "hff": "hf-file",
    "a": "alias",
    "c": "ctx-size",
    "np": "parallel",
    "b": "batch-size",
    "ub": "ubatch-size",
    "t": "threads",
    "tb": "threads-batch",
    "fa": "flash-attn",
    "ngl": "n-gpu-layers",
    "gpu-layers": "n-gpu-layers",
    "dev": "device",
    "sm": "split-mode",
    "ts": "tensor-split",
    "ctk": "cache-type-k",
    "ctv": "cache-type-v",
    "cram": "cache-ram",
    "kvu": "kv-unified",
    "no-kvu": "no-kv-unified",
}
_FLAG_READERS = {
    "parallel": make_reader("max_batch_size"),
    "batch-size": make_reader("max_num_tokens"),
    "ctx-size": make_reader("max_seq_len", lambda tokens: tokens or None),
    "cache-prompt": make_reader(PREFIX_CACHING, parse_default_true),
    "spec-draft-n-max": make_reader(DRAFT_TOKENS),
}


def _divide_context(inputs: PlanInputs, options: dict[str, Any]) -> None:
    """Divide the flag `ctx-size` equally among the slots, unless the KV cache is unified."""
    is_unified = inputs.native_flags.get("kv-unified", options.get("kv_cache_config.max_tokens"))
    if "max_seq_len" in inputs.flag_values and options.get("max_seq_len") and not is_unified:
        slot_count = options.get("max_batch_size") or choose_default_batch_size(inputs)
        options["max_batch_size"] = slot_count
        options["max_seq_len"] = max(1, options["max_seq_len"] // slot_count)


def _get_gguf_flags(plan: Plan) -> Flags:
    """Return the flags by which the recipe names a GGUF file; empty if it names none."""
    model = plan.recipe.scenario.model
    flags = parse_native_flags(plan, _RESERVED_FLAGS)
    flags = {name: value for name, value in flags.items() if name in _MODEL_SOURCE_FLAGS and value}
    flags = flags or ({"model": model} if model.endswith(".gguf") else {})
    if "model" in flags:  # The engine has another working directory.
        flags["model"] = str(Path(str(flags["model"])).expanduser().absolute())
    return flags


def _get_precision(recipe: Recipe) -> str:
    options = recipe.llm_api_options
    return (options.quantization or options.dtype).lower()


def _build_rules(plan: Plan) -> Mapping[str, OptionRule]:
    recipe = plan.recipe

    def check_precision(_: str) -> Flags:
        if _get_gguf_flags(plan):
            raise UnsupportedOptionError("a GGUF file that the recipe names has its own precision")
        if _get_precision(recipe) not in gguf_cache.PRECISIONS:
            precisions = ", ".join(gguf_cache.PRECISIONS)
            raise UnsupportedOptionError(f"the conversion to GGUF writes {precisions}")
        return {}

    def check_revision(_: str) -> Flags:
        if _get_gguf_flags(plan):
            raise UnsupportedOptionError("it applies only to a model that is converted to GGUF")
        return {}

    def select_split_mode(mode: str) -> Flags:
        if recipe.tensor_parallel_size > 1 and plan.options.pipeline_parallel_size > 1:
            raise UnsupportedOptionError("it splits a model by tensor or by layer, not both")
        return {"split-mode": mode}

    def translate_cache_dtype(dtype: str) -> Flags:
        key_flags = build_choice_rule("cache-type-k", _KV_TYPES)(dtype)
        return key_flags | {"cache-type-v": _KV_TYPES[dtype]}

    return {
        "tensor_parallel_size": lambda _: select_split_mode("tensor"),
        "pipeline_parallel_size": lambda _: select_split_mode("layer"),
        "max_batch_size": "parallel",
        "max_num_tokens": lambda tokens: {"batch-size": tokens, "ubatch-size": tokens},
        "max_seq_len": lambda _: {},  # ctx-size is max_seq_len x the slot count.
        "enable_chunked_prefill": build_always_on_rule("it always splits a prompt into batches"),
        "dtype": check_precision,
        "quantization": check_precision,
        "revision": check_revision,
        "trust_remote_code": lambda _: {},  # A GGUF file contains no code.
        "speculative_config": NativeFlagRule("spec-type"),
        "kv_cache_config.enable_block_reuse": lambda _: {"cache-prompt": True, "cache-ram": None},
        "kv_cache_config.dtype": translate_cache_dtype,
        "kv_cache_config.max_tokens": lambda tokens: {"ctx-size": tokens, "kv-unified": True},
        "cuda_graph_config": lambda _: {},  # An environment variable.
    }


class LlamaCppAdapter(EngineAdapter):
    name = model_owner = "llamacpp"
    default_command = ("llama-server",)
    # No memory model: it loads a converted file, and may keep part of it in host memory.
    capabilities = EngineCapabilities(
        flag_aliases=_FLAG_ALIASES,
        flag_readers=_FLAG_READERS,
        supports_negated_flags=True,
        adjust_options=_divide_context,
        get_default_limits=lambda *_: EngineLimits(token_budget=2048),
        min_batch_size=8,  # It allocates a whole context for each slot, even an unused one.
        max_batch_size=256,  # Its maximum number of slots.
    )
    install_hint = "Install it with `conda install -c conda-forge llama.cpp`."
    dialect = ApiDialect(
        # It fails a request whose output is not UTF-8, which random prompts sometimes cause.
        # This grammar accepts any Unicode text; `.*` also accepts surrogates and invalid bytes.
        request_fields={"ignore_eos": True, "grammar": r"root ::= [\x00-\uD7FF\uE000-\U0010FFFF]*"},
        supports_keep_alive=False,  # It closes after a stream, despite its Keep-Alive header.
    )

    def build_launch_config(self, plan: Plan, target: LaunchTarget) -> LaunchConfig:
        if target.accelerator == "hpu":
            raise InputError("llama.cpp does not run on Gaudi. Pass --engine vllm.")
        recipe, source = plan.recipe, _get_gguf_flags(plan)
        model, on_gpu = recipe.scenario.model, target.accelerator == "cuda"
        native_flags = parse_native_flags(plan, _RESERVED_FLAGS)
        gguf_path = gguf_cache.get_gguf_path(get_model_reference(recipe), _get_precision(recipe))
        source = source or {"model": str(gguf_path)}
        defaults = source | {
            "alias": model,
            "parallel": plan.max_batch_size,
            "ctx-size": plan.max_batch_size * plan.max_seq_len,  # Divided among the slots.
            # By default, it shrinks the context or moves layers to the CPU until the model fits.
            "fit": "off",
            "n-gpu-layers": "all" if on_gpu else 0,
            # Naming the devices stops a build without CUDA, which would measure the CPU instead.
            "device": ",".join(f"CUDA{n}" for n in range(recipe.num_gpus)) if on_gpu else "none",
            "cache-prompt": False,
            "cache-ram": 0,
            "metrics": True,
            "webui": False,
            "offline": "model" in source or None,
        }
        flags, notes = apply_rules(plan, target.accelerator, _build_rules(plan), native_flags)
        flags = defaults | flags | source
        for name in _ON_OFF_FLAGS:
            if isinstance(flags.get(name), bool):
                flags[name] = "on" if flags[name] else "off"
        return LaunchConfig(
            self.name,
            (*target.command_prefix, *format_server_arguments(plan, flags)),
            recipe.num_gpus,
            {"GGML_CUDA_DISABLE_GRAPHS": "1"} if on_gpu and not plan.graphs else {},
            notes=tuple(notes),
        )

    def prepare_launch(self, plan: Plan) -> None:
        recipe, source = plan.recipe, _get_gguf_flags(plan)
        if not source:
            gguf_cache.ensure_gguf_file(get_model_reference(recipe), _get_precision(recipe))
        elif (path := source.get("model")) and not Path(path).is_file():
            hint = "A relative path is resolved against the current directory."
            raise InputError(f"{path}: no such GGUF file. {hint}")

    def read_reported_config(self, fetch: BodyFetcher, log: str) -> ReportedConfig:
        server_props = fetch_json(fetch, "/props")
        metadata = next((card.get("meta") for card in fetch_model_cards(fetch)), None) or {}
        size, parameters = metadata.get("size"), metadata.get("n_params")
        properties = drop_none_values(
            max_seq_len=server_props.get("default_generation_settings", {}).get("n_ctx") or None,
            max_batch_size=server_props.get("total_slots"),
            weights_bytes=size,
            bits_per_weight=round(8 * size / parameters, 1) if size and parameters else None,
        )
        return ReportedConfig(server_props.get("build_info"), properties)

    def build_cache_bypass_fields(self, recipe: Recipe) -> Mapping[str, Any] | None:
        uses_cache = recipe.llm_api_options.kv_cache_config.enable_block_reuse
        return None if uses_cache else {"cache_prompt": False}
