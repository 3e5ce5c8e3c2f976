"""Alternative names for `llm_api_options`: vLLM's, and one that TensorRT-LLM has dropped."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from harness.spec.section import FieldError

GRAPH_CONFIG = "cuda_graph_config"
GRAPH_SIZES = "cuda_graph_config.batch_sizes"
MAX_GRAPH_SIZE = "cuda_graph_config.max_batch_size"
PREFIX_CACHING = "kv_cache_config.enable_block_reuse"
FREE_FRACTION = "kv_cache_config.free_gpu_memory_fraction"
_SECTIONS = ("kv_cache_config", GRAPH_CONFIG)
_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(k|K|Ki|m|M|Mi)")
VLLM_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def parse_size(value: Any, suffixes: Mapping[str, int] = VLLM_SUFFIXES) -> Any:
    """Expand a value such as `8k`. Any other value is returned unchanged, for validation."""
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    return int(float(match[1]) * suffixes[match[2]]) if match and match[2] in suffixes else value


def parse_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("should be true or false")
    return value


def keep_value(value: Any) -> Any:
    return value


def negate_value(value: Any) -> bool | None:
    return None if value is None else not parse_boolean(value)


def convert_graphs_disabled(value: Any) -> dict[str, Any] | None:
    """Return the `cuda_graph_config` for a switch that disables graphs."""
    return None if value is not None and parse_boolean(value) else {}


class Synonym(NamedTuple):
    option: str
    """The dotted name of the option that it replaces."""
    convert: Callable[[Any], Any] | None = keep_value
    """None if the conversion depends on the engine or the device. The synonym is then stored
    under its own name, and the planner converts it."""


SYNONYMS: Mapping[str, Synonym] = {
    "max_num_seqs": Synonym("max_batch_size", None),
    "max_num_batched_tokens": Synonym("max_num_tokens", parse_size),
    "max_model_len": Synonym("max_seq_len", parse_size),
    "enable_prefix_caching": Synonym(PREFIX_CACHING),
    "kv_cache_dtype": Synonym("kv_cache_config.dtype"),
    "block_size": Synonym("kv_cache_config.tokens_per_block"),
    "num_gpu_blocks_override": Synonym("kv_cache_config.max_tokens", None),
    "gpu_memory_utilization": Synonym(FREE_FRACTION, None),
    "kv_cache_free_gpu_memory_fraction": Synonym(FREE_FRACTION, None),
    "enforce_eager": Synonym(GRAPH_CONFIG, convert_graphs_disabled),
    "cudagraph_capture_sizes": Synonym(GRAPH_SIZES, None),
    "max_cudagraph_capture_size": Synonym(MAX_GRAPH_SIZE, None),
    "enable_expert_parallel": Synonym("moe_expert_parallel_size", None),
    "data_parallel_size": Synonym("enable_attention_dp", lambda size: size not in (None, 1)),
    "async_scheduling": Synonym("disable_overlap_scheduler", negate_value),
}
# Their unit differs from their option's, so an equal value is a contradiction too.
_DIFFERENT_UNIT_SYNONYMS = (
    "max_num_seqs",
    "gpu_memory_utilization",
    "num_gpu_blocks_override",
    "enable_expert_parallel",
)


def flatten_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each non-empty section by its dotted keys."""
    flat_options: dict[str, Any] = {}
    for name, value in options.items():
        if name in _SECTIONS and isinstance(value, dict) and value:
            flat_options |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat_options[name] = value
    return flat_options


def nest_options(flat_options: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in flat_options.items():
        section, dot, key = name.partition(".")
        if dot and section in _SECTIONS:
            options[section] = {**(options.get(section) or {}), key: value}
        elif value != {} or name not in options:
            options[name] = value
    return options


def merge_synonyms(options: dict[str, Any]) -> dict[str, Any]:
    """Move each convertible synonym to its option. Raise FieldError for a contradiction."""
    if options.keys().isdisjoint(SYNONYMS):
        return options
    configured = flatten_options(options)
    merged = {name: value for name, value in configured.items() if name not in SYNONYMS}
    settings = [_Setting(name, name, value) for name, value in merged.items()]
    for name in filter(options.__contains__, SYNONYMS):
        option, convert = SYNONYMS[name]
        if name == "max_num_seqs" and options.get("pipeline_parallel_size", 1) == 1:
            convert = keep_value
        try:
            setting = _Setting(name, option, (convert or keep_value)(options[name]), bool(convert))
        except ValueError as error:
            raise FieldError(name, f"{error} (found {options[name]!r:.60}).") from None
        if options[name] is None:
            merged.setdefault(option if convert else name, setting.value)
            continue
        if other := next((other for other in settings if _has_conflict(setting, other)), None):
            conflict = (
                f"{options[name]!r:.60} contradicts {other.name}: {configured[other.name]!r:.60}"
            )
            raise FieldError(name, f"{conflict}. Keep one of them.")
        settings.append(setting)
        merged[option if convert else name] = setting.value
    if options.get("data_parallel_size") not in (None, 1):
        merged["tensor_parallel_size"] = _get_data_parallel_size(options)
    return nest_options(merged)


class _Setting(NamedTuple):
    name: str
    """The name in the recipe: the option or a synonym."""
    option: str
    value: Any
    is_converted: bool = True


def _has_conflict(first: _Setting, second: _Setting) -> bool:
    if first.option != second.option:
        return _is_section_disabled(first, second) or _is_section_disabled(second, first)
    if second.value is None and second.option != GRAPH_CONFIG:
        return False
    unconverted_names = {setting.name for setting in (first, second) if not setting.is_converted}
    return not unconverted_names.isdisjoint(_DIFFERENT_UNIT_SYNONYMS) or first.value != second.value


def _is_section_disabled(section: _Setting, member: _Setting) -> bool:
    return member.option.startswith(f"{section.option}.") and not isinstance(section.value, dict)


def _get_data_parallel_size(options: Mapping[str, Any]) -> int:
    """Attention DP on N ranks is vLLM's `data_parallel_size` N without tensor parallelism."""
    size, tensor_size = options["data_parallel_size"], options.get("tensor_parallel_size")
    if type(size) is not int or size < 1:
        raise FieldError("data_parallel_size", f"should be 1 or more (found {size!r:.60}).")
    if tensor_size not in (None, 1):
        raise FieldError(
            "data_parallel_size",
            f"{size} cannot be combined with tensor_parallel_size: {tensor_size!r:.60} here. Set "
            "both under engine_options.vllm, and scenario.num_gpus to their product.",
        )
    return size
