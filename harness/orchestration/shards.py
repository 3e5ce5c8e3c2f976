"""Split a list among machines, and merge their runs."""

import json
import re
import shutil
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from harness.engines.log import ServerLog
from harness.errors import EngineError, InputError
from harness.files import read_text, write_text
from harness.orchestration.launch_groups import LaunchGroup
from harness.redaction.text import Redactor
from harness.redaction.values import AllowList
from harness.results import progress, store
from harness.results.redacting import redact_result
from harness.results.store import LOG_FILE, POOL_EVENTS_FILE, RESULT_FILE, Run
from harness.spec.case import SkippedCase

if TYPE_CHECKING:
    from harness.run_context import RunContext

_LEGACY_IDS_FILE = "whole-list.json"  # Older releases wrote it instead of a state file.
_MAX_SHARD_START_GAP = timedelta(hours=12)


class Shard(NamedTuple):
    number: int
    total: int

    @classmethod
    def from_string(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"--perf-shard {text}: should read like 1/4, counting from 1.")
        return cls(int(match[1]), int(match[2]))

    def select_groups(self, groups: Sequence[LaunchGroup]) -> list[LaunchGroup]:
        """Assign the groups, longest first, each to the shard that has the fewest cases."""
        case_counts, selected_ids = [0] * self.total, set()
        for group in sorted(groups, key=len, reverse=True):
            shard_index = case_counts.index(min(case_counts))
            case_counts[shard_index] += len(group)
            if shard_index == self.number - 1:
                selected_ids.add(group[0].id)
        return [group for group in groups if group[0].id in selected_ids]


def find_shard_runs(paths: Sequence[Path], output_directory: Path) -> list[Run]:
    """Reject a stale run, which an output directory yields if its shard did not start."""
    runs = [store.find_run(path, output_directory) for path in paths]
    newest_start = max(run.info.started for run in runs)
    for path, run in zip(paths, runs, strict=True):
        is_stale = newest_start - run.info.started > _MAX_SHARD_START_GAP
        if is_stale and path.name != run.directory.name:
            raise InputError(
                f"The newest run in {path} is from {run.info.started:%Y-%m-%d %H:%M %Z}, long "
                f"before the other shards'. If it belongs with them, pass {run.directory}"
            )
    runs_by_case: dict[str, Run] = {}
    for run in runs:
        if run.info.commit != runs[0].info.commit:
            raise InputError(
                f"{runs[0].directory} and {run.directory} are runs of different commits."
            )
        if run.info.gated != runs[0].info.gated:
            raise InputError(
                f"Only one of {runs[0].directory} and {run.directory} is a paired comparison."
            )
        for result in run.read_results():
            if (other := runs_by_case.setdefault(result.case, run)) is not run:
                raise InputError(f"{other.directory} and {run.directory} both have {result.case}.")
    return runs


def merge_shard_runs(shard_runs: Sequence[Run], context: "RunContext") -> None:
    case_ids = dict.fromkeys(case_id for run in shard_runs for case_id in _read_selected_ids(run))
    with progress.track_run(context.run, context.machine):
        _copy_runs(shard_runs, context.run)
        _fail_uncompared_results(context)
        reason = f"{progress.NOT_RUN_PREFIX}its shard is missing, or ended before this case."
        entries = (SkippedCase(case_id, "") for case_id in case_ids)
        context.record_missing_results(entries, EngineError(reason))


def _read_selected_ids(run: Run) -> Sequence[str]:
    """Return the cases that all shards of `run` selected."""
    if stored := progress.read_state(run):
        return (*stored.case_ids, *stored.other_shard_ids)
    return next(map(json.loads, _read_files([run], _LEGACY_IDS_FILE)), [])


def _copy_runs(shard_runs: Sequence[Run], run: Run) -> None:
    for shard_run in shard_runs:
        for path in shard_run.directory.glob(f"{store.CASES_DIRECTORY}/*/{RESULT_FILE}"):
            _copy_case(path.parent, run)
    write_text(run.directory / POOL_EVENTS_FILE, "".join(_read_files(shard_runs, POOL_EVENTS_FILE)))
    # The results belong to the commit that was measured, not to the one that is checked out here.
    info = run.info.replace(**shard_runs[0].git_state._asdict(), gated=shard_runs[0].info.gated)
    write_text(run.directory / store.RUN_FILE, info.model_dump_json(indent=1))


def _read_files(runs: Sequence[Run], name: str) -> list[str]:
    return [
        read_text(path, limit_mib=64) for run in runs if (path := run.directory / name).exists()
    ]


def _copy_case(source: Path, run: Run) -> None:
    """Redact the copy, because an older version may have written `source`."""
    stored_result = store.read_unredacted_result(source)
    if progress.is_unmeasured(stored_result) and not progress.is_out_of_time(stored_result):
        return  # The merge records an error instead.
    allow_list = AllowList(stored_result.recipe.get("public_names", ()))
    result = redact_result(stored_result, allow_list)
    target = run.get_case_directory(result.case)
    ignore = shutil.ignore_patterns(RESULT_FILE, LOG_FILE)
    shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)
    if (source / LOG_FILE).exists():
        with (source / LOG_FILE).open("rb") as file:
            log, redactor = ServerLog(file), Redactor(allow_list.hidden_values)
            write_text(target / LOG_FILE, log.read_excerpt(0, log.size, redactor.redact))
    run.save_result(result)


def _fail_uncompared_results(context: "RunContext") -> None:
    """Otherwise shards that start from an empty directory would never detect a regression."""
    reason = "Not compared, though it has a history: its shard saw none. Give each --perf-history."
    for result in context.run.read_results():
        is_uncompared = result.status == "ok" and result.verdict == "not_compared"
        records = context.history.series.get(result.series, ())
        has_baseline = any(r.is_baseline and r.entry.started < result.started for r in records)
        if is_uncompared and has_baseline and not result.failed:
            context.run.save_result(result.replace(failed=True, reason=reason))
