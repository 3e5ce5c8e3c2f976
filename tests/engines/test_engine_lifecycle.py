"""Server lifecycle in real `pytest -m perf` runs."""

import json
import os
import signal

import pytest
from projects import wait_for_exit, wait_until
from scripted_engine import read_events
from scripted_launch import list_running_pids


@pytest.fixture
def event_log(project):
    return project.event_log_path


def write_list(project, cases):
    """Write a list of `cases`, given as overrides by name."""
    limits = {"max_batch_size": 8, "max_num_tokens": 64, "max_seq_len": 64}
    benchmark = {"num_requests": 4, "warmup": 0}
    project.write_recipe("base", {"target_concurrency": 1}, benchmark, llm_api_options=limits)
    entries = [
        {"recipe": "base", "name": name, "overrides": fields} for name, fields in cases.items()
    ]
    project.write_file("list.yml", entries)


@pytest.fixture
def start_list(project):
    """Return a function that starts pytest on a list of cases, given as overrides by name."""

    def start_pytest(**cases):
        write_list(project, cases)
        return project.start_pytest(
            start_new_session=True,
            # If the tests run as a shell's background job, they inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start_pytest


def make_script_env(**settings):
    return {f"env.SCRIPTED_{name.upper()}": str(value) for name, value in settings.items()}


def test_crash_or_hang_fails_one_case_and_leaves_no_process(start_list, event_log, project):
    process = start_list(
        crashes=make_script_env(stubborn="child", exit_after=5),
        hangs=make_script_env(stubborn="child", hang_after=5) | {"benchmark.timeouts.case_s": 1},
        refuses=make_script_env(fail="CUDA out of memory, with secret-value")
        | {"env.HF_TOKEN": "secret-value"},
        passes=make_script_env(stubborn="child"),
    )
    assert wait_for_exit(process).returncode == 1
    assert list_running_pids(event_log) == []

    rows = project.read_summary_rows()
    assert [row["status"] for row in rows.values()] == ["error", "error", "error", "ok"]
    assert "exited with status 3" in rows["crashes"]["reason"]
    assert "case_s" in rows["hangs"]["reason"]
    assert "out of memory" in rows["refuses"]["reason"]
    files = [path for path in (project.directory / "reports").rglob("*") if path.is_file()]
    assert any(
        b"scripted engine crashed" in path.read_bytes() for path in files if path.suffix == ".log"
    )
    assert [path for path in files if b"secret-value" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("signal_number", "event"),
    [
        (signal.SIGINT, "request"),
        (signal.SIGTERM, "start"),
        (signal.SIGKILL, "request"),
    ],
)
def test_a_run_ended_by_a_signal_leaves_no_process(start_list, event_log, signal_number, event):
    settings = {"request": {"hang_after": 0}, "start": {"startup_s": 120}}[event]
    process = start_list(waits=make_script_env(stubborn="child", **settings))
    wait_until(lambda: read_events(event_log, event))
    assert len(list_running_pids(event_log)) == 2

    os.killpg(process.pid, signal_number)
    assert process.wait(timeout=60) != 0
    if signal_number == signal.SIGKILL:
        wait_until(lambda: not list_running_pids(event_log))
    assert list_running_pids(event_log) == []


@pytest.mark.usefixtures("_ignore_client_lag")
def test_twelve_interleaved_cases_over_two_launch_configs_start_two_servers(event_log, project):
    cases = {
        f"case{n}": make_script_env(name=n % 2) | {"scenario.target_isl": 8 + n} for n in range(12)
    }
    write_list(project, cases)
    project.run_pytest_in_process()

    assert project.read_summary_rows().keys() == cases.keys()
    assert {row["requests_ok"] for row in project.read_summary_rows().values()} == {"4"}
    assert len(read_events(event_log, "start")) == 2
    lines = (project.directory / "reports" / "latest" / "engines.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["load", "unload"] * 2
