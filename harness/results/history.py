"""The results of earlier runs, found in directory trees and deduplicated."""

import logging
import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from harness.devices.machine import Machine
from harness.errors import InputError
from harness.results import store
from harness.results.acceptance import Acceptance, format_variant_key, read_acceptances
from harness.results.exclusion import read_excluded_run_ids
from harness.results.git import GitState
from harness.results.index import IndexEntry, read_index_entries
from harness.results.metrics import METRICS
from harness.results.result import Result
from harness.results.series import compute_setup_key
from harness.results.store import Run
from harness.spec.matrix import redact_case_id
from harness.spec.recipe import Recipe
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_MAX_SEARCH_DEPTH = 6
_DOUBLE = struct.Struct("<d")
_VERIFIED_RUN_COUNT = 40
"""Only the newest runs (by name) are verified: a year of files takes seconds to stat uncached."""
_FREE_FORM_LABEL = re.compile(r"(?<!isl)(?<!osl)(?<!concurrency):")
_KEY_COLUMNS = ("case", "series", "setup")
_LABEL_COLUMNS = (*_KEY_COLUMNS, "engine", "engine_version", "device", "status", "verdict")


class HistoryRecord(msgspec.Struct, frozen=True, gc=False):
    """One result of one run."""

    run: Run
    entry: IndexEntry
    is_excluded: bool = False

    @property
    def is_comparable(self) -> bool:
        return self.entry.status == "ok" and not self.entry.experiment and not self.is_excluded

    @property
    def is_baseline(self) -> bool:
        """Whether it is in the baseline of the default branch without engine flags."""
        return self.is_comparable and self.entry.verdict != "regressed" and not self.run.git_label

    @property
    def variant_key(self) -> str:
        entry = self.entry
        return format_variant_key(entry.series, entry.setup if entry.experiment else None)

    @property
    def metrics(self) -> dict[str, float]:
        values = np.frombuffer(self.entry.packed_values, "<f8").tolist()
        return dict(zip(self.entry.metric_names.split(), values, strict=True))

    def get_metric(self, metric: str) -> float | None:
        offset = _compute_offsets(self.entry.metric_names).get(metric)
        return None if offset is None else _DOUBLE.unpack_from(self.entry.packed_values, offset)[0]

    def read_result(self) -> Result:
        return store.read_result(self.run.get_case_directory(self.entry.case))


@dataclass(frozen=True)
class History:
    records: tuple[HistoryRecord, ...] = ()
    """Oldest first."""
    acceptances: Mapping[str, Acceptance] = field(default_factory=dict)
    """By variant key."""
    read_errors: tuple[str, ...] = ()
    """A message for each damaged or future-dated run or result, which is not in `records`."""
    output_directory: Path = DEFAULT_OUTPUT_DIRECTORY
    """The directory in which new runs are created."""
    exclusions: frozenset[str] = frozenset()
    """The ids of the runs that `history exclude` removed from the baselines."""
    git_state: GitState = field(default_factory=GitState)
    """The state of the run that is evaluated against this history."""

    @classmethod
    def from_directories(
        cls,
        output_directory: Path,
        history_directories: Sequence[Path],
        root: Path,
        *,
        excluded_run_id: str | None = None,
    ) -> Self:
        """Load the runs in all directories, of which only `output_directory` may be missing."""
        for directory in history_directories:
            if not directory.is_dir():
                raise InputError(
                    f"History directory {directory} does not exist or is not a directory. "
                    "Check the path, and the step that fetches earlier results."
                )
        run_directories = dict.fromkeys(
            run_directory.resolve()
            for directory in (output_directory, *history_directories)
            for run_directory in _find_run_directories(directory)
        )
        history = cls(
            acceptances=read_acceptances(root),
            output_directory=output_directory,
            exclusions=read_excluded_run_ids(root),
        )
        return history._include_runs(map(Run, run_directories), excluded_run_id)

    def replace_git_state(self, git_state: GitState) -> Self:
        return replace(self, git_state=git_state)

    def include_run(self, run: Run) -> Self:
        return self._include_runs([Run(run.directory.resolve())])

    def _include_runs(self, runs: Iterable[Run], excluded_run_id: str | None = None) -> Self:
        records, errors = list(self.records), list(self.read_errors)
        redacted_ids: dict[str, str] = {}
        for age, run in enumerate(sorted(runs, key=lambda run: run.directory.name, reverse=True)):
            try:
                entries, messages = read_index_entries(run, verify_files=age < _VERIFIED_RUN_COUNT)
                run.check_start_time(run.info.started)
                run.check_start_time(max((e.started for e in entries), default=run.info.started))
                if run.info.id != excluded_run_id and not run.is_reproduction:
                    is_excluded = run.info.id in self.exclusions
                    records += [_build_record(run, e, is_excluded, redacted_ids) for e in entries]
            except (InputError, OSError) as error:
                messages = [str(error)]
            if run.directory.name not in self.exclusions:
                errors += messages
        unique_errors = tuple(dict.fromkeys(errors))
        return replace(self, records=_deduplicate_records(records), read_errors=unique_errors)

    @cached_property
    def series(self) -> Mapping[str, Sequence[HistoryRecord]]:
        return _group_records(self.records, attrgetter("entry.series"))

    @cached_property
    def variants(self) -> Mapping[str, Sequence[HistoryRecord]]:
        """The valid records of all branches by variant key, without excluded and ungated runs."""
        records = (r for r in self._gated_records if r.entry.status == "ok" and not r.is_excluded)
        return _group_records(records, attrgetter("variant_key"))

    @cached_property
    def output_checks(self) -> Mapping[str, Sequence[HistoryRecord]]:
        """The records that store a reference, by its key, without excluded and ungated runs."""
        records = (r for r in self._gated_records if r.entry.reference_key and not r.is_excluded)
        return _group_records(records, attrgetter("entry.reference_key"))

    @cached_property
    def _gated_records(self) -> Sequence[HistoryRecord]:
        return [record for record in self.records if record.run.is_gated]

    def find_readable_result(self, records: Sequence[HistoryRecord]) -> Result | None:
        """Return the last undamaged result. An old run's files are not verified on loading."""
        for record in reversed(records):
            if (key := (record.run, record.entry.case)) not in self._cached_results:
                try:
                    self._cached_results[key] = record.read_result()
                except InputError as error:
                    logger.warning("Ignored: %s", error)
                    self._cached_results[key] = None
            if result := self._cached_results[key]:
                return result
        return None

    @cached_property
    def _cached_results(self) -> dict[tuple[Run, str], Result | None]:
        return {}

    @cached_property
    def latest_baselines(self) -> Mapping[str, HistoryRecord]:
        """By case id."""
        return {record.entry.case: record for record in self.records if record.is_baseline}

    @cached_property
    def cases(self) -> Mapping[str, Sequence[HistoryRecord]]:
        return _group_records(self._gated_records, attrgetter("entry.case"))

    @cached_property
    def host_runs(self) -> Sequence[HistoryRecord]:
        """One record for each run and host name, oldest first."""
        records = {(r.run.info.id, r.entry.hostname): r for r in self._gated_records}
        return sorted(records.values(), key=lambda record: record.entry.started)

    def read_machine(self, record: HistoryRecord) -> Machine | None:
        """Read one result per run, host name and device. Return None if it is damaged."""
        key = record.run.info.id, record.entry.hostname, record.entry.device
        if key not in self._machines:
            with suppress(InputError):
                self._machines[key] = record.read_result().machine
        return self._machines.get(key)

    @cached_property
    def _machines(self) -> dict[tuple[str, str, str], Machine]:
        return {}

    def is_accepted(self, record: HistoryRecord) -> bool:
        return (record.entry.series, record.run.info.id) in self._accepted_runs

    @cached_property
    def _accepted_runs(self) -> set[tuple[str, str | None]]:
        # A later acceptance overwrites the file, but results gated under an earlier one name it.
        referenced = {(record.entry.series, record.entry.acceptance) for record in self.records}
        return referenced | {(item.series, item.run) for item in self.acceptances.values()}

    def find_measured_memory_gib(self, recipe: Recipe, device: str) -> float | None:
        """Return the latest measurement for the same model, engine, options and device."""
        records = self._records_by_setup.get((compute_setup_key(recipe), device), ())
        sizes_gib = (record.get_metric("memory_measured_gib") for record in reversed(records))
        return next(filter(None, sizes_gib), None)

    @cached_property
    def _records_by_setup(self) -> Mapping[tuple[str, str], Sequence[HistoryRecord]]:
        return _group_records(self.records, attrgetter("entry.setup", "entry.device"))

    def to_dataframe(self) -> "pd.DataFrame":
        """Return one row per result, oldest first, with one column per metric."""
        import pandas as pd

        infos = [record.run.info for record in self.records]
        entries = [record.entry for record in self.records]
        is_accepted = np.array([self.is_accepted(record) for record in self.records], bool)
        is_comparable = np.array([record.is_comparable for record in self.records], bool)
        is_baseline = np.array([record.is_baseline for record in self.records], bool)
        return pd.DataFrame(
            {
                "run": [info.id for info in infos],
                "started": pd.to_datetime([entry.started for entry in entries], utc=True),
                "commit": [info.commit for info in infos],
                **{label: [getattr(entry, label) for entry in entries] for label in _LABEL_COLUMNS},
                "experiment": np.array([entry.experiment for entry in entries], bool),
                "baseline": is_baseline | (is_accepted & is_comparable),
                "accepted": is_accepted,
                **_build_metric_columns(entries),
            }
        )


def load_history(*directories: str | Path) -> "pd.DataFrame":
    """Return the results under `directories` (default: reports), one per row, oldest first."""
    paths = [Path(directory) for directory in directories or (DEFAULT_OUTPUT_DIRECTORY,)]
    history = History.from_directories(paths[0], paths, Settings.from_cwd().root)
    for message in history.read_errors:
        warnings.warn(message, stacklevel=2)
    return history.to_dataframe()


def _group_records(
    records: Iterable[HistoryRecord], get_key: Callable[[HistoryRecord], Any]
) -> dict[Any, list[HistoryRecord]]:
    grouped = defaultdict(list)
    for record in records:
        grouped[get_key(record)].append(record)
    return dict(grouped)


def _build_record(
    run: Run, entry: IndexEntry, is_excluded: bool, redacted_ids: dict[str, str]
) -> HistoryRecord:
    """Redact the case id, which may hold secrets in older runs. `redacted_ids` is a cache."""
    if (case_id := redacted_ids.get(entry.case)) is None:
        case_id = entry.case
        if _FREE_FORM_LABEL.search(case_id):
            with suppress(InputError):  # A damaged result is reported when it is rendered.
                recipe = store.read_unredacted_result(run.get_case_directory(case_id)).recipe
                case_id = redact_case_id(case_id, recipe)
        redacted_ids[entry.case] = case_id
    if case_id != entry.case:
        entry = msgspec.structs.replace(entry, case=case_id)
    return HistoryRecord(run, entry, is_excluded)


def _deduplicate_records(records: list[HistoryRecord]) -> tuple[HistoryRecord, ...]:
    """Sort by time, and drop the duplicates from copied runs, merged shards and resumed runs.

    An excluded duplicate sorts last and is kept, so that an excluded shard stays out of a merge.
    """
    records = sorted(records, key=lambda r: (r.entry.started, r.is_excluded, r.run.info.started))
    last_attempts = {(record.run.info.id, record.entry.case): record for record in records}
    unique_records = {
        (record.entry.case, record.entry.series, record.entry.started): record
        for record in records
        if last_attempts[record.run.info.id, record.entry.case] is record
    }
    return tuple(unique_records.values())


def _find_run_directories(directory: Path, depth: int = 0) -> Iterator[Path]:
    try:
        if (directory / store.RUN_FILE).exists() or (directory / store.CASES_DIRECTORY).is_dir():
            yield directory
        elif depth < _MAX_SEARCH_DEPTH and directory.is_dir():
            for child in sorted(directory.iterdir()):
                yield from _find_run_directories(child, depth + 1)
    except PermissionError:
        yield directory  # Reading it as a run fails, which reports it in `read_errors`.


@cache
def _compute_offsets(metric_names: str) -> dict[str, int]:
    return {name: _DOUBLE.size * index for index, name in enumerate(metric_names.split())}


def _build_metric_columns(entries: Sequence[IndexEntry]) -> dict[str, np.ndarray]:
    rows_by_layout = defaultdict(list)
    for row, entry in enumerate(entries):
        rows_by_layout[entry.metric_names].append(row)
    all_names = dict.fromkeys([*METRICS, *" ".join(rows_by_layout).split()])
    columns = {name: np.full(len(entries), np.nan) for name in all_names}
    for layout, rows in rows_by_layout.items():
        values = np.frombuffer(b"".join(entries[row].packed_values for row in rows), "<f8")
        row_indices = np.array(rows)
        for index, name in enumerate(names := layout.split()):
            columns[name][row_indices] = values[index :: len(names)]
    return columns
