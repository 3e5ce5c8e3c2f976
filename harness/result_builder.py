"""Build a case's result from whatever was known when the case ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from harness.correctness.messages import describe_mismatch
from harness.devices.machine import Machine
from harness.engines.commits import resolve_engine_commit
from harness.errors import CaseSkippedError, InvalidMeasurementError, RecipeBenchError
from harness.measurement.measurement import Measurement, Sample
from harness.measurement.output_check import CheckResponses
from harness.measurement.validation import describe_slo_violation
from harness.preparation import ManagedCase, PreparedCase, collect_notes
from harness.redaction.text import Redactor
from harness.redaction.values import redact_recipe
from harness.results.result import EngineInfo, MetricValues, OutputCheck, Result, Status
from harness.results.series import compute_setup_key, parse_hostname
from harness.spec.case import Case, ListEntry


@dataclass
class CaseState:
    """The progress of a case. A field stays None if the case ends before that stage."""

    entry: ListEntry
    machine: Machine
    has_neighbours: bool = False
    """Whether the run may place other cases on the same node."""
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    prepared_case: PreparedCase | None = None
    measurements: list[Measurement] = field(default_factory=list)
    """The first, then one for each confirmation."""
    launch_sequence: Sequence[PreparedCase] = ()
    """The cases that the first server had measured, in order, ending with this one."""
    check_responses: CheckResponses = field(default_factory=CheckResponses)
    output_check: OutputCheck = field(default_factory=OutputCheck)
    error: RecipeBenchError | None = None

    def record_output_check(self, check: OutputCheck, remedy: str = "") -> None:
        self.output_check = check
        if check.status == "mismatch":
            self.error = InvalidMeasurementError(describe_mismatch(check, remedy))

    @property
    def sample(self) -> Sample | None:
        """The first sample, which may be invalid."""
        return self.measurements[0].sample if self.measurements else None


def build_result(state: CaseState, metrics: MetricValues | None = None) -> Result:
    """Return the result without series keys or verdict. `metrics` replace the sample's."""
    entry, error, status = state.entry, state.error, _get_status(state.error)
    result = Result(
        case=entry.id,
        engine="",
        device=state.machine.describe_hardware(),
        status=status,
        failed=status in ("invalid", "error"),
        started=state.started,
        machine=state.machine,
        output_check=state.output_check,
    )
    if not isinstance(entry, Case):
        return result.replace(reason=Redactor().redact(str(error)), waived=entry.is_waived)
    result = _add_measurement(_add_setup(result, entry, state.prepared_case), state)
    if metrics:
        result = result.replace(metrics=_convert_to_floats(metrics), rounds=())
    if error:
        result = result.replace(reason=entry.add_source_location(error))
    elif slo_violation := describe_slo_violation(result.metrics, entry.recipe):
        result = result.replace(failed=True, reason=slo_violation)
    redact = entry.recipe.build_redactor().redact
    notes = tuple(dict.fromkeys(map(redact, result.notes)))
    return result.replace(reason=redact(result.reason), notes=notes)


def _get_status(error: RecipeBenchError | None) -> Status:
    if isinstance(error, CaseSkippedError):
        return "skipped"
    return "invalid" if isinstance(error, InvalidMeasurementError) else "error" if error else "ok"


def _add_setup(result: Result, case: Case, prepared_case: PreparedCase | None) -> Result:
    recipe = case.recipe
    device = result.machine.describe_hardware(recipe.num_gpus)
    if case.url:  # An external server's hardware is unknown, and its port may change between runs.
        device = recipe.scenario.gpu or f"server at {parse_hostname(case.url) or 'no address'}"
    return result.replace(
        engine=recipe.engine,
        device=device,
        recipe=redact_recipe(recipe.dump_resolved()),
        setup=compute_setup_key(recipe),
        reproduce=case.reproduce_command,
        plan=prepared_case.plan.to_dict() if isinstance(prepared_case, ManagedCase) else {},
    )


def _add_measurement(result: Result, state: CaseState) -> Result:
    prepared_case, measurement = state.prepared_case, next(iter(state.measurements), None)
    if prepared_case is None:
        return result
    notes = collect_notes(prepared_case, measurement.server if measurement else None)
    if measurement is None:
        return result.replace(notes=notes)
    server, reported = measurement.server, measurement.server.reported_config
    info = EngineInfo(
        version=reported.version,
        commit=resolve_engine_commit(
            reported.version, reported.commit, is_configured_build=not prepared_case.case.build
        ),
        command=server.command,
        facts={**reported.properties},
    )
    result = result.replace(engine=server.adapter.name, engine_info=info, notes=notes)
    result = result.replace(prompt_seed=prepared_case.workload.prompt_seed)
    if not (sample := state.sample) or result.status == "skipped":
        return result
    confirmations = [other.sample.metrics for other in state.measurements[1:] if other.sample]
    return result.replace(
        metrics=_convert_to_floats(sample.metrics),
        rounds=tuple(map(_convert_to_floats, (*sample.round_metrics, *confirmations))),
        notes=(*notes, *prepared_case.workload.notes, *sample.notes),
        shared_node=state.has_neighbours or sample.is_node_shared,
    )


def _convert_to_floats(metrics: MetricValues) -> MetricValues:
    """`Result.replace` does not validate, so counts would be exported as integers."""
    return {name: float(value) for name, value in metrics.items()}
