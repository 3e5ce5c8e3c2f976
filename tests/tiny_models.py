"""Tiny models that start quickly. They have no weights, so they need `load_format: dummy`."""

import json
from pathlib import Path


def write_tiny_model(model_directory, family="llama", **overrides):
    """Write only a config.json, and return `model_directory`."""
    config = {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 1024,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "torch_dtype": "bfloat16",
    }
    model_directory = Path(model_directory)
    model_directory.mkdir(parents=True, exist_ok=True)
    (model_directory / "config.json").write_text(json.dumps(config | overrides))
    return model_directory
