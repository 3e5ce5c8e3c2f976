"""Serialize shape recommendations in the JSON format of Oracle's recommender."""

from collections.abc import Mapping
from typing import Any

from harness.orchestration.recommendations import REMOTE_CODE_WARNING, Recommendation
from harness.sizing.catalog import parse_context_length, parse_flags


def to_oracle_format(
    recommendation: Recommendation, throughput: dict[str, Any] | None
) -> dict[str, Any]:
    """Return Oracle's keys, plus `source`, `measured` and `multi_model_deployment`."""
    shape = recommendation.shape
    specs = shape and {
        "gpu_type": shape.gpu.name,
        "gpu_count": shape.gpu_count,
        "gpu_memory_in_gbs": shape.gpu.nominal_gb * shape.gpu_count,
        "quantization": sorted(shape.gpu.formats),
        **dict.fromkeys(("cpu_count", "cpu_memory_in_gbs", "ranking")),
        **shape.catalog_fields,
    }
    params = _build_deployment_params(recommendation.params, recommendation.env)
    params["quantization"] = params["quantization"] or recommendation.checkpoint_format
    description = recommendation.description
    if "trust-remote-code" in parse_flags(recommendation.params):
        description += f" {REMOTE_CODE_WARNING}"
    configuration = {"deployment_params": params, "model_details": recommendation.sizes_gb}
    return {
        "shape_details": {
            "name": recommendation.name,
            "available": False,
            "core_count": None,
            "memory_in_gbs": None,
            "shape_series": "GPU",
            "gpu_specs": specs,
        },
        "configurations": [configuration | {"recommendation": description}],
        "source": recommendation.source,
        "measured": throughput,
        "multi_model_deployment": [
            {"gpu_count": preset.gpu_count, **_build_deployment_params(preset.params, preset.env)}
            for preset in recommendation.multi_model_configs
        ],
    }


def _build_deployment_params(params: str, env: Mapping[str, str]) -> dict[str, Any]:
    """Derive every field from the flags in `params`, so that they stay consistent."""
    flags = parse_flags(params)
    return {
        "params": params,
        "quantization": flags.get("quantization") or flags.get("q"),
        "weight_dtype": flags.get("dtype"),
        "max_model_len": parse_context_length(flags),
        "env_var": dict(env) or None,
    }
