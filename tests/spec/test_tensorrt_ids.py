import re
import shlex
from collections import Counter

import pytest
import yaml

from harness.errors import CaseSkippedError, InputError
from harness.preparation import prepare_case_offline
from harness.spec.case import COMMAND_LINE, Case, SkippedCase
from harness.spec.document import Node
from harness.spec.importing.tensorrt.ids import parse_test_id
from harness.spec.lists import ListOptions, read_list
from harness.spec.settings import Settings

ID_PREFIX = "qwen3_8b-bench-pytorch-bfloat16"
MINIMAL_ID = f"{ID_PREFIX}-input_output_len:128,32"


def format_line(parameters, markers=""):
    return f"perf/test_perf.py::test_perf[{parameters}] {markers}\n"


@pytest.fixture
def read_entries(tmp_path):
    def write_and_read(text, models=(), waives="", **flags):
        (tmp_path / "list.txt").write_text(text)
        (tmp_path / "waives.txt").write_text(waives)
        flags = {name: Node(value, COMMAND_LINE) for name, value in flags.items()}
        options = ListOptions({}, flags, tmp_path / "waives.txt")
        return read_list(tmp_path / "list.txt", Settings(tmp_path, models=dict(models)), options)

    return write_and_read


def test_every_label_reaches_trtllm_serve(read_entries):
    labels = "maxbs:64-maxnt:4096-kv_frac:0.7-input_output_len:5000,500-kv_cache_dtype:fp8"
    (case,) = read_entries(
        format_line(f"{ID_PREFIX}-{labels}-reqs:200-con:16-ep:4-tp:4-pp:2-gpus:8")
    )
    launch = prepare_case_offline(case, Settings(), "cuda").launch_config
    options = yaml.safe_load(launch.files["llm_api_options.yaml"])
    assert launch.command[:2] == ("trtllm-serve", "Qwen/Qwen3-8B")
    assert options.pop("cuda_graph_config")["batch_sizes"][-1] == 64
    assert options == {
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "moe_expert_parallel_size": 4,
        "max_batch_size": 64,
        "max_num_tokens": 4096,
        "max_seq_len": 8192,
        "enable_chunked_prefill": True,
        "kv_cache_config": {
            "dtype": "fp8",
            "free_gpu_memory_fraction": 0.7,
            "enable_block_reuse": False,
        },
    }
    assert (case.recipe.benchmark.num_requests, case.recipe.concurrency) == (200, 16)


@pytest.mark.parametrize(
    ("labels", "tp", "gpus", "concurrency"),
    [
        ("", 1, 1, 512),
        ("-reqs:10-con:50-gpus:8", 8, 8, 10),
        ("-reqs:64-pp:2", 1, 2, 64),
        ("-con:3-tp:2-gpus:8", 2, 2, 3),
    ],
)
def test_absent_labels_have_the_defaults_of_tensorrt_llm(
    read_entries, labels, tp, gpus, concurrency
):
    recipe = read_entries(format_line(MINIMAL_ID + labels))[0].recipe
    assert (recipe.tensor_parallel_size, recipe.num_gpus) == (tp, gpus)
    assert recipe.concurrency == concurrency


def test_an_id_expands_to_a_case_per_batch_size_and_length_pair(read_entries):
    cases = read_entries(format_line(f"{ID_PREFIX}-bs:1+8-input_output_len:128,32+512,64"))
    recipes = [case.recipe for case in cases]
    assert [
        (recipe.llm_api_options.max_batch_size, recipe.scenario.target_osl) for recipe in recipes
    ] == [
        (1, 32),
        (1, 64),
        (8, 32),
        (8, 64),
    ]
    assert cases[3].id == f"{ID_PREFIX}-bs:8-input_output_len:512x64"


def test_pytest_selects_a_case_by_its_whole_name(pytester):
    pytester.makefile(".txt", list=format_line(f"{MINIMAL_ID}+128,64"))
    name = f"{ID_PREFIX}-input_output_len:128x64"
    result = pytester.runpytest_subprocess("--test-list", "list.txt", "--co", "-q", "-k", name)
    assert [text for text in result.outlines if "::" in text] == [f"list.txt::{name}"]


@pytest.mark.parametrize(
    ("waives", "expected_skipped"),
    [
        (format_line(f"{MINIMAL_ID}+512,64", "SKIP (both)"), [True]),
        (format_line(f"{ID_PREFIX}-input_output_len:512,64", "SKIP"), [False, True]),
        (f"{ID_PREFIX}-input_output_len:128x32 SKIP", [True, False]),
        (format_line("an-id-of-no-known-form", "SKIP"), [False, False]),
    ],
)
def test_a_waive_names_the_whole_id_or_one_of_its_cases(read_entries, waives, expected_skipped):
    entries = read_entries(format_line(f"{MINIMAL_ID}+512,64"), waives=waives)
    assert [isinstance(entry, SkippedCase) for entry in entries] == expected_skipped


def test_the_reproduce_command_plans_the_same_case(read_entries, cli):
    case = read_entries(
        format_line("llama_v3.1_8b-bench-pytorch-float16-input_output_len:8,4+9,5"), seed=3
    )[1]
    _, _, *arguments = shlex.split(case.reproduce_command)
    (plan,) = yaml.safe_load(cli("plan", *arguments, "--json").out)
    assert (plan["case"], plan["engine"]) == (case.id, "trtllm")
    assert plan["options"]["scenario.target_isl"]["value"] == 9
    assert plan["options"]["benchmark.seed"]["value"] == 3


def test_the_engine_flag_overrides_an_id(read_entries):
    assert read_entries(format_line(MINIMAL_ID), engine="vllm")[0].recipe.engine == "vllm"


def test_an_alias_or_a_flag_resolves_an_unknown_model(read_entries):
    text = format_line(MINIMAL_ID.replace("qwen3_8b", "ours"))
    assert "recipebench_models = ours =" in read_entries(text)[0].reason
    assert read_entries(text, models={"ours": "acme/ours"})[0].recipe.scenario.model == "acme/ours"
    assert read_entries(text, model="gpt2")[0].recipe.scenario.model == "gpt2"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (format_line(f"{MINIMAL_ID}-loras:2"), "LoRA"),
        (format_line(f"{MINIMAL_ID}-beams:4"), "Beam search"),
        (format_line(MINIMAL_ID.replace("-pytorch", "") + "-quant:fp8"), "TensorRT engine"),
        (format_line(MINIMAL_ID.replace("pytorch", "_autodeploy")), "AutoDeploy"),
        (
            format_line(MINIMAL_ID.replace("bench-pytorch", "cppmanager-exe-plugin_ifb")),
            "cppmanager",
        ),
        (format_line(MINIMAL_ID.replace("8b", "8b_eagle3")), "eagle3"),
        (format_line(f"{ID_PREFIX}-gwp:0.5-input_output_len:8,8"), "Weight streaming"),
        (format_line(f"{ID_PREFIX}-build_only"), "no workload"),
        (format_line(f"{ID_PREFIX}-input_len:128"), "Encoder"),
        (format_line("qwen3_8b-disagg_server-ctx_dp:4-gen_tp:4"), "disaggregated"),
        ("perf/test_perf_sanity.py::test_e2e[disagg_upload-x]", "disaggregated"),
        ("perf/test_perf_sanity.py::test_e2e[aggr_upload-x-y]", "recipes import` on x.yaml"),
        ("accuracy/test_llm.py::TestA::test_b[c]", "not a performance test"),
        ('unittest/llmapi/test_models.py -m "not (a or b)"', "not a performance test"),
        ("unittest/trt/functional", "not a performance test"),
    ],
)
def test_an_unsupported_test_is_skipped_with_a_reason(read_entries, text, reason):
    (entry,) = read_entries(text)
    assert reason in entry.reason
    assert not entry.is_waived


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            format_line(f"{ID_PREFIX}-input_output_len:128+512"),
            "should read input_output_len:ISL,OSL",
        ),
        (
            format_line(f"{MINIMAL_ID}-con:4-reqs:8"),
            "'reqs:8' in the test id is repeated or out of order",
        ),
        (format_line(f"{MINIMAL_ID}-turbo"), "'turbo' in the test id is unknown"),
        (format_line(f"{MINIMAL_ID}-tp:0"), "should read tp:N"),
        (format_line(f"{MINIMAL_ID}-quant:fp8"), "cannot be used with pytorch"),
        (format_line(f"{MINIMAL_ID}-pp:2-gpus:8"), "scenario.num_gpus: contradicts"),
        (format_line(f"{ID_PREFIX}-kv_frac:2-input_output_len:8,8"), "less than or equal to 1"),
        (format_line(ID_PREFIX), "lacks input_output_len"),
        (format_line(MINIMAL_ID, "skip"), "should end with ]"),
    ],
)
def test_a_malformed_id_is_an_error_with_its_line(read_entries, text, message):
    with pytest.raises(InputError, match=f"list.txt:2: .*{message}"):
        read_entries(format_line(MINIMAL_ID) + text)


def test_116_of_the_119_real_ids_parse(reference_data):
    lists = reference_data / "tensorrt-llm/tests/integration/test_lists"
    outcomes = Counter()
    for path in lists.glob("*/*"):
        for parameters in re.findall(r"test_perf\[(.*)\]", path.read_text()):
            try:
                parse_test_id(parameters)
                outcomes["parsed"] += 1
            except (CaseSkippedError, InputError) as error:
                outcomes[type(error)] += 1
    assert outcomes == {"parsed": 116, CaseSkippedError: 2, InputError: 1}


def test_real_lists_load_with_real_waives_and_every_case_has_a_plan(reference_data, tmp_path):
    lists = reference_data / "tensorrt-llm/tests/integration/test_lists"
    options = ListOptions(waives_path=lists / "waives.excerpt.txt")
    entries = [
        entry for path in lists.glob("qa/*") for entry in read_list(path, Settings(), options)
    ]
    cases = [entry for entry in entries if isinstance(entry, Case)]
    assert len(cases) > 70
    for case in cases:
        prepared_case = prepare_case_offline(case, Settings(), "cuda")
        assert prepared_case.launch_config.command[0] == "trtllm-serve"
        assert prepared_case.plan.coverage_errors == ()
    with pytest.raises(InputError, match=r"l0_perf\.yml:16: "):
        read_list(lists / "test-db/l0_perf.yml", Settings(), options)
