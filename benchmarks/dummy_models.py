"""Models without weights, for `load_format: dummy` on a host without a network."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

DIMENSION_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
MODEL_DIMENSIONS = {
    "TinyLlama-1.1B": (22, 2048, 5632, 32, 4, 32_000),
    "Llama-3.2-1B": (16, 2048, 8192, 32, 8, 128_256),
    "Llama-3.1-8B": (32, 4096, 14_336, 32, 8, 128_256),
    "tiny": (2, 128, 128, 2, 1, 1024),
}
SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def build_config(model_name: str) -> dict:
    return dict(zip(DIMENSION_KEYS, MODEL_DIMENSIONS[model_name], strict=True)) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": 8192,
        "torch_dtype": "bfloat16",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def write_dummy_model(model_name: str, parent_directory: Path) -> Path:
    """Write the config of `model_name` and a tokenizer with one word for each token id."""
    directory, config = parent_directory.absolute() / model_name, build_config(model_name)
    directory.mkdir(parents=True, exist_ok=True)
    tokens = list(SPECIAL_TOKENS.values())
    tokens += [f"w{index}" for index in range(len(tokens), config["vocab_size"])]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, SPECIAL_TOKENS["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = SPECIAL_TOKENS | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (directory / "config.json").write_text(json.dumps(config))
    return directory
