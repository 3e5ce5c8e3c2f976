"""The bisection's decisions, on simulated measurements."""

import numpy as np
import pytest

from harness.results.posterior import Observation, RevisionRange, evaluate_observations


def run_search(costs, noise=0.0, broken=(), outlier_index=None, max_pair_count=30):
    rng, observations, skipped = np.random.default_rng(0), [], set()

    def observe(revisions):
        difference = costs[revisions.high] - costs[revisions.low] + rng.normal(0, noise)
        outlier = 0.3 * (len(observations) == outlier_index)
        observations.append(Observation(revisions, difference + outlier))

    for _ in range(4):
        observe(RevisionRange(0, len(costs) - 1))
    while True:
        decision = evaluate_observations(observations, len(costs), skipped, tolerance=0.05)
        if decision.next_pair is None or len(observations) == max_pair_count:
            return decision, observations
        if failures := set(broken).intersection(decision.next_pair):
            skipped |= failures
        else:
            observe(decision.next_pair)


def make_steps(*positions, count=65):
    return [0.1 * sum(index >= position for position in positions) for index in range(count)]


@pytest.mark.parametrize("position", [1, 2, 37, 64])
def test_finds_the_step_and_confirms_it_against_its_parent(position):
    decision, observations = run_search(make_steps(position), noise=0.028)
    assert (decision.answer, decision.next_pair) == ((position - 1, position), None)
    assert decision.probability >= 0.99
    assert sum(item.revisions == decision.answer for item in observations) >= 3


def test_recovers_from_a_slow_start_of_a_good_revision():
    decision, observations = run_search(make_steps(50), noise=0.01, outlier_index=4)
    assert observations[4].revisions.high < 50
    assert (decision.answer, decision.next_pair) == ((49, 50), None)


def test_skipped_revisions_widen_the_answer():
    decision, _ = run_search(make_steps(20), broken=(19, 20))
    assert (decision.answer, decision.next_pair) == ((18, 21), None)


def test_finds_the_first_of_two_steps():
    decision, _ = run_search(make_steps(10, 50), noise=0.01)
    assert (decision.answer, decision.next_pair) == ((9, 10), None)


def test_confirms_nothing_in_a_gradual_slowdown():
    decision, _ = run_search(np.linspace(0, 0.1, 65), noise=0.01)
    assert decision.next_pair is not None


def test_adjacent_ends_need_no_more_pairs():
    decision, observations = run_search(make_steps(1, count=2), noise=0.01)
    assert (decision.answer, len(observations)) == ((0, 1), 4)
