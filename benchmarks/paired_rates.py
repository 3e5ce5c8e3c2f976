"""Simulate `ab` and `bisect` with their real stopping rules, and print their error rates.

python benchmarks/paired_rates.py [--seed N] [--trials N]
"""

import argparse
import math
from collections import Counter
from statistics import median

import numpy as np

from harness.results.bisection import MAX_END_PAIRS, Probe, evaluate_probes, select_bisected_metric
from harness.results.paired import SamplePair, decide_case_verdict, evaluate_pairs
from harness.results.posterior import RevisionRange
from harness.spec.benchmark import DEFAULT_MAX_PAIRS
from harness.spec.recipe import GateConfig

GATE = GateConfig()
MAX_STARTS = 100
REVISION_COUNT = 65
"""The good end, and 64 commits."""
DRIFTS = {
    "none": lambda start, phase: 0,
    "20% over 12 starts": lambda start, phase: 0.2 * start / 12,
    "20% over 24 starts": lambda start, phase: 0.2 * start / 24,
    "20% wave": lambda start, phase: 0.1 * math.sin(2 * math.pi * (start / 24 + phase)),
    "20% step": lambda start, phase: 0.2 * (start > 12 * phase),
}


class SimulatedMachine:
    """Half of the variance of a start is common to the three metrics."""

    def __init__(self, rng, noise, drift="none", outlier_rate=0.0):
        self.rng, self.noise, self.outlier_rate = rng, noise, outlier_rate
        self.drift, self.phase, self.start_count = DRIFTS[drift], rng.random(), 0

    def measure_start(self, slowdown):
        common = self.drift(self.start_count, self.phase) + math.log1p(slowdown)
        common += 0.3 * (self.rng.random() < self.outlier_rate)
        shared, *independent = self.rng.normal(0, self.noise / math.sqrt(2), 4)
        self.start_count += 1
        throughput, tpot, ttft = (math.exp(common + shared + value) for value in independent)
        return {"output_tok_s": 1 / throughput, "tpot_ms_p50": tpot, "ttft_ms_p50": ttft}

    def measure_pair(self, pair_index, baseline_slowdown, candidate_slowdown):
        step = -1 if pair_index % 2 else 1
        slowdowns = (baseline_slowdown, candidate_slowdown)[::step]
        return SamplePair(*[self.measure_start(value) for value in slowdowns][::step])


def simulate_ab(machine, slowdown, max_pair_count=DEFAULT_MAX_PAIRS):
    pairs = []
    while (decision := evaluate_pairs(pairs, GATE, max_pair_count)).needs_more_samples:
        pairs.append(machine.measure_pair(len(pairs), 0, slowdown))
    return decide_case_verdict(decision.findings, GATE), pairs


def simulate_bisect(machine, slowdowns, broken):
    """Return the confirmed range, or None. An attempt on a broken build counts as a start."""
    verdict, pairs = simulate_ab(machine, slowdowns[-1], MAX_END_PAIRS)
    if verdict != "regressed":
        return None
    scale, skipped = select_bisected_metric(pairs, GATE), set()
    probes = [Probe(RevisionRange(0, len(slowdowns) - 1), pair) for pair in pairs]
    while machine.start_count < MAX_STARTS:
        decision = evaluate_probes(probes, scale, len(slowdowns), skipped)
        if (revisions := decision.next_pair) is None:
            return decision.answer
        if failures := broken.intersection(revisions):
            skipped |= failures
            machine.start_count += 1
        else:
            pair = machine.measure_pair(len(probes), *(slowdowns[index] for index in revisions))
            probes.append(Probe(revisions, pair))
    return None


def print_ab_rates(rng, trial_count, noise, drift, outlier_rate=0.0):
    print(f"ab: noise {noise:.1%}, drift {drift}, {outlier_rate:.0%} of starts 30% slower")
    for slowdown in (0, 0.1):
        machines = (SimulatedMachine(rng, noise, drift, outlier_rate) for _ in range(trial_count))
        outcomes = [simulate_ab(machine, slowdown) for machine in machines]
        verdicts = Counter(verdict for verdict, _ in outcomes).most_common()
        rates = ", ".join(f"{count / trial_count:.1%} {verdict}" for verdict, count in verdicts)
        pair_count = median(len(pairs) for _, pairs in outcomes)
        print(f"  slowdown {slowdown:>3.0%}: {rates}; median {pair_count:g} pairs")


def print_bisect_rates(rng, trial_count, steps, noise, drift="none", outlier_rate=0.0):
    """The answer is right if it is the first step, or the narrowest range that contains it."""
    counts, start_counts = Counter(), []
    for _ in range(trial_count):
        machine = SimulatedMachine(rng, noise, drift, outlier_rate)
        positions = rng.choice(np.arange(1, REVISION_COUNT), len(steps), replace=False)
        slowdowns = sum(
            step * (np.arange(REVISION_COUNT) >= position)
            for step, position in zip(steps, positions, strict=True)
        )
        broken = set(rng.choice(np.arange(1, REVISION_COUNT - 1), 3, replace=False).tolist())
        answer = simulate_bisect(machine, slowdowns, broken)
        start_counts.append(machine.start_count)
        if answer is None:
            counts["without an answer"] += 1
        elif answer.low < min(positions) <= answer.high:
            counts["right" if machine.start_count <= 50 else "right after 50 starts"] += 1
        else:
            is_step = any(answer.low < position <= answer.high for position in positions)
            counts["a later step" if is_step else "wrong"] += 1
    rates = ", ".join(f"{count / trial_count:.1%} {name}" for name, count in counts.most_common())
    print(
        f"bisect: steps {steps}, noise {noise:.1%}, drift {drift}, {outlier_rate:.0%} of starts "
        "30% slower"
    )
    print(f"  {rates}; median {median(start_counts):g} starts, at most {max(start_counts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    rng, trial_count = np.random.default_rng(arguments.seed), arguments.trials
    for drift in DRIFTS:
        print_ab_rates(rng, trial_count, 0.015, drift)
    print_ab_rates(rng, trial_count, 0.015, "none", outlier_rate=0.05)
    print_ab_rates(rng, trial_count, 0.1, "none")
    print_bisect_rates(rng, trial_count, [0.1], 0.02)
    print_bisect_rates(rng, trial_count, [0.1], 0.02, "20% wave")
    print_bisect_rates(rng, trial_count, [0.1], 0.02, outlier_rate=0.05)
    print_bisect_rates(rng, trial_count, [0.1, 0.1], 0.02)


if __name__ == "__main__":
    main()
