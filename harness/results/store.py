"""Run directories: one for each run, with a subdirectory for each case."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Self, TypeVar

from pydantic import ValidationError

from harness.errors import InputError
from harness.files import read_text, write_text
from harness.redaction.commands import redact_command
from harness.redaction.values import AllowList
from harness.results.git import GitState, read_git_state
from harness.results.redacting import redact_result
from harness.results.result import FORMAT_VERSION, Result, RunInfo
from harness.spec.matrix import HIDDEN_LABEL
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY

ACCEPTED_DIRECTORY = "accepted"
EXCLUDED_DIRECTORY = "excluded"
LATEST_LINK = "latest"
CASES_DIRECTORY = "cases"
RUN_FILE = "run.json"
RESULT_FILE = "result.json"
REQUESTS_FILE = "requests.parquet"
TELEMETRY_FILE = "telemetry.parquet"
LOG_FILE = "engine.log"
POOL_EVENTS_FILE = "engines.jsonl"
INDEX_FILE = "index-1.msgpack"
"""The number changes with the index's layout."""

_MAX_CLOCK_SKEW_S = 600
_ModelT = TypeVar("_ModelT", RunInfo, Result)


@dataclass(frozen=True)
class Run:
    directory: Path

    @classmethod
    def create(
        cls,
        output_directory: Path,
        command: str,
        started: datetime | None = None,
        token: str = "",
        root: Path = Path(),
        is_gated: bool = True,
    ) -> Self:
        """Create a run and point `latest` at it. Equal `started` and `token` give the same run.

        `root` is the project directory, which contains the acceptance and exclusion files.
        """
        started, version = started or datetime.now(UTC), get_package_version()
        # The random token keeps runs from several machines distinct when they are merged.
        run_id = f"{started:%Y%m%d-%H%M%S}-{token or secrets.token_hex(3)}"
        git_fields = read_git_state(_list_generated_directories(output_directory, root))._asdict()
        info = RunInfo(id=run_id, started=started, command=command, version=version, **git_fields)
        info = info.replace(gated=is_gated)
        try:
            write_text(output_directory / run_id / RUN_FILE, info.model_dump_json(indent=1))
            _update_latest_link(output_directory, run_id)
        except OSError as error:
            message = f"Cannot write results to {output_directory}: {error.strerror}."
            raise InputError(message) from None
        return cls((output_directory / run_id).absolute())

    @cached_property
    def info(self) -> RunInfo:
        info = _read_stored_model(RunInfo, self.directory / RUN_FILE)
        return info.replace(command=redact_command(info.command, AllowList()))

    @property
    def is_reproduction(self) -> bool:
        """Whether a reproduce command created the run, which is then no part of the history."""
        return bool(re.match(r"recipebench .* --reproduce[ =]", self.info.command, re.DOTALL))

    @cached_property
    def git_state(self) -> GitState:
        info = self.info
        return GitState(info.commit, info.branch, info.default_branch, info.modified)

    @cached_property
    def git_label(self) -> str:
        """`git_state.label`, cached because the gate reads it for every record."""
        return self.git_state.label

    @cached_property
    def is_gated(self) -> bool:
        """Older releases stored no `gated`, and had no ungated command except `tune`."""
        return self.info.gated and self.info.command.split()[:2] != ["recipebench", "tune"]

    def check_start_time(self, started: datetime) -> None:
        """Reject a future timestamp, which would remain the latest of its series."""
        if started.timestamp() > time.time() + _MAX_CLOCK_SKEW_S:
            raise InputError(
                f"{self.directory}: started={started:%Y-%m-%d %H:%M %Z} is in the future. "
                "Check the clock of the machine that wrote it."
            )

    def get_case_directory(self, case_id: str) -> Path:
        directory = self.directory / CASES_DIRECTORY / format_file_name(case_id)
        if HIDDEN_LABEL in case_id and not directory.exists():
            return self._directories_by_case.get(case_id, directory)
        return directory

    @cached_property
    def _directories_by_case(self) -> dict[str, Path]:
        """Older versions named a case's directory after its unredacted id."""
        return {result.case: directory for directory, result in self._iterate_results()}

    def _iterate_results(self) -> Iterator[tuple[Path, Result]]:
        for path in self.directory.glob(f"{CASES_DIRECTORY}/*/{RESULT_FILE}"):
            with suppress(InputError):
                yield path.parent, read_result(path.parent)

    def save_result(self, result: Result) -> None:
        """Call this last: a case has finished exactly when its result file exists."""
        (self.directory / INDEX_FILE).unlink(missing_ok=True)
        text = result.model_dump_json(indent=1, by_alias=True)
        write_text(self.get_case_directory(result.case) / RESULT_FILE, text)

    def read_results(self) -> list[Result]:
        """Return the finished cases by start time. The history reports a damaged result."""
        results = (result for _, result in self._iterate_results())
        return sorted(results, key=lambda result: result.started)


def find_run(id_or_path: Path, output_directory: Path) -> Run:
    """Return the run with this id or directory, or the newest one in a directory of runs.

    Copying can lose the `latest` link or leave it stale, so start times identify the newest run.
    """
    path = output_directory if id_or_path == Path(LATEST_LINK) else id_or_path
    for directory in (output_directory / path, path):
        if (directory / RUN_FILE).is_file():
            return Run(directory.resolve())
    if runs := list_runs(path):
        return runs[0]
    if path == output_directory:
        raise InputError(f"No run in {path}. Measure something first, or set another --out.")
    raise InputError(f"No run in {path}. Pass a run directory, or a run id in {output_directory}.")


def list_runs(directory: Path) -> list[Run]:
    """Return the runs, newest first. The history reports a damaged or future-dated run."""
    start_times = {}
    for path in sorted(directory.glob(f"*/{RUN_FILE}")):
        with suppress(InputError):
            run = Run(path.parent.resolve())
            run.check_start_time(run.info.started)
            start_times[run] = run.info.started.timestamp()
    return sorted(start_times, key=start_times.__getitem__, reverse=True)


def make_slug(case_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", case_id).strip("-")[:100]


def format_file_name(case_id: str) -> str:
    return f"{make_slug(case_id)}-{hashlib.sha256(case_id.encode()).hexdigest()[:8]}"


def read_result(case_directory: Path) -> Result:
    return redact_result(read_unredacted_result(case_directory))


def read_unredacted_result(case_directory: Path) -> Result:
    """Return the result as stored. If an older version wrote it, it may hold secrets."""
    return _read_stored_model(Result, case_directory / RESULT_FILE)


def _read_stored_model(model: type[_ModelT], path: Path) -> _ModelT:
    try:
        stored = model.model_validate_json(read_text(path, limit_mib=16))
    except ValidationError as error:
        raise InputError(f"{path}: damaged ({error.errors()[0]['msg']}).") from None
    if stored.format > FORMAT_VERSION:
        raise InputError(f"{path}: has format {stored.format}. Upgrade recipebench to read it.")
    return stored


def _list_generated_directories(output_directory: Path, root: Path) -> list[Path]:
    """Return the directories that recipebench writes to, whose files change no measurement."""
    names = DEFAULT_OUTPUT_DIRECTORY, ACCEPTED_DIRECTORY, EXCLUDED_DIRECTORY
    return [output_directory, *(root / name for name in names)]


def _update_latest_link(output_directory: Path, run_id: str) -> None:
    latest = output_directory / LATEST_LINK
    if latest.is_dir() and not latest.is_symlink():
        # A CI artifact turns the link into a directory, which may be the only copy of that run.
        latest.rename(output_directory / f"copy-before-{run_id}")
    link = output_directory / f".{secrets.token_hex(8)}.link"
    link.symlink_to(run_id)
    link.replace(latest)


@cache
def get_package_version() -> str:
    return version("pytest-recipebench")
