"""`recipebench submit`: a list on a Slurm cluster."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli.run_commands import (
    HistoryOption,
    OutputDirectoryOption,
    ResumeOption,
    StrictOption,
    build_run_options,
    execute_run,
)
from harness.errors import InputError
from harness.spec.database import find_list
from harness.spec.layers import parse_facts
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings


def run_command(
    test_list: Annotated[str, Option(metavar="LIST", help="A path, or a name in test_lists/.")],
    partition: Annotated[str | None, Option(metavar="NAME", help="Default: Slurm's.")] = None,
    sbatch: Annotated[
        list[str] | None, Option(metavar="OPTION", help="Passed on, such as --account=perf.")
    ] = None,
    queue_timeout: Annotated[
        float | None,
        Option(metavar="MINUTES", help="Cancel a job that has waited this long. Default: never."),
    ] = None,
    engine: Annotated[str | None, Option(metavar="NAME", help="Run every case on it.")] = None,
    fact: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A fact for the list's conditions.")
    ] = None,
    waives: Annotated[
        Path | None, Option(metavar="FILE", help="A file of tests marked SKIP or XFAIL.")
    ] = None,
    resume: ResumeOption = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    history: HistoryOption = None,
    strict: StrictOption = False,
) -> None:
    """Run a list on Slurm, one job for each launch config, and wait for one gated report.

    The working directory, --out and this Python environment must be on a shared file system.

    Example: recipebench submit --test-list nightly.yml --partition h100 --sbatch=--account=perf
    """
    from harness.devices.inventory import detect_machine
    from harness.input_validation import validate_entries
    from harness.orchestration.launch_groups import group_by_launch_config
    from harness.orchestration.resuming import find_run_to_resume
    from harness.orchestration.slurm import find_partition
    from harness.orchestration.slurm_job import JobSpec
    from harness.orchestration.slurm_submitter import SlurmSubmitter, build_cluster_facts
    from harness.run_context import RunContext

    if queue_timeout is not None and not queue_timeout > 0:
        raise InputError(f"--queue-timeout: {queue_timeout:g} must be above 0. Omit it to disable.")
    settings, nodes = Settings.from_cwd(), find_partition(partition)
    machine = detect_machine(settings.devices)
    facts = build_cluster_facts(nodes, machine) | parse_facts(fact or [], "--fact")
    options = build_run_options(output_directory, history, strict)
    options = replace(options, shared_node_gpu_count=nodes.gpu_count)
    job_spec = JobSpec(find_list(test_list, settings).absolute(), facts, engine, waives, options)
    validate_entries(entries := job_spec.read_entries(settings), settings)
    context = RunContext(options, settings, machine, find_run_to_resume(resume, options))
    groups = group_by_launch_config(entries, settings, nodes.accelerator)
    submitter = SlurmSubmitter(context, job_spec, nodes, sbatch or [], queue_timeout)
    execute_run(context, entries, lambda: submitter.run_jobs(groups))
