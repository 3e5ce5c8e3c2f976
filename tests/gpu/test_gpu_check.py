"""The driver of `make gpu-check`, with stub steps."""

import importlib
import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Run steps of (name, Python code, timeout_s, program); return the exit code and report."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    gpu_check = importlib.import_module("gpu_check")

    def run_steps(*definitions):
        steps = [
            gpu_check.Step(name, name, ["-c", code], *rest) for name, code, *rest in definitions
        ]
        monkeypatch.setattr(gpu_check, "list_steps", lambda is_rehearsal: steps)
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "--out", str(tmp_path)])
        with pytest.raises(SystemExit) as exit_info:
            gpu_check.main()
        (report_path,) = tmp_path.glob("*/report.md")
        return exit_info.value.code, report_path.read_text()

    return run_steps


def test_steps_after_a_failure_or_a_timeout_still_run(run_check):
    exit_code, report = run_check(
        ("crash", "print('partial table'); raise SystemExit('no memory')", 60),
        ("hang", "import time; time.sleep(600)", 1),
        ("last", "print('final table')", 60),
    )
    assert exit_code == 1
    for text in ("| crash | failed |", "| hang | failed: timeout after 1 s |", "| last | passed |"):
        assert text in report
    assert all(text in report for text in ("partial table", "no memory", "final table"))


def test_a_step_without_its_program_is_reported_as_skipped(run_check):
    exit_code, report = run_check(("first", "pass", 60), ("engine", "1 / 0", 60, "no-such-engine"))
    assert exit_code == 0
    assert "| engine | skipped: no-such-engine is not installed |" in report
