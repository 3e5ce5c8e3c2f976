import asyncio
import logging
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from projects import wait_for_exit, wait_until
from scripted_launch import list_running_pids

from harness.api import measure_recipe
from harness.errors import InputError
from harness.results.history import load_history
from harness.results.store import Run


@pytest.fixture(autouse=True)
def _enter_project(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.write_recipe("chat", env={"SCRIPTED_TPOT_MS": "25"})


@pytest.fixture
def mapping(project):
    return yaml.safe_load((project.directory / "recipes/chat.yaml").read_text())


def test_a_result_has_metrics_requests_and_reports(project, capfd, caplog):
    with caplog.at_level(logging.INFO, "harness"):
        result = measure_recipe("chat", isl=np.int64(24), benchmark={"repeats": 2})
    assert (result.case, result.status, result.verdict) == ("chat[isl:24]", "ok", "not_compared")
    assert result.metrics["output_tokens"] == result.requests["output_tokens"].sum() == 2 * 4 * 4
    assert result.requests["input_tokens"].tolist() == [24] * 8
    assert result.run_directory == (project.directory / "reports/latest").resolve()
    assert project.read_statuses() == {"chat[isl:24]": "ok"}
    assert "chat[isl:24]: round 2: 4/4 requests" in caplog.text
    assert capfd.readouterr() == ("", "")
    assert list_running_pids(project.event_log_path) == []


def test_a_name_a_path_and_the_command_share_a_series(cli):
    measure_recipe("chat", concurrency=1)
    measure_recipe(Path("recipes/chat.yaml"), concurrency=1)
    cli("throughput", "--recipe", "chat", "--concurrency", 1)
    assert load_history()["series"].value_counts().tolist() == [3]


def test_a_mapping_can_be_a_baseline_and_be_reproduced(cli, project, mapping):
    mapping["scenario"]["model"] = project.model  # A Path.
    del mapping["env"]
    mapping["llm_api_options"] = {"max_batch_size": 3}
    details = measure_recipe(mapping, name="mine", osl=3, output_directory="out").details
    assert (details.case, details.experiment, details.plan["max_batch_size"]) == ("mine", False, 3)
    cli(*shlex.split(details.reproduce)[1:])
    (result,) = Run(Path("out/latest")).read_results()
    assert result.started > details.started
    assert (result.case, result.setup, result.experiment) == ("mine", details.setup, False)


def test_overridden_engine_options_never_become_a_baseline():
    measure_recipe("chat", llm_api_options={"max_batch_size": 3})
    assert load_history()[["experiment", "baseline"]].values.tolist() == [[True, False]]


def test_calls_from_threads_run_one_at_a_time(project):
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda isl: measure_recipe("chat", isl=isl), (8, 9)))
    assert [(result.status, result.metrics["isl_max"]) for result in results] == [
        ("ok", 8),
        ("ok", 9),
    ]
    assert project.read_events("end")[0]["time"] < project.read_events("start")[1]["time"]


def test_it_works_inside_a_running_event_loop():
    async def run_cell():
        return measure_recipe("chat")

    assert asyncio.run(run_cell()).status == "ok"


def test_an_interrupt_inside_an_event_loop_stops_the_server(project):
    script = """
import asyncio, harness.api
async def run_cell():
    try:
        harness.api.measure_recipe("chat", warmup=0, osl=400, env={"SCRIPTED_TPOT_MS": 1000})
    except KeyboardInterrupt:
        print("interrupted")
asyncio.new_event_loop().run_until_complete(run_cell())
"""
    process = project.start_process(sys.executable, "-c", script)
    wait_until(lambda: len(project.read_events("request")) > 3)
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process).out == "interrupted\n"
    assert list_running_pids(project.event_log_path) == []


def test_a_server_failure_is_returned():
    result = measure_recipe("chat", env={"SCRIPTED_FAIL": "CUDA out of memory"})
    assert (result.status, result.failed, result.metrics) == ("error", True, {})
    assert "out of memory" in result.reason
    assert result.requests.empty


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ("chta", {}, "Unknown recipe 'chta'. Did you mean 'chat'"),
        (None, {}, "recipe must be a name, a path or a mapping, not NoneType"),
        ({"scenario": {"model": "a/b"}}, {}, "recipe: scenario.target_isl: is required"),
        ("chat", {"isl": 0}, r"measure_recipe\(\): scenario.target_isl"),
        ("chat", {"isl": object()}, "object is not a valid recipe value"),
        ("chat", {"concurency": 2}, "concurency: unknown key. Did you mean 'concurrency'"),
        ("chat", {"engine": "vlm"}, "unknown engine 'vlm'. Did you mean 'vllm'"),
        ("chat", {"gate": {"metrics": ["tok_s"]}}, "gate.metrics"),
        ("chat", {"url": "ftp://host"}, "is not an HTTP address"),
        ("chat", {"history": "missing"}, "missing does not exist"),
    ],
)
def test_invalid_input_raises_before_a_run_is_created(recipe, arguments, message):
    with pytest.raises(InputError, match=message):
        measure_recipe(recipe, **arguments)
    assert not Path("reports").exists()
