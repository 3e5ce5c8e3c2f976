"""The stopping rule, with one sample per server start."""

import pytest
from nightly import NOISE_FACTORS

from harness.results.confirmation import MetricHistory, evaluate_samples

THROUGHPUT = "output_tok_s"
STABLE_HISTORY = [100 * factor for factor in NOISE_FACTORS * 2][:12]
NOISY_HISTORY = [100, 75, 125, 90, 115, 80, 105, 95, 130, 85]


def run_gate(values, *samples, metric=THROUGHPUT, **fields):
    """Return the finding and the restart count. The last of `samples` repeats."""
    histories, taken = [MetricHistory(metric, values, **fields)], [{metric: samples[0]}]
    while (decision := evaluate_samples(histories, taken)).needs_more_samples:
        taken.append({metric: samples[min(len(taken), len(samples) - 1)]})
    return decision.findings[0], len(taken) - 1


def get_outcome(values, *samples, **fields):
    finding, restart_count = run_gate(values, *samples, **fields)
    return finding.verdict, restart_count


def count_runs_until_failure(values, sample):
    verdicts = (get_outcome([*values, *[sample] * count], sample)[0] for count in range(20))
    return next(count for count, verdict in enumerate(verdicts, 1) if verdict == "regressed")


@pytest.mark.parametrize(
    ("samples", "expected_outcome"),
    [
        ([99], ("unchanged", 0)),
        ([130], ("improved", 0)),
        ([93, 100], ("unchanged", 1)),
        ([77, 100], ("inconclusive", 1)),
        ([77, 77, 100], ("inconclusive", 2)),
        ([80], ("regressed", 2)),
        ([0], ("regressed", 2)),
    ],
)
def test_only_a_suspected_regression_restarts_the_server(samples, expected_outcome):
    assert get_outcome(STABLE_HISTORY, *samples) == expected_outcome


@pytest.mark.parametrize("values", [STABLE_HISTORY, NOISY_HISTORY, [100, 50, 100, 101]])
@pytest.mark.parametrize("run_count", [1, 2, 3, 4, 5, 6, 10])
def test_a_confirmed_2x_slowdown_fails_from_the_second_run(values, run_count):
    finding, restart_count = run_gate(values[:run_count], 50)
    assert (finding.verdict, restart_count) == ("regressed", 2)
    assert finding.threshold < -finding.change


def test_a_short_series_passes_a_smaller_or_unconfirmed_slowdown():
    assert get_outcome([100], 65) == ("inconclusive", 0)
    assert get_outcome([100], 50, 90) == ("inconclusive", 1)
    assert get_outcome([100], 50, tolerance=0.6) == ("inconclusive", 0)


@pytest.mark.parametrize(
    ("sample", "verdict"),
    [(33, "regressed"), (50, "regressed"), *((value, "inconclusive") for value in (70, 100, 200))],
)
def test_a_related_series_detects_only_a_large_slowdown(sample, verdict):
    assert get_outcome(STABLE_HISTORY, sample, is_approximate=True)[0] == verdict


@pytest.mark.parametrize("values", [STABLE_HISTORY, [100]])
@pytest.mark.parametrize(
    ("samples", "is_failed", "expected_restart_count"),
    [([50], True, 1), ([100, 50], True, 2), ([100], False, 1), ([50, 100], False, 2)],
)
def test_a_majority_of_starts_decides_an_open_regression(
    values, samples, is_failed, expected_restart_count
):
    regression, _ = run_gate(values, 50)
    verdict, restart_count = get_outcome(values, *samples, open_regression=regression)
    assert (verdict == "regressed", restart_count) == (is_failed, expected_restart_count)


def test_a_metric_that_only_the_first_sample_has_can_regress_and_recover():
    def evaluate_first_sample(value, regression=None):
        history = MetricHistory("startup_s", STABLE_HISTORY, open_regression=regression)
        return evaluate_samples([history], [{"startup_s": value}, {}, {}]).findings[0]

    regression = evaluate_first_sample(200)
    assert regression.verdict == "regressed"
    assert evaluate_first_sample(100, regression).verdict == "unchanged"


def test_slow_runs_that_passed_do_not_become_the_baseline():
    finding, _ = run_gate([*STABLE_HISTORY, *[80] * 8], 80)
    assert (finding.verdict, finding.drift) == ("regressed", True)
    assert finding.baseline == pytest.approx(100, rel=0.01)


def test_each_similar_outlier_in_the_history_delays_a_failure_by_one_run():
    assert count_runs_until_failure([*STABLE_HISTORY, 70, 100], 75) == 2
    assert count_runs_until_failure([*STABLE_HISTORY, 70, *STABLE_HISTORY, 70, 100, 100], 75) == 3
    assert count_runs_until_failure([*STABLE_HISTORY, 70, 100], 50) == 1


def test_an_improvement_is_enforced_after_three_runs():
    assert get_outcome([*STABLE_HISTORY, 150, 150], 100) == ("inconclusive", 0)
    assert get_outcome([*STABLE_HISTORY, 150, 150, 150], 100) == ("regressed", 2)


def test_a_tail_percentile_needs_a_larger_change():
    assert get_outcome(STABLE_HISTORY, 900, metric="ttft_ms_p99")[0] == "regressed"
    assert get_outcome(STABLE_HISTORY, 125, metric="ttft_ms_p99")[0] == "regressed"
    assert get_outcome([100], 900, metric="ttft_ms_p99")[0] == "regressed"
    assert get_outcome([100], 200, metric="ttft_ms_p99") == ("inconclusive", 0)


def test_a_first_token_time_that_varies_widely_needs_a_larger_change():
    assert get_outcome([100], 200, 210, metric="ttft_ms_p50")[0] == "regressed"
    assert get_outcome([100], 200, 320, metric="ttft_ms_p50")[0] == "inconclusive"
    assert get_outcome([100, 160], 200, metric="ttft_ms_p50")[0] == "inconclusive"
    assert get_outcome([100, 160], 300, metric="ttft_ms_p50")[0] == "regressed"
