"""Build models on torch's meta device, where tensors have shapes but no storage.

Runs as a subprocess: reads a JSON list of configs and writes a JSON list of results.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import msgspec
import torch
import transformers
from transformers.models.auto import modeling_auto

from harness.sizing.dimensions import parse_dimensions, parse_mla_cache
from harness.sizing.model_size import LayerCache, classify_tensor
from harness.sizing.structure import BuildResult, ModelStructure

_PROBE_TOKEN_COUNT = 7
"""No model has a dimension of this size, so it identifies tensors that grow with the context."""
_SUPPORTED_LAYER_TYPES = {
    *(f"{kind}_attention" for kind in ("full", "sliding", "chunked", "linear", "indexed")),
    *("attention", "conv", "hybrid", "hybrid_sliding", "mamba", "mlp", "moe"),
}


class UnsupportedModelError(Exception):
    """The architecture is unknown to transformers, or is not a decoder."""


def build_structure(config_dict: dict[str, Any]) -> ModelStructure:
    model_class = _find_model_class(config_dict)
    class_name, config = model_class.__name__, model_class.config_class.from_dict(config_dict)
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModelError(f"{class_name} is an encoder-decoder; only decoders are sized")
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.bfloat16).eval()
        # The default implementation reads the router's values, which meta tensors do not have.
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("batched_mm")
    text_config = config.get_text_config(decoder=True)
    values = text_config.to_dict()
    values |= {alias: values.get(name) for alias, name in text_config.attribute_map.items()}
    values["num_hidden_layers"] = getattr(text_config, "num_hidden_layers", None)  # May be derived.
    if not (dimensions := parse_dimensions(values)):
        raise UnsupportedModelError(f"{class_name} is not a language model")
    if not set(getattr(text_config, "layer_types", None) or ()) <= _SUPPORTED_LAYER_TYPES:
        dimensions = replace(dimensions, caches=None)
    elif caches := _probe_layer_caches(model, parse_mla_cache(values)):
        empty_caches = (LayerCache(),) * (dimensions.layer_count - len(caches))
        dimensions = replace(dimensions, caches=caches + empty_caches)
    elif not model.can_generate():
        raise UnsupportedModelError(f"{class_name} generates no text; only decoders are sized")
    tensors = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    if all(classify_tensor(*tensor, dimensions)[1] != "experts" for tensor in tensors.items()):
        dimensions = replace(dimensions, expert_count=0, expert_width=0)  # Unused config defaults.
    return ModelStructure(class_name, dimensions, tensors)


def _find_model_class(config_dict: dict[str, Any]) -> Any:
    """Return a class that is built into transformers. The config's `auto_map` is ignored."""
    model_type = config_dict.get("model_type", "")
    names = config_dict.get("architectures") or [
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
        or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        or model_type
    ]
    exports = vars(transformers)["__all__"]  # `dir()` of this lazy module takes half a second.
    class_names = {_normalize_name(name): name for name in exports if name[0].isupper()}
    for name in names:
        candidate = getattr(transformers, class_names.get(_normalize_name(str(name)), "__name__"))
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate
    raise UnsupportedModelError(
        f"its architecture, {names[0] or 'unspecified'}, is unknown to transformers "
        f"{transformers.__version__}"
    )


def _normalize_name(name: str) -> str:
    return name.replace("_", "").lower()


def _probe_layer_caches(model: Any, mla_cache: LayerCache | None) -> tuple[LayerCache, ...]:
    """Return each layer's cache after a short prompt, or () if the model needs real values."""
    # A multimodal model looks for image tokens, so fall back to its decoder.
    for get_module in (lambda: model, model.get_decoder):
        with suppress(Exception), torch.no_grad(), torch.device("meta"):
            input_ids = torch.zeros(1, _PROBE_TOKEN_COUNT, dtype=torch.long)
            output = get_module()(input_ids=input_ids, use_cache=True)
            cache = getattr(output, "past_key_values", None) or output.cache_params
            return tuple(_measure_layer_cache(layer, mla_cache) for layer in cache.layers)
    return ()


def _measure_layer_cache(layer: Any, mla_cache: LayerCache | None) -> LayerCache:
    tensors = [tensor for tensor in _iter_tensors(vars(layer)) if tensor.dim() > 1]
    state_bytes = sum(tensor.nbytes for tensor in tensors if _PROBE_TOKEN_COUNT not in tensor.shape)
    element_count = sum(tensor.numel() for tensor in tensors if _PROBE_TOKEN_COUNT in tensor.shape)
    if not element_count:
        return LayerCache(state_bytes=state_bytes)
    head_count = layer.keys.shape[1]
    cache = LayerCache(head_count, element_count // _PROBE_TOKEN_COUNT // head_count)
    if mla_cache and head_count > 1:  # Unlike engines, some versions cache MLA's keys expanded.
        cache = mla_cache
    window_tokens = getattr(layer, "sliding_window", None)
    return cache._replace(window_tokens=window_tokens, state_bytes=state_bytes)


def _iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _iter_tensors(item)


def _try_build_structure(config_dict: dict[str, Any]) -> BuildResult:
    try:
        return build_structure(config_dict), True
    except UnsupportedModelError as error:
        return str(error), True
    except Exception as error:  # Model code may raise any exception for an invalid config.
        # Not cacheable: the cause may be a missing library, which the user can install.
        return f"transformers cannot build it ({' '.join(str(error).split()):.200})", False


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        results = [_try_build_structure(config) for config in json.load(sys.stdin)]
    sys.stdout.buffer.write(msgspec.json.encode(results))
