import runpy
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest
from sized_models import LARGE_OTHER_PARAMETERS, LARGE_PROJECTION_PARAMETERS

from harness.devices.machine import GIB
from harness.sizing.catalog import parse_flags
from harness.sizing.gpus import find_gpu

accuracy = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[2] / "benchmarks/sizing_accuracy.py")
)
WEIGHT_BYTES = 2 * (LARGE_PROJECTION_PARAMETERS + LARGE_OTHER_PARAMETERS)
TOKEN_BYTES = 4 * 4 * 2 * 128 * 2


@pytest.fixture
def run_fit(as_json, model):
    return lambda *flags, name="large": as_json("fit", model(name), "--gpu", "H100", *flags)


def test_estimates_match_real_checkpoints_and_vllm_logs(reference_data):
    models = accuracy.load_models(reference_data / "sizing")
    assert max(map(abs, accuracy.compute_weight_errors(models).values())) < 0.01
    errors = accuracy.compute_startup_errors(models)
    held_out = [error for error in errors if error.model != accuracy.CALIBRATION_MODEL]
    assert len(held_out) > 15
    assert mean(abs(error.kv_pool) for error in held_out) < 0.03
    assert mean(abs(error.concurrency) for error in held_out) < 0.03


def test_kv_pool_is_the_budget_minus_fixed_memory(run_fit):
    report = run_fit("--max-model-len", 8192, "--gpu-memory-utilization", 0.8)
    fixed_bytes = report["gpu_weights_bytes"] + report["activation_bytes"] + report["runtime_bytes"]
    assert report["weights_bytes"] == WEIGHT_BYTES
    assert report["kv_pool_bytes"] + fixed_bytes == pytest.approx(0.8 * 79.19 * GIB, rel=1e-3)
    assert report["max_concurrency"] == report["kv_pool_bytes"] // (8192 * TOKEN_BYTES)


@pytest.mark.parametrize(
    ("flags", "weight_bytes", "token_bytes"),
    [
        (["--tp", 2], WEIGHT_BYTES / 2, TOKEN_BYTES / 2),
        (["--tp", 8], WEIGHT_BYTES / 8, TOKEN_BYTES / 4),  # Four KV heads: each is on two ranks.
        (["--pp", 4], LARGE_PROJECTION_PARAMETERS / 2 + LARGE_OTHER_PARAMETERS, TOKEN_BYTES / 4),
        (["--quantization", "fp8"], WEIGHT_BYTES - LARGE_PROJECTION_PARAMETERS, TOKEN_BYTES),
        (["--dtype", "float32"], 2 * WEIGHT_BYTES, 2 * TOKEN_BYTES),
        (["--kv-cache-dtype", "fp8"], WEIGHT_BYTES, TOKEN_BYTES / 2),
    ],
)
def test_options_change_the_memory_per_gpu(run_fit, flags, weight_bytes, token_bytes):
    report = run_fit(*flags)
    assert report["gpu_weights_bytes"] == pytest.approx(weight_bytes, rel=0.01)
    assert report["kv_bytes_per_token"] == token_bytes


def test_mla_cache_is_replicated_on_every_rank(run_fit):
    assert run_fit("--tp", 2, name="latent")["kv_bytes_per_token"] == 2 * 40 * 2


def test_sliding_window_limits_the_cache_per_request(run_fit):
    report = run_fit("--max-model-len", 2048, "--max-num-batched-tokens", 128, name="windowed")
    assert report["kv_bytes_per_request"] == (2048 + 256) * 2 * 32 * 2


def test_expert_parallelism_shards_the_experts(run_fit):
    unsharded, sharded = run_fit(name="moe"), run_fit("--ep", 4, name="moe")
    assert sharded["tp"] == 4
    assert sharded["gpu_weights_bytes"] < 0.3 * unsharded["gpu_weights_bytes"]


def test_shortfall_is_reported_if_the_model_does_not_fit(cli, model):
    result = cli("fit", model("large"), "--gpu", "NVIDIA L4")
    assert result.code == 1
    assert "It does not fit: each GPU needs 2" in result.out


def test_recipe_sets_the_gpu_and_options(as_json, model, tmp_path):
    (tmp_path / "r.yaml").write_text(
        f"scenario: {{model: {model('large')}, gpu: L40S, num_gpus: 2, target_isl: 8,\n"
        "  target_osl: 8, target_concurrency: 1}\n"
        "engine: vllm\nengine_options: {vllm: {gpu-memory-utilization: 0.8}}\n"
    )
    report = as_json("fit", "--recipe", "r.yaml", "--max-model-len", 4096)
    assert [report[key] for key in ("gpu", "tp", "utilization")] == ["L40S", 2, 0.8]
    assert report["max_model_len"] == 4096


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tp", 3], "128 attention heads are not divisible by 3"),
        (["--pp", 5], "only 4 layers for 5"),
        (["--ep", 2], "no experts"),
        (["--gpu", "H10"], "Did you mean 'H100'"),
        (["--gpu", "H100 NVL"], "--gpu-memory"),
        (["--gpu-memory-utilization", 90], "as in 0.9"),
        (["--quantization", "awq"], "requires a pre-quantized checkpoint"),
        (["--dtype", "int4"], "should be auto"),
        (["--recipe", "tinyllama-1b"], "either MODEL or --recipe"),
    ],
)
def test_invalid_flag_is_rejected(cli, model, flags, message):
    result = cli("fit", model("large"), *flags)
    assert (result.code, message in result.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100_sxm", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("a100", "A100-80GB"),
        ("GB200", "GB200"),
        ("HL-325L", "Gaudi3"),
    ],
)
def test_gpu_is_found_by_its_common_names(name, expected_name):
    assert find_gpu(name).name == expected_name


def test_gaudi_recipe_is_sized_with_the_limits_of_its_gaudi_plan(as_json, model, tmp_path):
    (tmp_path / "r.yaml").write_text(
        f"scenario: {{model: {model('large')}, gpu: Gaudi3, target_isl: 128, target_osl: 128,\n"
        "  target_concurrency: 4}\nengine: vllm\n"
    )
    report, plan = (as_json(command, "--recipe", "r.yaml") for command in ("fit", "plan"))
    flags = parse_flags(plan["command"])
    assert report["max_batch_size"] == int(flags["max-num-seqs"])
    assert report["max_num_tokens"] == int(flags["max-num-batched-tokens"])
