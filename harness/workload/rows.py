"""Streaming readers for datasets and traces, which keep only the rows in use in memory."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TextIO, TypeVar

import msgspec

from harness.errors import InputError
from harness.files import MIB
from harness.spec.section import MAX_REQUESTS, MAX_TOKENS
from harness.workload.json_array import JsonArrayReader

MAX_FILE_MIB = 2048
MAX_LINE_MIB = 64
_PARQUET_SUFFIX = ".parquet"

TokenCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
RowT = TypeVar("RowT")


def get_file_version(path: Path) -> tuple[int, int]:
    """Return the modification time and size: the cache key of the file's parsed rows."""
    with _open_text_file(path):
        file_stat = path.stat()
    return file_stat.st_mtime_ns, file_stat.st_size


def read_first_character(path: Path) -> str:
    with _open_text_file(path) as file:
        return file.read(4096).lstrip()[:1]


def check_line_count(path: Path) -> None:
    """Reject a file with too many lines without parsing it, which could take minutes."""
    if path.suffix == _PARQUET_SUFFIX:
        with _open_parquet_file(path) as parquet_file:
            return _check_line_limit(path, parquet_file.metadata.num_rows)
    # A JSON array may have all of its objects on one line.
    markers = ("\n", '{"') if read_first_character(path) == "[" else ("\n",)
    with _open_text_file(path) as file:
        parts = iter(partial(file.read, MIB), "")
        return _check_line_limit(path, sum(max(map(part.count, markers)) for part in parts))


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the source location (`file:line`) and text of each non-blank line."""
    with _open_text_file(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_MIB * MIB), ""), 1):
            if len(line) == MAX_LINE_MIB * MIB:
                raise InputError(f"{path}:{number}: longer than the limit of {MAX_LINE_MIB} MiB.")
            _check_line_limit(path, number)
            if not line.isspace():
                yield f"{path}:{number}", line


def read_json_rows(
    path: Path, row_type: type[RowT], format_hint: str
) -> Iterator[tuple[str, RowT]]:
    """Yield the source location and value of each row of JSON Lines, a JSON array or Parquet."""
    read_items = _read_parquet_rows if path.suffix == _PARQUET_SUFFIX else _read_json_items
    for location, item in read_items(path):
        yield location, convert_row(location, item, row_type, format_hint)


def convert_row(source_location: str, item: Any, row_type: type[RowT], format_hint: str) -> RowT:
    try:
        # Not strict, since spreadsheets and data frames write 128 as "128" or 128.0.
        return msgspec.convert(item, row_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, field = str(error).replace("`", "").partition(" - at $.")
        if field:
            value = item.get(field.partition("[")[0])
            message = f"{field}: {message} (found {format_value(value)})"
        raise InputError(f"{source_location}: {message}. {format_hint}") from None


def convert_field(source_location: str, field: str, value: Any, value_type: Any) -> Any:
    try:
        return msgspec.convert(value, value_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, index = str(error).replace("`", "").partition(" - at $")
        raise InputError(
            f"{source_location}: {field}{index}: {message} (found {format_value(value)})."
        ) from None
    except MemoryError:
        raise InputError(f"{source_location}: {field}: out of memory. Remove the row.") from None


def format_value(value: Any) -> str:
    """Return the `repr` of `value`, shortened for an error message."""
    return f"{reprlib.repr(value):.80}"


def _check_line_limit(path: Path, line_count: int) -> None:
    if line_count > MAX_REQUESTS + 1:  # Allow for a header line.
        raise InputError(
            f"{path}: more than the limit of {MAX_REQUESTS:,} lines or rows. Set "
            "benchmark.num_requests to read only the first rows.",
            "benchmark.num_requests",
        )


def _read_json_items(path: Path) -> Iterator[tuple[str, Any]]:
    read_texts = _read_json_array if read_first_character(path) == "[" else read_lines
    location = str(path)
    try:
        for location, text in read_texts(path):
            yield location, msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{location}: {error}. Each row should be one JSON object.") from None
    except MemoryError:
        raise InputError(f"{location}: out of memory. Remove the largest rows.") from None


def _read_json_array(path: Path) -> Iterator[tuple[str, str]]:
    with _open_text_file(path) as file:
        for number, item in enumerate(JsonArrayReader(path, file, MAX_LINE_MIB), 1):
            _check_line_limit(path, number)
            yield item


def _read_parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with _open_parquet_file(path) as file:
        # A small compressed file can have huge rows, so decode only one at a time.
        batches = file.iter_batches(batch_size=1, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            _check_line_limit(path, number)
            yield f"{path}: row {number}", row


@contextmanager
def _open_parquet_file(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    with _open_text_file(path):  # Applies the checks of every file, and reports I/O errors.
        try:
            with parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
                yield file
        except (ArrowException, OSError, MemoryError) as error:
            raise InputError(f"{path}: cannot be read as Parquet: {error!r:.200}.") from None


@contextmanager
def _open_text_file(path: Path) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > MAX_FILE_MIB * MIB:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_MIB} MiB. Split it.")
        if not path.is_file():
            raise InputError(f"{path}: not a regular file. Specify the file of requests.")
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Decompress it, or save it as UTF-8.") from None
