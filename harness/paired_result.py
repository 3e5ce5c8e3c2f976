"""The progress of a paired comparison, and its result."""

import shutil
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from harness.correctness.comparison import NO_REFERENCE
from harness.correctness.references import set_output_source
from harness.devices.machine import Machine
from harness.errors import CaseSkippedError, DeadlineExceededError, RecipeBenchError
from harness.measurement.output_check import describe_weight_difference
from harness.result_builder import CaseState, build_result
from harness.results.gate import get_default_tolerance, select_decisive_findings
from harness.results.history import History
from harness.results.paired import (
    SamplePair,
    average_samples,
    decide_case_verdict,
    estimate_required_pairs,
    evaluate_pairs,
)
from harness.results.paired_messages import describe_paired_regression, describe_undecided_pairs
from harness.results.result import Outputs, PairedComparison, Result, VariantSamples
from harness.results.series import compute_digest
from harness.results.series_assignment import assign_series
from harness.spec.case import Case, Pairing

BASELINE, CANDIDATE = 0, 1
SIDE_NAMES = ("baseline", "candidate")
_REMEDY = "If it is intended, compare only the speed: set output_check.enabled=false."


@dataclass
class PairedState:
    case: Case
    """The candidate."""
    pairing: Pairing
    starts: list[CaseState]
    """The latest start of each side."""
    pairs: list[SamplePair] = field(default_factory=list)
    error: RecipeBenchError | None = None
    reported_side: int = CANDIDATE
    """The side that failed, or else the candidate."""
    directories: dict[int, Path] = field(default_factory=dict)
    """Of `starts`, by side."""
    reference: Outputs = field(default_factory=dict)
    """The outputs of the baseline's first start, or of a bisection's good end."""
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @classmethod
    def from_case(cls, case: Case, machine: Machine) -> Self:
        assert case.pairing
        starts = [CaseState(case.pairing.baseline, machine), CaseState(case, machine)]
        return cls(case, case.pairing, starts)

    @property
    def cases(self) -> tuple[Case, Case]:
        return self.pairing.baseline, self.case

    @property
    def needs_more_pairs(self) -> bool:
        gate, max_pair_count = self.case.recipe.gate, self.pairing.max_pair_count
        return (
            not self.error and evaluate_pairs(self.pairs, gate, max_pair_count).needs_more_samples
        )

    def record_start(self, side: int, start: CaseState, directory: Path) -> None:
        """The end of the time budget fails no side, and leaves its last complete start."""
        self.error = start.error
        if not isinstance(start.error, DeadlineExceededError):
            if not start.error:  # It stands if the time budget ends before the pair does.
                start.output_check = self.starts[side].output_check
            self.starts[side], self.directories[side] = start, directory
            self.reported_side = side if start.error else CANDIDATE

    def record_error(self, side: int, error: RecipeBenchError) -> None:
        """Record an error that precedes a start."""
        self.error, self.reported_side = error, side
        self.starts[side] = CaseState(self.cases[side], self.starts[side].machine, error=error)
        self.directories.pop(side, None)

    def complete_pair(self) -> None:
        """Add the latest starts to `pairs`, or set `error` if one of them has wrong output."""
        self._check_outputs()
        if not self.error:
            samples = (start.sample.metrics for start in self.starts if start.sample)
            self.pairs.append(SamplePair(*samples))

    def _check_outputs(self) -> None:
        skip_reason = describe_weight_difference(start.prepared_case for start in self.starts)
        for side, start in enumerate(self.starts):
            check = start.check_responses.evaluate_against(self.reference)
            if side == BASELINE and not (self.reference or skip_reason):
                self.reference = set_output_source(check.outputs, self.pairing.labels[side])
                skip_reason = "" if self.reference else f"baseline: {check.reason}"
            elif check.reason == NO_REFERENCE and skip_reason:
                check = check.replace(reason=skip_reason)
            start.record_output_check(check.replace(outputs={}), _REMEDY if check.outputs else "")
            if start.error:
                self.error, self.reported_side = start.error, side
                return

    def copy_reported_start(self, case_directory: Path) -> None:
        """Reports read the log and the request records from the case directory."""
        if (directory := self.directories.get(self.reported_side)) and directory.is_dir():
            shutil.copytree(directory, case_directory, dirs_exist_ok=True)


def build_paired_result(state: PairedState, *, is_strict: bool = False) -> Result:
    """Return the candidate's result, with the verdict of the pairs."""
    error = state.error
    if is_out_of_time := isinstance(error, DeadlineExceededError):
        error = None if state.pairs else DeadlineExceededError("No pair was complete: raise it.")
    sides = [_build_side_result(state, side, error) for side in (BASELINE, CANDIDATE)]
    baseline, candidate = sides
    result = candidate.replace(
        started=state.started,
        notes=(
            *candidate.notes,
            *(f"Baseline: {note}" for note in baseline.notes if note not in candidate.notes),
        ),
        comparison=_build_comparison(state, sides),
    )
    if error:
        failure = sides[state.reported_side]
        prefix = "" if isinstance(error, CaseSkippedError) else f"{_format_side(state)}: "
        changes = {name: getattr(failure, name) for name in ("status", "failed", "output_check")}
        result = result.replace(**changes, reason=prefix + failure.reason)
    if result.status != "skipped":
        # A separate series, so that a paired result is never a nightly series' latest result.
        result = assign_series(result, state.case, History())
        result = result.replace(series=compute_digest("paired", result.series))
    return result if error else _add_verdict(result, state, is_out_of_time, is_strict)


def _build_side_result(state: PairedState, side: int, error: RecipeBenchError | None) -> Result:
    """An invalid sample keeps its own metrics, which explain the reason."""
    start = replace(state.starts[side], error=error if side == state.reported_side else None)
    metrics = average_samples([pair[side] for pair in state.pairs])
    return build_result(start, None if start.error and start.sample else metrics)


def _format_side(state: PairedState) -> str:
    side = state.reported_side
    return f"{SIDE_NAMES[side].capitalize()} ({state.pairing.labels[side]})"


def _build_comparison(state: PairedState, sides: list[Result]) -> PairedComparison:
    baseline, candidate = (
        VariantSamples(
            label=state.pairing.labels[side],
            engine=result.engine,
            engine_info=result.engine_info,
            samples=tuple(pair[side] for pair in state.pairs),
        )
        for side, result in enumerate(sides)
    )
    return PairedComparison(baseline=baseline, candidate=candidate)


def _add_verdict(
    result: Result, state: PairedState, is_out_of_time: bool, is_strict: bool
) -> Result:
    assert result.comparison
    gate, pairs = state.case.recipe.gate, state.pairs
    findings = evaluate_pairs(pairs, gate, state.pairing.max_pair_count).findings
    decisive = select_decisive_findings(findings, gate)
    verdict = decide_case_verdict(findings, gate)
    undecided = [finding for finding in decisive if finding.verdict == "inconclusive"]
    counts = [estimate_required_pairs(gate, finding.metric, pairs) for finding in undecided]
    comparison = result.comparison.replace(
        tolerances={
            name: gate.tolerances.get(name) or get_default_tolerance(name)
            for name in (finding.metric for finding in findings)
        },
        required_pair_count=max(counts) if verdict == "inconclusive" else None,
    )
    # A finding's value omits outliers, and a report must show one value for a metric.
    metrics = result.metrics | {f.metric: f.value for f in findings if f.value is not None}
    result = result.replace(
        verdict=verdict, findings=findings, metrics=metrics, comparison=comparison
    )
    if verdict == "regressed":
        return result.mark_failed(describe_paired_regression(result, state.case))
    if verdict == "not_compared":
        return result.mark_failed("Not compared: a side measured none of gate.metrics.")
    if not undecided:
        return result
    message = describe_undecided_pairs(undecided, len(pairs), max(counts), is_out_of_time)
    if is_strict:
        return result.mark_failed(f"{message} Strict mode fails an undecided case.")
    return result.replace(notes=(*result.notes, message))
