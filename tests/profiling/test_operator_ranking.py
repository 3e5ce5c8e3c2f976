"""The comparison of two sides' summaries, and its report."""

import json

import numpy as np
import pytest

from harness.profiling.ranking import compare_profiles
from harness.profiling.report import SideProfile, build_profile_report
from harness.profiling.trace import OperatorKey, OperatorUsage, TraceSummary

STEP_COUNT = 10
USAGE = {"mm": (60, 20)} | {f"small_{index}": (2, 4) for index in range(10)}


def make_summary(changes=(), factor=1.0, idle_ms=20, kind="operator"):
    """`changes` has milliseconds and calls per step by name. A step takes 100 ms without them."""
    operators = {
        OperatorKey(name, kind): OperatorUsage(ms * factor * STEP_COUNT, calls * STEP_COUNT)
        for name, (ms, calls) in (USAGE | dict(changes)).items()
    }
    return TraceSummary(STEP_COUNT, 9, 100 * STEP_COUNT, idle_ms * STEP_COUNT, operators)


def test_a_slower_host_is_not_a_change():
    candidate = make_summary({"sort": (5, 1)}, factor=1.44, idle_ms=28.8)
    comparison = compare_profiles([make_summary({"topk": (3, 1)})], [candidate])
    first, *common, last = comparison.operators
    assert (first.name, first.status, first.baseline_ms) == ("sort", "new", None)
    assert (last.name, last.status, last.candidate_ms) == ("topk", "removed", None)
    assert (first.candidate_ms, first.candidate_calls) == pytest.approx((7.2, 1))
    assert [change.change_ms for change in (*common, comparison.idle)] == pytest.approx([0] * 12)
    assert comparison.host_time_ratio == pytest.approx(1.44)


def test_a_slower_dominant_operator_is_not_taken_for_a_slower_host():
    comparison = compare_profiles([make_summary()] * 2, [make_summary({"mm": (72, 20)})] * 2)
    assert (comparison.operators[0].name, comparison.operators[0].change_ms) == ("mm", 12)


def test_kernel_times_are_not_scaled():
    sides = [[make_summary(factor=factor, kind="kernel")] for factor in (1, 1.5)]
    assert compare_profiles(*sides).operators[0].change_ms == 30


@pytest.mark.parametrize(("name", "usage"), [("sort", (10, 1)), ("mm", (70, 23))])
def test_ten_percent_of_a_step_ranks_first_despite_drift(name, usage):
    rng = np.random.default_rng(0)

    def make_starts(changes):
        starts = [USAGE | changes for _ in range(3)]
        starts = [{n: (ms * rng.normal(1, 0.05), c) for n, (ms, c) in s.items()} for s in starts]
        return [make_summary(start, factor=rng.uniform(0.8, 1.2)) for start in starts]

    comparisons = [compare_profiles(make_starts({}), make_starts({name: usage})) for _ in range(25)]
    assert sum(comparison.operators[0].name == name for comparison in comparisons) >= 24


def test_the_report_ranks_idle_time_and_escapes_names():
    candidate = make_summary({"void sort<a|b>": (1, 1)}, idle_ms=50)
    sides = [SideProfile("baseline", "a", 2, [make_summary()])]
    sides.append(SideProfile("candidate", "b", 2, [candidate]))
    report = build_profile_report("case", sides, expects_kernels=True)
    data = json.loads(report.render_json())
    assert (data["operators"][0]["name"], data["idle"]["change_ms"]) == ("void sort<a|b>", 30)
    assert [row["Name"] for row in report.build_rows(1)] == ["(idle)", "void sort<a|b>"]
    markdown = report.render_markdown()
    assert r"| void sort&lt;a\|b> | new operator |  | 1.00 | +1.000 |" in markdown
    assert "Idle time increased more than any operator" in markdown
    assert "no GPU kernels" in markdown
