"""`recipebench history`"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.cli.common import JsonOption, open_history, print_table
from harness.cli.run_commands import HistoryOption, OutputDirectoryOption
from harness.errors import InputError, format_suggestions
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.results.history import HistoryRecord

app = typer.Typer()

CaseArgument = Annotated[str | None, typer.Argument(help="A case id, or a substring of one.")]
EngineOption = Annotated[str | None, typer.Option(metavar="NAME", help="On this engine.")]
GpuOption = Annotated[str | None, typer.Option(metavar="NAME", help="On this hardware.")]
_TABLE_METRICS = ("output_tok_s", "tpot_ms_p50", "ttft_ms_p50")


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context) -> None:
    """List stored results, accept a regression, exclude a run, or import a CSV file.

    Example: recipebench history list
    """
    if context.invoked_subcommand is None:
        list_results()


@app.command("list")
def list_results(
    case: CaseArgument = None,
    engine: EngineOption = None,
    gpu: GpuOption = None,
    out: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the latest result of every series, or every result of one case.

    Example: recipebench history list smollm2 --history nightly/
    """
    from harness.reporting.formatting import format_number

    run_history = open_history(out, history)
    if not run_history.records:
        raise InputError(f"No results in {out}. Run a case, or pass --out or --history.")
    latest_records = [records[-1] for records in run_history.series.values()]
    records = _filter_records(run_history.records if case else latest_records, case, engine, gpu)
    if not records:
        raise InputError(f"No result matches.{_format_case_hint(case, run_history.records)}")
    rows = [_serialize_record(record, run_history.is_accepted(record)) for record in records]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    table = [
        {name: row[name] for name in ("case", "engine", "device", "run")}
        | {"commit": (row["commit"] or "")[:10], "outcome": row["outcome"]}
        | ({} if case else {"runs": str(len(run_history.series[row["series"]]))})
        | {name: format_number(row["figures"].get(name)) for name in _TABLE_METRICS}
        for row in rows
    ]
    print_table(table, text_column_count=6)


@app.command("accept")
def accept_failures(
    case: CaseArgument = None,
    accept_all: Annotated[bool, typer.Option("--all", help="Every matching failure.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Recorded in the file.")] = "",
    run: Annotated[str | None, typer.Option(metavar="ID", help="In this run.")] = None,
    engine: EngineOption = None,
    gpu: GpuOption = None,
    out: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
) -> None:
    """Accept a regression, a changed output, or the skip of a case that was measured before.

    It writes files under accepted/. Commit them.

    Example: recipebench history accept smollm2 --reason "The new sampler is slower, but right."
    """
    from harness.correctness import references
    from harness.reporting.formatting import to_single_line
    from harness.results.acceptance import write_acceptance
    from harness.results.accepting import build_acceptance, find_unaccepted_failures
    from harness.results.git import read_git_state

    run_history = open_history(out, history).replace_git_state(read_git_state())
    root = Settings.from_cwd().root
    # An experiment's output would replace the reference of every case, so it must be named.
    mismatches = references.ReferenceStore(root).find_open_mismatches(run_history)
    mismatches = [record for record in mismatches if case or run or not record.entry.experiment]
    failures = [*find_unaccepted_failures(run_history), *mismatches]
    records = _filter_records(failures, case, engine, gpu)
    if not accept_all:  # A case with wrong output has no verdict, so its regression is older.
        wrong_variants = {record.variant_key for record in records if record in mismatches}
        records = [r for r in records if r in mismatches or r.variant_key not in wrong_variants]
    if run:
        records = [record for record in records if record.run.info.id == run]
    elif case:  # An experiment is selected only if its series has no other failure.
        series_keys = {record.entry.series for record in records if not record.entry.experiment}
        records = [r for r in records if not (r.entry.experiment and r.entry.series in series_keys)]
    if not records:
        raise InputError(
            f"Nothing to accept: in {out}, no matching case's latest result is a regression, an "
            "output mismatch, a failed skip or a change of device."
            f"{_format_case_hint(case, failures)}"
        )
    if not accept_all and (case is None or len(records) > 1):
        names = "".join(f"\n  {to_single_line(_describe_record(record))}" for record in records)
        raise InputError(f"Select one by case id, --engine, --gpu and --run, or pass --all:{names}")
    outputs = {r: references.build_accepted_outputs(r, reason) for r in records if r in mismatches}
    for record in records:
        if record in outputs:
            path = references.write_accepted_outputs(root, outputs[record], "history accept")
        else:
            path = write_acceptance(root, build_acceptance(record, reason))
        print(to_single_line(f"Accepted {_describe_record(record)}. Commit {path}"))


@app.command("exclude")
def exclude_run(
    run: Annotated[Path, typer.Argument(help="A run directory or id, or `latest`.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Recorded in the file.")],
    out: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
) -> None:
    """Remove a run from every baseline.

    It writes one file under excluded/. Commit that file.

    Example: recipebench history exclude 20260314-020000-a1b2c3 --reason "The GPU was throttled."
    """
    from harness.reporting.formatting import to_single_line
    from harness.results.exclusion import Exclusion, write_exclusion
    from harness.results.store import find_run

    run_history = open_history(out, history)
    run_id = str(run)
    if not any(record.run.info.id == run_id for record in run_history.records):
        selected_run = find_run(run, out)
        try:
            run_id = selected_run.info.id
        except InputError:  # Its run.json is damaged.
            run_id = selected_run.directory.name
    path = write_exclusion(Settings.from_cwd().root, Exclusion(run=run_id, reason=reason))
    print(to_single_line(f"Excluded run {run_id}. Commit {path}"))
    for item in run_history.acceptances.values():
        if item.run == run_id:
            print(to_single_line(f"Its acceptance of {item.case} applies until it is deleted."))


@app.command("import")
def import_csv(
    file: Annotated[Path, typer.Argument(help="One row per case and run.")],
    case: Annotated[
        str | None, typer.Option(metavar="ID", help="Case id; {column} expands to a cell.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=COLUMN", help="Read NAME from COLUMN. May be repeated."),
    ] = None,
    date_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="As for strptime. Default: ISO 8601.")
    ] = None,
    decimal_comma: Annotated[bool, typer.Option("--decimal-comma", help="1,5 is 1.5.")] = False,
    engine: EngineOption = None,
    gpu: GpuOption = None,
    out: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
) -> None:
    """Add another tool's results to the history.

    The columns are started, case and any metrics of summary.csv; commit, engine, engine_version and
    device are optional. Rows join the series of a stored case with the same id.

    Example: recipebench history import old.csv --column output_tok_s=throughput
    """
    from harness.reporting.formatting import abbreviate_names, format_count, to_single_line
    from harness.results.csv_import import IMPORTED_DIRECTORY, CsvLayout, import_rows, read_csv_rows

    if malformed := [pair for pair in column or () if "=" not in pair]:
        raise InputError(f"--column: {malformed[0]!r} must have the form NAME=COLUMN.")
    columns = dict(pair.split("=", 1) for pair in column or ())
    label_options = {"case": case, "engine": engine, "device": gpu}
    templates = {name: text for name, text in label_options.items() if text}
    layout = CsvLayout(columns, templates, date_format, decimal_comma)
    rows, unused_columns = read_csv_rows(file, layout)
    run_count, results = import_rows(file, rows, open_history(out, history))

    counts = f"{format_count(len(results), 'result')} of {format_count(run_count, 'run')}"
    print(f"Imported {counts}: {out / IMPORTED_DIRECTORY}")
    if joined_series := {result.series for result in results if result.workload}:
        print(f"They join {len(joined_series)} series measured here.")
    if invalid_count := sum(result.status == "invalid" for result in results):
        print(f"{invalid_count} have no metrics or zero throughput, and are stored as invalid.")
    if unmatched_ids := sorted({result.case for result in results if not result.workload}):
        print(
            f"No stored case matches {to_single_line(abbreviate_names(unmatched_ids))}. To use "
            "the rows as a case's baseline, run it once and import the file again."
        )
    if unused_columns:
        print(f"Columns not used (see --column): {to_single_line(', '.join(unused_columns))}")


def _filter_records(
    records: Sequence["HistoryRecord"], case: str | None, engine: str | None, gpu: str | None
) -> list["HistoryRecord"]:
    records = [record for record in records if record.entry.matches_filter(engine, gpu)]
    exact_matches = [record for record in records if record.entry.case == case]
    return exact_matches or [record for record in records if (case or "") in record.entry.case]


def _format_case_hint(case: str | None, records: Sequence["HistoryRecord"]) -> str:
    return format_suggestions(case or "", {record.entry.case for record in records})


def _describe_record(record: "HistoryRecord") -> str:
    entry = record.entry
    kind = "output" if entry.output_check == "mismatch" else "regression"
    if entry.status == "skipped" or record.read_result().coverage_key:
        kind = f"{'skip' if entry.status == 'skipped' else 'change of device'} on {entry.hostname}"
    labels = [entry.engine, entry.device]
    if run_labels := _list_run_labels(record):
        labels += [*run_labels, f"run {record.run.info.id}"]
    return f"{entry.case}: {kind} ({', '.join(filter(None, labels))})"


def _list_run_labels(record: "HistoryRecord") -> list[str]:
    """Return the reasons why `record` is not in the default baseline."""
    labels = "excluded" * record.is_excluded, "experiment" * record.entry.experiment
    return list(filter(None, (*labels, record.run.git_label)))


def _serialize_record(record: "HistoryRecord", is_accepted: bool) -> dict[str, Any]:
    entry = record.entry
    outcome = "accepted" if is_accepted else entry.verdict if entry.status == "ok" else entry.status
    labels = ", ".join(_list_run_labels(record))
    return {
        "case": entry.case,
        "series": entry.series,
        "engine": entry.engine,
        "device": entry.device,
        "run": record.run.info.id,
        "started": entry.started.isoformat(),
        "commit": record.run.info.commit,
        "outcome": f"{outcome} ({labels})" if labels else outcome,
        "figures": {name: record.get_metric(name) for name in entry.metric_names.split()},
    }
