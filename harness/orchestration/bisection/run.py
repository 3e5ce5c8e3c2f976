"""One invocation of a bisection: open or resume its run, search, and store the result."""

import logging
from collections.abc import Sequence

from harness.devices.machine import Machine
from harness.models.hub import get_cache_directory
from harness.orchestration.bisection.builds import BuildConfig, RevisionBuilder
from harness.orchestration.bisection.revisions import Revision
from harness.orchestration.bisection.search import RevisionSearch
from harness.orchestration.bisection.state import STATE_FILE, find_unfinished_search
from harness.orchestration.bisection.summary import build_search_result, list_profiled_revisions
from harness.results.result import Result
from harness.results.series import compute_digest
from harness.run_context import RunContext, RunOptions
from harness.runner import store_result
from harness.spec.case import Case
from harness.spec.settings import Settings

logger = logging.getLogger(__name__)


def open_search(
    case: Case,
    revisions: Sequence[Revision],
    config: BuildConfig,
    options: RunOptions,
    settings: Settings,
    machine: Machine,
) -> RevisionSearch:
    """Continue an unfinished search with the same inputs, or create a run."""
    hardware = machine.hostname, machine.describe_hardware(case.recipe.num_gpus)
    inputs = case.id, case.recipe.dump_resolved(), config.command_prefix, config.build_command
    key = compute_digest(*inputs, [revision.id for revision in revisions], hardware)
    run, state = find_unfinished_search(options.output_directory, key)
    if run:
        logger.info("Resuming run %s after %d starts.", run.info.id, state.start_count)
    context = RunContext(options, settings, machine, run)
    builder = RevisionBuilder(
        config,
        directory=get_cache_directory("bisect") / context.run.info.id,
        log_directory=context.run.get_case_directory(case.id) / "builds",
        check_deadline=context.check_deadline,
    )
    return RevisionSearch(context, case, revisions, builder, state)


def close_search(search: RevisionSearch) -> Result:
    """Store the result so far. A finished search deletes its state and its checkouts."""
    result = build_search_result(search)
    if search.select_next_pair() is None:
        search.builder.remove_checkouts(retained=list_profiled_revisions(search))
        (search.context.run.directory / STATE_FILE).unlink(missing_ok=True)
    if (directory := search.builder.directory).exists():
        note = f"Checkouts are kept in {directory}. Delete them when you are done."
        result = result.replace(notes=(*result.notes, note))
    return store_result(search.context, search.case, result)
