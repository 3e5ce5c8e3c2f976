"""`recipebench merge`: one run from the shards of a list."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from harness.cli.run_commands import (
    HistoryOption,
    OutputDirectoryOption,
    build_run_options,
    finalize_run,
)
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings


def run_command(
    shards: Annotated[list[Path], Argument(help="Each shard's run, or its output directory.")],
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
) -> None:
    """Merge the shards of a list into one run. A case that no shard finished is an error.

    Example: recipebench merge shard-1 shard-2 --out reports
    """
    from harness.devices.inventory import detect_machine
    from harness.orchestration.shards import find_shard_runs, merge_shard_runs
    from harness.run_context import RunContext

    shard_runs, settings = find_shard_runs(shards, output_directory), Settings.from_cwd()
    options = build_run_options(output_directory, history)
    context = RunContext(options, settings, detect_machine(settings.devices))
    merge_shard_runs(shard_runs, context)
    finalize_run(context)
