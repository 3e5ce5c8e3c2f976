"""The GGUF converter, verified by comparing the real llama.cpp with transformers."""

import json
import os
import urllib.request

import gguf
import pytest
import torch
import transformers
from planned import make_engine_plan
from scripted_launch import make_machine
from workload_models import train_tokenizer

from harness.engines.launch import build_launch_config
from harness.engines.pool import ServerPool
from harness.errors import InputError
from harness.models import gguf_cache
from harness.spec.settings import Settings

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def save_model(
    model_directory, family="llama", tokenizer_type="byte-level", dtype=torch.float32, **overrides
):
    tokenizer = train_tokenizer(tokenizer_type)
    if tokenizer_type == "sentencepiece":
        tokenizer.model.byte_fallback = True
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=tokenizer.get_vocab_size() + 8,
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        eos_token_id=2,
        **overrides,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Large weights sharpen attention and expose biases.
        weight.data += 0.2 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(model_directory, max_shard_size="300KB")
    tokenizer.save(str(model_directory / "tokenizer.json"))
    return model, tokenizer


def read_matrix_types(path):
    return {
        tensor.tensor_type.name
        for tensor in gguf.GGUFReader(path).tensors
        if len(tensor.shape) == 2
    }


@pytest.mark.parametrize(
    ("family", "tokenizer_type", "overrides"),
    [
        ("llama", "byte-level", {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("mistral", "sentencepiece", {"head_dim": 32, "sliding_window": None}),
        ("qwen2", "byte-level", {}),
        ("qwen3", "byte-level", {"head_dim": 32}),
    ],
)
def test_llama_cpp_logprobs_match_transformers(
    tmp_path, find_program, family, tokenizer_type, overrides
):
    model, tokenizer = save_model(tmp_path, family, tokenizer_type, **overrides)
    text = " ".join(["the old mill is not far", "a red door"] * 6)
    ids = tokenizer.encode(text).ids
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)

    scenario = {"model": str(tmp_path)}
    plan = make_engine_plan(
        "llamacpp", native_flags={"threads": 1}, scenario=scenario, accelerator=None
    )
    settings = Settings(engines={"llamacpp": (find_program("llama-server"),)})
    # A random model may sample an incomplete UTF-8 character, which llama.cpp does not send.
    body = {"prompt": text, "n_predict": 1, "n_probs": 10, "logit_bias": [[ids[-1], 100]]}
    with ServerPool(
        make_machine(gpus=0), settings, event_log_path=tmp_path / "engines.jsonl"
    ) as pool:
        url = pool.acquire_server(build_launch_config(plan, settings, None), plan).endpoint.url
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{url}/completion", json.dumps(body).encode()) as response:
            completion = json.load(response)

    assert completion["tokens_evaluated"] == len(ids)
    entries = completion["completion_probabilities"][0]["top_logprobs"]
    logprobs = {entry["id"]: entry["logprob"] for entry in entries}
    assert len(logprobs) == 10
    assert logprobs == pytest.approx(
        {token: expected[token].item() for token in logprobs}, abs=0.05
    )


@pytest.mark.parametrize(
    ("precision", "expected_type"), [("auto", "BF16"), ("float16", "F16"), ("q4_0", "Q4_0")]
)
def test_precision_is_preserved_unless_configured(tmp_path, precision, expected_type):
    save_model(tmp_path, dtype=torch.bfloat16)
    assert read_matrix_types(gguf_cache.ensure_gguf_file(str(tmp_path), precision)) == {
        expected_type
    }


def test_cached_file_is_reused_until_the_model_changes(tmp_path):
    model_directory = tmp_path / "model"
    save_model(model_directory)
    path = gguf_cache.ensure_gguf_file(str(model_directory), "auto")
    os.utime(path, (0, 0))
    assert gguf_cache.ensure_gguf_file(str(model_directory), "auto").stat().st_mtime == 0
    save_model(model_directory, dtype=torch.float16)
    assert read_matrix_types(gguf_cache.ensure_gguf_file(str(model_directory), "auto")) == {"F16"}


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"model_type": "gemma3"}, "model_type is gemma3"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "RoPE scaling is yarn"),
    ],
)
def test_unsupported_model_is_rejected_with_a_remedy(tmp_path, overrides, reason):
    save_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | overrides))
    with pytest.raises(InputError, match=f"{reason}.*engine_options.llamacpp.model") as error:
        gguf_cache.ensure_gguf_file(str(tmp_path), "auto")
    assert error.value.field_path == "engine_options.llamacpp.model"
    assert not list((tmp_path / "cache").rglob("*.gguf*"))


def test_corrupt_weights_are_reported(tmp_path):
    save_model(tmp_path)
    next(tmp_path.glob("*.safetensors")).write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match="corrupt weights"):
        gguf_cache.ensure_gguf_file(str(tmp_path), "auto")


def test_model_that_generates_invalid_utf8_is_measured(cli, find_program, tmp_path):
    find_program("llama-server")
    save_model(tmp_path / "model")  # Random weights, and one token in twelve is not UTF-8.
    result = cli(
        *("throughput", "--engine", "llamacpp", "--model", tmp_path / "model"),
        *("--isl", 8, "--osl", 16, "--concurrency", 2, "--num-requests", 16),
        *("--set", "engine_options.llamacpp.threads=1"),
    )
    assert result.code == 0, result.out + result.err
