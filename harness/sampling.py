"""Collect a case's first sample, and the samples that confirm a suspected regression."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.correctness.references import attach_reference
from harness.errors import RecipeBenchError
from harness.measurement.measurement import Measurement
from harness.measurement.output_check import compute_model_key, send_check_requests
from harness.preparation import ManagedCase, PreparedCase
from harness.result_builder import CaseState, build_result
from harness.results.evaluation import evaluate_gate, has_warm_baseline
from harness.results.messages import format_accept_command
from harness.run_context import RunContext
from harness.spec.case import Case

logger = logging.getLogger(__name__)


def measure_first_sample(context: RunContext, case: Case) -> CaseState:
    shutil.rmtree(directory := context.run.get_case_directory(case.id), ignore_errors=True)
    # The possibility of neighbours counts, so that scheduling cannot decide a case's series.
    has_neighbours = case.recipe.num_gpus < context.options.shared_node_gpu_count
    state = CaseState(case, context.machine, has_neighbours)
    try:
        state.prepared_case = context.prepare_case(case)
        _collect_sample(context, state.prepared_case, directory, state, checks_output=True)
        state.launch_sequence = context.get_launch_sequence()
        _check_output_correctness(context, state, state.prepared_case)
    except RecipeBenchError as error:
        state.error = error
    return state


def _check_output_correctness(
    context: RunContext, state: CaseState, prepared_case: PreparedCase
) -> None:
    case, responses = prepared_case.case, state.check_responses
    model_key = compute_model_key(prepared_case)
    reference = context.references.find_reference(model_key, context.history, case.has_engine_flags)
    check, remedy = responses.evaluate_against(reference.outputs), ""
    if responses.responses:
        prompt_ids = {response.prompt.id for response in responses.responses}
        check = attach_reference(check, reference, prompt_ids, context.run.info.id)
    if not context.options.is_gated:  # The trials of `tune` are compared with its first one.
        reference.outputs.update(check.reference)
    elif check.outputs:
        remedy = f"If it is intended: {format_accept_command(case.id, context.history)}"
    state.record_output_check(check, remedy)


def measure_sample(
    context: RunContext,
    prepared_case: PreparedCase,
    directory: Path,
    first_round_index: int | None = None,
    *,
    checks_output: bool = False,
) -> CaseState:
    state = CaseState(prepared_case.case, context.machine, prepared_case=prepared_case)
    try:
        _collect_sample(
            context, prepared_case, directory, state, first_round_index, checks_output=checks_output
        )
    except RecipeBenchError as error:
        state.error = error
    return state


def _collect_sample(
    context: RunContext,
    prepared_case: PreparedCase,
    directory: Path,
    state: CaseState,
    first_round_index: int | None = None,
    *,
    checks_output: bool = False,
) -> None:
    """Append the measurement first, so that a result describes the server after an error too."""
    with context.acquire_server(prepared_case, directory) as server:
        if first_round_index is None:
            first_round_index = context.reserve_rounds(server, prepared_case)
        measurement = Measurement(
            server,
            prepared_case,
            directory,
            first_round_index=first_round_index,
            check_deadline=context.check_deadline,
        )
        state.measurements.append(measurement)
        measurement.run_warmup()
        measurement.collect_sample(prepared_case.case.recipe.benchmark.repeats)
        if checks_output:
            state.check_responses = send_check_requests(measurement, prepared_case)


def is_suspect(context: RunContext, state: CaseState) -> bool:
    if state.error or not isinstance(state.entry, Case):
        return False
    return evaluate_gate(build_result(state), state.entry, context.history).needs_more_samples


def confirm_suspects(context: RunContext, suspects: Sequence[CaseState]) -> None:
    """Add samples from new server starts, until the gate has decided on each of `suspects`."""
    groups = defaultdict(list)
    for state in suspects:
        sequence = _select_restart_sequence(context, state)
        # Unchanged sequences of one server are prefixes of each other, and share their restarts.
        groups[sequence[0].case.id, sequence is state.launch_sequence].append((state, sequence))
    for group in groups.values():
        while group := [(state, cases) for state, cases in group if is_suspect(context, state)]:
            states_by_index = {len(sequence) - 1: state for state, sequence in group}
            _repeat_launch(context, group[-1][1], states_by_index)


def _select_restart_sequence(context: RunContext, state: CaseState) -> Sequence[PreparedCase]:
    """Return the cases to send to a new server, so that the last is as warm as its baseline."""
    *earlier_cases, prepared_case = state.launch_sequence
    if isinstance(prepared_case, ManagedCase):
        is_warm = has_warm_baseline(build_result(state), prepared_case.case, context.history)
        if is_warm not in (None, bool(earlier_cases)):
            return [prepared_case] * (2 if is_warm else 1)
    return state.launch_sequence


def _repeat_launch(
    context: RunContext, sequence: Sequence[PreparedCase], suspects: Mapping[int, CaseState]
) -> None:
    """`suspects` are keyed by index in `sequence`. The other cases only warm the server."""
    case_ids = ", ".join(state.entry.id for state in suspects.values())
    logger.info("Measuring again to confirm a suspected regression: %s", case_ids)
    context.stop_launch_server(sequence[0])
    for index, prepared_case in enumerate(sequence):
        if (state := suspects.get(index)) is None:
            with TemporaryDirectory() as temporary:
                measure_sample(context, prepared_case, Path(temporary))
            continue
        name = f"confirmation-{len(state.measurements)}"
        directory = context.run.get_case_directory(state.entry.id) / name
        try:
            _collect_sample(context, prepared_case, directory, state)
        except RecipeBenchError as error:
            state.error = error
