import json
import shlex
from pathlib import Path

import pytest

RECIPE = """\
scenario:
  model: nobody/no-such-model
  target_isl: 128
  target_osl: 32
  target_concurrency: 12
llm_api_options:
  max_num_batched_tokens: 2048
"""


@pytest.fixture
def run_plan(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "")

    def run_command(*arguments, extra_yaml=""):
        Path("r.yaml").write_text(RECIPE + extra_yaml)
        return cli("plan", "--recipe", "r.yaml", *arguments)

    return run_command


def test_json_has_the_shapes_and_the_command_without_a_model_or_an_engine(run_plan):
    result = run_plan(
        "--json", "--engine", "vllm", extra_yaml="  cuda_graph_config: {batch_sizes: [4, 12]}"
    )
    report = json.loads(result.out)
    assert result.code == 0
    assert report["cuda_graph_batch_sizes"] == [4, 12]
    assert report["prompt_buckets"] == report["decode_buckets"] == []
    assert shlex.split(report["command"])[:3] == ["vllm", "serve", "nobody/no-such-model"]
    assert "decode_cudagraph_capture_request_sizes '[4, 12]'" in report["command"]


def test_each_option_reports_its_origin(run_plan):
    options = json.loads(run_plan("--json", "--osl", "32").out)["options"]
    assert options["scenario.target_osl"] == {"value": 32, "origin": "flag"}
    assert options["benchmark.seed"] == {"value": 0, "origin": "default"}
    assert options["llm_api_options.max_num_tokens"]["origin"].endswith("r.yaml:7")


def test_the_table_shows_options_buckets_and_padding(run_plan):
    rows = [
        " ".join(row.split())
        for row in run_plan(extra_yaml="buckets: {max_count: 1}").out.splitlines()
    ]
    assert "scenario.target_isl 128 r.yaml:3" in rows
    assert "max_seq_len 1024 planned" in rows
    assert "12 x 160" in rows
    assert any(row.startswith("padding prompt 0.0%, decode") for row in rows)


@pytest.mark.parametrize("arguments", [("--set", "scenario.gpu=Gaudi3"), ("--device", "hpu")])
def test_gaudi_can_be_planned_for_on_any_machine(run_plan, arguments):
    report = json.loads(run_plan("--json", "--engine", "vllm", *arguments).out)
    assert report["cuda_graph_batch_sizes"] is None
    assert [1, 128] in report["prompt_buckets"]
    assert "(1, 128, 0)" in "".join(report["files"].values())


def test_an_uncovered_shape_is_shown_with_its_line_and_fails(run_plan):
    result = run_plan("--json", extra_yaml="buckets: {strategy: linear}")
    assert result.code == 1
    assert "r.yaml:7: No decode bucket holds 12 x 159" in json.loads(result.out)["uncovered"][0]
    assert "No decode bucket" in result.err


def test_a_budget_that_admits_no_bucket_is_an_error(run_plan):
    result = run_plan(
        "--set", "llm_api_options.max_num_tokens=64", extra_yaml="buckets: {strategy: linear}"
    )
    assert (result.code, result.out) == (2, "")
    assert "needs 128" in result.err


def test_an_unsupported_option_still_shows_the_shapes(run_plan):
    result = run_plan("--json", extra_yaml="  moe_expert_parallel_size: 2\n  max_batch_size: 2")
    report = json.loads(result.out)
    assert (result.code, report["cuda_graph_batch_sizes"], report["command"]) == (1, [2], None)
    assert "r.yaml:8" in report["error"]


@pytest.mark.parametrize("arguments", [(), ("--json",)])
def test_secrets_are_redacted(run_plan, arguments):
    extra_yaml = (
        'env: {HF_TOKEN: hf_abcdefgh}\nengine_options: {vllm: {hf-token: "it\'s-a-secret"}}'
    )
    result = run_plan("--engine", "vllm", *arguments, extra_yaml=extra_yaml)
    assert "--hf-token" in result.out
    assert "abcdefgh" not in result.out
    assert "a-secret" not in result.out


def test_a_secret_in_a_command_prefix_is_redacted(run_plan):
    prefix = "docker run -e HF_TOKEN=hush-hush image vllm"
    Path("pytest.ini").write_text(f"[pytest]\nrecipebench_engines = vllm = {prefix}\n")
    output = run_plan("--engine", "vllm").out
    assert "HF_TOKEN=***" in output
    assert "hush" not in output


def test_terminal_control_characters_are_escaped(run_plan):
    result = run_plan(extra_yaml='env: {GREETING: "\\e[2J[bold]"}\npublic_names: [GREETING]')
    assert "[bold]" in result.out
    assert "\x1b" not in result.out


def test_a_list_prints_an_array_with_every_case_despite_an_error(run_plan, cli):
    run_plan()
    Path("invalid.yaml").write_text(RECIPE.replace("2048", "64") + "buckets: {strategy: linear}")
    Path("list.yml").write_text("- invalid.yaml\n- r.yaml\n")
    result = cli("plan", "--test-list", "list.yml", "--json")
    invalid, valid = json.loads(result.out)
    assert result.code == 1
    assert "admits no prompt bucket" in invalid["error"]
    assert valid["command"]
    assert "2 cases, 1 refused." in cli("plan", "--test-list", "list.yml").out


def test_a_list_of_one_is_still_an_array(run_plan, cli):
    run_plan()
    Path("list.yml").write_text("- r.yaml\n")
    assert len(json.loads(cli("plan", "--test-list", "list.yml", "--json").out)) == 1
