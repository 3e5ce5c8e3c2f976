import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from sized_models import LARGE_OTHER_PARAMETERS, LARGE_PROJECTION_PARAMETERS, write_headers

from harness.errors import InputError
from harness.models.hub import read_config
from harness.sizing import structure
from harness.sizing.checkpoint import compute_model_size, estimate_model_size
from harness.sizing.model_size import LayerCache
from harness.sizing.structure_worker import _try_build_structure

EXPERT_PARAMETERS = 2 * 8 * 3 * 128 * 256
ATTENTION_PARAMETERS = 2 * 128 * (128 + 64 + 64 + 128)


def make_scheme(targets=("Linear",), ignore=("lm_head",), **weights):
    group = {"targets": targets, "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ignore}


def test_size_from_a_config_counts_every_parameter(model):
    assert compute_model_size(model("large")).checkpoint_bytes == 2 * (
        LARGE_PROJECTION_PARAMETERS + LARGE_OTHER_PARAMETERS
    )


@pytest.mark.parametrize(
    ("settings", "name", "bits"),
    [
        ({"quant_method": "fp8"}, "fp8", 8),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "fp8", 8 + 32 / 256),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "awq", 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, "gptq", 3 + 19 / 32),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", 4.5),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes", 4.5),
        (make_scheme(num_bits=4, type="int", group_size=32), "gptq", 4.5),
        (make_scheme(num_bits=4, type="float", group_size=32), "mxfp4", 4.25),
        (make_scheme(num_bits=8, type="int"), "int8", 8),
    ],
)
def test_quantization_adds_scales_and_excludes_embeddings(model, settings, name, bits):
    size = compute_model_size(model("large", quantization_config=settings))
    assert size.formats == (name,)
    assert size.checkpoint_bytes == pytest.approx(
        LARGE_PROJECTION_PARAMETERS * bits / 8 + 2 * LARGE_OTHER_PARAMETERS, 1e-3
    )


@pytest.mark.parametrize(
    ("skipped_modules", "saved_bytes"),
    [
        (["self_attn"], EXPERT_PARAMETERS),
        (["re:.*self_attn.*"], EXPERT_PARAMETERS),
        (["model.layers.*.self_attn"], EXPERT_PARAMETERS),
        (["language_model.model.layers.0.*"], (EXPERT_PARAMETERS + ATTENTION_PARAMETERS) / 2),
        (
            ["model.layers.1.block_sparse_moe.experts.0.w1"],
            EXPERT_PARAMETERS / 2 + ATTENTION_PARAMETERS,
        ),
        (["gate"], EXPERT_PARAMETERS + ATTENTION_PARAMETERS),
    ],
)
def test_skipped_modules_are_matched_by_any_alias(model, skipped_modules, saved_bytes):
    unquantized_bytes = compute_model_size(model("moe")).checkpoint_bytes
    settings = {"quant_method": "fp8", "modules_to_not_convert": skipped_modules}
    size = compute_model_size(model("moe", quantization_config=settings))
    assert unquantized_bytes - size.checkpoint_bytes == saved_bytes


def test_mxfp4_applies_only_to_experts(model):
    unquantized_bytes = compute_model_size(model("moe")).checkpoint_bytes
    size = compute_model_size(model("moe", quantization_config={"quant_method": "mxfp4"}))
    assert unquantized_bytes - size.checkpoint_bytes == EXPERT_PARAMETERS * (16 - 4.25) / 8


def test_modelopt_settings_file_is_read(model):
    unquantized_bytes = compute_model_size(directory := model("moe")).checkpoint_bytes
    layers = {"model.layers.0.block_sparse_moe.experts": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quantized_layers": layers, "kv_cache_quant_algo": "FP8"}
    Path(directory, "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    size = compute_model_size(directory)
    assert unquantized_bytes - size.checkpoint_bytes == EXPERT_PARAMETERS / 2 * (16 - 4.5) / 8
    assert size.uses_fp8_cache


@pytest.mark.parametrize(
    ("name", "caches"),
    [
        ("tiny", [LayerCache(2, 32)] * 2),
        ("windowed", [LayerCache(2, 32, window_tokens=128), LayerCache(2, 32)]),
        ("latent", [LayerCache(1, 40)] * 2),
        ("nested", [LayerCache(8, 256)]),
    ],
)
def test_layer_caches_are_detected(model, name, caches):
    assert list(compute_model_size(model(name)).dimensions.caches) == caches


def test_a_recurrent_layer_has_a_state_and_no_keys(model):
    recurrent, attention = compute_model_size(model("hybrid")).dimensions.caches
    assert (recurrent.elements_per_head, attention) == (0, LayerCache(2, 32))
    assert recurrent.state_bytes >= 4 * 8 * 8 * 2


def test_multi_token_prediction_layers_add_a_note(model):
    assert "multi-token prediction" in compute_model_size(model("latent")).notes[0]


def test_unknown_architecture_is_rejected_without_running_its_code(model, structure_cache):
    with pytest.raises(InputError, match="NovelForCausalLM, is unknown to transformers"):
        compute_model_size(model("unknown"))
    assert not (structure_cache / "executed").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"quantization_config": {"quant_method": "novel"}},
            "quantization 'novel' is not supported",
        ),
        ({"quantization_config": "fp8"}, "invalid value"),
        ({"num_hidden_layers": 10**9}, "limit of 2048"),
    ],
)
def test_unsupported_config_is_rejected(model, overrides, message):
    with pytest.raises(InputError, match=message):
        compute_model_size(model("tiny", **overrides))


def test_headers_take_precedence_and_exclude_unused_tensors(model):
    directory = Path(model("unknown", quantization_config={"quant_method": "novel"}))
    shards = {
        "a.safetensors": {
            "model.embed_tokens.weight": ("BF16", 1024, 64),
            "model.layers.0.mlp.up_proj.qweight": ("I32", 8, 128),
        },
        "b.safetensors": {"model.layers.2.eh_proj.weight": ("BF16", 64, 128)},
    }
    for name, tensors in shards.items():
        write_headers(directory / name, tensors)
    index = {"weight_map": {tensor: name for name in shards for tensor in shards[name]}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    size = compute_model_size(str(directory))
    assert size.checkpoint_bytes == 2 * 1024 * 64 + 4 * 8 * 128
    assert "16,384 more bytes" in " ".join(size.notes)
    assert "unverified" in " ".join(size.notes)


def test_git_lfs_pointer_falls_back_to_the_config(model):
    directory = model("tiny")
    Path(directory, "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "config" in compute_model_size(directory).source


def test_small_models_headers_and_cached_configs_need_no_torch(model):
    with_headers = Path(model("large", vocab_size=32000))
    write_headers(with_headers / "model.safetensors", {"lm_head.weight": ("BF16", 32000, 16384)})
    script = (
        "import subprocess, sys; subprocess.run = None\n"
        "from harness.sizing.checkpoint import estimate_model_size, compute_model_size\n"
        "estimate_model_size(sys.argv[1]), estimate_model_size(sys.argv[2])\n"
        "compute_model_size(sys.argv[3])\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    models = [model("tiny", vocab_size=999), with_headers, model("hybrid")]
    assert subprocess.check_output([sys.executable, "-c", script, *models], text=True) == "set()\n"


def test_estimate_is_close_to_the_exact_size(model):
    directory = model("tiny")
    assert estimate_model_size(directory).checkpoint_bytes == pytest.approx(
        compute_model_size(directory).checkpoint_bytes, rel=0.01
    )


def test_estimate_reads_the_modelopt_settings_of_quantized_weights(model):
    directory = Path(model("large"))
    tensors = {"model.layers.0.mlp.up_proj.weight": ("F8_E4M3", 98304, 16384)}
    write_headers(directory / "model.safetensors", tensors)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (directory / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    size = estimate_model_size(str(directory))
    assert (size.formats, size.uses_fp8_cache) == (("fp8",), True)


def test_build_failures_are_cached_by_type_and_not_by_message(model, monkeypatch):
    encoder_decoder = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5"}
    failing_decoder = read_config(model("tiny", hidden_act="relu9 is unknown to torch"))
    configs = [encoder_decoder, failing_decoder]
    with monkeypatch.context() as patch:  # A subprocess would import transformers again.
        patch.setattr(structure, "_build_in_subprocess", partial(map, _try_build_structure))
        unsupported_reason, failure_reason = structure.load_structures(configs)
    assert "encoder-decoder" in unsupported_reason
    assert "is unknown to" in failure_reason
    monkeypatch.setattr(structure, "_BUILD_TIMEOUT_S", 0)  # Only cached results remain available.
    assert structure.load_structures(configs) == [unsupported_reason, "the build exceeded 0 s"]
