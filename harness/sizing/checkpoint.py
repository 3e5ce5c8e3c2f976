"""Compute a model's size without downloading its weights or running its code."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.models.hub import fetch_model_file, read_config, read_context_length, read_text_config
from harness.sizing.dimensions import get_dimension, parse_dimensions
from harness.sizing.headers import TensorHeader, read_tensor_headers
from harness.sizing.model_size import (
    ModelDimensions,
    ModelSize,
    TensorGroup,
    build_float_group,
    classify_tensor,
    merge_tensor_groups,
)
from harness.sizing.quantization import QuantizationConfig, parse_quantization
from harness.sizing.structure import ModelStructure, load_structures

MAX_LAYERS = 2048
SMALL_MODEL_PARAMETERS = 250_000_000
"""Below this count, the engine's overhead exceeds the error of an estimate from the config."""
DTYPE_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}

_DEFAULT_CONTEXT_LENGTH = 2048
_FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2}
_SCALE_PATTERN = re.compile(r"scales?(_inv|_2)?$|absmax")
_UNUSED_TENSOR_PATTERN = re.compile(
    r"(^|\.)mtp[._]|\.attn\.(masked_)?bias$|\.attention\.bias$|inv_freq$"
)


class _CheckpointConfig(NamedTuple):
    text_config: dict[str, Any]
    quantization_method: str | None
    quantization: QuantizationConfig | None

    @property
    def dtype(self) -> str:
        """The configured dtype, else bfloat16 if quantized, else transformers' float32."""
        dtype = str(self.text_config.get("dtype") or self.text_config.get("torch_dtype"))
        default_dtype = "bfloat16" if self.quantization_method else "float32"
        return dtype if dtype in DTYPE_BYTES else default_dtype


def compute_model_size(model: str) -> ModelSize:
    """Return the size or raise InputError. The first call for a config takes seconds."""
    with _wrap_config_errors(model):
        config = _load_config(model, read_modelopt=True)
        tensors = read_tensor_headers(model, config.text_config)
        (structure,) = load_structures([read_config(model)])
        if isinstance(structure, str):
            if tensors and (dimensions := parse_dimensions(config.text_config)):
                note = f"The KV cache size is taken from the config, unverified: {structure}."
                return _compute_size_from_headers(tensors, dimensions, config, note)
            raise InputError(
                f"{model} cannot be sized: {structure}. Check the config, upgrade transformers, or "
                "use a hub id or directory with safetensors weights, whose headers give the size."
            )
        if tensors:
            return _compute_size_from_headers(tensors, structure.dimensions, config)
        if (method := config.quantization_method) and not config.quantization:
            raise InputError(
                f"{model} cannot be sized from its config: quantization {method!r} is not "
                "supported. Use a hub id or directory with its safetensors weights."
            )
        return _compute_size_from_structure(structure, config)


def estimate_model_size(model: str) -> ModelSize:
    """Like `compute_model_size`, but with no subprocess for a small model or one with headers.

    That needs a standard KV cache. It ignores transformers' defaults, such as attention windows.
    """
    with _wrap_config_errors(model):
        config = _load_config(model, read_modelopt=False)
        dimensions = parse_dimensions(config.text_config)
        if dimensions and dimensions.caches:
            groups = list(_estimate_groups(dimensions, config))
            if sum(group.float_count for group in groups) < SMALL_MODEL_PARAMETERS:
                return _build_model_size(config, dimensions, groups, "an estimate from its config")
            if tensors := read_tensor_headers(model, config.text_config):
                # ModelOpt's file may cost a hub request, so read it only for quantized weights.
                if any(tensor.dtype not in _FLOAT_BYTES for tensor in tensors.values()):
                    config = _load_config(model, read_modelopt=True)
                return _compute_size_from_headers(tensors, dimensions, config)
    return compute_model_size(model)


def get_max_context_length(model: str, size: ModelSize) -> int:
    return read_context_length(model) or size.dimensions.context_length or _DEFAULT_CONTEXT_LENGTH


@contextmanager
def _wrap_config_errors(model: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, KeyError, ValueError, ZeroDivisionError, re.error) as error:
        raise InputError(
            f"{model}: its config has a missing or invalid value ({error}). Use the "
            "config.json that was published with the model."
        ) from None


def _load_config(model: str, *, read_modelopt: bool) -> _CheckpointConfig:
    text_config = read_text_config(model) or read_config(model)
    if get_dimension(text_config, "layer_count") > MAX_LAYERS:
        raise InputError(f"{model}: its config has more layers than the limit of {MAX_LAYERS}.")
    settings = text_config.get("quantization_config")
    if read_modelopt and not settings:
        settings = read_config(model).get("quantization_config") or _read_modelopt_settings(model)
    if not settings:
        return _CheckpointConfig(text_config, None, None)
    method = str(settings.get("quant_method") or settings.get("quant_algo"))
    return _CheckpointConfig(text_config, method, parse_quantization(settings, text_config))


def _read_modelopt_settings(model: str) -> Any:
    """Return the quantization settings that ModelOpt stores outside the config, or None."""
    directory = str(Path(model).parent) if Path(model).name == "config.json" else model
    try:
        path = fetch_model_file(directory, "hf_quant_config.json")
    except InputError:  # The config is cached, but the hub is unreachable.
        return None
    return path and read_config(str(path)).get("quantization")


def _compute_size_from_structure(structure: ModelStructure, config: _CheckpointConfig) -> ModelSize:
    dimensions, text_config, groups, notes = structure.dimensions, config.text_config, [], []
    for name, shape in structure.tensors.items():
        layer_index, role = classify_tensor(name, shape, dimensions)
        if config.quantization and (format := config.quantization.get_format(name, role)):
            groups.append(TensorGroup(layer_index, role, 0, 0, format.compute_bytes(shape)))
        else:
            groups.append(build_float_group(layer_index, role, shape, DTYPE_BYTES[config.dtype]))
    if text_config.get("num_nextn_predict_layers") or text_config.get("mtp_num_hidden_layers"):
        notes.append(
            "The checkpoint also has multi-token prediction layers. They are not counted: "
            "engines load them only for speculative decoding."
        )
    if not all(get_dimension(text_config, name) for name in ("layer_count", "hidden_size")):
        notes.append(f"Dimensions missing from the config use {structure.architecture}'s defaults.")
    return _build_model_size(config, dimensions, groups, "its config, through transformers", *notes)


def _compute_size_from_headers(
    tensors: Mapping[str, TensorHeader],
    dimensions: ModelDimensions,
    config: _CheckpointConfig,
    *notes: str,
) -> ModelSize:
    groups, unused_bytes = [], {}
    for name, tensor in tensors.items():
        layer_index, role = classify_tensor(name, tensor.shape, dimensions)
        is_tied_copy = role == "head" and config.text_config.get("tie_word_embeddings")
        is_extra_layer = (layer_index or 0) >= dimensions.layer_count
        if is_tied_copy or is_extra_layer or _UNUSED_TENSOR_PATTERN.search(name):
            unused_bytes[name] = tensor.byte_count
        elif (dtype_bytes := _FLOAT_BYTES.get(tensor.dtype)) and not _SCALE_PATTERN.search(name):
            groups.append(build_float_group(layer_index, role, tensor.shape, dtype_bytes))
        else:
            groups.append(TensorGroup(layer_index, role, 0, 0, tensor.byte_count))
    if unused_bytes:
        notes += (
            f"The checkpoint has {sum(unused_bytes.values()):,} more bytes, in tensors that "
            f"engines do not load, such as {max(unused_bytes, key=unused_bytes.__getitem__)}.",
        )
    return _build_model_size(config, dimensions, groups, "its safetensors headers", *notes)


def _estimate_groups(dims: ModelDimensions, config: _CheckpointConfig) -> Iterator[TensorGroup]:
    dtype_bytes = DTYPE_BYTES[config.dtype]
    row_count = dims.vocab_size * (1 if config.text_config.get("tie_word_embeddings") else 2)
    yield build_float_group(None, "embedding", (row_count, dims.hidden_size), dtype_bytes)
    mlp_row_count = 3 * (dims.expert_count * dims.expert_width or dims.intermediate_size)
    for layer_index, cache in enumerate(dims.caches or ()):
        row_count = (dims.head_count + cache.head_count) * cache.elements_per_head + mlp_row_count
        yield build_float_group(layer_index, "matrix", (row_count, dims.hidden_size), dtype_bytes)


def _build_model_size(
    config: _CheckpointConfig,
    dimensions: ModelDimensions,
    groups: Iterable[TensorGroup],
    source: str,
    *notes: str,
) -> ModelSize:
    formats = config.quantization.formats if config.quantization else set()
    format_names = {format.name for format in formats} or filter(None, [config.quantization_method])
    if dimensions.caches is None:
        notes += ("Its KV cache type is not supported, so the memory per request is unknown.",)
    return ModelSize(
        source=source,
        dimensions=dimensions,
        tensor_groups=merge_tensor_groups(groups),
        dtype=config.dtype,
        formats=tuple(sorted(format_names)),
        shard_alignment=max((format.shard_alignment for format in formats), default=1),
        uses_fp8_cache=bool(config.quantization and config.quantization.uses_fp8_cache),
        needs_remote_code=bool(config.text_config.get("auto_map")),
        notes=notes,
    )
