"""The reader of a trace's rows, in any format of `TRACE_FORMATS`."""

import re
import string
from array import array
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from harness.csv_table import read_csv_table
from harness.errors import InputError
from harness.spec.section import MAX_TOKENS
from harness.workload.rows import (
    TokenCount,
    convert_row,
    read_first_character,
    read_json_rows,
    read_lines,
)
from harness.workload.trace_formats import (
    DEFAULT_VALUES,
    FORMAT_HINT,
    REJECTION_REASONS,
    TraceFormat,
    find_format,
    normalize_field,
)

MICROSECONDS_PER_UNIT = {"s": 1_000_000, "ms": 1000}
_MAX_LFS_POINTER_BYTES = 200
_NUMBER_HINT = "Write numbers as plain digits."
_GROUPED_NUMBER = re.compile(r"\d+\.\d{3}")
_SCIENTIFIC_NUMBER = re.compile(r"\d\.?(\d*)E\+(\d\d)")
_TIME_WITH_SECONDS = re.compile(r"\d\d:\d\d:\d\d")
_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Timestamp = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_NumberedFields = tuple[int, dict[str, Any]]


class TraceRow(NamedTuple):
    row_number: int
    """The number in the row's source location, normally a line number."""
    time_us: float
    input_tokens: int
    output_tokens: int
    hash_ids: Sequence[int]
    block_tokens: int | None
    """The block size, if the row declares it."""
    is_image: bool


class _Layout(NamedTuple):
    """How to parse the rows that have one list of field names."""

    row_type: type[Any]
    """A struct with the attributes of `TraceReader._build_layout`, under the rows' names."""
    time_name: str
    length_names: Sequence[str]
    duplicate_names: Sequence[tuple[str, str]]
    unsupported_names: Sequence[tuple[str, str]]
    """Each name with its normalized form."""


class TraceReader:
    """Identifies the format of a file by its header or first row, and parses rows lazily."""

    def __init__(self, path: Path, default_osl: int | None) -> None:
        self.location_prefix = f"{path}:"
        """Followed by a row number, this is the row's source location."""
        self.unknown_fields: set[str] = set()
        self._default_osl = default_osl
        self._previous_time_text = ""
        self._get_layout = lru_cache(maxsize=256)(self._build_layout)
        is_json = path.suffix in (".jsonl", ".parquet") or read_first_character(path) in ("{", "[")
        self.format, self._rows = self._open_json(path) if is_json else self._open_csv(path)

    def __iter__(self) -> Iterator[TraceRow]:
        for row_number, fields in self._rows:
            location = f"{self.location_prefix}{row_number}"
            try:
                yield self._parse_row(location, row_number, fields)
            except ValueError as error:
                raise InputError(f"{location}: {error}") from None

    def _open_json(self, path: Path) -> tuple[TraceFormat, Iterator[_NumberedFields]]:
        if path.stat().st_size < _MAX_LFS_POINTER_BYTES and b"git-lfs" in path.read_bytes():
            raise InputError(f"{path}: a Git LFS pointer, not the trace. Run `git lfs pull`.")
        items = read_json_rows(path, dict[str, Any], FORMAT_HINT)
        if not (first_item := next(items, None)):
            raise InputError(f"{path}: contains no requests. {FORMAT_HINT}")
        location, fields = first_item
        if not (trace_format := find_format("JSON Lines", fields)):
            raise InputError(f"{location}: not a row of a trace. {FORMAT_HINT}")
        # The location of an array's item also has its line, which differs between items.
        self.location_prefix = re.sub(r":\d+(?=: item )", "", location).rstrip(string.digits)
        return trace_format, (
            (row_number, {name: value for name, value in item.items() if value is not None})
            for row_number, item in self._parse_locations(chain([first_item], items))
        )

    def _open_csv(self, path: Path) -> tuple[TraceFormat, Iterator[_NumberedFields]]:
        lines = self._parse_locations(read_lines(path))
        table = read_csv_table(path, lines, lambda cells: bool(find_format("CSV", cells)))
        if not (table and (trace_format := find_format("CSV", table.header))):
            raise InputError(f"{path}: has no header of a trace. {FORMAT_HINT}")
        header = table.header
        keys = list(map(normalize_field, header))
        for column in trace_format.columns:
            if (count := keys.count(normalize_field(column))) != 1:
                raise InputError(
                    f"{path}:{table.header_line_number}: {count} columns are named {column}. "
                    f"Expected {trace_format.describe_fields()}."
                )
        rows = ((number, dict(zip(header, cells, strict=True))) for number, cells in table.rows)
        return trace_format, rows

    def _parse_locations(self, items: Iterable[tuple[str, Any]]) -> Iterator[tuple[int, Any]]:
        """Replace each source location by its row number, which takes less memory."""
        return (
            (int(location[len(location.rstrip(string.digits)) :]), item) for location, item in items
        )

    def _build_layout(self, names: tuple[str, ...]) -> _Layout:
        trace_format = self.format
        row_format = find_format(trace_format.container, names)
        if row_format and row_format != trace_format:
            raise ValueError(
                f"has the fields of a {row_format.name} row, but the first row has those of "
                f"{trace_format.name}, whose time unit differs. Use one format per file."
            )
        name_by_key: dict[str, str] = {}
        duplicate_names, unsupported_names = [], []
        for name in names:
            key = normalize_field(name)
            if key in REJECTION_REASONS:
                unsupported_names.append((name, key))
            elif name_by_key.setdefault(key, name) != name:
                duplicate_names.append((name_by_key[key], name))

        def pop_name(field: str) -> str:
            return name_by_key.pop(normalize_field(field), field)

        def declare_field(name: str, default: Any = msgspec.NODEFAULT) -> Any:
            return msgspec.field(name=name, default=default)

        time_name, input_name, output_name = map(pop_name, trace_format.columns)
        time_type = _Timestamp if trace_format.time_unit in MICROSECONDS_PER_UNIT else str
        attributes = [
            ("time", time_type, declare_field(time_name)),
            ("input_tokens", _Length, declare_field(input_name)),
            ("output_tokens", _Length | None, declare_field(output_name, self._default_osl)),
            ("hash_ids", list[int | str], declare_field(pop_name("hash_ids"), [])),
            ("block_tokens", TokenCount | None, declare_field(pop_name("block_size"), None)),
        ]
        for field in trace_format.descriptive_fields:
            pop_name(field)
        self.unknown_fields.update(filter(None, name_by_key.values()))
        used_names = {attribute.name for _, _, attribute in attributes}
        duplicate_names = [pair for pair in duplicate_names if pair[0] in used_names]
        row_type = msgspec.defstruct("Row", attributes)
        length_names = input_name, output_name
        return _Layout(row_type, time_name, length_names, duplicate_names, unsupported_names)

    def _parse_row(self, location: str, row_number: int, fields: dict[str, Any]) -> TraceRow:
        layout = self._get_layout(tuple(fields))
        _check_fields(fields, layout)
        hint = _NUMBER_HINT if layout.time_name in fields else FORMAT_HINT
        row = convert_row(location, fields, layout.row_type, hint)
        if row.output_tokens is None:
            raise ValueError(f"has no {layout.length_names[1]}. Add it, or set target_osl.")
        if unit_us := MICROSECONDS_PER_UNIT.get(self.format.time_unit):
            time_us = row.time * unit_us
            if isinstance(text := fields[layout.time_name], str):
                _check_time_text(layout.time_name, text, self._previous_time_text)
                self._previous_time_text = text
        else:
            time_us = _parse_timestamp_us(layout.time_name, row.time)
        hash_ids = _pack_hash_ids(row.hash_ids) if row.hash_ids else ()
        lengths = row.input_tokens, row.output_tokens
        is_image = fields.get("type") == "image"
        return TraceRow(row_number, time_us, *lengths, hash_ids, row.block_tokens, is_image)


def _check_fields(fields: dict[str, Any], layout: _Layout) -> None:
    """Raise ValueError for a value that would be ignored or misread."""
    for name, key in layout.unsupported_names:
        value, default = fields[name], DEFAULT_VALUES.get(key, 0)
        if value not in ("", [], {}, default, str(default), f"{default}.0"):
            # A prompt or a request body may be confidential, so only numbers are shown.
            shown_value = f" is {value}" if _is_number(value) else ""
            raise ValueError(f"{name}{shown_value}: {REJECTION_REASONS[key]}")
    for name, other_name in layout.duplicate_names:
        if fields[name] != fields[other_name]:
            raise ValueError(f"{name} and {other_name} are one field, but differ. Remove one.")
    for name in layout.length_names:
        if isinstance(text := fields.get(name), str) and _GROUPED_NUMBER.fullmatch(text):
            raise ValueError(
                f"{name}: {text!r} may be a decimal or contain a thousands separator. "
                f"{_NUMBER_HINT}"
            )


def _check_time_text(name: str, text: str, previous_text: str) -> None:
    """Raise ValueError for a valid number that a spreadsheet's format has altered."""
    if (match := _SCIENTIFIC_NUMBER.fullmatch(text)) and len(match[1]) < int(match[2]):
        raise ValueError(f"{name}: {text!r} was rounded by a spreadsheet. Use the original file.")
    follows_integer = previous_text.isdecimal() and _GROUPED_NUMBER.fullmatch(text)
    if follows_integer and float(text) < float(previous_text):
        raise ValueError(f"{name}: {text!r} may contain a thousands separator. {_NUMBER_HINT}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and value.isdigit())


def _pack_hash_ids(hash_ids: list[Any]) -> Sequence[int]:
    """Return the ids as 64-bit integers. Ids are only compared, so others are hashed."""
    try:
        return array("q", hash_ids)
    except (OverflowError, TypeError):
        return array("q", map(_convert_hash_id, hash_ids))


def _convert_hash_id(hash_id: int | str) -> int:
    is_int64 = isinstance(hash_id, int) and -(2**63) <= hash_id < 2**63
    return int(hash_id) if is_int64 else hash(str(hash_id))


def _parse_timestamp_us(column: str, text: str) -> int:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        timestamp = None
    # Spreadsheets drop the seconds, which would turn a minute of traffic into one burst.
    if timestamp is None or not _TIME_WITH_SECONDS.search(text):
        raise ValueError(
            f"{column}: {text!r} must have the format 2023-11-16 18:15:46.680. "
            "Spreadsheets rewrite timestamps on saving; use the original file."
        )
    return round(
        (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)).timestamp() * 1e6
    )
