"""`recipebench tune`: the highest load that meets a recipe's SLO."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from harness.cli.recipe_flags import inject_cases
from harness.cli.run_commands import (
    OutputDirectoryOption,
    ResumeOption,
    UrlOption,
    build_run_options,
)
from harness.errors import InputError
from harness.files import write_text
from harness.interrupts import handle_sigterm_as_sigint
from harness.spec.case import Case
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.orchestration.tuning import LoadTuner
    from harness.results.store import Run


@inject_cases
def run_command(
    cases: list[Case],
    settings: Settings,
    max_load: Annotated[
        float | None, Option("--max", min=1, metavar="LOAD", help="Try no higher load.")
    ] = None,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Write the best recipe to this new file too.")
    ] = None,
    url: UrlOption = None,
    resume: ResumeOption = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Find the highest concurrency that meets the recipe's SLO, and write it as a recipe.

    A recipe with a benchmark.rate has its rate tuned instead. With --test-list, each case is tuned.

    Example: recipebench tune --recipe smollm2-cpu --set benchmark.slo.tpot_ms=80
    """
    from harness.devices.inventory import detect_machine
    from harness.engines.server_url import set_server_url
    from harness.input_validation import validate_entries
    from harness.orchestration.resuming import find_run_to_resume
    from harness.orchestration.tuning import LoadTuner, require_slo
    from harness.reporting.tuning import render_tuning_html
    from harness.results.progress import track_run
    from harness.run_context import RunContext

    validate_entries(cases, settings)
    for case in cases:
        require_slo(case)
    if write and write.exists():
        raise InputError(f"{write} exists. Name a new file with --write.")
    if write:  # Detect an unwritable path before hours of measurement.
        write_text(write, "")
        write.unlink()
    options = replace(build_run_options(output_directory), is_gated=False)
    machine = detect_machine(settings.devices)
    context = RunContext(options, settings, machine, find_run_to_resume(resume, options))
    tuners = [LoadTuner(set_server_url(case, url), context) for case in cases]
    try:
        with handle_sigterm_as_sigint(), track_run(context.run, machine), context:
            for tuner in tuners:
                tuner.search_max_load(max_load)
    except KeyboardInterrupt:
        print(f"Stopped. To continue, add --resume {context.run.info.id}", file=sys.stderr)
        context.write_reports()
        raise
    context.write_reports()
    plot_path = context.run.directory / "tune.html"
    write_text(plot_path, render_tuning_html({tuner.case.id: tuner.trials for tuner in tuners}))
    _write_tuned_recipes(tuners, context.run, write)
    print(f"Plot: {plot_path}")
    raise Exit(0 if any(tuner.best_trial for tuner in tuners) else 1)


def _write_tuned_recipes(tuners: "list[LoadTuner]", run: "Run", best_path: Path | None) -> None:
    """Write in descending order of throughput per GPU. The first also goes to `best_path`."""
    for tuner in sorted(tuners, key=lambda tuner: tuner.throughput_per_gpu, reverse=True):
        if (trial := tuner.best_trial) is None:
            print(f"{tuner.case.id}: no load met the SLO. At {tuner.trials[-1].summary}")
            continue
        text, omission_note = tuner.export_best_recipe(trial)
        path = run.directory / "tuned" / f"{run.get_case_directory(tuner.case.id).name}.yaml"
        for target in filter(None, (path, best_path)):
            write_text(target, text)
        print(
            f"{tuner.case.id}: {trial.axis} {trial.load:g}, "
            f"{trial.result.metrics['output_tok_s']:,.0f} output tokens/s, "
            f"after {len(tuner.trials)} measurements. Recipe: {best_path or path}"
        )
        if omission_note:
            print(omission_note)
        best_path = None
