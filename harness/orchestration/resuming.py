"""Find the run that an interrupted command resumes."""

import logging
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from harness.errors import InputError
from harness.results.git import get_current_commit
from harness.results.progress import is_run_locked, read_progress, read_state
from harness.results.store import LATEST_LINK, Run, find_run, list_runs
from harness.run_context import RunOptions

logger = logging.getLogger(__name__)

# A retry follows the last case within hours, and the next night starts 24 hours after this one.
_MAX_IDLE_HOURS, _MAX_AGE_HOURS = 12, 20
_SELECTING_OPTION = re.compile(r" --(test-list|perf-shard|engine)[= ](\S+)")
_VARIANT_OPTION = re.compile(r"--perf-((?:baseline|candidate)(?:-set)?)[= ]('[^']*'|\S+)")


def find_run_to_resume(name: Path | None, options: RunOptions) -> Run | None:
    """Return None to start a new run. `latest` means the newest run of the same program."""
    if name is None:
        return None
    if name != Path(LATEST_LINK):
        run = find_run(name, options.output_directory)
        if obstacle := _find_obstacle(run, options, is_named=True):
            raise InputError(f"Cannot resume run {run.info.id}: {obstacle}. Start a new run.")
        return run
    program = _parse_program_name(options.command)
    runs = list_runs(options.output_directory)
    latest_run = next((r for r in runs if _parse_program_name(r.info.command) == program), None)
    if latest_run is None:
        logger.warning(
            "Starting a new run: %s has no run of %s.", options.output_directory, program
        )
    elif obstacle := _find_obstacle(latest_run, options) or _find_mismatch(latest_run, options):
        logger.warning(
            "Starting a new run instead of resuming %s: %s.", latest_run.info.id, obstacle
        )
    else:
        logger.info("Resuming run %s.", latest_run.info.id)
        return latest_run
    return None


def _find_obstacle(run: Run, options: RunOptions, is_named: bool = False) -> str | None:
    """Return why `run` cannot be resumed. A named run can also retry its errors."""
    run_commit, current_commit = run.info.commit, get_current_commit()
    if run_commit and current_commit and run_commit != current_commit:
        return f"it measured commit {run_commit[:12]}, but {current_commit[:12]} is checked out"
    if _parse_variant_options(run.info.command) != _parse_variant_options(options.command):
        return "it has another --perf-baseline or --perf-candidate"
    if is_run_locked(run):
        return "it is still running"
    progress = read_progress(run)
    has_errors = any(result.status == "error" and result.failed for result in progress.results)
    # Without a state file, the results show that a run was stopped, but not that it was killed.
    if is_named and (has_errors or read_state(run) is None):
        return None
    is_finished = progress.state == "finished" and not progress.unmeasured_results
    return "it has finished" if is_finished else None


def _find_mismatch(run: Run, options: RunOptions) -> str | None:
    """Return why the current command is not a retry of the unfinished `run`."""
    if dict(_SELECTING_OPTION.findall(run.info.command)) != dict(
        _SELECTING_OPTION.findall(options.command)
    ):
        return "it has another --test-list, --perf-shard or --engine"
    now, started = datetime.now(UTC), run.info.started
    last_started = max([started, *(result.started for result in run.read_results())])
    is_idle = now - last_started > timedelta(hours=_MAX_IDLE_HOURS)
    if is_idle or now - started > timedelta(hours=_MAX_AGE_HOURS):
        return f"it is from {started:%Y-%m-%d %H:%M %Z}. To continue it, pass its id as RUN"
    return None


def _parse_variant_options(command: str) -> list[tuple[str, str]]:
    return sorted(_VARIANT_OPTION.findall(command))


def _parse_program_name(command: str) -> str:
    return "pytest" if command.startswith("pytest") else " ".join(command.split()[:2])
