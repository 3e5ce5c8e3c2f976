import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from nightly import NOISE_FACTORS, make_case

from harness.errors import InputError
from harness.results.gate import judge, validate_gate
from harness.results.metrics import METRICS
from harness.results.noise import estimate_noise
from harness.results.trend import fit_trend

THROUGHPUT = "output_tok_s"
STABLE_HISTORY = [100 * factor for factor in NOISE_FACTORS * 3]
gate_rates = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[2] / "benchmarks/gate_rates.py")
)


def generate_noisy_values(stdev, count, seed=0):
    return (100 * np.random.default_rng(seed).lognormal(0, stdev, count)).tolist()


@pytest.mark.parametrize("metric", [m for m in METRICS.values() if m.better], ids=lambda m: m.name)
def test_twice_as_bad_regresses_and_twice_as_good_improves(metric):
    worse, better = (200, 50) if metric.better == "lower" else (50, 200)
    assert judge(metric.name, STABLE_HISTORY, [worse, worse]).verdict == "regressed"
    assert judge(metric.name, STABLE_HISTORY, [better, better]).verdict == "improved"


@pytest.mark.parametrize(
    ("history", "samples", "verdict"),
    [
        ([], [100], "not_compared"),
        ([0, float("nan")], [100], "not_compared"),
        (STABLE_HISTORY, [], "not_compared"),
        (STABLE_HISTORY[:1], [50, 50], "regressed"),
        (STABLE_HISTORY[:4], [50, 50], "regressed"),
        (STABLE_HISTORY[:4], [50, 100], "inconclusive"),
        (STABLE_HISTORY[:4], [65, 65], "inconclusive"),
        ([100, 75, 125, 90, 115, 80], [50, 50], "regressed"),
        (STABLE_HISTORY[:5], [80, 80], "regressed"),
        (STABLE_HISTORY, [100], "unchanged"),
        (STABLE_HISTORY, [97, 96], "unchanged"),
        (STABLE_HISTORY, [80], "regressed"),
        (STABLE_HISTORY, [80, 100], "inconclusive"),
        (STABLE_HISTORY, [0, 0], "regressed"),
        ([100] * 10, [99, 99], "unchanged"),
        ([*STABLE_HISTORY, 0, 0], [100, 100], "unchanged"),
        ([*STABLE_HISTORY, 150], [100, 100], "unchanged"),
        ([*STABLE_HISTORY, 80, 80, 80], [80, 80], "unchanged"),
        ([*STABLE_HISTORY, 130, 130, 130], [100, 100], "regressed"),
        (generate_noisy_values(0.15, 30), [100, 100], "inconclusive"),
        (generate_noisy_values(0.15, 30), [40, 40], "regressed"),
    ],
)
def test_verdicts(history, samples, verdict):
    assert judge(THROUGHPUT, history, samples).verdict == verdict


def test_a_finding_reports_change_noise_and_threshold():
    finding = judge(THROUGHPUT, generate_noisy_values(0.01, 30), [79, 81])
    assert finding.change == pytest.approx(-0.2, abs=0.01)
    assert finding.noise == pytest.approx(0.01, rel=0.4)
    assert finding.threshold == pytest.approx(0.05)


def test_tolerance_raises_or_lowers_the_threshold():
    assert judge(THROUGHPUT, STABLE_HISTORY, [85, 85], tolerance=0.2).verdict == "unchanged"
    assert judge(THROUGHPUT, STABLE_HISTORY, [97, 97], tolerance=0.02).verdict == "regressed"


def test_slow_drift_is_detected():
    values = [value * 0.995**run for run, value in enumerate(generate_noisy_values(0.01, 32))]
    finding = judge(THROUGHPUT, values[:-2], values[-2:])
    assert (finding.verdict, finding.drift) == ("regressed", True)


@pytest.mark.parametrize("retained_fraction", [0.4, 0.7])
def test_noise_is_not_inflated_by_a_step(retained_fraction):
    logs = np.log(generate_noisy_values(0.02, 2000)) + np.repeat([0, 1], 1000)
    assert estimate_noise(logs.tolist(), retained_fraction).stdev == pytest.approx(0.02, rel=0.08)


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"metrics": ["output_toks"]}, "gate.metrics.*Did you mean 'output_tok_s'"),
        ({"metrics": ["duration_s"]}, "cannot get better or worse"),
        ({"tolerances": {"tpot_p50": 0.1}}, "gate.tolerances: Unknown metric"),
        ({"tolerances": {"e2e_ms_p99": 0.1}}, "is not gated"),
        ({"metrics": ["output_tok_s"], "tolerances": {"ttft_ms_p99": 0.3}}, "is not gated"),
    ],
)
def test_a_metric_that_cannot_be_gated_is_rejected(gate, message):
    with pytest.raises(InputError, match=message) as exception_info:
        validate_gate(make_case(gate=gate).recipe)
    *_, field_name = gate
    assert exception_info.value.field_path == f"gate.{field_name}"


def test_noisy_series_without_a_change_rarely_regress():
    points = gate_rates.generate_points(0.08, 20, 3000)
    assert gate_rates.compute_verdict_rates(THROUGHPUT, points)["regressed"] <= 0.005


def test_a_long_unchanged_list_rarely_fails():
    cases = [
        gate_rates.make_normal_case({THROUGHPUT: s, "tpot_ms_p50": s, "ttft_ms_p50": 3 * s})
        for s in (0.005, 0.01, 0.015, 0.02, 0.04)
    ]
    failures, restart_counts = gate_rates.simulate_unchanged_list(cases, run_count=25)
    assert failures.sum() <= 1
    assert restart_counts.mean() <= 4


def test_a_small_slowdown_in_a_noisy_series_fails_within_three_runs():
    cases = [gate_rates.make_normal_case({THROUGHPUT: 0.03})]
    run_counts = gate_rates.simulate_slowdown(cases, lambda _: 0.9, run_count=3)
    assert np.mean(run_counts <= 3) >= 0.8


def test_the_second_run_on_a_noisy_machine_fails_only_if_it_is_twice_as_slow():
    assert gate_rates.simulate_single_runs(0.2, run_count=1, speed=1, trial_count=500) <= 0.01
    assert gate_rates.simulate_single_runs(0.05, run_count=1, speed=0.5, trial_count=200) >= 0.97


def test_error_rates_on_real_gpu_history_are_within_limits(reference_data):
    series = gate_rates.read_atom_series(reference_data / "history")
    points = [
        point
        for values_by_metric in series
        for point in gate_rates.iter_steady_points(values_by_metric[THROUGHPUT])
    ]
    degraded_rates = gate_rates.compute_verdict_rates(THROUGHPUT, points, degradation=0.1)
    assert gate_rates.compute_verdict_rates(THROUGHPUT, points)["regressed"] <= 0.003
    assert degraded_rates["regressed"] >= 0.9
    assert degraded_rates["unchanged"] <= 0.03


def test_a_trend_detects_steps_and_ignores_outliers():
    values = np.array(generate_noisy_values(0.01, 90)) * np.repeat([1, 1.1, 0.9], 30)
    values[[10, 45, 50]] = 50, np.nan, 0
    trend = fit_trend(THROUGHPUT, values)
    assert trend.change_points == [30, 60]
    assert trend.levels[[10, 45, 89]] == pytest.approx([100, 110, 90], rel=0.01)
    assert trend.noise == pytest.approx(0.01, rel=0.3)


def test_noise_alone_has_no_change_points():
    trends = [fit_trend(THROUGHPUT, generate_noisy_values(0.05, 200, seed)) for seed in range(50)]
    assert sum(bool(trend.change_points) for trend in trends) <= 1


def test_a_short_series_has_one_level_and_no_noise():
    trend = fit_trend(THROUGHPUT, [1, 2, 6])
    assert (trend.levels.tolist(), trend.noise, trend.change_points) == ([2, 2, 2], None, [])


def test_a_trend_finds_the_large_changes_that_otava_expects(reference_data):
    values = pd.read_csv(reference_data / "history/otava_tigerbeetle.csv")["value"]
    change_points = fit_trend(THROUGHPUT, values).change_points
    assert all(any(abs(point - expected) <= 1 for point in change_points) for expected in (15, 71))
