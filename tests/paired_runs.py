"""Synthetic results of `ab` and `bisect`, for the report tests."""

from functools import cache

from stored_runs import DEFAULT_METRICS, make_result

from harness.results.gate import combine_verdicts, get_default_tolerance
from harness.results.paired import SamplePair, evaluate_pairs
from harness.results.result import (
    Bisection,
    Finding,
    PairedComparison,
    RevisionSummary,
    VariantSamples,
)
from harness.spec.recipe import GateConfig

GATE = GateConfig(metrics=("output_tok_s", "tpot_ms_p50"))
TPOT_RATIOS = {
    "regressed": (1.19, 1.21, 1.2, 1.2),
    "improved": (0.79, 0.81, 0.8, 0.8),
    "inconclusive": (0.9, 1.2, 1.0, 1.1),
    "unchanged": (0.99, 1.01, 1.0, 1.0),
    "error": (),
}
COMMITS = [digit * 40 for digit in "0123456789"]


@cache
def _build_template(kind):
    """The baseline's TPOT drifts from 10 ms by 1 ms for each pair."""
    pairs = [
        SamplePair(*(DEFAULT_METRICS | {"tpot_ms_p50": tpot * factor} for factor in (1, ratio)))
        for tpot, ratio in enumerate(TPOT_RATIOS[kind], 10)
    ]
    findings = evaluate_pairs(pairs, GATE, len(pairs)).findings if pairs else ()
    comparison = PairedComparison(
        baseline=VariantSamples(label="old/vllm", samples=[pair.baseline for pair in pairs]),
        candidate=VariantSamples(label="new/vllm", samples=[pair.candidate for pair in pairs]),
        tolerances={name: get_default_tolerance(name) for name in GATE.metrics},
        required_pair_count=30 if kind == "inconclusive" else None,
    )
    return make_result(status="ok" if pairs else "error").replace(
        verdict=combine_verdicts(finding.verdict for finding in findings),
        failed=kind in ("regressed", "error"),
        reason={"regressed": "Phase: decode.", "error": "Candidate: exited."}.get(kind, ""),
        findings=findings,
        comparison=comparison,
        experiment=True,
    )


def make_paired_result(kind, case="chat", label=None, **fields):
    """`kind` is a key of `TPOT_RATIOS`, and `label` replaces the candidate's."""
    result = _build_template(kind)
    if label:
        candidate = result.comparison.candidate.replace(label=label)
        result = result.replace(comparison=result.comparison.replace(candidate=candidate))
    return result.replace(case=case, **fields)


def make_bisection(subject="Add a copy", **fields):
    """Commit 6 of 10 is the first slow one, and commit 3 does not build."""
    revisions = {
        0: {},
        3: {"skip_reason": f"The build failed.\n{subject}"},
        5: {"changes": (0.01, -0.01, 0.0)},
        6: {"changes": (0.19, 0.21), "probability": 0.98, "subject": subject},
        9: {"changes": (0.19, 0.21, 0.2, 0.2)},
    }
    finding = Finding(metric="tpot_ms_p50", verdict="regressed", change=0.2, interval=(0.18, 0.22))
    bisection = Bisection(
        metric="tpot_ms_p50",
        revision_count=10,
        start_count=18,
        first_bad=COMMITS[6],
        probability=0.98,
        remaining_range=[COMMITS[6]],
        parent_finding=finding,
        revisions=[
            RevisionSummary(revision=COMMITS[position], position=position, **values)
            for position, values in revisions.items()
        ],
    )
    return bisection.replace(**fields)
