"""Write a Llama, Mistral or Qwen checkpoint as GGUF, one tensor in memory at a time."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from harness.errors import InputError
from harness.models.hub import fetch_weight_files, get_rope_config, read_config
from harness.models.tokenizer import load_tokenizer, read_chat_template

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# The values of both are member names of GGMLQuantizationType.
_SUPPORTED_DTYPES = ("F32", "F16", "BF16")
_TYPE_BY_PRECISION = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "q8_0": "Q8_0",
    "q4_0": "Q4_0",
}
# llama.cpp has one pre-tokenizer per model family, identified here by how it splits digits.
_PRE_TOKENIZERS = {
    r"|\\p{N}{1,3}|": "llama-bpe",
    r"|\\p{N}|": "qwen2",
    '"individual_digits": true': "smollm",
    '{"type": "ByteLevel"': "gpt-2",
}


class _TensorInfo(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    ggml_type: GGMLQuantizationType


class _ConversionError(InputError):
    def __init__(self, model: str, reason: str) -> None:
        super().__init__(
            f"{model} cannot be converted for llama.cpp: {reason}. Create a GGUF file with "
            "llama.cpp's convert_hf_to_gguf.py, and set engine_options.llamacpp.model to its path.",
            "engine_options.llamacpp.model",
        )


def convert_to_gguf(model: str, precision: str, output_path: Path) -> None:
    config = read_config(model)
    model_type = str(config.get("model_type"))
    if (architecture := _ARCHITECTURES.get(model_type)) is None:
        supported = ", ".join(_ARCHITECTURES)
        raise _ConversionError(model, f"its model_type is {model_type}, not one of {supported}")
    if config.get("quantization_config"):
        raise _ConversionError(model, "its weights are quantized")
    writer = gguf.GGUFWriter(output_path, gguf.MODEL_ARCH_NAMES[architecture])
    try:
        _add_layer_metadata(writer, config)
        _add_tokenizer_metadata(writer, model, config)
        rope_factors = _compute_rope_factors(model, config)
        tensors = list(_iter_tensor_infos(model, precision))
    except KeyError as error:
        raise _ConversionError(model, f"its config.json has no {error}") from None
    except SafetensorError as error:
        raise InputError(f"{model}: corrupt weights ({error}). Download them again.") from None

    name_map = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for tensor in tensors:
        name = name_map.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise _ConversionError(model, f"its tensor {tensor.name} has no GGUF equivalent")
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.ggml_type)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), tensor.ggml_type)
    if rope_factors is not None:
        shape, size = rope_factors.shape, rope_factors.nbytes
        writer.add_tensor_info("rope_freqs.weight", shape, rope_factors.dtype, size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_convert_tensor(tensor, config))
    if rope_factors is not None:
        writer.write_tensor_data(rope_factors)
    writer.close()


def _get_head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _get_rope_theta(config: dict[str, Any]) -> Any:
    return get_rope_config(config).get("rope_theta", config.get("rope_theta", 10_000))


def _add_layer_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_get_head_size(config))
    writer.add_value_length(_get_head_size(config))
    writer.add_rope_dimension_count(_get_head_size(config))
    writer.add_rope_freq_base(_get_rope_theta(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _compute_rope_factors(model: str, config: dict[str, Any]) -> np.ndarray[Any, Any] | None:
    """Return Llama 3's divisor of each rotary frequency, or None without RoPE scaling."""
    rope = get_rope_config(config)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type == "default":
        return None
    if rope_type != "llama3":
        raise _ConversionError(model, f"its RoPE scaling is {rope_type}")
    head_size = _get_head_size(config)
    wavelengths = 2 * np.pi * _get_rope_theta(config) ** (np.arange(0, head_size, 2) / head_size)
    rotations = rope["original_max_position_embeddings"] / wavelengths
    smoothing = np.interp(rotations, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return np.asarray(1 / ((1 - smoothing) / rope["factor"] + smoothing), dtype=np.float32)


def _add_tokenizer_metadata(writer: gguf.GGUFWriter, model: str, config: dict[str, Any]) -> None:
    tokenizer = load_tokenizer(model)
    spec = json.loads(tokenizer.to_str()) if tokenizer else {}
    if tokenizer is None or spec["model"]["type"] != "BPE":
        raise _ConversionError(model, "it has no BPE tokenizer")
    if spec["model"]["byte_fallback"]:  # SentencePiece, which merges into the lowest id first.
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(token_id) for token_id in range(config["vocab_size"])])
    else:
        pre_tokenizer = json.dumps(spec["pre_tokenizer"])
        families = [name for pattern, name in _PRE_TOKENIZERS.items() if pattern in pre_tokenizer]
        if not families:
            raise _ConversionError(model, "its pre-tokenizer is not supported")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(families[0])
        writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    texts, types = zip(*_iter_vocabulary(tokenizer, config["vocab_size"]), strict=True)
    writer.add_token_list(texts)
    writer.add_token_types(types)

    special_ids = tokenizer.encode("").ids
    writer.add_add_bos_token(bool(special_ids))
    if (bos := special_ids[0] if special_ids else config.get("bos_token_id")) is not None:
        writer.add_bos_token_id(bos)
    if (eos := config.get("eos_token_id")) is not None:
        writer.add_eos_token_id(eos[-1] if isinstance(eos, list) else eos)
    writer.add_chat_template(read_chat_template(model) or "")


def _iter_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> Iterator[tuple[str, TokenType]]:
    added_tokens = tokenizer.get_added_tokens_decoder()
    for token_id in range(vocab_size):
        text = tokenizer.id_to_token(token_id)
        if text is None:  # The embedding has more rows than the tokenizer has tokens.
            yield f"[PAD{token_id}]", TokenType.UNUSED
        elif added_token := added_tokens.get(token_id):
            yield text, TokenType.CONTROL if added_token.special else TokenType.USER_DEFINED
        else:
            is_byte = len(text) == 6 and text.startswith("<0x")
            yield text, TokenType.BYTE if is_byte else TokenType.NORMAL


def _iter_tensor_infos(model: str, precision: str) -> Iterator[_TensorInfo]:
    for path in fetch_weight_files(model):
        with safe_open(path, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                if name.endswith("rotary_emb.inv_freq"):
                    continue
                tensor = weights.get_slice(name)
                shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                if dtype not in _SUPPORTED_DTYPES:
                    raise _ConversionError(model, f"{name} is stored as {dtype}")
                # llama.cpp requires norms and biases in float32, a lossless conversion.
                type_name = "F32" if len(shape) == 1 else _TYPE_BY_PRECISION.get(precision, dtype)
                ggml_type = GGMLQuantizationType[type_name]
                if shape[-1] % gguf.GGML_QUANT_SIZES[ggml_type][0]:
                    raise _ConversionError(model, f"rows of {name} end inside a {precision} block")
                yield _TensorInfo(path, name, shape, ggml_type)


def _convert_tensor(tensor: _TensorInfo, config: dict[str, Any]) -> np.ndarray[Any, Any]:
    with safe_open(tensor.path, "pt") as weights:
        values: torch.Tensor = weights.get_tensor(tensor.name)
    is_rotated = ".q_proj." in tensor.name or ".k_proj." in tensor.name
    if is_rotated and _ARCHITECTURES[config["model_type"]] == gguf.MODEL_ARCH.LLAMA:
        # llama.cpp's Llama rotates adjacent pairs of a head; transformers' rotates its two halves.
        halves = values.unflatten(0, (-1, 2, _get_head_size(config) // 2))
        values = halves.swapaxes(1, 2).reshape(tensor.shape)
    return gguf.quantize(values.float().numpy(), tensor.ggml_type)
