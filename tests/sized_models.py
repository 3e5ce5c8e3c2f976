"""Synthetic configs and checkpoints whose sizes are easy to calculate."""

import json
import math

from tiny_models import write_tiny_model

# 22 billion parameters in four layers, which build quickly: 41.5 GiB in 16 bits.
LARGE_CONFIG = {
    "num_hidden_layers": 4,
    "hidden_size": 16384,
    "intermediate_size": 98304,
    "num_attention_heads": 128,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 24576,
    "max_position_embeddings": 32768,
}
LARGE_PROJECTION_PARAMETERS = 4 * 16384 * (2 * 16384 + 2 * 512 + 3 * 98304)
LARGE_OTHER_PARAMETERS = 2 * 24576 * 16384 + 9 * 16384
MOE_CONFIG = {"num_local_experts": 8, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


def make_config(architecture, model_type, **settings):
    return {"architectures": [architecture], "model_type": model_type, **settings}


CONFIGS = {
    "tiny": {},
    "large": LARGE_CONFIG,
    "moe": make_config("MixtralForCausalLM", "mixtral", **MOE_CONFIG),
    "windowed": make_config("Gemma2ForCausalLM", "gemma2", sliding_window=128),
    "latent": make_config(
        "DeepseekV3ForCausalLM",
        "custom_model_type",
        num_key_value_heads=4,
        head_dim=8,
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        num_nextn_predict_layers=1,
    ),
    "hybrid": make_config(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        layer_types=["linear_attention", "full_attention"],
        num_experts=4,
        num_experts_per_tok=2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    ),
    "nested": make_config(
        "LlavaForConditionalGeneration",
        "llava",
        text_config={"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 8},
        vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 1},
    ),
    "unknown": make_config("NovelForCausalLM", "novel", auto_map={"AutoConfig": "novel.Config"}),
}


def write_model(model_directory, name, **overrides):
    return write_tiny_model(model_directory, **CONFIGS[name] | overrides)


def write_headers(path, tensors):
    """Write only the header of a safetensors file. `tensors` maps names to (dtype, *shape)."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        byte_count = math.prod(shape) * {"BF16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1}[dtype]
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + byte_count],
        }
    header_bytes = json.dumps(header).encode()
    path.write_bytes(len(header_bytes).to_bytes(8, "little") + header_bytes)
