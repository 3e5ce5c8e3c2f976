"""Measure the gate's error rates: benchmarks/gate_rates.py [--data DIR] [--nights N] [--seed N]

DIR contains atom_llm_nightly.csv, perfherder_series.csv and otava_tigerbeetle.csv. Without it, only
the seeded simulations run. In the output, a night is one run, and a red one has failed.
"""

import argparse
from collections import Counter
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from harness.results.confirmation import MetricHistory, evaluate_samples
from harness.results.gate import CostScale, judge
from harness.results.noise import estimate_noise
from harness.results.trend import fit_trend

THROUGHPUT = "output_tok_s"
ATOM_COLUMNS = {THROUGHPUT: "output_tok_s", "tpot_ms_p50": "tpot_ms", "ttft_ms_p50": "ttft_ms"}
TAIL_METRICS = ("ttft_ms_p99", "tpot_ms_p99")
TAIL_STDEVS = (0.05, 0.1, 0.2)
CASE_COUNT = TRIAL_COUNT = 200
SLOWDOWN_HEADER = "slowdowns after 20 runs: red within 1, 3 and 30 nights, median nights to red"


def read_atom_series(directory):
    """Return the values by metric of each case with 20 or more runs. A zero is a failed run."""
    table = pd.read_csv(directory / "atom_llm_nightly.csv").query("output_tok_s > 0")
    key = ["backend", "model", "isl", "osl", "concurrency", "gpu_count"]
    return [
        {metric: rows[column].tolist() for metric, column in ATOM_COLUMNS.items()}
        for _, rows in table.groupby(key, dropna=False)
        if len(rows) >= 20
    ]


def iter_steady_points(values):
    """Yield (history, samples) wherever the medians before and after the samples are within 3%."""
    for index in range(10, len(values) - 4):
        ratio = median(values[index + 2 : index + 5]) / median(values[index - 3 : index])
        if abs(ratio - 1) <= 0.03:
            yield values[max(0, index - 365) : index], values[index : index + 2]


def compute_verdict_rates(metric, points, degradation=0.0):
    """Return the fraction of `points` with each verdict, with samples worse by `degradation`."""
    factor = 1 + CostScale.from_metric(metric).sign * degradation
    counts = Counter(
        judge(metric, history, [factor * sample for sample in samples]).verdict
        for history, samples in points
    )
    return Counter({verdict: count / counts.total() for verdict, count in counts.items()})


def generate_points(stdev, run_count, point_count, seed=0):
    rows = 100 * np.random.default_rng(seed).normal(1, stdev, (point_count, run_count + 2))
    return [(row[:-2], row[-2:]) for row in rows.tolist()]


def make_normal_case(stdevs):
    """Return a simulated case: a function that starts a server and returns one sample.

    Half of the variance belongs to the start. The gate takes one sample per start, so any other
    fraction gives the same distribution.
    """

    def measure_start(rng):
        start_noise, round_noise = rng.normal(scale=0.5**0.5, size=(2, len(stdevs)))
        values = np.exp((start_noise + round_noise) * list(stdevs.values()))
        return dict(zip(stdevs, values.tolist(), strict=True))

    return measure_start


def make_resampled_case(series):
    """Return a simulated case that draws whole runs, outliers included, from detrended `series`."""
    ratios = pd.DataFrame({m: np.array(v) / fit_trend(m, v).levels for m, v in series.items()})
    runs = ratios.to_dict("records")
    return lambda rng: runs[rng.integers(len(runs))]


def add_tail_metrics(case, stdev):
    """Add two p99 latencies with noise `stdev`. Each stalls in 5% of starts, by a median of 2x."""

    def measure_start(rng):
        stalls = (rng.random(2) < 0.05) * rng.exponential(size=2)
        values = np.exp(rng.normal(scale=stdev, size=2) + stalls)
        return case(rng) | dict(zip(TAIL_METRICS, values.tolist(), strict=True))

    return measure_start


def scale_metrics(metrics, speed):
    return {m: value * speed ** -CostScale.from_metric(m).sign for m, value in metrics.items()}


def run_gate(histories, first_sample, measure_start):
    """Return the findings and the restart count."""
    samples = [first_sample]
    while (decision := evaluate_samples(histories, samples)).needs_more_samples:
        samples.append(measure_start())
    return decision.findings, len(samples) - 1


def has_regression(findings):
    return any(finding.verdict == "regressed" for finding in findings)


def simulate_runs(case, run_count, rng, get_speed=lambda run_index: 1.0, first_gated_index=0):
    """Yield (is_failed, restart count) for each run of `case` from `first_gated_index` on.

    Each failure is accepted before the next run.
    """
    history, baseline_start = {}, 0
    for run_index in range(run_count):

        def measure_start(run_index=run_index):
            return scale_metrics(case(rng), get_speed(run_index))

        metrics = measure_start()
        if run_index >= first_gated_index:
            histories = [MetricHistory(m, history.get(m, []), baseline_start) for m in metrics]
            findings, restart_count = run_gate(histories, metrics, measure_start)
            if is_failed := has_regression(findings):
                metrics = {finding.metric: finding.value for finding in findings}
                baseline_start = run_index
            yield is_failed, restart_count
        history = {m: [*history.get(m, []), value] for m, value in metrics.items()}


def simulate_unchanged_list(cases, run_count, seed=0):
    """Return whether any case failed, and the restart count, for each run after the first."""
    rng = np.random.default_rng(seed)
    listed_cases = (cases[index % len(cases)] for index in range(CASE_COUNT))
    outcomes = np.array([list(simulate_runs(case, run_count, rng)) for case in listed_cases])
    return outcomes[:, 1:, 0].any(axis=0), outcomes[:, 1:, 1].sum(axis=0)


def simulate_slowdown(cases, get_speed, run_count=30, seed=0, first_slow_index=20):
    """Return each trial's number of slow runs up to its first failure, or inf if none fails."""
    rng, run_counts = np.random.default_rng(seed), []

    def get_run_speed(run_index):
        return get_speed(run_index - first_slow_index + 1) if run_index >= first_slow_index else 1

    for trial_index in range(TRIAL_COUNT):
        case, end = cases[trial_index % len(cases)], first_slow_index + run_count
        runs = enumerate(simulate_runs(case, end, rng, get_run_speed, first_slow_index), 1)
        run_counts.append(next((count for count, (is_failed, _) in runs if is_failed), np.inf))
    return np.array(run_counts)


def simulate_single_runs(stdev, run_count, speed, seed=0, trial_count=2000):
    """Return the fraction of runs at `speed` that fail after `run_count` runs at speed 1."""
    rng, case = np.random.default_rng(seed), make_normal_case({THROUGHPUT: stdev})

    def measure_start():
        return scale_metrics(case(rng), speed)

    def run_trial():
        history = MetricHistory(THROUGHPUT, [case(rng)[THROUGHPUT] for _ in range(run_count)])
        return has_regression(run_gate([history], measure_start(), measure_start)[0])

    return np.mean([run_trial() for _ in range(trial_count)])


def print_slowdown_rates(label, cases, get_speed, seed):
    run_counts = simulate_slowdown(cases, get_speed, seed=seed)
    rates = ", ".join(f"{np.mean(run_counts <= limit):.0%}" for limit in (1, 3, 30))
    print(f"  {label}: {rates}, {median(run_counts):.0f}")


def print_replay_rates(directory):
    atom = read_atom_series(directory)
    firefox = pd.read_csv(directory / "perfherder_series.csv").groupby("series")["value"]
    tigerbeetle = pd.read_csv(directory / "otava_tigerbeetle.csv")["value"].tolist()
    print("series, steady points: regressed as it is | when worse: regressed, unchanged")
    for label, metric, series, degradation in (
        ("ATOM throughput", THROUGHPUT, [case[THROUGHPUT] for case in atom], 0.1),
        ("ATOM TPOT", "tpot_ms_p50", [case["tpot_ms_p50"] for case in atom], 0.1),
        ("ATOM TTFT", "ttft_ms_p50", [case["ttft_ms_p50"] for case in atom], 0.1),
        ("ATOM TTFT", "ttft_ms_p50", [case["ttft_ms_p50"] for case in atom], 0.3),
        ("Perfherder", "e2e_ms_p50", [values.tolist() for _, values in firefox], 0.1),
        ("TigerBeetle", THROUGHPUT, [tigerbeetle], 0.1),
    ):
        points = [point for values in series for point in iter_steady_points(values)]
        rates = compute_verdict_rates(metric, points)
        degraded_rates = compute_verdict_rates(metric, points, degradation)
        print(
            f"  {label}, {len(points)}: {rates['regressed']:.2%} | {degradation:.0%} worse: "
            f"{degraded_rates['regressed']:.1%}, {degraded_rates['unchanged']:.1%}"
        )


def print_list_rates(directory, run_count, seed):
    atom = read_atom_series(directory)
    resampled = [make_resampled_case(series) for series in atom]
    case_stdevs = [{m: estimate_noise(np.log(v)).stdev for m, v in case.items()} for case in atom]
    normal = [make_normal_case(stdevs) for stdevs in case_stdevs]
    with_tails = [add_tail_metrics(case, TAIL_STDEVS[i % 3]) for i, case in enumerate(normal)]
    print(SLOWDOWN_HEADER)
    print_slowdown_rates("10% step, ATOM's runs resampled", resampled, lambda _: 0.9, seed)
    print_slowdown_rates("30% step, ATOM's runs resampled", resampled, lambda _: 0.7, seed)
    print(
        f"{CASE_COUNT} unchanged cases, {run_count} nights: red nights, of which in nights 2 to 5, "
        "restarts per night"
    )
    for label, cases in (
        ("ATOM's runs resampled", resampled),
        ("normal, ATOM's deviations, half shared within a start", normal),
        ("the same, with two heavy-tailed p99 metrics", with_tails),
    ):
        failures, restart_counts = simulate_unchanged_list(cases, run_count, seed)
        print(
            f"  {label}: {failures.sum()} ({failures.mean():.1%}), {failures[:4].sum()}, "
            f"{restart_counts.mean():.1f}"
        )


def print_simulated_rates(seed):
    print("8% noise and no change: regressed")
    for run_count in (5, 10, 20, 50):
        rates = compute_verdict_rates(THROUGHPUT, generate_points(0.08, run_count, 10_000, seed))
        print(f"  {run_count} runs: {rates['regressed']:.2%}")
    print("red after 1, 2, 4, 5 and 10 runs")
    for speed, stdev in ((1, 0.15), (1, 0.25), (0.5, 0.05), (0.5, 0.15)):
        rates = (simulate_single_runs(stdev, count, speed, seed) for count in (1, 2, 4, 5, 10))
        print(f"  speed {speed}, {stdev:.0%} noise: {', '.join(f'{rate:.1%}' for rate in rates)}")
    print(SLOWDOWN_HEADER)
    for label, stdev, get_speed in (
        *(("10% step", stdev, lambda _: 0.9) for stdev in (0.01, 0.02, 0.03)),
        ("30% step", 0.05, lambda _: 0.7),
        ("0.5% a night", 0.01, lambda run_count: 0.995**run_count),
    ):
        cases = [make_normal_case({THROUGHPUT: stdev})]
        print_slowdown_rates(f"{label}, {stdev:.0%} noise", cases, get_speed, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--nights", type=int, default=205, help="the number of simulated runs")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_simulated_rates(arguments.seed)
    if arguments.data:
        print_replay_rates(arguments.data)
        print_list_rates(arguments.data, arguments.nights, arguments.seed)


if __name__ == "__main__":
    main()
