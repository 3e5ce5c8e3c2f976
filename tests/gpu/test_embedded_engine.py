"""The embedded engine on CUDA. Each test also runs on the CPU, to validate the test itself."""

import csv
import os
import subprocess
import sys

import pytest
import torch
import yaml
from embedded_engines import (
    BUCKET_OPTIONS,
    GRAPH_OPTIONS,
    OUTPUT_LENGTHS,
    PROMPTS,
    compute_decode_logits,
    create_engine,
    generate_outputs,
    make_random_prompts,
)
from tiny_models import write_tiny_model

from harness.embedded.batch import BatchBlock, pack_inputs
from harness.embedded.scheduler import SequenceState

GRAPH_SIZES = [1, 2, 3, 4, 8, 16, 24]
MODELS = {
    "grouped-heads": {"head_dim": 128},
    "single-heads": {"head_dim": 64, "num_key_value_heads": 4},
    "qwen3": {"model_type": "qwen3"},
    "window": {"model_type": "mistral", "sliding_window": 24},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=MODELS)
def make_engine(request, device, tmp_path):
    model_directory = write_tiny_model(tmp_path, **MODELS[request.param])
    return lambda **options: create_engine(
        model_directory, device=device, load_format="dummy", **options
    )


@pytest.mark.parametrize(
    "shapes", [GRAPH_OPTIONS, GRAPH_OPTIONS | BUCKET_OPTIONS], ids=["sizes", "buckets"]
)
def test_graph_output_matches_eager_mode_in_float32(make_engine, shapes):
    expected = generate_outputs(make_engine(), PROMPTS, OUTPUT_LENGTHS)
    assert generate_outputs(make_engine(**shapes), PROMPTS, OUTPUT_LENGTHS) == expected


def test_every_graph_size_matches_eager_mode_in_bfloat16(make_engine, device):
    engine = make_engine(
        dtype="bfloat16", graph_sizes=GRAPH_SIZES, max_batch_size=24, max_num_tokens=2048
    )
    runner, is_cuda = engine.runner, device == "cuda"
    assert engine.get_runtime_info()["cuda_graphs_captured"] == (len(GRAPH_SIZES) if is_cuda else 0)
    for step_count, size in enumerate(GRAPH_SIZES, start=1):
        for prompt in make_random_prompts(*range(40, 40 + size)):
            engine.add_sequence(SequenceState(prompt, 2))
        engine.run_step()
        chunks = engine.scheduler.schedule_step()
        shape = (BatchBlock(size, 1, engine.config.max_seq_len if is_cuda else 40 + size),)
        with torch.inference_mode():
            packed = torch.from_numpy(pack_inputs(chunks, shape)).to(device)
            eager_tokens = engine.model(packed, shape, runner.cache).max(-1).indices.tolist()
        assert [output.token for output in engine.run_step()] == eager_tokens
        assert runner.counters["decode_steps_planned"] == step_count


@pytest.mark.parametrize("shapes", [{}, {"prompt_buckets": [(8, 160)]}], ids=["exact", "padded"])
def test_bfloat16_logits_stay_close_to_float32(make_engine, device, shapes):
    """On CUDA this compares FlashAttention with the portable attention."""
    reference = compute_decode_logits(make_engine(max_num_tokens=2048), PROMPTS)
    engine = make_engine(max_num_tokens=2048, dtype="bfloat16", **shapes)
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        assert engine.get_runtime_info()["attention"] == "flash"
    errors = (compute_decode_logits(engine, PROMPTS) - reference).norm(dim=-1) / reference.norm(
        dim=-1
    )
    assert errors.max() < 0.05


def test_a_test_list_runs_end_to_end(device, tmp_path):
    lengths = {"target_isl": 96, "target_osl": 24, "target_concurrency": 6}
    recipe = {
        "scenario": {"model": str(write_tiny_model(tmp_path / "model"))} | lengths,
        "benchmark": {"num_requests": 24, "isl_stdev": 16, "osl_stdev": 4},
        "llm_api_options": {"load_format": "dummy"},
        "engine_options": {"embedded": {"threads": 1}},
    }
    (tmp_path / "graphs.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "buckets.yaml").write_text(yaml.safe_dump(recipe | {"buckets": {"max_count": 4}}))
    block = {
        "condition": {"terms": {"accelerator": device}},
        "tests": ["graphs.yaml", "buckets.yaml"],
    }
    (tmp_path / "list.yml").write_text(yaml.safe_dump({"version": "0.0.1", "checks": [block]}))
    device_env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "perf", "--test-list", "list.yml"],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | device_env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    with (tmp_path / "reports/latest/summary.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["status"], float(row["graph_hit_rate"])) for row in rows] == [("ok", 1)] * 2
    assert all(float(row["padding_share"]) > 0 for row in rows)
    assert all(row["device"].startswith("CPU") == (device == "cpu") for row in rows)
    assert all(bool(row.get("gpu_memory_peak_gib")) == (device == "cuda") for row in rows)
