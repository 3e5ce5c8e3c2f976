"""The machine-readable outputs of the commands that measure nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from golden_files import assert_matches_golden, describe_types, mask_values

RECIPE = """\
description: An example.
scenario:
  model: ./model
  gpu: H100
  target_isl: 128
  target_osl: 32
  target_concurrency: 4
engine: vllm
env: {NCCL_DEBUG: INFO}
llm_api_options: {max_batch_size: 8, cuda_graph_config: {enable_padding: true}}
engine_options: {vllm: {block-size: 32}}
"""
TEST_LIST = """\
- {recipe: example, name: trtllm, overrides: {engine: trtllm}}
- recipe: example
  name: buckets
  overrides: {engine: embedded, buckets.max_count: 2, benchmark.isl_range: [16, 128]}
- {recipe: example, name: refused, overrides: {llm_api_options.max_seq_len: 16}}
"""
DEPLOYMENT_CONFIG = {
    "configuration": {
        "2xL4": {
            "parameters": {"VLLM_PARAMS": "--max-model-len 1024 --dtype half"},
            "env": {"VLLM": {"NCCL_DEBUG": "INFO"}},
            "multi_model_deployment": [
                {"gpu_count": 1, "parameters": {"VLLM_PARAMS": "--quantization fp8"}}
            ],
        }
    }
}


@pytest.fixture(autouse=True)
def _write_recipe(project):
    project.write_file("recipes/example.yaml", RECIPE)


@pytest.fixture
def _size_from_headers(project, monkeypatch):
    """Make the sizing subprocess fail at its imports, which otherwise take several seconds."""
    weights = {"model.embed_tokens.weight": np.zeros((1024, 64), np.float16)}
    safetensors.numpy.save_file(weights, project.model / "model.safetensors")
    (project.directory / "stubs").mkdir()
    for package in ("torch", "transformers"):
        project.write_file(f"stubs/{package}.py", "raise ImportError\n")
    monkeypatch.setenv("PYTHONPATH", str(project.directory / "stubs"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.directory / "cache"))


def list_property_paths(schema, definitions, prefix=""):
    """Return the dotted path of each property. Definitions are named after classes, so omitted."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        remaining = {key: value for key, value in definitions.items() if key != name}
        return list_property_paths(definitions.get(name, {}), remaining, prefix)
    paths = set()
    for name, child in schema.get("properties", {}).items():
        paths |= list_property_paths(child, definitions, f"{prefix}{name}.") or {prefix + name}
    children = [schema.get("items"), schema.get("additionalProperties")]
    for child in children + schema.get("anyOf", []) + schema.get("oneOf", []):
        if isinstance(child, dict):
            paths |= list_property_paths(child, definitions, prefix)
    return paths


def test_plan_json(run_json, project):
    project.write_file("list.yml", TEST_LIST)
    plan = run_json("plan", "--recipe", "example", "--seed", 1)
    list_plans = run_json("plan", "--test-list", "list.yml", expected_code=1)
    for list_plan in list_plans:
        assert list_plan.pop("options").keys() >= plan["options"].keys() - {"buckets"}
    # tests/engines/launches.yaml has the commands and the files.
    assert_matches_golden(
        "plan", mask_values({"--recipe": plan, "--test-list": list_plans}, "command", "files")
    )


def test_recipes_json(run_json, project):
    rows = run_json("recipes")
    summary = run_json("recipes", "find", "--model", project.model, "--gpu", "H100")
    assert summary in rows
    assert run_json("recipes", "list", "example") == [summary]
    assert_matches_golden(
        "recipes",
        {
            "find": summary,
            "show": run_json("recipes", "show", "example"),
            "show --defaults": run_json("recipes", "show", "example", "--defaults"),
        },
    )


def test_schema_properties(cli):
    names_by_parent = {}
    for kind in ("recipe", "list"):
        schema = json.loads(cli("recipes", "schema", kind).out)
        for path in sorted(list_property_paths(schema, schema["definitions"], f"{kind}.")):
            parent, _, name = path.rpartition(".")
            names_by_parent.setdefault(parent, []).append(name)
    assert_matches_golden("schema", names_by_parent)


def test_dataset_file(cli):
    path = Path(cli("dataset", "--recipe", "example", "--num-requests", 2).out.strip())
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert_matches_golden("dataset", {str(path): describe_types(rows)})


@pytest.mark.usefixtures("_size_from_headers")
def test_fit_json(run_json):
    fit = run_json("fit", "model", "--gpu", "H100", "--tp", 2, "--gpu-memory-utilization", 0.8)
    assert_matches_golden("fit", mask_values(fit, "source"))


@pytest.mark.usefixtures("_size_from_headers")
def test_shapes_json(run_json, project, release_runs):
    # `measured` needs a stored result of the same model.
    for path in release_runs[-1].glob("cases/*/result.json"):
        path.write_text(path.read_text().replace("/srv/nightly-bench", str(project.directory)))
    project.write_file("deployment.json", json.dumps(DEPLOYMENT_CONFIG))
    arguments = {
        "estimate": ("--shape", "1xH100", "--estimate"),
        "recipe": ("--shape", "1xH100", "--isl", 128, "--osl", 32),
        "deployment config": ("--deployment-config", "deployment.json"),
    }
    shapes = {name: run_json("shapes", "model", *flags) for name, flags in arguments.items()}
    assert_matches_golden("shapes", mask_values(shapes, "params"))
