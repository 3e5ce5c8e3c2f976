import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml

from harness.spec.database import PACKAGE_DIRECTORY
from harness.spec.lists import ListOptions, read_list
from harness.spec.schema import SCHEMA_BUILDERS
from harness.spec.settings import Settings

RECIPE = "scenario: {model: acme/m, target_isl: 64, target_osl: 8, target_concurrency: 4}\n"
BUNDLED_RECIPES = sorted((PACKAGE_DIRECTORY / "recipes").glob("*.yaml"))
BUNDLED_LISTS = sorted((PACKAGE_DIRECTORY / "test_lists").glob("*.yml"))
CONFIGS = {
    "llama-8b": "llama-3.1-8b",
    "llama-70b": "llama-3.1-70b",
    "qwen3-32b": "qwen3-32b",
    "gpt-oss-20b": "gpt-oss-20b",
    "deepseek-r1": "deepseek-v3",
}


def write_file(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


def format_recipe_for_gpu(gpu):
    return RECIPE.replace("}", f", gpu: {gpu}}}")


def test_the_listing_has_user_and_bundled_recipes_and_reports_invalid_ones(cli):
    write_file("recipes/smollm2-cpu.yaml", RECIPE + "evidence: {output_tok_s: 5}")
    write_file("recipes/broken.yaml", "scenario: 5")
    result = cli("recipes")
    rows = {line.split()[0]: line.split() for line in result.out.splitlines()}
    assert (rows["smollm2-cpu"][2], rows["smollm2-cpu"][-1]) == ("acme/m", "yes")
    assert rows["tinyllama-1b"][-1] == "never"
    assert "broken.yaml:1" in result.err
    assert len(json.loads(cli("recipes", "list", "ACME", "--json").out)) == 1


@pytest.mark.parametrize("flags", [[], ["--defaults"]])
def test_show_output_round_trips(cli, flags):
    write_file(
        "r.yaml", RECIPE + "env: {A: 1.10}\nllm_api_options: {revision: '1e4', cuda_graph_config: }"
    )
    write_file("copy.yaml", cli("recipes", "show", "r.yaml", *flags).out)
    first, copy = (
        cli("recipes", "show", path, "--defaults").out for path in ("r.yaml", "copy.yaml")
    )
    assert first == copy
    assert "revision: '1e4'" in copy


def test_show_hides_secrets(cli):
    write_file("r.yaml", RECIPE + "env: {HF_TOKEN: hf_abcdef}")
    assert "HF_TOKEN: '***'" in cli("recipes", "show", "r.yaml").out


@pytest.mark.parametrize(
    ("gpu", "expected_name"),
    [("h100", "a"), ("H100_SXM", "a"), ("NVIDIA H100 80GB HBM3", "a"), ("H20", "anywhere")],
)
def test_find_normalizes_gpu_names_and_prefers_a_gpu_specific_recipe(cli, gpu, expected_name):
    for name, text in {
        "a": format_recipe_for_gpu("H100"),
        "b": format_recipe_for_gpu("H200"),
        "anywhere": RECIPE,
    }.items():
        write_file(f"recipes/{name}.yaml", text)
    assert cli("recipes", "find", "--model", "acme/m", "--gpu", gpu).out == f"{expected_name}\n"


def test_find_reports_ambiguous_matches_or_the_nearest_recipes(cli):
    write_file("recipes/a.yaml", format_recipe_for_gpu("H100"))
    write_file("recipes/b.yaml", format_recipe_for_gpu("H200").replace("64", "128"))
    ambiguous_result = cli("recipes", "find", "--model", "acme/m")
    assert (ambiguous_result.code, ambiguous_result.out) == (2, "")
    assert "a: gpu H100, isl 64\n  b: gpu H200, isl 128" in ambiguous_result.err
    unmatched_result = cli("recipes", "find", "--model", "acme/m", "--gpu", "h200", "--isl", "100")
    assert (unmatched_result.code, unmatched_result.out) == (2, "")
    assert (
        "nearest:\n  b: isl 128, not 100\n  a: gpu H100, not h200; isl 64, not 100"
        in unmatched_result.err
    )


def test_check_reports_every_error_with_its_line(cli):
    write_file("recipes/good.yaml", RECIPE)
    write_file("recipes/typo.yaml", RECIPE.replace("scenario", "senario") + "engine: vllm")
    write_file("recipes/gate.yaml", RECIPE + "gate: {tolerances: {ttft: 0.1}}")
    write_file("recipes/data.yaml", RECIPE + "benchmark: {dataset: gone.jsonl}")
    write_file(
        "test_lists/a.yml", "- recipe: good\n  overrides:\n    llm_api_options.max_seq_len: 16"
    )
    write_file("test_lists/b.txt", "other.py::test_x\nfull:B200/nothing")
    write_file("test_lists/waives.txt", "good[isl:1] XFAIL\ngood SKIP why")
    result = cli("recipes", "check")
    assert result.code == 1
    for expected in (
        "typo.yaml:1: senario: unknown key",
        "gate.yaml:2: gate.tolerances: Unknown metric 'ttft'",
        "gone.jsonl: no such file",
        "a.yml:3: A request can reach 72 tokens",
        "b.txt:2: Unknown recipe 'nothing'",
        "waives.txt:2: put the argument of SKIP",
        "7 files, 4 cases, 6 problems",
    ):
        assert expected in result.out
    assert cli("recipes", "check", "recipes/good.yaml").code == 0


def test_check_fails_without_files(cli):
    assert cli("recipes", "check").code == 2
    assert cli("recipes", "check", "gone.yaml").code == 1


def test_the_bundled_recipes_and_lists_pass_the_check(cli):
    result = cli(
        "recipes", "check", PACKAGE_DIRECTORY / "recipes", PACKAGE_DIRECTORY / "test_lists"
    )
    assert (result.code, len(result.out.splitlines())) == (0, 1), result.out


@pytest.mark.parametrize(
    ("gpu", "count", "case_count"),
    [("H100 80GB HBM3", 1, 4), ("H100 80GB HBM3", 8, 8), ("H200", 8, 2), ("HL-325L", 8, 2)],
)
def test_the_nightly_list_selects_cases_that_fit_the_machine(gpu, count, case_count):
    kind = "hpu" if gpu.startswith("HL") else "cuda"
    facts = {"gpu": gpu, "system_gpu_count": count, "gpu_memory": 81559, "accelerator": kind}
    entries = read_list(
        PACKAGE_DIRECTORY / "test_lists/llm_perf_nightly.yml", Settings(), ListOptions(facts)
    )
    assert len(entries) == case_count
    assert all(case.recipe.num_gpus <= count for case in entries)


@pytest.mark.parametrize(("family", "config"), CONFIGS.items())
def test_a_bundled_recipe_fits_in_memory_at_its_concurrency(cli, reference_data, family, config):
    paths = [path for path in BUNDLED_RECIPES if path.stem.startswith(family)]
    assert paths
    for path in paths:
        scenario = yaml.safe_load(path.read_text())["scenario"]
        (model := Path(scenario["model"])).mkdir(parents=True, exist_ok=True)
        shutil.copy(reference_data / f"sizing/configs/{config}.json", model / "config.json")
        fit = json.loads(cli("fit", "--recipe", path.stem, "--json").out)
        assert fit["max_concurrency"] >= scenario["target_concurrency"]


def is_valid(kind, text):
    return jsonschema.Draft7Validator(SCHEMA_BUILDERS[kind]()).is_valid(yaml.safe_load(text))


@pytest.mark.parametrize("kind", SCHEMA_BUILDERS)
def test_the_schema_files_are_current(cli, kind):
    stored = (Path(__file__).parents[2] / f"schemas/{kind}.schema.json").read_text()
    jsonschema.Draft7Validator.check_schema(json.loads(stored))
    assert cli("recipes", "schema", kind).out == stored, "Regenerate with `recipes schema`."


def test_the_schemas_accept_the_bundled_files():
    assert all(is_valid("recipe", path.read_text()) for path in BUNDLED_RECIPES)
    assert all(is_valid("list", path.read_text()) for path in BUNDLED_LISTS)


@pytest.mark.parametrize(
    ("kind", "text", "expected_valid"),
    [
        ("recipe", RECIPE.replace("}", ", num_requests: 5, isl_stdev: 2, gpu: 4090}"), True),
        ("recipe", RECIPE + "env: {A: 1, B: 0.5, C: true}", True),
        ("recipe", RECIPE + "llm_api_options: {max_num_seqs: 4, enforce_eager: true}", True),
        ("recipe", RECIPE + "llm_api_options: {moe_config: {backend: AUTO}}", True),
        ("recipe", RECIPE + "llm_api_options: {brand_new: 1}", False),
        ("recipe", RECIPE + "llm_api_options: {cuda_graph_config: null}", True),
        ("recipe", RECIPE + "env:\nbenchmark:\ndescription:", True),
        ("recipe", RECIPE + "benchmark: {isl_range: [1, 9]}", True),
        ("recipe", RECIPE + "benchmark: {isl_range: [0, 9]}", False),
        ("recipe", RECIPE + "llm_api_options: {max_num_seqs: 0}", False),
        ("recipe", RECIPE + "benchmark: {sead: 1}", False),
        ("list", "smollm2-cpu", True),
        ("list", "tests: [smollm2-cpu SKIP]", True),
        ("list", "- {recipe: smollm2-cpu, matrix: {'isl, osl': [[8, 4]], engine: vllm}}", True),
        ("list", "x: [{condition: {ranges: {n: {gte: '1'}}}, tests: smollm2-cpu}]", True),
        ("list", "- {recipe: smollm2-cpu, matrx: {}}", False),
        ("list", "- {condition: {ranges: {n: {above: 1}}}, tests: [smollm2-cpu]}", False),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_schema_agrees_with_the_parser(cli, kind, text, expected_valid):
    write_file("f.yaml", text)
    assert (is_valid(kind, text), cli("recipes", "check", "f.yaml").code == 0) == (
        expected_valid,
        expected_valid,
    )


def test_check_rejects_an_unknown_engine_that_the_schema_allows(cli):
    write_file("f.yaml", text := RECIPE + "engine: vlm")
    assert is_valid("recipe", text)
    process = cli("recipes", "check", "f.yaml")
    assert process.code != 0
    assert re.search(
        r"f.yaml:\d+: .*unknown engine 'vlm'. Did you mean 'vllm'", process.out + process.err
    )
