"""`recipebench bisect`: the first slow commit or version."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from harness.cli.common import JsonOption
from harness.cli.recipe_flags import inject_case
from harness.cli.run_commands import (
    BudgetOption,
    OutputDirectoryOption,
    build_run_options,
    compute_deadline,
    print_summary,
)
from harness.errors import InputError, RecipeBenchError
from harness.interrupts import handle_sigterm_as_sigint
from harness.spec.case import Case
from harness.spec.settings import DEFAULT_OUTPUT_DIRECTORY, Settings

if TYPE_CHECKING:
    from harness.orchestration.bisection.revisions import Revision
    from harness.results.result import Result


@inject_case
def run_command(
    case: Case,
    settings: Settings,
    good: Annotated[str | None, Option(metavar="REV", help="A revision that is fast.")] = None,
    bad: Annotated[
        str | None, Option(metavar="REV", help="A later one that is slow. Default: HEAD.")
    ] = None,
    repo: Annotated[
        Path | None, Option(metavar="DIR", help="The engine's git repository. Default: this one.")
    ] = None,
    versions: Annotated[
        list[str] | None,
        Option(metavar="A,B,C", help="Versions from good to bad, instead of a repository."),
    ] = None,
    command: Annotated[
        str | None,
        Option(
            "--command",
            metavar="COMMAND",
            help="The engine's command prefix, with <checkout> or <commit>. "
            "Default: the configured one, run from the checkout.",
        ),
    ] = None,
    build: Annotated[
        str | None,
        Option(metavar="COMMAND", help="A shell command that builds a revision, in its checkout."),
    ] = None,
    build_timeout: Annotated[
        float, Option(metavar="MINUTES", min=0, help="Skip a revision whose build takes longer.")
    ] = 240,
    max_starts: Annotated[
        int, Option(metavar="N", min=2, help="Stop after this many server starts.")
    ] = 100,
    budget: BudgetOption = None,
    as_json: JsonOption = False,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Find the first slow commit. After an interruption, the same command continues.

    Example: recipebench bisect --recipe chat --good v1.2 --command 'sh <checkout>/serve.sh'
    """
    deadline = compute_deadline(budget)

    from harness.devices.inventory import detect_machine
    from harness.engines.launch import resolve_command_prefix
    from harness.engines.registry import get_adapter
    from harness.input_validation import validate_entries
    from harness.orchestration.bisection.builds import BuildConfig, add_checkout_placeholders
    from harness.orchestration.bisection.run import close_search, open_search
    from harness.orchestration.variants import (
        check_command_prefix,
        reject_redacted_command,
        split_command,
    )
    from harness.preparation import prepare_case_offline
    from harness.results.progress import track_run

    repository, revisions = _list_revisions(repo, versions, good, bad)
    validate_entries([case], settings)
    if command is not None:
        prefix = tuple(split_command(command, "--command"))
        check_command_prefix(prefix, "--command", case, settings)
    else:
        prefix = resolve_command_prefix(get_adapter(case.recipe.engine, settings), settings)
        prefix = add_checkout_placeholders(prefix, repository) if repository else prefix
    reject_redacted_command(build or "", "--build")
    config = BuildConfig(repository, prefix, build, 60 * build_timeout)
    machine = detect_machine(settings.devices)
    prepare_case_offline(case, settings, machine.accelerator)  # Fail before the first build.
    options = replace(build_run_options(output_directory), is_gated=False, deadline=deadline)
    search = open_search(case, revisions, config, options, settings, machine)
    context = search.context
    try:
        with handle_sigterm_as_sigint(), track_run(context.run, machine), context:
            search.run_search(max_starts)
    except (KeyboardInterrupt, RecipeBenchError):
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        raise
    finally:
        result = close_search(search)
        context.write_reports()
    if as_json:
        print(json.dumps(_build_json(result) | {"run": str(context.run.directory)}, indent=1))
    else:
        print_summary(context)
    raise Exit(0 if result.bisection and result.bisection.parent_finding else 1)


def _list_revisions(
    repo: Path | None, versions: list[str] | None, good: str | None, bad: str | None
) -> tuple[Path | None, "list[Revision]"]:
    from harness.orchestration.bisection import revisions

    if versions and repo:
        raise InputError("--versions and --repo exclude each other. Keep one.")
    if versions:
        return None, revisions.list_versions(versions, good, bad)
    if good is None:
        raise InputError("Give --good and --bad, or --versions.")
    repository = revisions.find_repository((repo or Path()).expanduser())
    return repository, revisions.list_commits(repository, good, bad or "HEAD")


def _build_json(result: "Result") -> dict[str, object]:
    empty = dict.fromkeys(("first_bad", "probability", "remaining_range"))
    data = result.bisection.model_dump(mode="json") if result.bisection else empty
    return {**data, "status": result.status, "verdict": result.verdict, "reason": result.reason}
