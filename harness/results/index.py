"""A per-run index of results, so that a year of history loads quickly.

The index file is only a cache. A case that it does not describe is read from its result file.
"""

import os
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
import numpy as np

from harness.errors import InputError
from harness.files import replace_atomically
from harness.results import store
from harness.results.result import OutputStatus, Result, Status, Verdict
from harness.results.series import get_setup_key
from harness.results.store import Run
from harness.spec.gpus import normalize_gpu_name


class IndexEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The fields of a `Result` that the gate and the trends use."""

    case: str
    started: datetime
    series: str
    workload: str
    setup: str
    engine: str
    engine_version: str | None
    device: str
    hostname: str
    status: Status
    verdict: Verdict
    experiment: bool
    acceptance: str | None
    metric_names: str
    """The space-separated names of `packed_values`, which load much faster than a mapping."""
    packed_values: bytes
    output_check: OutputStatus = "not_checked"
    reference_key: str = ""
    """A new field goes last and has a default, so that older index files still load."""

    @classmethod
    def from_result(cls, result: Result) -> "IndexEntry":
        return cls(
            case=result.case,
            started=result.started.astimezone(UTC),
            series=result.series,
            workload=result.workload,
            setup=get_setup_key(result),
            engine=result.engine,
            engine_version=result.engine_info.version,
            device=result.device,
            hostname=result.machine.hostname,
            status=result.status,
            verdict=result.verdict,
            experiment=result.experiment,
            acceptance=result.acceptance,
            metric_names=" ".join(result.metrics),
            packed_values=np.array(list(result.metrics.values()), "<f8").tobytes(),
            output_check=result.output_check.status,
            reference_key=result.output_check.reference_key,
        )

    def matches_filter(self, engine: str | None, device: str | None) -> bool:
        """Match the user-supplied `engine` and `device`. An empty filter matches any."""
        return (not engine or engine == self.engine) and (
            not device or normalize_gpu_name(device) == normalize_gpu_name(self.device)
        )


_DECODER = msgspec.msgpack.Decoder(dict[str, tuple[int, IndexEntry]])
"""Case directory name -> (result file size, entry). Unlike the mtime, the size survives a copy."""


def write_index(run: Run) -> None:
    index = {name: (size, _read_entry(run, name)) for name, size in _iterate_result_sizes(run)}
    with replace_atomically(run.directory / store.INDEX_FILE) as temporary_path:
        temporary_path.write_bytes(msgspec.msgpack.encode(index))


def read_index_entries(run: Run, *, verify_files: bool) -> tuple[list[IndexEntry], list[str]]:
    """Return the entries of the finished cases, and error messages for damaged or missing ones.

    Unless `verify_files` is set, an index that lists every case directory is used unchecked.
    """
    try:
        index = _DECODER.decode((run.directory / store.INDEX_FILE).read_bytes())
    except (OSError, msgspec.DecodeError):
        index = {}
    if not verify_files and index.keys() == set(_list_case_directories(run)):
        return [entry for _, entry in index.values()], []
    entries, errors, prefix = [], [], str(run.directory / store.CASES_DIRECTORY)
    for name, size in _iterate_result_sizes(run):
        indexed_size, entry = index.pop(name, (None, None))
        try:
            is_current = size == indexed_size and (not verify_files or _is_json(prefix, name))
            entries.append(entry if entry and is_current else _read_entry(run, name))
        except InputError as error:
            errors.append(str(error))
    if index:
        case_ids = ", ".join(repr(entry.case) for _, entry in list(index.values())[:3])
        errors.append(f"{run.directory}: {len(index)} of its results are missing, e.g. {case_ids}.")
    return entries, errors


def _is_json(cases_directory: str, name: str) -> bool:
    """Detect damage that keeps the size, such as zero-filled blocks, without building a Result."""
    try:
        with open(f"{cases_directory}/{name}/{store.RESULT_FILE}", "rb", 0) as file:  # noqa: PTH123
            msgspec.json.decode(file.read(), type=msgspec.Raw)
    except (OSError, msgspec.DecodeError):
        return False
    return True


def _read_entry(run: Run, directory_name: str) -> IndexEntry:
    case_directory = run.directory / store.CASES_DIRECTORY / directory_name
    return IndexEntry.from_result(store.read_unredacted_result(case_directory))


def _list_case_directories(run: Run) -> list[str]:
    cases_directory = run.directory / store.CASES_DIRECTORY
    return os.listdir(cases_directory) if cases_directory.is_dir() else []  # noqa: PTH208


def _iterate_result_sizes(run: Run) -> Iterator[tuple[str, int]]:
    prefix = str(run.directory / store.CASES_DIRECTORY)  # Building a Path is slower than a stat.
    for name in _list_case_directories(run):
        try:
            yield name, os.stat(f"{prefix}/{name}/{store.RESULT_FILE}").st_size  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):  # The case has not finished.
            continue
