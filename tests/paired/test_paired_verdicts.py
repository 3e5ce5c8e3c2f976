"""The stopping rule and the verdicts of a paired comparison."""

import math

import pytest
from scipy import stats

from harness.results.gate import CostScale
from harness.results.paired import (
    PairedEstimate,
    SamplePair,
    average_samples,
    decide_case_verdict,
    estimate_required_pairs,
    evaluate_pairs,
    judge_pairs,
)
from harness.spec.recipe import GateConfig

TPOT_GATE = GateConfig(metrics=("tpot_ms_p50",))


def make_pairs(*ratios, metric="tpot_ms_p50"):
    return [SamplePair({metric: 10.0}, {metric: 10 * ratio}) for ratio in ratios]


@pytest.mark.parametrize(
    ("ratios", "expected_verdict", "needs_more"),
    [
        ((1.2, 1.21, 1.2), "regressed", False),
        ((0.8, 0.801, 0.8), "improved", False),
        ((1.0, 1.01, 0.99), "unchanged", False),
        ((1.03, 1.031, 1.03), "unchanged", False),  # Significant, but within the tolerance.
        ((1.2, 1.0, 1.4), "inconclusive", True),  # Past the tolerance, but not significant.
        ((1.2, 1.2), "inconclusive", True),
        ((1.2,) * 5, "regressed", True),  # No test is planned at five pairs.
        ((1.3, 0.8) * 6, "inconclusive", False),
        ((1.1, 1.11, 1.09, 0.7, 1.1, 1.11, 1.09, 1.1), "regressed", False),  # One slow start.
    ],
)
def test_verdict_and_stopping(ratios, expected_verdict, needs_more):
    decision = evaluate_pairs(make_pairs(*ratios), TPOT_GATE, max_pair_count=12)
    assert (decision.findings[0].verdict, decision.needs_more_samples) == (
        expected_verdict,
        needs_more,
    )


def test_interval_equals_scipys_t_interval():
    ratios = (1.08, 1.13, 1.1, 1.07)
    finding = judge_pairs(CostScale.from_metric("tpot_ms_p50"), make_pairs(*ratios))
    expected = stats.ttest_1samp([math.log(ratio) for ratio in ratios], 0).confidence_interval()
    assert finding.interval == pytest.approx([math.expm1(bound) for bound in expected])
    assert finding.value == pytest.approx(10 * stats.gmean(ratios))


def test_trimmed_mean_equals_scipys():
    values = [0.1, 0.5, 0.2, 9.0, 0.3, -4.0, 0.25, 0.35]
    assert PairedEstimate.from_differences(values).mean == pytest.approx(
        stats.trim_mean(values, 1 / 8)
    )


def test_lower_throughput_regresses_and_keeps_its_interval_ordered():
    pairs = make_pairs(0.8, 0.801, 0.802, metric="output_tok_s")
    finding = judge_pairs(CostScale.from_metric("output_tok_s"), pairs)
    assert finding.verdict == "regressed"
    assert finding.interval[0] < finding.change < finding.interval[1] < 0


def test_goodput_that_drops_to_zero_regresses():
    pairs = make_pairs(0, 0, 0, metric="goodput_request_s")
    assert judge_pairs(CostScale.from_metric("goodput_request_s"), pairs).verdict == "regressed"


def test_configured_tolerance_applies():
    gate = GateConfig(metrics=("tpot_ms_p50",), tolerances={"tpot_ms_p50": 0.3})
    assert evaluate_pairs(make_pairs(1.2, 1.2, 1.21), gate, 12).findings[0].verdict == "unchanged"


def test_improved_metric_does_not_outweigh_one_that_appears_worse():
    gate = GateConfig(metrics=("tpot_ms_p50", "ttft_ms_p50"))
    baseline = {"tpot_ms_p50": 10, "ttft_ms_p50": 10}
    pairs = [SamplePair(baseline, {"tpot_ms_p50": 5, "ttft_ms_p50": ttft}) for ttft in (9, 20, 14)]
    decision = evaluate_pairs(pairs, gate, 12)
    assert decision.needs_more_samples
    assert decide_case_verdict(decision.findings, gate) == "inconclusive"
    lenient_gate = GateConfig(metrics=gate.metrics, tolerances={"ttft_ms_p50": 0.5})
    assert decide_case_verdict(decision.findings, lenient_gate) == "improved"


@pytest.mark.parametrize(("tpot", "expected_verdict"), [(10, "inconclusive"), (20, "regressed")])
def test_interval_decides_a_metric_once_another_has_regressed(tpot, expected_verdict):
    gate = GateConfig(metrics=("tpot_ms_p50", "ttft_ms_p50"))
    baseline = {"tpot_ms_p50": 10, "ttft_ms_p50": 10}
    pairs = [
        SamplePair(baseline, {"tpot_ms_p50": tpot, "ttft_ms_p50": ttft}) for ttft in (13, 14, 15)
    ]
    assert evaluate_pairs(pairs, gate, 12).findings[1].verdict == expected_verdict


def test_required_pairs_decide_the_same_differences():
    ratios = (1.02, 1.18)
    count = estimate_required_pairs(TPOT_GATE, "tpot_ms_p50", make_pairs(*ratios * 3))
    verdicts = [
        evaluate_pairs(make_pairs(*ratios * repeat_count), TPOT_GATE, 96).findings[0].verdict
        for repeat_count in (count // 4, count + 1)
    ]
    assert verdicts == ["inconclusive", "regressed"]


def test_average_keeps_counts_exact_and_absent_metrics_absent():
    samples = [{"requests_ok": 128, "a": 1.0, "b": 0.0}, {"requests_ok": 128, "a": 4.0, "b": 3.0}]
    assert average_samples(samples) == {"requests_ok": 128, "a": pytest.approx(2), "b": 1.5}
