import shlex
from pathlib import Path

import pytest
import typer

from harness.cli.recipe_flags import inject_sweep
from harness.errors import InputError
from harness.spec.recipe import Recipe

RECIPE = """\
scenario:
  model: org/model
  target_isl: 128
  target_osl: 64
  target_concurrency: 8
"""


@pytest.fixture
def load_case(tmp_path, monkeypatch):
    """Return a function that writes `text` to `r.yaml`, and builds a case from it and flags."""
    monkeypatch.chdir(tmp_path)

    def parse_flags(text, *flags, mode=None):
        cases, app = [], typer.Typer()
        app.command()(inject_sweep(lambda sweep, settings: cases.extend(sweep), mode))
        if text is not None:
            Path("r.yaml").write_text(text)
            flags = ("--recipe", "r.yaml", *flags)
        app(list(flags), standalone_mode=False)
        return cases[0]

    return parse_flags


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            RECIPE + "benchmrk: {seed: 1}",
            "r.yaml:6: benchmrk: unknown key. Did you mean 'benchmark'",
        ),
        (RECIPE.replace("target_osl", "target_ols"), "r.yaml:4: .*Did you mean 'target_osl'"),
        (RECIPE.replace("128", "8k"), r"r.yaml:3: scenario.target_isl: .*'8k'.*plain digits"),
        (RECIPE.replace("128", "1,024"), r"r.yaml:3: .*'1,024'"),
        (RECIPE.replace("128", "no"), "r.yaml:3: .*not yes or no"),
        (RECIPE.replace("128", "0"), "r.yaml:3: .*greater than or equal to 1"),
        (RECIPE.replace("8\n", "1e9\n"), "less than or equal to 65536"),
        (RECIPE.replace("  model: org/model\n", ""), "scenario.model: is required"),
        (RECIPE + "llm_api_options: {max_batch_sise: 1}", "Did you mean 'max_batch_size'"),
        (RECIPE + "  seed: 1\nbenchmark: {seed: 2}", "r.yaml:7: benchmark.seed contradicts"),
        (
            RECIPE + "  num_gpus: 2\nllm_api_options: {tensor_parallel_size: 4}",
            "r.yaml:6: .*need 4",
        ),
        (RECIPE + "benchmark: 5", "r.yaml:6: benchmark: should be lines of"),
        (RECIPE + "env: {A=1}", "r.yaml:6: env: has an invalid variable name"),
        ("", "the recipe is empty"),
        ("- a", "a recipe should be lines of"),
    ],
    ids=lambda text: text[-24:],
)
def test_invalid_input_is_reported_with_its_line(load_case, text, message):
    with pytest.raises(InputError, match=message):
        load_case(text)


@pytest.mark.parametrize(
    ("options", "expected_options"),
    [
        ("max_num_seqs: 4, max_batch_size: 4", {"max_batch_size": 4}),
        (
            "max_model_len: 8k, max_num_batched_tokens: 2K",
            {"max_seq_len": 8000, "max_num_tokens": 2048},
        ),
        (
            "enable_prefix_caching: true, block_size: 32, kv_cache_config: {dtype: fp8}",
            {
                "kv_cache_config": {
                    "enable_block_reuse": True,
                    "tokens_per_block": 32,
                    "dtype": "fp8",
                }
            },
        ),
        ("enforce_eager: true", {"cuda_graph_config": None}),
        (
            "enforce_eager: false, cuda_graph_config: {batch_sizes: [2]}",
            {"cuda_graph_config": {"batch_sizes": [2]}},
        ),
        ("async_scheduling: false", {"disable_overlap_scheduler": True}),
        ("data_parallel_size: 4", {"tensor_parallel_size": 4, "enable_attention_dp": True}),
        ("gpu_memory_utilization: 0.85", {"gpu_memory_utilization": 0.85}),
        ("kv_cache_free_gpu_memory_fraction: 0.5", {"kv_cache_free_gpu_memory_fraction": 0.5}),
        ("moe_config: {backend: AUTO}", {"moe_config": {"backend": "AUTO"}}),
    ],
)
def test_options_are_stored_under_their_canonical_names(load_case, options, expected_options):
    recipe = load_case(RECIPE + f"llm_api_options: {{{options}}}").recipe
    assert recipe.dump_resolved()["llm_api_options"] == expected_options
    assert Recipe.model_validate(recipe.dump_resolved()).dump_resolved() == recipe.dump_resolved()


@pytest.mark.parametrize(
    ("first_line", "second_line", "message"),
    [
        ("dtype: auto", "swap_space: 4", r"swap_space: unknown key\..* engine_options\.vllm\."),
        ("dtype: auto", "kv_cache_config: {x: 1}", r"kv_cache_config\.x: .*engine_options\.vllm"),
        ("dtype: auto", "cuda_graph_config: {x: 1}", r"cuda_graph_config\.x: .*engine_options"),
        ("dtype: auto", "enforce-eager: true", "enforce-eager: .*Did you mean 'enforce_eager'"),
        ("dtype: auto", "block_size: 0", "block_size: should be greater than or equal to 1"),
        ("dtype: auto", "enforce_eager: 3", r"enforce_eager: should be true or false \(found 3"),
        ("max_batch_size: 1", "max_num_seqs: 2", "max_num_seqs: 2 contradicts max_batch_size: 1"),
        ("kv_cache_config: {dtype: auto}", "kv_cache_dtype: fp8", "kv_cache_dtype: .*contradicts"),
        (
            "cuda_graph_config: {max_batch_size: 4}",
            "enforce_eager: true",
            "enforce_eager: .*contra",
        ),
        ("cuda_graph_config: null", "enforce_eager: false", "enforce_eager: .*contradicts"),
        (
            "tensor_parallel_size: 2",
            "data_parallel_size: 2",
            "data_parallel_size: .*engine_options",
        ),
        (
            "kv_cache_config: {free_gpu_memory_fraction: 0.8}",
            "gpu_memory_utilization: 0.8",
            "gpu_memory_utilization: 0.8 contradicts kv_cache_config.free_gpu_memory_fraction",
        ),
    ],
)
def test_an_invalid_option_is_reported_with_its_line(load_case, first_line, second_line, message):
    with pytest.raises(InputError, match=rf"r\.yaml:9: llm_api_options\.{message}"):
        load_case(RECIPE + f"engine: vllm\nllm_api_options:\n  {first_line}\n  {second_line}")


@pytest.mark.parametrize(
    ("options", "override", "expected_options"),
    [
        ("max_num_seqs: 4", "max_batch_size=8", {"max_batch_size": 8}),
        ("max_batch_size: 4", "max_num_seqs=8", {"max_batch_size": 8}),
        (
            "kv_cache_dtype: fp8",
            "kv_cache_config.dtype=auto",
            {"kv_cache_config": {"dtype": "auto"}},
        ),
        (
            "kv_cache_config: {free_gpu_memory_fraction: 0.5, dtype: fp8}",
            "gpu_memory_utilization=0.8",
            {"kv_cache_config": {"dtype": "fp8"}, "gpu_memory_utilization": 0.8},
        ),
        (
            "cuda_graph_config: {batch_sizes: [2]}",
            "enforce_eager=true",
            {"cuda_graph_config": None},
        ),
        ("cudagraph_capture_sizes: [2]", "cuda_graph_config=null", {"cuda_graph_config": None}),
        ("cuda_graph_config: null", "enforce_eager=false", {"cuda_graph_config": {}}),
        (
            "cuda_graph_config: {batch_sizes: [2]}",
            "enforce_eager=false",
            {"cuda_graph_config": {"batch_sizes": [2]}},
        ),
        ("enforce_eager: true", "cudagraph_capture_sizes=[2]", {"cudagraph_capture_sizes": [2]}),
    ],
)
def test_a_later_layer_replaces_a_synonym(load_case, options, override, expected_options):
    text = RECIPE + f"llm_api_options: {{{options}}}"
    recipe = load_case(text, "--set", f"llm_api_options.{override}").recipe
    assert recipe.llm_api_options.dump_configured() == expected_options


def test_an_option_inherits_the_source_location_of_its_synonym(load_case):
    locations = load_case(RECIPE + "llm_api_options: {kv_cache_dtype: fp8}").source_locations
    assert locations["llm_api_options.kv_cache_config.dtype"] == "r.yaml:6"


def test_num_gpus_sets_tensor_parallelism(load_case):
    assert load_case(RECIPE + "  num_gpus: 4").recipe.tensor_parallel_size == 4


def test_an_empty_section_is_accepted(load_case):
    assert (
        load_case(RECIPE + "env:\nbenchmark:\nllm_api_options:\n").recipe
        == load_case(RECIPE).recipe
    )


def test_a_flag_with_the_default_value_overrides_the_recipe(load_case):
    text = RECIPE + "engine: vllm\nbenchmark: {seed: 7, warmup: 3}"
    case = load_case(text, "--seed", "0", "--engine", "embedded")
    benchmark = case.recipe.benchmark
    assert (benchmark.seed, benchmark.warmup, case.recipe.engine) == (0, 3, "embedded")
    assert case.source_locations["benchmark.seed"] == "flag"
    assert case.source_locations["benchmark.warmup"] == "r.yaml:7"


def test_a_flag_removes_mutually_exclusive_fields(load_case):
    text = RECIPE + "benchmark: {duration_s: 60, isl_range: [1, 9]}"
    benchmark = load_case(text, "--num-requests", "5", "--isl", "7").recipe.benchmark
    assert (benchmark.num_requests, benchmark.duration_s, benchmark.isl_range) == (5, None, None)


def test_a_length_flag_with_a_mix_is_rejected(load_case):
    with pytest.raises(InputError, match="target_isl has no effect: the mix"):
        load_case(RECIPE + "benchmark: {mix: [{isl: 1, osl: 1}]}", "--isl", "7")


def test_set_replaces_sections_and_creates_missing_ones(load_case):
    graphs = "llm_api_options.cuda_graph_config"
    with_graphs = RECIPE + "llm_api_options: {cuda_graph_config: {enable_padding: true}}"
    without_graphs = RECIPE + "llm_api_options: {cuda_graph_config: null}"
    assert (
        load_case(with_graphs, "--set", f"{graphs}=null").recipe.llm_api_options.cuda_graph_config
        is None
    )
    case = load_case(without_graphs, "--set", f"{graphs}.batch_sizes=[1, 2]")
    assert case.recipe.llm_api_options.cuda_graph_config.batch_sizes == (1, 2)
    assert case.has_engine_flags


def test_latency_mode_defaults_to_concurrency_1(load_case):
    assert load_case(RECIPE, mode="latency").recipe.concurrency == 1
    assert load_case(RECIPE, "--concurrency", "3", mode="latency").recipe.concurrency == 3


def test_flags_and_an_options_file_replace_a_recipe(load_case):
    Path("options.yaml").write_text("max_num_batched_tokens: 512")
    flags = ("--extra_llm_api_options", "options.yaml")
    workload_flags = ("--isl", "8", "--osl", "4", "--concurrency", "2")
    recipe = load_case(None, "--model", "tinyllama", *workload_flags, *flags).recipe
    assert recipe.scenario.model == "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
    assert recipe.llm_api_options.max_num_tokens == 512
    with pytest.raises(InputError, match="exclude each other"):
        load_case(RECIPE, *flags)


def test_a_missing_recipe_is_an_error(load_case):
    with pytest.raises(InputError, match="No recipe file nowhere"):
        load_case(None, "--recipe", "nowhere.yaml", "--model", "m")
    with pytest.raises(InputError, match="Did you mean 'smollm2-cpu'"):
        load_case(None, "--recipe", "smolm2-cpu")


def test_a_relative_path_is_resolved_against_the_recipe_directory(load_case, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/data.jsonl").touch()
    (tmp_path / "sub/r.yaml").write_text(RECIPE + "benchmark: {dataset: data.jsonl}")
    dataset = load_case(None, "--recipe", "sub/r.yaml").recipe.benchmark.dataset
    assert dataset == tmp_path / "sub/data.jsonl"


def test_the_reproduce_command_yields_the_same_recipe(load_case):
    flags = (
        "--isl",
        "9",
        "--set",
        "env.A=it's $HOME",
        "--set",
        "buckets={}",
        "--set",
        "gpu='4090'",
        "--set",
        "public_names=[A]",
        "--set",
        r'engine_options.vllm.hf-overrides={"a.b": {"c\\": 1}}',
    )
    case = load_case(RECIPE, *flags, mode="latency")
    _, mode, *arguments = shlex.split(case.reproduce_command)
    assert load_case(None, *arguments, mode=mode).recipe == case.recipe


def test_the_reproduce_command_reads_a_hidden_flag_from_a_variable(load_case):
    command = load_case(RECIPE, "--set", "env.HF_TOKEN=hf_abcdef").reproduce_command
    assert command.endswith(' --set env.HF_TOKEN="${RECIPEBENCH_env_HF_TOKEN:?}"')


def test_the_reproduce_command_refers_to_an_options_file_with_hidden_values(load_case):
    Path("options.yaml").write_text("env_overrides: {LOGIN: hush-hush}")
    flags = ("--model=m", "--isl=8", "--osl=8", "--concurrency=1")
    case = load_case(None, *flags, "--extra_llm_api_options", "options.yaml")
    assert "hush" not in case.reproduce_command
    assert load_case(None, *shlex.split(case.reproduce_command)[2:]).recipe == case.recipe


@pytest.mark.parametrize("text", ["env: {A: [hush-hush]}", f"env: A={'hush-' * 40}"])
def test_a_validation_error_does_not_repeat_a_hidden_value(load_case, text):
    with pytest.raises(InputError, match="env") as raised:
        load_case(RECIPE + text)
    assert "hush" not in str(raised.value)


def test_a_redaction_placeholder_is_not_accepted_as_a_value(load_case):
    with pytest.raises(InputError, match=r"env\.A: is a redaction placeholder"):
        load_case(RECIPE + "env: {A: '***1a2b'}")
