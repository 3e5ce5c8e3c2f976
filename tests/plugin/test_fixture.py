import sys

TESTS = """
import pytest

@pytest.mark.parametrize("concurrency", [1, 2])
def test_load(recipebench, concurrency):
    result = recipebench.measure_recipe("chat", concurrency=concurrency)
    assert result.status == "ok", result.reason
    assert len(result.requests) == 4
"""
IDS = [f"test_perf.py::test_load[{count}]::chat[concurrency:{count}]" for count in (1, 2)]


def run_tests(project, text, *arguments):
    project.write_recipe("chat", env={"SCRIPTED_TPOT_MS": "25"})
    project.write_file("test_perf.py", text)
    try:
        return project.run_tests_in_process("--import-mode=importlib", "test_perf.py", *arguments)
    finally:
        sys.modules.pop("test_perf", None)


def test_tests_and_a_list_share_one_server_and_one_report(project):
    project.write_file("list.yml", ["chat"])
    process = run_tests(project, TESTS, "--test-list", "list.yml")
    assert process.returncode == 0, process.out
    assert project.read_statuses() == dict.fromkeys([*IDS, "chat"], "ok")
    assert len(project.read_events("start")) == 1


def test_workers_write_one_run_without_a_list(project):
    process = run_tests(project, TESTS, "-n", "2")
    assert process.returncode == 0, process.out
    assert project.read_statuses() == dict.fromkeys(IDS, "ok")
    assert len(list(project.directory.glob("reports/2*"))) == 1
    assert "2 cases passed" in process.out


def test_a_failed_case_fails_the_session_without_an_assertion(project):
    text = f"""
import json, pathlib

def test_twice(recipebench):
    recipebench.measure_recipe("chat", slo={{"e2e_ms": 1}})
    recipebench.measure_recipe("chat")

def test_the_server_has_stopped():
    events = pathlib.Path({str(project.event_log_path)!r}).read_text().splitlines()
    assert json.loads(events[-1])["event"] == "end"
"""
    process = run_tests(project, text)
    assert (process.returncode, "2 passed" in process.out) == (1, True), process.out
    rows = project.read_summary_rows()
    assert "met the SLO" in rows["test_perf.py::test_twice::chat"]["reason"]
    assert rows["test_perf.py::test_twice::chat-2"]["reason"] == ""


def test_the_api_does_not_wait_for_the_devices_of_the_session(project):
    text = """
import harness.api

def test_both(recipebench):
    recipebench.measure_recipe("chat")
    assert harness.api.measure_recipe("chat", slo={"e2e_ms": 1}).failed
"""
    process = run_tests(project, text)
    assert process.returncode == 0, process.out
    assert len(project.read_events("start")) == 2


def test_an_unused_fixture_creates_no_run(project):
    assert run_tests(project, "def test_nothing(recipebench): pass").returncode == 0
    assert not (project.directory / "reports").exists()
