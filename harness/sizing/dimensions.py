"""Parse a decoder's dimensions from its text config."""

import re
from collections.abc import Mapping
from typing import Any

from harness.sizing.model_size import LayerCache, ModelDimensions

_DIMENSION_KEYS = {
    "layer_count": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "head_count": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_head_count": ("num_key_value_heads", "multi_query_group_num", "num_kv_heads"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "intermediate_size": ("intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim"),
    "expert_count": ("num_local_experts", "n_routed_experts", "num_experts"),
    "expert_width": ("moe_intermediate_size", "intermediate_size"),
    "context_length": ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len"),
}
# Config keys of recurrent layers, and of caches that are shared, compressed or vary by layer.
_NONSTANDARD_CACHE_KEY = re.compile(
    "mamba|ssm|state_size|linear_|hybrid|attn_type|cross_attention"
    "|kv_shared|compress_r|index_|block_configs|global_head|per_layer"
)


def get_dimension(config: Mapping[str, Any], dimension: str) -> int:
    """Return the value of `dimension`, or 0 if `config` does not set it."""
    values = (config.get(key) for key in _DIMENSION_KEYS[dimension])
    return next((value for value in values if type(value) is int and value > 0), 0)


def parse_dimensions(config: Mapping[str, Any]) -> ModelDimensions | None:
    sizes = {name: get_dimension(config, name) for name in _DIMENSION_KEYS}
    if not (sizes["layer_count"] and sizes["hidden_size"] and sizes["vocab_size"]):
        return None
    hidden_size, head_count = sizes["hidden_size"], sizes["head_count"]
    head_dim = config.get("head_dim") or hidden_size // (head_count or hidden_size)
    uses_rope = config.get("rope_theta") or config.get("rope_parameters")
    rotary_dim = (config.get("qk_rope_head_dim") or head_dim) if uses_rope else 0
    return ModelDimensions(
        layer_count=sizes["layer_count"],
        hidden_size=hidden_size,
        head_count=head_count,
        vocab_size=sizes["vocab_size"],
        intermediate_size=sizes["intermediate_size"] or 4 * hidden_size,
        expert_count=sizes["expert_count"],
        expert_width=sizes["expert_width"] if sizes["expert_count"] else 0,
        rotary_elements=sizes["context_length"] * rotary_dim,
        context_length=sizes["context_length"] or None,
        caches=_parse_layer_caches(config, sizes, head_dim),
    )


def parse_mla_cache(config: Mapping[str, Any]) -> LayerCache | None:
    """Return MLA's cache, or None: a latent vector and a rotary key per token, on every rank."""
    rank = config.get("kv_lora_rank")
    return LayerCache(1, rank + (config.get("qk_rope_head_dim") or 0)) if rank else None


def _parse_layer_caches(
    config: Mapping[str, Any], sizes: Mapping[str, int], head_dim: int
) -> tuple[LayerCache, ...] | None:
    head_count, layer_count = sizes["head_count"], sizes["layer_count"]
    if not head_count or any(config[key] for key in config if _NONSTANDARD_CACHE_KEY.search(key)):
        return None
    kv_head_count = 1 if config.get("multi_query") else sizes["kv_head_count"] or head_count
    elements_per_head = head_dim + (config.get("v_head_dim") or head_dim)
    cache = parse_mla_cache(config) or LayerCache(kv_head_count, elements_per_head)
    cache_by_type = {
        "full_attention": cache,
        "sliding_attention": cache._replace(window_tokens=config.get("sliding_window")),
        "chunked_attention": cache._replace(window_tokens=config.get("attention_chunk_size")),
    }
    layer_types = config.get("layer_types") or ["full_attention"] * layer_count
    is_supported = len(layer_types) == layer_count and set(layer_types) <= set(cache_by_type)
    return tuple(cache_by_type[name] for name in layer_types) if is_supported else None
