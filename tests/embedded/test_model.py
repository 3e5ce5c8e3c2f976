"""The engine's outputs match those of transformers, and unsupported models are rejected."""

import json

import pytest
import torch
import transformers
from embedded_engines import (
    BUCKET_OPTIONS,
    GRAPH_OPTIONS,
    OUTPUT_LENGTHS,
    PROMPTS,
    compute_decode_logits,
    create_engine,
    generate_outputs,
)
from tiny_models import write_tiny_model

from harness.devices import host
from harness.embedded.codec import TextCodec
from harness.errors import DeviceError, InputError

SMOLLM2_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500.0}),
    "linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 8}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_theta": 1e6}),
}


def generate_reference(reference, prompt, output_length):
    tokens = torch.tensor([prompt])
    output = reference.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=output_length,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    return output[0, len(prompt) :].tolist()


def write_checkpoint(model_directory, family="llama", **overrides):
    """Write sharded random weights, large enough that every tensor affects the output."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(
        write_tiny_model(model_directory, family, **overrides)
    )
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in reference.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(name.endswith("norm.weight")), std=0.2)
    reference.save_pretrained(model_directory, max_shard_size="300KB")
    return reference


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    family, overrides = MODELS[request.param]
    model_directory = tmp_path_factory.mktemp(request.param)
    reference = write_checkpoint(model_directory, family, **overrides)
    return model_directory, [
        generate_reference(reference, *request)
        for request in zip(PROMPTS, OUTPUT_LENGTHS, strict=True)
    ]


def test_unbatched_output_matches_transformers(checkpoint):
    model_directory, expected = checkpoint
    assert (
        generate_outputs(create_engine(model_directory, max_batch_size=1), PROMPTS, OUTPUT_LENGTHS)
        == expected
    )


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="mixed"),
        pytest.param({"max_num_tokens": 16}, id="chunked"),
        pytest.param({"kv_max_tokens": 256}, id="small-cache"),
        pytest.param(GRAPH_OPTIONS, id="graph-sizes"),
    ],
)
def test_batched_output_matches_transformers(checkpoint, options):
    model_directory, expected = checkpoint
    engine = create_engine(model_directory, **options)
    engine.runner.cache.data.fill_(torch.nan)
    assert generate_outputs(engine, PROMPTS, OUTPUT_LENGTHS) == expected


def test_padding_to_buckets_changes_no_token(checkpoint):
    model_directory, expected = checkpoint
    engine = create_engine(model_directory, **BUCKET_OPTIONS)
    engine.runner.cache.data.fill_(torch.nan)
    assert generate_outputs(engine, PROMPTS, OUTPUT_LENGTHS) == expected
    assert engine.runner.counters["tokens_padding"] > 0
    assert engine.runner.counters["shape_misses"] == 0


@pytest.mark.parametrize("name", ["llama3", "linear-rope"])
def test_rope_settings_are_read_from_older_configs_too(name, tmp_path):
    family, overrides = MODELS[name]
    reference = write_checkpoint(tmp_path, family, **overrides)
    write_tiny_model(tmp_path, family, **overrides)
    assert generate_outputs(create_engine(tmp_path), [PROMPTS[4]], [8]) == [
        generate_reference(reference, PROMPTS[4], 8)
    ]


def test_smollm2_matches_transformers_unbatched_and_with_chunked_prefill():
    texts = ["The capital of France is", "def fibonacci(n):", "One, two, three, four. " * 9]
    prompts, output_lengths = list(map(TextCodec(SMOLLM2_MODEL).encode_text, texts)), [8, 10, 6]
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM2_MODEL, dtype=torch.float32
    )
    expected = [
        generate_reference(reference, *request)
        for request in zip(prompts, output_lengths, strict=True)
    ]
    engine = create_engine(SMOLLM2_MODEL, max_num_tokens=32)
    assert generate_outputs(engine, prompts[:1], output_lengths[:1]) == expected[:1]
    assert generate_outputs(engine, prompts, output_lengths) == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_logits_stay_close_to_float32(dtype, tmp_path):
    write_checkpoint(tmp_path)
    float32_logits = compute_decode_logits(create_engine(tmp_path), PROMPTS[:4])
    half_logits = compute_decode_logits(create_engine(tmp_path, dtype=dtype), PROMPTS[:4])
    assert (float32_logits - half_logits).norm() < 0.1 * float32_logits.norm()


def test_dummy_weights_are_the_same_in_every_launch(tmp_path):
    model_directory = write_tiny_model(tmp_path)
    first, second = (
        generate_outputs(
            create_engine(model_directory, load_format="dummy"), PROMPTS, OUTPUT_LENGTHS
        )
        for _ in range(2)
    )
    assert first == second
    assert len(set(first[0])) > 1


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_auto_dtype_is_bfloat16_only_with_native_cpu_support(
    has_bf16, dtype, tmp_path, monkeypatch
):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("flags: avx512f" + " avx512_bf16" * has_bf16)
    engine = create_engine(write_tiny_model(tmp_path), load_format="dummy", dtype="auto")
    assert engine.get_runtime_info()["dtype"] == dtype


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'.*llama, mistral, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "has no 'low_freq_factor'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 64}, "<= 64"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "weights need .* GiB"),
    ],
)
def test_an_unsupported_model_is_rejected(overrides, message, tmp_path):
    with pytest.raises((InputError, DeviceError), match=message):
        create_engine(write_tiny_model(tmp_path, **overrides), load_format="dummy")


def test_errors_name_missing_corrupt_or_mismatched_weights(tmp_path):
    with pytest.raises(InputError, match="load_format: dummy"):
        create_engine(write_tiny_model(tmp_path))
    write_checkpoint(tmp_path)
    with pytest.raises(InputError, match=r"has no tensor model\.layers\.2\."):
        create_engine(write_tiny_model(tmp_path, num_hidden_layers=3))
    with pytest.raises(InputError, match=r"shape \(1024, 64\), but config.json implies \(99, 64\)"):
        create_engine(write_tiny_model(tmp_path, vocab_size=99))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shard = tmp_path / index["weight_map"]["lm_head.weight"]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{shard.name} cannot be read"):
        create_engine(write_tiny_model(tmp_path))


def test_a_cache_too_small_for_one_request_is_rejected(tmp_path):
    with pytest.raises(DeviceError, match="holds 64 tokens, but one request may need 256"):
        create_engine(write_tiny_model(tmp_path), load_format="dummy", kv_max_tokens=64)


def test_a_context_that_exceeds_memory_is_rejected_before_allocation(tmp_path):
    with pytest.raises(DeviceError, match=r"lower llm_api_options\.max_seq_len"):
        create_engine(write_tiny_model(tmp_path), load_format="dummy", max_seq_len=2**40)


def test_unavailable_cuda_raises_instead_of_falling_back_to_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="Install a CUDA build"):
        create_engine(write_tiny_model(tmp_path), load_format="dummy", device="cuda")
