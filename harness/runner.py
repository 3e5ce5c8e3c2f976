"""One case, from its recipe to its stored result."""

import logging
from collections.abc import Sequence

from harness.errors import CaseSkippedError
from harness.paired_sampling import run_paired_comparison
from harness.result_builder import CaseState, build_result
from harness.results.evaluation import evaluate_result
from harness.results.progress import is_out_of_time
from harness.results.result import Result
from harness.run_context import RunContext
from harness.sampling import confirm_suspects, is_suspect, measure_first_sample
from harness.spec.case import Case, ListEntry

logger = logging.getLogger(__name__)


def measure_case(context: RunContext, case: Case, pending: Sequence[ListEntry] = ()) -> Result:
    """Measure, gate and store `case`. A RecipeBenchError becomes the status and reason.

    If it may have regressed, the `pending` cases of its launch are measured before the restarts,
    so that all suspects share them. `context.early_results` gets their results.
    """
    state = measure_first_sample(context, case)
    if not is_suspect(context, state):
        return _finalize_case(context, state)
    suspects = [state]
    for index, next_case in enumerate(context.select_same_launch(state.prepared_case, pending)):
        context.set_pending_cases(pending[index + 1 :])
        if is_suspect(context, next_state := measure_first_sample(context, next_case)):
            suspects.append(next_state)
        else:
            context.early_results[next_case.id] = _finalize_case(context, next_state)
    confirm_suspects(context, suspects)
    context.early_results |= {other.entry.id: _finalize_case(context, other) for other in suspects}
    return context.early_results.pop(case.id)


def compare_case(context: RunContext, case: Case, pending: Sequence[ListEntry] = ()) -> Result:
    """Compare `case` with its baseline, with the `pending` cases that can share their starts."""
    for entry, result in run_paired_comparison(context, case, pending):
        context.early_results[entry.id] = store_result(context, entry, result)
    return context.early_results.pop(case.id)


def run_entry(context: RunContext, entry: ListEntry, pending: Sequence[ListEntry] = ()) -> Result:
    """Measure `entry`, unless its list skips it or this run already has its result."""
    if result := context.early_results.pop(entry.id, None):
        return result
    if result := context.find_completed_result(entry):
        logger.info("%s: kept from %s", entry.id, f"{result.started:%Y-%m-%d %H:%M %Z}")
        return result
    is_isolated = isinstance(entry, Case) and entry.is_isolated
    context.set_pending_cases(pending := () if is_isolated else pending)
    if is_isolated:
        context.stop_unneeded_servers()
    if isinstance(entry, Case):
        return (compare_case if entry.pairing else measure_case)(context, entry, pending)
    state = CaseState(entry, context.machine, error=CaseSkippedError(entry.reason))
    return _finalize_case(context, state)


def _finalize_case(context: RunContext, state: CaseState) -> Result:
    entry, is_strict = state.entry, context.options.is_strict
    result = context.add_reproduce_options(build_result(state), entry)
    result = evaluate_result(result, entry, context.history, is_strict=is_strict)
    return store_result(context, entry, result)


def store_result(context: RunContext, entry: ListEntry, result: Result) -> Result:
    options = context.options
    if options.is_strict and is_out_of_time(result):
        # Otherwise the end of an overlong list would never run, and never fail.
        result = result.replace(failed=True)
    if not options.is_gated:  # After the evaluation, which attributes `experiment` to engine flags.
        result = result.replace(experiment=True)
    if result.failed and isinstance(entry, Case) and entry.expected_failure:
        reason = f"Expected to fail ({entry.expected_failure}). {result.reason}"
        result = result.replace(failed=False, waived=True, reason=reason)
    context.save_result(result)
    return result
