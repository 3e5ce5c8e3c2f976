"""The options and steps of the commands that create a run."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from harness.cli.recipe_flags import CommandFunction, inject_sweep
from harness.errors import InputError, RecipeBenchError, RunStoppedError
from harness.interrupts import handle_sigterm_as_sigint
from harness.redaction.commands import format_command
from harness.spec.benchmark import Mode
from harness.spec.case import Case, ListEntry
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.run_context import RunContext, RunOptions

OutputDirectoryOption = Annotated[
    Path, Option("--out", metavar="DIR", help="The output directory.")
]
HistoryOption = Annotated[
    list[Path] | None, Option(metavar="DIR", help="More earlier runs. May be repeated.")
]
StrictOption = Annotated[bool, Option("--strict", help="Fail a case that was not compared.")]
UrlOption = Annotated[
    str | None, Option(metavar="URL", help="Measure this server instead of starting one.")
]
ReproduceOption = Annotated[
    str | None,
    Option(metavar="TIME", help="Use the baseline of the result that started then; add to none."),
]
BudgetOption = Annotated[
    float | None, Option(metavar="MINUTES", min=0, help="Stop after this long, with what is known.")
]
ResumeOption = Annotated[
    Path | None, Option(metavar="RUN", help="Resume an unfinished run: its id, or latest.")
]


def build_run_options(
    output_directory: Path, history: Sequence[Path] | None = None, is_strict: bool = False
) -> "RunOptions":
    from harness.run_context import RunOptions

    command = format_command(["recipebench", *sys.argv[1:]])
    history_directories = [directory.absolute() for directory in history or ()]
    return RunOptions(command, output_directory.absolute(), history_directories, is_strict)


def compute_deadline(budget_minutes: float | None) -> float | None:
    return None if budget_minutes is None else time.time() + 60 * budget_minutes


def execute_cases(context: "RunContext", cases: Sequence[Case]) -> NoReturn:
    from harness.runner import run_entry

    def measure_cases() -> None:
        for index, case in enumerate(cases):
            run_entry(context, case, cases[index + 1 :])

    execute_run(context, cases, measure_cases)


def execute_run(
    context: "RunContext", entries: Sequence[ListEntry], measure_entries: Callable[[], object]
) -> NoReturn:
    """Write the reports after an interrupt or error too, with the unmeasured `entries` skipped."""
    from harness.results.progress import track_run

    case_ids = [entry.id for entry in entries]
    try:
        with handle_sigterm_as_sigint(), track_run(context.run, context.machine, case_ids), context:
            measure_entries()
    except KeyboardInterrupt:
        context.record_missing_results(entries, RunStoppedError())
        finalize_run(context, is_interrupted=True)
    except (OSError, RecipeBenchError):
        with suppress(OSError, RecipeBenchError):  # Report the first error.
            context.write_reports()
        raise
    finalize_run(context)


def finalize_run(context: "RunContext", is_interrupted: bool = False) -> NoReturn:
    """Write the reports, print the summary and exit with the run's status."""
    from harness.reporting.outcome import has_run_passed

    results = context.write_reports()
    print_summary(context)
    raise Exit(130 if is_interrupted else 0 if has_run_passed(results) else 1)


def print_summary(context: "RunContext") -> None:
    from rich.console import Console

    console = Console()
    print(context.format_summary(console.width, console.color_system is not None))


def build_measure_command(mode: Mode, help_text: str) -> CommandFunction:
    def run_measurement(
        cases: list[Case],
        settings: Settings,
        url: UrlOption = None,
        output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
        history: HistoryOption = None,
        strict: StrictOption = False,
        reproduce: ReproduceOption = None,
    ) -> None:
        from harness.devices.inventory import detect_machine
        from harness.engines.server_url import set_server_url
        from harness.input_validation import validate_entries
        from harness.results.reproducing import parse_start_time, restore_conditions
        from harness.run_context import RunContext

        validate_entries(cases := [set_server_url(case, url) for case in cases], settings)
        if started := None if reproduce is None else parse_start_time(reproduce):
            if len(cases) > 1:
                raise InputError("--reproduce measures one case. Pass one --concurrency.")
            output_directory = settings.root / output_directory
            history = [settings.root / directory for directory in history or ()]
        options = build_run_options(output_directory, history, strict)
        context = RunContext(options, settings, detect_machine(settings.devices))
        if started:
            cases[0], context.history = restore_conditions(cases[0], context.history, started)
        execute_cases(context, cases)

    run_measurement.__doc__ = help_text
    return inject_sweep(run_measurement, mode)
