import json
import os
from pathlib import Path

import pytest
from stored_runs import make_recipe, make_result, store_run

from harness.sizing.memory import format_gib

CATALOG = """
shapes:
  big: {gpu_type: H100, gpu_count: 2}
  triple: {gpu_type: L40S, gpu_count: 3}
  small: {gpu_type: A10, gpu_count: 1, quantization: [bitsandbytes]}
  other: {gpu_type: P100, gpu_count: 1, gpu_memory_in_gbs: 16}
"""
DEPLOYMENT = {
    "shape": ["1XH100", "unlisted"],
    "configuration": {
        "1xh100": {
            "parameters": {"VLLM_PARAMS": "--max-model-len=4K --enforce-eager --dtype half"},
            "env": {"VLLM": {"A": "1", "HF_TOKEN": "hf_not_to_be_shown"}},
        },
        "2xL4": {
            "multi_model_deployment": [
                {"gpu_count": 1, "parameters": {"VLLM_PARAMS": "--api-key not_to_be_shown"}}
            ]
        },
    },
}


def get_params_by_shape(report):
    return {
        entry["shape_details"]["name"]: entry["configurations"][0]["deployment_params"]
        for entry in report["recommendations"]
    }


@pytest.fixture
def run_shapes(as_json, model):
    return lambda *flags, **config: get_params_by_shape(
        as_json("shapes", model("large", **config), *flags)
    )


def test_shapes_are_sorted_by_size_and_quantized_only_if_required(run_shapes):
    params = run_shapes()
    assert next(iter(params)) == "2xL4"
    assert params["1xL40S"]["params"] == "--max-model-len 32768 --quantization fp8"
    assert params["1xH100"]["params"] == "--max-model-len 32768"
    assert not {"2xH100", "1xA100-40GB"} & set(params)
    for entry in params.values():
        assert f"--max-model-len {entry['max_model_len']}" in entry["params"]


def test_context_is_reduced_before_precision(run_shapes):
    params = run_shapes("--shape", "1xH100", "--concurrency", 250)["1xH100"]
    assert (params["max_model_len"], params["quantization"]) == (8192, None)


def test_workload_sets_the_context_and_all_requests_must_fit(run_shapes):
    params = run_shapes("--gpu", "H100", "--isl", 8000, "--osl", 1000, "--concurrency", 1000)
    assert params["2xH100"]["max_model_len"] == 9216
    assert "1xH100" not in params


def test_catalog_defines_shapes_and_their_quantizations(run_shapes, tmp_path):
    (tmp_path / "custom.yaml").write_text(CATALOG)
    params = run_shapes("--catalogue", "custom.yaml")
    assert list(params) == ["small", "triple", "big"]
    assert params["small"]["quantization"] == "bitsandbytes"
    assert params["triple"]["params"].startswith("--pipeline-parallel-size 3")


def test_quantized_checkpoint_requires_a_gpu_that_supports_it(run_shapes):
    params = run_shapes(quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert list(params) == ["1xB200", "1xGB200"]
    assert "--quantization" not in params["1xB200"]["params"]


def test_remote_code_adds_a_flag_and_a_warning(cli, model):
    out = cli("shapes", model("large", auto_map={"AutoConfig": "remote.Config"})).out
    assert "32768 --trust-remote-code" in out
    assert "runs the model's code" in out


def test_shortfall_and_alternative_are_reported_if_nothing_fits(cli, model):
    result = cli("shapes", model("large"), "--shape", "1xA10", "--json")
    report = json.loads(result.out)
    assert (result.code, report["recommendations"]) == (1, [])
    assert "tokens need 2" in report["troubleshoot"]
    assert "would fit" in report["troubleshoot"]


def test_deployment_config_in_the_model_directory_replaces_the_estimate(cli, model):
    directory = model("unknown")
    Path(directory, "deployment_config.json").write_text(json.dumps(DEPLOYMENT, indent="\t"))
    out = cli("shapes", directory, "--json").out
    params = get_params_by_shape(json.loads(out))
    assert list(params) == ["2xL4", "1xH100", "unlisted"]
    assert (params["1xH100"]["max_model_len"], params["1xH100"]["weight_dtype"]) == (4096, "half")
    assert json.loads(out)["recommendations"][0]["multi_model_deployment"][0]["gpu_count"] == 1
    assert "not_to_be_shown" not in out


@pytest.mark.parametrize("example_number", [1, 2, 3])
def test_output_matches_oracle_examples(as_json, reference_data, example_number):
    directory = reference_data / "sizing/aqua"
    expected = json.loads((directory / f"deployment-{example_number}.expected.json").read_text())
    report = as_json(
        *("shapes", "example", "--catalogue", directory / "gpu_shapes_index.json"),
        *("--deployment-config", directory / f"deployment-{example_number}.json"),
    )
    params = get_params_by_shape(report)
    if example_number > 1:
        del params["BM.GPU.A100-V2.8"]  # Oracle loses it to a lower-case v.
    assert params == get_params_by_shape(expected)
    details = [entry["shape_details"] for entry in report["recommendations"]]
    assert all(entry["shape_details"] in details for entry in expected["recommendations"])


def test_recipe_that_covers_the_workload_replaces_the_estimate(as_json, model, tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/tuned.yaml").write_text(
        f"scenario: {{model: {model('large')}, gpu: H100, num_gpus: 2, target_isl: 1024,\n"
        "  target_osl: 256, target_concurrency: 8}\n"
        "engine: vllm\nllm_api_options: {max_seq_len: 1536}\n"
    )
    arguments = ("shapes", model("large"), "--shape", "2xH100", "--osl", 256, "--isl")
    report = as_json(*arguments, 1000)
    assert report["recommendations"][0]["source"] == "recipe tuned"
    assert get_params_by_shape(report)["2xH100"]["max_model_len"] == 1536
    assert "--port" not in get_params_by_shape(report)["2xH100"]["params"]
    assert as_json(*arguments, 4000)["recommendations"][0]["source"] == "estimate"


def test_measured_throughput_is_shown_in_the_row_of_its_shape(cli, model, tmp_path):
    store_run(tmp_path / "reports", [make_result(recipe=make_recipe(model=model("large")))])
    lines = cli("shapes", model("large")).out.splitlines()
    (line,) = [line for line in lines if "2,048 tok/s (vllm, 1024/256 x 32)" in line]
    assert line.startswith("1xH100")
    assert "tok/s" not in cli("shapes", model("large"), "--isl", 64, "--osl", 64).out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--shape", "4xA10", "--isl", 500, "--osl", 100], "--tensor-parallel-size 4"),
        (["--shape", "1xL40S"], "--quantization fp8"),
        (["--shape", "1xGaudi2"], "--max-model-len 32768"),
        (["--shape", "1xH100", "--deployment-config", "d.json"], "--enforce-eager"),
    ],
)
def test_the_written_recipe_passes_plan(cli, model, tmp_path, flags, expected):
    (tmp_path / "d.json").write_text(json.dumps(DEPLOYMENT))
    assert cli("shapes", model("large"), *flags, "--write", "new.yaml").code == 0
    plan_result = cli("plan", "--recipe", "new.yaml", "--json")
    assert plan_result.code == 0
    assert expected in json.loads(plan_result.out)["command"]
    text = (tmp_path / "new.yaml").read_text()
    assert "hf_not_to_be_shown" not in text
    assert "***" not in text


def test_an_existing_file_is_not_overwritten(cli, model, tmp_path):
    (tmp_path / "custom.yaml").write_text("original")
    assert cli("shapes", model("large"), "--write", "custom.yaml").code == 2
    assert (tmp_path / "custom.yaml").read_text() == "original"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{gpu_type: H100}", "has no gpu_count"),
        ("{gpu_type: H100, gpu_count: many}", "'many' must be an unquoted integer"),
        ("{gpu_type: Novel, gpu_count: 1}", "Add gpu_memory_in_gbs"),
        ("{gpu_type: H100, gpu_cuont: 1}", "Did you mean 'gpu_count'"),
    ],
)
def test_invalid_catalog_is_rejected_with_its_line_number(cli, model, tmp_path, entry, message):
    (tmp_path / "custom.yaml").write_text(f"shapes:\n  one: {entry}\n")
    err = cli("shapes", model("large"), "--catalogue", "custom.yaml").err
    assert "custom.yaml:2" in err
    assert message in err


@pytest.mark.parametrize("gpu", ["H100", "Gaudi3"])
@pytest.mark.parametrize("version", ["0.19.0", "0.36.0"])
def test_defaults_follow_the_installed_vllm_as_in_fit(
    as_json, model, tmp_path, monkeypatch, version, gpu
):
    metadata_directory = tmp_path / f"venv/lib/python3/site-packages/vllm-{version}.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    (tmp_path / "venv/bin").mkdir()
    (tmp_path / "venv/bin/vllm").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    pool_bytes = as_json("fit", model("large"), "--gpu", gpu)["kv_pool_bytes"]
    (entry,) = as_json("shapes", model("large"), "--shape", f"1x{gpu}")["recommendations"]
    (configuration,) = entry["configurations"]
    assert f"KV pool of {format_gib(pool_bytes)}" in configuration["recommendation"]
    assert "utilization" not in configuration["deployment_params"]["params"]


def test_configured_utilization_is_always_a_flag(run_shapes):
    params = run_shapes("--shape", "1xH100", "--gpu-memory-utilization", 0.92)
    assert "--gpu-memory-utilization 0.92" in params["1xH100"]["params"]
