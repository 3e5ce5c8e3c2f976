"""The revisions to search, oldest first: commits of a repository, or a list of versions."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError, format_suggestions
from harness.results.git import abbreviate_revision

MAX_REVISIONS = 10_000
_VERSION = re.compile(r"\w[\w.+:@/=!-]*", re.ASCII)
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
"""A git hook sets these, and they would point every git command at the user's working tree."""


class Revision(NamedTuple):
    id: str
    """A full commit hash, or a version."""
    subject: str = ""
    parents: tuple[str, ...] = ()

    @property
    def short_id(self) -> str:
        return abbreviate_revision(self.id)


def build_git_env() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}


def run_git(directory: Path, *arguments: str) -> str:
    process = subprocess.run(
        ["git", "--no-optional-locks", "-C", str(directory), *arguments],
        env=build_git_env(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if process.returncode:
        raise InputError(f"git {arguments[0]} failed in {directory}: {process.stderr.strip()}")
    return process.stdout.rstrip("\n")


def find_repository(directory: Path) -> Path:
    """Return the top-level directory, or the git directory of a bare repository."""
    try:
        is_bare = run_git(directory, "rev-parse", "--is-bare-repository") == "true"
    except InputError as error:
        raise InputError(f"--repo: {error}\nPass the engine's repository, or --versions.") from None
    option = "--absolute-git-dir" if is_bare else "--show-toplevel"
    return Path(run_git(directory, "rev-parse", option))


def list_commits(repository: Path, good: str, bad: str) -> list[Revision]:
    """Follow first parents, because a merged branch's commits may lack the good end's changes."""
    good_id, bad_id = (
        _resolve_commit(repository, good, "--good"),
        _resolve_commit(repository, bad, "--bad"),
    )
    if good_id == bad_id:
        raise InputError(f"--good {good} and --bad {bad} are the same commit.")
    descendants = set(
        run_git(repository, "rev-list", "--ancestry-path", f"{good_id}..{bad_id}").split()
    )
    if not descendants:
        raise InputError(
            f"--good {good} is not an ancestor of --bad {bad}. Swap them if they are reversed, "
            "pass their merge base as --good, or deepen a shallow clone."
        )
    commits = _read_commits(repository, "--first-parent", "--reverse", f"{good_id}..{bad_id}")
    [good_commit] = _read_commits(repository, "-1", good_id)
    return _check_count([good_commit, *(commit for commit in commits if commit.id in descendants)])


def list_versions(texts: Sequence[str], good: str | None, bad: str | None) -> list[Revision]:
    """`good` and `bad` default to the first and the last version."""
    versions = " ".join(texts).replace(",", " ").split()
    for version, count in Counter(versions).items():
        if not _VERSION.fullmatch(version):
            raise InputError(
                f"--versions: {version!r} may contain only letters, digits and ._+:@/=!-"
            )
        if count > 1:
            raise InputError(f"--versions: {version} occurs {count} times. Keep one.")
    for flag, name in (("--good", good), ("--bad", bad)):
        if name is not None and name not in versions:
            hint = format_suggestions(name, versions)
            raise InputError(f"{flag} {name}: is not in --versions.{hint}")
    start, end = versions.index(good) if good else 0, versions.index(bad) + 1 if bad else None
    if len(versions := versions[start:end]) < 2:
        raise InputError("--versions: give at least two, from good to bad, such as 1.0,1.1,1.2.")
    return _check_count([Revision(version) for version in versions])


def _resolve_commit(repository: Path, name: str, flag: str) -> str:
    try:
        return run_git(
            repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
        )
    except InputError:
        raise InputError(
            f"{flag} {name}: is not a commit of {repository}. Fetch it, or pass another --repo."
        ) from None


def _read_commits(repository: Path, *selection: str) -> list[Revision]:
    output = run_git(repository, "rev-list", "--format=%H%x00%s%x00%P", *selection, "--")
    rows = (line.split("\0") for line in output.split("\n") if "\0" in line)
    return [Revision(id, subject, tuple(parents.split())) for id, subject, parents in rows]


def _check_count(revisions: list[Revision]) -> list[Revision]:
    if len(revisions) > MAX_REVISIONS:
        raise InputError(
            f"The range has {len(revisions):,} revisions, and the limit is {MAX_REVISIONS:,}. "
            "Pass a later --good."
        )
    return revisions
