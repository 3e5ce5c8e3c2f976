"""`recipebench profile`: where a step's time goes, or which operator made it slower."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from harness.cli.common import JsonOption, print_table
from harness.cli.recipe_flags import inject_case
from harness.cli.run_commands import OutputDirectoryOption, build_run_options
from harness.cli.variant_flags import (
    BaselineOption,
    BaselineSetOption,
    CandidateOption,
    CandidateSetOption,
)
from harness.errors import InputError, RecipeBenchError
from harness.interrupts import handle_sigterm_as_sigint
from harness.printable import make_printable
from harness.spec.case import Case
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.profiling.report import ProfileReport

_DEFAULT_PAIR_COUNT = 3
_PAIRS_HELP = f"Server starts of each side in a comparison. Default: {_DEFAULT_PAIR_COUNT}."
_TERMINAL_ROW_COUNT = 15


@inject_case
def run_command(
    case: Case,
    settings: Settings,
    baseline: BaselineOption = None,
    candidate: CandidateOption = None,
    baseline_set: BaselineSetOption = None,
    candidate_set: CandidateSetOption = None,
    pair_count: Annotated[
        int | None, Option("--pairs", min=1, metavar="N", help=_PAIRS_HELP)
    ] = None,
    step_count: Annotated[
        int, Option("--steps", min=1, max=1000, metavar="N", help="The decode steps to record.")
    ] = 24,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Record a trace for Perfetto with the engine's torch profiler, and list the top operators.

    With a baseline and a candidate, rank operators and kernels by the change in time per step.

    Example: recipebench profile --recipe smollm2-cpu --candidate-set llm_api_options.dtype=float32
    """
    from harness.devices.inventory import detect_machine
    from harness.orchestration.profiling import profile_cases, require_profiler
    from harness.orchestration.variants import Variant
    from harness.results.progress import track_run
    from harness.run_context import RunContext

    variants = {
        "baseline": Variant.from_options("--baseline", baseline, baseline_set or ()),
        "candidate": Variant.from_options("--candidate", candidate, candidate_set or ()),
    }
    start_count = pair_count or _DEFAULT_PAIR_COUNT
    if not any(variant.options for variant in variants.values()):
        if pair_count:
            raise InputError("--pairs needs a comparison. Add --baseline or --candidate.")
        variants, start_count = {"profile": variants["candidate"]}, 1
    cases = {name: variant.apply_to_case(case, settings) for name, variant in variants.items()}
    labels = {name: v.format_label(case.recipe.public_names) for name, v in variants.items()}
    machine = detect_machine(settings.devices)
    for side_case in cases.values():
        require_profiler(side_case, settings, machine)
    options = replace(build_run_options(output_directory), is_gated=False)
    context = RunContext(options, settings, machine)
    try:
        with handle_sigterm_as_sigint(), track_run(context.run, machine, [case.id]), context:
            report = profile_cases(context, cases, labels, start_count, step_count)
    except (KeyboardInterrupt, OSError, RecipeBenchError):
        with suppress(OSError, RecipeBenchError):  # Report the first error.
            context.write_reports()
        raise
    context.write_reports()
    if as_json:
        print(report.render_json(), end="")
    else:
        _print_report(report)
        print(f"Reports: {context.run.directory}")


def _print_report(report: "ProfileReport") -> None:
    from harness.profiling.report import TEXT_COLUMN_COUNT

    print(*(make_printable(side.format_summary()) for side in report.sides), "", sep="\n")
    print_table(report.build_rows(_TERMINAL_ROW_COUNT), TEXT_COLUMN_COUNT)
    print("", *report.notes, "", "Traces, for https://ui.perfetto.dev:", sep="\n")
    for side in report.sides:
        print(*(make_printable(f"  {path}") for path in side.trace_paths), sep="\n")
