"""The pull-request workflow's permissions, and its shell steps with a mock `gh`."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "examples/pull-request.yml").read_text())
JOBS = WORKFLOW["jobs"]
STEPS = {step.get("name") or step["uses"]: step for job in JOBS.values() for step in job["steps"]}


def run_step(name, directory, **env):
    env |= {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "RUNNER_TEMP": str(directory),
        "GITHUB_OUTPUT": str(directory / "output"),
        "GITHUB_STEP_SUMMARY": str(directory / "summary"),
        "GITHUB_REPOSITORY": "acme/engine",
    }
    command = ["bash", "-eo", "pipefail", "-c", STEPS[name]["run"]]
    subprocess.run(command, cwd=directory, env=env, check=True)


def test_the_code_under_test_has_no_write_access_and_scripts_have_no_expressions():
    assert list(WORKFLOW[True]) == ["pull_request"]  # YAML 1.1 reads the key `on` as True.
    assert JOBS["measure"].get("permissions", WORKFLOW["permissions"]) == {"contents": "read"}
    assert STEPS["actions/checkout@v4"]["with"]["persist-credentials"] is False
    assert STEPS["actions/checkout@v4"] not in JOBS["comment"]["steps"]
    assert not [name for name, step in STEPS.items() if "${{" in step.get("run", "")]


def test_the_public_artifact_has_no_engine_log(tmp_path):
    case_directory = tmp_path / "reports/run/cases/chat"
    case_directory.mkdir(parents=True)
    (tmp_path / "reports/latest").symlink_to("run")
    for name in ("result.json", "engine.log", "../../report.md"):
        (case_directory / name).write_text("## Slower\n")
    run_step("Collect the reports and results", tmp_path)
    assert {path.name for path in tmp_path.glob("results/**/*.*")} == {"report.md", "result.json"}
    assert (tmp_path / "summary").read_text() == "## Slower\n"


@pytest.mark.parametrize(
    ("comment_id", "expected_request"),
    [
        ("", "POST repos/acme/engine/issues/7/comments"),
        ("42", "PATCH repos/acme/engine/issues/comments/42"),
    ],
)
def test_a_failed_build_posts_or_updates_one_comment(tmp_path, comment_id, expected_request):
    script = f'if [ "$2" = --paginate ]; then echo {comment_id}; else echo "$4 $5" >> requests; fi'
    (tmp_path / "gh").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "gh").chmod(0o700)
    run_step("Collect the reports and results", tmp_path)
    run_step("Post or update the comment", tmp_path, NUMBER="7", MARKER="<!-- marker -->")
    assert (tmp_path / "requests").read_text() == f"{expected_request}\n"
    assert (tmp_path / "comment.md").read_text().startswith("<!-- marker -->\n## Failed")
