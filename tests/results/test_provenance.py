"""The git state of a run, and the commit of its engine."""

import os
import subprocess
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

from harness.engines.commits import read_installed_commit, resolve_engine_commit
from harness.errors import InputError
from harness.results.git import GitState, read_git_state
from harness.results.store import Run

TRACKED_FILES = ("engine.py", "accepted/chat.yaml", "excluded/run.yaml", "out/old.json")


def run_git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("GIT", "CI_", "BUILDKITE", "BRANCH_", "CHANGE_", "TAG_")):
            monkeypatch.delenv(name)


@pytest.fixture
def repository(tmp_path):
    run_git("init", "-b", "master")
    for path in map(Path, TRACKED_FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("1")
    run_git("add", ".")
    run_git("commit", "-m", "First")
    run_git("commit", "--allow-empty", "-m", "Second")
    return tmp_path


def test_a_run_outside_git_is_on_the_default_branch():
    assert (read_git_state(), read_git_state().label) == (GitState(), "")


def test_refs_identify_the_branch(repository):
    for arguments, expected_label in (
        (("checkout", "--detach"), ""),
        (("checkout", "HEAD~"), "detached"),
        (("update-ref", "refs/remotes/origin/fix/a", "HEAD"), "branch fix/a"),
        (("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/fix/a"), ""),
        (("checkout", "master"), "branch master"),
    ):
        run_git(*arguments)
        assert read_git_state().label == expected_label, arguments


def test_ci_variables_identify_a_detached_commit(repository):
    run_git("checkout", "--detach")
    run_git("branch", "-D", "master")
    Path("event.json").write_text('{"repository": {"default_branch": "dev"}}')
    for variables, expected_label in (
        ({"GITHUB_REF": "refs/heads/dev", "GITHUB_EVENT_PATH": "event.json"}, ""),
        ({"GITHUB_REF": "refs/heads/main", "GITHUB_SHA": "0" * 40}, "detached"),
        ({"GITHUB_REF": "refs/tags/v1"}, "detached"),
        ({"GITHUB_REF": "refs/pull/1/merge", "GITHUB_HEAD_REF": "fix"}, "branch fix"),
        ({"GITHUB_REF": "refs/pull/1/merge", "GITHUB_HEAD_REF": "main"}, "branch pull/main"),
        ({"CI_COMMIT_BRANCH": "main", "CI_DEFAULT_BRANCH": "dev"}, "branch main"),
        ({"GIT_BRANCH": "origin/master"}, ""),
        ({"BUILDKITE_BRANCH": "main", "BUILDKITE_COMMIT": "HEAD"}, ""),
        ({"BUILDKITE_BRANCH": "main", "BUILDKITE_PULL_REQUEST": "7"}, "branch pull/main"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            assert read_git_state().label == expected_label, variables


def test_only_tracked_inputs_count_as_modified(repository):
    for name in (*TRACKED_FILES[1:], "untracked.py"):
        Path(name).write_text("2")
    assert Run.create(Path("out"), "pytest").git_state[1:] == ("master", "master", False)
    Path("engine.py").write_text("2")
    assert Run.create(Path("out"), "pytest").info.modified


@pytest.mark.parametrize(
    ("version", "expected_commit"),
    [
        ("0.36.0+g1a2b3c4", "1a2b3c4"),
        ("0.9.1.dev12+g1a2b3c4de.d20260301", "1a2b3c4de"),
        ("b1234-abcdef0", "abcdef0"),
        ("1.0.0.dev20260301+cu128", None),
        (None, None),
    ],
)
def test_the_engine_commit_is_parsed_from_its_version(version, expected_commit):
    assert resolve_engine_commit(version, None) == expected_commit


def test_the_engine_commit_is_read_from_pip_or_the_environment(tmp_path, monkeypatch):
    assert read_installed_commit(PathDistribution(tmp_path)) is None
    Path("direct_url.json").write_text('{"vcs_info": {"commit_id": "5d6e7f8"}}')
    commit = read_installed_commit(PathDistribution(tmp_path))
    assert resolve_engine_commit("1.0", commit) == "5d6e7f8"
    monkeypatch.setenv("RECIPEBENCH_ENGINE_COMMIT", "abcdef0")
    assert resolve_engine_commit("1.0+g1a2b3c4", commit) == "abcdef0"
    monkeypatch.setenv("RECIPEBENCH_ENGINE_COMMIT", "main")
    with pytest.raises(InputError, match="must be a commit hash"):
        resolve_engine_commit("1.0", None)
