"""Read the commit and branch of the working directory, also in a detached CI checkout."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_DEFAULT_BRANCH_NAMES = ("main", "master", "trunk")
_REF_PREFIX = re.compile(r"^(refs/heads/|refs/remotes/[^/]+/|origin/)")
# The variables of GitHub Actions, GitLab, Buildkite and Jenkins.
_BRANCH_VARIABLES = (
    *("GITHUB_REF", "GITHUB_REF_NAME", "CI_COMMIT_BRANCH", "CI_COMMIT_REF_NAME"),
    *("BUILDKITE_BRANCH", "BRANCH_NAME", "GIT_BRANCH"),
)
_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT")
_TAG_VARIABLES = ("CI_COMMIT_TAG", "BUILDKITE_TAG", "TAG_NAME")
_PULL_REQUEST_VARIABLES = (
    "GITHUB_HEAD_REF",
    "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME",
    "CHANGE_BRANCH",
)
_DEFAULT_BRANCH_VARIABLES = ("CI_DEFAULT_BRANCH", "BUILDKITE_PIPELINE_DEFAULT_BRANCH")


class GitState(NamedTuple):
    """The git fields of `RunInfo`. The defaults describe a run outside git."""

    commit: str | None = None
    branch: str | None = None
    default_branch: str | None = None
    """Never None inside git, so a commit of no known branch is not on the default branch."""
    modified: bool = False

    @property
    def label(self) -> str:
        """How this differs from the unmodified default branch; empty if it does not."""
        branch_label = f"branch {self.branch}" if self.branch else "detached"
        labels = branch_label * (self.branch != self.default_branch), "modified" * self.modified
        return ", ".join(filter(None, labels))

    @property
    def baseline_labels(self) -> tuple[str, ...]:
        """The labels of the runs that this state may be compared with, the default branch first."""
        return tuple(dict.fromkeys(("", self._replace(modified=False).label, self.label)))


def is_commit_hash(revision: str) -> bool:
    return bool(_COMMIT_HASH.fullmatch(revision))


def abbreviate_revision(revision: str) -> str:
    return revision[:12] if is_commit_hash(revision) else revision


def get_current_commit() -> str | None:
    return _run_git("rev-parse", "--verify", "HEAD") or None


def read_git_state(ignored_directories: Sequence[Path] = ()) -> GitState:
    """A changed file under `ignored_directories` does not count as a modification."""
    if not (commit := get_current_commit()):
        return GitState()
    branch = _run_git("symbolic-ref", "HEAD").removeprefix("refs/heads/") or _get_ci_branch(commit)
    default_branch = _find_default_branch(branch)
    if source_branch := _get_pull_request_branch():
        # The source branch of a fork may have the name of the default branch.
        branch = f"pull/{source_branch}" if source_branch == default_branch else source_branch
    elif not branch:
        branches = _list_branches("--points-at=HEAD")
        branch = default_branch if default_branch in branches else min(branches, default=None)
    return GitState(commit, branch, default_branch, _has_modified_files(ignored_directories))


def _get_ci_branch(commit: str) -> str | None:
    """Return None for a tag, or if the job has checked out a commit other than its own."""
    ci_commit, ref = _get_variable(*_COMMIT_VARIABLES), _get_variable(*_BRANCH_VARIABLES)
    is_other_commit = ci_commit != "HEAD" and not commit.startswith(ci_commit)
    is_tag = ref.startswith("refs/tags/") or _get_variable("GITHUB_REF_TYPE") == "tag"
    if is_other_commit or is_tag or _get_variable(*_TAG_VARIABLES):
        return None
    return _REF_PREFIX.sub("", ref) or None


def _get_pull_request_branch() -> str:
    if _get_variable("BUILDKITE_PULL_REQUEST").isdigit():
        return _get_variable("BUILDKITE_BRANCH")
    return _get_variable(*_PULL_REQUEST_VARIABLES)


def _find_default_branch(current_branch: str | None) -> str:
    configured_branch = (
        _get_variable(*_DEFAULT_BRANCH_VARIABLES)
        or _read_github_default_branch()
        or _REF_PREFIX.sub("", _run_git("symbolic-ref", "refs/remotes/origin/HEAD"))
    )
    if configured_branch:
        return configured_branch
    branches = {current_branch, *_list_branches()}
    return next((name for name in _DEFAULT_BRANCH_NAMES if name in branches), "main")


def _read_github_default_branch() -> str:
    try:
        event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
        return str(event["repository"]["default_branch"] or "")
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def _list_branches(*filters: str) -> set[str]:
    refs = _run_git("for-each-ref", "--format=%(refname)", *filters, "refs/heads", "refs/remotes")
    return {_REF_PREFIX.sub("", ref) for ref in refs.splitlines()} - {"HEAD"}


def _has_modified_files(ignored_directories: Sequence[Path]) -> bool:
    status = _run_git("status", "--porcelain", "-z", "--untracked-files=no", "--no-renames")
    if not status:
        return False
    root = Path(_run_git("rev-parse", "--show-toplevel"))
    # Before Python 3.13, `Path.resolve` raises RuntimeError for a symbolic link loop.
    ignored = {Path(os.path.realpath(path)) for path in ignored_directories} - {root, *root.parents}
    paths = (root / line[len("XY ") :] for line in status.split("\0") if line)
    return any(ignored.isdisjoint(path.parents) for path in paths)


def _get_variable(*names: str) -> str:
    """Return the first non-empty environment variable among `names`."""
    return next(filter(None, map(os.environ.get, names)), "")


def _run_git(*arguments: str) -> str:
    """Return the output, which is empty if git is missing or fails."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        process = subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return process.stdout.decode(errors="replace").rstrip("\n")
