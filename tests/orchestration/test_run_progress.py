"""Unfinished runs, resuming, empty shards and control characters in the terminal."""

import logging
import re
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from stored_runs import make_result

from harness.console import log_to_stderr
from harness.errors import DeadlineExceededError, InputError, RunStoppedError
from harness.orchestration import resuming
from harness.results import progress
from harness.results.store import Run
from harness.run_context import RunOptions

COMMAND = "pytest -m perf --test-list nightly.yml"
CONTROL_TEXT = "oops \x1b]0;title\x07 \x1b[2J \x9b2J \x08 end"
CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def create_run(directory, state, age_hours=0, idle_hours=0, **second_result_fields):
    """Return a run of the cases a and b. Unless it has finished or has fields, b has no result."""
    now, result = datetime.now(UTC), make_result("a")
    run = Run.create(directory, COMMAND, now - timedelta(hours=age_hours))
    result = result.replace(started=now - timedelta(hours=idle_hours))
    if state:
        progress.start_run(run, result.machine)
        progress.record_selection(run, ["a", "b"])
    run.save_result(result)
    if state == "finished" or second_result_fields:
        run.save_result(result.replace(case="b", **second_result_fields))
    if state in ("stopped", "finished"):
        progress.end_run(run, is_stopped=state == "stopped")
    return run


def find_resumed_id(directory, name="latest", command=COMMAND):
    run = resuming.find_run_to_resume(Path(name), RunOptions(command, directory))
    return run and run.info.id


@pytest.mark.parametrize("label", ["Killed", "Still running"])
def test_every_report_names_the_state_and_the_unmeasured_cases(cli, tmp_path, label):
    run = create_run(tmp_path / "reports", "running")
    with progress.lock_run(run) if label == "Still running" else nullcontext():
        output = cli("report").out
    headline = f"{label}: 1 of 2 cases not measured"
    markdown, html, table = (
        (run.directory / name).read_text() for name in ("report.md", "report.html", "summary.csv")
    )
    assert headline in output
    assert "skipped b\n" in output
    assert markdown.startswith(f"# recipebench: {headline}\n")
    assert "## Not measured\n\n- b\n" in markdown
    assert f"<title>{headline} " in html
    assert f'<h1 class="failed">{headline}</h1>' in html
    assert "\nb,,skipped,Not run: the run " in table
    assert [result.case for result in run.read_results()] == ["a"]


@pytest.mark.parametrize(
    ("state", "fields", "is_resumed"),
    [
        ("running", {}, True),
        ("stopped", {}, True),
        ("stopped", {"age_hours": 17, "idle_hours": 1}, True),
        ("stopped", {"age_hours": 13, "idle_hours": 13}, False),
        ("stopped", {"age_hours": 24, "idle_hours": 1}, False),
        ("finished", {}, False),
        ("finished", {"status": "error", "failed": True}, False),
        ("finished", {"status": "error", "reason": "Not run: Slurm job 1 ended."}, True),
        ("finished", {"status": "skipped", "reason": str(DeadlineExceededError())}, True),
        (None, {}, False),
        (None, {"status": "skipped", "reason": str(RunStoppedError())}, True),
    ],
)
def test_only_a_recent_unfinished_run_is_resumed(tmp_path, state, fields, is_resumed):
    run = create_run(tmp_path, state, **fields)
    Run.create(tmp_path, "recipebench throughput --recipe chat")
    assert find_resumed_id(tmp_path) == (run.info.id if is_resumed else None)


def test_a_running_run_or_another_list_or_commit_is_not_resumed(tmp_path, monkeypatch):
    assert find_resumed_id(tmp_path) is None
    run = create_run(tmp_path, "running")
    assert find_resumed_id(tmp_path, command="pytest --test-list=nightly.yml -x") == run.info.id
    assert find_resumed_id(tmp_path, command="pytest --test-list other.yml") is None
    with progress.lock_run(run):
        assert find_resumed_id(tmp_path) is None
        with pytest.raises(InputError, match="still running"):
            find_resumed_id(tmp_path, run.info.id)
    (run.directory / "run.json").write_text(run.info.replace(commit="c0").model_dump_json())
    monkeypatch.setattr(resuming, "get_current_commit", lambda: "c1")
    assert find_resumed_id(tmp_path) is None
    with pytest.raises(InputError, match="measured commit c0"):
        find_resumed_id(tmp_path, run.info.id)


def test_a_named_run_is_resumed_at_any_age_unless_it_finished_without_errors(tmp_path):
    old_run = create_run(tmp_path, "stopped", age_hours=99, idle_hours=99)
    failed_run = create_run(tmp_path, "finished", status="error", failed=True)
    for run in (old_run, failed_run, create_run(tmp_path, state=None)):
        assert find_resumed_id(tmp_path, run.info.id) == run.info.id
    with pytest.raises(InputError, match="it has finished"):
        find_resumed_id(tmp_path, create_run(tmp_path, "finished").info.id)


def test_a_stopped_shard_fails_the_merged_run(cli, tmp_path):
    create_run(tmp_path / "shard", "stopped", status="skipped", reason=str(RunStoppedError()))
    process = cli("merge", "shard")
    assert process.code == 1
    assert "Stopped: 1 of 2 cases not measured, 1 failed." in process.out


def test_a_shard_is_empty_only_if_another_has_a_selected_case(project):
    project.write_cases(3)
    process = project.run_pytest_in_process("--perf-shard=2/2", "-k", "case0")
    assert (process.returncode, "This shard has no cases." in process.out) == (0, True)
    stored = progress.read_state(Run(project.directory / "reports/latest"))
    assert (stored.case_ids, stored.other_shard_ids) == ((), ("case0",))
    process = project.run_pytest_in_process("--perf-shard=4/4", "-k", "typo")
    assert process.returncode == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_log_stays_text_and_exitfirst_reports_a_stopped_run(project):
    project.write_cases(2, env={"SCRIPTED_NAME": "x"})
    project.write_recipe(
        "case0", env={"SCRIPTED_FAIL": CONTROL_TEXT}, public_names=["SCRIPTED_FAIL"]
    )
    output = project.run_pytest_in_process("-x", "--junitxml=junit.xml").out
    assert "Stopped: 1 of 2 cases not measured, 1 failed." in output
    serve_output = project.run_recipebench_in_process("serve", "--recipe", "case0").out
    for text in (output, serve_output, (project.directory / "junit.xml").read_text()):
        assert "oops  ]0;title" in text
        assert not CONTROL_CHARACTER.search(text)


def test_a_logged_warning_stays_text(capsys):
    with log_to_stderr():
        logging.getLogger("harness.engines").warning("%s", CONTROL_TEXT)
    assert capsys.readouterr().err == "oops  ]0;title   [2J  2J   end\n"
