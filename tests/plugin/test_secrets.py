"""A secret from any input must appear in no file and no terminal output."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import scripted_engine
from projects import RECIPEBENCH_PATH
from wire import encode_response, run_mock_server

from harness.results.store import Run

PIN = "73915528"
ECHOING_ENGINE = """
import json, os, pathlib, sys
if "--port" in sys.argv:
    values = {name: text for name, text in os.environ.items() if "hush" in text or "PASS" in name}
    files = [path.read_text() for path in pathlib.Path(os.environ["HF_HOME"]).iterdir()]
    print(sys.argv, values, json.dumps(values), *values.values(), *files, sep="\\n", flush=True)
    if os.environ.get("FAIL"):
        sys.exit("CUDA out of memory")
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def find_leaks(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert {"report.html", "result.json"} <= {path.name for path in paths}
    contents = {
        path: pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_bytes()
        for path in paths
    }
    return [
        path
        for path, content in contents.items()
        if "hush" in path.relative_to(directory).as_posix()
        or any(secret in str(content) for secret in ("hush-", PIN))
    ]


def test_no_secret_is_printed_or_stored(project, monkeypatch):
    (project.directory / "hub").mkdir()
    project.write_file("hub/token", "hush-hub-token\n")
    project.write_file("hub/stored_tokens", "[work]\nhf_token = hush-stored-token\n")
    monkeypatch.setenv("HF_HOME", str(project.directory / "hub"))
    monkeypatch.delenv("HF_TOKEN_PATH", raising=False)
    monkeypatch.setenv("RECIPEBENCH_API_KEY", "hush-client-key")
    monkeypatch.setenv("CI_TOKEN_WRITE", "hush-inherited")
    project.write_file("echo.py", ECHOING_ENGINE)
    prefix = ["env", "REGISTRY=hush-prefix", sys.executable, "echo.py", scripted_engine.__file__]
    project.write_file(
        "pytest.ini", f"[pytest]\nrecipebench_engines = vllm = {shlex.join(prefix)}\n"
    )
    env = {
        "REDIS_PASS": PIN,
        "VLLM_ANYTHING": "hush-'quoted\"\\é",
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer hush-header",
        "WEIGHTS_URL": "https://me:hush-login@example.invalid/m?sig=hush-query",
    }
    options = {
        "api-key": ["hush-first", "hush-second"],
        "model-loader-extra-config": '{"endpoint": "hush-json"}',
        "additional-config": {"nested": [{"value": "hush-nested"}]},
    }
    project.write_recipe("a", engine="vllm", env=env, engine_options={"vllm": options})
    matrix = {"env.TENANT": ["hush-one", "hush-two"]}
    failing = {"recipe": "a", "overrides": {"env.FAIL": "1"}}
    project.write_file("list.yml", [{"recipe": "a", "matrix": matrix}, failing])

    exports = ("--junitxml=reports/junit.xml", "--benchmark-json=reports/benchmark.json")
    (project.directory / "reports").mkdir()
    processes = [project.run_pytest("-v", "--perf-set=env.FLAG=hush-flag", *exports)]
    rows = list(project.read_summary_rows().values())
    assert [row["status"] == "error" for row in rows] == [False, False, True], processes[0].out
    assert "out of memory" in rows[2]["reason"]
    assert "hush-first" in project.read_events("start")[0]["argv"]
    processes += [
        project.run_recipebench_in_process(*command.split())
        for command in ("history list", "plan --test-list list.yml", "recipes show a")
    ]
    assert [process.returncode for process in processes] == [1, 0, 0, 0]
    for process in processes:
        assert "hush-" not in process.out
        assert PIN not in process.out
    assert list(project.directory.glob("reports/2*/failed-starts/*.log"))
    assert find_leaks(project.directory / "reports") == []


def test_a_hidden_value_in_an_error_response_is_not_recorded(project):
    project.write_recipe("a", env={"TENANT": "hush-tenant"})
    with run_mock_server(
        lambda call: call.write_bytes(encode_response(400, b"no such tenant: hush-tenant"))
    ) as server:
        process = project.run_recipebench("throughput", "--recipe=a", "--url", server.url)
    assert "no such tenant: ***" in process.out
    assert find_leaks(project.directory / "reports") == []


def test_the_reproduce_command_runs_with_the_same_hidden_values(project):
    project.write_recipe("a", env={"MY_MODE": "throughput", "MY_MODEL": str(project.model)})
    project.write_file(
        "list.yml", [{"recipe": "a", "matrix": {"env.SCRIPTED_NAME": ["hush-list"]}}]
    )
    project.run_pytest_in_process("--perf-set", "env.FLAG=hush-'flag $HOME")
    (first,) = Run(project.directory / "reports/latest").read_results()
    assert first.recipe["scenario"]["model"] == str(project.model)
    assert first.reproduce.startswith("recipebench throughput ")
    assert "hush" not in first.reproduce

    def run_command(**variables):
        search_path = f"{Path(RECIPEBENCH_PATH).parent}:{os.environ['PATH']}"
        env = os.environ | {"PATH": search_path, "CUDA_VISIBLE_DEVICES": ""} | variables
        command = f"{first.reproduce} --out second"
        return subprocess.run(
            command, shell=True, cwd=project.directory, env=env, capture_output=True, text=True
        )

    assert "RECIPEBENCH_env_FLAG" in run_command().stderr
    assert len(project.read_events("start")) == 1
    run_command(RECIPEBENCH_env_FLAG="hush-'flag $HOME")
    (second,) = Run(project.directory / "second/latest").read_results()
    assert (second.recipe, second.setup) == (first.recipe, first.setup)
    assert project.read_events("start")[1]["env"]["SCRIPTED_NAME"] == "hush-list"


def test_an_older_run_is_redacted_when_it_is_rendered_or_merged(cli, tmp_path):
    case_id, reproduce = (
        "a[env.TENANT:hush-new]",
        "recipebench throughput --set env.TENANT=hush-new",
    )
    changes = ["env.TENANT: hush-old -> hush-new", "engine_options.vllm.x: ['hush-old'] -> unset"]
    stored_run = Path(__file__).parents[1] / "stored/format-1/night-7"
    result = json.loads((stored_run / "cases/chat-31e06f7d/result.json").read_text())
    result["recipe"] |= {
        "env": {"TENANT": "hush-new", "REDIS_PASS": PIN, "MY_MODE": "throughput"},
        "engine_options": {"vllm": {"api-key": ["hush-first", "hush-second"]}},
    }
    result["engine_info"]["command"] = "env A=hush-prefix vllm --api-key hush-first hush-second"
    result |= {
        "case": case_id,
        "changes": changes,
        "reproduce": reproduce,
        "notes": ["Logged hush-prefix."],
        "reason": f"{PIN}\nChanged since: {'; '.join(changes)}.\nReproduce: {reproduce}\n{case_id}",
    }
    run = Run(tmp_path / "old/night-7")
    (case_directory := run.get_case_directory(case_id)).mkdir(parents=True)
    (case_directory / "result.json").write_text(stored_text := json.dumps(result))
    (case_directory / "engine.log").write_text(f"hush-second {PIN}")
    info = json.loads((stored_run / "run.json").read_text())
    info["command"] = "pytest --perf-set env.A=hush-flag"
    (run.directory / "run.json").write_text(json.dumps(info))

    commands = ("report --out old", "history list --out old", "merge old/night-7 --out merged")
    for command in commands:
        output = cli(*command.split())
        assert "a[env.TENANT:hidden." in output.out, output.err
        assert "hush" not in output.out + output.err
    assert find_leaks(tmp_path / "merged") == []
    originals = {run.directory / "run.json", *case_directory.iterdir()}
    assert set(find_leaks(run.directory)) == originals
    assert (case_directory / "result.json").read_text() == stored_text
    (redacted,) = run.read_results()
    expected = 'recipebench throughput --set env.TENANT="${RECIPEBENCH_env_TENANT:?}"'
    assert redacted.reproduce == expected
    assert f"Reproduce: {expected}\n" in redacted.reason
    assert run.get_case_directory(redacted.case) == case_directory
