"""`recipebench init`, and `--concurrency` with several values."""

import json

import pytest


def test_init_writes_a_project_whose_cases_share_a_launch(cli, tmp_path, monkeypatch):
    assert "cd 'my project'" in cli("init", "my project", "--engine", "vllm").out
    (tmp_path / "my project/subdirectory").mkdir()
    monkeypatch.chdir(tmp_path / "my project/subdirectory")
    assert cli("recipes", "check").out == "2 files, 3 cases, 0 problems.\n"
    first, second = json.loads(cli("plan", "--test-list", "nightly.yml", "--json").out)
    assert (first["case"], second["case"]) == ("chat[concurrency:1]", "chat[concurrency:8]")
    assert first["command"] == second["command"]
    assert first["command"].startswith("vllm serve HuggingFaceTB/SmolLM2-135M-Instruct ")


def test_init_keeps_existing_files(cli, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]\naddopts = '-q'\n")
    assert cli("init", "--model", "odd: #name").code == 0
    assert not (tmp_path / "pytest.ini").exists()
    (tmp_path / "test_lists/nightly.yml").unlink()
    process = cli("init")
    assert (process.code, "differ: recipes/chat.yaml" in process.err) == (2, True)
    assert not (tmp_path / "test_lists/nightly.yml").exists()
    shown = json.loads(cli("recipes", "show", "chat", "--json").out)
    assert shown["scenario"]["model"] == "odd: #name"


def test_init_rejects_an_unknown_engine(cli, tmp_path):
    assert "Did you mean 'vllm'" in cli("init", "--engine", "vlm").err
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_measures_each_concurrency_in_one_run(project):
    project.write_recipe("chat", llm_api_options={"max_batch_size": 4})
    project.run_recipebench_in_process("throughput", "--recipe", "chat", "--concurrency", "1, 2")
    rows = project.read_summary_rows()
    assert {case: float(row["concurrency_max"]) for case, row in rows.items()} == {
        "chat[concurrency:1]": 1,
        "chat[concurrency:2]": 2,
    }
    assert len(project.read_events("start")) == 1
    row = rows["chat[concurrency:2]"]
    assert float(row["e2e_ms_p90"]) <= float(row["e2e_ms_p95"]) <= float(row["e2e_ms_p99"])


@pytest.mark.parametrize(
    ("command", "value", "message"),
    [
        ("plan", "1,024", "should be plain digits"),
        ("plan", "1,,8", "should be plain digits"),
        ("throughput", "1,0", "greater than or equal to 1"),
        ("serve", "1,8", "takes one value"),
    ],
)
def test_an_invalid_sweep_is_rejected(cli, command, value, message):
    process = cli(command, "--recipe", "smollm2-cpu", "--concurrency", value)
    assert (process.code, message in process.err) == (2, True)
