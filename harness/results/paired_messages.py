"""Format the findings of a paired comparison as messages."""

from collections.abc import Sequence

from harness.results.attribution import describe_causes
from harness.results.gate import CostScale
from harness.results.messages import format_finding
from harness.results.metrics import get_metric_definition
from harness.results.paired import SamplePair, judge_pairs
from harness.results.result import Finding, Result
from harness.spec.benchmark import MAX_PAIRS
from harness.spec.case import Case
from harness.spec.recipe import GateConfig


def describe_paired_regression(result: Result, case: Case) -> str:
    assert result.comparison
    assert case.pairing
    before, after = result.comparison.baseline.samples, result.comparison.candidate.samples
    regressions = (finding for finding in result.findings if finding.verdict == "regressed")
    lines = [f"{format_paired_finding(finding, len(after))}." for finding in regressions]
    lines += describe_causes(before, after, is_paired=True)
    lines.append(f"Reproduce: {result.reproduce}")
    if case.pairing.has_profiler:
        lines.append(f"Profile: recipebench profile {case.pairing.arguments}")
    return "\n".join(lines)


def describe_undecided_pairs(
    findings: Sequence[Finding], pair_count: int, required_count: int, is_out_of_time: bool
) -> str:
    titles = ", ".join(get_metric_definition(finding.metric).title for finding in findings)
    limit = "time budget" if is_out_of_time else "maximum number of pairs"
    remedy = f"Raise the {limit}"
    if required_count > MAX_PAIRS:
        remedy = "The change is close to the tolerance, or the noise is high. Send more requests"
    return (
        f"Undecided after {pair_count} of about {required_count:,} pairs that it would take: "
        f"{titles}. {remedy}."
    )


def describe_pair(pair: SamplePair, gate: GateConfig) -> str:
    findings = (judge_pairs(CostScale.from_metric(metric), [pair]) for metric in gate.metrics)
    return ", ".join(
        f"{get_metric_definition(finding.metric).title} {finding.change:+.1%}"
        for finding in findings
        if finding.change is not None
    )


def format_paired_finding(finding: Finding, pair_count: int) -> str:
    assert finding.interval
    low, high = finding.interval
    return f"{format_finding(finding)} (95% interval {low:+.1%} to {high:+.1%}, {pair_count} pairs)"
