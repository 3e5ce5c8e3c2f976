import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import recording_engine
from projects import RECIPEBENCH_PATH, wait_for_exit, wait_until

from harness.engines.adapters.custom import CustomAdapter
from harness.engines.ownership import find_free_port
from harness.errors import InputError
from harness.orchestration import tuning

MANUAL = Path(__file__).parents[2] / "docs/custom-engines.md"
SERVER_COMMAND = shlex.join(recording_engine.COMMAND)


def configure_engine(project, line):
    project.write_file("pytest.ini", f"[pytest]\nrecipebench_engines =\n  {line}\n")


def write_script(path):
    path.write_text(f'#!/bin/sh\nexec {SERVER_COMMAND} "$@"\n')
    path.chmod(0o755)


def get_prompts(project):
    return [tuple(event["body"]["prompt"]) for event in project.read_events("body")]


@contextmanager
def run_external_server(project):
    env = os.environ | {"SCRIPTED_NOTES": str(project.event_log_path), "SCRIPTED_TPOT_MS": "25"}
    port = find_free_port()
    with subprocess.Popen([*recording_engine.COMMAND, "--port", str(port)], env=env) as process:
        try:
            wait_until(lambda: project.read_events("ready"))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_command_is_launched_labelled_and_reused_with_new_prompts(project):
    write_script(project.directory / "serve")
    configure_engine(project, "inhouse = ./serve --model <model> --port <port> --data=./recipes")
    for name in ("first", "second"):
        project.write_recipe(name, engine_options={"inhouse": {"max_batch": 4}})
    project.write_file("list.yml", ["first", "second"])
    process = project.run_pytest_in_process("--engine", "inhouse")
    assert process.returncode == 0, process.out
    assert [row["engine"] for row in project.read_summary_rows().values()] == ["inhouse"] * 2
    (start,) = project.read_events("start")
    arguments = ["--model", str(project.model), "--port", str(start["port"])]
    assert start["argv"] == [*arguments, f"--data={project.directory}/recipes", "--max-batch", "4"]
    assert {event["body"]["model"] for event in project.read_events("body")} == {"scripted"}
    prompts = get_prompts(project)
    first_round, second_round = prompts[len(prompts) // 2 :][-4:], prompts[: len(prompts) // 2][-4:]
    assert len({*first_round, *second_round}) == 8


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("vlm = /opt/vllm", [], "recipebench_engines: unknown engine 'vlm'. Did you mean 'vllm'"),
        ("inhouse = ./serve --port 80", [], "needs a command with <port>"),
        ("inhouse = ./serve <port>", ["--engine=inhose"], "Did you mean 'inhouse'"),
        ("inhouse = ./serve <port>", ["--set=engine_options.inhose.a=1"], "Did you mean 'inhouse'"),
        (
            "inhouse = ./serve <port>",
            ["--engine=inhouse", "--set=llm_api_options.dtype=float16"],
            "cannot be applied on inhouse",
        ),
        (
            "inhouse = ./serve <port>",
            ["--engine=inhouse", "--set=llm_api_options.tensor_parallel_size=2"],
            "its command has no <num_gpus>",
        ),
    ],
)
def test_a_configuration_mistake_is_named(cli, project, line, flags, message):
    configure_engine(project, line)
    project.write_recipe("chat")
    process = cli("plan", "--recipe", "chat", *flags)
    assert process.code != 0
    assert message in process.err


def test_the_gpu_count_reaches_the_command(cli, project):
    configure_engine(project, "inhouse = inhouse --tp=<num_gpus> --port <port> serve")
    project.write_recipe("chat", {"num_gpus": 2}, engine="inhouse")
    plan = json.loads(cli("plan", "--recipe", "chat", "--device", "cuda", "--json").out)
    assert shlex.split(plan["command"]) == ["inhouse", "--tp=2", "--port", "<port>", "serve"]


@pytest.mark.parametrize("device", ["cuda", "hpu", "cpu"])
def test_a_plan_predicts_nothing_from_limits_that_the_command_lacks(cli, project, device):
    configure_engine(project, "inhouse = inhouse --port <port>")
    limits = {"max_batch_size": 1, "max_seq_len": 2}
    project.write_recipe("chat", engine="inhouse", llm_api_options=limits)
    process = cli("plan", "--recipe", "chat", "--concurrency=9", "--device", device, "--json")
    assert process.code == 0, process.err
    plan = json.loads(process.out)
    assert plan["imposed"] == plan["decode_buckets"] == []
    assert plan["cuda_graph_batch_sizes"] is None
    assert [note.split(" on ")[0] for note in plan["notes"]] == [
        f"{name} is not applied" for name in limits
    ]


def test_tuning_does_not_stop_at_an_assumed_batch_limit(cli, project, monkeypatch):
    search = Mock(side_effect=InputError("the search is not run"))
    monkeypatch.setattr(tuning, "find_max_passing_load", search)
    configure_engine(project, f"inhouse = {SERVER_COMMAND} --port <port>")
    project.write_recipe("chat", engine="inhouse", benchmark={"slo": {"tpot_ms": 50}})
    cli("tune", "--recipe", "chat")
    assert search.call_args.args[2:4] == (2, tuning.DEFAULT_MAX_LOAD)


@pytest.mark.parametrize(
    ("health", "models", "expected"),
    [
        (200, 503, True),
        (503, 200, False),
        (404, 200, True),
        (404, 503, False),
        (404, 404, True),
        (404, 401, True),
        (None, None, False),
    ],
)
def test_the_first_existing_route_decides_readiness(health, models, expected):
    statuses = {"/health": health, "/v1/models": models}
    assert CustomAdapter("inhouse").is_healthy(statuses.get) is expected


@pytest.fixture(scope="module")
def package_directory(tmp_path_factory):
    """Install the package that the manual shows, with a second, broken entry point."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    blocks = dict(re.findall(r"(?s)```(toml|python)\n(.*?)```", MANUAL.read_text()))
    (source / "acme_bench.py").write_text(blocks["python"])
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[project]\nname = "acme-bench"\nversion = "1"\n'
        '[tool.hatch.build]\ninclude = ["acme_bench.py"]\n'
        f'{blocks["toml"]}broken = "acme_missing:Adapter"\n'
    )
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, "--quiet", "--target", target, source], check=True)
    write_script(target / "acme-serve")
    return target


def run_with_package(project, directory, *arguments):
    env = os.environ | {"PYTHONPATH": str(directory), "CUDA_VISIBLE_DEVICES": ""}
    env["PATH"] += f":{directory}"
    command = RECIPEBENCH_PATH, "throughput", "--recipe", "chat", *arguments
    return wait_for_exit(project.start_process(*command, env=env))


def test_an_installed_adapter_measures_a_case(project, package_directory):
    project.write_recipe("chat", llm_api_options={"max_batch_size": 3, "stream_interval": 2})
    process = run_with_package(project, package_directory, "--engine", "acme")
    assert process.returncode == 0, process.out
    row = project.read_summary_rows()["chat"]
    assert (row["engine"], row["status"], row["output_tokens"]) == ("acme", "ok", "16")
    assert "--max-requests 3 " in " ".join(project.read_events("start")[0]["argv"])
    assert "stream_interval is not applied on acme" in process.out


def test_a_broken_entry_point_is_named(project, package_directory):
    project.write_recipe("chat")
    process = run_with_package(project, package_directory, "--engine", "broken")
    assert process.returncode == 2
    assert "'broken = acme_missing:Adapter' failed to load: ModuleNotFoundError" in process.out


def test_a_list_runs_against_a_url_one_case_at_a_time(project):
    project.write_cases(2)
    with run_external_server(project) as url:
        process = project.run_pytest_in_process("--perf-url", url, "-n", "2")
    assert process.returncode == 0, process.out
    assert project.read_statuses() == {"case0": "ok", "case1": "ok"}
    assert len(project.read_events("start")) == 1
    assert max(event["in_flight"] for event in project.read_events("body")) < 2
    result_path = next(project.directory.glob("reports/latest/**/case0*/result.json"))
    assert f"--url {url}" in json.loads(result_path.read_text())["reproduce"]


def test_an_invalid_url_prevents_the_run(project):
    project.write_cases(1)
    process = project.run_pytest_in_process("--perf-url", "http://user:hunter22@127.0.0.1:1")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "takes no user, password or query" in process.out
    assert "hunter22" not in process.out
