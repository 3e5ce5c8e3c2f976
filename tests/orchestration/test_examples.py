"""The example workflow's shell steps, run against a local Git remote."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from harness.results.history import History

WORKFLOW_PATH = Path(__file__).parents[2] / "examples/nightly.yml"
WORKFLOW = yaml.safe_load(WORKFLOW_PATH.read_text())
STEPS = {
    step.get("name") or step["uses"]: step
    for job in WORKFLOW["jobs"].values()
    for step in job["steps"]
}
GIT_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def run_git(directory, *arguments):
    command = ["git", "-C", directory, "-c", "user.name=t", "-c", "user.email=t@t", *arguments]
    return subprocess.check_output(command, env=os.environ | GIT_ENV, text=True)


class Job:
    """A job's shallow checkout and temporary directory."""

    def __init__(self, remote):
        self.temp_directory = Path(tempfile.mkdtemp(dir=remote.parent))
        self.workspace = self.temp_directory / "workspace"
        run_git(self.temp_directory, "clone", "-q", "--depth=1", remote.as_uri(), "workspace")
        (self.temp_directory / "bin").mkdir()

    def run_step(self, name, **env):
        env |= GIT_ENV | WORKFLOW["env"]
        env |= {
            "PATH": f"{self.temp_directory / 'bin'}:{os.environ['PATH']}",
            "RUNNER_TEMP": str(self.temp_directory),
            "GITHUB_OUTPUT": str(self.temp_directory / "output"),
            "GITHUB_STEP_SUMMARY": str(self.temp_directory / "summary"),
            "GITHUB_RUN_ID": "1",
            "GITHUB_RUN_ATTEMPT": "2",
        }
        command = ["bash", "-eo", "pipefail", "-c", STEPS[name]["run"]]
        return subprocess.run(command, cwd=self.workspace, env=os.environ | env).returncode

    def restore_history(self, new_series=""):
        return self.run_step("Restore the history", NEW_SERIES=new_series)

    def store_run(self, name):
        (self.temp_directory / "results" / name).mkdir(parents=True, exist_ok=True)
        (self.temp_directory / "results" / name / "run.json").write_text(name)
        self.write_mock_program("sleep", "true")
        return self.run_step("Append to the history")

    def write_mock_program(self, name, script):
        (self.temp_directory / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.temp_directory / "bin" / name).chmod(0o700)

    def wrap_git_subcommand(self, subcommand, script):
        """Run `script` before each `git subcommand`."""
        hook = f'if [ "$1" = {subcommand} ]; then {script}; fi'
        self.write_mock_program("git", f'{hook}\nexec {shutil.which("git")} "$@"')


@pytest.fixture
def remote(tmp_path):
    path = tmp_path / "remote"
    run_git(tmp_path, "init", "-q", "--initial-branch=main", path)
    (path / ".gitignore").write_text("reports/\n*.json\n")
    run_git(path, "add", ".")
    run_git(path, "commit", "-qm", "Start")
    return path


def list_history(remote):
    return run_git(remote, "ls-tree", "-r", "--name-only", WORKFLOW["env"]["HISTORY_REF"]).split()


@pytest.mark.parametrize("name", ["nightly.yml", "pull-request.yml"])
def test_the_workflow_passes_actionlint(find_program, name):
    command = [find_program("actionlint"), WORKFLOW_PATH.with_name(name)]
    process = subprocess.run(command, capture_output=True)
    assert (process.returncode, process.stdout) == (0, b"")


def test_a_failed_run_is_stored_without_logs_and_restored_as_history(remote, project):
    project.write_cases(1)
    measure_job = Job(remote)
    for name in ("pytest.ini", "recipes"):
        (measure_job.workspace / name).symlink_to(project.directory / name)
    (measure_job.workspace / "nightly.yml").symlink_to(project.directory / "list.yml")
    (measure_job.workspace / ".venv").symlink_to(sys.prefix)
    assert measure_job.restore_history(new_series="true") == 0
    no_devices = {"CUDA_VISIBLE_DEVICES": "", "HABANA_VISIBLE_MODULES": ""}
    assert measure_job.run_step("Measure and gate", STRICT="--perf-strict", **no_devices) == 1
    assert measure_job.run_step("Collect the reports and results") == 0
    assert (measure_job.temp_directory / "output").read_text() == "attempt=2\n"
    assert [path.name for path in (measure_job.temp_directory / "site").iterdir()] == ["index.html"]

    store_job = Job(remote)
    shutil.copytree(measure_job.temp_directory / "results", store_job.temp_directory / "results")
    assert store_job.run_step("Append to the history") == 0
    assert {Path(path).stem.partition("-")[0] for path in list_history(remote)} == {
        "run",
        "index",
        "result",
    }

    next_job = Job(remote)
    assert next_job.restore_history() == 0
    history = History.from_directories(next_job.workspace / "reports", [], next_job.workspace)
    assert [record.read_result().status for record in history.records] == ["ok"]
    assert history.read_errors == ()


def test_a_missing_history_fails_the_job_unless_new_series_is_set(remote):
    assert Job(remote).restore_history() == 1
    assert Job(remote).restore_history(new_series="false") == 1


@pytest.mark.parametrize("subcommand", ["ls-remote", "fetch", "archive"])
def test_a_failed_restore_fails_the_job_even_with_new_series(remote, subcommand):
    Job(remote).store_run("night-1")
    job = Job(remote)
    job.wrap_git_subcommand(subcommand, "exit 128")
    assert job.restore_history(new_series="true") != 0


def test_storing_cannot_replace_a_history_that_it_failed_to_fetch(remote):
    Job(remote).store_run("night-1")
    job = Job(remote)
    job.wrap_git_subcommand("fetch", "exit 128")
    assert job.store_run("night-2") == 1
    assert list_history(remote) == ["night-1/run.json"]


def test_concurrent_and_repeated_stores_keep_every_run(remote):
    history_ref = WORKFLOW["env"]["HISTORY_REF"]
    for name in ("night-1", "night-1", "night-2"):
        assert Job(remote).store_run(name) == 0
    concurrent_commit = run_git(remote, "rev-parse", history_ref).strip()
    run_git(remote, "update-ref", history_ref, f"{concurrent_commit}~")
    job = Job(remote)
    # night-2 is stored between this job's fetch and its push.
    job.wrap_git_subcommand("push", f"git -C {remote} update-ref {history_ref} {concurrent_commit}")
    assert job.store_run("night-3") == 0
    assert list_history(remote) == [f"night-{number}/run.json" for number in (1, 2, 3)]


def test_publish_deploys_the_dashboard_of_the_attempt_that_measured():
    attempt = WORKFLOW["jobs"]["measure"]["outputs"]["attempt"]
    assert STEPS["Upload the dashboard"]["with"]["name"] == f"dashboard-{attempt}"
    deployed_name = STEPS["actions/deploy-pages@v4"]["with"]["artifact_name"]
    assert deployed_name == "dashboard-${{ needs.measure.outputs.attempt }}"
