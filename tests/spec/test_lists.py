import pytest

from harness.errors import InputError
from harness.spec.case import COMMAND_LINE, SkippedCase
from harness.spec.database import find_list
from harness.spec.document import Node
from harness.spec.layers import parse_facts
from harness.spec.lists import ListOptions, read_case, read_list
from harness.spec.settings import Settings

H100 = {"gpu": "H100 80GB HBM3", "system_gpu_count": 8, "compute_capability": 9.0, "fp8": True}
RECIPE = "scenario: {model: m, target_isl: 8, target_osl: 4, target_concurrency: 2}"


@pytest.fixture
def read_entries(tmp_path):
    (tmp_path / "recipes").mkdir()
    for name in "ab":
        (tmp_path / f"recipes/{name}.yaml").write_text(RECIPE)

    def write_and_read(text, name="list.yml", facts=H100, **options):
        (tmp_path / name).write_text(text)
        return read_list(tmp_path / name, Settings(tmp_path), ListOptions(facts, **options))

    return write_and_read


def get_ids(entries):
    return [entry.id for entry in entries]


@pytest.mark.parametrize(
    "text",
    [
        "a\nb\n",
        "- a\n- b",
        "- recipes/a.yaml\n- perf/test_perf.py::test_perf[recipe-b]",
        "perf/test_perf.py::test_perf[recipe-a]  # first\nb",
        "- recipe: a\n- b\n- a",
        "tests: [a, b]",
        "version: 0.0.1\nnightly:\n- tests: [a]\n- condition:\n  tests: [b]",
    ],
)
def test_every_list_format_yields_the_same_cases(read_entries, text):
    assert get_ids(read_entries(text)) == ["a", "b"]


@pytest.mark.parametrize(
    ("condition", "is_selected"),
    [
        ("ranges: {system_gpu_count: {gte: 8, lte: '8.0'}}", True),
        ("ranges: {system_gpu_count: {gt: 8}}", False),
        ("ranges: {compute_capability: {lt: 10}}", True),
        ("wildcards: {gpu: ['*a100*', '*h100*']}", True),
        ("wildcards: {gpu: 'h200*'}", False),
        ("terms: {fp8: true, compute_capability: 9}", True),
        ("terms: {fp8: true}, wildcards: {gpu: '*b200*'}", False),
        ("terms: {stage: post_merge, fp8: false}", False),
    ],
)
def test_a_block_is_selected_if_all_its_clauses_are_true(read_entries, condition, is_selected):
    assert (
        get_ids(read_entries(f"- a\n- {{condition: {{{condition}}}, tests: [b]}}"))
        == ["a", "b"][: 1 + is_selected]
    )


def test_a_matrix_names_and_sets_each_point(read_entries):
    text = """
- recipe: a
  overrides: {benchmark: {seed: 3}}
  matrix:
    engine: [vllm]
    isl, osl: [[128, 16], [512, 32]]
    concurrency: [1, 8]
"""
    entries = read_entries(text)
    assert get_ids(entries)[::3] == [
        "a[seed:3-vllm-isl:128-osl:16-concurrency:1]",
        "a[seed:3-vllm-isl:512-osl:32-concurrency:8]",
    ]
    recipe = entries[3].recipe
    assert (recipe.scenario.target_osl, recipe.concurrency, recipe.benchmark.seed) == (32, 8, 3)


def test_the_engine_flag_collapses_an_engine_axis(read_entries):
    text = "- {recipe: a, matrix: {engine: [vllm, sglang]}}"
    (case,) = read_entries(text, flags={"engine": Node("llamacpp", COMMAND_LINE)})
    assert (case.id, case.recipe.engine) == ("a", "llamacpp")


def test_a_secret_is_redacted_in_an_id(read_entries):
    assert get_ids(read_entries("- {recipe: a, overrides: {env.HF_TOKEN: hf_abcdef}}")) == [
        "a[env.HF_TOKEN]"
    ]
    assert get_ids(read_entries("- {recipe: a, overrides: {env.MY_MODE: fast}}")) == [
        "a[env.MY_MODE:hidden.e891]"
    ]


def test_a_public_value_is_in_the_id_and_public_names_is_not(read_entries):
    text = "- {recipe: a, overrides: {env.MY_MODE: fast, public_names: [MY_MODE]}}"
    assert get_ids(read_entries(text)) == ["a[env.MY_MODE:fast]"]


def test_matrix_points_with_colliding_digests_stay_distinct(read_entries):
    values = ", ".join(f"value{number}" for number in range(1000))
    case_ids = get_ids(read_entries(f"- {{recipe: a, matrix: {{env.X: [{values}]}}}}"))
    assert len(set(case_ids)) == 1000
    assert any(id.endswith("-2]") for id in case_ids)


def test_the_reproduce_command_selects_a_case_with_hidden_overrides(read_entries, tmp_path):
    text = """
- condition: {wildcards: {gpu: none}}
  tests: [{recipe: a, name: x, matrix: {isl: [8, 16]}, overrides: {env.X: first}}]
- tests: [{recipe: a, name: x, matrix: {isl: [8, 16]}, overrides: {env.X: second}}]
"""
    flags = {"isl": Node(4, COMMAND_LINE)}
    (case,) = read_entries(text, flags=flags)
    assert " --case 'x[isl:8]@4' " in case.reproduce_command
    assert "second" not in case.reproduce_command
    path, settings = tmp_path / "list.yml", Settings(tmp_path)
    assert read_case(path, "x[isl:8]@4", settings, flags).recipe == case.recipe
    with pytest.raises(InputError, match=r"Pass one of: x\[isl:8\]@3, x\[isl:8\]@4"):
        read_case(path, "x[isl:8]", settings, {})
    with pytest.raises(InputError, match=r"no case 'x\[isl:9\]'\. Did you mean"):
        read_case(path, "x[isl:9]", settings, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "- a\n- smollm-cpu",
            "list.yml:2: Unknown recipe 'smollm-cpu'. Did you mean 'smollm2-cpu'",
        ),
        ("- a\n- {condition: {terms: {fp8: no}}, tests: [nothing]}", "list.yml:2: Unknown recipe"),
        ("- {condition: {terms: {fp88: yes}}, tests: [a]}", "unknown fact 'fp88'. Did you mean"),
        ("- {condition: {terms: {fp8: no}}, tests: [a]}", "no tests for this machine:\n.*fp8 is"),
        ("- {condition: {range: {}}, tests: [a]}", "Did you mean 'ranges'"),
        ("- {recipe: a, matrx: {}}", "Did you mean 'matrix'"),
        ("- recipe: a\n  overrides:\n    isl: 0", "list.yml:3: scenario.target_isl"),
        ("- {recipe: a, matrix: {isl: []}}", "has no values"),
        ("- {recipe: a, matrix: {'isl, osl': [1, 2]}}", "needs lists of 2 values"),
        ("- a\n- {recipe: b, name: a, overrides: {seed: 1}}", "list.yml:1 has another case a"),
        (f"- {{recipe: a, matrix: {{isl: &n {[*range(1, 200)]}, osl: *n}}}}", "limit is 20,000"),
        ("- a SKIP because", r"SKIP \(because\)"),
        ("- a TIMEOUT (soon)", "number of minutes"),
        ("- a TIMEOUT (0)", "number of minutes"),
        ("a\n% if gpu:\nb", "list.yml:2: .*Mako templates"),
        (RECIPE, "this is a recipe"),
        ("# nothing", "has no tests"),
    ],
    ids=lambda text: text[-24:],
)
def test_invalid_input_is_reported_with_its_line(read_entries, text, message):
    with pytest.raises(InputError, match=message):
        read_entries(text)


def test_markers_are_parsed(read_entries):
    text = "a TIMEOUT (1.5) ISOLATION XFAIL (bug (7))\n\nb SKIP (later) # x"
    case, skipped_case = read_entries(text, name="list.txt")
    assert case.recipe.benchmark.timeouts.case_s == 90
    assert (case.is_isolated, case.expected_failure) == (True, "bug (7)")
    assert skipped_case == SkippedCase("b", "later", is_waived=True)


def test_a_reason_may_contain_a_marker_or_a_url(read_entries):
    (entry,) = read_entries(
        "a SKIP (hits TIMEOUT (9), see https://x.test/1#note) # b", name="list.txt"
    )
    assert entry.reason == "hits TIMEOUT (9), see https://x.test/1#note"


def test_blocks_may_repeat_a_test_with_another_timeout(read_entries):
    (case,) = read_entries("- tests: [a TIMEOUT (1)]\n- tests: [a TIMEOUT (2)]")
    assert case.recipe.benchmark.timeouts.case_s == 60


def test_blocks_for_different_machines_may_use_one_name(read_entries):
    block = "- {condition: {terms: {fp8: %s}}, tests: [{recipe: a, name: x, overrides: {isl: %d}}]}"
    text = "\n".join([block % ("yes", 1), block % ("no", 2)])
    assert (get_ids(read_entries(text)), get_ids(read_entries(text, facts=None))) == (
        ["x"],
        ["x", "x"],
    )


@pytest.mark.parametrize(
    ("platform", "is_waived"), [("H100_PCIe", True), ("sm90", True), ("B200", False)]
)
def test_a_waive_may_name_a_platform(read_entries, tmp_path, platform, is_waived):
    (waives := tmp_path / "waives.txt").write_text(f"full:{platform}/a[isl:2] SKIP (broken)")
    entries = read_entries("- {recipe: a, matrix: {isl: [1, 2]}}", waives_path=waives)
    assert [isinstance(entry, SkippedCase) for entry in entries] == [False, is_waived]


def test_duplicate_recipe_names_are_reported_with_both_paths(read_entries, tmp_path):
    (tmp_path / "recipes/old").mkdir()
    (tmp_path / "recipes/old/a.yml").write_text(RECIPE)
    with pytest.raises(InputError, match=r"a\.yaml and .*a\.yml have the same name"):
        read_entries("a")


def test_the_bundled_list_has_a_block_for_each_accelerator(tmp_path):
    settings = Settings(tmp_path)
    path = find_list("llm_perf_recipe_db.yml", settings)
    cpu_cases = read_list(path, settings, ListOptions({"accelerator": "cpu"}))
    gpu_cases = read_list(path, settings, ListOptions({"accelerator": "cuda"}))
    assert {case.recipe.scenario.model for case in cpu_cases} == {
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    }
    assert any(case.recipe.buckets for case in cpu_cases)
    scenario = gpu_cases[0].recipe.scenario
    assert (scenario.target_isl, scenario.target_osl, scenario.target_concurrency) == (
        1024,
        256,
        32,
    )


def test_the_files_of_tensorrt_llm_pull_request_8990_load_unchanged(reference_data, tmp_path):
    path = reference_data / "tensorrt-llm/pr8990/final/llm_perf_recipe_db.yml"
    (case,) = read_list(path, Settings(tmp_path), ListOptions(H100))
    assert case.id == "tinyllama-test"
    assert case.recipe.benchmark.num_requests == 128
    assert case.recipe.env == {"TLLM_WORKER_USE_SINGLE_PROCESS": "1"}
    assert case.recipe.scenario.model == "TinyLlama/TinyLlama-1.1B-Chat-v1.0"


@pytest.mark.parametrize(
    ("name", "expected_id"),
    [("1.10", "1.10"), ("no", "no"), ("1e3", "1e3"), ("", "a"), ("null", "a"), ("' '", "a")],
)
def test_a_case_name_is_read_as_written(read_entries, name, expected_id):
    assert get_ids(read_entries(f"- recipe: a\n  name: {name}\n")) == [expected_id]


@pytest.mark.parametrize(
    ("entry", "message"),
    [("{recipe: a, name: [b]}", "name should be text"), ("recipe:", "has no `recipe`")],
)
def test_a_name_or_recipe_that_is_not_text_is_rejected(read_entries, entry, message):
    with pytest.raises(InputError, match=f"list.yml:1: .*{message}"):
        read_entries(f"- {entry}\n")


@pytest.mark.parametrize("kind", ["terms", "wildcards"])
@pytest.mark.parametrize(("version", "expected_ids"), [("12.10", ["a", "b"]), ("12.1", ["a"])])
def test_a_version_in_a_condition_keeps_its_trailing_zero(
    read_entries, kind, version, expected_ids
):
    text = f"- a\n- condition: {{{kind}: {{cuda: 12.10}}}}\n  tests: [b]\n"
    facts = parse_facts([f"cuda={version}"], "--perf-fact")
    assert get_ids(read_entries(text, facts=facts)) == expected_ids


def test_text_fields_of_a_recipe_are_read_as_written(read_entries):
    overrides = "{model: 1.10, gpu: 4090, engine_options.vllm: {revision: 12e345, seed: 1.50}}"
    [case] = read_entries(f"- {{recipe: a, name: b, overrides: {overrides}}}")
    assert (case.recipe.scenario.model, case.recipe.scenario.gpu) == ("1.10", "4090")
    assert case.recipe.engine_options["vllm"] == {"revision": "12e345", "seed": 1.5}


@pytest.mark.parametrize(
    "key",
    [
        *("llm_api_options.kv_cache_config", "llm_api_options.moe_config", "engine_options.vllm"),
        *("benchmark.timeouts", "gate.tolerances", "buckets.prompt"),
    ],
)
def test_an_empty_nested_section_is_absent(read_entries, key):
    [expected] = read_entries("- a")
    [case] = read_entries(f"- recipe: a\n  overrides:\n    {key}:\n      # b: 1\n")
    assert case.recipe == expected.recipe


def test_an_infinite_rate_is_a_closed_loop(read_entries):
    entry = "{recipe: a, overrides: {arrivals: gamma}, name: b, matrix: {rate: [4, inf, .inf]}}"
    finite, *infinite = read_entries(f"- {entry}")
    assert (finite.recipe.benchmark.rate, finite.recipe.concurrency) == (4, None)
    assert get_ids(infinite) == ["b[rate:inf]", "b[rate:.inf]"]
    assert [case.recipe for case in infinite] == [read_entries("- a")[0].recipe] * 2
    [case] = read_entries(
        "- {recipe: a, overrides: {rate: inf, concurrency: null, num_requests: 9}}"
    )
    assert case.recipe.concurrency == 9
