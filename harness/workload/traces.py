"""Traces: the arrival times, lengths and shared prefixes of real traffic."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.models.hub import fetch_data_file
from harness.spec.data_files import DataFile
from harness.spec.recipe import Recipe
from harness.workload.block_size import find_block_size
from harness.workload.prefix_tree import PrefixTree
from harness.workload.rows import check_line_count, get_file_version
from harness.workload.trace_formats import FORMAT_HINT
from harness.workload.trace_rows import TraceReader

_LOOKAHEAD_ROWS = 1000
"""Reading stops after this many consecutive rows that are later than the selected requests."""
_TIMEOUT_CHECK_INTERVAL = 100_000
_MAX_PLAUSIBLE_RATE = 100
_MAX_UNIT_CORRECTION = 0.1
"""A lower `trace_speed` is taken to convert seconds to milliseconds."""
_MIN_UNIX_TIME_S = 1e9
_MAX_LISTED_FIELDS = 10
_ROW_FIELDS = {
    "index": "i",
    "number": "i",
    "time_us": "d",
    "input_tokens": "i",
    "output_tokens": "i",
    "block_tokens": "i",
    "is_image": "?",
}
_ROW_STRUCT = struct.Struct("=" + "".join(_ROW_FIELDS.values()))
_ROW_TYPE = np.dtype(list(_ROW_FIELDS.items()))
_RowArray = NDArray[np.void]


class TraceRequest(NamedTuple):
    due_s: float
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Trace:
    """The requests to replay in time order, stored by column: a trace may have millions."""

    due_times_s: NDArray[np.float64]
    """Relative to the first request, after `trace_speed`."""
    lengths: NDArray[np.int32]
    """The ISL and OSL of each request."""
    prefixes: PrefixTree
    notes: Sequence[str]
    _location_prefix: str
    _row_numbers: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> TraceRequest:
        return TraceRequest(float(self.due_times_s[index]), *self.lengths[index].tolist())

    def __iter__(self) -> Iterator[TraceRequest]:
        return map(self.__getitem__, range(len(self)))

    def get_source_location(self, index: int) -> str:
        return f"{self._location_prefix}{self._row_numbers[index]}"


class _Selection(NamedTuple):
    num_requests: int | None
    duration_s: float | None
    trace_speed: float
    timeout_s: float


def read_trace(file: DataFile, recipe: Recipe) -> Trace:
    path, benchmark = fetch_data_file(file), recipe.benchmark
    limits = benchmark.num_requests, benchmark.duration_s
    selection = _Selection(*limits, benchmark.trace_speed, benchmark.timeouts.case_s)
    return _read_trace_cached(path, get_file_version(path), selection, recipe.scenario.target_osl)


@lru_cache(maxsize=2)
def _read_trace_cached(
    path: Path, version: object, selection: _Selection, default_osl: int | None
) -> Trace:
    if not (selection.num_requests or selection.duration_s):
        check_line_count(path)
    reader = TraceReader(path, default_osl)
    rows, hash_ids_by_row = _read_rows(reader, selection)
    rows, due_times_s, empty_count = _select_requests(path, rows, selection)
    hash_ids = {}
    if hash_ids_by_row:
        request_ids = enumerate(map(hash_ids_by_row.get, rows["index"].tolist()))
        hash_ids = {index: ids for index, ids in request_ids if ids}
    hashed_rows = rows[list(hash_ids)]
    block_tokens = find_block_size(
        reader.format,
        hashed_rows["input_tokens"],
        np.array([len(ids) for ids in hash_ids.values()]),
        hashed_rows["block_tokens"],
        lambda index: f"{reader.location_prefix}{hashed_rows['number'][index]}",
    )
    is_variant = reader.format.has_variants and block_tokens != reader.format.block_tokens
    if is_variant and selection.trace_speed > _MAX_UNIT_CORRECTION:
        _check_time_unit(path, rows["time_us"] / 1000)
    notes = _list_notes(path, reader, rows, empty_count, block_tokens if is_variant else None)
    lengths = np.column_stack([rows["input_tokens"], rows["output_tokens"]])
    prefixes = PrefixTree(hash_ids.items(), block_tokens or 0)
    row_numbers = rows["number"].copy()
    return Trace(due_times_s, lengths, prefixes, notes, reader.location_prefix, row_numbers)


def _read_rows(
    reader: TraceReader, selection: _Selection
) -> tuple[_RowArray, Mapping[int, Sequence[int]]]:
    """Return rows that include the selected requests, and their hash ids by row index."""
    count, duration_s, speed, timeout_s = selection
    packed_rows, hash_ids = bytearray(), {}
    request_count = later_row_count = 0
    start_us, end_us, latest_us = math.inf, math.inf, -math.inf
    try:
        for index, (number, time_us, isl, osl, ids, block_tokens, is_image) in enumerate(reader):
            fields = index, number, time_us, isl, osl, block_tokens or 0, is_image
            packed_rows += _ROW_STRUCT.pack(*fields)
            if not (isl and osl):
                continue
            if ids:
                hash_ids[index] = ids
            if time_us >= end_us:
                later_row_count += 1
                if later_row_count == _LOOKAHEAD_ROWS:
                    break
            else:
                request_count, later_row_count = request_count + 1, 0
                start_us = min(start_us, time_us)
                if request_count % _TIMEOUT_CHECK_INTERVAL == 0:
                    location = f"{reader.location_prefix}{number}"
                    _check_timeout(location, (time_us - start_us) / 1e6 / speed, timeout_s)
                if duration_s:
                    end_us = start_us + duration_s * speed * 1e6
                elif count and request_count <= count:
                    latest_us = max(latest_us, time_us)
                    end_us = latest_us if request_count == count else end_us
    except InputError:
        # A row after the selected requests is read only in case it is out of order.
        if not (later_row_count or request_count == count):
            raise
    return np.frombuffer(packed_rows, _ROW_TYPE), hash_ids


def _check_timeout(location: str, due_s: float, timeout_s: float) -> None:
    """Reject a trace of several weeks early: reading all of it would take minutes."""
    if due_s > timeout_s:
        raise InputError(
            f"{location}: this request is due after {due_s:.0f} s, but benchmark.timeouts.case_s="
            f"{timeout_s:g} would end the case first. Select the start of the trace with "
            "benchmark.duration_s or benchmark.num_requests, or raise benchmark.trace_speed.",
            "benchmark.trace",
        )


def _select_requests(
    path: Path, rows: _RowArray, selection: _Selection
) -> tuple[_RowArray, NDArray[np.float64], int]:
    """Return the selected rows in time order, their due times and the count of empty rows."""
    count, duration_s, speed, _ = selection
    is_empty = (rows["input_tokens"] == 0) | (rows["output_tokens"] == 0)
    empty_times_us = rows["time_us"][is_empty]
    rows = rows[~is_empty]
    if not len(rows):
        hint = "Every row has an input or output length of 0." if is_empty.any() else FORMAT_HINT
        raise InputError(f"{path}: contains no requests. {hint}")
    rows = rows[np.argsort(rows["time_us"], kind="stable")]
    due_times_s = (rows["time_us"] - rows["time_us"][0]) / 1e6 / speed
    if (count or 0) > len(rows) or (duration_s or 0) > due_times_s[-1]:
        key, value = ("num_requests", count) if count else ("duration_s", duration_s)
        raise InputError(
            f"benchmark.{key}: {value} exceeds {path}, which contains {len(rows):,} "
            f"requests over {due_times_s[-1]:g} s. Lower it, or omit it to replay them all.",
            f"benchmark.{key}",
        )
    if duration_s:
        count = int(np.searchsorted(due_times_s, duration_s))
    end_us = rows["time_us"][count - 1] if count else math.inf
    return rows[:count], due_times_s[:count], int((empty_times_us <= end_us).sum())


def _check_time_unit(path: Path, times_ms: NDArray[np.float64]) -> None:
    """Reject timestamps that appear to be seconds, which guidellm and vLLM read by default."""
    span_ms = times_ms[-1] - times_ms[0]
    rate = (len(times_ms) - 1) * 1000 / span_ms if span_ms else 0
    resembles_seconds = (times_ms % 1).any() or 1 <= times_ms[0] / _MIN_UNIX_TIME_S < 10
    if resembles_seconds and rate > _MAX_PLAUSIBLE_RATE:
        raise InputError(
            f"{path}: timestamp is read as milliseconds, which gives {rate:,.0f} requests per "
            "second, but appears to be in seconds. Set benchmark.trace_speed to 0.001 if it is, "
            "or write whole milliseconds from 0.",
            "benchmark.trace_speed",
        )


def _list_notes(
    path: Path, reader: TraceReader, rows: _RowArray, empty_count: int, block_tokens: int | None
) -> list[str]:
    notes = []
    if empty_count:
        notes.append(f"failed requests (input or output length 0) left out: {empty_count:,}")
    if (np.diff(rows["index"]) < 0).any():
        notes.append("the rows are not in time order, so they were sorted")
    if image_count := int(rows["is_image"].sum()):
        notes.append(f"requests of type image replayed as text of equal length: {image_count:,}")
    if block_tokens:
        notes.append(f"each hash id stands for {block_tokens} tokens, and timestamps are in ms")
    if names := sorted(reader.unknown_fields)[:_MAX_LISTED_FIELDS]:
        notes.append(f"unknown fields not used: {', '.join(map(repr, names))}")
    return [f"{path.name}: {note}." for note in notes]
