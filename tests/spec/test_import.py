import json
from pathlib import Path

import pytest
import yaml

from harness.spec.lists import ListOptions, read_list
from harness.spec.settings import Settings

OPTIONS = {
    "tensor_parallel_size": 2,
    "max_batch_size": 8,
    "brand_new": {"label": "1e4", "layers": [-1]},
    "env_overrides": {"A": "1"},
    "kv_cache_config": {"dtype": "fp8"},
}
SCENARIO = {"isl": 64, "osl": 8, "concurrency": 4}
SCENARIO_FLAGS = [argument for name, value in SCENARIO.items() for argument in (f"--{name}", value)]
PERF_SANITY = """
metadata: {model_name: qwen3_8b, supported_gpus: [H100, B200]}
server_configs:
- name: new
  server_env_var: A=1 B='x y'
  client_env_var: HF_TOKEN=hf_abcdef
  max_batch_size: 4
  client_configs:
  - {name: one, concurrency: 4, iterations: 3, isl: 100, osl: 10, random_range_ratio: 0.5}
  - {name: two, dataset_file: private.json}
  - {name: other, benchmark_client: agentx}
- name: old
  model_name: private_model
  tp: 4
  ep: 2
  moe_backend: CUTLASS
  max_batch_size: 16
  client_configs: [{concurrency: 2}]
"""
LEGACY_RECIPE = """
scenario: {model: a/b, target_isl: 8, target_osl: 4, target_concurrency: 2, profile: p, tp_size: 2}
env: {A: 1}
config: {max_batch_size: 4, kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.5}}
overrides: {kv_cache_config: {free_gpu_memory_fraction: 0.8}}
"""


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    Path(path).write_text(text)
    return path


def read_recipe(name):
    return yaml.safe_load(Path(f"recipes/{name}.yaml").read_text())


def read_planned_options(cli, name):
    """Return the content of the options file for trtllm-serve."""
    result = cli("plan", "--recipe", name, "--json")
    plan = json.loads(result.out)
    assert (result.code, plan["command"].split()[0]) == (0, "trtllm-serve"), result.err
    return yaml.safe_load(plan["files"]["llm_api_options.yaml"])


def assert_options_preserved(options, source):
    for key, value in source.items():
        if key == "kv_cache_free_gpu_memory_fraction":
            assert options["kv_cache_config"]["free_gpu_memory_fraction"] == value
        elif key == "cuda_graph_config":
            assert_same_graphs(options, value)
        elif key == "env_overrides":
            assert options[key] == {name: str(text) for name, text in value.items()}
        elif isinstance(value, dict):
            assert_options_preserved(options[key], value)
        elif key != "backend" or key in options:  # At the top, it is a flag.
            assert options[key] == value, key


def assert_same_graphs(options, requested):
    """The plan lists explicit sizes, without those that the engine would drop."""
    graphs = options["cuda_graph_config"]
    assert graphs["enable_padding"] == requested["enable_padding"]
    largest = requested.get("max_batch_size") or max(requested["batch_sizes"])
    assert max(graphs["batch_sizes"]) == min(largest, options.get("max_batch_size", largest))


@pytest.fixture
def lookup(cli):
    write_file("upstream/configs/a.yaml", OPTIONS)
    entry = {"model": "acme/Big-1.5B", "config_path": "configs/a.yaml"}
    full_entry = entry | SCENARIO | {"gpu": "H200_SXM", "num_gpus": 2}
    entries = [
        full_entry,
        full_entry | {"config_path": "configs/gone.yaml"},
        entry | {"disagg": True},
    ]
    write_file("upstream/configs/curated.yaml", [entry | {"gpu_compatibility": "B200, GB200"}])
    return write_file("upstream/configs/lookup.yaml", entries)


def test_a_lookup_entry_reaches_the_engine_with_every_option(cli, lookup):
    result = cli("recipes", "import", lookup)
    assert "Skipped 1: the file that config_path names is missing" in result.out
    assert "Skipped 1: a disaggregated server" in result.out
    name = cli("recipes", "find", "--model", "acme/big-1.5b", "--gpu", "NVIDIA H200").out.strip()
    assert name == "big-1.5b-2xh200-isl64-osl8-c4"
    assert_options_preserved(read_planned_options(cli, name), OPTIONS)


def test_flags_set_missing_fields_and_filter_entries(cli, lookup):
    curated = "upstream/configs/curated.yaml"
    assert "Pass --isl, --osl, --concurrency" in cli("recipes", "import", curated).err
    assert cli("recipes", "import", curated, *SCENARIO_FLAGS, "--gpu", "h100").code == 1
    assert cli("recipes", "import", curated, lookup, *SCENARIO_FLAGS, "--gpu", "gb200").code == 0
    (path,) = Path("recipes").iterdir()
    assert path.stem == "big-1.5b-a-gb200-isl64-osl8-c4"
    assert read_recipe(path.stem)["scenario"]["gpu"] == "gb200"


def test_a_file_of_options_needs_a_model_too(cli, lookup):
    cli("recipes", "import", "upstream/configs/a.yaml", "--model", "acme/m", *SCENARIO_FLAGS)
    recipe = read_recipe("a-isl64-osl8-c4")
    assert recipe["engine_options"] == {"trtllm": {"brand_new": OPTIONS["brand_new"]}}
    assert recipe["llm_api_options"] | recipe["engine_options"]["trtllm"] == OPTIONS


def test_nothing_is_overwritten_unless_forced(cli, lookup):
    cli("recipes", "import", lookup)
    assert "Unchanged" in cli("recipes", "import", lookup).out
    (path,) = Path("recipes").iterdir()
    path.write_text("edited")
    result = cli("recipes", "import", lookup, write_file("earlier.yaml", LEGACY_RECIPE))
    assert (result.code, str(path) in result.err) == (2, True)
    assert [file.read_text() for file in Path("recipes").iterdir()] == ["edited"]
    assert "Replaced" in cli("recipes", "import", lookup, "--force").out


def test_each_client_of_a_perf_sanity_file_becomes_a_recipe(cli):
    result = cli("recipes", "import", write_file("s.yaml", PERF_SANITY))
    recipe = read_recipe("s-new-one")
    assert recipe["env"] == {"A": "1", "B": "x y"}
    assert recipe["benchmark"] == {"num_requests": 12, "isl_range": [50, 150], "osl_range": [5, 15]}
    assert recipe["llm_api_options"] == {"max_batch_size": 4}
    assert "Not applied: dataset_file: private.json" in read_recipe("s-new-two")["description"]
    assert "Skipped 1: it needs another load generator" in result.out
    assert "hf_abcdef" not in result.out + str(recipe)
    options = read_planned_options(cli, "s-old-con2_iter1_isl1024_osl1024")
    assert (options["tensor_parallel_size"], options["moe_expert_parallel_size"]) == (4, 2)
    assert (options["moe_config"], options["kv_cache_config"]["dtype"]) == (
        {"backend": "CUTLASS"},
        "fp8",
    )
    assert options["cuda_graph_config"]["batch_sizes"][-1] == 16


@pytest.mark.parametrize(
    ("test", "expected_ids"),
    [
        ("test_e2e[aggr_upload-s-new]", ["s-new-one", "s-new-two"]),
        ("test_perf[perf_sanity-s-new:two,old]", ["s-new-two", "Unknown model"]),
        ("test_perf[perf_sanity_upload-s]", ["s-new-one", "s-new-two", "Unknown model"]),
    ],
)
def test_a_perf_sanity_id_runs_the_imported_recipes(cli, test, expected_ids):
    cli("recipes", "import", write_file("s.yaml", PERF_SANITY))
    entries = read_list(Path(write_file("l.txt", f"perf/t.py::{test}")), Settings(), ListOptions())
    assert [getattr(entry, "reason", entry.id)[:13] for entry in entries] == expected_ids


def test_a_legacy_layout_is_rejected_until_it_is_imported(cli):
    write_file("old/r.yaml", LEGACY_RECIPE)
    write_file("old/list.yml", "- perf/test_perf.py::test_perf[recipe-r]")
    assert "recipebench recipes import" in cli("plan", "--test-list", "old/list.yml").err
    cli("recipes", "import", "old/r.yaml")
    assert cli("plan", "--test-list", "old/list.yml").code == 0
    recipe = read_recipe("r")
    assert (recipe["engine"], recipe["benchmark"]) == ("trtllm", {"num_requests": 512})
    assert recipe["llm_api_options"] == {
        "tensor_parallel_size": 2,
        "max_batch_size": 4,
        "kv_cache_config": {"dtype": "fp8", "free_gpu_memory_fraction": 0.8},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {model: m, config_path: ../x.yaml}", "f.yaml:1: config_path"),
        ("- a\n- b", "needs no import"),
        (PERF_SANITY.replace("isl: 100", "isl: 8k"), "f.yaml:9: isl should be"),
        (PERF_SANITY.replace("A=1", "A"), "f.yaml:5: server_env_var"),
        (PERF_SANITY.replace("name: two", "name: one"), "also produces a recipe f-new-one"),
        (LEGACY_RECIPE.replace("size: 4", "size: 0"), "f.yaml:4: llm_api_options.max_batch_size"),
    ],
    ids=lambda text: text[-20:],
)
def test_an_invalid_source_is_reported_and_nothing_is_written(cli, text, message):
    assert message in cli("recipes", "import", write_file("f.yaml", text)).err
    assert not Path("recipes").exists()


def test_a_recipe_name_cannot_escape_the_output_directory(cli):
    cli(
        "recipes",
        "import",
        write_file("s.yaml", PERF_SANITY.replace("name: new", "name: /../../new")),
    )
    assert len(list(Path("recipes").glob("*.yaml"))) == 3


def import_files(cli, *arguments):
    result = cli("recipes", "import", *arguments)
    names = [Path(text).stem for text in result.out.splitlines() if text.startswith("Wrote ")]
    return result.out, names


@pytest.mark.parametrize(
    ("file", "flags", "skip_message"),
    [
        ("database/lookup.yaml", [], "Skipped 185: the file"),
        ("curated/lookup.excerpt.yaml", SCENARIO_FLAGS, "Skipped 2: a disaggregated"),
    ],
)
def test_real_lookups_reach_trtllm_serve(cli, reference_data, file, flags, skip_message):
    root = reference_data / "tensorrt-llm"
    path = root / "examples/configs" / file
    output, names = import_files(cli, path, *flags)
    entries = [entry for entry in yaml.safe_load(path.read_text()) if not entry.get("disagg")]
    configs = list(filter(Path.exists, (root / entry["config_path"] for entry in entries)))
    assert (len(names), skip_message in output) == (7, True)
    for name, config in zip(names, configs, strict=True):
        assert_options_preserved(
            read_planned_options(cli, name), yaml.safe_load(config.read_text())
        )


def test_real_perf_sanity_files_reach_trtllm_serve(cli, reference_data):
    paths = sorted(reference_data.glob("tensorrt-llm/tests/scripts/perf-sanity/aggregated/*"))
    _, names = import_files(cli, *paths)
    servers = [
        server for path in paths for server in yaml.safe_load(path.read_text())["server_configs"]
    ]
    sources = [server for server in servers for _ in server["client_configs"]]
    assert len(names) == 8
    for name, server in zip(names, sources, strict=True):
        non_option_keys = ("name", "model_name", "server_env_var", "client_configs")
        assert_options_preserved(
            read_planned_options(cli, name),
            {key: value for key, value in server.items() if key not in non_option_keys},
        )


def test_every_recipe_of_pull_request_8990_reaches_trtllm_serve(cli, reference_data):
    paths = sorted(reference_data.glob("tensorrt-llm/pr8990/*/*.yaml"))
    assert len(paths) == 5
    for path in paths:
        assert cli("recipes", "import", path, "--force").code == 0
        source = yaml.safe_load(path.read_text())
        options = source.get("config") or source.get("llm_api_config") or source["llm_api_options"]
        assert_options_preserved(read_planned_options(cli, path.stem), options)
        assert read_recipe(path.stem).get("env", {}) == {
            key: str(value) for key, value in source["env"].items()
        }
