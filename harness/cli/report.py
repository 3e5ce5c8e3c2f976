"""`recipebench report`"""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.run_commands import HistoryOption, OutputDirectoryOption
from harness.errors import InputError
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings


def run_command(
    run: Annotated[
        Path | None,
        typer.Argument(help="A run directory or id, or a directory of runs. Default: the newest."),
    ] = None,
    out: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
) -> None:
    """Rebuild a run's reports, with a dashboard of every series in the history.

    Nothing is measured or gated again. A killed run's reports list its unmeasured cases.

    Example: recipebench report --history nightly/
    """
    from harness.reporting.terminal import render_terminal_summary
    from harness.reporting.write import write_reports
    from harness.results.history import History
    from harness.results.progress import read_progress, read_state
    from harness.results.store import find_run

    selected_run = find_run(run or out, out)
    directory, root = selected_run.directory, Settings.from_cwd().root
    run_history = History.from_directories(
        directory.parent, history or [], root, excluded_run_id=selected_run.info.id
    )
    had_reports = (directory / "summary.csv").exists()
    try:
        write_reports(selected_run, run_history, all_series=True)
    except OSError as error:
        raise InputError(f"Cannot write reports to {directory}: {error.strerror}.") from None
    progress, errors = read_progress(selected_run), run_history.read_errors
    width, is_tty = shutil.get_terminal_size().columns, sys.stdout.isatty()
    print(render_terminal_summary(progress, width=width, use_color=is_tty, history_errors=errors))
    if not had_reports and not read_state(selected_run):
        print("This run had written no reports. Cases that it did not finish are not in them.")
    print(f"Dashboard: {directory / 'report.html'}")
