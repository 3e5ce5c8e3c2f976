from collections import Counter

import numpy as np
import pytest
from workload_models import generate_requests, make_workload_generator, make_workload_recipe

from harness.errors import InputError
from harness.workload.context_limit import ContextLimit
from harness.workload.lengths import compute_length_distributions, sample_lengths


def sample_length_pairs(count, **settings):
    recipe = make_workload_recipe("unused", **settings)
    return np.array(list(sample_lengths(recipe, compute_length_distributions(recipe), count)))


def test_lengths_equal_the_targets_without_a_stdev(dummy_model):
    requests = generate_requests(dummy_model, isl=1024, osl=1024)
    assert {
        (len(request.prompt), request.input_tokens, request.output_tokens) for request in requests
    } == {(1024,) * 3}


def test_normal_lengths_have_their_mean_and_stdev_and_are_uncorrelated():
    isl, osl = sample_length_pairs(20_000, isl=1000, osl=200, isl_stdev=100, osl_stdev=20).T
    assert (isl.mean(), osl.mean()) == pytest.approx((1000, 200), rel=0.001)
    assert (isl.std(), osl.std()) == pytest.approx((100, 20), rel=0.02)
    assert abs(np.corrcoef(isl, osl)[0, 1]) < 0.03


def test_every_seed_stays_within_the_bounds_and_has_the_same_mean():
    distributions = compute_length_distributions(
        make_workload_recipe("unused", isl=1000, isl_stdev=100)
    )
    assert (
        distributions.isl.min_length,
        distributions.isl.max_length,
        distributions.max_sequence_length,
    ) == (
        700,
        1300,
        1308,
    )
    for seed in range(200):
        isl = sample_length_pairs(50, isl=1000, isl_stdev=100, seed=seed)[:, 0]
        assert 700 <= isl.min() <= isl.max() <= 1300
        assert isl.mean() == pytest.approx(1000, rel=0.01)


def test_truncated_stdev_preserves_the_mean_and_adds_a_note(dummy_model):
    isl = sample_length_pairs(5000, isl=20, isl_stdev=50)[:, 0]
    assert isl.min() == 1
    assert isl.mean() == pytest.approx(20, rel=0.005)
    (note,) = make_workload_generator(dummy_model, isl=20, isl_stdev=50).notes
    assert "not 50" in note
    assert make_workload_generator(dummy_model, isl=200, isl_stdev=50).notes == ()


def test_uniform_lengths_include_both_bounds():
    counts = Counter(sample_length_pairs(1280, isl_range=(5, 8))[:, 0].tolist())
    assert counts == {5: 320, 6: 320, 7: 320, 8: 320}


def test_mix_preserves_its_pairs_and_weights():
    mix = [{"isl": 100, "osl": 1, "weight": 3}, {"isl": 2, "osl": 50}]
    assert Counter(map(tuple, sample_length_pairs(128, mix=mix).tolist())) == {
        (100, 1): 96,
        (2, 50): 32,
    }
    distributions = compute_length_distributions(make_workload_recipe("unused", mix=mix))
    assert (distributions.isl.mean, distributions.max_sequence_length) == (75.5, 101)


def test_workload_is_rejected_only_if_it_can_exceed_the_context_length():
    recipe = make_workload_recipe("unused", isl=100, osl=28, isl_stdev=10)
    compute_length_distributions(recipe, ContextLimit(158, "the model"))
    compute_length_distributions(recipe, None)
    with pytest.raises(InputError, match=r"158 tokens.*is 157.*3 standard deviations"):
        compute_length_distributions(recipe, ContextLimit(157, "the model"))


def test_shared_prefix_must_be_shorter_than_every_prompt():
    assert (
        compute_length_distributions(
            make_workload_recipe("unused", shared_prefix=20, isl_stdev=30)
        ).isl.min_length
        == 21
    )
    with pytest.raises(InputError, match="shared_prefix: 32") as error:
        compute_length_distributions(make_workload_recipe("unused", isl=32, shared_prefix=32))
    assert error.value.field_path == "benchmark.shared_prefix"
