import numpy as np
import pytest
from workload_models import generate_requests, make_workload_generator, make_workload_recipe

from harness.errors import InputError
from harness.workload.lengths import compute_length_distributions
from harness.workload.workload import generate_arrival_times


@pytest.mark.parametrize(
    ("settings", "variation"),
    [
        ({"arrivals": "constant"}, 0),
        ({"arrivals": "poisson"}, 1),
        ({"arrivals": "gamma", "burstiness": 0.25}, 2),
        ({"arrivals": "gamma", "burstiness": 4}, 0.5),
    ],
)
def test_arrivals_have_the_exact_rate_and_expected_variation(settings, variation):
    benchmark = make_workload_recipe("unused", rate=50, **settings).benchmark
    intervals_s = np.diff(list(generate_arrival_times(benchmark, 50, 20_000)))
    assert intervals_s.min() >= 0
    assert intervals_s.mean() == pytest.approx(1 / 50)
    assert intervals_s.std() / intervals_s.mean() == pytest.approx(variation, rel=0.05, abs=1e-6)


@pytest.mark.parametrize(("rate", "duration_s", "count"), [(0.1, 30, 3), (3, 1.5, 5), (1, 0.2, 1)])
def test_duration_determines_the_request_count(dummy_model, rate, duration_s, count):
    due_times_s = [
        request.due_s
        for request in generate_requests(dummy_model, rate=rate, duration_s=duration_s)
    ]
    assert (len(due_times_s), due_times_s[0]) == (count, 0)
    assert due_times_s[-1] < duration_s


def test_open_loop_has_a_concurrency_limit_only_if_configured(dummy_model):
    assert make_workload_generator(dummy_model, rate=5).build_round(0).concurrency is None
    assert (
        make_workload_generator(dummy_model, rate=5, concurrency=3).build_round(0).concurrency == 3
    )


def test_request_count_above_the_limit_is_rejected():
    with pytest.raises(InputError, match="limit of 10,000,000"):
        compute_length_distributions(make_workload_recipe("unused", rate=1e300, duration_s=1e300))
