import json

import pytest
from nightly import NightlyProject, make_case, make_metrics


@pytest.fixture
def nightly(tmp_path):
    return NightlyProject(tmp_path)


def parse_throughput_difference(completed):
    return json.loads(completed.out)[0]["differences"][0]


def test_the_interval_comes_from_history_and_a_regression_fails(cli, nightly):
    nightly.run_series(7)
    nightly.run_case(0.9)
    completed = cli("compare", "night-0", "reports/night-7", "--json")
    difference = parse_throughput_difference(completed)
    assert (completed.code, difference["verdict"], difference["basis"]) == (
        1,
        "regressed",
        "history",
    )
    assert -0.13 < difference["low"] < difference["change"] == pytest.approx(-0.1)
    assert difference["change"] < difference["high"] < -0.07
    assert cli("compare", "night-7", "night-0").out.endswith("1 improved\n")
    assert cli("compare", "night-0", "night-1").out.endswith("1 unchanged\n")


def test_repeats_give_welchs_interval(cli, nightly):
    from numpy import exp, log
    from scipy.stats import ttest_ind

    speeds = (0.99, 1, 1.01), (0.88, 0.9, 0.91, 0.92)
    for round_speeds in speeds:
        nightly.run_case(
            metrics=make_metrics(exp(log(round_speeds).mean())),
            rounds=tuple(map(make_metrics, round_speeds)),
        )
    difference = parse_throughput_difference(cli("compare", "night-0", "night-1", "--json"))
    expected = ttest_ind(log(speeds[1]), log(speeds[0]), equal_var=False).confidence_interval()
    assert difference["basis"] == "repeats"
    assert [difference["low"], difference["high"]] == pytest.approx(exp(expected) - 1)


def test_two_single_runs_use_assumed_noise_and_detect_only_a_large_change(cli, nightly):
    for speed in (1, 0.9, 0.5):
        nightly.run_case(speed)
    small_change = cli("compare", "night-0", "night-1")
    assert (small_change.code, "1 inconclusive" in small_change.out) == (0, True)
    assert "the noise is assumed" in small_change.out
    assert cli("compare", "night-0", "night-2").code == 1


def test_a_case_is_matched_by_workload_across_ids_and_engines(cli, nightly):
    nightly.run_case()
    nightly.run_case(2, make_case("other", engine="sglang"))
    assert (
        parse_throughput_difference(cli("compare", "night-0", "night-1", "--json"))["verdict"]
        == "improved"
    )


@pytest.mark.parametrize(
    ("second_options", "reason"),
    [
        ({"device": "NVIDIA H200"}, "NVIDIA H100 against NVIDIA H200"),
        ({"case": make_case(isl=64)}, "the workload differs"),
        ({"case": make_case("other", isl=64)}, "only in the first run"),
        ({"status": "invalid"}, "invalid in the second run"),
    ],
)
def test_no_comparable_case_fails_with_the_reason(cli, nightly, second_options, reason):
    nightly.run_case()
    nightly.run_case(**second_options)
    completed = cli("compare", "night-0", "night-1")
    assert (completed.code, reason in completed.out) == (1, True)


def test_an_unknown_run_is_reported(cli):
    completed = cli("compare", "monday", "tuesday")
    assert (completed.code, "No run in monday" in completed.err) == (2, True)


def test_a_run_is_not_compared_with_itself(cli, nightly):
    nightly.run_case()
    completed = cli("compare", "night-0", "latest")
    assert (completed.code, "the same run" in completed.err) == (2, True)


def test_a_case_that_the_second_run_skipped_fails(cli, nightly):
    result = nightly.run_case()
    nightly.run_case()
    for run, status in zip(nightly.runs, ("ok", "skipped"), strict=True):
        run.save_result(result.replace(case="other", status=status))
    assert cli("compare", "night-0", "night-1").code == 1
