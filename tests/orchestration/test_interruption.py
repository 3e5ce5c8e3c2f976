import errno
import os
import re
import signal
from pathlib import Path

import pytest
from projects import RECIPEBENCH_PATH, wait_for_exit, wait_until
from scripted_engine import is_alive

from harness.results.store import Run


def list_started_cases(project):
    return [start["env"]["SCRIPTED_NAME"] for start in project.read_events("start")]


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_a_resume_measures_only_the_remaining_and_changed_cases(project, signal_number):
    project.write_cases(4)
    project.write_recipe("case2", env={"SCRIPTED_NAME": "case2", "SCRIPTED_HANG_AFTER": "6"})
    process = project.start_pytest()
    wait_until(lambda: "case2" in list_started_cases(project))
    process.send_signal(signal_number)
    assert wait_for_exit(process).returncode != 0
    wait_until(lambda: not any(is_alive(start["pid"]) for start in project.read_events("start")))
    label = "Stopped" if signal_number == signal.SIGTERM else "Killed"
    if label == "Killed":
        project.run_recipebench_in_process("report")
    assert list(project.read_statuses().values()) == ["ok", "ok", "skipped", "skipped"]
    report = (project.directory / "reports/latest/report.md").read_text()
    assert report.startswith(f"# recipebench: {label}: 2 of 4 cases not measured\n")

    project.write_recipe("case1", env={"SCRIPTED_NAME": "case1"}, benchmark={"seed": 1})
    project.write_recipe("case2", env={"SCRIPTED_NAME": "case2"})
    assert project.run_pytest_in_process("--perf-resume").returncode == 0
    assert list_started_cases(project)[3:] == ["case1", "case2", "case3"]
    assert list(project.read_statuses().values()) == ["ok"] * 4
    assert len(list((project.directory / "reports").glob("2*"))) == 1


def test_an_interrupted_command_writes_its_reports(project):
    project.write_cases(1, env={"SCRIPTED_HANG_AFTER": "6"})
    process = project.start_process(RECIPEBENCH_PATH, "throughput", "--recipe", "case0")
    wait_until(lambda: list_started_cases(project))
    process.send_signal(signal.SIGTERM)
    assert wait_for_exit(process).returncode == 130
    assert project.read_statuses() == {"case0": "skipped"}


def test_a_time_budget_ends_the_run_and_reports_the_unmeasured_cases(project):
    project.write_cases(2, env={"SCRIPTED_TPOT_MS": "100000"})
    process = project.run_pytest_in_process("--perf-budget=0.02", "--perf-strict")
    assert "Stopped by the time budget: 2 of 2 cases not measured, 2 failed." in process.out
    rows = project.read_summary_rows().values()
    assert [(row["status"], "time budget" in row["reason"]) for row in rows] == [
        ("skipped", True)
    ] * 2


def test_a_full_disk_stops_the_run_and_keeps_the_finished_cases(project, monkeypatch):
    project.write_cases(3)
    is_disk_full, original_fsync = False, os.fsync

    def fail_from_case1(descriptor):
        nonlocal is_disk_full
        is_disk_full |= "case1" in str(Path(f"/proc/self/fd/{descriptor}").readlink())
        if is_disk_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_from_case1)
        process = project.run_pytest_in_process()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert re.search(r"No space left on device: '\S*case1\S*'. Fix it and rerun with", process.out)
    results = Run(project.directory / "reports/latest").read_results()
    assert [result.case for result in results] == ["case0"]

    assert project.run_pytest_in_process("--perf-resume").returncode == 0
    assert list_started_cases(project) == ["case0", "case1", "case1", "case2"]
