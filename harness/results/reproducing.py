"""Complete a result's reproduce command, and restore the conditions in which it was judged."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from harness.errors import InputError
from harness.redaction.text import redact_patterns
from harness.results.acceptance import Acceptance, AcceptedBaseline
from harness.results.accepting import build_acceptance
from harness.results.history import History, HistoryRecord
from harness.results.result import Result
from harness.spec.case import Case, ReproducedResult
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, has_pytest_config

logger = logging.getLogger(__name__)


def complete_reproduce_command(
    result: Result,
    case: Case,
    root: Path,
    output_directory: Path,
    history_directories: Sequence[Path],
    is_strict: bool,
) -> Result:
    """Add the run's options. A path inside `root` is relative, so that it works in any checkout."""
    is_root_discoverable = has_pytest_config(root)

    def format_path(path: Path) -> str:
        if (path := path.absolute()).is_relative_to(root.absolute()) and is_root_discoverable:
            path = path.relative_to(root.absolute())
        return redact_patterns(str(path))

    output_path = format_path(output_directory)
    arguments = [] if output_path == str(DEFAULT_OUTPUT_DIRECTORY) else ["--out", output_path]
    for directory in history_directories:
        arguments += ["--history", format_path(directory)]
    started = case.reproduced.started if case.reproduced else result.started
    timestamp = started.astimezone(UTC).isoformat().replace("+00:00", "Z")
    arguments += [*["--strict"] * is_strict, "--reproduce", timestamp]
    return result.replace(reproduce=f"{result.reproduce} {shlex.join(arguments)}")


def parse_start_time(text: str) -> datetime:
    try:
        started = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"--reproduce {text}: should be a result's start time, such as "
            "2026-03-07T02:00:11.482913Z. Copy the reproduce command from the report."
        ) from None
    return started.replace(tzinfo=started.tzinfo or UTC)


def restore_conditions(case: Case, history: History, started: datetime) -> tuple[Case, History]:
    """Give `case` the identity of the result that started at `started`, and rewind `history`.

    XFAIL is dropped, because the exit status must tell whether the failure still occurs.
    """
    case = replace(case, expected_failure=None, reproduced=ReproducedResult(started))
    matches = [record for record in history.records if record.entry.started == started]
    original = max(matches, key=lambda record: record.entry.case == case.id, default=None)
    records = tuple(
        record
        for record in history.records
        if record.entry.started < started and not (original and record.run == original.run)
    )
    acceptances = {key: item for key, item in history.acceptances.items() if item.started < started}
    if original is None:
        logger.warning(
            "The history has no result that started at %s, so the case may get another baseline. "
            "Pass that run's directory with --history.",
            started.isoformat(),
        )
        return case, replace(history, records=records, acceptances=acceptances)
    entry, is_node_shared = original.entry, original.read_result().shared_node
    if entry.status == "ok":
        acceptances = _restore_acceptance(original, acceptances)
    reproduced = ReproducedResult(
        started, entry.series, entry.workload, entry.engine, is_node_shared, entry.experiment
    )
    unredacted_id = case.unredacted_id if entry.case == case.id else ""
    case = replace(case, id=entry.case, unredacted_id=unredacted_id, reproduced=reproduced)
    history = history.replace_git_state(original.run.git_state)
    return case, replace(history, records=records, acceptances=acceptances)


def _restore_acceptance(
    original: HistoryRecord, acceptances: dict[str, Acceptance]
) -> dict[str, Acceptance]:
    """Another commit may have an earlier or a later acceptance file for the series, or none."""
    variant_key, accepted_run = original.variant_key, original.entry.acceptance
    if (current := acceptances.get(variant_key)) and current.run == accepted_run:
        return acceptances
    restored = {key: item for key, item in acceptances.items() if key != variant_key}
    if accepted_run:
        levels = {
            finding.metric: AcceptedBaseline(was=None, now=finding.baseline)
            for finding in original.read_result().findings
            if finding.baseline
        }
        changes = {"run": accepted_run, "levels": levels}
        restored[variant_key] = build_acceptance(original, "").model_copy(update=changes)
    return restored
