"""Measure pairs of revisions until the first slow one is confirmed."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import (
    DeadlineExceededError,
    DeviceError,
    EngineError,
    InvalidMeasurementError,
    RecipeBenchError,
)
from harness.orchestration.bisection.builds import RevisionBuilder
from harness.orchestration.bisection.revisions import Revision
from harness.orchestration.bisection.state import SearchState, save_state
from harness.paired_result import BASELINE, CANDIDATE, SIDE_NAMES, PairedState, build_paired_result
from harness.paired_sampling import order_sides
from harness.result_builder import CaseState, build_result
from harness.results.bisection import MAX_END_PAIRS, Probe, evaluate_probes, select_bisected_metric
from harness.results.gate import CostScale
from harness.results.paired import evaluate_pairs
from harness.results.paired_messages import describe_pair
from harness.results.posterior import BisectionDecision, RevisionRange
from harness.run_context import RunContext
from harness.sampling import measure_sample
from harness.spec.case import Case, Pairing

logger = logging.getLogger(__name__)


@dataclass
class RevisionSearch:
    context: RunContext
    case: Case
    revisions: Sequence[Revision]
    builder: RevisionBuilder
    state: SearchState

    def run_search(self, max_start_count: int) -> None:
        """Return when finished, after `max_start_count` more starts, or at the deadline."""
        context, start_limit = self.context, self.state.start_count + max_start_count
        save_state(context.run, self.state)
        with suppress(DeadlineExceededError), context.hold_devices(self.case.recipe.num_gpus):
            while (pair := self.select_next_pair()) and self.state.start_count + 2 <= start_limit:
                self._measure_revisions(pair)
                save_state(context.run, self.state)

    def select_next_pair(self) -> RevisionRange | None:
        if self._needs_end_pairs:
            return RevisionRange(0, len(self.revisions) - 1)
        return self.evaluate_state()[1].next_pair if self.has_slow_end else None

    @property
    def has_slow_end(self) -> bool:
        ends = self.state.ends
        return bool(ends and ends.verdict == "regressed" and not self._needs_end_pairs)

    def evaluate_state(self) -> tuple[CostScale, BisectionDecision]:
        """Requires `has_slow_end`."""
        state, revision_count = self.state, len(self.revisions)
        scale = select_bisected_metric(state.end_pairs, self.case.recipe.gate)
        return scale, evaluate_probes(state.probes, scale, revision_count, state.skip_reasons)

    @property
    def _needs_end_pairs(self) -> bool:
        if self.state.ends and self.state.ends.status != "ok":
            return False
        decision = evaluate_pairs(self.state.end_pairs, self.case.recipe.gate, MAX_END_PAIRS)
        return decision.needs_more_samples

    def _measure_revisions(self, indices: RevisionRange) -> None:
        is_end_pair, paired = self._needs_end_pairs, self._create_paired_state(indices)
        paired.pairs = self.state.end_pairs if is_end_pair else []
        paired.reference = self.state.reference
        self._measure_pair(paired, indices)
        if isinstance(paired.error, DeadlineExceededError | DeviceError):
            raise paired.error
        if is_end_pair:
            paired.copy_reported_start(self.context.run.get_case_directory(self.case.id))
            self.state = self.state.replace(
                ends=build_paired_result(paired), reference=paired.reference
            )
        if not paired.error:
            probe = Probe(indices, paired.pairs[-1])
            self.state = self.state.replace(probes=(*self.state.probes, probe))
            summary = describe_pair(probe.pair, self.case.recipe.gate)
            logger.info("%s against %s: %s", *reversed(paired.pairing.labels), summary)
        elif not is_end_pair:
            self._skip_revision(indices[paired.reported_side], paired)

    def _skip_revision(self, index: int, paired: PairedState) -> None:
        reason = build_result(paired.starts[paired.reported_side]).reason
        label = self.revisions[index].short_id
        if index in (0, len(self.revisions) - 1):
            raise EngineError(f"{label} worked before, and cannot be skipped. {reason}")
        logger.warning("Skipping %s: %s", label, reason.partition("\n")[0])
        self.state = self.state.replace(skip_reasons=self.state.skip_reasons | {index: reason})

    def _create_paired_state(self, indices: RevisionRange) -> PairedState:
        low, high = (self.revisions[index] for index in indices)
        baseline = replace(self.case, build=self.builder.get_build(low))
        pairing = Pairing(baseline, (low.short_id, high.short_id), MAX_END_PAIRS)
        candidate = replace(self.case, build=self.builder.get_build(high), pairing=pairing)
        return PairedState.from_case(candidate, self.context.machine)

    def _measure_pair(self, paired: PairedState, indices: RevisionRange) -> None:
        pair_index = len(self.state.probes)
        directory = self.context.run.get_case_directory(self.case.id) / f"pair-{pair_index + 1}"
        try:
            # A build between the two starts would separate them in time.
            for side in () if self.builder.config.has_shared_install else (CANDIDATE, BASELINE):
                self.builder.install_revision(self.revisions[indices[side]])
            for side in order_sides((BASELINE, CANDIDATE), pair_index):
                self.builder.install_revision(self.revisions[indices[side]])
                case, side_directory = paired.cases[side], directory / SIDE_NAMES[side]
                paired.record_start(side, self._measure_start(case, side_directory), side_directory)
                if paired.error:
                    return
        except RecipeBenchError as error:
            paired.record_error(side, error)
        else:
            paired.complete_pair()

    def _measure_start(self, case: Case, directory: Path) -> CaseState:
        """Retry once if a server started and its sample failed, because that may be transient."""
        prepared_case = self.context.prepare_case(case)
        for _ in range(2):
            self.state = self.state.replace(start_count=self.state.start_count + 1)
            start = measure_sample(self.context, prepared_case, directory, checks_output=True)
            self.context.stop_unneeded_servers()
            has_failed = isinstance(start.error, EngineError | InvalidMeasurementError)
            if not (has_failed and start.measurements):
                break
        return start
