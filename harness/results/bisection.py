"""Turn a bisection's measured pairs into its next decision."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from harness.results.gate import CostScale
from harness.results.paired import SamplePair, compute_differences, evaluate_pairs
from harness.results.posterior import (
    BisectionDecision,
    Observation,
    RevisionRange,
    evaluate_observations,
)
from harness.results.result import Finding
from harness.spec.recipe import GateConfig

MAX_END_PAIRS = 24
"""For the comparison of the two ends, without which there is no search."""


class Probe(NamedTuple):
    """One pair, in which `revisions.low` is the baseline."""

    revisions: RevisionRange
    pair: SamplePair


def select_bisected_metric(end_pairs: Sequence[SamplePair], gate: GateConfig) -> CostScale:
    """Return the regressed metric with the best ratio of change to noise."""

    def compute_relative_noise(finding: Finding) -> float:
        return (finding.noise or 0) / abs(math.log1p(finding.change or 0))

    findings = evaluate_pairs(end_pairs, gate, MAX_END_PAIRS).findings
    regressions = (finding for finding in findings if finding.verdict == "regressed")
    metric = min(regressions, key=compute_relative_noise).metric
    return CostScale.from_gate(gate, metric)


def evaluate_probes(
    probes: Sequence[Probe], scale: CostScale, revision_count: int, skipped: Collection[int]
) -> BisectionDecision:
    """`probes` include the pairs of the two ends."""
    observations = [
        Observation(revisions, difference)
        for revisions, pair in probes
        for difference in compute_differences(scale, [pair])
    ]
    return evaluate_observations(observations, revision_count, skipped, scale.tolerance)
