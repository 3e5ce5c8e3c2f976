"""Which servers must produce the same output, and how closely."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.models.references import get_model_reference
from harness.planning.engine_flags import PlanInputs
from harness.results.series import compute_digest, normalize_host, normalize_model_name

DEFAULT_MAX_DIVERGENCE = 0.3
COARSE_MAX_DIVERGENCE = 1.0

_WEIGHT_FLAGS = ("model", "model-url", "hf-repo", "hf-file", "docker-repo")
_QUANTIZATION_FLAGS = ("quantization", "kv-cache-dtype", "cache-type-k", "cache-type-v")
_COARSE_FORMAT = re.compile(r"(?i)fp[48]|e4m3|e5m2|modelopt|float-quantized|cache[\w-]*\W+i?q[45]")
"""Formats of activations or of the KV cache, whose rounding errors are several times larger."""
_LOW_BIT_FORMAT = re.compile(r"(?i)(?<![a-z])i?q[1-6]|4bit")


def describe_weights(inputs: PlanInputs) -> dict[str, Any]:
    """Return what makes two correct servers differ by more than rounding."""
    recipe, files = inputs.recipe, _list_weight_files(inputs)
    return {
        "model": (normalize_model_name(get_model_reference(recipe)), files),
        "quantization": list_quantizations(inputs),
        "benchmark.extra_body": recipe.benchmark.extra_body,
        "output_check.reference_name": recipe.output_check.reference_name,
    }


def list_quantizations(inputs: PlanInputs) -> dict[str, str]:
    """Return the configured formats of the weights and the KV cache, by flag."""
    options, flags = inputs.options, inputs.native_flags
    formats = {
        "quantization": options.quantization,
        "kv-cache-dtype": options.kv_cache_config.dtype,
    }
    formats |= {name: flags[name] for name in _QUANTIZATION_FLAGS if name in flags}
    return {name: str(value) for name, value in formats.items() if value not in (None, "auto")}


def select_max_divergence(inputs: PlanInputs, model_config: Mapping[str, Any]) -> float:
    """The model's name counts, because an external server's config is unknown."""
    recipe, checkpoint_format = inputs.recipe, model_config.get("quantization_config")
    model_name = Path(recipe.scenario.model).name
    formats = json.dumps([model_name, list_quantizations(inputs), checkpoint_format])
    default = COARSE_MAX_DIVERGENCE if _COARSE_FORMAT.search(formats) else DEFAULT_MAX_DIVERGENCE
    return recipe.output_check.max_divergence or default


def has_low_bit_conversion(inputs: PlanInputs) -> bool:
    """Return whether the engine's weights are too far from the checkpoint to compare with it."""
    formats = [*list_quantizations(inputs).values(), *_list_weight_files(inputs).values()]
    return any(map(_LOW_BIT_FORMAT.search, formats))


def _list_weight_files(inputs: PlanInputs) -> dict[str, str]:
    flags = inputs.native_flags
    return {name: normalize_model_name(str(flags[name])) for name in _WEIGHT_FLAGS if name in flags}


def compute_model_key(inputs: PlanInputs, engine: str, url: str | None) -> str:
    """Stored references depend on this exact value, so fields at their defaults are omitted.

    The precision of an external server is unknown, so its name or host stands for it.
    """
    server = url and (inputs.recipe.benchmark.server_name or normalize_host(url))
    weights = {name: value for name, value in describe_weights(inputs).items() if value}
    return compute_digest(weights, inputs.options.dtype, engine, server)
