"""The strict CSV reader of traces and imported histories."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError

NumberedLine = tuple[int, str]
NumberedRow = tuple[int, list[str]]
_DELIMITERS = ",;\t"
_MAX_HEADER_LINE = 20


class CsvTable(NamedTuple):
    header_line_number: int
    header: list[str]
    delimiter: str
    rows: Iterator[NumberedRow]
    """The first line number and the stripped cells of each non-empty row, one per column."""


def read_csv_table(
    path: Path, lines: Iterable[NumberedLine], is_header: Callable[[list[str]], bool]
) -> CsvTable | None:
    """Return the table below the first line that satisfies `is_header`, or None if none does.

    A spreadsheet may put a title or a `sep=` line above the header.
    """
    lines = iter(lines)
    first_lines = list(islice(lines, _MAX_HEADER_LINE))
    for index, delimiter in product(range(len(first_lines)), _DELIMITERS):
        try:
            line_number, header = next(_parse_rows(path, first_lines[index:], delimiter))
        except (InputError, StopIteration):
            continue  # A title need not be valid CSV.
        if len(header) > 1 and is_header(header):
            rows = _parse_rows(path, chain(first_lines[index:], lines), delimiter)
            return CsvTable(line_number, header, delimiter, islice(rows, 1, None))
    return None


def _parse_rows(path: Path, lines: Iterable[NumberedLine], delimiter: str) -> Iterator[NumberedRow]:
    """Yield each non-empty row. Every row must have as many cells as the first."""
    row_line_numbers: list[int] = []

    def iter_texts() -> Iterator[str]:
        for line_number, text in lines:
            row_line_numbers.append(line_number)
            yield text

    column_count = 0
    try:
        for row in csv.reader(
            iter_texts(), delimiter=delimiter, skipinitialspace=True, strict=True
        ):
            line_number = row_line_numbers[0]
            row_line_numbers.clear()
            if not any(cells := list(map(str.strip, row))):
                continue
            column_count = column_count or len(cells)
            if len(cells) != column_count:
                remedy = (
                    "The row may be truncated. Complete it or remove it."
                    if len(cells) < column_count
                    else "Remove thousands separators, and quote cells that contain the delimiter."
                )
                raise InputError(
                    f"{path}:{line_number}: {len(cells)} cell{'s' * (len(cells) > 1)} under "
                    f"{column_count} column names. {remedy}"
                )
            yield line_number, cells
    except csv.Error as error:
        raise InputError(
            f"{path}:{row_line_numbers[0]}: not valid CSV ({error}). End each quoted cell with a "
            "quote, directly before the delimiter, and double any quote inside it."
        ) from None
