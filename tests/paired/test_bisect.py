"""`recipebench bisect`, on a repository whose commits configure the scripted engine."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import scripted_engine

from harness.errors import EngineError, InputError
from harness.orchestration.bisection.builds import (
    BuildConfig,
    RevisionBuilder,
    add_checkout_placeholders,
)
from harness.orchestration.bisection.revisions import Revision, list_commits, list_versions

pytestmark = pytest.mark.usefixtures("_ignore_client_lag")

GATE = {"metrics": ["tpot_ms_p50"], "tolerances": {"tpot_ms_p50": 0.5}}
IDENTITY = ("-c", "user.name=Test", "-c", "user.email=test@example.com")


def run_git(repository, *arguments):
    command = ["git", "-C", repository, *IDENTITY, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def create_repository(directory, tpots_ms):
    """Return a commit for each TPOT. None makes a commit whose build fails."""
    directory.mkdir()
    run_git(directory, "init", "--initial-branch=main")
    commits = []
    for index, tpot_ms in enumerate(tpots_ms):
        command = f'SCRIPTED_TPOT_MS={tpot_ms} exec {shlex.join(scripted_engine.COMMAND)} "$@"'
        (directory / "serve.sh").write_text(command)
        (directory / "build.sh").write_text("echo no compiler; exit 3" if tpot_ms is None else "")
        run_git(directory, "add", ".")
        run_git(directory, "commit", "--allow-empty", "-m", f"Change {index}")
        commits.append(run_git(directory, "rev-parse", "HEAD"))
    return commits


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def run_bisect(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.directory / "cache"))
    project.write_recipe("chat", gate=GATE, benchmark={"num_requests": 2, "warmup": 0})

    def run(*arguments):
        command = "--command", "sh <checkout>/serve.sh", "--build", "sh build.sh"
        process = project.run_recipebench_in_process(
            "bisect", "--recipe", "chat", "--repo", "engine", *command, "--json", *arguments
        )
        return process.returncode, json.loads(process.out[process.out.index("{\n") :])

    return run


def test_names_the_commit_after_resuming_and_skipping(project, run_bisect):
    repository = project.directory / "engine"
    commits = create_repository(repository, [10, 10, 10, None, 10, 50, 50])
    (repository / "serve.sh").write_text("an uncommitted change")
    tree = read_tree(repository)

    status, answer = run_bisect("--good", commits[0], "--max-starts", "4")
    assert (status, answer["first_bad"]) == (1, None)
    status, answer = run_bisect("--good", commits[0])

    assert (status, answer["first_bad"], answer["remaining_range"]) == (0, commits[5], [commits[5]])
    assert answer["probability"] >= 0.99
    assert answer["parent_finding"]["change"] == pytest.approx(4, rel=0.3)
    assert answer["start_count"] == len(project.read_events("start"))
    assert len(list((project.directory / "reports").glob("2*"))) == 1
    [skipped] = [item for item in answer["revisions"] if item["skip_reason"]]
    assert skipped["revision"] == commits[3]
    assert "no compiler" in skipped["skip_reason"]
    assert read_tree(repository) == tree
    # The two checkouts of the printed profile command remain.
    checkouts = list((project.directory / "cache/recipebench/bisect").glob("*/*/"))
    assert sorted(run_git(path, "rev-parse", "HEAD") for path in checkouts) == sorted(commits[4:6])
    assert all(str(path) in answer["reason"] for path in checkouts)


def test_equal_ends_are_not_searched(project, run_bisect):
    commits = create_repository(project.directory / "engine", [10, 50, 10])
    status, answer = run_bisect("--good", commits[0])
    assert (status, answer["first_bad"], answer["verdict"]) == (1, None, "unchanged")
    assert answer["reason"].startswith("Nothing to bisect")
    assert not list((project.directory / "cache/recipebench/bisect").iterdir())


def test_broken_end_is_an_error(project, run_bisect):
    commits = create_repository(project.directory / "engine", [10, 10, None])
    status, answer = run_bisect("--good", commits[0])
    assert (status, answer["status"]) == (1, "error")
    assert f"({commits[2][:12]}): The build exited with status 3" in answer["reason"]


def test_commits_follow_first_parents(tmp_path):
    commits = create_repository(repository := tmp_path / "engine", [1, 2])
    run_git(repository, "checkout", "-b", "feature", commits[0])
    run_git(repository, "commit", "--allow-empty", "-m", "On the branch")
    run_git(repository, "checkout", "main")
    run_git(repository, "merge", "--no-ff", "-m", "Merge", "feature")
    subjects = [commit.subject for commit in list_commits(repository, commits[0], "main")]
    assert subjects == ["Change 0", "Change 1", "Merge"]
    for good, bad, message in (
        ("main", commits[0], "is not an ancestor"),
        ("main", "HEAD", "the same commit"),
        ("--all", "main", "is not a commit"),
    ):
        with pytest.raises(InputError, match=message):
            list_commits(repository, good, bad)


def test_versions_are_split_and_sliced():
    revisions = list_versions(["1.0, 1.1\n1.2", "1.10,2.0"], "1.1", "1.10")
    assert [revision.id for revision in revisions] == ["1.1", "1.2", "1.10"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("1.0", "at least two"), ("1,2,1", "occurs 2 times"), ("1,$(id)", "may contain only")],
)
def test_invalid_versions_are_refused(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list_versions([text], None, None)


@pytest.mark.parametrize(
    ("command", "expected_builds"), [("envs/<commit>/engine", "a b"), ("engine", "a b a")]
)
def test_shared_install_is_rebuilt_for_every_switch(
    tmp_path, monkeypatch, command, expected_builds
):
    monkeypatch.chdir(tmp_path)
    config = BuildConfig(None, (command,), "echo <commit> >> builds", timeout_s=60)
    builder = RevisionBuilder(config, tmp_path / "checkouts", tmp_path / "logs", lambda: None)
    for name in "abba":
        builder.install_revision(Revision(name))
    assert Path("builds").read_text().split() == expected_builds.split()


def test_hung_build_is_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = BuildConfig(None, ("<commit>",), "echo $$ > pid; exec sleep 60", timeout_s=1)
    builder = RevisionBuilder(config, tmp_path / "checkouts", tmp_path / "logs", lambda: None)
    with pytest.raises(EngineError, match="--build-timeout"):
        builder.install_revision(Revision("a"))
    assert not scripted_engine.is_alive(int(Path("pid").read_text()))


def test_command_that_ignores_the_revision_is_refused(tmp_path):
    with pytest.raises(InputError, match="the same for every revision"):
        BuildConfig(tmp_path, ("vllm",), None, timeout_s=60)


def test_default_command_runs_tracked_files_from_the_checkout(tmp_path):
    create_repository(repository := Path(os.path.realpath(tmp_path)) / "engine", [1])
    (untracked := repository / "python").touch()
    prefix = (str(untracked), f"{repository}/serve.sh", f"--config={repository}/build.sh", "/etc")
    expected = (str(untracked), "<checkout>/serve.sh", "--config=<checkout>/build.sh", "/etc")
    assert add_checkout_placeholders(prefix, repository) == expected
