"""Import another tool's history from a CSV file that has one row per case and run."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from harness.csv_table import CsvTable, read_csv_table
from harness.devices.machine import Machine
from harness.errors import InputError, format_suggestions
from harness.files import read_text, write_text
from harness.results.csv_checks import Cell, check_last_cell, check_thousands_separators
from harness.results.history import History
from harness.results.index import IndexEntry, write_index
from harness.results.metrics import METRICS
from harness.results.result import EngineInfo, MetricValues, Result, RunInfo
from harness.results.series import compute_digest, compute_series_key
from harness.results.store import RUN_FILE, Run, get_package_version

IMPORTED_DIRECTORY = "imported"
MAX_CSV_MIB = 64
MAX_CSV_ROWS = 200_000
_LABEL_COLUMNS = ("started", "commit", "case", "engine", "engine_version", "device")
_FIELD_NAMES = (*_LABEL_COLUMNS, *METRICS)
_THROUGHPUT_METRICS = ("output_tok_s", "total_tok_s", "request_s")
_COLUMN_ALIASES = {"date": "started", "time": "started", "timestamp": "started"}
_MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"\+?(\d++(\.\d*+)?|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


class CsvLayout(NamedTuple):
    columns: Mapping[str, str]
    """The CSV column name by label or metric name."""
    label_templates: Mapping[str, str]
    """A case, engine or device for all rows, in which `{column}` expands to the row's cell."""
    date_format: str | None
    uses_decimal_comma: bool


class CsvRow(NamedTuple):
    line_number: int
    started: datetime
    labels: dict[str, str]
    """commit, case, engine, engine_version and device; "" for a label that the file lacks."""
    metrics: MetricValues


def read_csv_rows(path: Path, layout: CsvLayout) -> tuple[list[CsvRow], list[str]]:
    """Return the parsed rows and the names of the unused columns."""
    for name in layout.columns:
        if name not in _FIELD_NAMES:
            hint = format_suggestions(name, _FIELD_NAMES)
            raise InputError(f"--column: {name!r} is not a metric or a label.{hint}")
    text = read_text(path, MAX_CSV_MIB)
    table = _find_table(path, text, layout)
    header = [_normalize_column(cell) for cell in table.header]
    columns = _resolve_columns(f"{path}:{table.header_line_number}", header, layout)
    used_columns = {*columns.values(), *_list_placeholders(layout)}
    rows: list[CsvRow] = []
    cells_by_column: dict[str, list[str]] = {column: [] for column in used_columns}
    for line_number, row_cells in table.rows:
        if len(rows) == MAX_CSV_ROWS:
            raise InputError(f"{path}: exceeds the limit of {MAX_CSV_ROWS:,} rows. Split the file.")
        cells = dict(zip(header, row_cells, strict=True))
        try:
            rows.append(_parse_row(line_number, cells, columns, layout))
        except ValueError as error:
            raise InputError(f"{path}:{line_number}: {error}") from None
        for column, column_cells in cells_by_column.items():
            column_cells.append(cells[column])
    if not rows:
        raise InputError(f"{path}: has column names, but no rows.")
    metric_by_column = {column: name for name, column in columns.items() if name in METRICS}

    def list_cells(column: str) -> list[Cell]:
        metric = metric_by_column.get(column, "")
        return [
            Cell(row.line_number, column, row.labels["case"], cell, row.metrics.get(metric))
            for row, cell in zip(rows, cells_by_column[column], strict=True)
        ]

    if header[-1] in used_columns and not text.endswith(("\n", "\r")):
        check_last_cell(path, list_cells(header[-1]))
    # Locales that separate cells by semicolons separate thousands by points.
    expects_separators = table.delimiter == ";" and not layout.uses_decimal_comma
    check_thousands_separators(path, map(list_cells, metric_by_column), expects_separators)
    return rows, [column for column in header if column and column not in used_columns]


def _normalize_column(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def _list_placeholders(layout: CsvLayout) -> list[str]:
    templates = layout.label_templates.values()
    return [_normalize_column(name) for text in templates for name in _PLACEHOLDER.findall(text)]


def _find_table(path: Path, text: str, layout: CsvLayout) -> CsvTable:
    """Return the table whose header is the first line with a time column."""
    time_column = layout.columns.get("started")
    time_names = {_normalize_column(time_column)} if time_column else {"started", *_COLUMN_ALIASES}

    def is_header(cells: list[str]) -> bool:
        return not time_names.isdisjoint(map(_normalize_column, cells))

    if table := read_csv_table(path, enumerate(io.StringIO(text, newline=""), 1), is_header):
        return table
    raise InputError(
        f"{path}: no column is named {time_column or 'started'!r}. Select the timestamp column "
        "with --column started=COLUMN, and separate cells by commas, semicolons or tabs."
    )


def _resolve_columns(location: str, header: list[str], layout: CsvLayout) -> dict[str, str]:
    """Return the CSV column name by label or metric name."""
    configured = {name: _normalize_column(column) for name, column in layout.columns.items()}
    for column in (*configured.values(), *_list_placeholders(layout)):
        if column not in header:
            hint = format_suggestions(column, header)
            raise InputError(f"{location}: no column {column!r}.{hint}")
        if header.count(column) > 1:
            raise InputError(f"{location}: two columns are named {column!r}. Remove one.")
    columns = dict(configured)
    for column in header:
        name = _COLUMN_ALIASES.get(column, column)
        if name in _FIELD_NAMES and name not in configured and column not in configured.values():
            if name in columns:
                conflict = f"{columns[name]!r} and {column!r} both map to {name}"
                raise InputError(f"{location}: {conflict}. Remove one of them.")
            columns[name] = column
    if "case" not in columns and "case" not in layout.label_templates:
        raise InputError(f"{location}: no column is named 'case'. Add one, or pass --case.")
    if not columns.keys() & METRICS.keys():
        raise InputError(
            f"{location}: no column is a metric. Name them as in summary.csv, "
            "or pass --column output_tok_s=COLUMN."
        )
    return columns


def _parse_row(
    line_number: int, cells: Mapping[str, str], columns: Mapping[str, str], layout: CsvLayout
) -> CsvRow:
    fields = {name: cells[column] for name, column in columns.items()}
    for name, text in layout.label_templates.items():
        fields[name] = _PLACEHOLDER.sub(lambda m: cells[_normalize_column(m[1])], text)
    labels = {name: fields.get(name, "") for name in _LABEL_COLUMNS}
    if not labels["case"]:
        raise ValueError("the case is empty. Every row requires a case id.")
    metrics = {
        name: _parse_number(columns[name], text, layout.uses_decimal_comma)
        for name, text in fields.items()
        if name in METRICS and text.lower() not in _MISSING_VALUES
    }
    started = _parse_timestamp(labels.pop("started"), layout.date_format)
    return CsvRow(line_number, started, labels, metrics)


def _parse_number(column: str, text: str, uses_decimal_comma: bool) -> float:
    normalized = text.translate(str.maketrans(",.", ".,")) if uses_decimal_comma else text
    if _NUMBER.fullmatch(normalized):
        return float(normalized)
    remedy = "Write it without a unit or thousands separators."
    if "," in text and not uses_decimal_comma:
        remedy += " If the comma is a decimal point, pass --decimal-comma."
    raise ValueError(f"{column}: {text!r} is not a number of 0 or more. {remedy}")


def _parse_timestamp(text: str, date_format: str | None) -> datetime:
    try:
        time = datetime.strptime(text, date_format) if date_format else datetime.fromisoformat(text)
    except (ValueError, re.error):
        raise ValueError(
            f"started: {text!r} is not a timestamp like {date_format or '2026-03-14T13:22:43Z'}. "
            "Correct it, or pass its format: --date-format '%d/%m/%Y %H:%M'."
        ) from None
    time = time if time.tzinfo else time.replace(tzinfo=UTC)
    # A result with a future timestamp would remain the latest of its series.
    if time.year < 1970 or time > datetime.now(UTC) + timedelta(days=1):
        raise ValueError(f"started: {text!r} is before 1970 or in the future. Correct it.")
    return time.astimezone(UTC)


def import_rows(path: Path, rows: Iterable[CsvRow], history: History) -> tuple[int, list[Result]]:
    """Store all rows or none, and return the run count and the results.

    A run's id is derived from its rows, so a repeated import overwrites the run.
    """
    entries_by_case = defaultdict(list)
    for records in history.series.values():
        if (entry := records[-1].entry).workload:
            entries_by_case[entry.case].append(entry)

    runs: dict[RunInfo, dict[str, tuple[int, Result]]] = defaultdict(dict)
    for row in rows:
        matching_entry = _find_matching_entry(path, row, entries_by_case[row.labels["case"]])
        result = _build_result(row, matching_entry)
        cases = runs[_build_run_info(path, row)]
        first_line, first_result = cases.setdefault(result.case, (row.line_number, result))
        if first_result != result:
            raise InputError(
                f"{path}:{row.line_number}: {result.case!r} has different metrics for the same "
                f"timestamp on line {first_line}. Make the case ids unique "
                "(--case '{model}-{concurrency}'), or add the time of day to each timestamp."
            )

    output_directory = history.output_directory
    try:
        for info, cases in runs.items():
            run = Run(output_directory / IMPORTED_DIRECTORY / info.id)
            write_text(run.directory / RUN_FILE, info.model_dump_json(indent=1))
            for _, result in cases.values():
                run.save_result(result)
            write_index(run)
    except OSError as error:
        raise InputError(f"Cannot write results to {output_directory}: {error.strerror}.") from None
    return len(runs), [result for cases in runs.values() for _, result in cases.values()]


def _find_matching_entry(path: Path, row: CsvRow, entries: list[IndexEntry]) -> IndexEntry | None:
    """Return the latest of `entries` that has the engine and the device of `row`."""
    engine, device = row.labels["engine"], row.labels["device"]
    matches = [entry for entry in entries if entry.matches_filter(engine, device)]
    matches = [entry for entry in matches if entry.device == device] or matches
    variants = sorted({f"{entry.engine} on {entry.device}" for entry in matches})
    if len(variants) > 1:
        raise InputError(
            f"{path}:{row.line_number}: {row.labels['case']!r} has run with "
            f"{' and '.join(variants)}. Choose one with --engine and --gpu."
        )
    return max(matches, key=lambda entry: entry.started, default=None)


def _build_result(row: CsvRow, entry: IndexEntry | None) -> Result:
    """Build the result of `row`, in the series of `entry` if there is one."""
    case = row.labels["case"]
    engine = entry.engine if entry else row.labels["engine"]
    device = entry.device if entry else row.labels["device"]
    is_zero = any(row.metrics.get(name) == 0 for name in _THROUGHPUT_METRICS)
    reason = "Its throughput is zero." if is_zero else "" if row.metrics else "It has no metrics."
    return Result(
        case=case,
        engine=engine,
        device=device,
        status="invalid" if reason else "ok",
        reason=reason,
        metrics=row.metrics,
        series=entry.series if entry else compute_series_key(case, engine, device),
        workload=entry.workload if entry else "",
        started=row.started,
        machine=Machine(hostname="", cpu="", cpu_count=0, memory_bytes=0),
        engine_info=EngineInfo(version=row.labels["engine_version"] or None),
    )


def _build_run_info(path: Path, row: CsvRow) -> RunInfo:
    identity = [row.labels[label] for label in ("commit", "engine", "device")]
    return RunInfo(
        id=f"{row.started:%Y%m%d-%H%M%S}-{compute_digest(row.started.isoformat(), identity)[:6]}",
        started=row.started,
        command=f"recipebench history import {path.name}",
        version=get_package_version(),
        commit=row.labels["commit"] or None,
    )
